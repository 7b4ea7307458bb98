"""Groups of neurons that share a meaning: finding them by phrase or by example, and turning them down or up."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from workbench.causal.activations import token_activations
from workbench.causal.units import Neuron, by_site
from workbench.core.bulk import cut
from workbench.core.metrics import check_finite, check_model
from workbench.core.model import Model
from workbench.core.perplexity import first_tokens
from workbench.core.positions import Positions
from workbench.core.results import Result
from workbench.core.storage import PathLike
from workbench.errors import WorkbenchError, check_count, check_number
from workbench.inputs.text import Text, read_text
from workbench.neurons.atlas import SIGNS, Atlas
from workbench.neurons.embedding import MINILM, embedder_of
from workbench.neurons.indexing import atlas_of, check_unedited
from workbench.neurons.meanings import Meanings, Pole
from workbench.neurons.repair import Origin, Repair


@dataclass(frozen=True, repr=False)
class Concept(Result):
    """Neurons, the best match first, from `wb.find_concept` or `wb.cluster`. It can stand for a list of them."""

    name: str
    neurons: list[Neuron]
    levels: list[float]  # each neuron's mean peak over its exemplars, with the sign that has this meaning
    scores: list[float]  # how well each matches; only the order means anything
    origin: Origin

    @classmethod
    def of(cls, model: Model, atlas: Atlas, name: str, poles: Sequence[Pole], scores: Sequence[float]) -> "Concept":
        neurons = [pole.neuron for pole in poles]
        peaks = [atlas.tensors["peaks"][atlas.row(neuron), SIGNS.index(sign)] for neuron, sign in poles]
        levels = [pole.sign * float(own[own > 0].mean()) for pole, own in zip(poles, peaks, strict=True)]
        return cls(name, neurons, levels, list(scores), Origin.of(model, neurons))

    def __len__(self) -> int:
        return len(self.neurons)

    def __iter__(self) -> Iterator[Neuron]:
        return iter(self.neurons)

    def _check(self, model: Model) -> None:
        check_model(model)
        origin = self.origin
        fits = (model.n_layers, model.d_mlp) == (origin.n_layers, origin.d_mlp)
        if not fits or Origin.of(model, self.neurons).fingerprint != origin.fingerprint:
            raise WorkbenchError(
                f"This concept was found in {origin.name}, and {model.name} has other weights. Find it in this model."
            )

    def poles(self, model: Model) -> list[Pole]:
        self._check(model)
        return [Pole(neuron, 1 if level > 0 else -1) for neuron, level in zip(self.neurons, self.levels, strict=True)]

    def suppressed(self, model: Model, *, positions: Positions = "all") -> AbstractContextManager[None]:
        """The neurons are zero for one block."""
        self._check(model)
        zeros = [0.0] * len(self.neurons)
        return Repair(self.neurons, zeros, zeros, self.origin).applied(model, positions=positions)

    def amplified(
        self, model: Model, *, strength: float = 0.5, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """`strength` × its level is added to each neuron for one block. Scaling would do nothing while it is silent."""
        self._check(model)
        offsets = [check_number("strength", strength) * level for level in self.levels]
        return Repair(self.neurons, [1.0] * len(offsets), offsets, self.origin).applied(model, positions=positions)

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
        embed, atlas = embedder_of(embedder), atlas_of(model, atlas)
        scores = Meanings(atlas, embed).closeness(str(phrase))
    else:
        check_unedited(model)
        passages, atlas = read_text(examples), atlas_of(model, atlas)
        scores = _excitement(model, atlas, passages)
    best, sides = scores.masked_fill(atlas.tensors["peaks"][:, :, 0] == 0, -torch.inf).max(1)
    if count > (firing := int(best.isfinite().sum())):
        raise WorkbenchError(f"count is {count}, but the atlas has {firing} neurons that ever fire. Ask for fewer.")
    rows = best.argsort(descending=True, stable=True)[:count].tolist()
    poles = [Pole(atlas.neuron(row), SIGNS[sides[row]]) for row in rows]
    return Concept.of(model, atlas, phrase or "examples", poles, best[rows].tolist())


def _excitement(model: Model, atlas: Atlas, passages: list[str]) -> Tensor:
    """[row, sign]: how far each neuron's mean on the passages is from its mean in the atlas, in standard deviations."""
    size = atlas.source.window
    windows = first_tokens(model.encoder.windows(cut(passages, size), size), None)
    indexes = by_site(Neuron(*place) for place in atlas.tensors["neurons"].tolist())
    sums = dict.fromkeys(indexes, torch.zeros((), dtype=torch.float64))
    for site, values in token_activations(model, windows, list(indexes)):
        sums[site] = sums[site] + values.sum(0).cpu().double()[indexes[site]]
    means = check_finite(torch.cat(list(sums.values()))) / sum(len(window.ids) - 1 for window in windows)
    shifts = (means.float() - atlas.tensors["mean"]) / atlas.tensors["std"].clamp(min=1e-12)
    return shifts[:, None] * torch.tensor(SIGNS)
