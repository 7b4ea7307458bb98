"""The figures of training runs."""

import plotly.graph_objects as go

from workbench.support.figures import apply_style, curves, draw
from workbench.training.finetuning import Finetuning
from workbench.training.parameters import Training


@draw.register
def training_figure(result: Training) -> go.Figure:
    figure = curves(result.to_frame(), {"loss": "loss"}, "loss")
    return apply_style(
        figure, "Loss in training", "It is measured on training data, so check the result on other data."
    )


@draw.register
def finetuning_figure(result: Finetuning) -> go.Figure:
    names = {"training": "training examples", "held_out": "held-out examples"}
    figure = curves(result.to_frame(), names, "nats for each token")
    how = (
        "If the held-out loss turns up, the model is overfitting."
        if result.n_held_out
        else "No examples were held out."
    )
    return apply_style(figure, "Loss in fine-tuning", how)
