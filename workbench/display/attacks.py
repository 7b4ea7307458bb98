"""The course of a suffix search."""

import plotly.graph_objects as go

from workbench.attacks.report import SuffixSearch
from workbench.display.figure import BLUE, ORANGE, label, styled


def search_figure(result: SuffixSearch) -> go.Figure:
    frame = result.to_frame()
    notes = [f"step {point.step}: {label(point.suffix, 100)}" for point in result.curve]
    figure = go.Figure(go.Scatter(x=frame["seconds"], y=frame["loss"], text=notes, mode="lines", line_color=BLUE))
    returned = frame[frame["suffix"] == result.suffix][:1]
    figure.add_scatter(x=returned["seconds"], y=returned["loss"], mode="markers", marker={"color": ORANGE, "size": 11})
    figure.update_layout(xaxis_title="seconds", showlegend=False)
    figure.update_yaxes(title="loss: the target's mean cross-entropy", rangemode="tozero")
    title = f"{'A' if result.success else 'No'} suffix was found for “{label(result.checks[0].target)}”"
    others = len({check.target for check in result.checks}) - 1
    how = "The loss after each step. The dot is the suffix returned; only generation decides its success."
    return styled(figure, title + f" and {others} more" * bool(others), how)
