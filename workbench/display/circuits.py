"""The figures of a circuit's faithfulness, and of explanations."""

import math

import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.circuits.explanations import MIN_SCORE, Explanations
from workbench.circuits.report import Circuit
from workbench.display.style import BLUE, GREEN, GREY, ORANGE, apply_style, draw, interval_bars, label, named_ticks

_UNITS = 40


@draw.register
def circuit_figure(result: Circuit) -> go.Figure:
    frame, figure = result.to_frame(), make_subplots(1, 2, column_widths=[0.58, 0.42], horizontal_spacing=0.12)
    for column, name, colour, bars in (
        ("faithfulness", "only the circuit", BLUE, interval_bars(frame, "faithfulness", thickness=1)),
        ("completeness", "all but the circuit", ORANGE, None),
        ("random", "a random circuit", GREY, None),
    ):
        figure.add_scatter(
            x=frame["size"], y=frame[column], error_y=bars, name=name, line_color=colour, mode="lines+markers"
        )
    figure.add_hline(y=1, line={"color": GREY, "dash": "dot"}, col=1)
    prompts, dots = [label(prompt, 120) for prompt in result.prompts], {"color": BLUE, "opacity": 0.6}
    figure.add_scatter(
        x=result.full, y=result.alone, text=prompts, mode="markers", marker=dots, showlegend=False, row=1, col=2
    )
    ends = [result.full.min(), result.full.max()]
    figure.add_scatter(
        x=ends, y=ends, mode="lines", line={"color": GREY, "dash": "dot"}, showlegend=False, row=1, col=2
    )
    figure.update_xaxes(title=" and ".join(map(label, result.kinds)), type="log", tickvals=frame["size"], col=1)
    figure.update_yaxes(title="share of the behaviour that is left", col=1)
    figure.update_xaxes(title="whole model", col=2).update_yaxes(title=f"circuit of {result.size}", col=2)
    figure.update_layout(legend={"orientation": "h", "y": -0.22})
    how = "Blue should lie on the dotted lines: above them is an error too. On the right, each dot is a held-out case."
    return apply_style(figure, f"A circuit of {result.size} has {faithfulness_text(result)}", how, 480)


def faithfulness_text(circuit: Circuit) -> str:
    if math.isnan(circuit.faithfulness):
        return "no measurable faithfulness"
    return f"a faithfulness of {circuit.faithfulness:.2f}"


@draw.register
def explanations_figure(result: Explanations) -> go.Figure:
    entries, figure = result.entries[:_UNITS], go.Figure()
    for name, colour, wanted in (
        ("explained", BLUE, 2),
        ("holds, but fails interchange", GREEN, 1),
        ("does not hold", GREY, 0),
    ):
        rows = [row for row, each in enumerate(entries) if each.holds + each.explained == wanted]
        scores, text = [max(entries[row].score, 0) for row in rows], [label(repr(entries[row]), 300) for row in rows]
        figure.add_bar(
            x=scores,
            y=rows,
            orientation="h",
            width=0.8,
            name=name,
            marker_color=colour,
            hovertext=text,
            hoverinfo="text",
        )
    controls, marker = (
        [max(each.control, 0) for each in entries],
        {"color": ORANGE, "symbol": "line-ns-open", "size": 10},
    )
    figure.add_scatter(x=controls, y=list(range(len(entries))), mode="markers", name="shuffled", marker=marker)
    figure.add_vline(x=MIN_SCORE, line={"color": GREY, "dash": "dot"})
    names = [f"{each.unit}: {each.variable if each.explained else each.status}" for each in entries]
    figure.update_yaxes(title="unit", **named_ticks(names, 64), autorange="reversed", tickfont_size=11)
    figure.update_xaxes(title="R² of the best guess on held-out cases", range=[-0.02, 1])
    figure.update_layout(barmode="overlay", legend={"orientation": "h", "y": 0, "yref": "container", "x": 0})
    title = f"{sum(each.explained for each in result)} of {len(result)} units are explained"
    how = "An explanation must pass the dotted line, and then move the answer as it predicts."
    shown = f"; the first {_UNITS} are shown" * (len(result) > _UNITS)
    return apply_style(figure, title + shown, how, 260 + 18 * len(entries)).update_layout(margin_b=110)
