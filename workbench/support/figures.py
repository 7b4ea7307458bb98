"""`wb.plot`, and the look that all figures share.

The figures of a package's results are in its own `figures.py`, which is imported when one of them is first drawn.
"""

import html
import importlib
import importlib.util
import math
import warnings
from functools import singledispatch
from os.path import commonprefix
from typing import Any

import plotly.graph_objects as go

from workbench.support.errors import WorkbenchError

# Okabe and Ito's colours, which stay distinct under colour blindness.
BLUE, ORANGE, GREY, GREEN = "#0072B2", "#D55E00", "#7F7F7F", "#009E73"
PALETTE = (BLUE, ORANGE, GREEN, "#CC79A7", "#E69F00", "#56B4E9")
SHADES = [[0, "#FFFFFF"], [1, BLUE]]
DIVERGING = [[0, ORANGE], [0.5, "#FFFFFF"], [1, BLUE]]


@singledispatch
def draw(result: object) -> go.Figure:
    """The figure of a result. A function under `@draw.register` draws the type that its argument is annotated with."""
    raise WorkbenchError(
        f"Cannot plot a {type(result).__name__}. wb.plot draws results, such as Scores, and plotly figures."
    )


def plot(result: Any, *, static: bool = False) -> go.Figure:
    """A plotly figure of any result, or a copy of your own figure in the same style.

    With `static`, a notebook shows it as an image, which GitHub can display. That needs Chrome or Chromium.
    """
    if isinstance(result, go.Figure):
        layout = result.layout
        figure = apply_style(go.Figure(result), layout.title.text, layout.title.subtitle.text, layout.height or 440)
    else:
        for kind in type(result).__mro__:
            package = kind.__module__.rpartition(".")[0]
            if package.startswith("workbench.") and importlib.util.find_spec(f"{package}.figures"):
                importlib.import_module(f"{package}.figures")
        figure = draw(result)
    return StaticFigure(figure) if static else figure


class StaticFigure(go.Figure):
    """A notebook shows and saves it as a PNG, since GitHub and nbconvert do not run plotly."""

    def _ipython_display_(self) -> None:
        from IPython.display import display

        try:
            image = self.to_image(format="png", scale=1.5)
        except Exception as error:  # kaleido has several exceptions for a Chrome that is missing or does not start
            warnings.warn(
                f"Showing interactive figures, as a static image needs Chrome ({type(error).__name__}). "
                "Install Chrome or Chromium, or run `plotly_get_chrome`.",
                stacklevel=1,  # one place, so Python shows it once
            )
            super()._ipython_display_()
        else:
            display({"image/png": image}, metadata={"image/png": {"width": self.layout.width}}, raw=True)


def apply_style(figure: go.Figure, title: str, how_to_read: str, height: int = 440) -> go.Figure:
    figure.update_layout(
        template="plotly_white",
        title={"text": title, "subtitle": {"text": how_to_read}, "x": 0.02, "xanchor": "left"},
        font={"size": 13},
        width=900,
        height=height,
        margin={"t": 100, "l": 70, "r": 30, "b": 60},
    )
    figure.update_xaxes(automargin=True)
    figure.update_yaxes(automargin=True)
    return figure


def label(text: str, limit: int = 40) -> str:
    """A user's or a model's text as text: plotly would read tags as markup, and dollar signs as mathematics."""
    text = text if len(text) <= limit else text[: limit - 1] + "…"
    return html.escape(text.replace("\n", "↵"), quote=False).replace("$", "&#36;")


def visible(token: str) -> str:
    """A token of spaces shows as ␣, and one that holds only the start of a character as ⋯."""
    return token if token.strip(" \t") else token.replace(" ", "␣").replace("\t", "⇥") or "⋯"


def named_ticks(names: list[str], limit: int = 40) -> dict[str, Any]:
    """An axis of 0, 1, 2… that shows names, which may repeat or look like numbers."""
    return {"tickmode": "array", "tickvals": list(range(len(names))), "ticktext": distinct_labels(names, limit)}


def distinct_labels(names: list[str], limit: int = 40) -> list[str]:
    """Long names that start alike keep the part where they differ."""
    labels = []
    for name in map(visible, names):
        alike = {other for other in names if other[: limit - 1] == name[: limit - 1] and other != name}
        if alike and len(name) > limit:
            shared = max(len(commonprefix([name, other])) for other in alike)  # noqa: RUF071 (these are not paths)
            name = name[: limit // 3] + "…" + name[max(shared - limit // 4, limit // 3) :]
        labels.append(label(name, limit))
    return labels


def token_ticks(tokens: list[str], room: int, limit: int = 14) -> dict[str, Any]:
    """An axis of tokens. If there are more than `room`, only every few are named, counting from the last."""
    places = list(range(len(tokens)))[:: -math.ceil(len(tokens) / room)][::-1]
    return {"tickmode": "array", "tickvals": places, "ticktext": [label(visible(tokens[at]), limit) for at in places]}


def error_bars(low: Any, middle: Any, high: Any, **style: Any) -> dict[str, Any]:
    return {"array": high - middle, "arrayminus": middle - low, **style}


def interval_bars(frame: Any, column: str, **style: Any) -> dict[str, Any]:
    """For a table that has `column_low` and `column_high` too."""
    return error_bars(frame[f"{column}_low"], frame[column], frame[f"{column}_high"], **style)


def colours_by_sign(values: Any) -> list[str]:
    """Blue for each positive value, and orange for the others."""
    return [BLUE if value > 0 else ORANGE for value in values]


def curves(frame: Any, names: dict[str, str], y_title: str) -> go.Figure:
    """Lines of some columns of a training run's table against its steps. `names` has each column's label."""
    figure = go.Figure()
    for (column, name), colour in zip(names.items(), PALETTE, strict=False):
        figure.add_scatter(x=frame["step"], y=frame[column], name=name, line_color=colour)
    return figure.update_layout(xaxis_title="step", yaxis_title=y_title)
