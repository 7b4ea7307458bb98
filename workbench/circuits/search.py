"""`wb.circuit`: rank the components on some cases, and measure the leaders on others."""

import random
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.causal.pairs import counterfactual
from workbench.causal.paths import EMBEDDING, LOGITS, Part
from workbench.causal.units import KINDS, UnitIndex
from workbench.circuits.contrast import Contrast
from workbench.circuits.faithfulness import UNMEASURED, Point, curve, doubts, leaders, measure
from workbench.circuits.graph import Edge, Node
from workbench.circuits.links import source_slots, unit_links
from workbench.circuits.masks import EdgeMask, Masked, UnitMask
from workbench.circuits.ranking import learn_order, mean_scores
from workbench.circuits.report import Circuit
from workbench.circuits.slots import check_positions
from workbench.core.dictionary import FEATURES
from workbench.core.sites import public_sites, site_kind, site_name
from workbench.core.structure import HOOKS, RESID_PRE
from workbench.core.tensors import check_gradients
from workbench.inputs.cases import case_text, locate
from workbench.inputs.reading import Cases
from workbench.inputs.splits import MIN_RELATED_SETS, Split, as_split, related_sets
from workbench.loading.model import Model, check_model
from workbench.loading.saving import source_name
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choices, check_count, check_seed

UNITS = ("neurons", "heads", "experts", "features", "edges")
MAX_SIZE = 4096
_CURVE = (1 / 8, 1 / 4, 1 / 2, 1, 2, 4)  # times the size
_SCORED, _DRAWN = 256, 8  # the most cases that rank the components, and that estimate positions and units' edges


def circuit(
    model: Model,
    cases: Cases | Split,
    *,
    units: str | Sequence[str] | None = None,
    size: int = 128,
    steps: int = 96,
    metric: Metric | None = None,
    seed: int = 0,
) -> Circuit:
    """Find `size` units that carry the cases' margin (or `metric`), and test them on held-out cases.

        found = wb.circuit(model, cases, units="neurons", size=128)
        print(found.faithfulness, found.units[:5], found.edges[:5])

    Outside the circuit, units take their values on each case's counterfactual, or their means if it has none. `units`
    is any of "neurons", "heads", "experts" and "features"; by default all that the model has. With "edges", the circuit
    is `size` edges among heads and MLPs. Gradients rank them, and `steps` steps of training refine that order.
    """
    check_model(model)
    check_gradients(model.hf)
    size, steps, seed = check_count("size", size), check_count("steps", steps, 0), check_seed(seed)
    listed, (search, validation, held_out) = as_split(cases, seed)
    task = MarginTask(model, listed, metric)
    check_positions(task, (row for row, case in enumerate(listed) if case.counterfactual is None), "Means need")
    (known_rows, held_out), left_out = _aligned(task, search + validation, held_out)
    everything = Contrast(task.subset(known_rows + held_out))
    kinds, masked = _components(model, units)
    if size > min(len(masked), MAX_SIZE):
        limit = (
            f"the model has {len(masked):,} {' and '.join(kinds)}"
            if size > len(masked)
            else f"the limit is {MAX_SIZE:,}"
        )
        raise WorkbenchError(f"size is {size:,}, but {limit}. Ask for fewer.")
    first = site_name(0, RESID_PRE) if RESID_PRE in model.structure.places[0] else None
    rows = random.Random(seed).sample(range(len(known_rows)), len(known_rows))
    everything.prepare(list(dict.fromkeys([*masked.sites, *filter(None, [first])])), rows)
    known, unseen = everything.subset(rows), everything.subset(range(len(rows), len(everything.task)))

    ends = measure(masked, unseen, [torch.ones(len(masked)), torch.zeros(len(masked))], "Measuring the gap")
    notes = doubts(listed, held_out, ends, metric is None)
    if "neurons" in kinds and "experts" not in kinds and any(layer.experts for layer in model.layers):
        notes.append(
            "Routing ran freely, so a neuron whose expert did not run on the counterfactual was replaced by 0."
        )
    scores = mean_scores(masked, everything.subset(rows[:_SCORED]))
    order = scores.abs().argsort(descending=True, stable=True)
    if steps and size < len(masked):
        order = learn_order(masked, known, order, size, steps, seed)
    sizes = sorted({min(max(round(size * factor), 1), len(masked)) for factor in _CURVE})
    points, values = curve(masked, unseen, order, sizes, ends, seed)
    if any(note.startswith(UNMEASURED) for note in notes):
        points = [Point.unmeasured(size) for size in sizes]
    point = points[sizes.index(size)]
    if size < len(masked) and abs(point.random - 1) <= abs(point.faithfulness - 1) + 0.1:
        notes.append("A random circuit does about as well. Try counterfactuals that differ less from their prompts.")
    drawn, chosen = everything.subset(rows[:_DRAWN]), order[:size].tolist()
    if isinstance(masked, UnitMask):
        found = [masked.index.unit(column) for column in chosen]
        slots, edges = unit_links(masked, drawn, found, leaders(order, size), first)
        nodes = [
            Node(unit, unit.layer, at, float(scores[own])) for unit, at, own in zip(found, slots, chosen, strict=True)
        ]
    else:
        nodes, edges = _edge_graph(masked, drawn, chosen, scores)
    last, gap = len(everything.tokens) - 1, float((ends[0] - ends[1]).mean())
    if any(edge.source == EMBEDDING for edge in edges):
        nodes.append(Node(EMBEDDING, -1, _first_change(known), sum(e.weight for e in edges if e.source == EMBEDDING)))
    return Circuit(
        model=source_name(model),
        kinds=kinds,
        size=size,
        nodes=[*nodes, Node(LOGITS, model.n_layers, last, gap)],
        edges=edges,
        tokens=everything.tokens,
        curve=points,
        prompts=[case_text(case) for case in unseen.task.cases],
        full=ends[0],
        empty=ends[1],
        alone=values[sizes.index(size)],
        n_means=everything.paired.count(False),
        n_searched=len(rows),
        notes=notes + left_out,
    )


def _aligned(task: MarginTask, *parts: list[int]) -> tuple[list[list[int]], list[str]]:
    """The rows whose counterfactual is as long as their prompt, and a note on the others if they are a minority."""
    paired = [row for row, case in enumerate(task.cases) if case.counterfactual is not None]
    unequal = [
        row for row in paired if len(counterfactual(task, row, any_length=True).ids) != len(task.sequences[row].ids)
    ]
    kept = [sorted(set(rows).difference(unequal)) for rows in parts]
    if not unequal:
        return kept, []
    if (
        2 * len(unequal) > len(task)
        or min(len(related_sets(task.subset(rows).cases)) for rows in kept) < MIN_RELATED_SETS
    ):
        counterfactual(task, unequal[0])  # raises
    note = (
        f"{len(unequal)} of {len(task)} cases are left out, because their counterfactual has another number of tokens. "
        f"The first is {locate(task.cases[unequal[0]], unequal[0])}."
    )
    warnings.warn(note, stacklevel=3)
    return kept, [note]


def _components(model: Model, units: Any) -> tuple[list[str], Masked]:
    model.structure.require(HOOKS, model.name)
    present = {site_kind(site) for site in public_sites(model)}
    sites = {name: [site_kind(KINDS[name](0, 0).site)] for name in UNITS[:3]}
    sites["features"] = sorted(kind for kind in present if kind.endswith(FEATURES))
    default = [name for name, own in sites.items() if present.intersection(own)] or ["neurons"]
    kinds = check_choices("units", default if units is None else units, UNITS)
    if "edges" in kinds:
        if len(kinds) > 1:
            raise WorkbenchError("A circuit of edges joins heads and MLPs. Give units='edges' alone.")
        return kinds, EdgeMask(model)
    if "features" in kinds and not sites["features"]:
        raise WorkbenchError("No SAE is attached, so there are no features. Call wb.attach_sae first.")
    return kinds, UnitMask(UnitIndex(model, *(site for name in kinds for site in sites[name])))


def _edge_graph(masked: Any, cases: Contrast, chosen: list[int], scores: Tensor) -> tuple[list[Node], list[Edge]]:
    """A node's effect is the sum of the edges that leave it."""
    edges, effects = [], defaultdict[Part, float](float)
    for component in chosen:
        source, (targets, via) = masked.edge(component)
        shared = f", which heads {targets[0].index} to {targets[-1].index} share" if len(targets) > 1 else ""
        edges.append(Edge(source, targets[0], float(scores[component]), via + shared))
        effects[source] += edges[-1].weight
        effects[targets[0]] += 0
    slots, layers = source_slots(masked.paths, cases), masked.paths.layers
    nodes = [Node(part, layers[part], slots[part], effect) for part, effect in effects.items() if part in layers]
    return sorted(nodes, key=lambda node: -abs(node.effect)), edges


def _first_change(cases: Contrast) -> int:
    """The slot at which prompts most often differ from what replaces them."""
    counts = torch.zeros(len(cases.tokens))
    for own, other, slots, paired in zip(cases.task.sequences, cases.others, cases.slots, cases.paired, strict=True):
        pairs = zip(own.ids, other.ids if paired else cases.task.sequences[0].ids, slots, strict=False)
        counts[next((slot for one, two, slot in pairs if one != two), 0)] += 1
    return int(counts.argmax())
