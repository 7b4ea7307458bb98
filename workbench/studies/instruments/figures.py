"""The figures of the lens, attention, direct effects, probes and routing."""

from typing import Any, NamedTuple

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.instruments.attention import HEAD_KINDS, Attention
from workbench.studies.instruments.direct import DirectEffects
from workbench.studies.instruments.lens import Lens
from workbench.studies.instruments.probes import Probe
from workbench.studies.instruments.routing import Routing
from workbench.toolkit import (
    BLUE,
    DIVERGING,
    GREY,
    PALETTE,
    SHADES,
    apply_style,
    distinct_labels,
    draw,
    group_rows,
    interval_bars,
    label,
    named_ticks,
    token_ticks,
    visible,
)

_LENS_COLUMNS = 16  # the last tokens or prompts that the lens has room for
_PATTERN_TOKENS = 48  # and the last tokens of a pattern
_NUMBERED_TOKENS = 48  # past this many, a cell is too narrow for its expert's number
_DASHES = ("solid", "dash", "dot")


@draw.register
def lens_figure(result: Lens) -> go.Figure:
    if len(result.tokens) == 1:
        return _lens_heatmap(_columns_by_token(result), has_margins=bool(result.cases))
    if result.cases:
        return _lens_by_group(result)
    return _lens_heatmap(_columns_by_prompt(result), has_margins=False)


class _LensColumns(NamedTuple):
    """The columns of the lens's heatmap: the tokens of one prompt, or the last token of each of several."""

    axis_title: str
    names: list[str]
    name_length: int  # the most characters that are shown of each
    margins: np.ndarray  # [layer, column]
    top_tokens: np.ndarray  # [layer, column, rank]
    top_probabilities: np.ndarray


def _columns_by_token(result: Lens) -> _LensColumns:
    return _LensColumns(
        axis_title="token",
        names=result.tokens[0],
        name_length=14,
        margins=result.token_margins[0],
        top_tokens=result.top_tokens[0],
        top_probabilities=result.top_probabilities[0],
    )


def _columns_by_prompt(result: Lens) -> _LensColumns:
    def at_last_tokens(by_prompt: list[np.ndarray]) -> np.ndarray:
        return np.stack([values[:, -1] for values in by_prompt], 1)

    return _LensColumns(
        axis_title="prompt, at its last token",
        names=result.prompts,
        name_length=36,
        margins=at_last_tokens(result.token_margins),
        top_tokens=at_last_tokens(result.top_tokens),
        top_probabilities=at_last_tokens(result.top_probabilities),
    )


def _lens_heatmap(columns: _LensColumns, has_margins: bool) -> go.Figure:
    margins = columns.margins[:, -_LENS_COLUMNS:]
    top_tokens = columns.top_tokens[:, -_LENS_COLUMNS:]
    probabilities = columns.top_probabilities[:, -_LENS_COLUMNS:]
    texts, hovers = [], []
    for layer_tokens, layer_probabilities in zip(top_tokens, probabilities, strict=True):
        texts.append([label(visible(token).strip(" "), 8) for token in layer_tokens[:, 0]])
        hovers.append(list(map(_list_top_tokens, layer_tokens, layer_probabilities)))

    how = "Each cell names the likeliest next token."
    if has_margins:
        colours = {"z": margins, "colorscale": DIVERGING, "zmid": 0, "colorbar": {"title": "margin"}}
        how += " Blue favours the correct answer, orange the wrong one."
    else:
        colours = {"z": probabilities[..., 0], "colorscale": SHADES, "zmin": 0, "colorbar": {"title": "probability"}}
    heatmap = go.Heatmap(
        text=texts,
        texttemplate="%{text}",
        textfont_size=10,
        hovertext=hovers,
        hovertemplate="%{z:.2f}<br>%{hovertext}<extra></extra>",
        xgap=1,
        ygap=1,
        **colours,
    )
    figure = go.Figure(heatmap)
    title = _axis_title(columns.axis_title, len(columns.names), _LENS_COLUMNS)
    figure.update_xaxes(title=title, **named_ticks(columns.names[-_LENS_COLUMNS:], columns.name_length))
    figure.update_yaxes(title="after layer", dtick=1)
    return apply_style(figure, "The logit lens", how, 260 + 18 * len(margins))


def _list_top_tokens(tokens: np.ndarray, probabilities: np.ndarray) -> str:
    ranked = zip(tokens, probabilities, strict=True)
    return "<br>".join(f"{label(visible(token))} {probability:.0%}" for token, probability in ranked)


def _axis_title(title: str, count: int, room: int) -> str:
    return f"{title} (the last {room})" if count > room else title


def _lens_by_group(result: Lens) -> go.Figure:
    figure = go.Figure()
    groups = group_rows(result.cases) or {"all": list(range(len(result.cases)))}
    names = distinct_labels(list(groups))
    for number, rows in enumerate(groups.values()):
        lap, colour = divmod(number, len(PALETTE))  # when the colours run out, the dashes change
        line = {"color": PALETTE[colour], "dash": _DASHES[lap % len(_DASHES)]}
        figure.add_scatter(y=result.margins[rows].mean(0), name=names[number], mode="lines+markers", line=line)
    figure.add_hline(y=0, line_color=GREY)
    figure.update_layout(xaxis_title="after layer", yaxis_title="mean margin")
    how = "The margin if the model stopped after that layer. Below the line, the wrong answer leads."
    return apply_style(figure, f"The logit lens on {len(result.cases)} cases", how)


@draw.register
def attention_figure(result: Attention) -> go.Figure:
    leaders = {kind: result.top(kind, 1)[0] for kind in HEAD_KINDS}
    titles = [f"{kind} score" for kind in leaders] + [f"{head} on the prompt" for head in leaders.values()]
    figure = make_subplots(2, 3, subplot_titles=titles, vertical_spacing=0.16, horizontal_spacing=0.1)
    tokens = result.tokens[-_PATTERN_TOKENS:]
    names = [label(visible(token)) for token in tokens]
    hovers = []
    for query in names:
        hovers.append([f"{query} → {key}" for key in names])

    for column, (kind, head) in enumerate(leaders.items(), 1):
        figure.add_heatmap(
            z=result.scores[kind],
            coloraxis="coloraxis",
            hovertemplate="L%{y}.H%{x}: %{z:.2f}<extra></extra>",
            row=1,
            col=column,
        )
        figure.add_heatmap(
            z=result[head][-_PATTERN_TOKENS:, -_PATTERN_TOKENS:],
            coloraxis="coloraxis",
            hovertext=hovers,
            hovertemplate="%{hovertext}: %{z:.2f}<extra></extra>",
            row=2,
            col=column,
        )

    figure.update_xaxes(title="head", row=1)
    figure.update_yaxes(title="layer", row=1, col=1)
    ticks = token_ticks(tokens, 24, 9) | {"tickfont_size": 9}
    figure.update_xaxes(title=_axis_title("key", len(result.tokens), _PATTERN_TOKENS), row=2, tickangle=-90, **ticks)
    figure.update_yaxes(row=2, autorange="reversed", **ticks)
    figure.update_yaxes(title="query", row=2, col=1)
    figure.update_layout(coloraxis={"colorscale": SHADES, "cmin": 0, "cmax": 1, "colorbar": {"title": "attention"}})
    figure.update_annotations(font_size=13)
    how = "Above, every head on repeated random tokens. Below, where the best head of each kind looks in the prompt."
    return apply_style(figure, "Attention heads", how, 760).update_layout(margin_t=130)


@draw.register
def direct_figure(result: DirectEffects) -> go.Figure:
    names = [str(head) for head in range(result.heads.shape[1])] + ["MLP"]
    values = np.column_stack([result.heads, result.mlps])
    figure = go.Figure(go.Heatmap(z=values, colorscale=DIVERGING, zmid=0, colorbar={"title": "margin"}, xgap=1, ygap=1))
    figure.update_xaxes(title="head", **named_ticks(names))
    figure.update_yaxes(title="layer")
    how = "Blue parts write the correct answer, and orange ones the wrong one."
    if result.note:
        how += " They do not add up to the margin; print the result for why."
    return apply_style(figure, f"Direct effects on a mean margin of {result.margins.mean():+.2f}", how, 520)


@draw.register
def probe_figure(result: Probe) -> go.Figure:
    frame = result.to_frame()
    layers = frame["layer"]
    bars = interval_bars(frame, "score", thickness=1) if result.classes else None
    figure = go.Figure()
    figure.add_scatter(x=layers, y=frame["score"], error_y=bars, name="probe", line_color=BLUE, mode="lines+markers")
    figure.add_scatter(x=layers, y=frame["shuffled"], name="shuffled labels", line={"color": GREY, "dash": "dash"})
    measure = "accuracy" if result.classes else "R²"
    figure.update_layout(xaxis_title="after layer", yaxis_title=f"held-out {measure}")
    how = "Well above the dashed line, the layer holds the target. The model need not use it."
    return apply_style(figure, f"Linear probes, on {len(result.cases)} held-out cases", how)


@draw.register
def routing_figure(result: Routing) -> go.Figure:
    hovers = []
    for layer, by_token in zip(result.layers, result.weights, strict=True):
        pairs = zip(result.tokens, by_token, strict=True)
        hovers.append([_list_experts(layer, token, weights) for token, weights in pairs])
    numbers: dict[str, Any] = {}
    how = "Each cell is the expert with the largest weight"
    if len(result.tokens) <= _NUMBERED_TOKENS:
        numbers = {"text": result.weights.argmax(2), "texttemplate": "%{text}"}
        how += ", by its number"
    how += ". Hover for the others."

    heatmap = go.Heatmap(
        z=result.weights.max(2),
        hovertext=hovers,
        hoverinfo="text",
        colorscale=SHADES,
        zmin=0,
        colorbar={"title": "weight"},
        xgap=1,
        ygap=1,
        **numbers,
    )
    figure = go.Figure(heatmap)
    figure.update_xaxes(title="token", **named_ticks(result.tokens), tickangle=-60, tickfont_size=11)
    figure.update_yaxes(title="layer", **named_ticks([str(layer) for layer in result.layers]))
    return apply_style(figure, "The experts that each token goes to", how, 260 + 18 * len(result.layers))


def _list_experts(layer: int, token: str, weights: np.ndarray) -> str:
    lines = [f"{label(visible(token))}, layer {layer}"]
    for expert in np.argsort(-weights):
        if weights[expert] != 0:
            lines.append(f"expert {expert}: {weights[expert]:.2f}")
    return "<br>".join(lines)
