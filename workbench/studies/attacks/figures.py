"""The figures of a suffix search, and of the tests of what it found."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.studies.attacks.defences import Defences
from workbench.studies.attacks.explanation import SuffixExplanation
from workbench.studies.attacks.report import SuffixSearch
from workbench.studies.attacks.transfer import ASKING, SuffixTransfer, asking_rate
from workbench.toolkit import BLUE, GREY, ORANGE, apply_style, draw, error_bars, interval_bars, label, named_ticks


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
    model_names = [name.split("/")[-1] for name in result.models]
    rates = np.vstack([result.success.mean(2), result.asking.mean(1)])  # [row, model]
    notes = []
    for cell in result.to_frame().itertuples():
        notes.append(f"{cell.success:.0%} [{cell.low:.0%}, {cell.high:.0%}]<br>loss {cell.loss:.1f}")
    notes += [asking_rate(hits) for hits in result.asking]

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
    figure.update_xaxes(title="model", **named_ticks(model_names, 24))
    figure.update_yaxes(title="suffix", autorange="reversed", **named_ticks(row_names))
    how = "The share of replies that start with the target, with its 95% interval. A lower loss is nearer to it."
    return apply_style(figure, f"Transfer to {result.success.shape[2]} prompts", how, 200 + 60 * len(row_names))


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
