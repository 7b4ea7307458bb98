"""A small local sentence-embedding model, which says how close two pieces of text are in meaning."""

import os
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from workbench import WorkbenchError
from workbench.toolkit import PathLike, load_side_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 256


class Embedder:
    """An encoder whose token states are averaged, as sentence-transformers does. All vectors have length 1."""

    def __init__(self, source: PathLike) -> None:
        self._model = load_side_model(source, AutoModel)
        hf, tokenizer = self._model.hf, self._model.tokenizer
        if hf.can_generate() or hf.config.is_encoder_decoder or tokenizer.pad_token is None:
            raise WorkbenchError(f"{source} is not a sentence-embedding model. Give one like {MINILM}.")
        self._max_tokens = min(tokenizer.model_max_length, hf.config.max_position_embeddings)
        self._vectors: dict[str, Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[text, width] embeddings. All are cached, since the texts are only tokens and short phrases."""
        texts = [text.strip() for text in texts]
        new_texts = sorted(set(texts) - set(self._vectors), key=lambda text: (len(text), text))  # for little padding
        for start in range(0, len(new_texts), _BATCH):
            batch = new_texts[start : start + _BATCH]
            self._vectors.update(zip(batch, self._embed(batch), strict=True))
        return torch.stack([self._vectors[text] for text in texts])

    def _embed(self, texts: list[str]) -> Tensor:
        inputs = self._model.tokenizer(
            texts, padding=True, truncation=True, max_length=self._max_tokens, return_tensors="pt"
        )
        states = self._model.run(**inputs)[0]  # [text, token, width]
        sums = (states * inputs["attention_mask"][..., None]).sum(1)
        return F.normalize(sums, dim=1)


def load_embedder(source: PathLike) -> Embedder:
    """The embedder at a hub id or in a folder. The latest one stays loaded."""
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"embedder must be the hub id or folder of a model like {MINILM}, not {source!r:.80}.")
    return _loaded(source)


_loaded: Callable[..., Embedder] = lru_cache(maxsize=1)(Embedder)
