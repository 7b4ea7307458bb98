"""Text in bulk, for calibration and training: a seeded sample of the user's, or what the model writes itself."""

import hashlib
import json
import random
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import torch
from transformers import DynamicCache

from workbench.core import runner
from workbench.core.fastpath import fast_products
from workbench.core.metrics import check_finite
from workbench.core.model import Model, evaluating
from workbench.core.progress import progress, say
from workbench.core.storage import cache_folder, writing
from workbench.core.tokens import Tokens
from workbench.core.weights import config_text, fingerprint
from workbench.errors import WorkbenchError
from workbench.inputs.text import Text, read_text

FORMAT, VERSION = "workbench.samples", 1
_ROWS, _LENGTH = 32, 256  # one round of sampling, and one file of the cache
_CHARACTERS = 4  # to a token, roughly


def bulk(model: Model, text: Text | None, *, window: int, seed: int) -> Iterator[Tokens]:
    """Windows in a seeded order, made as they are asked for. With no text they never run out."""
    return _own_samples(model, window, seed) if text is None else _shuffled(model, read_text(text), window, seed)


def take(windows: Iterator[Tokens], tokens: int) -> list[Tokens]:
    """Windows that hold `tokens` in all, or fewer if they run out."""
    kept = []
    while tokens > 1 and (window := next(windows, None)):
        ids = window.ids[:tokens]
        kept.append(Tokens(ids, len(ids)))
        tokens -= len(ids)
    return kept


def total(windows: list[Tokens]) -> int:
    return sum(len(window.ids) for window in windows)


def _shuffled(model: Model, passages: list[str], window: int, seed: int) -> Iterator[Tokens]:
    """Only the pieces that are drawn get tokenised."""
    pieces = [(passage, *span) for passage in passages for span in spans(passage, _CHARACTERS * window)]
    random.Random(seed).shuffle(pieces)
    return model.encoder.windows((passage[start:end] for passage, start, end in pieces), window)


def cut(passages: Iterable[str], window: int) -> Iterator[str]:
    """Pieces of several windows each, so that a long passage is never tokenised whole."""
    return (passage[start:end] for passage in passages for start, end in spans(passage, 16 * _CHARACTERS * window))


def spans(passage: str, size: int) -> Iterator[tuple[int, int]]:
    """Runs of at most `size` characters, cut before a space where there is one."""
    start = 0
    while len(passage) - start > size:
        space = passage.rfind(" ", start + size // 2, start + size)
        end = space if space > start else start + size
        yield start, end
        start = end
    yield start, len(passage)


def _own_samples(model: Model, window: int, seed: int) -> Iterator[Tokens]:
    length = min(_LENGTH, window, model.encoder.context or window)
    config = config_text(model)
    key = hashlib.sha256(f"{fingerprint(model)} {config} {_first_token(model)} {length} {seed}".encode()).hexdigest()
    for number in count():
        path = cache_folder() / "samples" / f"{key[:32]}-{number}.json"
        rows = _read(path, length, model.encoder.vocabulary)
        if rows is None:
            rows = _sample(model, length, random.Random(f"{seed} {number}").getrandbits(63))
            try:
                with writing(path, overwrite=True) as draft:
                    draft.write_text(json.dumps({"format": FORMAT, "version": VERSION, "ids": rows}))
            except WorkbenchError as error:
                say(f"The sampled text is not cached. {error}")
        yield from (Tokens(tuple(row), length) for row in rows)


def _read(path: Path, length: int, vocabulary: int) -> list[list[int]] | None:
    """A cached round. One that is missing, damaged or of another version is sampled again."""
    try:
        stored = json.loads(path.read_text())
        ids = torch.tensor(stored["ids"])
        known = (stored["format"], stored["version"]) == (FORMAT, VERSION)
        whole = known and ids.shape == (_ROWS, length) and ids.dtype == torch.long
        return ids.tolist() if whole and ids.min() >= 0 and ids.max() < vocabulary else None
    except (OSError, ValueError, KeyError, TypeError, RuntimeError):
        return None


def _first_token(model: Model) -> int:
    starts = (*model.encoder.lead, model.tokenizer.bos_token_id, model.tokenizer.eos_token_id, 0)
    return next(token for token in starts if token is not None)


@torch.no_grad()
def _sample(model: Model, length: int, seed: int) -> list[list[int]]:
    """Documents from their start, at temperature 1. An end-of-text token simply begins another."""
    generator, cache = torch.Generator().manual_seed(seed), DynamicCache(config=model.hf.config)
    ids = [torch.full((_ROWS, 1), _first_token(model))]
    skipped = 0 if model.encoder.lead else 1  # where prompts start with no special token, nor should these
    with progress("Sampling text from the model", _ROWS * length, "token") as bar:
        while len(ids) < length + skipped:
            with evaluating(model), fast_products(model.device):
                hidden = model.anatomy.base(input_ids=ids[-1].to(model.device), past_key_values=cache, use_cache=True)
            logits = check_finite(runner.logits(model, hidden[0][:, -1]))[:, : len(model.tokenizer)]
            shares = logits.cpu().softmax(1).cumsum(1)  # one draw a row, where multinomial makes one a token
            drawn = torch.searchsorted(shares, torch.rand(_ROWS, 1, generator=generator) * shares[:, -1:])
            ids.append(drawn)
            bar.update(_ROWS)
    return torch.cat(ids[skipped:], dim=1).tolist()
