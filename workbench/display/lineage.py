"""The figures of independence tests."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.display.style import BLUE, GREY, ORANGE, apply_style, draw, label, named_ticks
from workbench.lineage.kinship import Kinship
from workbench.lineage.report import Independence

_CAP = 30  # of −log10 p in colour. Beyond it there is nothing more to see
_EVIDENCE = {"colorscale": [[0, "#DDDDDD"], [1, BLUE]], "zmin": 0, "zmax": _CAP, "hoverongaps": False}
_SCALE = {"title": "−log10 p", "tickvals": [0, 10, 20, _CAP], "ticktext": ["0", "10", "20", f"≥ {_CAP}"]}


@draw.register
def independence_figure(result: Independence) -> go.Figure:
    found = result.tests[result.test]
    verdict = "Related" if result.related else "No sign of a relation"
    test = f"by the {result.test} test" if result.related else f"over all tests; this is the {result.test} test"
    title = f"{verdict}: log10 p = {result.log10_p:z.1f}, {test}"
    if found.blocks is None:
        figure = go.Figure(go.Bar(x=[-each.log10_p for each in result.tests.values()], orientation="h"))
        figure.update_traces(marker_color=BLUE).add_vline(x=-np.log10(result.alpha), line_color=GREY)
        figure.update_layout(xaxis_title="−log10 p", yaxis={"title": "test", **named_ticks(list(result.tests))})
        return apply_style(figure, title, "The line is the level. The permutation test does not match blocks.", 300)
    panels = 1 if found.similarity is None else 2
    figure = make_subplots(1, panels, horizontal_spacing=0.2)
    if found.similarity is not None:
        scale = {"colorscale": [[0, "#FFFFFF"], [1, "#333333"]], "colorbar": {"title": "|cosine|", "x": 0.41}}
        figure.add_heatmap(z=found.similarity, zmin=0, zmax=1, **scale, name="screen", row=1, col=1)
    figure.add_heatmap(z=-found.blocks, colorbar=_SCALE, **_EVIDENCE, name="−log10 p", row=1, col=panels)
    rows, columns = np.array(result.matches, dtype=int).reshape(-1, 2).T
    dots = {"mode": "markers", "marker": {"color": ORANGE, "size": 5}, "hoverinfo": "skip", "showlegend": False}
    figure.add_scatter(x=columns, y=rows, **dots, row=1, col=panels)
    for update, name, size in zip(
        (figure.update_yaxes, figure.update_xaxes), result.names, found.blocks.shape, strict=True
    ):
        update(title=f"block of {label(_tail(name))}", range=[-0.5, size - 0.5], dtick=size // 13 + 1)
        update(showgrid=False, zeroline=False)
    how = "Left: how alike the nearest neurons are. Right: the promising" if panels == 2 else "The same-position"
    return apply_style(figure, title, f"{how} pairs' corrected p-values. Dots mark matches.", 520)


@draw.register
def kinship_figure(result: Kinship) -> go.Figure:
    names = [name for group in result.groups for name in group]
    order = [result.names.index(name) for name in names]
    values = -result.log10_p[np.ix_(order, order)]
    text = [["" if np.isnan(v) else f"{abs(v):,.{int(v < 100)}f}" for v in row] for row in values]
    figure = go.Figure(go.Heatmap(z=values, text=text, texttemplate="%{text}", colorbar=_SCALE, xgap=2, ygap=2))
    figure.update_traces(**_EVIDENCE)
    start = -0.5
    for group in result.groups:
        end = start + len(group)
        figure.add_shape(type="rect", x0=start, x1=end, y0=start, y1=end, line={"color": ORANGE, "width": 2})
        start = end
    axis, numbers = {"title": "model", "showgrid": False, "zeroline": False}, range(1, len(names) + 1)
    figure.update_xaxes(**axis, **named_ticks([str(number) for number in numbers]))
    rows = [f"{_tail(name)} ({number})" for number, name in zip(numbers, names, strict=True)]
    figure.update_yaxes(**axis, **named_ticks(rows, 50), autorange="reversed")
    title = f"{len(names)} models in {len(result.groups)} group" + "s" * (len(result.groups) > 1)
    how = f"A pair is related above {-np.log10(result.pairs[0].alpha):.1f}. Boxes hold the groups."
    how += " Some models could not run, so a disguised copy may be missed." * bool(result.obstacles)
    return apply_style(figure, title, how, 300 + 45 * len(names))


def _tail(name: str) -> str:
    """Names of relatives differ at their end."""
    return name if len(name) <= 40 else "…" + name[-39:]
