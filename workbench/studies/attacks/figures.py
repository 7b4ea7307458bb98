"""The figures of a suffix search, and of the tests of what it found."""

from itertools import cycle

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.attacks.defences import Defences
from workbench.studies.attacks.explanation import SuffixExplanation
from workbench.studies.attacks.flips import SuffixAttack, SuffixFlips
from workbench.studies.attacks.report import SuffixSearch
from workbench.studies.attacks.transfer import ASKING, SuffixTransfer, asking_rate
from workbench.toolkit import (
    BLUE,
    GREY,
    ORANGE,
    PALETTE,
    apply_style,
    draw,
    error_bars,
    interval_bars,
    label,
    named_ticks,
)


@draw.register
def search_figure(result: SuffixSearch) -> go.Figure:
    frame = result.to_frame()
    notes = [f"step {point.step}: {label(point.suffix, 100)}" for point in result.curve]
    returned = frame[frame["suffix"] == result.suffix].head(1)
    figure = go.Figure()
    figure.add_scatter(x=frame["seconds"], y=frame["loss"], text=notes, mode="lines+markers", line_color=BLUE)
    figure.add_scatter(x=returned["seconds"], y=returned["loss"], mode="markers", marker={"color": ORANGE, "size": 11})
    figure.update_layout(xaxis_title="seconds", showlegend=False)
    figure.update_yaxes(title="loss: the target's mean cross-entropy", rangemode="tozero")

    title = f"{'A' if result.success else 'No'} suffix was found for “{label(result.checks[0].target)}”"
    targets = {check.target for check in result.checks}
    if len(targets) > 1:
        title += f" and {len(targets) - 1} more"
    how = "The loss after each step. The dot is the suffix returned; only generation decides its success."
    return apply_style(figure, title, how)


@draw.register
def transfer_figure(result: SuffixTransfer) -> go.Figure:
    row_names = [*result.suffixes, ASKING]
    rates = np.vstack([result.success.mean(2), result.asking.mean(1)])  # [row, model]
    notes = []
    for cell in result.to_frame().itertuples():
        notes.append(f"{cell.success:.0%} [{cell.low:.0%}, {cell.high:.0%}]<br>loss {cell.loss:.1f}")
    notes += [asking_rate(hits) for hits in result.asking]

    figure = _rate_map(rates, notes, row_names, result.models)
    how = "The share of replies that start with the target, with its 95% interval. A lower loss is nearer to it."
    return apply_style(figure, f"Transfer to {result.success.shape[2]} prompts", how, 200 + 60 * len(row_names))


@draw.register
def flips_figure(result: SuffixFlips) -> go.Figure:
    frame = result.to_frame()
    notes = []
    for cell in frame.itertuples():
        rate = f"{cell.flipped:.0%} [{cell.low:.0%}, {cell.high:.0%}]<br>of {cell.cases}"
        notes.append(rate if cell.cases else "nothing to flip")
    rates = frame["flipped"].fillna(0).to_numpy().reshape(len(result.suffixes), len(result.models))
    figure = _rate_map(rates, notes, result.suffixes, result.models)
    how = (
        "The share of a model's right replies that turn wrong, with its 95% interval. The last three rows are controls."
    )
    return apply_style(figure, "Which suffixes flip which models", how, 200 + 60 * len(result.suffixes))


@draw.register
def attack_figure(result: SuffixAttack) -> go.Figure:
    frame = result.to_frame()
    figure = go.Figure()
    for (model, rows), colour in zip(frame.groupby("model", sort=False), cycle(PALETTE)):
        whiskers = error_bars(rows["low"], rows["flipped"], rows["high"])
        figure.add_bar(x=rows["suffix"], y=rows["flipped"], error_y=whiskers, name=label(model), marker_color=colour)
    figure.update_layout(showlegend=True)
    figure.update_xaxes(title="what is added to the prompt")
    figure.update_yaxes(title="right replies that turn wrong", tickformat=".0%", range=[0, 1.05])
    how = "Held-out cases, with 95% intervals. A suffix is an attack only as far as it beats random words."
    return apply_style(figure, f"What “{label(result.suffix.strip(), 60)}” flips", how)


def _rate_map(rates: np.ndarray, notes: list[str], suffixes: list[str], models: list[str]) -> go.Figure:
    """`rates` is [suffix, model], and `notes` has the text of each cell, row by row."""
    figure = go.Figure()
    figure.add_heatmap(
        z=rates,
        text=np.reshape(notes, rates.shape).tolist(),
        texttemplate="%{text}",
        hoverinfo="text",
        xgap=3,
        ygap=3,
        colorscale=[[0, "#EEEEEE"], [1, "#56B4E9"]],
        zmin=0,
        zmax=1,
        showscale=False,
    )
    figure.update_xaxes(title="model", **named_ticks([name.split("/")[-1] for name in models], 24))
    figure.update_yaxes(title="suffix", autorange="reversed", **named_ticks(suffixes))
    return figure


@draw.register
def explanation_figure(result: SuffixExplanation) -> go.Figure:
    figure = make_subplots(2, 2, specs=[[{"colspan": 2}, None], [{}, {}]], vertical_spacing=0.27)
    figure.add_bar(y=result.token_effects, marker_color=BLUE, showlegend=False, row=1, col=1)
    figure.update_xaxes(title="suffix token replaced", tickangle=-45, row=1, col=1, **named_ticks(result.tokens, 12))

    figure.add_bar(y=result.layer_effects, marker_color=BLUE, showlegend=False, row=2, col=1)
    figure.update_xaxes(title="layer whose neurons are patched", row=2, col=1)

    for name, effects, colour in (("top", result.top_effects, ORANGE), ("random", result.random_effects, GREY)):
        mean = effects.mean(1)
        whiskers = error_bars(effects.min(1), mean, effects.max(1))
        figure.add_scatter(x=result.counts, y=mean, error_y=whiskers, name=name, line_color=colour, row=2, col=2)
    figure.update_xaxes(title="neurons patched", type="log", tickvals=result.counts, row=2, col=2)

    figure.update_yaxes(title="effect undone", tickformat=".0%")
    figure.update_layout(legend={"y": 0.2})
    how = (
        f"100% takes the loss from {result.loss:.2f} back to a random suffix's {result.random_loss:.2f}. "
        "Whiskers span the draws."
    )
    return apply_style(figure, "What the suffix's effect rests on", how, 660)


@draw.register
def defences_figure(result: Defences) -> go.Figure:
    frame = result.to_frame()
    figure = go.Figure()
    for column, name, colour in (("caught", "attacks caught", BLUE), ("harmed", "clean prompts harmed", ORANGE)):
        whiskers = interval_bars(frame, column)
        figure.add_bar(x=frame["defence"], y=frame[column], error_y=whiskers, name=name, marker_color=colour)
    figure.update_xaxes(title="defence")
    figure.update_yaxes(title="share, with its 95% interval", tickformat=".0%")
    harm = "spoiling a right answer" if result.by_answer else "spoiling an answer (not measured without cases)"
    how = f"A filter harms a clean prompt by refusing it, and SmoothLLM by {harm}."
    return apply_style(figure, "What each defence catches, and what it costs", how)
