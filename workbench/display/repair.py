"""Figures of accuracy under edits and rivals. That of a diagnosis adds the search, and the check on attribution."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.display.style import BLUE, GREEN, GREY, ORANGE, apply_style, draw, interval_bars, label, named_ticks
from workbench.repair.comparison import EditComparison
from workbench.repair.repair import Repair, count_text
from workbench.repair.report import Diagnosis
from workbench.repair.rivals import RIVALS, Rivals


@draw.register
def diagnosis_figure(result: Diagnosis) -> go.Figure:
    top = 100 + 30 * len(result.by_group)
    figure = make_subplots(
        rows=2,
        cols=2,
        specs=[[{"colspan": 2}, None], [{}, {}]],
        row_heights=[top, 260],
        vertical_spacing=130 / (top + 390),
        horizontal_spacing=0.12,
        subplot_titles=["Held-out accuracy, with 95% intervals", "The search", "Each neuron alone, on held-out errors"],
    )
    _accuracy(figure, result)
    _search(figure, result)
    _effects(figure, result)
    figure.update_annotations(font_size=14)
    title = f"A repair of {count_text(result.repair.units)}: {result.verdict}, perplexity {result.perplexity_rise:+.1%}"
    apply_style(figure, title, label(result.summary.partition(". ")[0], 130), height=top + 600)
    return figure.update_layout(legend={"orientation": "h", "y": -0.12}, margin={"t": 120})


@draw.register
def edits_figure(result: EditComparison) -> go.Figure:
    """A row for each group. With more edits than colours, or no groups, a row for each edit."""
    frame, figure, colours = result.to_frame(), go.Figure(), (ORANGE, BLUE, GREEN, GREY)
    by_edit = len(result.overall) > len(colours) or len(frame) == len(result.overall)
    rows = list(result.overall) if by_edit else ["all", *next(iter(result.by_group.values()))]
    parts = {"all": frame.drop_duplicates("edit")} if by_edit else dict(list(frame.groupby("edit", sort=False)))
    for place, (name, part) in enumerate(parts.items()):
        figure.add_scatter(
            x=part["accuracy"],
            y=np.arange(len(rows)) + 0.18 * (place - (len(parts) - 1) / 2),
            error_x=interval_bars(part, "accuracy", width=0),
            mode="markers",
            marker={"color": colours[place] if len(parts) > 1 else BLUE, "size": 9, "symbol": place},
            name=label(name),
        )
    figure.update_xaxes(title="accuracy", tickformat=".0%", zeroline=False)
    figure.update_yaxes(title="edit" if by_edit else "group", **named_ticks(rows), autorange="reversed", zeroline=False)
    how = "Lines are 95% intervals. Related cases are resampled together."
    return apply_style(figure, f"Accuracy on {len(result.cases)} cases", how, 220 + (22 + 8 * len(parts)) * len(rows))


@draw.register
def rivals_figure(result: Rivals) -> go.Figure:
    """Gain against harm: to other text, and to the cases to keep if there are any."""
    frame = result.to_frame()
    harms = {"rise in perplexity on other text": frame["perplexity_rise"], "loss on the cases to keep": -frame["kept"]}
    harms = {name: values for name, values in harms.items() if values.notna().all()}
    figure = make_subplots(cols=len(harms), shared_yaxes=True, horizontal_spacing=0.04)
    looks = zip(
        (BLUE, GREY, ORANGE, "#E69F00", "#CC79A7", GREEN),
        ("circle", "star", "square", "diamond", "triangle-up", "hexagon"),
        strict=True,
    )
    look = dict(zip(("repair", *RIVALS), looks, strict=True))
    for column, (title, values) in enumerate(harms.items(), 1):
        for row, each in enumerate(result):
            (colour, symbol), own = look[each.name], frame[row : row + 1]
            figure.add_scatter(
                x=[values[row]],
                y=own["gain"],
                error_y=interval_bars(own, "gain", width=3, thickness=1, color=colour),
                mode="markers",
                marker={
                    "color": colour,
                    "size": 13,
                    "symbol": symbol + "-open" * (each.verdict != "repaired"),
                    "line_width": 2,
                    "line_color": colour,
                },
                name=f"{each.name}: {each.verdict}",
                showlegend=column == 1,
                row=1,
                col=column,
            )
        low, high = min(values.min(), 0), max(values.max(), 0.01)
        figure.update_xaxes(
            title=title, tickformat="+.1%", range=[low - (high - low) / 10, high + (high - low) / 10], col=column
        )
    figure.update_yaxes(tickformat="+.0%").update_yaxes(title="gain in held-out accuracy", col=1)
    how = f"Up and left is better. A filled marker passed every check. Lines are 95% intervals.<br>{result.summary}"
    return apply_style(figure, "The repair and its rivals", how, 500).update_layout(margin={"t": 120})


def _accuracy(figure: go.Figure, result: Diagnosis) -> None:
    frame = result.to_frame()
    for name, colour, shift in (("before", ORANGE, -0.15), ("after", BLUE, 0.15)):
        marker = {"color": colour, "size": 9}
        figure.add_scatter(
            x=frame[name],
            y=frame.index + shift,
            error_x=interval_bars(frame, name),
            mode="markers",
            marker=marker,
            name=name,
        )
    if rates := [control.accuracy for control in result.controls]:
        marker = {"color": GREY, "symbol": "diamond-open", "size": 9}
        figure.add_scatter(x=rates, y=[0.25] * len(rates), mode="markers", marker=marker, name="random neurons")
    if result.checks:
        marker = {"color": GREEN, "symbol": "star", "size": 11}
        figure.add_scatter(x=[result.offset_accuracy], y=[0.25], mode="markers", marker=marker, name="best offset")
    figure.update_xaxes(title="accuracy", tickformat=".0%", zeroline=False, row=1, col=1)
    figure.update_yaxes(**named_ticks(list(frame["group"])), autorange="reversed", zeroline=False, row=1, col=1)


def _search(figure: go.Figure, result: Diagnosis) -> None:
    kept, rejected, size = [], [], 0
    for step in result.steps:
        point = (size + len(step.neurons), step.accuracy)
        if step.outcome in ("start", "accepted"):
            kept.append(point)
            size = point[0]
        else:
            rejected.append(point)
    for points, name, mode, symbol in (
        (kept, "accepted step", "lines+markers", "square"),
        (rejected, "rejected step", "markers", "x"),
    ):
        if points:
            x, y = np.transpose(points)
            figure.add_scatter(
                x=x, y=y, mode=mode, name=name, marker={"color": "#333333", "symbol": symbol}, row=2, col=1
            )
    figure.update_xaxes(title="units changed", minallowed=-0.5, row=2, col=1)
    figure.update_yaxes(title="validation accuracy", tickformat=".0%", minallowed=-0.02, maxallowed=1.02, row=2, col=1)


def _effects(figure: go.Figure, result: Diagnosis) -> None:
    predicted, measured = [e.predicted for e in result.neuron_effects], [e.measured for e in result.neuron_effects]
    ends = [min([0, *predicted, *measured]), max([0.01, *predicted, *measured])]
    line = {"color": GREY, "dash": "dot"}
    figure.add_scatter(x=ends, y=ends, mode="lines", line=line, name="perfect prediction", row=2, col=2)
    names = [str(effect.neuron) for effect in result.neuron_effects]
    figure.add_scatter(
        x=predicted, y=measured, text=names, mode="markers", marker_color=BLUE, showlegend=False, row=2, col=2
    )
    figure.update_xaxes(title="predicted change in margin", row=2, col=2)
    figure.update_yaxes(title="measured change", row=2, col=2)


@draw.register
def repair_figure(result: Repair) -> go.Figure:
    counts = np.bincount([unit.layer for unit in result.units], minlength=result.origin.n_layers)
    figure = go.Figure(go.Bar(y=counts, marker_color=BLUE))
    figure.update_layout(xaxis_title="layer", yaxis={"title": "units changed", "dtick": 1})
    return apply_style(figure, f"A repair of {count_text(result.units)}", "How many it changes in each layer.")
