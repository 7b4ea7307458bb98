"""Running a model with some of its components replaced.

A component is a unit or an edge. A mask has a weight for each: 1 leaves it alone, and 0 gives it its reference value.
`Contrast` holds the cases and supplies those values. `UnitMask` and `EdgeMask` run the model under a mask.
"""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from workbench import Model
from workbench.studies.circuits.paths import Inlet, Input, Part, Paths
from workbench.toolkit import (
    QKV,
    Batch,
    MarginTask,
    Slots,
    TokenLayout,
    UnitIndex,
    check_finite,
    common_prefix,
    counterfactual,
    hooked,
    node_slots,
    read_sites,
    runner,
    slot_means,
    with_tokens,
)

T = TypeVar("T")
Reference = dict[str, Tensor]  # by site, the [node, ...] values that replaced components take


class Contrast:
    """Cases with their references: the activations on a case's counterfactual, or else the means of each slot."""

    def __init__(self, task: MarginTask) -> None:
        self.task = task
        self.is_paired = [case.counterfactual is not None for case in task.cases]
        self.counterfactuals = []  # a case that has none stands in for it, and that run is not used
        for row, sequence in enumerate(task.sequences):
            self.counterfactuals.append(counterfactual(task, row) if self.is_paired[row] else sequence)
        slots = Slots(task.sequences)
        self.slots = slots.by_row
        self.tokens = slots.texts(task.model)
        # These leading tokens are the same in every run, so they are no part of a circuit.
        self.cached = common_prefix(task.sequences + self.counterfactuals)
        self._sites: Sequence[str] = ()
        self._means: dict[str, Tensor] = {}

    def prepare(self, sites: Sequence[str], rows: Sequence[int]) -> None:
        """Chooses the sites of the references, and takes any means that are needed from these rows."""
        self._sites = sites
        if all(self.is_paired):
            return
        part = self.subset(rows)
        all_units = dict.fromkeys(sites, slice(None))
        n_slots = len(self.tokens) + 1  # one more for the tokens of answers
        self._means = slot_means(self.task.model, part.task.sequences, part.slots, n_slots, all_units)

    def subset(self, rows: Sequence[int]) -> Self:
        part = copy.copy(self)
        part.task = self.task.subset(rows)
        part.is_paired = [self.is_paired[row] for row in rows]
        part.counterfactuals = [self.counterfactuals[row] for row in rows]
        part.slots = [self.slots[row] for row in rows]
        return part

    def total(self, work: Callable[[Batch, Reference], T], label: str | None = None) -> T:
        """As `runner.total`. No two rows share a node, as their counterfactuals differ."""

        def do_batch(batch: Batch) -> T:
            return work(batch, self.reference(batch))

        task = self.task
        return runner.total(task.model, task.sequences, do_batch, share="prefix", cache=self.cached, label=label)

    def collect(self, work: Callable[[Batch, Reference], Iterable[T]], label: str | None = None) -> list[T]:
        """As `runner.collect`."""

        def do_batch(batch: Batch) -> Iterable[T]:
            return work(batch, self.reference(batch))

        task = self.task
        return runner.collect(task.model, task.sequences, do_batch, share="prefix", cache=self.cached, label=label)

    def node_slots(self, batch: Batch) -> Tensor:
        return node_slots(batch, self.slots, beyond=len(self.tokens))

    def reference(self, batch: Batch) -> Reference:
        by_site = read_sites(self.task.model, with_tokens(batch, self.counterfactuals), self._sites)
        reference = {site: value.flatten(0, 1) for site, value in by_site.items()}
        unpaired = [batch.all_nodes(place) for place, row in enumerate(batch.rows) if not self.is_paired[row]]
        if unpaired:
            nodes = torch.cat(unpaired)
            slots = self.node_slots(batch)[nodes]
            for site, value in reference.items():
                reference[site] = value.index_put((nodes.to(value.device),), self._means[site][slots].to(value))
        return reference


class Masked(ABC):
    """A model whose components are numbered, so that a mask is one vector."""

    sites: Sequence[str]  # at which it needs a reference
    groups: Tensor  # [component]; the random control swaps a component for another of its group

    def __len__(self) -> int:
        return len(self.groups)

    @abstractmethod
    def values(self, task: MarginTask, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        """Each row's objective under a mask. It can be differentiated by the mask."""

    @abstractmethod
    def scores(self, task: MarginTask, batch: Batch, reference: Reference) -> Tensor:
        """[component]: estimates of what each adds to the sum of the objectives."""


def _objective(task: MarginTask, batch: Batch, *, grad: bool) -> Tensor:
    with runner.frozen_weights(task.model):
        return task.objective(batch, runner.forward(task.model, batch, grad=grad))


def blend(weights: Tensor, reference: Tensor, value: Tensor, layout: TokenLayout | None = None) -> Tensor:
    """[batch, token, unit, ...]: each unit's weight of its own value, and the rest of its reference."""
    after_unit = [1] * (value.ndim - 3)  # a head has one more axis
    return torch.lerp(reference.view_as(value), value, weights.to(value).view(-1, *after_unit))


class UnitMask(Masked):
    """The components are the units of an index. A group is a site."""

    STEPS = 4

    def __init__(self, index: UnitIndex[Any]) -> None:
        self.index = index
        self.sites = index.sites
        self._sizes = [columns.stop - columns.start for columns in index.columns.values()]
        self.groups = torch.arange(len(self._sizes)).repeat_interleave(torch.tensor(self._sizes))

    def split(self, mask: Tensor) -> dict[str, Tensor]:
        """The weights at each site."""
        return dict(zip(self.sites, mask.split(self._sizes), strict=True))

    def values(self, task: MarginTask, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        hooks = {site: partial(blend, weights, reference[site]) for site, weights in self.split(mask).items()}
        with hooked(task.model, hooks):
            return _objective(task, batch, grad=mask.requires_grad)

    def scores(self, task: MarginTask, batch: Batch, reference: Reference) -> Tensor:
        """Integrated gradients, as one weight on all units rises from 0 to 1. They add up to the whole effect."""
        total = torch.zeros(len(self))
        for step in range(self.STEPS):
            mask = torch.full_like(total, (step + 0.5) / self.STEPS, requires_grad=True)
            (slopes,) = torch.autograd.grad(self.values(task, batch, reference, mask).sum(), mask)
            total += slopes
        return check_finite(total) / self.STEPS


class EdgeMask(Masked):
    """The components are edges, numbered by inlet, then by input, then by source.

    A group is the edges from one site to one inlet, through its queries, its keys or its values.
    """

    STEPS = 5

    def __init__(self, model: Model) -> None:
        self.paths = Paths(model)
        self.sites = list(self.paths.spans)
        self._sizes = [len(inlet.inputs) * inlet.reach for inlet in self.paths.inlets]
        self._starts = [0, *accumulate(self._sizes)]
        self.groups = self._number_groups()

    def _number_groups(self) -> Tensor:
        site_of_source = torch.empty(len(self.paths.sources), dtype=torch.long)
        for number, span in enumerate(self.paths.spans.values()):
            site_of_source[span] = number
        all_vias = ("", *QKV)
        groups = []
        for number, inlet in enumerate(self.paths.inlets):
            for target in inlet.inputs:
                target_kind = number * len(all_vias) + all_vias.index(target.via)
                groups.append(target_kind * len(self.sites) + site_of_source[: inlet.reach])
        return torch.cat(groups)

    def edge(self, component: int) -> tuple[Part, Input]:
        """A component's source and target."""
        number = bisect_right(self._starts, component) - 1
        inlet = self.paths.inlets[number]
        target, source = divmod(component - self._starts[number], inlet.reach)
        return self.paths.sources[source], inlet.inputs[target]

    def values(self, task: MarginTask, batch: Batch, reference: Reference, mask: Tensor) -> Tensor:
        """Each input reads the stream, plus each earlier source's change to its reference × (1 − the edge's weight)."""
        paths = self.paths
        embedding = reference[paths.embedding_site]
        replaced_shares = dict(zip(paths.inlets, (1 - mask).split(self._sizes), strict=True))
        changes: dict[str, Tensor] = {}  # by site, [source, node × width]
        stacked = embedding.new_empty(len(paths.sources), embedding.numel())  # the same without gradients

        def keep_change(site: str, value: Tensor, layout: TokenLayout) -> None:
            changes[site] = paths.change(site, value.flatten(0, 1), reference[site]).to(stacked).flatten(1)
            stacked[paths.spans[site]] = changes[site].detach()

        def shift(inlet: Inlet) -> Tensor:
            earlier = [changes[site] for site in paths.sites_before(inlet)]
            shares = replaced_shares[inlet].to(stacked).view(-1, inlet.reach)  # [input, source]
            summed: Tensor = _WeightedSum.apply(shares, stacked[: inlet.reach], *earlier)
            return summed.view(-1, *embedding.shape)

        hooks = {site: partial(keep_change, site) for site in self.sites}
        with hooked(task.model, hooks, reads=True), paths.shifted(paths.inlets, shift):
            return _objective(task, batch, grad=mask.requires_grad)

    def scores(self, task: MarginTask, batch: Batch, reference: Reference) -> Tensor:
        """EAP-IG (Hanna et al., 2024): a source's change × an input's gradient, over blends of the embeddings."""
        paths = self.paths
        embedding = reference[paths.embedding_site]
        with torch.no_grad():
            changes = paths.changes(reference, paths.read(batch)).flatten(1)  # [source, node × width]

        # A shift of zero changes nothing, and gathers each input's gradient over the steps.
        shifts = {}
        for inlet in paths.inlets:
            shifts[inlet] = embedding.new_zeros(len(inlet.inputs), *embedding.shape, requires_grad=True)
        for step in range(self.STEPS):
            hooks = {paths.embedding_site: partial(blend, torch.tensor([(step + 1) / self.STEPS]), embedding)}
            with hooked(task.model, hooks), paths.shifted(paths.inlets, shifts.__getitem__):
                _objective(task, batch, grad=True).sum().backward(inputs=list(shifts.values()))

        scores = []
        for inlet, shift in shifts.items():
            assert shift.grad is not None
            products = shift.grad.flatten(1) @ changes[: inlet.reach].T  # [input, source]
            scores.append(products.flatten().float().cpu())
        return check_finite(torch.cat(scores)) / self.STEPS


class _WeightedSum(torch.autograd.Function):
    """weights @ the parts, which already lie stacked in a buffer. `torch.cat` would keep a copy for every inlet."""

    @staticmethod
    def forward(ctx: Any, weights: Tensor, stacked: Tensor, *parts: Tensor) -> Tensor:
        ctx.weights = weights.detach()
        ctx.stacked = stacked
        ctx.sizes = [len(part) for part in parts]
        return weights @ stacked

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        for_weights = grad @ ctx.stacked.T
        for_parts = (ctx.weights.T @ grad).split(ctx.sizes)
        return for_weights, None, *for_parts
