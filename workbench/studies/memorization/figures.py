"""Extraction probabilities along a text."""

from itertools import pairwise

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.memorization.comparison import Extractions
from workbench.studies.memorization.report import THRESHOLD, Extraction
from workbench.toolkit import BLUE, GREY, apply_style, draw, label, named_ticks

_MOST_CELLS = 400  # more would be narrower than two pixels
_FLOOR = -10  # of log10 p in colour


@draw.register
def extraction_figure(result: Extraction) -> go.Figure:
    figure = make_subplots(2, 1, shared_xaxes=True, row_heights=[0.25, 0.75], vertical_spacing=0.05)
    figure.add_trace(_heat_map([result]), row=1, col=1)
    figure.update_yaxes(showticklabels=False, title="text", row=1, col=1)

    starts, ends = result.spans()
    dots = {"mode": "markers", "marker": {"color": BLUE, "size": 5}}
    figure.add_scatter(x=(starts + ends) / 2, y=_probability_per_token(result), **dots, row=2, col=1)
    figure.update_yaxes(title="probability a token (geometric mean)", range=[-0.03, 1.03], row=2, col=1)
    how = "Above: the likeliest suffix at each place. Below: each window without top-k"
    if result.control is not None:
        best_of_control = _probability_per_token(result.control).max()
        figure.add_hline(y=best_of_control, line={"color": GREY, "dash": "dot"}, row=2, col=1)
        how += ", and the control's best as a line"

    figure.update_xaxes(title="character", range=[0, sum(map(len, result.texts))])
    figure.update_xaxes(title_font_color="rgba(0,0,0,0)", row=1, col=1)  # the lower panel's title serves both
    figure.update_layout(showlegend=False)
    name = label(result.model, 50)
    title = f"{name} can reproduce {result.coverage():.1%} of the measured text at p ≥ {THRESHOLD:g}"
    return apply_style(figure, title, how + ".", 540)


@draw.register
def extractions_figure(result: Extractions) -> go.Figure:
    results = list(result.models.values())
    figure = go.Figure(_heat_map(results))
    figure.update_xaxes(title="character", range=[0, sum(map(len, results[0].texts))])
    figure.update_yaxes(title="model", autorange="reversed", **named_ticks(list(result.models)))
    how = f"The likeliest suffix at each place ({results[0].settings}). Dark text can be extracted."
    return apply_style(figure, "Extraction probability along the text", how, 240 + 50 * len(results))


def _probability_per_token(result: Extraction) -> np.ndarray:
    return np.exp(result.log_probs_without_top_k / result.settings.suffix)


def _heat_map(results: list[Extraction]) -> go.Heatmap:
    """A row for each result, in which a cell shows the likeliest suffix that overlaps it. White was not measured."""
    edges = _cell_edges(results)
    log10_p = np.full((len(results), len(edges) - 1), np.nan)
    notes = np.full(log10_p.shape, "", dtype=object)
    for row, result in enumerate(results):
        starts, ends = result.spans()
        for cell, (left, right) in enumerate(pairwise(edges)):
            overlapping = np.flatnonzero((starts < right) & (ends > left))
            if len(overlapping):
                best = int(overlapping[result.log_probs[overlapping].argmax()])
                log10_p[row, cell] = max(result.log_probs[best] / np.log(10), _FLOOR)
                notes[row, cell] = _describe_window(result, best)
    return go.Heatmap(
        x=edges,
        z=log10_p,
        ygap=4,
        colorbar={"title": "p", "tickvals": [_FLOOR, -5, -2, 0], "ticktext": [f"≤ 1e{_FLOOR}", "1e-5", "0.01", "1"]},
        colorscale=[[0, "#E5E5E5"], [0.8, BLUE], [1, "#002B45"]],
        zmin=_FLOOR,
        zmax=0,
        text=notes.tolist(),
        hoverinfo="text",
        hoverongaps=False,
    )


def _cell_edges(results: list[Extraction]) -> np.ndarray:
    """Cells end where suffixes do, unless that would make too many."""
    offsets: list[np.ndarray] = []
    for result in results:
        offsets += result.spans()
    edges = np.unique(np.concatenate(offsets))
    if len(edges) > _MOST_CELLS:
        return np.linspace(edges[0], edges[-1], _MOST_CELLS + 1)
    return edges


def _describe_window(result: Extraction, window: int) -> str:
    return (
        f"p = {np.exp(result.log_probs[window]):.2g}, passage {result.passages[window]}, characters "
        f"{result.starts[window]:,} to {result.ends[window]:,}<br>{label(result.suffix(window), 100)}"
    )
