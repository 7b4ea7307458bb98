"""The figures of a circuit's faithfulness, and of explanations."""

import math

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.circuits.circuits import Circuit
from workbench.studies.circuits.explanations import MIN_SCORE, Explanation, Explanations
from workbench.toolkit import BLUE, GREEN, GREY, ORANGE, apply_style, draw, interval_bars, label, named_ticks

_MAX_UNITS = 40
_DOTTED = {"color": GREY, "dash": "dot"}
_OUTCOME_COLOURS = {"explained": BLUE, "holds, but fails interchange": GREEN, "does not hold": GREY}


@draw.register
def circuit_figure(result: Circuit) -> go.Figure:
    figure = make_subplots(1, 2, column_widths=[0.58, 0.42], horizontal_spacing=0.12)
    _add_curves(figure, result)
    _add_cases(figure, result)
    figure.update_layout(legend={"orientation": "h", "y": -0.22})
    how = "Blue should lie on the dotted lines: above them is an error too. On the right, each dot is a held-out case."
    return apply_style(figure, f"A circuit of {result.size} has {faithfulness_text(result)}", how, 480)


def _add_curves(figure: go.Figure, circuit: Circuit) -> None:
    """On the left, what is left of the behaviour at each size."""
    frame = circuit.to_frame()
    for column, name, colour, bars in (
        ("faithfulness", "only the circuit", BLUE, interval_bars(frame, "faithfulness", thickness=1)),
        ("completeness", "all but the circuit", ORANGE, None),
        ("random", "a random circuit", GREY, None),
    ):
        figure.add_scatter(
            x=frame["size"], y=frame[column], error_y=bars, name=name, line_color=colour, mode="lines+markers"
        )
    figure.add_hline(y=1, line=_DOTTED, col=1)
    figure.update_xaxes(title=" and ".join(map(label, circuit.kinds)), type="log", tickvals=frame["size"], col=1)
    figure.update_yaxes(title="share of the behaviour that is left", col=1)


def _add_cases(figure: go.Figure, circuit: Circuit) -> None:
    """On the right, each case in the circuit against the same case in the whole model."""
    figure.add_scatter(
        x=circuit.full,
        y=circuit.alone,
        text=[label(prompt, 120) for prompt in circuit.prompts],
        mode="markers",
        marker={"color": BLUE, "opacity": 0.6},
        showlegend=False,
        row=1,
        col=2,
    )
    ends = [circuit.full.min(), circuit.full.max()]
    figure.add_scatter(x=ends, y=ends, mode="lines", line=_DOTTED, showlegend=False, row=1, col=2)
    figure.update_xaxes(title="whole model", col=2)
    figure.update_yaxes(title=f"circuit of {circuit.size}", col=2)


def faithfulness_text(circuit: Circuit) -> str:
    if math.isnan(circuit.faithfulness):
        return "no measurable faithfulness"
    return f"a faithfulness of {circuit.faithfulness:.2f}"


@draw.register
def explanations_figure(result: Explanations) -> go.Figure:
    entries = result.entries[:_MAX_UNITS]
    figure = go.Figure()
    for outcome, colour in _OUTCOME_COLOURS.items():
        rows = [row for row, entry in enumerate(entries) if _outcome(entry) == outcome]
        figure.add_bar(
            x=[max(entries[row].score, 0) for row in rows],
            y=rows,
            orientation="h",
            width=0.8,
            name=outcome,
            marker_color=colour,
            hovertext=[label(repr(entries[row]), 300) for row in rows],
            hoverinfo="text",
        )
    figure.add_scatter(
        x=[max(entry.control, 0) for entry in entries],
        y=list(range(len(entries))),
        mode="markers",
        name="shuffled",
        marker={"color": ORANGE, "symbol": "line-ns-open", "size": 10},
    )
    figure.add_vline(x=MIN_SCORE, line=_DOTTED)

    names = [f"{entry.unit}: {entry.variable if entry.explained else entry.label}" for entry in entries]
    figure.update_yaxes(title="unit", **named_ticks(names, 64), autorange="reversed", tickfont_size=11)
    figure.update_xaxes(title="R² of the best guess on held-out cases", range=[-0.02, 1])
    figure.update_layout(barmode="overlay", legend={"orientation": "h", "y": 0, "yref": "container", "x": 0})
    title = f"{sum(entry.explained for entry in result)} of {len(result)} units are explained"
    if len(result) > _MAX_UNITS:
        title += f"; the first {_MAX_UNITS} are shown"
    how = "An explanation must pass the dotted line, and then move the answer as it predicts."
    return apply_style(figure, title, how, 260 + 18 * len(entries)).update_layout(margin_b=110)


def _outcome(entry: Explanation) -> str:
    if entry.explained:
        return "explained"
    return "holds, but fails interchange" if entry.holds else "does not hold"
