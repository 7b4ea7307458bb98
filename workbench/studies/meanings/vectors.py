"""What a neuron is about, as a vector: the embeddings of the tokens in its exemplars, weighted by activation."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import data_path
from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.embedder import Embedder
from workbench.studies.meanings.signs import SignedNeuron
from workbench.studies.meanings.statistics import CONTEXT, SIGNS

_NEURONS_AT_ONCE = 4096


class NeuronVectors:
    """Embeds neurons and phrases. Short texts all embed alike, so the mean of the atlas's tokens is subtracted."""

    def __init__(self, atlas: Atlas, embedder: Embedder) -> None:
        self.atlas = atlas
        self._embedder = embedder
        self._phrases = data_path("phrases.txt").read_text(encoding="utf-8").splitlines()

        token_texts = list(atlas.pieces.values())  # there are none if no neuron ever fired
        self._centre = embedder(token_texts or ["a"]).mean(0)
        # [token id, width]. Padding has id -1, so it reads the extra last row.
        self._token_vectors = torch.zeros(max(atlas.pieces, default=0) + 2, len(self._centre))
        if token_texts:
            self._token_vectors[list(atlas.pieces)] = self.of_texts(token_texts)

    def of_texts(self, texts: Sequence[str]) -> Tensor:
        """[text, width]: a unit vector for each text's meaning."""
        return F.normalize(self._embedder(texts) - self._centre, dim=1)

    def of_neurons(self, signed_neurons: Sequence[SignedNeuron]) -> Tensor:
        """[signed neuron, width]: a unit vector for each neuron's meaning."""
        vectors = []
        for neuron, sign in signed_neurons:
            ids, weights = self._weighted_tokens(torch.tensor([self.atlas.row(neuron)]))
            side = SIGNS.index(sign)
            vectors.append(weights[0, side].flatten() @ self._token_vectors[ids[0, side].flatten()])
        return F.normalize(torch.stack(vectors), dim=1)

    def closeness(self, phrase: str) -> Tensor:
        """[row, sign]: how near the tokens of each neuron's exemplars are to a phrase, on average."""
        token_closeness = self._token_vectors @ self.of_texts([phrase])[0]
        parts = []
        for rows in torch.arange(len(self.atlas)).split(_NEURONS_AT_ONCE):
            ids, weights = self._weighted_tokens(rows)
            parts.append((token_closeness[ids] * weights).sum((2, 3)))
        return torch.cat(parts)

    def nearest_phrases(self, vector: Tensor, count: int) -> list[str]:
        """Those of the built-in phrases that are nearest to a vector."""
        nearest = (self.of_texts(self._phrases) @ vector).topk(count).indices
        return [self._phrases[place] for place in nearest]

    def _weighted_tokens(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """[row, sign, exemplar, token] ids and weights. Half of the weight is by squared activation, half even."""
        ids = self.atlas.tensors["ids"][rows].long()
        activations = self.atlas.tensors["activations"][rows].float().nan_to_num()
        firing = (activations * torch.tensor(SIGNS)[:, None, None]).clamp(min=0)
        weights = F.normalize(firing.square(), p=1, dim=3, eps=1e-30) + 1 / CONTEXT
        n_exemplars = ids.shape[2]
        return ids, weights / (2 * n_exemplars)
