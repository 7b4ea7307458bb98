"""Groups of neurons that share a meaning: finding them by phrase or by example, and turning them down or up."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from workbench.causal.activations import token_activations
from workbench.causal.edits import Edit, Origin
from workbench.causal.units import Neuron, by_site
from workbench.core.positions import Positions
from workbench.core.tensors import check_finite
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model, check_model
from workbench.meanings.atlas import SIGNS, Atlas
from workbench.meanings.embedder import MINILM, load_embedder
from workbench.meanings.indexing import check_unedited, resolve_atlas
from workbench.meanings.vectors import NeuronVectors, SignedNeuron
from workbench.measure.windows import in_pieces, take, text_windows
from workbench.support.errors import WorkbenchError, check_count, check_number
from workbench.support.results import ListResult
from workbench.support.storage import PathLike


@dataclass(frozen=True, repr=False)
class Concept(ListResult[Neuron]):
    """Neurons, the best match first, from `wb.find_concept` or `wb.cluster`. It works as a list of neurons."""

    _items = "neurons"
    name: str
    neurons: list[Neuron]
    levels: list[float]  # each neuron's mean peak over its exemplars, with the sign that has this meaning
    scores: list[float]  # how well each matches; only the order means anything
    origin: Origin

    @classmethod
    def of(
        cls, model: Model, atlas: Atlas, name: str, signed_neurons: Sequence[SignedNeuron], scores: Sequence[float]
    ) -> "Concept":
        neurons = [signed.neuron for signed in signed_neurons]
        peaks = [atlas.tensors["peaks"][atlas.row(neuron), SIGNS.index(sign)] for neuron, sign in signed_neurons]
        levels = [signed.sign * float(own[own > 0].mean()) for signed, own in zip(signed_neurons, peaks, strict=True)]
        return cls(name, neurons, levels, list(scores), Origin.of(model, neurons))

    def _check(self, model: Model) -> None:
        check_model(model)
        origin = self.origin
        fits = Origin.of(model, []).shape[1:] == origin.shape[1:]
        if not fits or Origin.of(model, self.neurons).fingerprint != origin.fingerprint:
            raise WorkbenchError(
                f"This concept was found in {origin.name}, and {model.name} has other weights. Find it in this model."
            )

    def signed_neurons(self, model: Model) -> list[SignedNeuron]:
        self._check(model)
        return [
            SignedNeuron(neuron, 1 if level > 0 else -1)
            for neuron, level in zip(self.neurons, self.levels, strict=True)
        ]

    def suppressed(self, model: Model, *, positions: Positions = "all") -> AbstractContextManager[None]:
        """Zero the concept's neurons inside a `with` block."""
        self._check(model)
        return Edit.of(self.neurons, positions=positions).applied(model)

    def amplified(
        self, model: Model, *, strength: float = 0.5, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """Add `strength` × its level to each neuron in a `with` block. Scaling would not affect a silent neuron."""
        self._check(model)
        offsets = [check_number("strength", strength) * level for level in self.levels]
        return Edit.of(self.neurons, 1.0, offsets, positions).applied(model)

    def to_frame(self) -> pd.DataFrame:
        rows = [(n.layer, n.index, *rest) for n, *rest in zip(self.neurons, self.levels, self.scores, strict=True)]
        return pd.DataFrame(rows, columns=["layer", "index", "level", "score"])

    def __repr__(self) -> str:
        names = [*map(str, self.neurons[:6]), *["…"] * (len(self.neurons) > 6)]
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
    """The `count` neurons whose exemplars are nearest to a phrase, or that `examples` of text excite the most.

        with wb.find_concept(model, "months and dates").suppressed(model): ...

    With examples, the phrase only names the result, and no embedder is needed. Some neurons always come out nearest,
    so check them with `wb.separation`.
    """
    check_model(model)
    check_count("count", count)
    if not (isinstance(phrase, str) and phrase.strip()) and (phrase is not None or examples is None):
        raise WorkbenchError(f"Give a phrase such as 'months and dates', or examples=[texts], not {phrase!r:.80}.")
    if examples is None:
        embed, atlas = load_embedder(embedder), resolve_atlas(model, atlas)
        scores = NeuronVectors(atlas, embed).closeness(str(phrase))
    else:
        check_unedited(model)
        passages, atlas = read_text(examples), resolve_atlas(model, atlas)
        scores = _standardised_shift(model, atlas, passages)
    best, sides = scores.masked_fill(atlas.tensors["peaks"][:, :, 0] == 0, -torch.inf).max(1)
    if count > (firing := int(best.isfinite().sum())):
        raise WorkbenchError(f"count is {count}, but the atlas has {firing} neurons that ever fire. Ask for fewer.")
    rows = best.argsort(descending=True, stable=True)[:count].tolist()
    signed_neurons = [SignedNeuron(atlas.neuron(row), SIGNS[sides[row]]) for row in rows]
    return Concept.of(model, atlas, phrase or "examples", signed_neurons, best[rows].tolist())


def _standardised_shift(model: Model, atlas: Atlas, passages: list[str]) -> Tensor:
    """[row, sign]: how far each neuron's mean on the passages is from its mean in the atlas, in standard deviations."""
    size = atlas.source.window
    windows = take(text_windows(model, in_pieces(passages, size), size))
    indexes = by_site(Neuron(*place) for place in atlas.tensors["neurons"].tolist())
    sums = dict.fromkeys(indexes, torch.zeros((), dtype=torch.float64))
    for site, values in token_activations(model, windows, list(indexes)):
        sums[site] = sums[site] + values.sum(0).cpu().double()[indexes[site]]
    means = check_finite(torch.cat(list(sums.values()))) / sum(len(window.ids) - 1 for window in windows)
    shifts = (means.float() - atlas.tensors["mean"]) / atlas.tensors["std"].clamp(min=1e-12)
    return shifts[:, None] * torch.tensor(SIGNS)
