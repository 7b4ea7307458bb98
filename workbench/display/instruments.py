"""The figures of scores, attributions, effects and patches."""

import numpy as np
import plotly.graph_objects as go

from workbench.causal.attribution import Attribution
from workbench.causal.effects import Effects
from workbench.causal.patching import Patching
from workbench.display.style import (
    BLUE,
    DIVERGING,
    GREY,
    ORANGE,
    apply_style,
    draw,
    label,
    named_ticks,
    token_ticks,
    visible,
)
from workbench.inputs.cases import case_text, group_rows
from workbench.measure.perplexity import Perplexity
from workbench.measure.scoring import Scores

_BARS, _COLUMNS = 20, 50  # the most that have room for their names


@draw.register
def scores_figure(result: Scores) -> go.Figure:
    groups = group_rows(result.cases) or {"all": list(range(len(result.cases)))}
    figure = go.Figure()
    for place, rows in enumerate(groups.values()):
        figure.add_scatter(
            x=result.margins[rows],
            y=place + (np.linspace(-0.25, 0.25, len(rows)) if len(rows) > 1 else np.zeros(1)),
            text=[label(case_text(result.cases[row]), 120) for row in rows],
            hoverinfo="x+text",
            mode="markers",
            marker={"color": _by_sign(result.margins[rows]), "opacity": 0.7},
            showlegend=False,
        )
    figure.add_vline(x=0, line_color=GREY)
    figure.update_xaxes(title="margin: log p(correct) − log p(wrong)")
    figure.update_yaxes(title="group", **named_ticks(list(groups)), range=[len(groups) - 0.5, -0.5], zeroline=False)
    title = f"{result.accuracy:.1%} of {len(result.cases)} cases are right"
    return apply_style(
        figure, title, "Each dot is a case. Right of the line, the correct answer wins.", 240 + 40 * len(groups)
    )


@draw.register
def attribution_figure(result: Attribution) -> go.Figure:
    if result.tokens and result.token_scores and len(result.tokens) == 1:
        figure = _heat_map(_layer_sums(result.token_scores[0]), result.tokens[0], "token", "score")
        how = f"Summed over each layer's {result.units}. Blue supports the correct answer, orange the wrong one."
        return apply_style(figure, f"Attribution by layer and token ({result.method})", how, 560)
    neurons = result.top(_BARS)
    return _bars(
        [str(neuron) for neuron in neurons],
        np.array([result[neuron] for neuron in neurons]),
        "contribution to the margin",
        f"The {result.units} with the largest attribution ({result.method})",
        "Blue supports the correct answer, orange the wrong one. These are estimates: ablate to check.",
    )


@draw.register
def effects_figure(result: Effects) -> go.Figure:
    frame = result.to_frame()
    frame = frame.loc[frame["change"].abs().nlargest(_BARS).index].sort_index()
    which = f"the {_BARS} largest of " if len(result.candidates) > _BARS else ""
    return _bars(
        list(frame["ablated"]),
        frame["change"].to_numpy(),
        "mean change in the margin",
        f"Measured effects of {which}{len(result.candidates)} ablations",
        "Blue ablations help the correct answer, orange ones hurt it.",
    )


@draw.register
def patching_figure(result: Patching) -> go.Figure:
    other = "counterfactual" if result.direction == "noise" else "prompt"
    how = f"1 means that this one patch gives the {other}'s margin; 0, that it changes nothing."
    title = "Path patching" if result.over == "paths" else f"Activation patching ({result.over})"
    if result.axis == "unit":
        frame = result.to_frame().sort_values("recovered", key=abs, ascending=False).head(_BARS)
        return _bars(list(frame["unit"]), frame["recovered"].to_numpy(), "recovered", title, how)
    return apply_style(_heat_map(result.recovered, result.columns, result.axis, "recovered"), title, how, 560)


@draw.register
def perplexity_figure(result: Perplexity) -> go.Figure:
    figure = go.Figure(go.Scatter(y=result.to_frame()["perplexity"], mode="markers", marker_color=BLUE))
    figure.add_hline(y=float(result), line_color=GREY)
    figure.update_layout(xaxis_title="window", yaxis={"title": "perplexity", "type": "log"})
    return apply_style(
        figure, repr(result), "Each dot is a window of text, and the line is the whole. Lower is better."
    )


def _layer_sums(scores: np.ndarray) -> np.ndarray:
    """A narrower layer's scores end in NaN, and those of a layer that was not attributed are all NaN."""
    return np.where(np.isnan(scores[..., 0]), np.nan, np.nansum(scores, -1))


def _by_sign(values: np.ndarray) -> list[str]:
    return [BLUE if value > 0 else ORANGE for value in values]


def _bars(names: list[str], values: np.ndarray, axis: str, title: str, how_to_read: str) -> go.Figure:
    figure = go.Figure(go.Bar(x=values, y=list(range(len(names))), orientation="h", marker_color=_by_sign(values)))
    figure.update_xaxes(title=axis)
    figure.update_yaxes(title="unit", **named_ticks(names), autorange="reversed")
    return apply_style(figure, title, how_to_read, 220 + 20 * len(names))


def _heat_map(values: np.ndarray, columns: list[str], axis: str, scale: str) -> go.Figure:
    figure = go.Figure(go.Heatmap(z=values, colorscale=DIVERGING, zmid=0, colorbar={"title": scale}))
    ticks = token_ticks(columns, _COLUMNS, 20)
    if len(ticks["tickvals"]) < len(columns):
        names = [[label(visible(column)) for column in columns]] * len(values)
        figure.update_traces(hovertext=names, hovertemplate="%{hovertext}, layer %{y}: %{z:.3g}<extra></extra>")
    title = axis + " (hover for those that are not named)" * (len(ticks["tickvals"]) < len(columns))
    figure.update_xaxes(title=title, **ticks, tickangle=-60 if axis == "token" else 0, tickfont_size=11)
    return figure.update_yaxes(title="layer")
