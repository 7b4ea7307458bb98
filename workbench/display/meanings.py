"""Figures of an atlas, and of the labels and concepts that come from it."""

import numpy as np
import plotly.graph_objects as go

from workbench.display.style import BLUE, DIVERGING, GREY, ORANGE, apply_style, draw, error_bars, label, named_ticks
from workbench.meanings.atlas import Atlas, Profile
from workbench.meanings.clustering import Clusters
from workbench.meanings.concepts import Concept
from workbench.meanings.descriptions import GOOD_SCORE, Descriptions
from workbench.meanings.separation import Separation
from workbench.meanings.statistics import AFTER, BEFORE, CONTEXT

_LABELS = 30


@draw.register
def atlas_figure(result: Atlas) -> go.Figure:
    figure, layers = go.Figure(), result.to_frame().groupby("layer")
    for side, colour, shift in (("positive", BLUE, -0.15), ("negative", ORANGE, 0.15)):
        low, middle, high = (layers[f"{side}_rate"].quantile(level) for level in (0.25, 0.5, 0.75))
        spread = error_bars(low, middle, high, width=0)
        figure.add_scatter(
            x=middle.index + shift, y=middle, error_y=spread, mode="markers", marker_color=colour, name=side
        )
    figure.update_layout(xaxis_title="layer", yaxis={"title": "share of tokens", "tickformat": ".0%"})
    how = "The median and quartiles over each layer's neurons. A neuron fires where it reaches a quarter of its peak."
    return apply_style(figure, f"How often {len(result):,} neurons fire", how)


@draw.register
def profile_figure(result: Profile) -> go.Figure:
    exemplars = [*result.positive.exemplars[:6], *result.negative.exemplars[:6]]
    values, text = np.full((len(exemplars), CONTEXT), np.nan), np.full((len(exemplars), CONTEXT), "", dtype=object)
    for row, each in enumerate(exemplars):
        places = slice(BEFORE - each.peak_index, BEFORE - each.peak_index + len(each.tokens))
        values[row, places], text[row, places] = each.activations, [label(token.strip(" "), 8) for token in each.tokens]
    heat = {"colorscale": DIVERGING, "zmid": 0, "colorbar": {"title": "activation"}, "xgap": 1, "ygap": 3}
    figure = go.Figure(
        go.Heatmap(z=np.nan_to_num(values), x0=-BEFORE, text=text, texttemplate="%{text}", textfont_size=9, **heat)
    )
    figure.update_xaxes(
        title="tokens from the peak", range=[-BEFORE - 0.5, AFTER + 0.5], zeroline=False, showgrid=False
    )
    figure.update_yaxes(title="exemplar", autorange="reversed", showticklabels=False, zeroline=False, showgrid=False)
    how = "Each row is a piece of the corpus: the highest activations first, then the lowest."
    return apply_style(figure, f"Where {result.neuron} fires", how, 200 + 26 * len(exemplars))


@draw.register
def descriptions_figure(result: Descriptions) -> go.Figure:
    entries = sorted(result, key=lambda entry: -(entry.score or 0))[:_LABELS]
    colours = [BLUE if entry.explained else GREY for entry in entries]
    figure = go.Figure(go.Bar(x=[entry.score for entry in entries], orientation="h", marker_color=colours))
    figure.add_vline(x=GOOD_SCORE, line={"color": GREY, "dash": "dot"})
    figure.update_xaxes(title="correlation with firing on other text", range=[-0.1, 1])
    names = [f"{entry.guess or 'no label'}  {entry.name}" for entry in entries]
    figure.update_yaxes(**named_ticks(names, 70), range=[len(entries) - 0.5, -0.5])
    which = f" These are the best {_LABELS}." * (len(result) > _LABELS)
    title = f"{sum(entry.explained for entry in result)} of {len(result)} labels hold"
    return apply_style(
        figure, title, f"Left of the line, a neuron counts as unexplained.{which}", 220 + 20 * len(entries)
    )


@draw.register
def concept_figure(result: Concept) -> go.Figure:
    return clusters_figure(Clusters([result], []))


@draw.register
def clusters_figure(result: Clusters) -> go.Figure:
    layers = result[0].origin.n_layers
    counts = np.array([np.bincount([neuron.layer for neuron in group.neurons], minlength=layers) for group in result])
    scale = {"colorscale": [[0, "#FFFFFF"], [1, BLUE]], "zmin": 0, "showscale": False, "xgap": 2, "ygap": 2}
    figure = go.Figure(
        go.Heatmap(z=counts, text=np.where(counts, counts.astype(str), ""), texttemplate="%{text}", **scale)
    )
    figure.update_xaxes(title="layer", zeroline=False, showgrid=False)
    figure.update_yaxes(**named_ticks([group.name for group in result]), autorange="reversed", zeroline=False)
    return apply_style(
        figure, f"{counts.sum()} neurons by concept", "How many each layer holds.", 190 + 32 * len(result)
    )


@draw.register
def separation_figure(result: Separation) -> go.Figure:
    scale = {"colorscale": DIVERGING, "zmin": 0, "zmax": 1, "colorbar": {"title": "AUC"}}
    figure = go.Figure(go.Heatmap(z=result.auc, texttemplate="%{z:.2f}", textfont_size=10, **scale))
    figure.update_xaxes(title="topic of the passages", **named_ticks(result.topics), tickangle=-45)
    figure.update_yaxes(title="concept", **named_ticks(result.concepts), autorange="reversed")
    how = "1 means that every passage on the topic excites the neurons more than any other passage; 0.5 is chance."
    return apply_style(figure, "Which topics each concept picks out", how, 280 + 24 * len(result.concepts))
