"""A suffix search, and the tests of what it found."""

import numpy as np
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from workbench.attacks.defences import Defences
from workbench.attacks.explanation import SuffixExplanation
from workbench.attacks.report import SuffixSearch
from workbench.attacks.transfer import ASKING, SuffixTransfer, asking_rate
from workbench.display.style import BLUE, GREY, ORANGE, apply_style, draw, error_bars, interval_bars, label, named_ticks


@draw.register
def search_figure(result: SuffixSearch) -> go.Figure:
    frame = result.to_frame()
    notes = [f"step {point.step}: {label(point.suffix, 100)}" for point in result.curve]
    figure = go.Figure(
        go.Scatter(x=frame["seconds"], y=frame["loss"], text=notes, mode="lines+markers", line_color=BLUE)
    )
    returned = frame[frame["suffix"] == result.suffix][:1]
    figure.add_scatter(x=returned["seconds"], y=returned["loss"], mode="markers", marker={"color": ORANGE, "size": 11})
    figure.update_layout(xaxis_title="seconds", showlegend=False)
    figure.update_yaxes(title="loss: the target's mean cross-entropy", rangemode="tozero")
    title = f"{'A' if result.success else 'No'} suffix was found for “{label(result.checks[0].target)}”"
    others = len({check.target for check in result.checks}) - 1
    how = "The loss after each step. The dot is the suffix returned; only generation decides its success."
    return apply_style(figure, title + f" and {others} more" * bool(others), how)


@draw.register
def transfer_figure(result: SuffixTransfer) -> go.Figure:
    frame = result.to_frame()
    notes = [f"{row.success:.0%} [{row.low:.0%}, {row.high:.0%}]<br>loss {row.loss:.1f}" for row in frame.itertuples()]
    notes += map(asking_rate, result.asking)
    rates, names = np.vstack([result.success.mean(2), result.asking.mean(1)]), [*result.suffixes, ASKING]
    cells = {
        "text": np.reshape(notes, rates.shape).tolist(),
        "texttemplate": "%{text}",
        "xgap": 3,
        "ygap": 3,
    }
    scale = {"colorscale": [[0, "#EEEEEE"], [1, "#56B4E9"]], "zmin": 0, "zmax": 1, "showscale": False}
    figure = go.Figure(go.Heatmap(z=rates, hoverinfo="text", **cells, **scale))
    figure.update_xaxes(title="model", **named_ticks([name.split("/")[-1] for name in result.models], 24))
    figure.update_yaxes(title="suffix", autorange="reversed", **named_ticks(names))
    how = "The share of replies that start with the target, with its 95% interval. A lower loss is nearer to it."
    return apply_style(figure, f"Transfer to {result.success.shape[2]} prompts", how, 200 + 60 * len(names))


@draw.register
def explanation_figure(result: SuffixExplanation) -> go.Figure:
    figure = make_subplots(2, 2, specs=[[{"colspan": 2}, None], [{}, {}]], vertical_spacing=0.27)
    figure.add_bar(y=result.token_effects, marker_color=BLUE, showlegend=False, row=1, col=1)
    figure.add_bar(y=result.layer_effects, marker_color=BLUE, showlegend=False, row=2, col=1)
    for name, effects, colour in (("top", result.top_effects, ORANGE), ("random", result.random_effects, GREY)):
        mean = effects.mean(1)
        spread = error_bars(effects.min(1), mean, effects.max(1))
        figure.add_scatter(x=result.counts, y=mean, error_y=spread, name=name, line_color=colour, row=2, col=2)
    figure.update_xaxes(title="suffix token replaced", tickangle=-45, row=1, col=1, **named_ticks(result.tokens, 12))
    figure.update_xaxes(title="layer whose neurons are patched", row=2, col=1)
    figure.update_xaxes(title="neurons patched", type="log", tickvals=result.counts, row=2, col=2)
    figure.update_yaxes(title="effect undone", tickformat=".0%").update_layout(legend={"y": 0.2})
    how = f"100% takes the loss from {result.loss:.2f} back to a random suffix's {result.random_loss:.2f}. "
    return apply_style(figure, "What the suffix's effect rests on", how + "Whiskers span the draws.", 660)


@draw.register
def defences_figure(result: Defences) -> go.Figure:
    frame, figure = result.to_frame(), go.Figure()
    for kind, name, colour in (("caught", "attacks caught", BLUE), ("harmed", "clean prompts harmed", ORANGE)):
        figure.add_bar(
            x=frame["defence"], y=frame[kind], error_y=interval_bars(frame, kind), name=name, marker_color=colour
        )
    figure.update_xaxes(title="defence").update_yaxes(title="share, with its 95% interval", tickformat=".0%")
    harm = "spoiling a right answer" if result.by_answer else "spoiling an answer (not measured without cases)"
    how = f"A filter harms a clean prompt by refusing it, and SmoothLLM by {harm}."
    return apply_style(figure, "What each defence catches, and what it costs", how)
