"""A task: sequences to run, a differentiable objective for each, and whether the model gets each one right.

Gradients and ablations follow the objective. Accuracy and verdicts count successes. `MarginTask` is the task of cases,
and `ContinuationTask` that of text and targets.
"""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np
from torch import Tensor

from workbench.model.model import Model
from workbench.running import runner
from workbench.running.packing import Batch, Tokens

T = TypeVar("T")


class Outcomes(NamedTuple):
    """One entry for each row."""

    values: np.ndarray  # the objective
    success: np.ndarray


class Task(ABC):
    """A subclass says what is read from a batch's final states. Each of its lists has an entry for each row."""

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
        """The task of some of the rows."""
        part = copy.copy(self)
        for name, value in vars(self).items():
            if type(value) is list:
                setattr(part, name, [value[row] for row in rows])
        return part

    def run(self, batch: Batch, resume: runner.Resume | None = None) -> list[float]:
        """The objective of each of one batch's rows."""
        return self.objective(batch, runner.forward(self.model, batch, resume=resume)).tolist()

    def collect(self, readout: Callable[[Batch, Tensor], Iterable[T]], label: str | None) -> list[T]:
        """An entry for each row. `readout` makes those of a batch from its final states."""

        def read_batch(batch: Batch) -> Iterable[T]:
            return readout(batch, runner.forward(self.model, batch))

        return runner.collect(self.model, self.sequences, read_batch, cache=self.cache, label=label)

    def values(self, label: str | None = "Scoring") -> np.ndarray:
        """Every row's objective, under whatever hooks are active."""
        return np.array(self.collect(lambda batch, hidden: self.objective(batch, hidden).tolist(), label))

    def measure(self, label: str | None = "Scoring") -> Outcomes:
        """The same, with each row's success."""
        rows = self.collect(lambda batch, hidden: zip(*self.outcomes(batch, hidden), strict=True), label)
        values = np.array([value for value, _ in rows], dtype=float)
        return Outcomes(values, np.array([success for _, success in rows], dtype=bool))
