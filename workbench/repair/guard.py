"""Ordinary text, which a repair must not harm."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

import torch
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.causal.units import UnitIndex
from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tokens import Tokens
from workbench.inputs.text import Passages, Text, read_text
from workbench.loading.model import Model
from workbench.measure.continuations import text_task
from workbench.measure.windows import in_pieces, take, text_windows
from workbench.support.errors import WorkbenchError

_WINDOW = 128
_LONG = 500_000  # characters


def split_text(model: Model, text: Text | None, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to guard the search, from the text's first half, and windows to report on, from its second."""
    passages = read_text(text)
    if (length := sum(map(len, passages))) > _LONG:  # halved by characters, so that only what is used gets tokenised
        pieces = list(in_pieces(passages, _WINDOW))
        middle = bisect_left(list(accumulate(map(len, pieces))), length // 2)
        guard = take(text_windows(model, pieces[:middle], _WINDOW), tokens)
        seen = set(islice(text_windows(model, pieces[:middle], _WINDOW), len(guard)))
        later = islice(text_windows(model, pieces[middle:], _WINDOW), 100 * len(guard))
        if other := take((each for each in later if each not in seen), tokens):
            return guard, other
        passages = Passages(pieces[: _LONG // (64 * _WINDOW)])  # it repeats itself, so its start holds all there is
    windows = list(dict.fromkeys(text_windows(model, passages, _WINDOW)))  # a repeat would be on both sides
    if len(windows) < 2:
        raise WorkbenchError(
            "The text is too short: one half guards the search and the other checks the result. "
            f"Give two different passages or more than {_WINDOW} tokens, or leave it out to use the starter corpus."
        )
    half = len(windows) // 2
    return take(windows[:half], tokens), take(windows[half:], tokens)


def predicted_harm(model: Model, windows: Sequence[Tokens], index: UnitIndex[Any]) -> tuple[Tensor, float]:
    """[column]: the rise in log-perplexity expected from zeroing each unit. The same pass gives the perplexity.

    The estimate is the first-order term, if positive, plus a second-order term with the squared gradient as curvature.
    """
    task, (first, second) = text_task(model, windows), torch.zeros(2, len(index))
    log_probability = 0.0

    def work(batch: Batch) -> tuple[float, Tensor, Tensor]:
        found = gradients(model, batch, index.sites, task.objective)
        by_unit = {site: each.sum(2) if each.ndim == 3 else each for site, each in found.contributions().items()}
        sums = index.join({site: each.sum(0) for site, each in by_unit.items()})
        return float(found.values.sum()), sums, index.join({s: each.square().sum(0) for s, each in by_unit.items()})

    for _, (value, sums, squares) in runner.run(model, windows, work, share="none", label="Reading ordinary text"):
        log_probability, first, second = log_probability + value, first + sums, second + squares
    tokens = int(task.n_targets.sum())
    return (first.clamp(min=0) + second / 2) / tokens, math.exp(-log_probability / tokens)
