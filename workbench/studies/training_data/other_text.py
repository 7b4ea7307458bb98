"""Text to train or measure on beside a text that should be forgotten, of which it must hold nothing."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import TypeVar

from workbench import WorkbenchError
from workbench.toolkit import Text, read_text

T = TypeVar("T")
_SHARED_WORDS = 13  # in a row


def read_other_text(text: Text | None, default: Text | None, forgotten: Sequence[str], name: str) -> list[str]:
    """The passages of the argument `name`. None may hold a whole forgotten passage, or a long run of its words.

    In the user's own `text` that is an error. The `default` just loses those passages.
    """
    forbidden: dict[int, set[tuple[str, ...]]] = defaultdict(set)  # runs of words, by their length
    for passage in forgotten:
        words = _words(passage)
        length = min(len(words), _SHARED_WORDS)
        if length:
            forbidden[length] |= ngrams(words, length)

    passages = []
    for number, passage in enumerate(read_text(default if text is None else text), 1):
        words = _words(passage)
        shared: set[tuple[str, ...]] = set()
        for length, runs in forbidden.items():
            shared |= runs & ngrams(words, length)
        if not shared:
            passages.append(passage)
        elif text is not None:
            raise WorkbenchError(
                f"Passage {number} of {name} holds some of the text to forget: {' '.join(min(shared))!r}. "
                f"Give other text as {name}."
            )
    if not passages:
        raise WorkbenchError(f"The text to forget is the bundled text that is the default {name}. Give other text.")
    return passages


def ngrams(items: Sequence[T], length: int) -> set[tuple[T, ...]]:
    """Every run of so many items."""
    return {tuple(items[start : start + length]) for start in range(len(items) - length + 1)}


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
