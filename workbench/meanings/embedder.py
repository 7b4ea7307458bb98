"""A small local sentence-embedding model, which says how close two pieces of text are in meaning."""

import os
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoModel

from workbench.core.onednn import onednn_matmuls
from workbench.loading.hub import read_tokenizer, resolve_source, translate_errors, weight_files
from workbench.loading.provenance import log_checkpoint
from workbench.support.errors import WorkbenchError
from workbench.support.runlog import pinned_revision
from workbench.support.storage import PathLike

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
_BATCH = 256


class Embedder:
    """An encoder whose token states are averaged, as sentence-transformers does. All vectors have length 1."""

    def __init__(self, name: str) -> None:
        with translate_errors(name, None):
            self._tokenizer = read_tokenizer(name, None)
            weight_files(name, None)
            self._encoder = AutoModel.from_pretrained(
                name,
                revision=pinned_revision(name, None),
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
            ).eval()
        if self._encoder.can_generate() or self._tokenizer.pad_token is None or self._encoder.config.is_encoder_decoder:
            raise WorkbenchError(f"{name} is not a sentence-embedding model. Give one like {MINILM}.")
        log_checkpoint(name, None)
        self._limit = min(self._tokenizer.model_max_length, self._encoder.config.max_position_embeddings)
        self._known: dict[str, Tensor] = {}

    def __call__(self, texts: Sequence[str]) -> Tensor:
        """[text, width] embeddings. All are cached, since the texts are only tokens and short phrases."""
        texts = [text.strip() for text in texts]
        new = sorted(set(texts) - set(self._known), key=lambda text: (len(text), text))
        for start in range(0, len(new), _BATCH):
            batch = new[start : start + _BATCH]
            inputs = self._tokenizer(batch, padding=True, truncation=True, max_length=self._limit, return_tensors="pt")
            with torch.no_grad(), onednn_matmuls(torch.device("cpu")):
                sums = (self._encoder(**inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
            self._known.update(zip(batch, F.normalize(sums, dim=1), strict=True))
        return torch.stack([self._known[text] for text in texts])


def load_embedder(source: PathLike) -> Embedder:
    if not isinstance(source, str | os.PathLike):
        raise WorkbenchError(f"embedder must be the hub id or folder of a model like {MINILM}, not {source!r:.80}.")
    return _loaded(resolve_source(source, None))


_loaded = lru_cache(maxsize=1)(Embedder)
