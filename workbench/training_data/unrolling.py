"""The derivative of a margin with respect to each example's weight, through a whole run of training.

This is MAGIC (Ilyas and Engstrom, 2025). The run is repeated, and then walked backwards. One step of Adam is

    g = clip(∇ Σᵢ wᵢ lossᵢ)     m = β₁ m + (1 − β₁) g     v = β₂ v + (1 − β₂) g²     θ = θ − rate · m̂ / (√v̂ + ε)

The walk needs θ before each step, which is read from the disk. It then computes g again, and from that the earlier m
and v. That multiplies their rounding errors by 1 / β at each step, so they are saved too after each stretch of steps.
If all the θ would fill the disk, only one stretch's are kept, and each stretch is trained again when its turn comes.

Where the loss is rough, the exact derivative explodes, and says nothing about dropping a whole example. So one step may
change the gradient with respect to θ by at most `MAX_CHANGE` of its norm. In a run that never meets that limit, the
result is exact.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import clip_grad_norm_, get_total_norm

from workbench.core import runner
from workbench.core.tensors import check_finite
from workbench.core.workers import Partition, all_reduce
from workbench.support.progress import progress
from workbench.support.storage import check_space
from workbench.training.runs import Run
from workbench.training.trainer import BETAS, MAX_NORM
from workbench.training_data.queries import Queries

MAX_CHANGE = 0.1
_STRETCH, _DISK_BYTES = 16, 2**33  # steps; the most for the θ of all steps


class _Slopes(NamedTuple):
    """The gradient of one query with respect to the state of the run, as a list over the weights for each part."""

    weights: list[Tensor]
    first: list[Tensor]
    second: list[Tensor]


def bytes_needed(size: int, logits: int) -> tuple[int, int]:
    """Those of the run and one step's graph, and those of each query, given the weights and one example's logits."""
    return 28 * size + 40 * logits, 20 * size


class Trajectory:
    """Trains, saving states in a folder, and then puts them back in reverse order."""

    def __init__(self, run: Run, steps: int, folder: Path) -> None:
        self.run, self.steps, self.folder = run, steps, folder
        size = 4 * sum(weight.numel() for weight in run.weights.values())
        self.keeps_all = size * steps <= _DISK_BYTES
        check_space(folder / "0", size * (3 * math.ceil(steps / _STRETCH) + (steps if self.keeps_all else _STRETCH)))
        self._save(0, whole=False)
        for step in run.replay(steps, "Repeating the run"):
            if (whole := step % _STRETCH == 0 or step == steps) or self.keeps_all:
                self._save(step, whole)

    def _save(self, step: int, whole: bool) -> None:
        state = self.run.trainer.state() if whole else {"weights": self.run.weights}
        tensors = {f"{part}/{key}": own.detach().contiguous() for part in state for key, own in state[part].items()}
        save_file(tensors, self.folder / str(step))

    def restore(self, step: int, *parts: str) -> None:
        """By default all that was saved: before the first step, that is only the weights."""
        state = self.run.trainer.state()
        with safe_open(self.folder / str(step), "pt") as file:
            for part in parts or state:
                for key, value in state[part].items():
                    value.copy_(file.get_tensor(f"{part}/{key}")) if step or part == "weights" else value.zero_()

    def backwards(self) -> Iterator[tuple[int, list[int]]]:
        """Each step and its batch. Adam's state is that after the step, and must be left as that before it."""
        run, batches = self.run, list(islice(self.run.recipe.batches(), self.steps))
        for start in reversed(range(0, self.steps, _STRETCH)):
            end = min(start + _STRETCH, self.steps)
            passing = range(0) if self.keeps_all else range(start + 1, end)
            self.restore(start)
            for step in passing:
                run.trainer.step(batches[step - 1], run.recipe.rate(step))
                self._save(step, whole=False)
            self.restore(end)
            yield from ((step, batches[step - 1]) for step in range(end, start, -1))
            for step in passing:
                (self.folder / str(step)).unlink()


def unrolled_scores(trajectory: Trajectory, queries: Queries, at_once: int) -> tuple[np.ndarray, float]:
    """[query, example], and the share of the steps that were damped."""
    run, groups = trajectory.run, queries.groups(at_once)
    scores, damped = np.zeros((len(queries), len(run.examples))), 0
    with progress("Tracing the run backwards", trajectory.steps * len(groups), "step") as bar:
        for group in groups:
            slopes: list[_Slopes] = []
            for step, batch in trajectory.backwards():
                for query in () if slopes else group:
                    own = queries.gradient(query, run.model, list(run.weights.values()))
                    slopes.append(_Slopes(own, *([torch.zeros_like(each) for each in own] for _ in range(2))))
                trajectory.restore(step - 1, "weights")
                found, limited = _undo(run, step, batch, slopes)
                scores[np.ix_(group, batch)] += found
                damped += limited
                bar.update()
    return check_finite(torch.from_numpy(scores)).numpy(), damped / (trajectory.steps * len(queries))


@torch.no_grad()
def _undo(run: Run, step: int, batch: list[int], slopes: Sequence[_Slopes]) -> tuple[np.ndarray, int]:
    """Takes Adam's state and the slopes back to before a step.

    Returns that step's [query, example] derivatives, and how many queries met the limit on their change.
    """
    (beta1, beta2), epsilon = BETAS, run.recipe.epsilon
    firsts, seconds = (list(run.trainer.state()[part].values()) for part in ("exp_avg", "exp_avg_sq"))
    rate, unbias = run.recipe.rate(step) / (1 - beta1**step), 1 - beta2**step
    for at, (first, second) in enumerate(zip(firsts, seconds, strict=True)):
        root = (second / unbias).sqrt()
        by_first = -rate / (root + epsilon)
        by_second = -by_first * first / (root + epsilon) / (2 * unbias * root.clamp(min=1e-3 * epsilon))
        for own in slopes:
            own.first[at].addcmul_(own.weights[at], by_first)
            own.second[at].addcmul_(own.weights[at], by_second)

    run.trainer.accumulate(batch)
    clipped = [weight.grad for weight in run.weights.values()]
    size = float(clip_grad_norm_(run.weights.values(), MAX_NORM))
    run.trainer.optimizer.zero_grad()
    directions = []  # each query's gradient with respect to this step's gradient, before that was clipped
    for own in slopes:
        pairs = zip(own.first, own.second, clipped, strict=True)
        found = [(first * (1 - beta1)).addcmul_(second, g, value=2 * (1 - beta2)) for first, second, g in pairs]
        if size > MAX_NORM:
            along = sum(float(torch.dot(a.flatten(), g.flatten())) for a, g in zip(found, clipped, strict=True))
            torch._foreach_add_(found, clipped, alpha=-along / MAX_NORM**2)
            torch._foreach_mul_(found, MAX_NORM / size)
        directions.append(found)
        torch._foreach_mul_(own.first, beta1)
        torch._foreach_mul_(own.second, beta2)
    for first, second, g in zip(firsts, seconds, clipped, strict=True):
        first.sub_(g, alpha=1 - beta1).div_(beta1)
        second.addcmul_(g, g, value=beta2 - 1).div_(beta2).clamp_(min=0)
    del clipped
    return _through_the_gradient(run, batch, directions, slopes)


def _through_the_gradient(
    run: Run, batch: list[int], directions: list[list[Tensor]], slopes: Sequence[_Slopes]
) -> tuple[np.ndarray, int]:
    """Adds the Hessian's product with each direction to its slopes. Returns each example's gradient along it."""
    partition, weights = Partition(len(batch)), list(run.weights.values())
    task, count = run.task(partition.of(batch)), int(run.task(batch).n_targets.sum())
    found = np.zeros((len(slopes), len(batch)))
    changes = [[torch.zeros_like(weight) for weight in weights] for _ in slopes]
    for each in runner.batches(run.model, task.sequences, share="none") if partition.counts else ():
        shares = torch.ones(len(each.rows), device=run.model.device, requires_grad=True)
        with _twice_differentiable():
            nodes, targets = task.predictions(each)
            logits = runner.logits(run.model, runner.forward(run.model, each, train=True)[nodes], train=True)
            losses = F.cross_entropy(logits, targets.to(logits.device), reduction="none")
            by_row = torch.stack([row.sum() for row in losses.split(task.n_targets[each.rows].tolist())])
            gradient = torch.autograd.grad(by_row @ shares / count, weights, create_graph=True, allow_unused=True)
            used = [at for at, part in enumerate(gradient) if part is not None]
            del logits, losses
            for query, (direction, change) in enumerate(zip(directions, changes, strict=True)):
                outputs, vectors = [gradient[at] for at in used], [direction[at] for at in used]
                *curved, along = torch.autograd.grad(
                    outputs, [*weights, shares], vectors, retain_graph=True, materialize_grads=True
                )
                torch._foreach_add_(change, curved)
                found[query, [batch.index(task.rows[row]) for row in each.rows]] = along.cpu().numpy()
        del gradient, outputs, by_row, curved
    excess = []
    for own, change in zip(slopes, changes, strict=True):
        change[:] = map(all_reduce, change)
        size, allowed = float(get_total_norm(change)), MAX_CHANGE * float(get_total_norm(own.weights))
        torch._foreach_add_(own.weights, change, alpha=allowed / size if size > allowed else 1)
        excess.append(size > allowed)
    return all_reduce(found), sum(excess)


@contextmanager
def _twice_differentiable() -> Iterator[None]:
    """Fused attention and our oneDNN products have only first derivatives."""
    enabled = torch.backends.mkldnn.enabled
    try:
        torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.mkldnn.enabled = enabled
