"""Where a circuit's parts act, and the edges between its units. Both are estimated on a few cases."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.causal.paths import EMBEDDING, LOGITS, Part, Paths
from workbench.causal.units import Unit, by_site
from workbench.circuits.contrast import Contrast, Reference
from workbench.circuits.graph import Edge
from workbench.circuits.masks import UnitMask, blend
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout

EDGES_EACH = 8  # the strongest edges that are kept for each unit


def unit_links(
    masked: UnitMask, cases: Contrast, units: Sequence[Unit], mask: Tensor, first: str | None
) -> tuple[list[int], list[Edge]]:
    """Each unit's slot, and the strongest edges. `first` is the site of the embedding.

    An edge's weight is the source's change from its reference × the gradient that reaches it through the target alone.
    The gradient passes through whatever the mask leaves free, and stops at the circuit's other units.
    """
    model, indexes, weights = cases.task.model, by_site(units), masked.split(mask)
    parts: list[Any] = [*[EMBEDDING] * bool(first), *sorted(units)]
    sites = [*filter(None, [first]), *dict.fromkeys(unit.site for unit in sorted(units))]
    indexes = {site: sorted(indexes.get(site, [])) for site in sites}

    def work(batch: Batch, reference: Reference) -> tuple[Tensor, Tensor]:
        outputs: dict[str, Tensor] = {}
        leaves: dict[str, Tensor] = {}

        def cut(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
            if site == first:
                leaves[site] = value.detach().requires_grad_()
                return leaves[site]
            changed = blend(weights[site], reference[site], value.detach())
            if site not in indexes:
                return changed
            outputs[site] = value[:, :, indexes[site]]
            leaves[site] = outputs[site].detach().requires_grad_()
            return changed.index_copy(2, torch.tensor(indexes[site], device=value.device), leaves[site])

        def products(slopes: Sequence[Tensor]) -> Tensor:
            """[node, part]"""
            found = [(move * slope.flatten(0, 1).float()).cpu() for move, slope in zip(moves, slopes, strict=False)]
            return torch.cat(
                [
                    own.reshape(len(own), len(indexes[site]) or 1, -1).sum(2)
                    for site, own in zip(sites, found, strict=False)
                ],
                1,
            )

        with torch.enable_grad(), hooked(model, {site: partial(cut, site) for site in {*sites, *masked.sites}}):
            total = cases.task.objective(batch, runner.forward(model, batch, grad=True)).sum()
        inputs = [leaves[site] for site in sites]
        moves = [
            leaves[site].detach().flatten(0, 1).float() - reference[site][:, indexes[site] or slice(None)]
            for site in sites
        ]
        options: dict[str, Any] = {"retain_graph": True, "materialize_grads": True}
        slopes = list(torch.autograd.grad(total, inputs, **options))
        into = torch.zeros(len(parts) + 1, len(parts))  # [target, source]; the last target is the logits
        into[-1] = products(slopes).sum(0)
        for target, unit in reversed(list(enumerate(parts))[bool(first) :]):
            at, column = sites.index(unit.site), indexes[unit.site].index(unit.index)
            if at and outputs[unit.site].requires_grad:
                wanted = torch.zeros_like(slopes[at])
                wanted[:, :, column] = slopes[at][:, :, column]
                through = torch.autograd.grad(outputs[unit.site], inputs[:at], wanted, **options)
                slopes[:at] = [one + other for one, other in zip(slopes, through, strict=False)]
                found = products(through).sum(0)
                into[target, : len(found)] = found
        return into, _by_slot(cases, batch, products(slopes))

    into, by_slot = (
        torch.stack(each).sum(0) for each in zip(*(found for _, found in cases.run(work, "Edges")), strict=True)
    )
    into /= len(cases.task)
    strongest = into.abs().flatten().argsort(descending=True, stable=True)[: EDGES_EACH * len(units)]
    kept = {divmod(int(at), len(parts)) for at in strongest}
    kept |= {(int(into[:, source].abs().argmax()), source) for source in range(len(parts))}  # so that none hangs alone
    targets = [*parts, LOGITS]
    edges = [
        Edge(parts[source], targets[to], float(into[to, source])) for to, source in sorted(kept) if into[to, source]
    ]
    slots = dict(zip(parts, by_slot.argmax(0).tolist(), strict=True))
    return [slots[unit] for unit in units], sorted(edges, key=lambda edge: -abs(edge.weight))


def source_slots(paths: Paths, cases: Contrast) -> dict[Part, int]:
    """For each head and MLP, the slot at which its change matters most."""

    def work(batch: Batch, reference: Reference) -> Tensor:
        found = gradients(paths.model, batch, list(paths.spans), cases.task.objective, reference).contributions()
        sizes = [span.stop - span.start for span in paths.spans.values()]
        each = [own.reshape(len(own), size, -1).sum(2).cpu() for own, size in zip(found.values(), sizes, strict=True)]
        return _by_slot(cases, batch, torch.cat(each, 1))

    by_slot = torch.stack([found for _, found in cases.run(work)]).sum(0)
    return dict(zip(paths.sources, by_slot.argmax(0).tolist(), strict=True))


def _by_slot(cases: Contrast, batch: Batch, products: Tensor) -> Tensor:
    """[slot, part]: the sizes of [node, part] products. Tokens of answers count for the last slot."""
    slots = cases.node_slots(batch).clamp(max=len(cases.tokens) - 1)
    return torch.zeros(len(cases.tokens), products.shape[1]).index_add_(0, slots, products.abs())
