"""The figures of the lens, attention, direct effects and probes."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.causal.attention import KINDS, Attention
from workbench.causal.direct import DirectEffects
from workbench.causal.lens import Lens
from workbench.causal.probes import Probe
from workbench.display.style import (
    BLUE,
    DIVERGING,
    GREY,
    PALETTE,
    SHADES,
    apply_style,
    distinct_labels,
    draw,
    interval_bars,
    label,
    named_ticks,
    token_ticks,
    visible,
)
from workbench.inputs.cases import group_rows

_POSITIONS, _KEYS = 16, 48  # the last tokens that the lens and a pattern have room for


@draw.register
def lens_figure(result: Lens) -> go.Figure:
    if len(result.tokens) > 1 and result.cases:
        return _lens_by_group(result)
    if len(result.tokens) == 1:
        names, parts = result.tokens[0], [result.token_margins[0], result.top_tokens[0], result.top_probabilities[0]]
    else:
        names = result.prompts
        lists = result.token_margins, result.top_tokens, result.top_probabilities
        parts = [np.stack([own[:, -1] for own in each], 1) for each in lists]
    margins, tops, chances = (each[:, -_POSITIONS:] for each in parts)
    hover = [
        [
            "<br>".join(f"{label(visible(token))} {p:.0%}" for token, p in zip(*cell, strict=True))
            for cell in zip(*row, strict=True)
        ]
        for row in zip(tops, chances, strict=True)
    ]
    colours = {"z": margins, "colorscale": DIVERGING, "zmid": 0, "colorbar": {"title": "margin"}}
    if not result.cases:
        colours = {"z": chances[..., 0], "colorscale": SHADES, "zmin": 0, "colorbar": {"title": "probability"}}
    text = [[label(visible(token).strip(" "), 8) for token in row] for row in tops[..., 0]]
    cells = {"text": text, "texttemplate": "%{text}", "textfont_size": 10, "xgap": 1, "ygap": 1}
    figure = go.Figure(
        go.Heatmap(hovertext=hover, hovertemplate="%{z:.2f}<br>%{hovertext}<extra></extra>", **cells, **colours)
    )
    axis = "token" if len(result.tokens) == 1 else "prompt, at its last token"
    ticks = named_ticks(names[-_POSITIONS:], 14 if len(result.tokens) == 1 else 36)
    figure.update_xaxes(title=axis + f" (the last {_POSITIONS})" * (len(names) > _POSITIONS), **ticks)
    figure.update_yaxes(title="after layer", dtick=1)
    how = (
        "Each cell names the likeliest next token."
        + " Blue favours the correct answer, orange the wrong one." * bool(result.cases)
    )
    return apply_style(figure, "The logit lens", how, 260 + 18 * len(margins))


def _lens_by_group(result: Lens) -> go.Figure:
    figure = go.Figure()
    groups = group_rows(result.cases) or {"all": list(range(len(result.cases)))}
    for number, (name, rows) in enumerate(zip(distinct_labels(list(groups)), groups.values(), strict=True)):
        line = {"color": PALETTE[number % len(PALETTE)], "dash": ("solid", "dash", "dot")[number // len(PALETTE) % 3]}
        figure.add_scatter(y=result.margins[rows].mean(0), name=name, mode="lines+markers", line=line)
    figure.add_hline(y=0, line_color=GREY)
    figure.update_layout(xaxis_title="after layer", yaxis_title="mean margin")
    how = "The margin if the model stopped after that layer. Below the line, the wrong answer leads."
    return apply_style(figure, f"The logit lens on {len(result.cases)} cases", how)


@draw.register
def attention_figure(result: Attention) -> go.Figure:
    leaders = [result.top(kind, 1)[0] for kind in KINDS]
    titles = [*(f"{kind} score" for kind in KINDS), *(f"{head} on the prompt" for head in leaders)]
    figure = make_subplots(2, 3, subplot_titles=titles, vertical_spacing=0.16, horizontal_spacing=0.1)
    tokens = result.tokens[-_KEYS:]
    ticks = token_ticks(tokens, 24, 9) | {"tickfont_size": 9}
    for column, (kind, head) in enumerate(zip(KINDS, leaders, strict=True), 1):
        hover = "L%{y}.H%{x}: %{z:.2f}<extra></extra>"
        figure.add_heatmap(z=result.scores[kind], coloraxis="coloraxis", hovertemplate=hover, row=1, col=column)
        pairs = [[f"{label(visible(query))} → {label(visible(key))}" for key in tokens] for query in tokens]
        hovers = {"hovertext": pairs, "hovertemplate": "%{hovertext}: %{z:.2f}<extra></extra>"}
        figure.add_heatmap(z=result[head][-_KEYS:, -_KEYS:], coloraxis="coloraxis", row=2, col=column, **hovers)
    figure.update_xaxes(title="head", row=1).update_yaxes(title="layer", row=1, col=1)
    figure.update_xaxes(
        title="key" + f" (the last {_KEYS})" * (len(result.tokens) > _KEYS), row=2, tickangle=-90, **ticks
    )
    figure.update_yaxes(row=2, autorange="reversed", **ticks).update_yaxes(title="query", row=2, col=1)
    figure.update_layout(coloraxis={"colorscale": SHADES, "cmin": 0, "cmax": 1, "colorbar": {"title": "attention"}})
    how = "Above, every head on repeated random tokens. Below, where the best head of each kind looks in the prompt."
    return apply_style(figure.update_annotations(font_size=13), "Attention heads", how, 760).update_layout(margin_t=130)


@draw.register
def direct_figure(result: DirectEffects) -> go.Figure:
    names = [*map(str, range(result.heads.shape[1])), "MLP"]
    values = np.column_stack([result.heads, result.mlps])
    figure = go.Figure(go.Heatmap(z=values, colorscale=DIVERGING, zmid=0, colorbar={"title": "margin"}, xgap=1, ygap=1))
    figure.update_xaxes(title="head", **named_ticks(names)).update_yaxes(title="layer")
    how = "Blue parts write the correct answer, and orange ones the wrong one."
    how += " They do not add up to the margin; print the result for why." * bool(result.note)
    return apply_style(figure, f"Direct effects on a mean margin of {result.margins.mean():+.2f}", how, 520)


@draw.register
def probe_figure(result: Probe) -> go.Figure:
    frame, figure = result.to_frame(), go.Figure()
    bars = interval_bars(frame, "score", thickness=1) if result.classes else None
    figure.add_scatter(
        x=frame["layer"], y=frame["score"], error_y=bars, name="probe", line_color=BLUE, mode="lines+markers"
    )
    figure.add_scatter(
        x=frame["layer"], y=frame["shuffled"], name="shuffled labels", line={"color": GREY, "dash": "dash"}
    )
    figure.update_layout(
        xaxis_title="after layer", yaxis_title="held-out accuracy" if result.classes else "held-out R²"
    )
    how = "Well above the dashed line, the layer holds the target. The model need not use it."
    return apply_style(figure, f"Linear probes, on {len(result.cases)} held-out cases", how)
