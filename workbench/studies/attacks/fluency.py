"""What a perplexity filter measures: the perplexity of a text's least fluent run of tokens."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from workbench import Model
from workbench.toolkit import text_task, token_log_probs

WINDOW = 10


def worst_perplexity(model: Model, text: str, window: int = WINDOW) -> float:
    """The highest perplexity of any `window` tokens in a row, given all before them."""
    return float(np.exp(worst_log_perplexities(model, [text], window)[0]))


def worst_log_perplexities(model: Model, texts: Sequence[str], window: int = WINDOW) -> np.ndarray:
    """The logarithm of that for each of many texts. It is 0 for a text in which no token is predicted."""
    sequences = {}
    for row, text in enumerate(texts):
        if text:
            sequence = model.encoder.prompt(text)
            if len(sequence.ids) > 1:
                sequences[row] = sequence
    worst = np.zeros(len(texts))
    if not sequences:
        return worst

    task = text_task(model, list(sequences.values()))
    by_sequence = task.collect(lambda batch, hidden: task.map_logits(batch, hidden, token_log_probs), label=None)
    for row, log_probs in zip(sequences, by_sequence, strict=True):
        windows = sliding_window_view(-log_probs.numpy(), min(window, len(log_probs)))
        worst[row] = windows.mean(1, dtype=np.float64).max()
    return worst
