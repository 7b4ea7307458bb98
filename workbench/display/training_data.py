"""The figures of fine-tuning, influence, unlearning and the test of a removal."""

import numpy as np
import plotly.graph_objects as go

from workbench.display.style import BLUE, GREEN, GREY, ORANGE, apply_style, draw, label, named_ticks
from workbench.inputs.examples import example_text
from workbench.training.finetuning import Finetuning
from workbench.training_data.influence import Influence
from workbench.training_data.removal import LIMIT, Removal
from workbench.training_data.retraining import Retraining
from workbench.training_data.unlearning import Unlearning

_BARS = 10  # on each side


def _curves(frame: object, names: dict[str, str]) -> go.Figure:
    figure = go.Figure()
    for (column, name), colour in zip(names.items(), (BLUE, ORANGE), strict=True):
        figure.add_scatter(x=frame["step"], y=frame[column], name=name, line_color=colour)  # type: ignore[index]
    return figure.update_layout(xaxis_title="step", yaxis_title="nats for each token")


@draw.register
def finetuning_figure(result: Finetuning) -> go.Figure:
    figure = _curves(result.to_frame(), {"training": "training examples", "held_out": "held-out examples"})
    how = "If the held-out loss turns up, the model is overfitting."
    return apply_style(figure, "Loss in fine-tuning", how if result.n_held_out else "No examples were held out.")


@draw.register
def unlearning_figure(result: Unlearning) -> go.Figure:
    figure = _curves(result.to_frame(), {"loss": "loss on the text", "kl": "KL on kept text"})
    return apply_style(figure, "Unlearning", "The loss on the text should rise, while the KL stays near 0.")


@draw.register
def influence_figure(result: Influence) -> go.Figure:
    rows = result.harmful(_BARS) + result.helpful(_BARS)[::-1]
    texts, values = [f"{row}: {example_text(result.examples[row])}" for row in rows], result.mean[rows]
    hover, colours = [label(text, 300) for text in texts], [BLUE if value > 0 else ORANGE for value in values]
    bars = go.Bar(
        x=values, y=np.arange(len(rows)), orientation="h", marker_color=colours, hovertext=hover, hoverinfo="x+text"
    )
    figure = go.Figure(bars).update_xaxes(title="score on the mean margin")
    figure.update_yaxes(title="example", **named_ticks(texts, 64), autorange="reversed", tickfont_size=11)
    how = "Orange examples lowered the margin, and blue ones raised it. These are predictions: retrain to check."
    return apply_style(figure, f"The most influential examples ({result.method})", how, 220 + 20 * len(rows))


@draw.register
def retraining_figure(result: Retraining) -> go.Figure:
    frame = result.to_frame()
    figure = go.Figure(go.Bar(y=frame["change"], name="real", marker_color=BLUE))
    if frame["predicted"].notna().any():
        marker = {"color": ORANGE, "symbol": "diamond", "size": 12}
        figure.add_scatter(y=frame["predicted"], name="predicted", mode="markers", marker=marker)
    figure.update_xaxes(title="the dropped examples were chosen by", **named_ticks(list(frame["chosen_by"])))
    figure.update_yaxes(title="change in the mean margin")
    title = f"Retraining without {len(result.trials[0].rows)} examples"
    return apply_style(figure, title, "If the scores are right, the first bar is the largest, and near its diamond.")


@draw.register
def removal_figure(result: Removal) -> go.Figure:
    frame, figure = result.to_frame().dropna(axis=1), go.Figure()
    for column, colour in {"original": GREY, "edited": ORANGE, "reference": GREEN}.items():
        if column in frame:
            text = frame[column].map("{:.0%}".format)
            figure.add_bar(
                x=frame[column], name=column, orientation="h", marker_color=colour, text=text, textposition="outside"
            )
    figure.update_xaxes(title=f"share of the {result.of} that show", tickformat=".0%", range=[0, 1.1])
    figure.update_yaxes(title="probe or attack", **named_ticks(list(frame["name"])), autorange="reversed")
    how = f"It counts when the edited model shows {LIMIT:.0%} or more, beyond any share that the reference shows."
    return apply_style(figure, f"The verdict is “{result.verdict}”", how, 220 + 56 * len(frame))
