"""What a neuron is about, as a vector: the embeddings of the tokens in its exemplars, weighted by activation."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.causal.units import Neuron, UnitIndex
from workbench.core import runner
from workbench.meanings.atlas import SIGNS, Atlas
from workbench.meanings.embedder import Embedder
from workbench.meanings.statistics import CONTEXT
from workbench.measure.margins import MarginTask
from workbench.support.files import data_path, read_file


class SignedNeuron(NamedTuple):
    """One sign of one neuron. Its positive and negative activations often mean unrelated things."""

    neuron: Neuron
    sign: int


class NeuronVectors:
    """Embeds neurons and phrases. Short texts all embed alike, so the mean of the atlas's tokens is subtracted."""

    def __init__(self, atlas: Atlas, embedder: Embedder) -> None:
        self.atlas, self._embedder = atlas, embedder
        self.phrases = read_file(data_path("phrases.txt")).splitlines()
        self._centre = embedder(list(atlas.pieces.values()) or ["a"]).mean(0)
        self._tokens = torch.zeros(max(atlas.pieces, default=0) + 2, len(self._centre))  # the last row is padding's
        if atlas.pieces:
            self._tokens[list(atlas.pieces)] = self.of_texts(list(atlas.pieces.values()))

    def of_texts(self, texts: Sequence[str]) -> Tensor:
        return F.normalize(self._embedder(texts) - self._centre, dim=1)

    def of_neurons(self, signed_neurons: Sequence[SignedNeuron]) -> Tensor:
        """[signed neuron, width]: a unit vector for each neuron's meaning."""
        vectors = []
        for neuron, sign in signed_neurons:
            ids, weights = self._weighted(torch.tensor([self.atlas.row(neuron)]))
            side = SIGNS.index(sign)
            vectors.append(weights[0, side].flatten() @ self._tokens[ids[0, side].flatten()])
        return F.normalize(torch.stack(vectors), dim=1)

    def closeness(self, phrase: str) -> Tensor:
        """[row, sign]: how near the tokens of each neuron's exemplars are to a phrase, on average."""
        near = self._tokens @ self.of_texts([phrase])[0]
        parts = map(self._weighted, torch.arange(len(self.atlas)).split(4096))
        return torch.cat([(near[ids] * weights).sum((2, 3)) for ids, weights in parts])

    def nearest_phrases(self, vector: Tensor, count: int) -> list[str]:
        return [self.phrases[place] for place in (self.of_texts(self.phrases) @ vector).topk(count).indices]

    def _weighted(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Exemplars' token ids and weights. Half of the weight follows the squared activation; half is uniform."""
        tensors = self.atlas.tensors
        signed = tensors["activations"][rows].float().nan_to_num() * torch.tensor(SIGNS)[:, None, None]
        weights = F.normalize(signed.clamp(min=0).square(), p=1, dim=3, eps=1e-30) + 1 / CONTEXT
        return tensors["ids"][rows].long(), weights / (2 * weights.shape[2])


def stronger_signs(atlas: Atlas, neurons: Sequence[Neuron]) -> list[SignedNeuron]:
    return [
        SignedNeuron(neuron, SIGNS[int(atlas.tensors["peaks"][atlas.row(neuron), :, 0].argmax())]) for neuron in neurons
    ]


def signs_on_cases(task: MarginTask, neurons: Sequence[Neuron]) -> list[SignedNeuron]:
    """The sign that each neuron has on the tokens where it moves the cases' margins most."""
    model, index = task.model, UnitIndex(task.model, Neuron, layers={neuron.layer for neuron in neurons})
    votes = torch.zeros(len(index))
    for batch in runner.batches(model, task.sequences, cache=0, label="Attributing"):
        found = gradients(model, batch, index.sites, task.objective)
        sizes = found.contributions()
        votes += index.join({site: (sizes[site].abs() * own.sign()).sum(0) for site, own in found.activations.items()})
    return [SignedNeuron(neuron, 1 if votes[index.column(neuron)] >= 0 else -1) for neuron in neurons]
