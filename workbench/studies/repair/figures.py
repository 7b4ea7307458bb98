"""The figures of a diagnosis, a repair, its rivals, and a comparison of edits."""

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.repair.comparison import UNEDITED, EditComparison
from workbench.studies.repair.controls import Control
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.report import Diagnosis
from workbench.studies.repair.rivals import Rivals
from workbench.toolkit import BLUE, GREEN, GREY, ORANGE, apply_style, draw, interval_bars, label, named_ticks

_EDIT_COLOURS = (ORANGE, BLUE, GREEN, GREY)
_KL_TITLE, _GAIN_TITLE = "KL on other text (nats)", "gain in held-out accuracy"
_OWN_SYMBOLS = ("cross", "x", "pentagon", "bowtie", "hourglass")  # for a user's own edits
_RIVAL_MARKERS = {  # a colour and a symbol
    "repair": (BLUE, "circle"),
    "offset": (GREY, "star"),
    "instruction": (ORANGE, "square"),
    "examples": ("#E69F00", "diamond"),
    "steering": ("#CC79A7", "triangle-up"),
    "lora": (GREEN, "hexagon"),
}


@draw.register
def diagnosis_figure(result: Diagnosis) -> go.Figure:
    """Held-out accuracy on top. Below it are the search, and the check on attribution or on location."""
    is_trained = result.repair.addition is not None
    last_title = "Random neurons, trained alike" if is_trained else "Each neuron alone, on held-out errors"
    top_height = 100 + 30 * len(result.by_group)
    figure = make_subplots(
        rows=2,
        cols=2,
        specs=[[{"colspan": 2}, None], [{}, {}]],
        row_heights=[top_height, 260],
        vertical_spacing=130 / (top_height + 390),
        horizontal_spacing=0.12,
        subplot_titles=["Held-out accuracy, with 95% intervals", "The search", last_title],
    )
    _add_accuracy_panel(figure, result)
    _add_search_panel(figure, result)
    if is_trained:
        _add_location_panel(figure, result)
    else:
        _add_effects_panel(figure, result)
    figure.update_annotations(font_size=14)
    title = f"A repair of {result.repair._what}: {result.verdict}, perplexity {result.perplexity_rise:+.1%}"
    first_sentence = result.summary.partition(". ")[0]
    apply_style(figure, title, label(first_sentence, 130), height=top_height + 600)
    return figure.update_layout(legend={"orientation": "h", "y": -0.12}, margin={"t": 120})


def _add_accuracy_panel(figure: go.Figure, result: Diagnosis) -> None:
    frame = result.to_frame()
    for column, colour, shift in (("before", ORANGE, -0.15), ("after", BLUE, 0.15)):
        figure.add_scatter(
            x=frame[column],
            y=frame.index + shift,
            error_x=interval_bars(frame, column),
            mode="markers",
            marker={"color": colour, "size": 9},
            name=column,
        )
    if result.controls:
        accuracies = [control.accuracy for control in result.controls]
        marker = {"color": GREY, "symbol": "diamond-open", "size": 9}
        figure.add_scatter(
            x=accuracies, y=[0.25] * len(accuracies), mode="markers", marker=marker, name="random neurons"
        )
    if result.checks:
        marker = {"color": GREEN, "symbol": "star", "size": 11}
        figure.add_scatter(x=[result.offset_accuracy], y=[0.25], mode="markers", marker=marker, name="best offset")
    figure.update_xaxes(title="accuracy", tickformat=".0%", zeroline=False, row=1, col=1)
    figure.update_yaxes(**named_ticks(list(frame["group"])), autorange="reversed", zeroline=False, row=1, col=1)


def _add_search_panel(figure: go.Figure, result: Diagnosis) -> None:
    accepted, rejected, retrained = [], [], []
    n_accepted = 0
    for step in result.steps:
        point = {"units": n_accepted + len(step.neurons), "accuracy": step.accuracy}
        if step.retrained:
            retrained.append(point | {"units": len(step.neurons)})
        elif step.outcome in ("start", "accepted"):
            accepted.append(point)
            n_accepted += len(step.neurons)
        else:
            rejected.append(point)

    def add_points(points: list[dict[str, float]], name: str, mode: str, symbol: str) -> None:
        frame = pd.DataFrame(points, dtype=float)
        marker = {"color": "#333333", "symbol": symbol}
        figure.add_scatter(x=frame["units"], y=frame["accuracy"], mode=mode, name=name, marker=marker, row=2, col=1)

    add_points(accepted, "accepted step", "lines+markers", "square")
    if rejected:
        add_points(rejected, "rejected step", "markers", "x")
    if retrained:
        add_points(retrained, "retrained", "markers", "triangle-up")
    figure.update_xaxes(title="units changed", minallowed=-0.5, row=2, col=1)
    figure.update_yaxes(title="validation accuracy", tickformat=".0%", minallowed=-0.02, maxallowed=1.02, row=2, col=1)


def _add_location_panel(figure: go.Figure, result: Diagnosis) -> None:
    marker = {"color": BLUE, "size": 11}
    gain = [result.overall.change.value]
    figure.add_scatter(x=[result.kl], y=gain, mode="markers", marker=marker, showlegend=False, row=2, col=2)
    points = _control_points(result.controls, result.overall.before.value)
    figure.add_trace(points.update(showlegend=False), row=2, col=2)
    figure.update_xaxes(title=_KL_TITLE, rangemode="tozero", row=2, col=2)
    figure.update_yaxes(title=_GAIN_TITLE, tickformat="+.0%", rangemode="tozero", row=2, col=2)


def _control_points(controls: list[Control], unedited_accuracy: float) -> go.Scatter:
    """Gain against harm, for the controls that were trained."""
    trained = [control for control in controls if control.kl is not None]
    return go.Scatter(
        x=[control.kl for control in trained],
        y=[control.accuracy - unedited_accuracy for control in trained],
        mode="markers",
        marker={"color": GREY, "symbol": "diamond-open", "size": 11, "line_width": 2},
        name="random neurons, trained alike",
    )


def _add_effects_panel(figure: go.Figure, result: Diagnosis) -> None:
    names = [str(effect.neuron) for effect in result.neuron_effects]
    predicted = [effect.predicted for effect in result.neuron_effects]
    measured = [effect.measured for effect in result.neuron_effects]
    ends = [min([0, *predicted, *measured]), max([0.01, *predicted, *measured])]
    line = {"color": GREY, "dash": "dot"}
    figure.add_scatter(x=ends, y=ends, mode="lines", line=line, name="perfect prediction", row=2, col=2)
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
    return apply_style(figure, f"A repair of {result._what}", "How many units it changes in each layer.")


@draw.register
def rivals_figure(result: Rivals) -> go.Figure:
    """Gain against harm: to other text, and to the cases to keep if there are any."""
    frame = result.to_frame()
    harms = {_KL_TITLE: frame["kl"], "rise in perplexity on it": frame["perplexity_rise"]}
    if frame["kept"].notna().all():
        harms["loss on the cases to keep"] = -frame["kept"]
    figure = make_subplots(cols=len(harms), shared_yaxes=True, horizontal_spacing=0.08)
    for column, (title, harm) in enumerate(harms.items(), 1):
        _add_rivals_panel(figure, frame, harm, title, column)
    controls = _control_points(result.controls, result.methods[0].accuracy.before.value)
    if controls.x:
        figure.add_trace(controls, row=1, col=1)
    figure.update_yaxes(tickformat="+.0%")
    figure.update_yaxes(title=_GAIN_TITLE, col=1)
    how = "Up and left is better. A filled marker passed every check. Lines are 95% intervals."
    how += f"<br>{label(result.summary, 130)}"
    return apply_style(figure, "The repair and its rivals", how, 500).update_layout(margin={"t": 120})


def _add_rivals_panel(figure: go.Figure, frame: pd.DataFrame, harm: pd.Series, title: str, column: int) -> None:
    for row, (name, verdict) in enumerate(zip(frame["method"], frame["verdict"], strict=True)):
        colour, symbol = _RIVAL_MARKERS.get(name, (ORANGE, _OWN_SYMBOLS[row % len(_OWN_SYMBOLS)]))
        if verdict != "repaired":
            symbol += "-open"
        method = frame[row : row + 1]
        figure.add_scatter(
            x=[harm[row]],
            y=method["gain"],
            error_y=interval_bars(method, "gain", width=3, thickness=1, color=colour),
            mode="markers",
            marker={"color": colour, "size": 13, "symbol": symbol, "line_width": 2, "line_color": colour},
            name=f"{label(name)}: {verdict}",
            showlegend=column == 1,
            row=1,
            col=column,
        )
    figure.update_xaxes(title=title, tickformat=".3f" if title == _KL_TITLE else "+.1%", col=column)


@draw.register
def edits_figure(result: EditComparison) -> go.Figure:
    """A row for each group. With more edits than colours, or no groups, a row for each edit."""
    frame = result.to_frame()
    groups = list(result.by_group[UNEDITED])
    if groups and len(result.overall) <= len(_EDIT_COLOURS):
        axis_title = "group"
        rows = ["all", *groups]
        series = {name: frame[frame["edit"] == name] for name in result.overall}
    else:
        axis_title = "edit"
        rows = list(result.overall)
        series = {"all": frame.drop_duplicates("edit")}  # each edit's first row is that of all cases

    figure = go.Figure()
    for place, (name, points) in enumerate(series.items()):
        shift = 0.18 * (place - (len(series) - 1) / 2)
        colour = _EDIT_COLOURS[place] if len(series) > 1 else BLUE
        figure.add_scatter(
            x=points["accuracy"],
            y=np.arange(len(rows)) + shift,
            error_x=interval_bars(points, "accuracy", width=0),
            mode="markers",
            marker={"color": colour, "size": 9, "symbol": place},
            name=label(name),
        )
    figure.update_xaxes(title="accuracy", tickformat=".0%", zeroline=False)
    figure.update_yaxes(title=axis_title, **named_ticks(rows), autorange="reversed", zeroline=False)
    how = "Lines are 95% intervals. Related cases are resampled together."
    height = 220 + (22 + 8 * len(series)) * len(rows)
    return apply_style(figure, f"Accuracy on {len(result.cases)} cases", how, height)
