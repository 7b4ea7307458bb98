"""A fine-tuning run as something that can be repeated exactly: by `wb.finetune`, and by the studies that trace it."""

import math
import random
from collections.abc import Collection, Iterator, Sequence
from itertools import islice
from typing import Any, ClassVar

from workbench.cases.examples import Example, digest, with_template_args
from workbench.model.model import Model
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Schema
from workbench.support.progress import progress
from workbench.training.examples import ExampleTask
from workbench.training.loop import epoch_batches, schedule
from workbench.training.losses import backpropagate
from workbench.training.trainable import TrainableCopy
from workbench.training.trainer import BETAS, MAX_NORM, Trainer, adam


class FinetuningRecipe(Schema):
    """All that decides a run, apart from the machine. It is kept in the model's history."""

    STEP: ClassVar[str] = "fine-tuned"  # the name of that step in the history

    base: str  # the fingerprint of the weights that it started from
    examples: str  # their digest
    n_examples: int
    held_out: list[int]  # rows
    epochs: int
    batch_size: int
    learning_rate: float
    epsilon: float  # Adam's
    lora: int | None
    embeddings: bool
    seed: int
    # Rows that are marked as bad, or that copy a held-out example.
    skipped: list[int] = []  # noqa: RUF012 (pydantic copies it)
    # None where there is no conversation, or where an earlier release did not say.
    template_args: dict[str, Any] | None = None

    @property
    def rows(self) -> list[int]:
        """Those that are trained on."""
        return sorted(set(range(self.n_examples)) - {*self.held_out, *self.skipped})

    @property
    def steps(self) -> int:
        return self.epochs * math.ceil(len(self.rows) / self.batch_size)

    def is_for(self, examples: Sequence[Example]) -> bool:
        """Whether these are the run's own examples, in its order."""
        return digest(examples) == self.examples

    def as_rendered(self, examples: Sequence[Example]) -> list[Example]:
        """The examples with the arguments that the run gave their template."""
        if self.template_args is None:
            return list(examples)
        return with_template_args(examples, self.template_args)

    def batches(self) -> Iterator[list[int]]:
        """The rows of each step."""
        return islice(epoch_batches(self.rows, self.batch_size, random.Random(self.seed)), self.steps)

    def rate(self, step: int) -> float:
        """The learning rate at a step. Steps count from 1."""
        return self.learning_rate * schedule(step, self.steps)


class FinetuningRun(TrainableCopy):
    """A copy of `base` with the `trainer` that follows a recipe, before its first step.

    `dropped` examples get no weight in the loss. They keep their places in the batches, so nothing else changes.
    """

    betas = BETAS  # Adam's
    max_norm = MAX_NORM  # to which each step's gradient is clipped

    def __init__(
        self, base: Model, examples: Sequence[Example], recipe: FinetuningRecipe, dropped: Collection[int] = ()
    ) -> None:
        super().__init__(base, recipe.lora, recipe.embeddings, recipe.seed)
        self.examples = recipe.as_rendered(examples)
        self.recipe = recipe
        self.dropped = set(dropped)
        self.trainer = Trainer(self.model, self.weights, self._loss, adam(self.weights, recipe.epsilon))

    def task(self, rows: Sequence[int]) -> ExampleTask:
        return ExampleTask(self.model, self.examples, rows)

    def count_targets(self, rows: Sequence[int]) -> int:
        """How many tokens of these examples are learned. A batch's loss is the mean over them."""
        return int(self.task(rows).n_targets.sum())

    def replay(self, steps: int, label: str) -> Iterator[int]:
        """Trains, and yields the number of each step after it."""
        with progress(label, steps, "step") as bar:
            for step, batch in enumerate(islice(self.recipe.batches(), steps), 1):
                loss = self.trainer.step(batch, self.recipe.rate(step))
                if not math.isfinite(loss):
                    raise WorkbenchError(f"The loss turned NaN at step {step} of a repeated run. Lower learning_rate.")
                bar.update()
                yield step

    def _loss(self, rows: Sequence[int], batch: Sequence[int]) -> float:
        task = self.task(rows)
        share = 1 / self.count_targets(batch)
        return backpropagate(task, [0.0 if row in self.dropped else share for row in task.rows])
