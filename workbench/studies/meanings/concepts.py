"""Groups of neurons that share a meaning: finding them by phrase or by example, and turning them down or up."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from workbench import Model, Neuron, WorkbenchError
from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.checks import check_unedited
from workbench.studies.meanings.embedder import MINILM, load_embedder
from workbench.studies.meanings.indexing import resolve_atlas
from workbench.studies.meanings.signs import SignedNeuron
from workbench.studies.meanings.statistics import SIGNS
from workbench.studies.meanings.vectors import NeuronVectors
from workbench.toolkit import (
    Edit,
    ListResult,
    Origin,
    PathLike,
    Positions,
    Text,
    by_site,
    check_count,
    check_finite,
    check_model,
    check_number,
    in_pieces,
    iter_activations,
    read_text,
    text_windows,
)

_PRINTED_NEURONS = 6


@dataclass(frozen=True, repr=False)
class Concept(ListResult[Neuron]):
    """Neurons that respond to the same thing, from `wb.find_concept` or `wb.cluster`. It works as a list of neurons.

    Attributes:
        name: The phrase, or the cluster's name.
        neurons: The best match first.
        levels: Each one's mean peak, with the sign that has this meaning.
        scores: How well each matches; only the order means anything.
        suppressed: A `with` block that zeroes the neurons.
        amplified: A `with` block that adds `strength` × its level to each.
    """

    _items = "neurons"
    name: str
    neurons: list[Neuron]
    levels: list[float]
    scores: list[float]
    origin: Origin

    @classmethod
    def of(
        cls, model: Model, atlas: Atlas, name: str, signed_neurons: Sequence[SignedNeuron], scores: Sequence[float]
    ) -> "Concept":
        """The concept of these neurons, with their levels from the atlas."""
        neurons = [signed.neuron for signed in signed_neurons]
        levels = []
        for neuron, sign in signed_neurons:
            peaks = atlas.tensors["peaks"][atlas.row(neuron), SIGNS.index(sign)]
            levels.append(sign * float(peaks[peaks > 0].mean()))
        return cls(name=name, neurons=neurons, levels=levels, scores=list(scores), origin=Origin.of(model, neurons))

    def signed_neurons(self, model: Model) -> list[SignedNeuron]:
        """Each neuron with the sign that has this meaning. The model must be the one in which they were found."""
        self._check(model)
        signed_neurons = []
        for neuron, level in zip(self.neurons, self.levels, strict=True):
            signed_neurons.append(SignedNeuron(neuron, 1 if level > 0 else -1))
        return signed_neurons

    def suppressed(self, model: Model, *, positions: Positions = "all") -> AbstractContextManager[None]:
        """Returns a `with` block in which the concept's neurons are zero."""
        self._check(model)
        return Edit.of(self.neurons, positions=positions).applied(model)

    def amplified(
        self, model: Model, *, strength: float = 0.5, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """Returns a `with` block that adds `strength` × its level to each neuron.

        It adds, because scaling would not affect a silent neuron.
        """
        self._check(model)
        strength = check_number("strength", strength)
        offsets = [strength * level for level in self.levels]
        return Edit.of(self.neurons, scale=1.0, offset=offsets, positions=positions).applied(model)

    def _check(self, model: Model) -> None:
        check_model(model)
        here = Origin.of(model, [])  # the neurons' weights can be read only if the shape is the same
        same_shape = (here.n_layers, here.d_mlp) == (self.origin.n_layers, self.origin.d_mlp)
        if not same_shape or Origin.of(model, self.neurons).fingerprint != self.origin.fingerprint:
            raise WorkbenchError(
                f"This concept was found in {self.origin.name}, and {model.name} has other weights. "
                "Find it in this model."
            )

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "layer": [neuron.layer for neuron in self.neurons],
                "index": [neuron.index for neuron in self.neurons],
                "level": self.levels,
                "score": self.scores,
            }
        )

    def __repr__(self) -> str:
        names = [str(neuron) for neuron in self.neurons[:_PRINTED_NEURONS]]
        if len(self.neurons) > _PRINTED_NEURONS:
            names.append("…")
        return f"{self.name!r}: {len(self.neurons)} neurons, {' '.join(names)}"


def find_concept(
    model: Model,
    phrase: str | None = None,
    *,
    examples: Text | None = None,
    count: int = 50,
    atlas: Atlas | None = None,
    embedder: PathLike = MINILM,
) -> Concept:
    """Returns a `Concept` of the `count` neurons whose exemplars are nearest to a phrase, or that `examples` of text
    excite the most.

        with wb.find_concept(model, "months and dates").suppressed(model): ...

    With examples, the phrase only names the result, and no embedder is needed. Some neurons always come out nearest,
    so check them with `wb.separation`.
    """
    check_model(model)
    check_count("count", count)
    has_phrase = isinstance(phrase, str) and bool(phrase.strip())
    has_only_examples = phrase is None and examples is not None
    if not has_phrase and not has_only_examples:
        raise WorkbenchError(f"Give a phrase such as 'months and dates', or examples=[texts], not {phrase!r:.80}.")

    if examples is None:
        embed = load_embedder(embedder)
        atlas = resolve_atlas(model, atlas)
        scores = NeuronVectors(atlas, embed).closeness(str(phrase))
    else:
        check_unedited(model)
        passages = read_text(examples)
        atlas = resolve_atlas(model, atlas)
        scores = _standardised_shifts(model, atlas, passages)

    never_fired = atlas.tensors["peaks"][:, :, 0] == 0  # [row, sign], like the scores
    best_scores, best_sides = scores.masked_fill(never_fired, -torch.inf).max(1)
    n_firing = int(best_scores.isfinite().sum())
    if count > n_firing:
        raise WorkbenchError(f"count is {count}, but the atlas has {n_firing} neurons that ever fire. Ask for fewer.")
    rows = best_scores.argsort(descending=True, stable=True)[:count].tolist()
    signed_neurons = [SignedNeuron(atlas.neuron(row), SIGNS[best_sides[row]]) for row in rows]
    return Concept.of(model, atlas, phrase or "examples", signed_neurons, best_scores[rows].tolist())


def _standardised_shifts(model: Model, atlas: Atlas, passages: list[str]) -> Tensor:
    """[row, sign]: how far each neuron's mean on the passages is from its mean in the atlas, in standard deviations."""
    size = atlas.source.window
    windows = list(text_windows(model, in_pieces(passages, size), size))
    site_indexes = by_site(atlas)
    sums = {site: torch.zeros(len(indexes), dtype=torch.float64) for site, indexes in site_indexes.items()}
    for batch, activations in iter_activations(model, windows, list(site_indexes)):
        nodes = torch.cat([path[1:] for path in batch.nodes])  # as in the atlas, without a window's first token
        for site, indexes in site_indexes.items():
            sums[site] += activations[site][nodes].float().sum(0).cpu().double()[indexes]

    n_tokens = sum(len(window.ids) - 1 for window in windows)
    means = check_finite(torch.cat(list(sums.values()))) / n_tokens
    shifts = (means.float() - atlas.tensors["mean"]) / atlas.tensors["std"].clamp(min=1e-12)
    return shifts[:, None] * torch.tensor(SIGNS)
