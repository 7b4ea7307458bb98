"""What the unedited model predicts on some tokens, for comparing an edit with it, or training one to keep it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Model, Perplexity
from workbench.toolkit import Batch, ContinuationTask, kl, runner, token_log_probs

_ROWS = 128  # tokens at a time; a KL holds several tensors of the vocabulary's size


class Drift(NamedTuple):
    """How far an edit has moved the predictions."""

    perplexity: Perplexity
    kl: float  # from the unedited model, in nats for each token
    departs: np.ndarray  # [row]: whether a target is not the likeliest token


class Reference:
    """Make it with no edit applied. It keeps the final states, which are far smaller than the logits."""

    def __init__(self, task: ContinuationTask, label: str) -> None:
        def read(batch: Batch, hidden: Tensor) -> list[tuple[Tensor, float]]:
            nodes, _ = task.predictions(batch)
            states = hidden[nodes].cpu().split([len(task.targets[row]) for row in batch.rows])
            return list(zip(states, task.objective(batch, hidden).tolist(), strict=True))

        rows = task.collect(read, label)
        self.rows = task.sequences, task.starts, task.targets  # not the task, which would keep its model alive
        self._states = [states for states, _ in rows]
        self.perplexity = Perplexity(np.array([log_prob for _, log_prob in rows]), task.n_targets)

    def __len__(self) -> int:
        return len(self._states)

    def measure(self, model: Model, label: str) -> Drift:
        """Under whatever hooks are active."""
        task = ContinuationTask(model, *self.rows)

        def read(batch: Batch, hidden: Tensor) -> list[tuple[float, float, bool]]:
            nodes, targets = task.predictions(batch)
            unedited = torch.cat([self._states[row] for row in batch.rows])
            slices = []
            for states, before, tokens in zip(
                *(x.split(_ROWS) for x in (hidden[nodes], unedited, targets)), strict=True
            ):
                logits = runner.logits(model, states)
                tokens = tokens.to(logits.device)
                columns = [token_log_probs(logits, tokens), _kl(model, before, logits), logits.argmax(1) != tokens]
                slices.append(torch.stack(columns, dim=1).cpu().double())
            rows = []
            for by_token in torch.cat(slices).split([len(self._states[row]) for row in batch.rows]):
                log_prob, divergence, n_departures = by_token.sum(0).tolist()
                rows.append((log_prob, divergence, n_departures > 0))
            return rows

        log_probs, divergences, departs = map(np.array, zip(*task.collect(read, label), strict=True))
        n_tokens = task.n_targets
        return Drift(Perplexity(log_probs, n_tokens), max(float(divergences.sum() / n_tokens.sum()), 0.0), departs)

    def backpropagate(self, model: Model, rows: Sequence[int], weight: float) -> float:
        """Adds the gradient of weight × the mean KL of these rows' tokens, and returns that loss."""
        task = ContinuationTask(model, *self.rows).subset(rows)
        total = 0.0
        for batch in runner.plan(model, task.sequences, cache=0):
            nodes, _ = task.predictions(batch)
            logits = runner.logits(model, runner.forward(model, batch, grad=True)[nodes])
            unedited = torch.cat([self._states[rows[place]] for place in batch.rows])
            loss = weight * _kl(model, unedited, logits).sum() / int(task.n_targets.sum())
            loss.backward()
            total += loss.item()
        return total


def _kl(model: Model, unedited_states: Tensor, logits: Tensor) -> Tensor:
    return kl(runner.logits(model, unedited_states.to(model.device)).log_softmax(1), logits.log_softmax(1))
