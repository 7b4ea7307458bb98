"""How well a model can continue a text: the measure of whether it knows it."""

import re
from collections.abc import Sequence

import numpy as np

from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError

WINDOW = 64  # tokens; the first half is given, and the second is asked for
KNOWN = 0.5  # the recall from which a window counts as known; on new text, a model's is about 1 / perplexity
_SHORTEST, _MOST_TOKENS, _SHARED_WORDS = 6, 2**18, 13


def read_windows(model: Model, passages: list[str]) -> list[Tokens]:
    windows = take(text_windows(model, passages, WINDOW), _MOST_TOKENS + 2)
    if sum(len(window.ids) for window in windows) > _MOST_TOKENS:
        raise WorkbenchError(f"The text has more than {_MOST_TOKENS:,} tokens. Give a part of it.")
    if not (found := list(dict.fromkeys(window for window in windows if len(window.ids) >= _SHORTEST))):
        raise WorkbenchError(f"The text is too short: a passage needs at least {_SHORTEST} tokens.")
    return found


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


def check_apart(forgotten: Sequence[str], others: Sequence[str], name: str) -> None:
    """No other passage may hold a whole forgotten one, or a long run of its words."""
    runs: dict[int, set[tuple[str, ...]]] = {}
    for words in map(_words, forgotten):
        size = min(len(words), _SHARED_WORDS)
        runs.setdefault(size, set()).update(zip(*(words[at:] for at in range(size)), strict=False))
    for number, words in enumerate(map(_words, others), 1):
        for size, own in runs.items():
            if shared := own.intersection(zip(*(words[at:] for at in range(size)), strict=False)):
                raise WorkbenchError(
                    f"Passage {number} of {name} holds some of the text to forget: {' '.join(min(shared))!r}. "
                    f"Give other text as {name}."
                )


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())
