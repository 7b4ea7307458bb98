"""Ordinary text, which a repair must not harm."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.causal.gradients import Method, contributions
from workbench.core import runner
from workbench.core.model import Model
from workbench.core.packing import Batch
from workbench.core.perplexity import first_tokens, token_log_probs
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError
from workbench.inputs.text import Text, read_text

_WINDOW = 128


def split_text(model: Model, text: Text | None, tokens: int) -> tuple[list[Tokens], list[Tokens]]:
    """Windows to guard the search, from the text's first half, and windows to report on, from its second."""
    windows = list(dict.fromkeys(model.encoder.windows(read_text(text), _WINDOW)))  # a repeat would be on both sides
    if len(windows) < 2:
        raise WorkbenchError(
            "The text is too short: one half guards the search and the other checks the result. "
            f"Give two different passages or more than {_WINDOW} tokens, or leave it out to use the starter corpus."
        )
    half = len(windows) // 2
    return first_tokens(iter(windows[:half]), tokens), first_tokens(iter(windows[half:]), tokens)


def predicted_harm(model: Model, windows: Sequence[Tokens]) -> Tensor:
    """[layer × neuron]: the rise in log-perplexity expected from zeroing each neuron, from one backward pass.

    It is the first-order term where that harms, plus a second-order term with the squared gradient as curvature.
    """

    def log_likelihood(batch: Batch, hidden: Tensor) -> Tensor:
        nodes = torch.cat([path[:-1] for path in batch.nodes])
        targets = torch.tensor([token for row in batch.rows for token in windows[row].ids[1:]])
        return token_log_probs(model, hidden[nodes], targets)

    first, second = torch.zeros(2, model.n_layers * model.d_mlp)
    for batch in runner.batches(model, windows, share="none", label="Reading ordinary text"):
        _, products = contributions(model, batch, log_likelihood, range(model.n_layers), Method("gradient"))
        first += torch.cat([product.sum(0).cpu() for product in products])
        second += torch.cat([product.square().sum(0).cpu() for product in products])
    return (first.clamp(min=0) + second / 2) / sum(len(window.ids) - 1 for window in windows)
