"""The figures of routing, and of pruned experts."""

import numpy as np
import plotly.graph_objects as go

from workbench.causal.routing import Routing
from workbench.display.style import ORANGE, SHADES, apply_style, draw, label, named_ticks, visible
from workbench.pruning.experts import ExpertPruning

_NUMBERED = 48  # past this many tokens, a cell is too narrow for its expert's number


@draw.register
def routing_figure(result: Routing) -> go.Figure:
    def describe(layer: int, token: str, weights: np.ndarray) -> str:
        chosen = [f"expert {each}: {weights[each]:.2f}" for each in np.argsort(-weights) if weights[each]]
        return "<br>".join([f"{label(visible(token))}, layer {layer}", *chosen])

    hover = [
        [describe(layer, *each) for each in zip(result.tokens, own, strict=True)]
        for layer, own in zip(result.layers, result.weights, strict=True)
    ]
    numbers = {"text": result.weights.argmax(2), "texttemplate": "%{text}"} if len(result.tokens) <= _NUMBERED else {}
    cells = {"colorscale": SHADES, "zmin": 0, "colorbar": {"title": "weight"}, "xgap": 1, "ygap": 1}
    figure = go.Figure(go.Heatmap(z=result.weights.max(2), hovertext=hover, hoverinfo="text", **cells, **numbers))
    figure.update_xaxes(title="token", **named_ticks(result.tokens), tickangle=-60, tickfont_size=11)
    figure.update_yaxes(title="layer", **named_ticks(list(map(str, result.layers))))
    how = f"Each cell is the expert with the largest weight{', by its number' * bool(numbers)}. Hover for the others."
    return apply_style(figure, "The experts that each token goes to", how, 260 + 18 * len(result.layers))


@draw.register
def expert_pruning_figure(result: ExpertPruning) -> go.Figure:
    shares = result.scores / result.scores.max(1, keepdims=True).clip(1e-30)
    figure = go.Figure(go.Heatmap(z=shares, colorscale=SHADES, zmin=0, colorbar={"title": "importance"}))
    gone = result.to_frame().query("not kept")
    rows, marker = [result.layers.index(layer) for layer in gone["layer"]], {"symbol": "x", "color": ORANGE}
    figure.add_scatter(x=gone["expert"], y=rows, mode="markers", marker=marker, hoverinfo="skip")
    figure.update_xaxes(title="expert", range=[-0.5, shares.shape[1] - 0.5])
    figure.update_yaxes(title="layer", range=[-0.5, len(shares) - 0.5], **named_ticks(list(map(str, result.layers))))
    how = "Importance is shown as a share of the layer's largest. A cross marks an expert that was removed."
    return apply_style(figure, f"Experts pruned by {result.importance} importance", how, 260 + 18 * len(shares))
