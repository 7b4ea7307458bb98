"""The nodes and edges of a circuit that has been chosen: where each part acts, and what passes between the parts.

These are estimates from gradients, on a few cases. They draw the circuit, and play no part in choosing or testing it.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.studies.circuits.circuits import CircuitEdge, CircuitNode
from workbench.studies.circuits.masks import Contrast, EdgeMask, Reference, UnitMask, blend
from workbench.studies.circuits.paths import EMBEDDING, LOGITS, Part, Paths
from workbench.toolkit import Batch, TokenLayout, Unit, batch_gradients, by_site, hooked, runner

EDGES_PER_UNIT = 8  # so many of the strongest edges are kept


def link_units(
    masked: UnitMask, cases: Contrast, chosen: list[int], scores: Tensor, embedding_site: str | None
) -> tuple[list[CircuitNode], list[CircuitEdge]]:
    """A node for each of the chosen components of a circuit of units, and the strongest edges between them."""
    tracer = _EdgeTracer(masked, cases, chosen, embedding_site)
    weights, by_slot = cases.total(tracer.trace, "Edges")
    slots = dict(zip(tracer.sources, by_slot.argmax(0).tolist(), strict=True))
    nodes = []
    for component in chosen:
        unit = masked.index.unit(component)
        nodes.append(CircuitNode(unit, unit.layer, position=slots[unit], effect=float(scores[component])))
    return nodes, _strongest_edges(weights / len(cases.task), tracer.sources, EDGES_PER_UNIT * len(chosen))


class _CutPass(NamedTuple):
    """A forward pass in which the graph of gradients is cut at the circuit's units and at the embedding."""

    objective: Tensor  # summed over the batch
    before_cut: dict[str, Tensor]  # by site, the circuit's units as they were computed
    after_cut: dict[str, Tensor]  # the same values as leaves, from which the model went on


class _EdgeTracer:
    """An edge's weight is the source's change from its reference × the gradient that reaches it through the target.

    That gradient passes through whatever the mask leaves free, and stops at the circuit's other units.
    """

    def __init__(self, masked: UnitMask, cases: Contrast, chosen: list[int], embedding_site: str | None) -> None:
        self.cases = cases
        self.embedding_site = embedding_site
        mask = torch.zeros(len(masked))
        mask[chosen] = 1
        self.mask_by_site = masked.split(mask)
        self.units: list[Unit] = sorted(masked.index.unit(component) for component in chosen)
        self.indexes = by_site(self.units)
        # Both are in the order in which they run.
        self.sources: list[Unit | str] = list(self.units)
        self.sites = list(self.indexes)
        if embedding_site:
            self.sources.insert(0, EMBEDDING)
            self.sites.insert(0, embedding_site)

    def trace(self, batch: Batch, reference: Reference) -> tuple[Tensor, Tensor]:
        """A batch's [target, source] weights, with the logits as the last target, and its [slot, source] effects."""
        cut = self._forward(batch, reference)
        leaves = [cut.after_cut[site] for site in self.sites]
        changes = [self._change(site, cut.after_cut[site], reference) for site in self.sites]
        gradients_of = partial(torch.autograd.grad, retain_graph=True, materialize_grads=True)

        weights = torch.zeros(len(self.sources) + 1, len(self.sources))
        slopes = list(gradients_of(cut.objective, leaves))
        weights[-1] = self._effects(changes, slopes).sum(0)
        # From the last unit to the first, each hands its whole gradient on to the sites before it.
        for unit in reversed(self.units):
            n_earlier = self.sites.index(unit.site)
            output = cut.before_cut[unit.site]
            if n_earlier == 0 or not output.requires_grad:
                continue
            column = self.indexes[unit.site].index(unit.index)
            unit_slope = torch.zeros_like(slopes[n_earlier])
            unit_slope[:, :, column] = slopes[n_earlier][:, :, column]
            through_unit = gradients_of(output, leaves[:n_earlier], unit_slope)
            for number, slope in enumerate(through_unit):
                slopes[number] = slopes[number] + slope
            incoming = self._effects(changes, through_unit).sum(0)
            weights[self.sources.index(unit), : len(incoming)] = incoming
        return weights, _sizes_by_slot(self.cases, batch, self._effects(changes, slopes))

    def _forward(self, batch: Batch, reference: Reference) -> _CutPass:
        before_cut: dict[str, Tensor] = {}
        after_cut: dict[str, Tensor] = {}

        def cut_embedding(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
            after_cut[site] = value.detach().requires_grad_()
            return after_cut[site]

        def cut_units(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
            blended = blend(self.mask_by_site[site], reference[site], value.detach())
            if site not in self.indexes:
                return blended
            before_cut[site] = value[:, :, self.indexes[site]]
            after_cut[site] = before_cut[site].detach().requires_grad_()
            return blended.index_copy(2, torch.tensor(self.indexes[site], device=value.device), after_cut[site])

        hooks = {site: partial(cut_units, site) for site in self.mask_by_site}
        if self.embedding_site:
            hooks[self.embedding_site] = partial(cut_embedding, self.embedding_site)
        task = self.cases.task
        with torch.enable_grad(), runner.frozen_weights(task.model), hooked(task.model, hooks):
            objective = task.objective(batch, runner.forward(task.model, batch, grad=True)).sum()
        return _CutPass(objective, before_cut, after_cut)

    def _change(self, site: str, value: Tensor, reference: Reference) -> Tensor:
        """[node, source, ...]: how far a site's sources are from their references."""
        value = value.detach().flatten(0, 1).float()
        if site == self.embedding_site:
            return (value - reference[site])[:, None]
        return value - reference[site][:, self.indexes[site]]

    @staticmethod
    def _effects(changes: Sequence[Tensor], slopes: Sequence[Tensor]) -> Tensor:
        """[node, source]: change × gradient, for as many sites as there are slopes."""
        effects = []
        for change, slope in zip(changes, slopes, strict=False):
            products = (change * slope.reshape_as(change).float()).cpu()
            effects.append(products.reshape(*change.shape[:2], -1).sum(2))
        return torch.cat(effects, 1)


def _strongest_edges(weights: Tensor, sources: list[Unit | str], count: int) -> list[CircuitEdge]:
    """The `count` largest of [target, source] weights, and each source's largest so that none hangs alone."""
    strongest = weights.abs().flatten().argsort(descending=True, stable=True)[:count]
    kept = {divmod(place, len(sources)) for place in strongest.tolist()}
    for source in range(len(sources)):
        kept.add((int(weights[:, source].abs().argmax()), source))

    targets = [*sources, LOGITS]
    edges = []
    for target, source in sorted(kept):
        weight = float(weights[target, source])
        if weight != 0:
            edges.append(CircuitEdge(sources[source], targets[target], weight))
    return sorted(edges, key=lambda edge: -abs(edge.weight))


def link_edges(
    masked: EdgeMask, cases: Contrast, chosen: list[int], scores: Tensor
) -> tuple[list[CircuitNode], list[CircuitEdge]]:
    """The chosen components of a circuit of edges, and a node for each head and MLP that they join.

    A node's effect is the sum of the edges that leave it.
    """
    edges = []
    effects: dict[Part, float] = defaultdict(float)
    for component in chosen:
        source, target = masked.edge(component)
        first, last = target.parts[0], target.parts[-1]
        via = target.via
        if first != last:
            via += f", which heads {first.index} to {last.index} share"
        weight = float(scores[component])
        edges.append(CircuitEdge(source, first, weight, via))
        effects[source] += weight
        effects.setdefault(first, 0.0)

    slots = _strongest_slots(masked.paths, cases)
    nodes = []
    for part, effect in effects.items():
        if part not in (EMBEDDING, LOGITS):
            nodes.append(CircuitNode(part, masked.paths.layers[part], position=slots[part], effect=effect))
    return sorted(nodes, key=lambda node: -abs(node.effect)), edges


def _strongest_slots(paths: Paths, cases: Contrast) -> dict[Part, int]:
    """For each head and MLP, the slot at which its change matters most."""

    def measure_batch(batch: Batch, reference: Reference) -> Tensor:
        gradients = batch_gradients(paths.model, batch, list(paths.spans), cases.task.objective, reference)
        effects = []
        for site, products in gradients.contributions().items():
            span = paths.spans[site]
            effects.append(products.reshape(len(products), span.stop - span.start, -1).sum(2).cpu())
        return _sizes_by_slot(cases, batch, torch.cat(effects, 1))

    by_slot = cases.total(measure_batch)
    return dict(zip(paths.sources, by_slot.argmax(0).tolist(), strict=True))


def _sizes_by_slot(cases: Contrast, batch: Batch, effects: Tensor) -> Tensor:
    """[slot, source]: the summed sizes of [node, source] effects. Tokens of answers count for the last slot."""
    slots = cases.node_slots(batch).clamp(max=len(cases.tokens) - 1)
    return torch.zeros(len(cases.tokens), effects.shape[1]).index_add_(0, slots, effects.abs())


def link_ends(cases: Contrast, edges: list[CircuitEdge], gap: float) -> list[CircuitNode]:
    """The embedding's node if an edge leaves it, and that of the logits, whose effect is the whole gap."""
    nodes = []
    weights = [edge.weight for edge in edges if edge.source == EMBEDDING]
    if weights:
        nodes.append(CircuitNode(EMBEDDING, layer=-1, position=_first_changed_slot(cases), effect=sum(weights)))
    nodes.append(CircuitNode(LOGITS, cases.task.model.n_layers, position=len(cases.tokens) - 1, effect=gap))
    return nodes


def _first_changed_slot(cases: Contrast) -> int:
    """The slot at which prompts most often begin to differ from their counterfactual, or else from the first prompt."""
    sequences = cases.task.sequences
    counts = torch.zeros(len(cases.tokens))
    for row, sequence in enumerate(sequences):
        other = cases.counterfactuals[row] if cases.is_paired[row] else sequences[0]
        tokens = zip(cases.slots[row], sequence.ids, other.ids, strict=False)
        changed = [slot for slot, token, other_token in tokens if token != other_token]
        counts[changed[0] if changed else 0] += 1
    return int(counts.argmax())
