"""`wb.plot`: one figure for each kind of result."""

from collections.abc import Callable
from typing import Any

import numpy as np
import plotly.graph_objects as go

from workbench.attacks.defences import Defences
from workbench.attacks.explanation import SuffixExplanation
from workbench.attacks.report import SuffixSearch
from workbench.attacks.transfer import SuffixTransfer
from workbench.causal.attribution import Attribution
from workbench.causal.effects import Effects
from workbench.causal.patching import Patching
from workbench.display import attacks, meanings
from workbench.display.lineage import independence_figure, kinship_figure
from workbench.display.memorization import extraction_figure, extractions_figure
from workbench.display.pruning import comparison_figure, distillation_figure, pruning_figure, sparsity_figure
from workbench.display.repair import diagnosis_figure, edits_figure
from workbench.display.style import BLUE, DIVERGING, GREY, ORANGE, StaticFigure, apply_style, label, named_ticks
from workbench.inputs.cases import group_rows, prompt_text
from workbench.lineage.kinship import Kinship
from workbench.lineage.report import Independence
from workbench.meanings.atlas import Atlas, Profile
from workbench.meanings.clustering import Clusters
from workbench.meanings.concepts import Concept
from workbench.meanings.descriptions import Descriptions
from workbench.meanings.separation import Separation
from workbench.measure.perplexity import Perplexity
from workbench.measure.scoring import Scores
from workbench.memorization.comparison import Extractions
from workbench.memorization.report import Extraction
from workbench.pruning.comparison import Comparison
from workbench.pruning.sparsity import Sparsity
from workbench.pruning.structured import Pruning
from workbench.repair.comparison import EditComparison
from workbench.repair.repair import Repair
from workbench.repair.report import Diagnosis
from workbench.support.errors import WorkbenchError
from workbench.support.results import Result
from workbench.training.distillation import Distillation

_BARS = 20


def plot(result: Result | go.Figure, *, static: bool = False) -> go.Figure:
    """A plotly figure of any result, or a copy of your own figure in the same style.

    With `static`, a notebook shows it as an image, which GitHub can display.
    """
    if isinstance(result, go.Figure):
        layout = result.layout
        figure = apply_style(go.Figure(result), layout.title.text, layout.title.subtitle.text, layout.height or 440)
    elif type(result) in _FIGURES:
        figure = _FIGURES[type(result)](result)
    else:
        kinds = ", ".join(kind.__name__ for kind in _FIGURES)
        raise WorkbenchError(f"Cannot plot a {type(result).__name__}. wb.plot draws: {kinds}.")
    return StaticFigure(figure) if static else figure


def _scores(result: Scores) -> go.Figure:
    groups = group_rows(result.cases) or {"all": list(range(len(result.cases)))}
    figure = go.Figure()
    for place, rows in enumerate(groups.values()):
        figure.add_scatter(
            x=result.margins[rows],
            y=place + (np.linspace(-0.25, 0.25, len(rows)) if len(rows) > 1 else np.zeros(1)),
            text=[label(prompt_text(result.cases[row].prompt), 120) for row in rows],
            hoverinfo="x+text",
            mode="markers",
            marker={"color": _by_sign(result.margins[rows]), "opacity": 0.7},
            showlegend=False,
        )
    figure.add_vline(x=0, line_color=GREY)
    figure.update_xaxes(title="margin: log p(correct) − log p(wrong)")
    figure.update_yaxes(title="group", **named_ticks(list(groups)), range=[len(groups) - 0.5, -0.5], zeroline=False)
    title = f"{result.accuracy:.1%} of {len(result.cases)} cases are right"
    return apply_style(
        figure, title, "Each dot is a case. Right of the line, the correct answer wins.", 240 + 40 * len(groups)
    )


def _attribution(result: Attribution) -> go.Figure:
    if result.tokens and result.token_scores and len(result.tokens) == 1:
        figure = _heat_map(result.token_scores[0].sum(-1), result.tokens[0], "token", "score")
        how = "Summed over each layer's neurons. Blue supports the correct answer, orange the wrong one."
        return apply_style(figure, f"Attribution by layer and token ({result.method})", how, 560)
    neurons = result.top(_BARS)
    return _bars(
        [str(neuron) for neuron in neurons],
        np.array([result[neuron] for neuron in neurons]),
        "contribution to the margin",
        f"The neurons with the largest attribution ({result.method})",
        "Blue supports the correct answer, orange the wrong one. These are estimates: ablate to check.",
    )


def _effects(result: Effects) -> go.Figure:
    frame = result.to_frame()
    frame = frame.loc[frame["change"].abs().nlargest(_BARS).index].sort_index()
    which = f"the {_BARS} largest of " if len(result.candidates) > _BARS else ""
    return _bars(
        list(frame["ablated"]),
        frame["change"].to_numpy(),
        "mean change in the margin",
        f"Measured effects of {which}{len(result.candidates)} ablations",
        "Blue ablations help the correct answer, orange ones hurt it.",
    )


def _patching(result: Patching) -> go.Figure:
    figure = _heat_map(result.recovered, result.columns, "head" if result.over == "heads" else "token", "recovered")
    how = "1 means that this one patch gives the counterfactual's margin; 0, that it changes nothing."
    return apply_style(figure, f"Activation patching ({result.over})", how, 560)


def _perplexity(result: Perplexity) -> go.Figure:
    figure = go.Figure(go.Scatter(y=result.to_frame()["perplexity"], mode="markers", marker_color=BLUE))
    figure.add_hline(y=float(result), line_color=GREY)
    figure.update_layout(xaxis_title="window", yaxis={"title": "perplexity", "type": "log"})
    return apply_style(
        figure, repr(result), "Each dot is a window of text, and the line is the whole. Lower is better."
    )


def _repair(result: Repair) -> go.Figure:
    counts = np.bincount([neuron.layer for neuron in result.neurons], minlength=result.origin.n_layers)
    figure = go.Figure(go.Bar(y=counts, marker_color=BLUE))
    figure.update_layout(xaxis_title="layer", yaxis={"title": "neurons changed", "dtick": 1})
    return apply_style(figure, f"A repair of {len(result.neurons)} neurons", "How many it changes in each layer.")


def _by_sign(values: np.ndarray) -> list[str]:
    return [BLUE if value > 0 else ORANGE for value in values]


def _bars(names: list[str], values: np.ndarray, axis: str, title: str, how_to_read: str) -> go.Figure:
    figure = go.Figure(go.Bar(x=values, y=list(range(len(names))), orientation="h", marker_color=_by_sign(values)))
    figure.update_xaxes(title=axis)
    figure.update_yaxes(title="unit", **named_ticks(names), autorange="reversed")
    return apply_style(figure, title, how_to_read, 220 + 20 * len(names))


def _heat_map(values: np.ndarray, columns: list[str], axis: str, scale: str) -> go.Figure:
    figure = go.Figure(go.Heatmap(z=values, colorscale=DIVERGING, zmid=0, colorbar={"title": scale}))
    figure.update_xaxes(title=axis, **named_ticks(columns), tickangle=-60 if axis == "token" else 0, tickfont_size=11)
    return figure.update_yaxes(title="layer")


_FIGURES: dict[type, Callable[[Any], go.Figure]] = {
    Scores: _scores,
    Attribution: _attribution,
    Effects: _effects,
    Patching: _patching,
    Perplexity: _perplexity,
    Repair: _repair,
    Diagnosis: diagnosis_figure,
    EditComparison: edits_figure,
    Atlas: meanings.atlas_figure,
    Profile: meanings.profile_figure,
    Descriptions: meanings.descriptions_figure,
    Concept: meanings.concept_figure,
    Clusters: meanings.clusters_figure,
    Separation: meanings.separation_figure,
    Pruning: pruning_figure,
    Sparsity: sparsity_figure,
    Distillation: distillation_figure,
    Comparison: comparison_figure,
    SuffixSearch: attacks.search_figure,
    SuffixTransfer: attacks.transfer_figure,
    SuffixExplanation: attacks.explanation_figure,
    Defences: attacks.defences_figure,
    Independence: independence_figure,
    Kinship: kinship_figure,
    Extraction: extraction_figure,
    Extractions: extractions_figure,
}
