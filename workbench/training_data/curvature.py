"""Influence functions with EK-FAC (Grosse et al., 2023), and plain products of gradients.

A score is (the margin's gradient) × H⁻¹ × (the gradient of an example's log-probability) / (the number of examples),
over the linear maps in the blocks. For each map, EK-FAC takes H to be diagonal in the basis that diagonalises the
covariances of its inputs and of its outputs' gradients. H is the Fisher matrix, so it is fitted on sampled tokens.
"""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.causal.gradients import Readout, gradients
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout, mix_bits
from workbench.core.precision import in_float64
from workbench.core.sites import INPUT_OF
from workbench.core.workers import Partition, broadcast
from workbench.inputs.examples import Example, teaches
from workbench.loading.model import Model
from workbench.loading.weights import block_linears
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress
from workbench.training.examples import ExampleTask
from workbench.training_data.queries import Queries

DAMPING = 0.1  # a share of each map's mean eigenvalue
FITTED, _AT_ONCE = 1024, 64  # the most examples that H is fitted on; those that are tokenised together

Sides = dict[str, tuple[Tensor, Tensor]]  # by map: its [row, token, input] inputs and [row, token, output] gradients


class _Curvature(NamedTuple):
    inputs: Tensor  # eigenvectors, as columns
    outputs: Tensor
    eigenvalues: Tensor  # [output, input]

    def solve(self, gradient: Tensor) -> Tensor:
        damped = self.eigenvalues + (DAMPING * self.eigenvalues.mean()).clamp(min=1e-30)
        return self.outputs @ (self.outputs.T @ gradient @ self.inputs / damped) @ self.inputs.T


def bytes_needed(model: Model) -> tuple[int, int]:
    """Those of the curvature, and those of each query."""
    shapes = [linear.weight.shape for linear in block_linears(model).values()]
    size = sum(shape.numel() for shape in shapes)
    return 4 * (size + sum(a * a + b * b for a, b in shapes)) + 32 * max(max(shape) ** 2 for shape in shapes), 4 * size


def gradient_scores(
    model: Model, examples: Sequence[Example], queries: Queries, at_once: int, curved: bool, seed: int
) -> np.ndarray:
    """[query, example]. Without `curved`, H is the identity."""
    taught = [row for row, example in enumerate(examples) if teaches(example)]  # the others have no influence
    if not taught:
        raise WorkbenchError("Every example is marked as not to be learned, so none has an influence. Give others.")
    maps, partition = _Maps(model), Partition(len(taught))
    fitted = sorted(random.Random(seed).sample(taught, min(FITTED, len(taught))))
    curvature = _fit(maps, examples, fitted, seed) if curved else {}
    scores = np.zeros((len(queries), len(examples)))
    for group in queries.groups(at_once):
        directions: dict[str, Tensor] = {}
        for place, query in enumerate(group):
            for path, gradient in _query_gradient(maps, queries, query).items():
                own = directions.setdefault(path, gradient.new_empty(len(group), gradient.numel()))
                own[place] = (curvature[path].solve(gradient) if curved else gradient).flatten()
        for rows, sides in maps.over(examples, partition.of(taught), "Scoring examples"):
            parts = ((directions[path] @ (b.mT @ a).flatten(1).T).cpu() for path, (a, b) in sides.items())
            scores[np.ix_(group, rows)] = sum(parts, torch.zeros(())).numpy()
    return partition.all_reduce(scores) / len(taught)


def _query_gradient(maps: "_Maps", queries: Queries, query: int) -> dict[str, Tensor]:
    task, found = queries.task(query, maps.model), dict.fromkeys(maps.linears, torch.zeros(()))
    for batch in runner.batches(maps.model, task.sequences, cache=0):
        for path, (a, b) in maps.read(batch, task.objective).items():
            found[path] = found[path] + b.flatten(0, 1).T @ a.flatten(0, 1) / len(task)
    return found


def _fit(maps: "_Maps", examples: Sequence[Example], rows: list[int], seed: int) -> dict[str, _Curvature]:
    partition = Partition(len(rows))
    sums: dict[tuple[str, int], Tensor] = {}
    for _, sides in maps.over(examples, partition.of(rows), "Fitting covariances", seed):
        for path, pair in sides.items():
            for side, values in enumerate(each.flatten(0, 1) for each in pair):
                if (path, side) not in sums:
                    sums[path, side] = values.new_zeros(values.shape[1], values.shape[1])
                sums[path, side].addmm_(values.T, values)
    with progress("Decomposing", len(sums), "matrix") as bar:
        for key, own in sums.items():  # eigenvectors are not unique, so all workers take those of the first
            sums[key] = broadcast(torch.linalg.eigh(in_float64(partition.all_reduce(own)))[1].float().to(own.device))
            bar.update()
    squares = dict.fromkeys(maps.linears, torch.zeros(()))
    for _, sides in maps.over(examples, partition.of(rows), "Fitting eigenvalues", seed + 1):
        for path, (a, b) in sides.items():
            squares[path] = squares[path] + ((b @ sums[path, 1]).mT @ (a @ sums[path, 0])).square_().sum(0)
    return {
        path: _Curvature(sums[path, 0], sums[path, 1], partition.all_reduce(own).div_(len(rows)))
        for path, own in squares.items()
    }


class _Maps:
    """The linear maps that take each token once. The gradient of one's weight is outputs' gradientsᵀ × inputs."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.linears = {path: own for path, own in block_linears(model).items() if path in model.structure.by_token}
        if not self.linears:
            raise WorkbenchError(f"{model.name} has no plain linear maps. Load it unquantised, with adapters merged.")

    def read(self, batch: Batch, readout: Readout) -> Sides:
        inputs: dict[str, Tensor] = {}

        def keep(path: str, value: Tensor, layout: TokenLayout) -> None:
            inputs[path] = value.detach()

        with hooked(self.model, {INPUT_OF + path: partial(keep, path) for path in self.linears}, reads=True):
            slopes = gradients(self.model, batch, list(self.linears), readout).slopes
        real, found = (batch.layout.positions >= 0)[..., None], {}
        for path, linear in self.linears.items():
            a, b = (each.pop(path).reshape(*real.shape[:2], -1).float() for each in (inputs, slopes))
            a = a if linear.bias is None else F.pad(a, (0, 1), value=1.0)
            found[path] = a * real.to(a.device), b
        return found

    def over(
        self, examples: Sequence[Example], rows: list[int], label: str, seed: int | None = None
    ) -> Iterator[tuple[list[int], Sides]]:
        """For the examples' log-probabilities or, with a `seed`, those of tokens that the model samples."""
        with progress(label, len(rows), "example") as bar:
            for start in range(0, len(rows), _AT_ONCE):
                task = ExampleTask(self.model, examples, rows[start : start + _AT_ONCE])
                work = partial(self.read, readout=partial(_log_probability, task, seed))
                for batch, sides in runner.run(self.model, task.sequences, work, share="none"):
                    yield [task.rows[row] for row in batch.rows], sides
                    bar.update(len(batch.rows))
                    sides.clear()


def _log_probability(task: ExampleTask, seed: int | None, batch: Batch, hidden: Tensor) -> Any:
    """A value with the gradient of the summed log-probability. Logits are made a slice at a time, and not kept."""
    nodes, targets = task.predictions(batch)
    # A token's draw depends only on the text before it, and so not on the batches or the workers.
    draws = (mix_bits(batch.layout.hashes.flatten()[nodes] + (seed or 0) % 2**31) % 2**23 + 0.5) / 2**23
    states = hidden[nodes].detach().float().requires_grad_()
    slopes = []
    for part, wanted, draw in zip(
        *(each.split(task.logit_rows // 2) for each in (states, targets, draws)), strict=True
    ):
        logits = runner.logits(task.model, part)
        chances = logits.detach().softmax(1)
        if seed is not None:
            sums = chances.cumsum(1)
            wanted = torch.searchsorted(sums, draw[:, None].to(sums) * sums[:, -1:])[:, 0]
        chances.neg_()[torch.arange(len(wanted)), wanted] += 1
        slopes += torch.autograd.grad(logits, part, chances)
    return (hidden[nodes].float() * torch.cat(slopes)).sum()
