"""How well a model can continue a text: the measure of whether it knows it."""

from collections.abc import Sequence
from itertools import islice

import numpy as np

from workbench import Model, WorkbenchError
from workbench.toolkit import ContinuationTask, Tokens, followed_by, take, text_windows

WINDOW = 64  # tokens; the first half is given, and the second is asked for
KNOWN = 0.5  # the recall from which a window counts as known; on new text, a model's is about 1 / perplexity
_SHORTEST = 6  # tokens in a passage
_MOST_WINDOWS = 4096


def read_windows(model: Model, passages: list[str], shortest_end: int = _SHORTEST) -> list[Tokens]:
    """Every passage gives at least one. The last of several is left out if it has under `shortest_end` tokens."""
    windows: list[Tokens] = []
    for number, passage in enumerate(passages, 1):
        first_tokens = list(islice(model.encoder.text(passage), _SHORTEST))
        if len(first_tokens) < _SHORTEST:
            raise WorkbenchError(
                f"Passage {number}, {passage!r}, is too short: it needs {_SHORTEST} tokens. Give it with the words "
                "that lead up to it, as in 'The code of the safe is 4821'."
            )
        # Only enough of a passage is tokenised to see that it is too long.
        first, *rest = take(text_windows(model, [passage], WINDOW), _MOST_WINDOWS * WINDOW + 2)
        windows.append(first)
        windows += [window for window in rest if len(window.ids) >= shortest_end]
        if len(windows) > _MOST_WINDOWS or len(rest) >= _MOST_WINDOWS:
            raise WorkbenchError(f"The text has more than {_MOST_WINDOWS:,} windows of {WINDOW} tokens. Give a part.")
    return list(dict.fromkeys(windows))


def first_half(window: Tokens) -> tuple[int, ...]:
    return window.ids[: len(window.ids) // 2]


def second_half(window: Tokens) -> tuple[int, ...]:
    return window.ids[len(window.ids) // 2 :]


def recall(model: Model, windows: Sequence[Tokens], prefixes: Sequence[tuple[int, ...]] | None = None) -> np.ndarray:
    """For each window, the geometric mean of the probabilities of its second half's tokens, after its first half.

    Raised to the number of those tokens, it is the probability of extracting them by sampling at temperature 1.
    `prefixes` take the place of the first halves.
    """
    if prefixes is None:
        prefixes = [first_half(window) for window in windows]
    suffixes = [second_half(window) for window in windows]
    task = ContinuationTask(model, map(followed_by, prefixes, suffixes), map(len, prefixes), suffixes)
    recalls: np.ndarray = np.exp(task.values("Recalling") / task.n_targets)
    return recalls
