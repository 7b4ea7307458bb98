"""The figures of independence tests."""

from itertools import chain

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.lineage.kinship import Kinship
from workbench.studies.lineage.report import Independence
from workbench.toolkit import BLUE, GREY, ORANGE, apply_style, draw, label, named_ticks

_CAP = 30  # of −log10 p in colour. Beyond it there is nothing more to see
_EVIDENCE_STYLE = {
    "colorscale": [[0, "#DDDDDD"], [1, BLUE]],
    "zmin": 0,
    "zmax": _CAP,
    "hoverongaps": False,
    "colorbar": {"title": "−log10 p", "tickvals": [0, 10, 20, _CAP], "ticktext": ["0", "10", "20", f"≥ {_CAP}"]},
}
_NO_LINES = {"showgrid": False, "zeroline": False}


@draw.register
def independence_figure(result: Independence) -> go.Figure:
    evidence = f"log10 p = {result.log10_p:z.1f}"
    if result.related:
        title = f"Related: {evidence}, by the {result.test} test"
    else:
        title = f"No sign of a relation: {evidence}, over all tests; this is the {result.test} test"
    finding = result.tests[result.test]
    if finding.blocks is None:
        return _bars_of_tests(result, title)
    return _maps_of_blocks(result, finding.blocks, finding.similarity, title)


def _bars_of_tests(result: Independence, title: str) -> go.Figure:
    figure = go.Figure()
    figure.add_bar(x=[-finding.log10_p for finding in result.tests.values()], orientation="h", marker_color=BLUE)
    figure.add_vline(x=-np.log10(result.alpha), line_color=GREY)
    figure.update_xaxes(title="−log10 p")
    figure.update_yaxes(title="test", **named_ticks(list(result.tests)))
    return apply_style(figure, title, "The line is the level. The permutation test does not match blocks.", 300)


def _maps_of_blocks(result: Independence, log10_p: np.ndarray, similarity: np.ndarray | None, title: str) -> go.Figure:
    """The p-value of each pair of blocks, after the screen's map if there was a screen."""
    panels = 1 if similarity is None else 2
    figure = make_subplots(1, panels, horizontal_spacing=0.2)
    if similarity is None:
        how = "The same-position pairs' corrected p-values."
    else:
        how = "Left: how alike the nearest neurons are. Right: the promising pairs' corrected p-values."
        greys = {"colorscale": [[0, "#FFFFFF"], [1, "#333333"]], "colorbar": {"title": "|cosine|", "x": 0.41}}
        figure.add_heatmap(z=similarity, zmin=0, zmax=1, **greys, name="screen", row=1, col=1)
    figure.add_heatmap(z=-log10_p, **_EVIDENCE_STYLE, name="−log10 p", row=1, col=panels)
    figure.add_scatter(
        x=[block_b for _, block_b in result.matches],
        y=[block_a for block_a, _ in result.matches],
        mode="markers",
        marker={"color": ORANGE, "size": 5},
        hoverinfo="skip",
        showlegend=False,
        row=1,
        col=panels,
    )
    name_a, name_b = result.names
    depth_a, depth_b = log10_p.shape
    figure.update_yaxes(_block_axis(name_a, depth_a))
    figure.update_xaxes(_block_axis(name_b, depth_b))
    return apply_style(figure, title, f"{how} Dots mark matches.", 520)


def _block_axis(name: str, depth: int) -> dict[str, object]:
    title = f"block of {label(_shortened(name))}"
    return {"title": title, "range": [-0.5, depth - 0.5], "dtick": depth // 13 + 1, **_NO_LINES}


@draw.register
def kinship_figure(result: Kinship) -> go.Figure:
    names = list(chain.from_iterable(result.groups))
    order = [result.names.index(name) for name in names]
    evidence = -result.log10_p[np.ix_(order, order)]
    cell_texts = [list(map(_cell_text, row)) for row in evidence]
    figure = go.Figure()
    figure.add_heatmap(z=evidence, text=cell_texts, texttemplate="%{text}", xgap=2, ygap=2, **_EVIDENCE_STYLE)
    start = -0.5
    for group in result.groups:
        end = start + len(group)
        figure.add_shape(type="rect", x0=start, x1=end, y0=start, y1=end, line={"color": ORANGE, "width": 2})
        start = end

    column_names = [str(number) for number in range(1, len(names) + 1)]
    row_names = [f"{_shortened(name)} ({number})" for number, name in enumerate(names, 1)]
    figure.update_xaxes(title="model", **_NO_LINES, **named_ticks(column_names))
    figure.update_yaxes(title="model", **_NO_LINES, **named_ticks(row_names, 50), autorange="reversed")
    groups = "1 group" if len(result.groups) == 1 else f"{len(result.groups)} groups"
    how = f"A pair is related above {-np.log10(result.pairs[0].alpha):.1f}. Boxes hold the groups."
    if result.obstacles:
        how += " Some models could not run, so a disguised copy may be missed."
    return apply_style(figure, f"{len(names)} models in {groups}", how, 300 + 45 * len(names))


def _cell_text(evidence: float) -> str:
    if np.isnan(evidence):
        return ""
    return f"{evidence:z.1f}" if evidence < 100 else f"{evidence:,.0f}"


def _shortened(name: str) -> str:
    """Names of relatives differ at their end."""
    return name if len(name) <= 40 else "…" + name[-39:]
