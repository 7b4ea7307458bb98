"""A long text as windows of a prefix and a suffix, tokenised a piece at a time."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from workbench import Model
from workbench.studies.memorization.report import Settings
from workbench.toolkit import Located

_SPARE_TOKENS = 8  # read past a window's end, so that cutting the text cannot change the window's tokens
_CHARACTERS_TO_A_TOKEN = 8  # more than most text has


class Window(NamedTuple):
    """Its suffix is the characters from `start` to `end` of one passage."""

    prefix: tuple[int, ...]
    suffix: tuple[int, ...]
    passage: int
    start: int
    end: int


def cut_windows(model: Model, passages: list[str], settings: Settings) -> Iterator[Window]:
    """Each passage's windows, in order. A BOS token, if the tokenizer uses one, starts each and counts as prefix."""
    bos_ids = model.encoder.bos_ids
    length = settings.prefix + settings.suffix - len(bos_ids)
    cut_runs = _runs_by_tokens if settings.stride_unit == "tokens" else _runs_by_characters
    for number, passage in enumerate(passages):
        for tokens in cut_runs(model, passage, length, settings.stride):
            ids = bos_ids + tuple(token for token, _, _ in tokens)
            _, start, _ = tokens[-settings.suffix]
            _, _, end = tokens[-1]
            yield Window(ids[: settings.prefix], ids[settings.prefix :], passage=number, start=start, end=end)


def _runs_by_tokens(model: Model, passage: str, length: int, stride: int) -> Iterator[Sequence[Located]]:
    """Runs of `length` of the whole passage's tokens, one every `stride` tokens."""
    recent: deque[Located] = deque(maxlen=length)
    for count, token in enumerate(model.encoder.located(passage), 1):
        recent.append(token)
        if count >= length and (count - length) % stride == 0:
            yield list(recent)


def _runs_by_characters(model: Model, passage: str, length: int, stride: int) -> Iterator[Sequence[Located]]:
    """The paper's way: a run starts every `stride` characters, even within a word, and is tokenised afresh."""
    for start in range(0, len(passage), stride):
        characters = _CHARACTERS_TO_A_TOKEN * length
        tokens = model.encoder.located_between(passage, start, start + characters)
        while len(tokens) < length + _SPARE_TOKENS and start + characters < len(passage):
            characters *= 2
            tokens = model.encoder.located_between(passage, start, start + characters)
        if len(tokens) >= length:
            yield tokens[:length]
