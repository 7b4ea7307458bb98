"""The task of predicting given tokens under teacher forcing: a text, the rest of an answer, or a target."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.measure.margins import LOGIT_ROWS
from workbench.measure.tasks import Outcomes, Task
from workbench.model.model import Model
from workbench.running import runner
from workbench.running.packing import Batch, Tokens
from workbench.support.tensors import check_finite


class ContinuationTask(Task):
    """Each row's `targets` are the tokens from its position `start` on. The last of them need not be in the sequence.

    The objective is their summed log-probability, and a row succeeds if each of them is the likeliest token.
    """

    logit_rows = LOGIT_ROWS

    def __init__(
        self, model: Model, sequences: Iterable[Tokens], starts: Iterable[int], targets: Iterable[tuple[int, ...]]
    ) -> None:
        self.model = model
        self.sequences = list(sequences)
        self.starts = list(starts)
        self.targets = list(targets)
        self.cache = min(self.starts) - 1

    @property
    def n_targets(self) -> np.ndarray:
        """[row]: how many tokens are predicted."""
        return np.array([len(target) for target in self.targets])

    def predictions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The nodes that predict a target token, and those tokens."""
        nodes = []
        tokens: list[int] = []
        for row, path in zip(batch.rows, batch.nodes, strict=True):
            first = self.starts[row] - 1 - batch.cached  # a token is predicted at the one before it
            nodes.append(path[first:][: len(self.targets[row])])
            tokens.extend(self.targets[row])
        return torch.cat(nodes), torch.tensor(tokens)

    def map_logits(self, batch: Batch, hidden: Tensor, read: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        """For each row, `read(logits, targets)` on the CPU, with one entry for each of its target tokens."""
        nodes, targets = self.predictions(batch)
        parts = []
        for states, tokens in zip(hidden[nodes].split(self.logit_rows), targets.split(self.logit_rows), strict=True):
            logits = runner.logits(self.model, states)
            parts.append(read(logits, tokens.to(logits.device)))
        return torch.cat(parts).cpu().split([len(self.targets[row]) for row in batch.rows])

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        log_probs_by_row = self.map_logits(batch, hidden, token_log_probs)
        return torch.stack([log_probs.double().sum() for log_probs in log_probs_by_row])

    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        def read_both(logits: Tensor, targets: Tensor) -> Tensor:
            """[token, 2], so that the logits are computed once. Float32 holds a token's id exactly."""
            return torch.stack([token_log_probs(logits, targets).detach(), logits.argmax(1).float()], dim=1)

        values, success = [], []
        for row, both in zip(batch.rows, self.map_logits(batch, hidden, read_both), strict=True):
            log_probs, greedy = both.double().numpy().T
            values.append(log_probs.sum())
            success.append(self.succeeds(row, tuple(greedy.astype(int).tolist())))
        return Outcomes(np.array(values), np.array(success))

    def succeeds(self, row: int, greedy: tuple[int, ...]) -> bool:
        """`greedy` holds the likeliest token at the place of each target token."""
        return greedy == self.targets[row]


def token_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    """[token]: the log-probability of each target, from [token, vocabulary] logits."""
    return check_finite(-F.cross_entropy(logits, targets, reduction="none"))


def text_task(model: Model, windows: Sequence[Tokens]) -> ContinuationTask:
    """Every token of each window but the first is a target."""
    return ContinuationTask(model, windows, starts=[1] * len(windows), targets=[window.ids[1:] for window in windows])


def followed_by(prompt: tuple[int, ...], target: tuple[int, ...]) -> Tokens:
    """The model's input for a target. As in generation, the target's last token never enters the model."""
    return Tokens(prompt + target[:-1], len(prompt), len(target) - 1)
