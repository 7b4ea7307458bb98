"""`wb.graph`: a circuit by layer and position, as HTML that needs no kernel and no network."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from workbench.causal.units import Expert, Head, Neuron, Unit
from workbench.circuits.explanations import Explanation
from workbench.circuits.graph import Node
from workbench.circuits.report import Circuit
from workbench.display.circuits import faithfulness_text
from workbench.display.style import BLUE, ORANGE, visible
from workbench.meanings.descriptions import Description
from workbench.support.errors import WorkbenchError
from workbench.support.storage import PathLike, as_path, atomic_write

_STEP, _GAP, _LEFT, _FOOT, _WIDTH = 20, 14, 76, 64, 640  # pixels: of a node, between cells, and of the margins
_NAMED = 48  # up to this many nodes, each has its name beside it
_FAINT, _LISTED = 60, 8  # the edges that show before a click, and those that a node's panel lists on each side

# Colours are translucent or inherited, so that the graph is legible in any theme.
_STYLE = """<style>
.wb-graph { display: flex; flex-wrap: wrap; gap: 12px; font: 13px/1.45 var(--jp-ui-font-family, sans-serif); }
.wb-graph-plot { flex: 1 1 560px; min-width: 0; overflow-x: auto; display: flex; }
.wb-graph svg { max-width: none !important; flex: none; }
.wb-graph .wb-layers { position: sticky; left: 0; background: var(--jp-layout-color1, Canvas); }
.wb-graph .wb-node text { paint-order: stroke; stroke: var(--jp-layout-color1, Canvas); stroke-width: 4px;
  stroke-linejoin: round; }
.wb-graph .wb-node:focus-visible rect { stroke: currentColor; stroke-dasharray: 2; }
.wb-graph text { fill: currentColor; font-size: 11px; white-space: pre; }
.wb-graph .wb-band { fill: #8881; }
.wb-graph .wb-edge { fill: none; opacity: 0; pointer-events: none; }
.wb-graph:not(.wb-picked) .wb-edge.wb-strong { opacity: 0.3; }
.wb-graph .wb-edge.wb-on { opacity: 0.85; }
.wb-graph .wb-node { cursor: pointer; outline: none; }
.wb-graph.wb-picked .wb-node:not(.wb-on) { opacity: 0.3; }
.wb-graph .wb-node.wb-this .wb-mark { stroke: currentColor; stroke-width: 3; }
.wb-graph aside { flex: 1 1 240px; border: 1px solid #8886; border-radius: 4px; padding: 4px 10px; min-width: 0;
  overflow-wrap: anywhere; align-self: flex-start; position: sticky; top: 0; }
.wb-graph aside p { margin: 5px 0; font-size: inherit; text-align: left; }
.wb-graph aside button { all: unset; cursor: pointer; text-decoration: underline; }
.wb-graph aside button:focus-visible { outline: 1px solid; }
</style>"""
# An attribute, since widgets run no script tags.
_CLICK = """const id = event.target.closest('[data-node]')?.dataset.node;
if (!id && !event.target.closest('svg')) return;
if (!id && event.isTrusted && this.closest('.wb-explorer')) return;  /* the explorer's choice keeps its mark */
this.classList.toggle('wb-picked', !!id);
const near = new Set([id]);
let room = 24;  /* the strongest edges come first */
for (const edge of this.querySelectorAll('.wb-edge')) {
  const ends = edge.dataset.ends.split(' ');
  if (edge.classList.toggle('wb-on', ends.includes(id) && room-- > 0)) ends.forEach(end => near.add(end));
}
for (const node of this.querySelectorAll('.wb-node')) {
  node.classList.toggle('wb-on', near.has(node.dataset.node));
  node.classList.toggle('wb-this', node.dataset.node === id);
}
for (const panel of this.querySelectorAll('[data-panel]')) panel.hidden = panel.dataset.panel !== (id ?? '');"""
_KEY = """if (event.key === 'Enter' && event.target.matches('.wb-node')) {
  event.stopPropagation();
  event.target.dispatchEvent(new MouseEvent('click', {bubbles: true}));
}"""


@dataclass(frozen=True, repr=False)
class Graph:
    """It shows itself in a notebook."""

    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "A circuit's graph. Show it in JupyterLab, or call .save('graph.html')."

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>Circuit</title>'
        with atomic_write(path, overwrite=overwrite) as draft:
            draft.write_text(
                f"<!doctype html><html><head>{head}</head><body>{self.html}</body></html>", "utf-8", "replace"
            )
        return as_path(path)


def graph(circuit: Circuit, *labels: Iterable[Explanation | Description]) -> Graph:
    """A circuit by layer and position. A click on a node shows its explanation, its effect and its edges.

        wb.graph(found, wb.explain(model, cases, found.units))

    `labels` are results of `wb.explain`, and of `wb.describe` for a second opinion from a corpus.
    """
    if not isinstance(circuit, Circuit):
        raise WorkbenchError(f"wb.graph draws the result of wb.circuit, not {circuit!r:.80}.")
    said: dict[Any, list[str]] = defaultdict(list)
    explained = set()
    for entry in (each for own in labels for each in (own if isinstance(own, Iterable) else [own])):
        if isinstance(entry, Explanation):
            said[entry.unit].append(repr(entry))
            explained |= {entry.unit} if entry.explained else set()
        elif isinstance(entry, Description):
            said[entry.neuron].append(f"From a corpus, {entry}")
        else:
            raise WorkbenchError(f"Labels are results of wb.explain or wb.describe, not {entry!r:.80}.")
    ids = {node.part: number for number, node in enumerate(circuit.nodes)}
    places, frame, layers, width, height = _layout(circuit)
    largest = (
        max((abs(node.effect) for node in circuit.nodes if node.layer >= 0 and node.part != "logits"), default=0) or 1
    )
    named = len(circuit.nodes) <= _NAMED
    nodes = [
        _node(node, ids[node.part], places[node.part], largest, node.part in explained or not labels, named)
        for node in circuit.nodes
    ]
    panels = [_panel(circuit, node, ids, said[node.part]) for node in circuit.nodes]
    key = (
        f"<p><b>A circuit of {circuit.size} {escape(' and '.join(circuit.kinds))}</b>, with "
        f"{faithfulness_text(circuit)} on held-out cases.</p><p>Click a node. Each stands at the token where it acts "
        "most, and a larger one has more effect. Blue raises the margin, and orange lowers it.</p>"
        f"<p>● neuron &nbsp;■ head &nbsp;◆ expert &nbsp;▲ other.{' A pale one is not explained.' * bool(labels)}</p>"
    )
    return Graph(
        f'{_STYLE}<div class="wb-graph" onclick="{escape(_CLICK)}" onkeydown="{escape(_KEY)}">'
        '<div class="wb-graph-plot">'
        f'<svg class="wb-layers" width="{_LEFT}" height="{height}">{layers}</svg>'
        f'<svg class="wb-graph-nodes" width="{width - _LEFT}" height="{height}" '
        f'viewBox="{_LEFT} 0 {width - _LEFT} {height}" role="group" aria-label="The circuit by layer and position">'
        f"{frame}{_edges(circuit, ids, places)}{''.join(nodes)}</svg></div>"
        f'<aside aria-live="polite"><div data-panel="">{key}</div>{"".join(panels)}</aside></div>'
    )


def _layout(circuit: Circuit) -> tuple[dict[Any, tuple[float, float]], str, str, int, int]:
    """Each node's centre, the axes, the layers' names, and the size. Empty layers and positions get no room."""
    cells: dict[tuple[int, int], list[Node]] = defaultdict(list)
    for node in circuit.nodes:
        cells[node.layer, node.position].append(node)
    layers, positions = (sorted(set(each)) for each in zip(*cells, strict=True))
    longest = max(len(_short(node)) for node in circuit.nodes)
    step = _STEP + (7 * longest if len(circuit.nodes) <= _NAMED else 0)
    fullest = {at: max(len(cells.get((layer, at), ())) for layer in layers) for at in positions}
    limits = range(max(fullest.values()), 0, -1)
    fits = (limit for limit in limits if sum(min(n, limit) * step + _GAP for n in fullest.values()) <= _WIDTH - _LEFT)
    across = next(fits, 1 if step > _STEP else 2)  # the most nodes on one line of a cell
    widths = {at: min(count, across) * step + _GAP for at, count in fullest.items()}
    spare = max(_WIDTH - _LEFT - sum(widths.values()), 0) / len(widths)
    lefts = {at: _LEFT + sum(widths[other] + spare for other in positions if other < at) for at in positions}
    width, top, places, frame = round(_LEFT + sum(widths.values()) + spare * len(widths)), 0, {}, []
    names = []
    for row, layer in enumerate(reversed(layers)):
        height = max(math.ceil(len(cells.get((layer, at), ())) / across) for at in positions) * _STEP + 8
        name = "embedding" if layer < 0 else "logits" if layer == circuit.nodes[-1].layer else f"layer {layer}"
        band = f'<rect class="wb-band" y="{top}" width="{width}" height="{height}"/>' * (row % 2)
        frame.append(band)
        names.append(f'{band}<text x="4" y="{top + height / 2 + 4}">{name}</text>')
        for at in positions:
            for number, node in enumerate(cells.get((layer, at), ())):
                line, column = divmod(number, across)
                places[node.part] = lefts[at] + _GAP + column * step + 3, top + 4 + (line + 0.5) * _STEP
        top += height
    for at in positions:
        frame.append(f'<path d="M{lefts[at]:.0f} 0V{top + 8}" stroke="#8884"/>')
        turned = f"translate({lefts[at] + _GAP:.0f} {top + 12}) rotate(35)"
        token = escape(visible(circuit.tokens[at]).replace("\n", "↵")[:11])
        frame.append(f'<text transform="{turned}"><tspan opacity="0.6">{at}</tspan> {token}</text>')
    return places, "".join(frame), "".join(names), width + _FOOT // 2, top + _FOOT


def _short(node: Node) -> str:
    """Its name without its layer, which its row shows."""
    return str(node.part).rpartition(".")[2] if "." in str(node.part) else ""


def _colour(value: float) -> str:
    return BLUE if value > 0 else ORANGE


def _node(node: Node, number: int, place: tuple[float, float], largest: float, solid: bool, named: bool) -> str:
    r = 4 + 4.5 * min(abs(node.effect) / largest, 1) ** 0.5
    shapes = {
        Neuron: f"M{-r:.1f} 0a{r:.1f} {r:.1f} 0 1 0 0 -0.01z",
        Head: f"M{-r:.1f} {-r:.1f}H{r:.1f}V{r:.1f}H{-r:.1f}z",
        Expert: f"M{-r:.1f} 0L0 {-r:.1f}L{r:.1f} 0L0 {r:.1f}z",
    }
    shape = shapes.get(type(node.part), f"M{-r:.1f} {r:.1f}L0 {-r:.1f}L{r:.1f} {r:.1f}z")  # type: ignore[arg-type]
    name, colour = escape(str(node.part)), _colour(node.effect)
    fill = 1 if solid or not isinstance(node.part, Unit) else 0.25
    text = f'<text x="10" y="4">{escape(_short(node))}</text>' if named else ""
    return (
        f'<g class="wb-node" data-node="{number}" tabindex="0" role="button" aria-label="{name}" '
        f'transform="translate({place[0]:.0f} {place[1]:.0f})"><title>{name} {node.effect:+.3f}</title>'
        '<rect x="-10" y="-10" width="20" height="20" fill="transparent"/>'
        f'<path class="wb-mark" d="{shape}" fill="{colour}" fill-opacity="{fill}" stroke="{colour}"/>{text}</g>'
    )


def _edges(circuit: Circuit, ids: dict[Any, int], places: dict[Any, tuple[float, float]]) -> str:
    edges, found = sorted(circuit.edges, key=lambda edge: -abs(edge.weight)), []
    for rank, (source, target, weight, _) in enumerate(edges):
        (x1, y1), (x2, y2) = places[source], places[target]
        bend = max(abs(y1 - y2) / 2, 12)
        found.append(
            f'<path class="wb-edge{" wb-strong" * (rank < _FAINT)}" data-ends="{ids[source]} {ids[target]}" '
            f'd="M{x1:.0f} {y1:.0f}C{x1:.0f} {y1 - bend:.0f} {x2:.0f} {y2 + bend:.0f} {x2:.0f} {y2:.0f}" '
            f'stroke="{_colour(weight)}" stroke-width="{0.8 + 3.5 * abs(weight / (edges[0].weight or 1)) ** 0.5:.1f}"/>'
        )
    return "".join(found)


def _panel(circuit: Circuit, node: Node, ids: dict[Any, int], said: list[str]) -> str:
    token = escape(repr(circuit.tokens[node.position]))
    effect = "The whole gap is" if node.part == "logits" else "Its estimated effect is"
    lines = [f"<b>{escape(str(node.part))}</b>, at token {node.position} ({token}). {effect} {node.effect:+.3f}."]
    lines += map(escape, said)
    for title, own, far in (("Reads", 1, 0), ("Writes to", 0, 1)):
        edges = sorted((edge for edge in circuit.edges if edge[own] == node.part), key=lambda edge: -abs(edge.weight))
        listed = [
            f'<button data-node="{ids[edge[far]]}">{escape(str(edge[far]))}</button> {edge.weight:+.3f} '
            + escape(f"via {edge.via}" * bool(edge.via))
            for edge in edges[:_LISTED]
        ]
        more = [f"and {len(edges) - _LISTED} weaker"] * (len(edges) > _LISTED)
        lines += ["<br>".join([f"{title}:", *listed, *more])] * bool(edges)
    return f'<div data-panel="{ids[node.part]}" hidden>{"".join(f"<p>{line}</p>" for line in lines)}</div>'
