"""What influence is measured on: each case's margin, or the mean margin of all."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner
from workbench.inputs.cases import Case
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask


@dataclass(frozen=True)
class Queries:
    cases: list[Case]
    mean: bool

    def __len__(self) -> int:
        return 1 if self.mean else len(self.cases)

    def groups(self, size: int) -> list[list[int]]:
        return [own.tolist() for own in np.array_split(range(len(self)), -(-len(self) // size))]

    def task(self, query: int, model: Model) -> MarginTask:
        """The query is the mean of this task's margins."""
        return MarginTask(model, self.cases if self.mean else [self.cases[query]])

    def gradient(self, query: int, model: Model, weights: Sequence[Tensor]) -> list[Tensor]:
        task, found = self.task(query, model), [torch.zeros_like(weight) for weight in weights]
        task.train = True
        for batch in runner.batches(model, task.sequences, cache=0):
            with torch.enable_grad():
                margins = task.objective(batch, runner.forward(model, batch, train=True))
                parts = torch.autograd.grad(margins.sum() / len(task), weights, materialize_grads=True)
            torch._foreach_add_(found, parts)
        return found
