"""How well a model can continue a text: the measure of whether it knows it."""

import re
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from workbench.core.tokens import Tokens
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError

WINDOW = 64  # tokens; the first half is given, and the second is asked for
KNOWN = 0.5  # the recall from which a window counts as known; on new text, a model's is about 1 / perplexity
_SHORTEST, _MOST_WINDOWS, _SHARED_WORDS = 6, 4096, 13


def read_windows(model: Model, passages: list[str], shortest_end: int = _SHORTEST) -> list[Tokens]:
    """Every passage gives at least one. The last of several is left out if it has under `shortest_end` tokens."""
    found: list[Tokens] = []
    for number, passage in enumerate(passages, 1):
        if len(list(islice(model.encoder.text(passage), _SHORTEST))) < _SHORTEST:
            raise WorkbenchError(
                f"Passage {number}, {passage!r}, is too short: it needs {_SHORTEST} tokens. Give it with the words "
                "that lead up to it, as in 'The code of the safe is 4821'."
            )
        first, *rest = take(text_windows(model, [passage], WINDOW), _MOST_WINDOWS * WINDOW + 2)
        found += [first, *(window for window in rest if len(window.ids) >= shortest_end)]
        if len(found) + (len(rest) >= _MOST_WINDOWS) > _MOST_WINDOWS:
            raise WorkbenchError(f"The text has more than {_MOST_WINDOWS:,} windows of {WINDOW} tokens. Give a part.")
    return list(dict.fromkeys(found))


def halves(window: Tokens) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return window.ids[: len(window.ids) // 2], window.ids[len(window.ids) // 2 :]


def recall(model: Model, windows: Sequence[Tokens], prefixes: Sequence[tuple[int, ...]] | None = None) -> np.ndarray:
    """For each window, the geometric mean of the probabilities of its second half's tokens, after its first half.

    Raised to the number of those tokens, it is the probability of extracting them by sampling at temperature 1.
    """
    own, suffixes = zip(*map(halves, windows), strict=True)
    starts = own if prefixes is None else prefixes
    task = ContinuationTask(model, map(followed_by, starts, suffixes), map(len, starts), suffixes)
    found: np.ndarray = np.exp(task.values("Recalling") / task.n_targets)
    return found


def read_other_text(given: Text | None, default: Text | None, forgotten: Sequence[str], name: str) -> list[str]:
    """No passage may hold a whole forgotten one, or a long run of its words. The default text just loses those."""
    runs: dict[int, set[tuple[str, ...]]] = {}
    for words in map(_words, forgotten):
        size = min(len(words), _SHARED_WORDS)
        runs.setdefault(size, set()).update(_runs(words, size))
    found = []
    for number, passage in enumerate(read_text(default if given is None else given), 1):
        shared = [run for size, own in runs.items() for run in own.intersection(_runs(_words(passage), size))]
        if shared and given is not None:
            raise WorkbenchError(
                f"Passage {number} of {name} holds some of the text to forget: {' '.join(min(shared))!r}. "
                f"Give other text as {name}."
            )
        found += [] if shared else [passage]
    if not found:
        raise WorkbenchError(f"The text to forget is the bundled text that is the default {name}. Give other text.")
    return found


def _runs(words: list[str], size: int) -> Iterator[tuple[str, ...]]:
    return zip(*(words[at:] for at in range(size)), strict=False)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
