"""Extraction probabilities along a text."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.display.style import BLUE, GREY, apply_style, draw, label, named_ticks
from workbench.memorization.comparison import Extractions
from workbench.memorization.report import THRESHOLD, Extraction

_CELLS = 400  # more would be narrower than two pixels
_FLOOR = -10  # of log10 p in colour


@draw.register
def extraction_figure(result: Extraction) -> go.Figure:
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.25, 0.75], vertical_spacing=0.05)
    figure.add_trace(_heat_map([result]), row=1, col=1)
    middles, per_token = np.mean(result.spans(), axis=0), _per_token(result)
    figure.add_scatter(x=middles, y=per_token, mode="markers", marker={"color": BLUE, "size": 5}, row=2, col=1)
    how = "Above: the likeliest suffix at each place. Below: each window without top-k"
    if result.control:
        figure.add_hline(y=_per_token(result.control).max(), line={"color": GREY, "dash": "dot"}, row=2, col=1)
        how += ", and the control's best as a line"
    figure.update_yaxes(showticklabels=False, title="text", row=1, col=1)
    figure.update_yaxes(title="probability a token (geometric mean)", range=[-0.03, 1.03], row=2, col=1)
    figure.update_xaxes(title="character", range=[0, sum(map(len, result.texts))])
    figure.update_xaxes(title_font_color="rgba(0,0,0,0)", row=1, col=1)
    name = label(result.model, 50)
    title = f"{name} can reproduce {result.coverage():.1%} of the measured text at p ≥ {THRESHOLD:g}"
    return apply_style(figure.update_layout(showlegend=False), title, how + ".", 540)


@draw.register
def extractions_figure(result: Extractions) -> go.Figure:
    results = list(result.models.values())
    figure = go.Figure(_heat_map(results))
    figure.update_xaxes(title="character", range=[0, sum(map(len, results[0].texts))])
    figure.update_yaxes(title="model", autorange="reversed", **named_ticks(list(result.models)))
    how = f"The likeliest suffix at each place ({results[0].settings}). Dark text can be extracted."
    return apply_style(figure, "Extraction probability along the text", how, 240 + 50 * len(results))


def _per_token(result: Extraction) -> np.ndarray:
    return np.exp(result.log_probs_without_top_k / result.settings.suffix)


def _heat_map(results: list[Extraction]) -> go.Heatmap:
    """A row for each result. Cells end where suffixes do, unless there are too many. White was not measured."""
    edges = np.unique(np.concatenate([offsets for result in results for offsets in result.spans()]))
    if len(edges) > _CELLS:
        edges = np.linspace(edges[0], edges[-1], _CELLS + 1)
    values = np.full((len(results), max(len(edges) - 1, 0)), np.nan)
    notes = np.full(values.shape, "", dtype=object)
    for row, result in enumerate(results):
        starts, ends = result.spans()
        for cell in range(values.shape[1]):
            if len(inside := np.flatnonzero((starts < edges[cell + 1]) & (ends > edges[cell]))):
                best = int(inside[result.log_probs[inside].argmax()])
                values[row, cell] = max(result.log_probs[best] / np.log(10), _FLOOR)
                notes[row, cell] = (
                    f"p = {np.exp(result.log_probs[best]):.2g}, passage {result.passages[best]}, characters "
                    f"{result.starts[best]:,} to {result.ends[best]:,}<br>{label(result.suffix(best), 100)}"
                )
    ticks = {"tickvals": [_FLOOR, -5, -2, 0], "ticktext": [f"≤ 1e{_FLOOR}", "1e-5", "0.01", "1"]}
    scale = {"colorscale": [[0, "#E5E5E5"], [0.8, BLUE], [1, "#002B45"]], "zmin": _FLOOR, "zmax": 0}
    hover = {"text": notes.tolist(), "hoverinfo": "text", "hoverongaps": False}
    return go.Heatmap(x=edges, z=values, ygap=4, colorbar={"title": "p", **ticks}, **scale, **hover)
