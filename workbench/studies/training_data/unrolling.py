"""The derivative of a margin with respect to each example's weight, through a whole run of training.

This is MAGIC (Ilyas and Engstrom, 2025). The run is repeated, and then walked backwards. One step of Adam is

    1. g = clip(∇ Σᵢ wᵢ lossᵢ)
    2. m = β₁ m + (1 − β₁) g,  v = β₂ v + (1 − β₂) g²
    3. θ = θ − rate · m̂ / (√v̂ + ε)

so the walk differentiates through 3, 2 and 1 in turn. It reads the earlier θ from the disk, computes g again, and from
that the earlier m and v.

Where the loss is rough, the exact derivative explodes, and says nothing about dropping a whole example. So one step may
change the gradient with respect to θ by at most `MAX_CHANGE` of its norm. In a run that never meets that limit, the
result is exact.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import clip_grad_norm_, get_total_norm

from workbench.studies.training_data.queries import Queries
from workbench.studies.training_data.trajectory import Trajectory
from workbench.toolkit import Batch, ExampleTask, FinetuningRun, add_up, check_finite, progress, runner

MAX_CHANGE = 0.1

Vector = list[Tensor]  # a tensor for each weight that is trained


class _Slopes(NamedTuple):
    """The gradient of one query with respect to each part of the run's state."""

    weights: Vector  # θ
    first_moments: Vector  # m
    second_moments: Vector  # v


def walk_bytes(run: FinetuningRun) -> int:
    """The memory for the run's state, and for the graph of its longest example."""
    most_targets = max(run.count_targets([row]) for row in run.recipe.rows)
    return 28 * _count_trained(run) + 40 * most_targets * run.model.encoder.vocabulary


def query_bytes(run: FinetuningRun) -> int:
    """The memory for one query's slopes, and for the two vectors that it needs within a step."""
    return 20 * _count_trained(run)


def _count_trained(run: FinetuningRun) -> int:
    return sum(weight.numel() for weight in run.weights.values())


def unrolled_scores(trajectory: Trajectory, queries: Queries, at_once: int) -> tuple[np.ndarray, float]:
    """[query, example], and the share of the steps that were damped. One walk traces `at_once` queries."""
    run = trajectory.run
    groups = queries.groups(at_once)
    scores = np.zeros((len(queries), len(run.examples)))
    n_damped = 0
    with progress("Tracing the run backwards", trajectory.steps * len(groups), "step") as bar:
        for group in groups:
            all_slopes: list[_Slopes] = []
            for step, rows in trajectory.backwards():
                if step == trajectory.steps:
                    all_slopes = [_final_slopes(run, queries, query) for query in group]
                trajectory.restore_weights(step - 1)
                derivatives, n_limited = _undo_step(run, step, rows, all_slopes)
                scores[np.ix_(group, rows)] += derivatives
                n_damped += n_limited
                bar.update()
    check_finite(torch.from_numpy(scores))
    return scores, n_damped / (trajectory.steps * len(queries))


def _final_slopes(run: FinetuningRun, queries: Queries, query: int) -> _Slopes:
    """After the last step, a margin depends only on the weights."""
    gradient = queries.gradient(query, run.model, list(run.weights.values()))
    return _Slopes(gradient, _zeros(run), _zeros(run))


@torch.no_grad()
def _undo_step(run: FinetuningRun, step: int, rows: list[int], all_slopes: list[_Slopes]) -> tuple[np.ndarray, int]:
    """Takes Adam's state and the slopes back to before a step.

    Returns that step's [query, row] derivatives, and how many queries met the limit on their change.
    """
    _through_the_update(run, step, all_slopes)

    gradient, norm = _clipped_gradient(run, rows)
    directions = []  # each query's gradient with respect to this step's gradient, before that was clipped
    for slopes in all_slopes:
        direction = _through_the_moments(run, slopes, gradient)
        if norm > run.max_norm:
            _through_the_clipping(direction, gradient, norm, run.max_norm)
        directions.append(direction)
    _rewind_moments(run, gradient)
    del gradient

    changes, derivatives = add_up(run.model, rows, partial(_through_the_gradient, run, rows, directions))
    n_limited = 0
    for slopes, change in zip(all_slopes, changes, strict=True):
        size = float(get_total_norm(change))
        allowed = MAX_CHANGE * float(get_total_norm(slopes.weights))
        if size > allowed:
            torch._foreach_add_(slopes.weights, change, alpha=allowed / size)
            n_limited += 1
        else:
            torch._foreach_add_(slopes.weights, change)
    return derivatives, n_limited


def _through_the_update(run: FinetuningRun, step: int, all_slopes: list[_Slopes]) -> None:
    """The new θ depends on m and v, so its slope adds to theirs."""
    beta1, beta2 = run.betas
    epsilon = run.recipe.epsilon
    rate = run.recipe.rate(step) / (1 - beta1**step)  # with Adam's correction of m
    correction = 1 - beta2**step  # that of v
    for number, (first, second) in enumerate(_moments(run)):
        root = (second / correction).sqrt()
        by_first = -rate / (root + epsilon)
        by_second = -by_first * first / (root + epsilon) / (2 * correction * root.clamp(min=1e-3 * epsilon))
        for slopes in all_slopes:
            slopes.first_moments[number].addcmul_(slopes.weights[number], by_first)
            slopes.second_moments[number].addcmul_(slopes.weights[number], by_second)


def _clipped_gradient(run: FinetuningRun, rows: list[int]) -> tuple[Vector, float]:
    """The step's g, and its norm before it was clipped."""
    run.trainer.accumulate(rows)
    weights = run.trainer.weights.values()
    norm = float(clip_grad_norm_(weights, run.max_norm))
    gradient = [weight.grad for weight in weights]
    run.trainer.optimizer.zero_grad()
    return gradient, norm


def _through_the_moments(run: FinetuningRun, slopes: _Slopes, gradient: Vector) -> Vector:
    """Returns the slope of g, and takes those of m and v back to before the step."""
    beta1, beta2 = run.betas
    direction = []
    for first, second, part in zip(slopes.first_moments, slopes.second_moments, gradient, strict=True):
        direction.append((first * (1 - beta1)).addcmul_(second, part, value=2 * (1 - beta2)))
        first.mul_(beta1)
        second.mul_(beta2)
    return direction


def _through_the_clipping(direction: Vector, gradient: Vector, norm: float, max_norm: float) -> None:
    """Clipping fixed the gradient's length, so only a change across it counts, and that was scaled down."""
    along = 0.0
    for direction_part, gradient_part in zip(direction, gradient, strict=True):
        along += float(torch.dot(direction_part.flatten(), gradient_part.flatten()))
    torch._foreach_add_(direction, gradient, alpha=-along / max_norm**2)
    torch._foreach_mul_(direction, max_norm / norm)


def _rewind_moments(run: FinetuningRun, gradient: Vector) -> None:
    beta1, beta2 = run.betas
    for (first, second), part in zip(_moments(run), gradient, strict=True):
        first.sub_(part, alpha=1 - beta1).div_(beta1)
        second.addcmul_(part, part, value=beta2 - 1).div_(beta2).clamp_(min=0)


def _through_the_gradient(
    run: FinetuningRun, step_rows: list[int], directions: list[Vector], rows: Sequence[int]
) -> tuple[list[Vector], np.ndarray]:
    """What some of a step's rows add to the Hessian's product with each direction, and their gradients along it.

    The first is the change in each query's slope of θ. The second is [query, row of the step], zero for other rows.
    """
    weights = list(run.weights.values())
    task = run.task(rows)
    n_targets = run.count_targets(step_rows)
    changes = [_zeros(run) for _ in directions]
    derivatives = np.zeros((len(directions), len(step_rows)))

    def add_batch(batch: Batch) -> None:
        example_weights = torch.ones(len(batch.rows), device=run.model.device, requires_grad=True)
        loss = _summed_losses(task, batch) @ example_weights / n_targets
        gradient = torch.autograd.grad(loss, weights, create_graph=True, allow_unused=True)
        used = [number for number, part in enumerate(gradient) if part is not None]  # an expert may have had no token
        columns = [step_rows.index(task.rows[row]) for row in batch.rows]
        for query, direction in enumerate(directions):
            *by_weights, by_examples = torch.autograd.grad(
                outputs=[gradient[number] for number in used],
                inputs=[*weights, example_weights],
                grad_outputs=[direction[number] for number in used],
                retain_graph=True,
                materialize_grads=True,
            )
            torch._foreach_add_(changes[query], by_weights)
            derivatives[query, columns] = by_examples.cpu().numpy()

    # A batch adds to the sums as it goes, so it could not be run again if memory ran out.
    for batch in runner.plan(run.model, task.sequences, share="none"):
        with _twice_differentiable():
            add_batch(batch)
    return changes, derivatives


def _summed_losses(task: ExampleTask, batch: Batch) -> Tensor:
    """For each of the batch's rows, the cross-entropy of all its learned tokens."""
    nodes, targets = task.predictions(batch)
    logits = runner.logits(task.model, runner.forward(task.model, batch, grad=True)[nodes])
    losses = F.cross_entropy(logits, targets.to(logits.device), reduction="none")
    return torch.stack([row_losses.sum() for row_losses in losses.split(task.n_targets[batch.rows].tolist())])


def _moments(run: FinetuningRun) -> Iterator[tuple[Tensor, Tensor]]:
    """Adam's own m and v for each weight."""
    state = run.trainer.state()
    return zip(state["exp_avg"].values(), state["exp_avg_sq"].values(), strict=True)


def _zeros(run: FinetuningRun) -> Vector:
    return [torch.zeros_like(weight) for weight in run.weights.values()]


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Fused attention and our oneDNN products have only first derivatives."""
    was_enabled = torch.backends.mkldnn.enabled
    try:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled
