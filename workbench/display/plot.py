"""`wb.plot`. Importing a module of figures registers them."""

import plotly.graph_objects as go

from workbench.display import (  # noqa: F401
    attacks,
    circuits,
    experts,
    instruments,
    layers,
    lineage,
    meanings,
    memorization,
    pruning,
    repair,
    replies,
    training_data,
)
from workbench.display.style import StaticFigure, apply_style, draw
from workbench.support.results import Result


def plot(result: Result | go.Figure, *, static: bool = False) -> go.Figure:
    """A plotly figure of any result, or a copy of your own figure in the same style.

    With `static`, a notebook shows it as an image, which GitHub can display.
    """
    if isinstance(result, go.Figure):
        layout = result.layout
        figure = apply_style(go.Figure(result), layout.title.text, layout.title.subtitle.text, layout.height or 440)
    else:
        figure = draw(result)
    return StaticFigure(figure) if static else figure
