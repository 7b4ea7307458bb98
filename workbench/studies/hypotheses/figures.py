"""Where each variable lives, and the cases in a subspace."""

import math

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.hypotheses.report import HypothesisComparison, HypothesisTest
from workbench.toolkit import GREY, PALETTE, SHADES, apply_style, draw, label, token_ticks

_COLUMNS = 3
_PANEL_HEIGHT, _GAP = 230, 200  # in pixels; the gap holds one panel's tokens and the next one's title


@draw.register
def places_figure(result: HypothesisComparison) -> go.Figure:
    tests = list(result.tests.values())
    n_columns = min(len(tests), _COLUMNS)
    n_rows = math.ceil(len(tests) / n_columns)
    titles = [f"{label(test.name, 32)}<br><sub>{test.interchange:.0%}: {test.outcome}</sub>" for test in tests]
    height = n_rows * (_PANEL_HEIGHT + _GAP)
    figure = make_subplots(
        n_rows, n_columns, subplot_titles=titles, shared_yaxes=True, vertical_spacing=_GAP / (height - _GAP)
    )
    for number, test in enumerate(tests):
        row, column = divmod(number, n_columns)
        hover = "before layer %{y}: %{z:.0%}<extra></extra>"
        heatmap = go.Heatmap(z=test.estimates, y=result.layers, coloraxis="coloraxis", hovertemplate=hover)
        figure.add_trace(heatmap, row + 1, column + 1)
        chosen = go.Scatter(
            x=[test.place[1]],
            y=[result.layers[test.place[0]]],
            mode="markers",
            marker={"symbol": "circle-open", "size": 12, "color": PALETTE[1], "line_width": 2},
            hoverinfo="skip",
            showlegend=False,
        )
        figure.add_trace(chosen, row + 1, column + 1)
    ticks = token_ticks(result.tokens, len(result.tokens))
    figure.update_xaxes(title="token", tickangle=-90, tickfont_size=10, showgrid=False, zeroline=False, **ticks)
    figure.update_yaxes(showgrid=False, zeroline=False).update_yaxes(title="before layer", col=1)
    figure.update_layout(coloraxis={"colorscale": SHADES, "cmin": 0.5, "cmax": 1, "colorbar_tickformat": ".0%"})
    how = "Colour is a rough interchange accuracy, from gradients. The ring is the place that was tested."
    return apply_style(figure, "Where each variable can be swapped", how, height + 100).update_layout(
        margin_t=150, title_y=1, title_yanchor="top", title_pad_t=30
    )


@draw.register
def cases_figure(result: HypothesisTest) -> go.Figure:
    """With one direction, each value of the variable gets a line of its own."""
    frame = result.to_frame().sort_values("is_error", kind="stable")  # the legend shows the first symbol
    values = list(frame["variable"].value_counts().index[: len(PALETTE)])
    kinds = np.array([values.index(value) if value in values else len(values) for value in frame["variable"]])
    is_flat = "direction 2" not in frame
    frame["height"] = (
        kinds + np.random.default_rng(0).uniform(-0.25, 0.25, len(frame)) if is_flat else frame["direction 2"]
    )

    figure = go.Figure()
    names, colours = [*map(label, values), "other values"], [*PALETTE[: len(values)], GREY]
    for kind in np.unique(kinds):
        points = frame[kinds == kind]
        figure.add_scatter(
            x=points["direction 1"],
            y=points["height"],
            mode="markers",
            name=names[kind],
            marker={"color": colours[kind], "size": 8, "symbol": np.where(points["is_error"], "x", "circle-open")},
            text=[
                label(f"{prompt} → {said}", 120) for prompt, said in zip(points["prompt"], points["said"], strict=True)
            ],
            hovertemplate="%{text}<extra></extra>",
        )
    figure.update_layout(xaxis_title="first direction", yaxis_title="second direction", legend_title="variable")
    if is_flat:
        figure.update_yaxes(title="variable", tickvals=list(range(len(names))), ticktext=names, zeroline=False)
        figure.update_layout(showlegend=False)
    how = f"Held-out cases in {result.subspace.site}, at {label(result.subspace.where)}. A cross is an error."
    return apply_style(figure, f"The subspace of “{label(result.name, 60)}”", how)
