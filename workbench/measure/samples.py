"""Text that a model samples for itself, where the user gives none to calibrate or train on. It is cached."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from workbench.core.onednn import onednn_matmuls
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.loading.weights import config_text, fingerprint
from workbench.measure.decoding import generate_tokens
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema
from workbench.support.progress import progress, say
from workbench.support.storage import cache_folder, write_json

_ROWS, _LENGTH = 32, 256  # one round of sampling, and one file of the cache


class _Samples(Schema):
    ids: list[list[int]]


FORMAT = Format("workbench.samples", 1, _Samples, "sampled text", "Delete it.")


def sampled_windows(model: Model, window: int, seed: int) -> Iterator[Tokens]:
    """They never run out."""
    length = min(_LENGTH, window, model.encoder.context or window)
    config = config_text(model)
    key = hashlib.sha256(f"{fingerprint(model)} {config} {model.encoder.start_id} {length} {seed}".encode()).hexdigest()
    for number in count():
        path = cache_folder() / "samples" / f"{key[:32]}-{number}.json"
        rows = _read(path, length, model.encoder.vocabulary)
        if rows is None:
            rows = _sample(model, length, random.Random(f"{seed} {number}").getrandbits(63))
            try:
                write_json(path, FORMAT.header | {"ids": rows}, overwrite=True)
            except WorkbenchError as error:
                say(f"The sampled text is not cached. {error}")
        yield from (Tokens(tuple(row), length) for row in rows)


def _read(path: Path, length: int, vocabulary: int) -> list[list[int]] | None:
    """A cached round. One that is missing, damaged or of another version is sampled again."""
    with suppress(WorkbenchError):
        rows = FORMAT.read(path).ids
        if len(rows) == _ROWS and all(len(row) == length and 0 <= min(row) <= max(row) < vocabulary for row in rows):
            return rows
    return None


def _sample(model: Model, length: int, seed: int) -> list[list[int]]:
    """Documents from their start, at temperature 1. An end-of-text token simply begins another."""
    generator, start = torch.Generator().manual_seed(seed), [model.encoder.start_id]
    kept = start if model.encoder.bos_ids else []  # where prompts start with no special token, nor should these

    def draw(logits: Tensor) -> Tensor:
        """One random number for each row, where `torch.multinomial` takes one for each token of the vocabulary."""
        shares = logits[:, : len(model.tokenizer)].cpu().softmax(1).cumsum(1)
        bar.update(_ROWS)
        return torch.searchsorted(shares, torch.rand(_ROWS, 1, generator=generator) * shares[:, -1:])[:, 0]

    with progress("Sampling text from the model", _ROWS * length, "token") as bar, onednn_matmuls(model.device):
        rows = generate_tokens(model, [start] * _ROWS, length - len(kept), draw, stop_at_eos=False)
    return [kept + row for row in rows]
