"""The figure of generated replies."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.display.style import BLUE, GREEN, GREY, ORANGE, apply_style, draw, interval_bars, named_ticks
from workbench.inputs.cases import group_rows
from workbench.measure.evaluation import Evaluation


@draw.register
def evaluation_figure(result: Evaluation) -> go.Figure:
    """The outcomes by group. With several samples, coverage stands beside them."""
    groups, sampled = {"all": list(range(len(result.cases)))} | group_rows(result.cases), result.samples > 1
    figure = make_subplots(cols=1 + sampled, horizontal_spacing=0.12)
    outcomes = np.where(result.unread, "unread", result.outcomes)
    for name, colour in (("right", BLUE), ("unread", "#A6CEE3"), ("wrong", ORANGE), ("no answer", "#BBBBBB")):
        shares = [float((outcomes[rows] == name).mean()) for rows in groups.values()]
        figure.add_bar(x=shares, y=np.arange(len(groups)), orientation="h", name=name, marker_color=colour)
    figure.update_xaxes(title="share of replies", tickformat=".0%", range=[0, 1], col=1)
    figure.update_yaxes(title="group", **named_ticks(list(groups)), autorange="reversed", col=1)
    how = "A refusal or an unfinished reply gives no answer. An unread reply may be right or wrong."
    if sampled:
        _coverage(figure, result)
        how += "<br>pass@k is the chance that any of k samples is right. It means little unless it is above guessing."
    apply_style(
        figure,
        f"{result.accuracy:.1%} of {result.outcomes.size} replies are right",
        how,
        max(240 + 36 * len(groups), 440 * sampled),
    )
    return figure.update_layout(barmode="stack", legend={"traceorder": "normal"}, margin={"t": 100 + 20 * sampled})


def _coverage(figure: go.Figure, result: Evaluation) -> None:
    frame, panel = result.coverage(), {"row": 1, "col": 2}
    bars = interval_bars(frame, "pass", width=0, thickness=1)
    figure.add_scatter(
        x=frame["k"], y=frame["pass"], error_y=bars, mode="markers", marker_color=BLUE, name="pass@k", **panel
    )
    for name, line in (("fitted", {"color": BLUE}), ("guessing", {"color": GREY, "dash": "dot"})):
        if frame[name].notna().all():
            figure.add_scatter(x=frame["k"], y=frame[name], mode="lines", line=line, name=name, **panel)
    marker = {"color": GREEN, "symbol": "diamond", "size": 10}
    figure.add_scatter(
        x=[result.samples], y=[result.majority], mode="markers", marker=marker, name="majority vote", **panel
    )
    figure.update_xaxes(title="samples, k", type="log", tickvals=[2**power for power in range(16)], **panel)
    figure.update_yaxes(title="share of cases", tickformat=".0%", range=[-0.02, 1.02], **panel)
