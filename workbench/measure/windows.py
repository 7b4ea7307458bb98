"""Text as windows: runs of tokens that fit one pass of the model."""

import random
from collections.abc import Iterable, Iterator
from itertools import islice

from workbench.model.model import Model
from workbench.running.packing import Tokens
from workbench.support.errors import WorkbenchError

_CHARACTERS = 4  # to a token, roughly


def text_windows(model: Model, passages: Iterable[str], window: int, *, seed: int | None = None) -> Iterator[Tokens]:
    """Windows of at most `window` tokens, each led by the BOS if the tokenizer uses one. They are made as asked for.

    With a `seed` they come from all over the text, in a random order.
    """
    if seed is not None:
        passages = _shuffled_pieces(passages, _CHARACTERS * window, seed)
    encoder = model.encoder
    longest = min(window, encoder.context or window)
    room = max(longest - len(encoder.bos_ids), 1)
    has_window = False
    for passage in passages:
        tokens = encoder.text(passage)  # an iterator, so a long passage is tokenised only as far as it is read
        while run := tuple(islice(tokens, room)):
            ids = encoder.bos_ids + run
            if len(ids) > 1:
                has_window = True
                yield Tokens(ids, len(ids))
    if not has_window:
        raise WorkbenchError("The text is too short: a passage needs at least two tokens.")


def _shuffled_pieces(passages: Iterable[str], size: int, seed: int) -> Iterator[str]:
    """Pieces of at most `size` characters. Only their bounds are shuffled, so that the text is not copied."""
    pieces = []
    for passage in passages:
        for start, end in spans(passage, size):
            pieces.append((passage, start, end))
    random.Random(seed).shuffle(pieces)
    for passage, start, end in pieces:
        yield passage[start:end]


def take(windows: Iterable[Tokens], tokens: int | None = None) -> list[Tokens]:
    """The leading windows that hold `tokens` in all, the last of them cut short; fewer if they run out."""
    if tokens is None:
        return list(windows)
    kept = []
    remaining = iter(windows)
    while tokens > 1:  # a window needs two, and none is made unless it is kept
        window = next(remaining, None)
        if window is None:
            break
        ids = window.ids[:tokens]
        kept.append(Tokens(ids, len(ids)))
        tokens -= len(ids)
    return kept


def in_pieces(passages: Iterable[str], window: int) -> Iterator[str]:
    """Long passages cut into pieces of several windows each, so that none is tokenised whole."""
    for passage in passages:
        for start, end in spans(passage, 16 * _CHARACTERS * window):
            yield passage[start:end]


def spans(passage: str, size: int) -> Iterator[tuple[int, int]]:
    """Runs of at most `size` characters, cut before a space where there is one."""
    start = 0
    while len(passage) - start > size:
        space = passage.rfind(" ", start + size // 2, start + size)
        end = space if space > start else start + size
        yield start, end
        start = end
    yield start, len(passage)
