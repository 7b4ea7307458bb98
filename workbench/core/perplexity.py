"""How well a model predicts ordinary text."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.bulk import take
from workbench.core.metrics import array, check_finite, check_model
from workbench.core.model import Model
from workbench.core.results import Result, plain
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.text import Text, read_text

_LOGIT_ROWS = 256  # full-vocabulary logits are the largest tensor of a pass, so they are made in slices


@dataclass(frozen=True, eq=False, repr=False)
class Perplexity(Result):
    """`float(result)` is the perplexity."""

    log_probs: np.ndarray  # each window's summed natural-log probability
    n_tokens: np.ndarray  # how many tokens were predicted in each

    def __float__(self) -> float:
        return float(np.exp(-self.log_probs.sum() / self.n_tokens.sum()))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"Perplexity {float(self):.3f} on {self.n_tokens.sum():,} tokens in {len(self.n_tokens)} windows"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.n_tokens, "perplexity": np.exp(-self.log_probs / self.n_tokens)})

    def to_dict(self) -> dict[str, Any]:
        return {"perplexity": plain(float(self)), **super().to_dict()}


def perplexity(
    model: Model, text: Text | None = None, *, window: int = 512, text_tokens: int | None = None
) -> Perplexity:
    """Perplexity on a string, file, folder, list of strings or data set; by default, on the starter corpus.

    Each passage is cut into windows that do not overlap, and every token but a window's first is predicted.
    `text_tokens` reads only that many tokens from the start.
    """
    check_model(model)
    check_count("window", window, 2)
    if text_tokens is not None:
        check_count("text_tokens", text_tokens, 2)
    return perplexity_of(model, first_tokens(model.encoder.windows(read_text(text), window), text_tokens))


def first_tokens(windows: Iterator[Tokens], limit: int | None) -> list[Tokens]:
    """The leading windows, with at most `limit` tokens in all."""
    kept = take(windows, sys.maxsize if limit is None else limit)
    if not kept:
        raise WorkbenchError("The text is too short: a passage needs at least two tokens.")
    return kept


def perplexity_of(model: Model, windows: Sequence[Tokens]) -> Perplexity:
    totals = log_probabilities(model, windows, [1] * len(windows), "Perplexity")
    return Perplexity(totals, np.array([len(window.ids) - 1 for window in windows]))


def log_probabilities(model: Model, sequences: Sequence[Tokens], starts: Sequence[int], label: str) -> np.ndarray:
    """For each sequence, the summed log-probability of its tokens from its start on."""
    totals = np.empty(len(sequences))
    for batch in runner.batches(model, sequences, cache=min(starts) - 1, label=label):
        hidden = runner.forward(model, batch)
        nodes = [path[starts[row] - 1 - batch.cached : -1] for row, path in zip(batch.rows, batch.nodes, strict=True)]
        targets = torch.tensor([token for row in batch.rows for token in sequences[row].ids[starts[row] :]])
        values = token_log_probs(model, hidden[torch.cat(nodes)], targets)
        totals[batch.rows] = [array(part).sum(dtype=np.float64) for part in values.split([len(path) for path in nodes])]
    return totals


def token_log_probs(model: Model, hidden: Tensor, targets: Tensor) -> Tensor:
    parts = []
    for states, tokens in zip(hidden.split(_LOGIT_ROWS), targets.split(_LOGIT_ROWS), strict=True):
        logits = runner.logits(model, states)
        parts.append(-torch.nn.functional.cross_entropy(logits, tokens.to(logits.device), reduction="none"))
    return check_finite(torch.cat(parts))
