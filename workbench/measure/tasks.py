"""A task: sequences to run, a differentiable objective for each, and whether the model gets each one right.

Gradients and ablations follow the objective. Accuracy and verdicts count successes. `MarginTask` is the task of cases,
and `ContinuationTask` that of text and targets.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tokens import Tokens
from workbench.core.workers import Partition
from workbench.loading.model import Model

T = TypeVar("T")


class Outcomes(NamedTuple):
    """One entry for each row."""

    values: np.ndarray  # the objective
    success: np.ndarray


class Task(ABC):
    """Every list attribute of a task has one entry for each row, which is how `subset` divides it."""

    model: Model
    sequences: list[Tokens]
    cache: int | None = None  # how many leading tokens no objective reads; None is all but each row's last

    @abstractmethod
    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        """A value for each of the batch's rows, from its [node, width] final states. Higher is better."""

    @abstractmethod
    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        """The objective of each of the batch's rows, and whether it succeeds."""

    def __len__(self) -> int:
        return len(self.sequences)

    def subset(self, rows: Sequence[int]) -> Self:
        part = copy.copy(self)
        vars(part).update({name: [own[row] for row in rows] for name, own in vars(self).items() if type(own) is list})
        return part

    def partition(self) -> tuple[Partition, Self]:
        """This worker's rows, and the task of those alone."""
        partition = Partition(len(self))
        return partition, self.subset(partition.rows)

    def read(self, readout: Callable[[Batch, Tensor], T], label: str | None) -> Iterator[tuple[Batch, T]]:
        """Each batch, with what `readout` makes of its final states."""

        def work(batch: Batch) -> T:
            return readout(batch, runner.forward(self.model, batch))

        return runner.run(self.model, self.sequences, work, cache=self.cache, label=label)

    def run(self, batch: Batch, resume: runner.Resume | None = None) -> list[float]:
        return self.objective(batch, runner.forward(self.model, batch, resume=resume)).tolist()

    def values(self, label: str | None = "Scoring") -> np.ndarray:
        """Every row's objective, under whatever hooks are active."""
        values = np.empty(len(self))
        for batch, found in self.read(self.objective, label):
            values[batch.rows] = found.tolist()
        return values

    def measure(self, label: str | None = "Scoring", *, divided: bool = False) -> Outcomes:
        """The same, with each row's success. With `divided`, a launcher's workers each take some of the rows."""
        if divided:
            partition, part = self.partition()
            values, success = part.measure(label)
            return Outcomes(partition.all_gather(values), partition.all_gather(success.astype(int)) > 0)
        values, success = np.empty(len(self)), np.empty(len(self), dtype=bool)
        for batch, outcomes in self.read(self.outcomes, label):
            values[batch.rows], success[batch.rows] = outcomes
        return Outcomes(values, success)
