"""The rivals that are trained: a steering vector, and LoRA. Each works on a twin that shares the model's weights.

They get what the search gets. Their loss is the logistic loss of the search cases and of the cases to keep, plus any
probability that the answers lose, plus the KL from the unedited model on the guard text.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from workbench.causal.activations import token_activations
from workbench.core import runner
from workbench.core.sites import find_site, site_name
from workbench.core.structure import RESID_POST
from workbench.core.workers import count_true
from workbench.inputs.cases import Case
from workbench.inputs.splits import Split
from workbench.loading import adapters
from workbench.loading.model import Model
from workbench.loading.weights import block_linears
from workbench.measure.margins import MarginTask, logistic_loss
from workbench.measure.perplexity import perplexity_of
from workbench.measure.scoring import score_task
from workbench.measure.windows import take
from workbench.repair.held_out import Material
from workbench.support import launch
from workbench.training.loop import Validation, train
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer

RANK, LORA_RATE, STEERING_RATE = 8, 1e-3, 0.02  # the last is a share of the residual stream's typical entry
_BATCH, _TEXT_TOKENS, _MEASUREMENTS, _SHORTENINGS = 8, 64, 3, 6


class _Point(NamedTuple):
    step: int
    loss: float  # on the validation cases


class _AddVector(nn.Module):
    allows_packing = True

    def __init__(self, like: torch.Tensor) -> None:
        super().__init__()
        self.vector = nn.Parameter(torch.zeros_like(like))

    def forward(self, module: nn.Module, args: Any, output: Any) -> Any:
        if isinstance(output, tuple):
            return self.forward(module, args, output[0]), *output[1:]
        return output + self.vector.to(output)


def steered(model: Model, split: Split, material: Material, steps: int) -> Model:
    """One vector, added to the residual stream after the middle layer at every token.

    After training it is shortened until the guard text is within the limit that the search has.
    """
    twin, site = adapters.sharing_weights(model), site_name((model.n_layers - 1) // 2, RESID_POST)
    _, stream = next(token_activations(model, material.guard_text[:1], [site]))
    find_site(twin, site).module.register_forward_hook(add := _AddVector(stream[0]))
    rate = STEERING_RATE * float(stream.abs().median())
    _trained(twin, {"vector": add.vector}, rate, model, split, material, steps)
    limit = float(perplexity_of(model, material.guard_text)) * (1 + material.allowed_rise / 2)
    for _ in range(_SHORTENINGS):
        if not count_true(float(perplexity_of(twin, material.guard_text)) > limit):
            break
        add.vector.data *= 0.7
    return twin


def with_lora(model: Model, split: Split, material: Material, steps: int) -> Model:
    """Low-rank adapters on every linear map of every block."""
    twin = adapters.sharing_weights(model)
    twin = adapters.with_lora(twin, list(block_linears(twin)), RANK, material.seed)
    weights = {name: weight for name, weight in twin.hf.named_parameters() if weight.requires_grad}
    return _trained(twin, weights, LORA_RATE, model, split, material, steps)


def _trained(
    twin: Model, weights: dict[str, Any], rate: float, model: Model, split: Split, material: Material, steps: int
) -> Model:
    rng, pool = random.Random(material.seed), [*split.search, *material.keep_guard]
    order = [case for _ in range(steps * _BATCH // len(pool) + 1) for case in rng.sample(pool, len(pool))][
        : steps * _BATCH
    ]
    seen = list(dict.fromkeys(order))
    masses: Any = score_task(MarginTask(model, seen), "Reading the answers' probability", divided=True).answer_mass
    floors = dict(zip(seen, np.log(masses.clip(1e-30)).tolist(), strict=True))
    text_loss, validation = next_token_loss(twin, model), MarginTask(twin, split.validation)

    def loss(cases: Sequence[Case], whole: Sequence[Case]) -> float:
        window = take([rng.choice(material.guard_text)], _TEXT_TOKENS)
        task, total = MarginTask(twin, cases), text_loss(window, window * launch.world_size())
        for batch in runner.batches(twin, task.sequences, cache=0):
            hidden = runner.forward(twin, batch, train=True)
            mass = task.log_mass(batch.rows, runner.logits(twin, hidden[batch.last]))
            lost = F.relu(torch.tensor([floors[cases[row]] for row in batch.rows]) - mass)
            value = (F.softplus(-task.objective(batch, hidden)) + lost).sum() / len(whole)
            value.backward()
            total += value.item()
        return total

    def measure(step: int) -> _Point:
        return _Point(step, logistic_loss(validation.measure("Validating", divided=True).values))

    batches = (order[start : start + _BATCH] for start in range(0, len(order), _BATCH))
    every = Validation(measure, _Point, "loss", -(-steps // _MEASUREMENTS))
    if train(twin, Trainer(weights, loss), batches, steps=steps, rate=rate, validation=every).interrupted:
        raise KeyboardInterrupt
    return twin
