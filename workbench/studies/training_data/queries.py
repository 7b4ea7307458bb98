"""What influence is measured on: each case's margin, or the mean margin of all."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench import Case, Model
from workbench.toolkit import Batch, MarginTask, runner


@dataclass(frozen=True)
class Queries:
    """A query is known by its number. There is one for each case, or with `mean` a single one for all."""

    cases: list[Case]
    mean: bool

    def __len__(self) -> int:
        return 1 if self.mean else len(self.cases)

    def groups(self, size: int) -> list[list[int]]:
        """The queries, in even groups of at most `size`."""
        n_groups = math.ceil(len(self) / size)
        return [group.tolist() for group in np.array_split(range(len(self)), n_groups)]

    def task(self, query: int, model: Model) -> MarginTask:
        """The query is the mean of this task's margins."""
        return MarginTask(model, self.cases if self.mean else [self.cases[query]])

    def gradient(self, query: int, model: Model, weights: Sequence[Tensor]) -> list[Tensor]:
        """The query's gradient with respect to each of the weights."""
        task = self.task(query, model)

        @torch.enable_grad()
        def differentiate(batch: Batch) -> tuple[Tensor, ...]:
            margins = task.objective(batch, runner.forward(model, batch, grad=True))
            return torch.autograd.grad(margins.sum() / len(task), weights, materialize_grads=True)

        gradient = [torch.zeros_like(weight) for weight in weights]
        for _, part in runner.run(model, task.sequences, differentiate, cache=0):
            torch._foreach_add_(gradient, part)
        return gradient
