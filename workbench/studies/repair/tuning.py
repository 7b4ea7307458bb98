"""The rivals that are trained: a steering vector, and LoRA. Each trains on a twin that shares the model's weights.

They get what the search gets. Their loss is the logistic loss of the search cases and of the cases to keep, plus any
probability that the answers lose, plus the KL from the unedited model on the guard text.
"""

import math
import random
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Case, Model, steer
from workbench.studies.repair.evidence import logistic_loss
from workbench.studies.repair.material import Material
from workbench.toolkit import (
    Kind,
    MarginTask,
    Tokens,
    Trainer,
    Validation,
    block_linears,
    fit,
    next_token_loss,
    perplexity_of,
    runner,
    score_task,
    sharing_weights,
    site_name,
    take,
    token_activations,
    with_lora,
)

RANK, LORA_RATE = 8, 1e-3
STEERING_RATE = 0.02  # as a share of the residual stream's typical entry
_STEP_CASES, _STEP_TOKENS = 8, 64  # each step has so many cases, and so much of the guard text
_MEASUREMENTS = 3  # of the validation loss, after the one at the start
_SHORTENINGS, _SHORTER = 6, 0.7  # how often at most a vector is shortened, and by what factor


class _ValidationLoss(NamedTuple):
    step: int
    loss: float


def train_steering(model: Model, material: Material, steps: int) -> AbstractContextManager[None]:
    """A block that adds one trained vector to the residual stream after the middle layer, at every token.

    After training, the vector is shortened until the guard text is within the limit that the search has.
    """
    twin = sharing_weights(model)
    site = site_name((model.n_layers - 1) // 2, Kind.RESID_POST)
    _, stream = next(token_activations(model, material.guard_text[:1], [site]))  # [token, d_model]
    vector = torch.zeros_like(stream[0], requires_grad=True)
    rate = STEERING_RATE * float(stream.abs().median())
    with steer(twin, site, vector):
        _train_twin(twin, {"vector": vector}, teacher=model, material=material, rate=rate, steps=steps)

    vector = vector.detach()
    limit = float(perplexity_of(model, material.guard_text)) * (1 + material.allowed_guard_rise)
    for _ in range(_SHORTENINGS):
        with steer(model, site, vector):
            perplexity = float(perplexity_of(model, material.guard_text))
        if perplexity <= limit:
            break
        vector = _SHORTER * vector
    return steer(model, site, vector)


def train_lora(model: Model, material: Material, steps: int) -> Model:
    """A twin with trained low-rank adapters on every linear map of every block."""
    twin = sharing_weights(model)
    twin = with_lora(twin, list(block_linears(twin)), RANK, material.seed)
    weights: dict[str, Tensor] = {name: weight for name, weight in twin.hf.named_parameters() if weight.requires_grad}
    _train_twin(twin, weights, teacher=model, material=material, rate=LORA_RATE, steps=steps)
    return twin


def _train_twin(
    twin: Model, weights: dict[str, Tensor], *, teacher: Model, material: Material, rate: float, steps: int
) -> None:
    """Leaves the weights at their best point on the validation cases."""
    rng = random.Random(material.seed)
    order = _draw_cases([*material.split.search, *material.keep_guard], steps * _STEP_CASES, rng)
    batches: list[list[Tokens | Case]] = []
    for start in range(0, len(order), _STEP_CASES):
        (window,) = take([rng.choice(material.guard_text)], _STEP_TOKENS)
        batches.append([window, *order[start : start + _STEP_CASES]])
    unedited_log_mass = _read_log_masses(teacher, list(dict.fromkeys(order)))
    text_loss = next_token_loss(twin, teacher)
    validation_task = MarginTask(twin, material.split.validation)

    def backpropagate(rows: Sequence[Tokens | Case], batch: Sequence[Tokens | Case]) -> float:
        windows = [row for row in rows if isinstance(row, Tokens)]
        cases = [row for row in rows if isinstance(row, Case)]
        loss = 0.0
        if windows:
            loss += text_loss(windows, windows)
        if cases:
            loss += _backpropagate_cases(twin, cases, unedited_log_mass)
        return loss

    def measure(step: int) -> _ValidationLoss:
        return _ValidationLoss(step, logistic_loss(validation_task.values("Validating")))

    validation = Validation(measure, _ValidationLoss, "loss", every=math.ceil(steps / _MEASUREMENTS))
    trained = fit(Trainer(twin, weights, backpropagate), batches, steps=steps, rate=rate, validation=validation)
    if trained.interrupted:  # a rival that is half trained is not worth comparing
        raise KeyboardInterrupt


def _draw_cases(pool: list[Case], count: int, rng: random.Random) -> list[Case]:
    """That many cases, from one shuffled epoch after another."""
    order = []
    for _ in range(count // len(pool) + 1):
        order += rng.sample(pool, len(pool))
    return order[:count]


def _read_log_masses(model: Model, cases: list[Case]) -> dict[Case, float]:
    """The log of the probability that each case's answers hold together."""
    masses = score_task(MarginTask(model, cases), "Reading the answers' probability").answer_mass
    assert masses is not None
    return dict(zip(cases, np.log(masses.clip(1e-30)).tolist(), strict=True))


def _backpropagate_cases(twin: Model, cases: list[Case], unedited_log_mass: dict[Case, float]) -> float:
    """Adds the gradient of these cases' part of a step's mean loss, and returns that part."""
    task = MarginTask(twin, cases)
    total = 0.0
    for batch in runner.plan(twin, task.sequences, cache=0):  # if memory runs out, the trainer starts the step again
        hidden = runner.forward(twin, batch, grad=True)
        log_mass = task.log_mass(batch.rows, runner.logits(twin, hidden[batch.last]))
        floor = torch.tensor([unedited_log_mass[cases[row]] for row in batch.rows])
        lost_mass = F.relu(floor - log_mass)
        loss = (F.softplus(-task.objective(batch, hidden)) + lost_mass).sum() / _STEP_CASES
        loss.backward()
        total += loss.item()
    return total
