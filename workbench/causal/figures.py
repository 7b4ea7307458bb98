"""The figures of attributions, effects and patches."""

import numpy as np
import plotly.graph_objects as go

from workbench.causal.attribution import Attribution
from workbench.causal.effects import Effects
from workbench.causal.patching import Patching
from workbench.support.figures import (
    DIVERGING,
    apply_style,
    colours_by_sign,
    draw,
    label,
    named_ticks,
    token_ticks,
    visible,
)

_BARS, _COLUMNS = 20, 50  # the most that have room for their names
_MAP_HEIGHT = 560


@draw.register
def attribution_figure(result: Attribution) -> go.Figure:
    """For one case with scores by token, a map over layers and tokens. Otherwise the top units."""
    if result.tokens and result.token_scores and len(result.tokens) == 1:
        figure = _heat_map(_layer_sums(result.token_scores[0]), result.tokens[0], x_title="token", colour_title="score")
        how_to_read = (
            f"Summed over each layer's {result.units}. Blue supports the correct answer, orange the wrong one."
        )
        return apply_style(figure, f"Attribution by layer and token ({result.method})", how_to_read, _MAP_HEIGHT)
    units = result.top(_BARS)
    return _bars(
        names=[str(unit) for unit in units],
        values=np.array([result[unit] for unit in units]),
        x_title="contribution to the margin",
        title=f"The {result.units} with the largest attribution ({result.method})",
        how_to_read="Blue supports the correct answer, orange the wrong one. These are estimates: ablate to check.",
    )


@draw.register
def effects_figure(result: Effects) -> go.Figure:
    """The largest effects, in the order of the candidates."""
    frame = result.to_frame()
    largest = frame.loc[frame["change"].abs().nlargest(_BARS).index].sort_index()
    which = f"the {_BARS} largest of " if len(result.candidates) > _BARS else ""
    return _bars(
        names=list(largest["ablated"]),
        values=largest["change"].to_numpy(),
        x_title="mean change in the margin",
        title=f"Measured effects of {which}{len(result.candidates)} ablations",
        how_to_read="Blue ablations help the correct answer, orange ones hurt it.",
    )


@draw.register
def patching_figure(result: Patching) -> go.Figure:
    """A map over layers and tokens or heads. A list of units gets bars."""
    donor = "counterfactual" if result.direction == "noise" else "prompt"
    how_to_read = f"1 means that this one patch gives the {donor}'s margin; 0, that it changes nothing."
    title = "Path patching" if result.over == "paths" else f"Activation patching ({result.over})"
    if result.axis == "unit":
        largest = result.to_frame().sort_values("recovered", key=abs, ascending=False).head(_BARS)
        return _bars(list(largest["unit"]), largest["recovered"].to_numpy(), "recovered", title, how_to_read)
    figure = _heat_map(result.recovered, result.columns, x_title=result.axis, colour_title="recovered")
    return apply_style(figure, title, how_to_read, _MAP_HEIGHT)


def _layer_sums(scores: np.ndarray) -> np.ndarray:
    """A narrower layer's scores end in NaN, and those of a layer that was not attributed are all NaN."""
    return np.where(np.isnan(scores[..., 0]), np.nan, np.nansum(scores, -1))


def _bars(names: list[str], values: np.ndarray, x_title: str, title: str, how_to_read: str) -> go.Figure:
    bars = go.Bar(x=values, y=list(range(len(names))), orientation="h", marker_color=colours_by_sign(values))
    figure = go.Figure(bars)
    figure.update_xaxes(title=x_title)
    figure.update_yaxes(title="unit", **named_ticks(names), autorange="reversed")
    return apply_style(figure, title, how_to_read, 220 + 20 * len(names))


def _heat_map(values: np.ndarray, columns: list[str], x_title: str, colour_title: str) -> go.Figure:
    """`values` is [layer, column]."""
    figure = go.Figure(go.Heatmap(z=values, colorscale=DIVERGING, zmid=0, colorbar={"title": colour_title}))
    ticks = token_ticks(columns, _COLUMNS, 20)
    angle = -60 if x_title == "token" else 0
    if len(ticks["tickvals"]) < len(columns):
        names = [label(visible(column)) for column in columns]
        hover = "%{hovertext}, layer %{y}: %{z:.3g}<extra></extra>"
        figure.update_traces(hovertext=[names] * len(values), hovertemplate=hover)
        x_title += " (hover for those that are not named)"
    figure.update_xaxes(title=x_title, **ticks, tickangle=angle, tickfont_size=11)
    return figure.update_yaxes(title="layer")
