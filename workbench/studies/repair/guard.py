"""Ordinary text, which a repair must not harm."""

import json
import math
import random
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, islice
from typing import Any

from torch import Tensor

from workbench import Model, WorkbenchError, data_path
from workbench.toolkit import (
    Batch,
    Text,
    Tokens,
    UnitIndex,
    batch_gradients,
    in_pieces,
    read_text,
    runner,
    take,
    text_task,
    text_windows,
)

_WINDOW = 128  # tokens
_LONG = 500_000  # characters
_PIECE = 64 * _WINDOW  # the most characters in one of the pieces of a long text


def split_text(model: Model, text: Text | None, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to guard the search, from the text's first half, and windows to test its result, from its second."""
    passages: list[str] = _default_text() if text is None else read_text(text)
    if sum(map(len, passages)) > _LONG:
        pieces = list(in_pieces(passages, _WINDOW))
        guard, test = _halve_by_characters(model, pieces, tokens)
        if test:
            return guard, test
        passages = pieces[: _LONG // _PIECE]  # it repeats itself, so its start holds all there is
    windows = list(dict.fromkeys(text_windows(model, passages, _WINDOW)))  # a repeat would be on both sides
    if len(windows) < 2:
        raise WorkbenchError(
            "The text is too short: one half guards the search and the other checks the result. "
            f"Give two different passages or more than {_WINDOW} tokens, or leave it out to use the default text."
        )
    half = len(windows) // 2
    return take(windows[:half], tokens), take(windows[half:], tokens)


def _default_text() -> list[str]:
    """Each passage of the starter corpus, followed by two starts of documents of other kinds.

    The corpus alone has few names, dates or quotations, and so it misses harm to them.
    """
    lines = data_path("openings.jsonl").read_text("utf-8").splitlines()
    openings = [opening["text"] for opening in map(json.loads, lines) if opening["domain"] != "chat"]
    random.Random(0).shuffle(openings)
    passages: list[str] = []
    for three in zip(read_text(None), openings[::2], openings[1::2], strict=False):
        passages += three
    return passages


def _halve_by_characters(model: Model, pieces: list[str], tokens: int) -> tuple[list[Tokens], list[Tokens]]:
    """Only what is used gets tokenised. The second half gives no window that the first one gave."""
    ends = list(accumulate(map(len, pieces)))
    middle = bisect_left(ends, ends[-1] // 2)
    first_half, second_half = pieces[:middle], pieces[middle:]
    guard = take(text_windows(model, first_half, _WINDOW), tokens)
    seen = set(islice(text_windows(model, first_half, _WINDOW), len(guard)))  # with the last one whole
    candidates = islice(text_windows(model, second_half, _WINDOW), 100 * len(guard))
    return guard, take((window for window in candidates if window not in seen), tokens)


def predict_harm(model: Model, windows: Sequence[Tokens], index: UnitIndex[Any]) -> tuple[Tensor, float]:
    """[column]: the rise in log-perplexity expected from zeroing each unit. The same pass gives the perplexity.

    The estimate is the first-order term, if positive, plus a second-order term with the squared gradient as curvature.
    """
    task = text_task(model, windows)

    def attribute_batch(batch: Batch) -> tuple[float, Tensor, Tensor]:
        gradients = batch_gradients(model, batch, index.sites, task.objective)
        sums, squares = {}, {}
        for site, by_token in gradients.contributions().items():
            if by_token.ndim == 3:  # [token, head, dimension]
                by_token = by_token.sum(2)
            sums[site] = by_token.sum(0)
            squares[site] = by_token.square().sum(0)
        return float(gradients.values.sum()), index.join(sums), index.join(squares)

    log_probability, first_order, curvature = runner.total(
        model, windows, attribute_batch, share="none", label="Reading ordinary text"
    )
    n_tokens = int(task.n_targets.sum())
    harm = (first_order.clamp(min=0) + curvature / 2) / n_tokens
    return harm, math.exp(-log_probability / n_tokens)
