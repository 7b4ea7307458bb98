"""Figures of an atlas, and of the labels and concepts that come from it."""

import numpy as np
import plotly.graph_objects as go

from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.clustering import Clusters
from workbench.studies.meanings.concepts import Concept
from workbench.studies.meanings.descriptions import GOOD_SCORE, Descriptions
from workbench.studies.meanings.profiles import Profile
from workbench.studies.meanings.separation import Separation
from workbench.studies.meanings.statistics import AFTER, BEFORE, CONTEXT
from workbench.toolkit import BLUE, DIVERGING, GREY, ORANGE, apply_style, draw, error_bars, label, named_ticks

_MOST_LABELS = 30
_MOST_EXEMPLARS = 6  # of each sign


@draw.register
def atlas_figure(result: Atlas) -> go.Figure:
    """The firing rates of each layer."""
    layers = result.to_frame().groupby("layer")
    figure = go.Figure()
    for side, colour, shift in (("positive", BLUE, -0.15), ("negative", ORANGE, 0.15)):
        rates = layers[f"{side}_rate"]
        median = rates.quantile(0.5)
        quartiles = error_bars(rates.quantile(0.25), median, rates.quantile(0.75), width=0)
        figure.add_scatter(
            x=median.index + shift, y=median, error_y=quartiles, mode="markers", marker_color=colour, name=side
        )
    figure.update_layout(xaxis_title="layer", yaxis={"title": "share of tokens", "tickformat": ".0%"})
    how = "The median and quartiles over each layer's neurons. A neuron fires where it reaches a quarter of its peak."
    return apply_style(figure, f"How often {len(result):,} neurons fire", how)


@draw.register
def profile_figure(result: Profile) -> go.Figure:
    """A neuron's exemplars, with their peaks in one column."""
    exemplars = result.positive.exemplars[:_MOST_EXEMPLARS] + result.negative.exemplars[:_MOST_EXEMPLARS]
    activations = np.zeros((len(exemplars), CONTEXT))
    tokens = np.full((len(exemplars), CONTEXT), "", dtype=object)
    for row, exemplar in enumerate(exemplars):
        start = BEFORE - exemplar.peak_index
        columns = slice(start, start + len(exemplar.tokens))
        activations[row, columns] = np.nan_to_num(exemplar.activations)
        tokens[row, columns] = [label(token.strip(" "), 8) for token in exemplar.tokens]

    heatmap = go.Heatmap(
        z=activations,
        x0=-BEFORE,
        text=tokens,
        texttemplate="%{text}",
        textfont_size=9,
        colorscale=DIVERGING,
        zmid=0,
        colorbar={"title": "activation"},
        xgap=1,
        ygap=3,
    )
    figure = go.Figure(heatmap)
    x_range = [-BEFORE - 0.5, AFTER + 0.5]
    figure.update_xaxes(title="tokens from the peak", range=x_range, zeroline=False, showgrid=False)
    figure.update_yaxes(title="exemplar", autorange="reversed", showticklabels=False, zeroline=False, showgrid=False)
    how = "Each row is a piece of the corpus: the highest activations first, then the lowest."
    return apply_style(figure, f"Where {result.neuron} fires", how, 200 + 26 * len(exemplars))


@draw.register
def descriptions_figure(result: Descriptions) -> go.Figure:
    """The scores of the best labels."""
    entries = sorted(result, key=lambda entry: -(entry.score or 0))[:_MOST_LABELS]
    colours = [BLUE if entry.explained else GREY for entry in entries]
    names = [f"{entry.guess or 'no label'}  {entry.name}" for entry in entries]
    figure = go.Figure(go.Bar(x=[entry.score for entry in entries], orientation="h", marker_color=colours))
    figure.add_vline(x=GOOD_SCORE, line={"color": GREY, "dash": "dot"})
    figure.update_xaxes(title="correlation with firing on other text", range=[-0.1, 1])
    figure.update_yaxes(**named_ticks(names, 70), range=[len(entries) - 0.5, -0.5])

    title = f"{sum(entry.explained for entry in result)} of {len(result)} labels hold"
    how = "Left of the line, a neuron counts as unexplained."
    if len(result) > _MOST_LABELS:
        how += f" These are the best {_MOST_LABELS}."
    return apply_style(figure, title, how, 220 + 20 * len(entries))


@draw.register
def concept_figure(result: Concept) -> go.Figure:
    """The layers of a concept's neurons."""
    return clusters_figure(Clusters([result], silent=[]))


@draw.register
def clusters_figure(result: Clusters) -> go.Figure:
    """The layers of each group's neurons."""
    counts = np.zeros((len(result), result[0].origin.n_layers), dtype=int)
    for row, group in enumerate(result):
        for neuron in group:
            counts[row, neuron.layer] += 1

    heatmap = go.Heatmap(
        z=counts,
        text=np.where(counts, counts.astype(str), ""),
        texttemplate="%{text}",
        colorscale=[[0, "#FFFFFF"], [1, BLUE]],
        zmin=0,
        showscale=False,
        xgap=2,
        ygap=2,
    )
    figure = go.Figure(heatmap)
    figure.update_xaxes(title="layer", zeroline=False, showgrid=False)
    figure.update_yaxes(**named_ticks([group.name for group in result]), autorange="reversed", zeroline=False)
    title = f"{counts.sum()} neurons by concept"
    return apply_style(figure, title, "How many each layer holds.", 190 + 32 * len(result))


@draw.register
def separation_figure(result: Separation) -> go.Figure:
    """The AUC of each concept on each topic."""
    heatmap = go.Heatmap(
        z=result.auc,
        texttemplate="%{z:.2f}",
        textfont_size=10,
        colorscale=DIVERGING,
        zmin=0,
        zmax=1,
        colorbar={"title": "AUC"},
    )
    figure = go.Figure(heatmap)
    figure.update_xaxes(title="topic of the passages", **named_ticks(result.topics), tickangle=-45)
    figure.update_yaxes(title="concept", **named_ticks(result.concepts), autorange="reversed")
    how = "1 means that every passage on the topic excites the neurons more than any other passage; 0.5 is chance."
    return apply_style(figure, "Which topics each concept picks out", how, 280 + 24 * len(result.concepts))
