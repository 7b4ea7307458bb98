"""A fine-tuning run as something that can be repeated exactly: by `wb.finetune`, and by the studies that trace it."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import torch

from workbench.inputs.examples import Example, with_template_args
from workbench.loading.adapters import merged, sharing_weights, with_lora
from workbench.loading.model import Model
from workbench.loading.weights import block_linears, copy_model, sparse_weights
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Schema
from workbench.support.progress import progress
from workbench.training.examples import ExampleTask
from workbench.training.loop import schedule
from workbench.training.losses import backpropagate
from workbench.training.trainer import Trainer, adam, check_room

# Adam's epsilon, as a multiple of the typical entry of a clipped gradient. With the usual 1e-8, a weight that only one
# example touches moves as far whatever that example's share, so no derivative could predict the effect of dropping it.
EPSILON = 0.1


class Recipe(Schema):
    """All that decides a run, apart from the machine. It is kept in the model's history."""

    base: str  # the fingerprint of the weights that it started from
    examples: str  # their digest
    n_examples: int
    held_out: list[int]  # rows
    epochs: int
    batch_size: int
    learning_rate: float
    epsilon: float
    lora: int | None
    embeddings: bool
    seed: int
    skipped: list[int] = []  # noqa: RUF012 (pydantic copies it); rows that are marked as bad, or are held out elsewhere
    template_args: dict[str, Any] | None = (
        None  # None where there is no conversation, or an earlier release did not say
    )

    @property
    def rows(self) -> list[int]:
        """Those that are trained on."""
        return sorted(set(range(self.n_examples)) - {*self.held_out, *self.skipped})

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.rows) / self.batch_size)

    def rendered(self, examples: Sequence[Example]) -> Sequence[Example]:
        """The examples with the arguments that the run gave their template."""
        return examples if self.template_args is None else with_template_args(examples, self.template_args)

    def batches(self) -> Iterator[list[int]]:
        """An epoch's batches differ in size by at most one, so that no example counts for much more than another."""
        rng, rows, count = random.Random(self.seed), self.rows, self.steps // self.epochs
        for _ in range(self.epochs):
            order = rng.sample(rows, len(rows))
            yield from (order[start::count] for start in range(count))

    def rate(self, step: int) -> float:
        return self.learning_rate * schedule(step, self.steps)


def _embeddings(model: Model) -> set[Any]:
    ends = filter(None, [model.hf.get_input_embeddings(), model.hf.get_output_embeddings()])
    return {weight for end in ends for weight in end.parameters()}


def count_trained(model: Model, lora: int | None, embeddings: bool) -> int:
    if lora:
        return lora * sum(sum(linear.weight.shape) for linear in block_linears(model).values())
    return model.n_parameters - sum(weight.numel() for weight in _embeddings(model) if not embeddings)


def check_fits(model: Model, lora: int | None, embeddings: bool, *, offers_lora: bool = True) -> None:
    """The result is one whole copy. Merging adapters takes another, and so does training a 16-bit model in float32."""
    copies = 1 + bool(lora) + (model.hf.dtype != torch.float32)
    fix = "Train with lora=8" if offers_lora and not lora else "Use a smaller model"
    check_room(model, count_trained(model, lora, embeddings), fix, copies)


def trainable(base: Model, lora: int | None, embeddings: bool, seed: int) -> tuple[Model, dict[str, Any]]:
    """A float32 model to train, and its weights that are trained. It shares the others with `base` if it can."""
    model = sharing_weights(base) if base.hf.dtype == torch.float32 else copy_model(base, torch.float32)
    model.hf.requires_grad_(False)
    if lora and sparse_weights(model):
        raise WorkbenchError("Merging adapters would fill this model's zeros. Leave lora out, which keeps them.")
    if lora:
        model = with_lora(model, list(block_linears(model)), lora, seed)
    else:
        for weight in set(model.hf.parameters()) - (set() if embeddings else _embeddings(model)):
            weight.requires_grad_().data = weight.detach().clone()
        for weight in sparse_weights(model):  # zeros get no gradient, so a sparse model stays sparse
            weight.register_hook(partial(torch.where, weight != 0, other=0))
    if any(layer.experts for layer in model.structure.layers):
        model.hf.set_experts_implementation("eager")  # the fused kernels have only first derivatives
    return model, {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}


def finished(model: Model, base: Model) -> Model:
    """A trained model as a stock one that owns its weights, in the dtype of the model that it came from."""
    return copy_model(merged(model), base.hf.dtype)


class Run:
    """`dropped` examples get no weight in the loss. They keep their places in the batches, so nothing else changes."""

    def __init__(self, base: Model, examples: Sequence[Example], recipe: Recipe, dropped: Collection[int] = ()) -> None:
        self.examples, self.recipe, self.dropped = recipe.rendered(examples), recipe, set(dropped)
        self.model, self.weights = trainable(base, recipe.lora, recipe.embeddings, recipe.seed)
        self.trainer = Trainer(self.weights, self.loss, adam(self.weights, recipe.epsilon))

    def task(self, rows: Sequence[int]) -> ExampleTask:
        return ExampleTask(self.model, self.examples, rows)

    def loss(self, rows: Sequence[int], whole: Sequence[int]) -> float:
        task, count = self.task(rows), int(self.task(whole).n_targets.sum())
        return backpropagate(task, [0.0 if row in self.dropped else 1 / count for row in task.rows])

    def replay(self, steps: int, label: str) -> Iterator[int]:
        """Trains, and yields the number of each step after it."""
        with progress(label, steps, "step") as bar:
            for step, batch in enumerate(islice(self.recipe.batches(), steps), 1):
                if not math.isfinite(self.trainer.step(batch, self.recipe.rate(step))):
                    raise WorkbenchError(f"The loss turned NaN at step {step} of a repeated run. Lower learning_rate.")
                bar.update()
                yield step
