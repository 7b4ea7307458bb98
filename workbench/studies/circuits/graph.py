"""`wb.graph`: a circuit by layer and position, as HTML that needs no kernel and no network."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

from workbench import Expert, Head, Neuron, WorkbenchError
from workbench.studies.circuits.circuits import Circuit, CircuitEdge, CircuitNode
from workbench.studies.circuits.explanations import Explanation
from workbench.studies.circuits.figures import faithfulness_text
from workbench.studies.circuits.paths import LOGITS
from workbench.toolkit import BLUE, ORANGE, PathLike, Unit, as_path, atomic_write, visible

# In pixels:
_NODE_SIZE = 20
_LETTER_WIDTH = 7
_GAP = 14  # between columns
_LEFT, _FOOT = 76, 64  # the margins that hold the layers' names and the tokens
_WIDTH = 640  # the graph is wider only if its nodes need it

_MAX_NAMED = 48  # up to this many nodes, each has its name beside it
_SHOWN_EDGES = 60  # before a click
_LISTED_EDGES = 8  # in a node's panel, in each direction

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
_ON_CLICK = """const id = event.target.closest('[data-node]')?.dataset.node;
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
_ON_KEY = """if (event.key === 'Enter' && event.target.matches('.wb-node')) {
  event.stopPropagation();
  event.target.dispatchEvent(new MouseEvent('click', {bubbles: true}));
}"""


@dataclass(frozen=True, repr=False)
class Graph:
    """A drawing of a circuit, which shows itself in a notebook.

    Attributes:
        html: The drawing, as a piece of HTML.
        save: Writes it as a page that works offline.
    """

    html: str

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        return "A circuit's graph. Show it in JupyterLab, or call .save('graph.html')."

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Writes the graph as a page that works offline, and returns the path."""
        head = '<meta charset="utf-8"><meta name="color-scheme" content="light dark"><title>Circuit</title>'
        page = f"<!doctype html><html><head>{head}</head><body>{self.html}</body></html>"
        with atomic_write(path, overwrite=overwrite) as draft:
            draft.write_text(page, encoding="utf-8", errors="replace")
        return as_path(path)


def graph(circuit: Circuit, *labels: Iterable[Any]) -> Graph:
    """Draws a circuit by layer and position, and returns a graph that shows itself in a notebook, with `.html` and
    `.save(path)`. A click on a node shows its explanation, its effect and its edges.

        wb.graph(found, wb.explain(model, cases, found.units))

    `labels` are results of `wb.explain`, and of `wb.describe` for a second opinion from a corpus.
    """
    if not isinstance(circuit, Circuit):
        raise WorkbenchError(f"wb.graph draws the result of wb.circuit, not {circuit!r:.80}.")
    remarks, explained = _read_labels(labels)
    grid = _Grid(circuit)
    numbers = {node.part: number for number, node in enumerate(circuit.nodes)}
    inner_effects = [abs(node.effect) for node in circuit.nodes if node.layer >= 0 and node.part != LOGITS]
    largest_effect = max(inner_effects, default=0) or 1

    marks, panels = [], []
    for node in circuit.nodes:
        is_pale = bool(labels) and isinstance(node.part, Unit) and node.part not in explained
        marks.append(_draw_node(node, numbers[node.part], grid, largest_effect, is_pale))
        panels.append(_draw_panel(circuit, node, numbers, remarks[node.part]))

    # The layers' names are a drawing of their own, so that they stay in view when the rest scrolls.
    plot_width = grid.width - _LEFT
    return Graph(
        f'{_STYLE}<div class="wb-graph" onclick="{escape(_ON_CLICK)}" onkeydown="{escape(_ON_KEY)}">'
        '<div class="wb-graph-plot">'
        f'<svg class="wb-layers" width="{_LEFT}" height="{grid.height}">{_draw_layer_names(circuit, grid)}</svg>'
        f'<svg class="wb-graph-nodes" width="{plot_width}" height="{grid.height}" '
        f'viewBox="{_LEFT} 0 {plot_width} {grid.height}" role="group" aria-label="The circuit by layer and position">'
        f"{_draw_axes(circuit, grid)}{_draw_edges(circuit, numbers, grid)}{''.join(marks)}</svg></div>"
        f'<aside aria-live="polite"><div data-panel="">{_draw_key(circuit, has_labels=bool(labels))}</div>'
        f"{''.join(panels)}</aside></div>"
    )


def _read_labels(labels: Iterable[Any]) -> tuple[dict[Unit | str, list[str]], set[Unit]]:
    """What the labels say about each unit, and the units that `wb.explain` could explain or give a share."""
    entries: list[Any] = []
    for result in labels:
        entries.extend(result if isinstance(result, Iterable) else [result])
    remarks: dict[Unit | str, list[str]] = defaultdict(list)
    explained = set()
    for entry in entries:
        if isinstance(entry, Explanation):
            remarks[entry.unit].append(repr(entry))
            if entry.explained or entry.role:
                explained.add(entry.unit)
        elif hasattr(entry, "neuron") and hasattr(entry, "label"):  # a `wb.Description`, which is another study's
            remarks[entry.neuron].append(f"From a corpus, {entry}")
        else:
            raise WorkbenchError(f"Labels are results of wb.explain or wb.describe, not {entry!r:.80}.")
    return remarks, explained


@dataclass(frozen=True)
class _LayerBand:
    layer: int
    top: int
    height: int
    is_shaded: bool


class _Grid:
    """Where things stand. There is a band for each layer that has nodes, and a column for each such position."""

    def __init__(self, circuit: Circuit) -> None:
        self.shows_names = len(circuit.nodes) <= _MAX_NAMED
        self._node_width = _NODE_SIZE
        if self.shows_names:
            self._node_width += _LETTER_WIDTH * max(len(_short_name(node)) for node in circuit.nodes)

        self._cells: dict[tuple[int, int], list[CircuitNode]] = defaultdict(list)  # by layer and position
        self._fullest: dict[int, int] = defaultdict(int)  # by position, the most nodes in one of its cells
        for node in circuit.nodes:
            cell = self._cells[node.layer, node.position]
            cell.append(node)
            self._fullest[node.position] = max(self._fullest[node.position], len(cell))
        self._per_line = self._nodes_per_line()

        self.lefts: dict[int, float] = {}  # of each position's column
        self.bands: list[_LayerBand] = []  # from the top, which is the last layer
        self.centres: dict[Unit | str, tuple[float, float]] = {}  # of each node
        self.right = self._place_columns()
        self.bottom = self._place_bands()
        self.width = self.right + _FOOT // 2  # the last token slants to the right
        self.height = self.bottom + _FOOT

    def _column_widths(self, per_line: int) -> dict[int, int]:
        widths = {}
        for position in sorted(self._fullest):
            widths[position] = min(self._fullest[position], per_line) * self._node_width + _GAP
        return widths

    def _nodes_per_line(self) -> int:
        """The most nodes on one line of a cell with which all columns still fit."""
        for per_line in range(max(self._fullest.values()), 0, -1):
            if sum(self._column_widths(per_line).values()) <= _WIDTH - _LEFT:
                return per_line
        return 1 if self._node_width > _NODE_SIZE else 2

    def _place_columns(self) -> int:
        """Shares any spare room equally, and returns where the last column ends."""
        widths = self._column_widths(self._per_line)
        spare = max(_WIDTH - _LEFT - sum(widths.values()), 0) / len(widths)
        taken = 0.0
        for position, width in widths.items():
            self.lefts[position] = _LEFT + taken
            taken += width + spare
        return round(_LEFT + taken)

    def _place_bands(self) -> int:
        """Places each layer's band with its nodes, and returns where the lowest band ends."""
        layers = sorted({layer for layer, _ in self._cells}, reverse=True)
        top = 0
        for row, layer in enumerate(layers):
            n_lines = 0
            for position, left in self.lefts.items():
                nodes = self._cells.get((layer, position), [])
                n_lines = max(n_lines, math.ceil(len(nodes) / self._per_line))
                for number, node in enumerate(nodes):
                    line, column = divmod(number, self._per_line)
                    x = left + _GAP + column * self._node_width + 3
                    y = top + 4 + (line + 0.5) * _NODE_SIZE
                    self.centres[node.part] = x, y
            height = n_lines * _NODE_SIZE + 8
            self.bands.append(_LayerBand(layer, top, height, is_shaded=row % 2 == 1))
            top += height
        return top


def _short_name(node: CircuitNode) -> str:
    """Its name without its layer, which its band shows. The embedding and the logits need none."""
    name = str(node.part)
    return name.rpartition(".")[2] if "." in name else ""


def _colour(value: float) -> str:
    return BLUE if value > 0 else ORANGE


def _strongest_first(edges: Iterable[CircuitEdge]) -> list[CircuitEdge]:
    return sorted(edges, key=lambda edge: -abs(edge.weight))


def _draw_shade(band: _LayerBand, grid: _Grid) -> str:
    if not band.is_shaded:
        return ""
    return f'<rect class="wb-band" y="{band.top}" width="{grid.right}" height="{band.height}"/>'


def _draw_layer_names(circuit: Circuit, grid: _Grid) -> str:
    pieces = []
    for band in grid.bands:
        if band.layer < 0:
            name = "embedding"
        elif band.layer == circuit.nodes[-1].layer:
            name = "logits"
        else:
            name = f"layer {band.layer}"
        pieces.append(_draw_shade(band, grid))
        pieces.append(f'<text x="4" y="{band.top + band.height / 2 + 4}">{name}</text>')
    return "".join(pieces)


def _draw_axes(circuit: Circuit, grid: _Grid) -> str:
    """The shaded bands, and for each column a line with its token below."""
    pieces = [_draw_shade(band, grid) for band in grid.bands]
    for position, left in grid.lefts.items():
        pieces.append(f'<path d="M{left:.0f} 0V{grid.bottom + 8}" stroke="#8884"/>')
        slanted = f"translate({left + _GAP:.0f} {grid.bottom + 12}) rotate(35)"
        token = escape(visible(circuit.tokens[position]).replace("\n", "↵")[:11])
        pieces.append(f'<text transform="{slanted}"><tspan opacity="0.6">{position}</tspan> {token}</text>')
    return "".join(pieces)


def _draw_node(node: CircuitNode, number: int, grid: _Grid, largest_effect: float, is_pale: bool) -> str:
    x, y = grid.centres[node.part]
    radius = 4 + 4.5 * min(abs(node.effect) / largest_effect, 1) ** 0.5
    name = escape(str(node.part))
    colour = _colour(node.effect)
    opacity = 0.25 if is_pale else 1
    text = f'<text x="10" y="4">{escape(_short_name(node))}</text>' if grid.shows_names else ""
    return (
        f'<g class="wb-node" data-node="{number}" tabindex="0" role="button" aria-label="{name}" '
        f'transform="translate({x:.0f} {y:.0f})"><title>{name} {node.effect:+.3f}</title>'
        '<rect x="-10" y="-10" width="20" height="20" fill="transparent"/>'
        f'<path class="wb-mark" d="{_outline(node.part, radius)}" fill="{colour}" fill-opacity="{opacity}" '
        f'stroke="{colour}"/>{text}</g>'
    )


def _outline(part: Unit | str, radius: float) -> str:
    """The SVG path of a circle, a square, a diamond or a triangle."""
    r = f"{radius:.1f}"
    if isinstance(part, Neuron):
        return f"M-{r} 0a{r} {r} 0 1 0 0 -0.01z"
    if isinstance(part, Head):
        return f"M-{r} -{r}H{r}V{r}H-{r}z"
    if isinstance(part, Expert):
        return f"M-{r} 0L0 -{r}L{r} 0L0 {r}z"
    return f"M-{r} {r}L0 -{r}L{r} {r}z"


def _draw_edges(circuit: Circuit, numbers: dict[Unit | str, int], grid: _Grid) -> str:
    edges = _strongest_first(circuit.edges)
    curves = []
    for rank, edge in enumerate(edges):
        x1, y1 = grid.centres[edge.source]
        x2, y2 = grid.centres[edge.target]
        bend = max(abs(y1 - y2) / 2, 12)
        thickness = 0.8 + 3.5 * abs(edge.weight / (edges[0].weight or 1)) ** 0.5
        classes = "wb-edge wb-strong" if rank < _SHOWN_EDGES else "wb-edge"
        curves.append(
            f'<path class="{classes}" data-ends="{numbers[edge.source]} {numbers[edge.target]}" '
            f'd="M{x1:.0f} {y1:.0f}C{x1:.0f} {y1 - bend:.0f} {x2:.0f} {y2 + bend:.0f} {x2:.0f} {y2:.0f}" '
            f'stroke="{_colour(edge.weight)}" stroke-width="{thickness:.1f}"/>'
        )
    return "".join(curves)


def _draw_key(circuit: Circuit, has_labels: bool) -> str:
    """The panel that shows before a click."""
    shapes = "● neuron &nbsp;■ head &nbsp;◆ expert &nbsp;▲ other."
    if has_labels:
        shapes += " A pale one is not explained."
    return (
        f"<p><b>A circuit of {circuit.size} {escape(' and '.join(circuit.kinds))}</b>, with "
        f"{faithfulness_text(circuit)} on held-out cases.</p><p>Click a node. Each stands at the token where it acts "
        f"most, and a larger one has more effect. Blue raises the margin, and orange lowers it.</p><p>{shapes}</p>"
    )


def _draw_panel(circuit: Circuit, node: CircuitNode, numbers: dict[Unit | str, int], remarks: list[str]) -> str:
    """The panel that a click on a node shows."""
    token = escape(repr(circuit.tokens[node.position]))
    effect = "The whole gap is" if node.part == LOGITS else "Its estimated effect is"
    paragraphs = [f"<b>{escape(str(node.part))}</b>, at token {node.position} ({token}). {effect} {node.effect:+.3f}."]
    paragraphs += [escape(remark) for remark in remarks]
    incoming = [edge for edge in circuit.edges if edge.target == node.part]
    outgoing = [edge for edge in circuit.edges if edge.source == node.part]
    if incoming:
        paragraphs.append(_list_edges("Reads", node, incoming, numbers))
    if outgoing:
        paragraphs.append(_list_edges("Writes to", node, outgoing, numbers))
    text = "".join(f"<p>{paragraph}</p>" for paragraph in paragraphs)
    return f'<div data-panel="{numbers[node.part]}" hidden>{text}</div>'


def _list_edges(title: str, node: CircuitNode, edges: list[CircuitEdge], numbers: dict[Unit | str, int]) -> str:
    """The strongest of a node's edges, each with a button for its other end."""
    lines = [f"{title}:"]
    for edge in _strongest_first(edges)[:_LISTED_EDGES]:
        other = edge.source if edge.target == node.part else edge.target
        via = escape(f"via {edge.via}") if edge.via else ""
        lines.append(f'<button data-node="{numbers[other]}">{escape(str(other))}</button> {edge.weight:+.3f} {via}')
    if len(edges) > _LISTED_EDGES:
        lines.append(f"and {len(edges) - _LISTED_EDGES} weaker")
    return "<br>".join(lines)
