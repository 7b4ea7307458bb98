"""What a perplexity filter measures."""

from collections.abc import Sequence

import numpy as np

from workbench.core.tensors import to_numpy
from workbench.loading.model import Model
from workbench.measure.continuations import text_task, token_log_probs

WINDOW = 10


def window_losses(model: Model, texts: Sequence[str], window: int = WINDOW) -> list[np.ndarray]:
    """For each text, the log-perplexity of every `window` tokens in a row, given all before them.

    It is a single 0 for a text in which no token is predicted.
    """
    found = [np.zeros(1)] * len(texts)
    sequences = {
        row: own for row, text in enumerate(texts) if text and len((own := model.encoder.prompt(text)).ids) > 1
    }
    if sequences:
        rows, task = list(sequences), text_task(model, list(sequences.values()))
        for batch, log_probs in task.read(lambda batch, hidden: task.map_logits(batch, hidden, token_log_probs), None):
            for row, line in zip(batch.rows, log_probs, strict=True):
                runs = np.lib.stride_tricks.sliding_window_view(-to_numpy(line), min(window, len(line)))
                found[rows[row]] = runs.mean(1, dtype=np.float64)
    return found


def worst_window(model: Model, text: str, window: int = WINDOW) -> float:
    return float(np.exp(window_losses(model, [text], window)[0].max()))
