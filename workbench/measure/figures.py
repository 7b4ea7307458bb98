"""The figures of scores, replies and perplexity."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.cases.case import case_text, group_rows
from workbench.measure.evaluation import Evaluation
from workbench.measure.perplexity import Perplexity
from workbench.measure.scoring import Scores
from workbench.support.figures import (
    BLUE,
    GREEN,
    GREY,
    ORANGE,
    apply_style,
    colours_by_sign,
    draw,
    interval_bars,
    label,
    named_ticks,
)

_OUTCOME_COLOURS = {"right": BLUE, "unread": "#A6CEE3", "wrong": ORANGE, "no answer": "#BBBBBB"}


@draw.register
def evaluation_figure(result: Evaluation) -> go.Figure:
    """The outcomes by group. With several samples, coverage stands beside them."""
    groups = {"all": list(range(len(result.cases)))} | group_rows(result.cases)
    has_samples = result.samples > 1
    figure = make_subplots(cols=2 if has_samples else 1, horizontal_spacing=0.12)
    _draw_outcomes(figure, result, groups)
    how_to_read = "A refusal or an unfinished reply gives no answer. An unread reply may be right or wrong."
    height = 240 + 36 * len(groups)
    top_margin = 100
    if has_samples:
        _draw_coverage(figure, result)
        how_to_read += (
            "<br>pass@k is the chance that any of k samples is right. It means little unless it is above guessing."
        )
        height = max(height, 440)
        top_margin = 120
    apply_style(figure, f"{result.accuracy:.1%} of {result.outcomes.size} replies are right", how_to_read, height)
    return figure.update_layout(barmode="stack", legend={"traceorder": "normal"}, margin={"t": top_margin})


def _draw_outcomes(figure: go.Figure, result: Evaluation, groups: dict[str, list[int]]) -> None:
    outcomes = np.where(result.unread, "unread", result.outcomes)
    for name, colour in _OUTCOME_COLOURS.items():
        shares = [float((outcomes[rows] == name).mean()) for rows in groups.values()]
        figure.add_bar(x=shares, y=np.arange(len(groups)), orientation="h", name=name, marker_color=colour)
    figure.update_xaxes(title="share of replies", tickformat=".0%", range=[0, 1], col=1)
    figure.update_yaxes(title="group", **named_ticks(list(groups)), autorange="reversed", col=1)


def _draw_coverage(figure: go.Figure, result: Evaluation) -> None:
    frame = result.coverage()
    panel = {"row": 1, "col": 2}
    bars = interval_bars(frame, "pass", width=0, thickness=1)
    figure.add_scatter(
        x=frame["k"], y=frame["pass"], error_y=bars, mode="markers", marker_color=BLUE, name="pass@k", **panel
    )
    line_styles = {"fitted": {"color": BLUE}, "guessing": {"color": GREY, "dash": "dot"}}
    for name, style in line_styles.items():
        if frame[name].notna().all():
            figure.add_scatter(x=frame["k"], y=frame[name], mode="lines", line=style, name=name, **panel)
    diamond = {"color": GREEN, "symbol": "diamond", "size": 10}
    figure.add_scatter(
        x=[result.samples], y=[result.majority], mode="markers", marker=diamond, name="majority vote", **panel
    )
    figure.update_xaxes(title="samples, k", type="log", tickvals=[2**power for power in range(16)], **panel)
    figure.update_yaxes(title="share of cases", tickformat=".0%", range=[-0.02, 1.02], **panel)


@draw.register
def scores_figure(result: Scores) -> go.Figure:
    """A dot for each case's margin, in a band for each group."""
    groups = group_rows(result.cases) or {"all": list(range(len(result.cases)))}
    figure = go.Figure()
    for band, rows in enumerate(groups.values()):
        spread = np.linspace(-0.25, 0.25, len(rows)) if len(rows) > 1 else np.zeros(1)
        figure.add_scatter(
            x=result.margins[rows],
            y=band + spread,
            text=[label(case_text(result.cases[row]), 120) for row in rows],
            hoverinfo="x+text",
            mode="markers",
            marker={"color": colours_by_sign(result.margins[rows]), "opacity": 0.7},
            showlegend=False,
        )
    figure.add_vline(x=0, line_color=GREY)
    figure.update_xaxes(title="margin: log p(correct) − log p(wrong)")
    figure.update_yaxes(title="group", **named_ticks(list(groups)), range=[len(groups) - 0.5, -0.5], zeroline=False)
    title = f"{result.accuracy:.1%} of {len(result.cases)} cases are right"
    how_to_read = "Each dot is a case. Right of the line, the correct answer wins."
    return apply_style(figure, title, how_to_read, 240 + 40 * len(groups))


@draw.register
def perplexity_figure(result: Perplexity) -> go.Figure:
    """A dot for each window."""
    figure = go.Figure(go.Scatter(y=result.to_frame()["perplexity"], mode="markers", marker_color=BLUE))
    figure.add_hline(y=float(result), line_color=GREY)
    figure.update_layout(xaxis_title="window", yaxis={"title": "perplexity", "type": "log"})
    how_to_read = "Each dot is a window of text, and the line is the whole. Lower is better."
    return apply_style(figure, repr(result), how_to_read)
