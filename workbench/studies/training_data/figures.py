"""The figures of influence, retraining, unlearning and the test of a removal."""

import numpy as np
import plotly.graph_objects as go

from workbench.studies.training_data.influence import Influence
from workbench.studies.training_data.removal import LIMIT, Removal
from workbench.studies.training_data.retraining import Retraining
from workbench.studies.training_data.unlearning import Unlearning
from workbench.toolkit import BLUE, GREEN, GREY, ORANGE, apply_style, curves, draw, example_text, label, named_ticks

_BARS = 10  # on each side


@draw.register
def influence_figure(result: Influence) -> go.Figure:
    rows = result.harmful(_BARS) + result.helpful(_BARS)[::-1]
    texts = [f"{row}: {example_text(result.examples[row])}" for row in rows]
    scores = result.mean[rows]
    figure = go.Figure()
    figure.add_bar(
        x=scores,
        y=np.arange(len(rows)),
        orientation="h",
        marker_color=[BLUE if score > 0 else ORANGE for score in scores],
        hovertext=[label(text, 300) for text in texts],
        hoverinfo="x+text",
    )
    figure.update_xaxes(title="score on the mean margin")
    figure.update_yaxes(title="example", **named_ticks(texts, 64), autorange="reversed", tickfont_size=11)
    how = "Orange examples lowered the margin, and blue ones raised it. These are predictions: retrain to check."
    return apply_style(figure, f"The most influential examples ({result.method})", how, 220 + 20 * len(rows))


@draw.register
def retraining_figure(result: Retraining) -> go.Figure:
    frame = result.to_frame()
    figure = go.Figure()
    figure.add_bar(y=frame["change"], name="real", marker_color=BLUE)
    if frame["predicted"].notna().any():
        marker = {"color": ORANGE, "symbol": "diamond", "size": 12}
        figure.add_scatter(y=frame["predicted"], name="predicted", mode="markers", marker=marker)
    figure.update_xaxes(title="the dropped examples were chosen by", **named_ticks(list(frame["chosen_by"])))
    figure.update_yaxes(title="change in the mean margin")
    title = f"Retraining without {len(result.trials[0].rows)} examples"
    return apply_style(figure, title, "If the scores are right, the first bar is the largest, and near its diamond.")


@draw.register
def unlearning_figure(result: Unlearning) -> go.Figure:
    figure = curves(result.to_frame(), {"loss": "loss on the text", "kl": "KL on kept text"}, "nats for each token")
    return apply_style(figure, "Unlearning", "The loss on the text should rise, while the KL stays near 0.")


@draw.register
def removal_figure(result: Removal) -> go.Figure:
    frame = result.to_frame().dropna(axis=1)  # there may be no reference
    figure = go.Figure()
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
