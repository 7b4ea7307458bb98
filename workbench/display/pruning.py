"""The figures of pruning, sparsity, distillation and their comparison."""

from itertools import product
from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.display.style import BLUE, GREEN, GREY, ORANGE, apply_style, draw, label, named_ticks
from workbench.pruning.comparison import Comparison
from workbench.pruning.sparsity import Sparsity
from workbench.pruning.structured import Pruning
from workbench.training.distillation import Distillation

_COLOURS = ["#333333", BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", "#E69F00"]
_SYMBOLS = ["star", "circle", "square", "diamond", "triangle-up", "cross", "x", "triangle-down"]


@draw.register
def comparison_figure(result: Comparison) -> go.Figure:
    frame = result.to_frame()
    frame["size"] = frame["parameters"] / 1e6
    titles = {
        "size": "million parameters",
        "prefill_speed": "prefill, tokens a second",
        "decode_speed": "decode, tokens a second",
    }
    across = [column for column in titles if column in frame]
    down = [column for column in ("perplexity", "accuracy") if column in frame]
    rises = result.by_text().dropna(subset="rise")
    by_text = rises["text"].nunique() > 1 and rises["model"].nunique() > 1
    specs: list[list[Any]] = [[{}] * len(across)] * len(down)
    specs += [[{"colspan": len(across)}] + [None] * (len(across) - 1)] * by_text
    figure = make_subplots(len(specs), len(across), specs=specs, shared_yaxes=True, horizontal_spacing=0.04)
    for index, model in frame.iterrows():
        marker = {"color": _COLOURS[index % len(_COLOURS)], "symbol": _SYMBOLS[index % len(_SYMBOLS)], "size": 12}
        for row, quality in enumerate(down, 1):
            for col, cost in enumerate(across, 1):
                figure.add_scatter(
                    x=[model[cost]],
                    y=[model[quality]],
                    mode="markers",
                    marker=marker,
                    name=label(model["model"]),
                    legendgroup=str(index),
                    showlegend=row == col == 1,
                    row=row,
                    col=col,
                )
        if by_text:
            own = rises[rises["model"] == model["model"]]
            line = {"color": marker["color"], "width": 1, "dash": "dot"}
            marks = {"mode": "lines+markers", "marker": marker, "line": line, "legendgroup": str(index)}
            figure.add_scatter(
                y=own["rise"], name=label(model["model"]), showlegend=False, row=len(specs), col=1, **marks
            )
    for row, (col, cost) in product(range(1, len(down) + 1), enumerate(across, 1)):
        figure.update_xaxes(title=titles[cost], row=row, col=col)
    wide = frame["perplexity"].max() > 5 * frame["perplexity"].min()
    figure.update_yaxes(type="log" if wide else "linear", row=1)
    figure.update_yaxes(title="perplexity", row=1, col=1)
    if "accuracy" in down:
        figure.update_yaxes(title="accuracy", tickformat=".0%", row=2, col=1)
    if by_text:
        figure.update_xaxes(title="text", row=len(specs), **named_ticks(list(rises["text"].unique())))
        figure.update_yaxes(
            title="rise in perplexity", ticksuffix="×", type="log" if wide else "linear", row=len(specs)
        )
    figure.update_layout(legend={"tracegroupgap": 0})
    timed = len(across) > 1
    how = "Each mark is a model. Low perplexity is better" + (", and so is high speed." if timed else ".")
    return apply_style(figure, "Quality against size" + " and speed" * timed, how, 200 + 240 * len(specs))


@draw.register
def distillation_figure(result: Distillation) -> go.Figure:
    frame, best = result.to_frame(), result.best
    figure = make_subplots(1, 2, horizontal_spacing=0.12)
    ring = {"color": ORANGE, "symbol": "circle-open", "size": 15, "line_width": 2}
    for col, (column, title) in enumerate((("kl", "KL from the teacher, nats"), ("perplexity", "perplexity")), 1):
        place = {"row": 1, "col": col, "showlegend": col == 1}
        line = {"mode": "lines+markers", "line_color": BLUE, "name": "student"}
        figure.add_scatter(x=frame["tokens"], y=frame[column], **line, **place)
        figure.add_scatter(
            x=[best.tokens], y=[getattr(best, column)], mode="markers", marker=ring, name="kept", **place
        )
        figure.update_yaxes(title=title, row=1, col=col)
    dotted = {"mode": "lines", "line": {"color": GREY, "dash": "dot"}, "name": "teacher"}
    figure.add_scatter(x=frame["tokens"], y=frame["teacher_perplexity"], **dotted, row=1, col=2)
    figure.update_yaxes(rangemode="tozero", row=1, col=1)
    figure.update_xaxes(title="tokens trained on")
    how = f"Measured on {result.held_out_tokens:,} tokens that were not trained on. Lower is better."
    return apply_style(figure, "Distillation" if result.loss == "kl" else "Fine-tuning", how)


@draw.register
def pruning_figure(result: Pruning) -> go.Figure:
    if result.trials:
        colours = [BLUE] + [GREY] * (len(result.trials) - 1)
        figure = go.Figure(go.Bar(x=[trial.loss for trial in result.trials], orientation="h", marker_color=colours))
        ticks = named_ticks([str(trial.shape) for trial in result.trials], 80)
        figure.update_layout(xaxis_title="loss, nats", yaxis={"title": "shape", "autorange": "reversed", **ticks})
        return apply_style(
            figure, "Shapes that fit the budget", "Each was built and measured. The blue one was chosen."
        )
    frame = result.to_frame()
    text = [f"{after:,} of {before:,}" for before, after in zip(frame["before"], frame["after"], strict=True)]
    figure = go.Figure(go.Bar(x=frame["after"] / frame["before"], text=text, orientation="h", marker_color=BLUE))
    names = ["neurons", "heads", "channels", "layers", "key-value heads", "parameters"]
    figure.update_xaxes(title="share kept", tickformat=".0%", range=[0, 1])
    figure.update_yaxes(title="axis", autorange="reversed", **named_ticks(names))
    return apply_style(
        figure, f"Pruned by {result.importance} importance", "Neurons and heads are counted in one layer."
    )


@draw.register
def sparsity_figure(result: Sparsity) -> go.Figure:
    figure = go.Figure(go.Bar(y=np.array(result.zeros), marker_color=BLUE))
    figure.update_layout(xaxis_title="layer", yaxis={"title": "zeros", "tickformat": ".0%", "range": [0, 1]})
    return apply_style(figure, f"Sparsity by {result.method}", "The share of each layer's matrices that is zero.")
