"""What a neuron is about, as a vector: the embeddings of the tokens in its exemplars, weighted by activation."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.causal.attribution import margin_readout
from workbench.causal.gradients import Method, contributions
from workbench.causal.units import Neuron
from workbench.core import runner
from workbench.core.hooks import tapped
from workbench.core.metrics import Task
from workbench.core.positions import Frame
from workbench.inputs.files import data_path, read_file
from workbench.neurons.atlas import SIGNS, Atlas
from workbench.neurons.embedding import Embedder
from workbench.neurons.tally import CONTEXT


class Pole(NamedTuple):
    """One sign of one neuron. The two often mean unrelated things."""

    neuron: Neuron
    sign: int


class Meanings:
    """Vectors are taken from the mean of the atlas's tokens, since all short texts are much alike to an embedder."""

    def __init__(self, atlas: Atlas, embedder: Embedder) -> None:
        self.atlas, self._embedder = atlas, embedder
        self.phrases = read_file(data_path("phrases.txt")).splitlines()
        self._centre = embedder(list(atlas.pieces.values()) or ["a"]).mean(0)
        self._tokens = torch.zeros(max(atlas.pieces, default=0) + 2, len(self._centre))  # the last row is padding's
        if atlas.pieces:
            self._tokens[list(atlas.pieces)] = self.of_texts(list(atlas.pieces.values()))

    def of_texts(self, texts: Sequence[str]) -> Tensor:
        return F.normalize(self._embedder(texts) - self._centre, dim=1)

    def of_poles(self, poles: Sequence[Pole]) -> Tensor:
        """[pole, width], of length 1."""
        vectors = []
        for neuron, sign in poles:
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
        """Half of the weight follows the squared activation, and half is spread over the context."""
        tensors = self.atlas.tensors
        signed = tensors["activations"][rows].float().nan_to_num() * torch.tensor(SIGNS)[:, None, None]
        weights = F.normalize(signed.clamp(min=0).square(), p=1, dim=3, eps=1e-30) + 1 / CONTEXT
        return tensors["ids"][rows].long(), weights / (2 * weights.shape[2])


def stronger_poles(atlas: Atlas, neurons: Sequence[Neuron]) -> list[Pole]:
    return [Pole(neuron, SIGNS[int(atlas.tensors["peaks"][atlas.row(neuron), :, 0].argmax())]) for neuron in neurons]


def driving_poles(task: Task, neurons: Sequence[Neuron]) -> list[Pole]:
    """The sign that each neuron has on the tokens where it moves the cases' margins most."""
    model, sites = task.model, {neuron.layer: neuron.site for neuron in neurons}
    signs: dict[int, Tensor] = {}
    votes = dict.fromkeys(sites, torch.zeros(()))

    def keep(layer: int, value: Tensor, frame: Frame) -> None:
        signs[layer] = value.detach().flatten(0, 1).sign()

    for batch in runner.batches(model, task.sequences, cache=0, label="Attributing"):
        with tapped(model, {site: partial(keep, layer) for layer, site in sites.items()}, reads=True):
            _, products = contributions(model, batch, margin_readout(task), list(sites), Method("gradient"))
        for layer, product in zip(sites, products, strict=True):
            votes[layer] = votes[layer] + (product.abs() * signs[layer]).sum(0).cpu()
    return [Pole(neuron, 1 if votes[neuron.layer][neuron.index] >= 0 else -1) for neuron in neurons]
