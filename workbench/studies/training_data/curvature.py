"""Influence functions with EK-FAC (Grosse et al., 2023), and plain products of gradients.

A score is (the margin's gradient) × H⁻¹ × (the gradient of an example's log-probability) / (the number of examples),
over the linear maps in the blocks. For each map, EK-FAC takes H to be diagonal in the basis that diagonalises the
covariances of its inputs and of its outputs' gradients. H is the Fisher matrix, so it is fitted on sampled tokens.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.studies.training_data.queries import Queries
from workbench.toolkit import (
    Batch,
    ExampleTask,
    Kind,
    TokenLayout,
    add_up,
    batch_gradients,
    block_linears,
    hooked,
    in_float64,
    in_parts,
    mix_bits,
    progress,
    runner,
)

DAMPING = 0.1  # a share of each map's mean eigenvalue
MOST_FITTED = 1024  # examples that H is fitted on
_TOKENISED_TOGETHER = 64  # examples


class _Sides(NamedTuple):
    """A tensor for each side of a linear map: for its inputs, and for the gradients of its outputs."""

    inputs: Tensor
    outputs: Tensor


class _Curvature(NamedTuple):
    """H for one map."""

    bases: _Sides  # eigenvectors, as columns
    eigenvalues: Tensor  # [output, input]

    def solve(self, gradient: Tensor) -> Tensor:
        """H⁻¹ × an [output, input] gradient."""
        damped = self.eigenvalues + (DAMPING * self.eigenvalues.mean()).clamp(min=1e-30)
        rotated = self.bases.outputs.T @ gradient @ self.bases.inputs
        return self.bases.outputs @ (rotated / damped) @ self.bases.inputs.T


class _LinearMaps:
    """The linear maps that take each token once. The gradient of one's weight is outputs' gradientsᵀ × inputs."""

    def __init__(self, model: Model, examples: Sequence[Any]) -> None:
        self.model = model
        self.examples = examples
        by_token = model.structure.by_token
        self.linears = {path: linear for path, linear in block_linears(model).items() if path in by_token}
        if not self.linears:
            raise WorkbenchError(f"{model.name} has no plain linear maps. Load it unquantised, with adapters merged.")

    def read(self, batch: Batch, readout: Callable[[Batch, Tensor], Tensor]) -> dict[str, _Sides]:
        """By map, its [row, token, input] inputs and the [row, token, output] gradients of the readout."""
        inputs: dict[str, Tensor] = {}

        def keep(path: str, value: Tensor, layout: TokenLayout) -> None:
            inputs[path] = value.detach()

        hooks = {Kind.INPUT_OF + path: partial(keep, path) for path in self.linears}
        with hooked(self.model, hooks, reads=True):
            slopes = batch_gradients(self.model, batch, list(self.linears), readout).slopes

        is_token = batch.layout.positions >= 0  # [row, token]; the rest is padding
        by_map = {}
        for path, linear in self.linears.items():
            map_inputs = inputs.pop(path).reshape(*is_token.shape, -1).float()
            map_slopes = slopes.pop(path).reshape(*is_token.shape, -1).float()
            if linear.bias is not None:  # the weight of one more input, which is always 1
                map_inputs = F.pad(map_inputs, (0, 1), value=1.0)
            by_map[path] = _Sides(map_inputs * is_token[..., None].to(map_inputs.device), map_slopes)
        return by_map

    def read_examples(
        self, rows: Sequence[int], label: str, seed: int | None = None
    ) -> Iterator[tuple[list[int], dict[str, _Sides]]]:
        """Batch by batch, some of the rows and what `read` gives for their log-probabilities.

        With a `seed`, those are the log-probabilities of tokens that the model samples.
        """
        with progress(label, len(rows), "example") as bar:
            for start in range(0, len(rows), _TOKENISED_TOGETHER):
                task = ExampleTask(self.model, self.examples, rows[start : start + _TOKENISED_TOGETHER])
                read_batch = partial(self.read, readout=partial(_log_probability, task, seed))
                for batch, by_map in runner.run(self.model, task.sequences, read_batch, share="none"):
                    yield [task.rows[row] for row in batch.rows], by_map
                    bar.update(len(batch.rows))
                    by_map.clear()  # frees them before the next batch runs


def curvature_bytes(model: Model) -> int:
    """The memory for H: its eigenvalues, its bases, and the decomposition of the largest covariance."""
    shapes = [linear.weight.shape for linear in block_linears(model).values()]
    n_entries = sum(rows * columns + rows**2 + columns**2 for rows, columns in shapes)
    widest = max(max(shape) for shape in shapes)
    return int(4 * n_entries + 32 * widest**2)


def query_bytes(model: Model) -> int:
    """The memory for one query's gradient."""
    return 4 * sum(linear.weight.numel() for linear in block_linears(model).values())


def gradient_scores(
    model: Model, examples: Sequence[Any], rows: list[int], queries: Queries, *, at_once: int, curved: bool, seed: int
) -> np.ndarray:
    """[query, example], with zeros outside the `rows` that are learned. Without `curved`, H is the identity."""
    if not rows:
        raise WorkbenchError("Every example is marked as not to be learned, so none has an influence. Give others.")
    maps = _LinearMaps(model, examples)
    curvature = None
    if curved:
        fitted_rows = sorted(random.Random(seed).sample(rows, min(MOST_FITTED, len(rows))))
        curvature = _fit(maps, fitted_rows, seed)
    scores = np.zeros((len(queries), len(examples)))
    for group in queries.groups(at_once):
        scores[group] = _score_group(maps, rows, queries, group, curvature)
    return scores / len(rows)


def _score_group(
    maps: _LinearMaps, rows: list[int], queries: Queries, group: list[int], curvature: dict[str, _Curvature] | None
) -> np.ndarray:
    """[query of the group, example], from one pass over the examples."""
    directions: dict[str, Tensor] = {}  # by map, [query, output × input]: H⁻¹ × the query's gradient
    for place, query in enumerate(group):
        for path, gradient in _query_gradient(maps, queries, query).items():
            if path not in directions:
                directions[path] = gradient.new_empty(len(group), gradient.numel())
            direction = gradient if curvature is None else curvature[path].solve(gradient)
            directions[path][place] = direction.flatten()

    def score(part: Sequence[int]) -> np.ndarray:
        scores = np.zeros((len(group), len(maps.examples)))
        for batch_rows, by_map in maps.read_examples(part, "Scoring examples"):
            products = torch.zeros(len(group), len(batch_rows))
            for path, sides in by_map.items():
                gradients = sides.outputs.mT @ sides.inputs  # [row, output, input]
                products += (directions[path] @ gradients.flatten(1).T).cpu()
                del gradients  # they are large, so only one map's are held at a time
            scores[:, batch_rows] = products.numpy()
        return scores

    return add_up(maps.model, rows, score)


def _query_gradient(maps: _LinearMaps, queries: Queries, query: int) -> dict[str, Tensor]:
    """By map, [output, input]."""
    task = queries.task(query, maps.model)
    gradients = dict.fromkeys(maps.linears, torch.zeros(()))
    for _, by_map in runner.run(maps.model, task.sequences, partial(maps.read, readout=task.objective), cache=0):
        for path, sides in by_map.items():
            gradients[path] = gradients[path] + sides.outputs.flatten(0, 1).T @ sides.inputs.flatten(0, 1) / len(task)
        by_map.clear()
    return gradients


def _fit(maps: _LinearMaps, rows: list[int], seed: int) -> dict[str, _Curvature]:
    """One pass over the examples gives the bases, and another the eigenvalues."""
    model = maps.model
    covariances = add_up(model, rows, partial(_sum_covariances, maps, seed))
    bases = {}
    with progress("Decomposing", 2 * len(covariances), "matrix") as bar:
        for path in maps.linears:
            inputs, outputs = covariances.pop(path)
            bases[path] = _Sides(_eigenvectors(model, inputs), _eigenvectors(model, outputs))
            bar.update(2)
    squares = add_up(model, rows, partial(_sum_squared_gradients, maps, bases, seed + 1))
    return {path: _Curvature(bases[path], squares[path].div_(len(rows))) for path in maps.linears}


def _sum_covariances(maps: _LinearMaps, seed: int, rows: Sequence[int]) -> dict[str, _Sides]:
    """By map, the sums of [input, input] and [output, output] products over all tokens."""
    sums: dict[str, _Sides] = {}
    for _, by_map in maps.read_examples(rows, "Fitting covariances", seed):
        for path, sides in by_map.items():
            inputs = sides.inputs.flatten(0, 1)
            outputs = sides.outputs.flatten(0, 1)
            if path not in sums:
                n_inputs, n_outputs = inputs.shape[1], outputs.shape[1]
                sums[path] = _Sides(inputs.new_zeros(n_inputs, n_inputs), outputs.new_zeros(n_outputs, n_outputs))
            sums[path].inputs.addmm_(inputs.T, inputs)
            sums[path].outputs.addmm_(outputs.T, outputs)
    return sums


def _eigenvectors(model: Model, covariance: Tensor) -> Tensor:
    """They are not unique, and later sums need the same ones throughout. So they are one item of work, done once."""

    def decompose(part: Sequence[int]) -> Tensor:
        eigenvectors: Tensor = torch.linalg.eigh(in_float64(covariance)).eigenvectors
        return eigenvectors.float()

    (eigenvectors,) = in_parts(model, [0], decompose)
    return eigenvectors.to(covariance.device)


def _sum_squared_gradients(
    maps: _LinearMaps, bases: dict[str, _Sides], seed: int, rows: Sequence[int]
) -> dict[str, Tensor]:
    """By map, the sum over the examples of their squared [output, input] gradients, in the bases."""
    sums = dict.fromkeys(maps.linears, torch.zeros(()))
    for _, by_map in maps.read_examples(rows, "Fitting eigenvalues", seed):
        for path, sides in by_map.items():
            inputs = sides.inputs @ bases[path].inputs
            outputs = sides.outputs @ bases[path].outputs
            sums[path] = sums[path] + (outputs.mT @ inputs).square_().sum(0)
    return sums


def _log_probability(task: ExampleTask, seed: int | None, batch: Batch, hidden: Tensor) -> Tensor:
    """A value with the gradient of the summed log-probability. Logits are made a slice at a time, and not kept."""
    nodes, targets = task.predictions(batch)
    states = hidden[nodes].detach().float().requires_grad_()  # [token, width]
    size = task.logit_rows // 2
    slopes: list[Tensor] = []
    for slice_states, slice_nodes, labels in zip(
        states.split(size), nodes.split(size), targets.split(size), strict=True
    ):
        logits = runner.logits(task.model, slice_states)
        probabilities = logits.detach().softmax(1)
        if seed is not None:
            labels = _draw_labels(probabilities, batch.layout.hashes.flatten()[slice_nodes], seed)
        logit_slopes = probabilities.neg_()
        logit_slopes[torch.arange(len(labels)), labels] += 1
        slopes += torch.autograd.grad(logits, slice_states, logit_slopes)
    return (hidden[nodes].float() * torch.cat(slopes)).sum()


def _draw_labels(probabilities: Tensor, text_hashes: Tensor, seed: int) -> Tensor:
    """A token for each row. Its draw depends only on the text before it, and so not on the batches."""
    uniform = (mix_bits(text_hashes + seed % 2**31) % 2**23 + 0.5) / 2**23
    cumulative = probabilities.cumsum(1)
    return torch.searchsorted(cumulative, uniform[:, None].to(cumulative) * cumulative[:, -1:])[:, 0]
