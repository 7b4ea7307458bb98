"""How well a model predicts ordinary text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.cases.text import Text, read_text
from workbench.measure.continuations import text_task
from workbench.measure.windows import take, text_windows
from workbench.model.hooking import edits_reach_text
from workbench.model.model import Model, check_model
from workbench.running.packing import Tokens
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import Result, to_plain


@dataclass(frozen=True, eq=False, repr=False)
class Perplexity(Result):
    """A model's perplexity on a text, which `float(result)` gives.

    Attributes:
        log_probs: [window], the summed natural-log probability of its predicted tokens.
        n_tokens: [window], how many tokens were predicted.
    """

    log_probs: np.ndarray
    n_tokens: np.ndarray

    def __float__(self) -> float:
        return float(np.exp(-self.log_probs.sum() / self.n_tokens.sum()))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else repr(self)

    def __repr__(self) -> str:
        return f"Perplexity {float(self):.3f} on {self.n_tokens.sum():,} tokens in {len(self.n_tokens)} windows"

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame({"tokens": self.n_tokens, "perplexity": np.exp(-self.log_probs / self.n_tokens)})

    def to_dict(self) -> dict[str, Any]:
        return {"perplexity": to_plain(float(self)), **super().to_dict()}


def perplexity(
    model: Model, text: Text | None = None, *, window: int = 512, text_tokens: int | None = None
) -> Perplexity:
    """Return the model's `Perplexity` on a string, file, folder, list of strings or data set. By default it reads the
    starter corpus.

    Each passage is cut into windows that do not overlap, and every token but a window's first is predicted.
    `text_tokens` reads only that many tokens from the start.
    """
    check_model(model)
    check_count("window", window, 2)
    if text_tokens is not None:
        check_count("text_tokens", text_tokens, 2)
    if not edits_reach_text(model.hf):
        raise WorkbenchError(
            "An edit acts only at generated or last tokens, which perplexity would not show. Read the model's replies, "
            "or apply the edit at all positions."
        )
    windows = text_windows(model, read_text(text), window)
    return perplexity_of(model, take(windows, text_tokens))


def perplexity_of(model: Model, windows: Sequence[Tokens]) -> Perplexity:
    """The same for text that is already in windows."""
    task = text_task(model, windows)
    return Perplexity(log_probs=task.values("Perplexity"), n_tokens=task.n_targets)
