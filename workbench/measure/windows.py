"""Text as windows: runs of tokens that fit one pass of the model."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice

from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError

_CHARACTERS = 4  # to a token, roughly


def text_windows(model: Model, passages: Iterable[str], window: int, *, seed: int | None = None) -> Iterator[Tokens]:
    """Windows of at most `window` tokens, each led by the BOS if the tokenizer uses one. They are made as asked for.

    With a `seed` they come from all over the text, in a random order.
    """
    if seed is not None:
        pieces = [(passage, *span) for passage in passages for span in spans(passage, _CHARACTERS * window)]
        random.Random(seed).shuffle(pieces)
        passages = (passage[start:end] for passage, start, end in pieces)
    encoder, found = model.encoder, False
    step = max(min(window, encoder.context or window) - len(encoder.bos_ids), 1)
    for passage in passages:
        body = encoder.text(passage)
        while run := tuple(islice(body, step)):
            if len(ids := encoder.bos_ids + run) > 1:
                found = True
                yield Tokens(ids, len(ids))
    if not found:
        raise WorkbenchError("The text is too short: a passage needs at least two tokens.")


def take(windows: Iterable[Tokens], tokens: int | None = None) -> list[Tokens]:
    """The leading windows that hold `tokens` in all, the last of them cut short; fewer if they run out."""
    if tokens is None:
        return list(windows)
    kept, rest = [], iter(windows)
    while tokens > 1 and (window := next(rest, None)):
        ids = window.ids[:tokens]
        kept.append(Tokens(ids, len(ids)))
        tokens -= len(ids)
    return kept


def count_tokens(windows: Iterable[Tokens]) -> int:
    return sum(len(window.ids) for window in windows)


def in_pieces(passages: Iterable[str], window: int) -> Iterator[str]:
    """Long passages cut into pieces of several windows each, so that none is tokenised whole."""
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
