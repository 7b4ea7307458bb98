"""The figures of pruning, sparsity, distillation and their comparison."""

from typing import Any

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.pruning.budget import ShapeTrial
from workbench.studies.pruning.comparison import Comparison
from workbench.studies.pruning.distillation import Distillation
from workbench.studies.pruning.experts import ExpertPruning
from workbench.studies.pruning.sparsity import Sparsity
from workbench.studies.pruning.structured import Pruning
from workbench.toolkit import BLUE, GREEN, GREY, ORANGE, SHADES, apply_style, draw, label, named_ticks

_COLOURS = ["#333333", BLUE, ORANGE, GREEN, "#CC79A7", "#56B4E9", "#E69F00"]
_SYMBOLS = ["star", "circle", "square", "diamond", "triangle-up", "cross", "x", "triangle-down"]
_COST_TITLES = {
    "size": "million parameters",
    "prefill_speed": "prefill, tokens a second",
    "decode_speed": "decode, tokens a second",
}


@draw.register
def comparison_figure(result: Comparison) -> go.Figure:
    """A panel for each quality against each cost. Below them, if there are several texts, the rise on each."""
    frame = result.to_frame()
    frame["size"] = frame["parameters"] / 1e6
    costs = [column for column in _COST_TITLES if column in frame]
    qualities = [column for column in ("perplexity", "accuracy") if column in frame]
    rises = result.by_text().dropna(subset="rise")
    shows_rises = rises["text"].nunique() > 1 and rises["model"].nunique() > 1

    specs: list[list[Any]] = [[{}] * len(costs) for _ in qualities]
    if shows_rises:
        specs.append([{"colspan": len(costs)}] + [None] * (len(costs) - 1))
    last_row = len(specs)
    figure = make_subplots(last_row, len(costs), specs=specs, shared_yaxes=True, horizontal_spacing=0.04)
    for index, measures in frame.iterrows():
        marker = {"color": _COLOURS[index % len(_COLOURS)], "symbol": _SYMBOLS[index % len(_SYMBOLS)], "size": 12}
        style = {"marker": marker, "name": label(measures["model"]), "legendgroup": str(index)}
        for row, quality in enumerate(qualities, 1):
            for col, cost in enumerate(costs, 1):
                point = {"x": [measures[cost]], "y": [measures[quality]]}
                figure.add_scatter(**point, **style, mode="markers", showlegend=row == col == 1, row=row, col=col)
        if shows_rises:
            figure.add_scatter(
                y=rises.loc[rises["model"] == measures["model"], "rise"],
                mode="lines+markers",
                line={"color": marker["color"], "width": 1, "dash": "dot"},
                showlegend=False,
                row=last_row,
                col=1,
                **style,
            )

    for row in range(1, len(qualities) + 1):
        for col, cost in enumerate(costs, 1):
            figure.update_xaxes(title=_COST_TITLES[cost], row=row, col=col)
    scale = "log" if frame["perplexity"].max() > 5 * frame["perplexity"].min() else "linear"
    figure.update_yaxes(type=scale, row=1)
    figure.update_yaxes(title="perplexity", row=1, col=1)
    if "accuracy" in qualities:
        figure.update_yaxes(title="accuracy", tickformat=".0%", row=2, col=1)
    if shows_rises:
        figure.update_xaxes(title="text", row=last_row, **named_ticks(list(rises["text"].unique())))
        figure.update_yaxes(title="rise in perplexity", ticksuffix="×", type=scale, row=last_row)
    figure.update_layout(legend={"tracegroupgap": 0})

    if len(costs) > 1:
        title = "Quality against size and speed"
        how_to_read = "Each mark is a model. Low perplexity is better, and so is high speed."
    else:
        title = "Quality against size"
        how_to_read = "Each mark is a model. Low perplexity is better."
    return apply_style(figure, title, how_to_read, 200 + 240 * last_row)


@draw.register
def distillation_figure(result: Distillation) -> go.Figure:
    frame = result.to_frame()
    figure = make_subplots(1, 2, horizontal_spacing=0.12)
    ring = {"color": ORANGE, "symbol": "circle-open", "size": 15, "line_width": 2}
    titles = {"kl": "KL from the teacher, nats", "perplexity": "perplexity"}
    for col, (column, title) in enumerate(titles.items(), 1):
        panel = {"row": 1, "col": col, "showlegend": col == 1}
        figure.add_scatter(
            x=frame["tokens"], y=frame[column], mode="lines+markers", line_color=BLUE, name="student", **panel
        )
        figure.add_scatter(
            x=[result.best.tokens], y=[getattr(result.best, column)], mode="markers", marker=ring, name="kept", **panel
        )
        figure.update_yaxes(title=title, row=1, col=col)
    dotted = {"color": GREY, "dash": "dot"}
    figure.add_scatter(
        x=frame["tokens"], y=frame["teacher_perplexity"], mode="lines", line=dotted, name="teacher", row=1, col=2
    )
    figure.update_yaxes(rangemode="tozero", row=1, col=1)
    figure.update_xaxes(title="tokens trained on")
    how_to_read = f"Measured on {result.held_out_tokens:,} tokens that were not trained on. Lower is better."
    return apply_style(figure, "Distillation" if result.loss == "kl" else "Fine-tuning", how_to_read)


@draw.register
def pruning_figure(result: Pruning) -> go.Figure:
    if result.trials:
        return _trials_figure(result.trials)
    frame = result.to_frame()
    counts = [f"{after:,} of {before:,}" for before, after in zip(frame["before"], frame["after"], strict=True)]
    figure = go.Figure(go.Bar(x=frame["after"] / frame["before"], text=counts, orientation="h", marker_color=BLUE))
    names = ["neurons", "heads", "channels", "layers", "key-value heads", "parameters"]
    figure.update_xaxes(title="share kept", tickformat=".0%", range=[0, 1])
    figure.update_yaxes(title="axis", autorange="reversed", **named_ticks(names))
    title = f"Pruned by {result.importance} importance"
    return apply_style(figure, title, "Neurons and heads are counted in one layer.")


def _trials_figure(trials: list[ShapeTrial]) -> go.Figure:
    colours = [BLUE] + [GREY] * (len(trials) - 1)
    figure = go.Figure(go.Bar(x=[trial.loss for trial in trials], orientation="h", marker_color=colours))
    ticks = named_ticks([str(trial.shape) for trial in trials], 80)
    figure.update_layout(xaxis_title="loss, nats", yaxis={"title": "shape", "autorange": "reversed", **ticks})
    return apply_style(figure, "Shapes that fit the budget", "Each was built and measured. The blue one was chosen.")


@draw.register
def sparsity_figure(result: Sparsity) -> go.Figure:
    figure = go.Figure(go.Bar(y=np.array(result.zeros), marker_color=BLUE))
    figure.update_layout(xaxis_title="layer", yaxis={"title": "zeros", "tickformat": ".0%", "range": [0, 1]})
    return apply_style(figure, f"Sparsity by {result.method}", "The share of each layer's matrices that is zero.")


@draw.register
def expert_pruning_figure(result: ExpertPruning) -> go.Figure:
    n_layers, n_experts = result.scores.shape
    shares = result.scores / result.scores.max(1, keepdims=True).clip(1e-30)
    figure = go.Figure(go.Heatmap(z=shares, colorscale=SHADES, zmin=0, colorbar={"title": "importance"}))
    removed = result.to_frame().query("not kept")
    rows = [result.layers.index(layer) for layer in removed["layer"]]
    cross = {"symbol": "x", "color": ORANGE}
    figure.add_scatter(x=removed["expert"], y=rows, mode="markers", marker=cross, hoverinfo="skip")
    figure.update_xaxes(title="expert", range=[-0.5, n_experts - 0.5])
    ticks = named_ticks([str(layer) for layer in result.layers])
    figure.update_yaxes(title="layer", range=[-0.5, n_layers - 0.5], **ticks)
    how_to_read = "Importance is shown as a share of the layer's largest. A cross marks an expert that was removed."
    return apply_style(figure, f"Experts pruned by {result.importance} importance", how_to_read, 260 + 18 * n_layers)
