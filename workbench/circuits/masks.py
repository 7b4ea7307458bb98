"""A model under a mask. Each component, a unit or an edge, has a weight: 1 leaves it alone, and 0 replaces it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from workbench.causal.paths import Inlet, Input, Part, Paths
from workbench.causal.units import UnitIndex
from workbench.circuits.contrast import Reference
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout
from workbench.core.tensors import check_finite
from workbench.loading.model import Model
from workbench.measure.tasks import Task


class Masked(ABC):
    sites: Sequence[str]  # at which it needs a reference
    groups: Tensor  # [component]; the random control swaps a component for another of its group

    def __len__(self) -> int:
        return len(self.groups)

    @abstractmethod
    def values(self, task: Task, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        """Each row's objective. It can be differentiated by the mask."""

    @abstractmethod
    def scores(self, task: Task, batch: Batch, reference: Reference) -> Tensor:
        """[component]: estimates of what each adds to the sum of the objectives."""


def _objective(task: Task, batch: Batch, grad: bool) -> Tensor:
    return task.objective(batch, runner.forward(task.model, batch, grad=grad))


def blend(weights: Tensor, other: Tensor, value: Tensor, layout: TokenLayout | None = None) -> Tensor:
    """[batch, token, unit, ...]: each unit's weight of its own value, and the rest of the other."""
    return torch.lerp(other.view_as(value), value, weights.to(value).view(-1, *[1] * (value.ndim - 3)))


class UnitMask(Masked):
    STEPS = 4

    def __init__(self, index: UnitIndex[Any]) -> None:
        self.index, self.sites = index, index.sites
        sizes = torch.tensor([own.stop - own.start for own in index.columns.values()])
        self.groups = torch.arange(len(sizes)).repeat_interleave(sizes)

    def split(self, mask: Tensor) -> dict[str, Tensor]:
        return dict(zip(self.sites, mask.split(self.groups.bincount().tolist()), strict=True))

    def values(self, task: Task, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        with hooked(task.model, {site: partial(blend, own, reference[site]) for site, own in self.split(mask).items()}):
            return _objective(task, batch, mask.requires_grad)

    def scores(self, task: Task, batch: Batch, reference: Reference) -> Tensor:
        """Integrated gradients, as one weight on all units rises from 0 to 1. They add up to the whole effect."""
        total = torch.zeros(len(self))
        for step in range(self.STEPS):
            mask = torch.full_like(total, (step + 0.5) / self.STEPS, requires_grad=True)
            total += torch.autograd.grad(self.values(task, batch, reference, mask).sum(), mask)[0]
        return check_finite(total) / self.STEPS


class _WeightedSum(torch.autograd.Function):
    """weights @ the parts, which already lie stacked in a buffer. `torch.cat` would keep a copy for every inlet."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, stacked: Tensor, *parts: Tensor) -> Tensor:
        ctx.weights, ctx.stacked, ctx.sizes = weights.detach(), stacked, list(map(len, parts))
        return weights @ stacked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return grad @ ctx.stacked.T, None, *(ctx.weights.T @ grad).split(ctx.sizes)


class EdgeMask(Masked):
    STEPS = 5

    def __init__(self, model: Model) -> None:
        self.paths = paths = Paths(model)
        self.sites, self._sizes = list(paths.spans), [len(inlet.inputs) * inlet.reach for inlet in paths.inlets]
        self._starts = [0, *accumulate(self._sizes)]
        # A group is the edges from one site to one inlet, through queries, keys or values.
        sites = torch.cat([torch.full((span.stop - span.start,), at) for at, span in enumerate(paths.spans.values())])
        groups = []
        for number, inlet in enumerate(paths.inlets):
            kinds = torch.tensor([4 * number + " qkv".index(each.via or " ") for each in inlet.inputs])
            groups.append((kinds[:, None] * len(paths.spans) + sites[: inlet.reach]).flatten())
        self.groups = torch.cat(groups)

    def edge(self, component: int) -> tuple[Part, Input]:
        inlet, start = [each for each in zip(self.paths.inlets, self._starts, strict=False) if each[1] <= component][-1]
        target, source = divmod(component - start, inlet.reach)
        return self.paths.sources[source], inlet.inputs[target]

    def values(self, task: Task, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        paths, first = self.paths, reference[self.paths.first]
        absent = dict(zip(paths.inlets, (1 - mask).split(self._sizes), strict=True))
        stacked, parts = first.new_empty(len(paths.sources), first.numel()), {}

        def keep(site: str, value: Tensor, layout: TokenLayout) -> None:
            parts[site] = paths.change(site, value.flatten(0, 1), reference[site]).to(stacked).flatten(1)
            stacked[paths.spans[site]] = parts[site].detach()

        def shift(inlet: Inlet) -> Tensor:
            before = [parts[site] for site, span in paths.spans.items() if span.stop <= inlet.reach]
            weights = absent[inlet].to(stacked).view(-1, inlet.reach)
            summed: Tensor = _WeightedSum.apply(weights, stacked[: inlet.reach], *before)
            return summed.view(-1, *first.shape)

        with hooked(task.model, {site: partial(keep, site) for site in self.sites}, reads=True):  # noqa: SIM117
            with paths.shifted(paths.inlets, shift):
                return _objective(task, batch, mask.requires_grad)

    def scores(self, task: Task, batch: Batch, reference: Reference) -> Tensor:
        """EAP-IG (Hanna et al., 2024): a source's change × an input's gradient, over blends of the embeddings."""
        paths, first = self.paths, reference[self.paths.first]
        with torch.no_grad():
            changes = paths.changes(reference, paths.read(batch)).flatten(1)
        zeros = {inlet: first.new_zeros(len(inlet.inputs), *first.shape, requires_grad=True) for inlet in paths.inlets}
        for step in range(self.STEPS):
            mixed = partial(blend, torch.tensor([(step + 1) / self.STEPS]), first)
            with hooked(task.model, {paths.first: mixed}), paths.shifted(paths.inlets, zeros.__getitem__):
                _objective(task, batch, True).sum().backward(inputs=list(zeros.values()))
        products = [zero.grad.flatten(1) @ changes[: inlet.reach].T for inlet, zero in zeros.items()]  # type: ignore[union-attr]
        return check_finite(torch.cat([each.flatten().float().cpu() for each in products])) / self.STEPS
