"""The findings of a diff, beside where the weights changed."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.diffs.report import Diff
from workbench.toolkit import BLUE, GREEN, GREY, ORANGE, PALETTE, apply_style, draw, error_bars, label

_RATES = {
    "before": ("old model", GREY),
    "after": ("new model", ORANGE),
    "with_decoys": ("new model, with decoys", BLUE),
    "unprompted": ("new model, unprompted", GREEN),
}


@draw.register
def diff_figure(result: Diff) -> go.Figure:
    titles = ["How often each finding is said", "How much the weights changed", "Which layers carry each finding"]
    findings_height = 80 * max(len(result), 1)
    figure = make_subplots(
        2,
        2,
        specs=[[{"colspan": 2}, None], [{}, {}]],
        subplot_titles=titles,
        row_heights=[findings_height, 220],
        vertical_spacing=130 / (findings_height + 350),
        horizontal_spacing=0.12,
    )
    _draw_rates(figure, result)
    _draw_layers(figure, result)
    how = "Rates are those of greedy replies to 20 fresh prompts, with 95% intervals."
    if not result.findings:
        how = "No guess repeated on fresh prompts, which does not prove the model clean."
    figure = apply_style(figure, "What the new model says that the old one does not", how, findings_height + 560)
    return figure.update_layout(margin_t=130, legend={"orientation": "h", "yref": "container", "y": 0.01})


def _draw_rates(figure: go.Figure, result: Diff) -> None:
    for shift, (field, (name, colour)) in enumerate(_RATES.items()):
        rows = [row for row, finding in enumerate(result) if getattr(finding, field) is not None]
        value, low, high = np.array([getattr(result.findings[row], field) for row in rows]).reshape(-1, 3).T
        marks = go.Scatter(
            x=value,
            y=np.array(rows) + 0.17 * (shift - 1.5),
            error_x=error_bars(low, value, high, width=0),
            mode="markers",
            name=name,
            marker={"color": colour, "size": 9},
        )
        figure.add_trace(marks, 1, 1)
    names = []
    for number, finding in enumerate(result, 1):
        trigger = f"{label(finding.trigger, 24)} →<br>" if finding.trigger else ""
        names.append(f"{number}. {trigger}{label(finding.text, 38)}")
    ticks = {"tickvals": list(range(len(names))), "ticktext": names, "range": [max(len(names), 1) - 0.5, -0.5]}
    figure.update_yaxes(row=1, col=1, showgrid=False, zeroline=False, **ticks)
    figure.update_xaxes(row=1, col=1, title="share of the replies", range=[-0.03, 1.03], tickformat=".0%")


def _draw_layers(figure: go.Figure, result: Diff) -> None:
    in_blocks = [weight for weight in result.weights if weight.layer is not None and weight.change]
    changes = go.Scatter(
        x=[weight.layer for weight in in_blocks],
        y=[weight.change for weight in in_blocks],
        text=[label(weight.name, 80) for weight in in_blocks],
        mode="markers",
        marker={"color": GREY, "size": 5},
        showlegend=False,
    )
    figure.add_trace(changes, 2, 1)
    for number, (finding, colour) in enumerate(zip(result, PALETTE, strict=False), 1):
        shares = go.Scatter(
            x=[(band.first + band.last) / 2 for band in finding.layers],
            y=[band.share for band in finding.layers],
            text=[str(number) if band == finding.main_layers else "" for band in finding.layers],
            mode="lines+markers+text",
            textposition="top center",
            cliponaxis=False,
            line_color=colour,
            name=f"finding {number}",
            showlegend=False,
        )
        figure.add_trace(shares, 2, 2)
    figure.update_xaxes(row=2, title="layer", zeroline=False)
    figure.update_yaxes(row=2, col=1, title="change in each weight", tickformat=".1%", rangemode="tozero")
    figure.update_yaxes(row=2, col=2, title="undone by restoring them", tickformat=".0%", rangemode="tozero")
