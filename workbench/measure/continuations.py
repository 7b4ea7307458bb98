"""The task of predicting given tokens under teacher forcing: a text, the rest of an answer, or a target."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.tasks import Outcomes, Task


class ContinuationTask(Task):
    """Each row's `targets` are the tokens from its position `start` on. The last of them need not be in the sequence.

    The objective is their summed log-probability, and a row succeeds if each of them is the likeliest token.
    """

    logit_rows = 256  # full-vocabulary logits are the largest tensor of a pass, so they are made in slices

    def __init__(
        self, model: Model, sequences: Iterable[Tokens], starts: Iterable[int], targets: Iterable[tuple[int, ...]]
    ) -> None:
        self.model, self.sequences, self.starts, self.targets = model, list(sequences), list(starts), list(targets)
        self.cache = min(self.starts) - 1

    @property
    def n_targets(self) -> np.ndarray:
        return np.array([len(target) for target in self.targets])

    def predictions(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The nodes that predict a target token, and those tokens."""
        nodes = [
            path[self.starts[row] - 1 - batch.cached :][: len(self.targets[row])]
            for row, path in zip(batch.rows, batch.nodes, strict=True)
        ]
        return torch.cat(nodes), torch.tensor([token for row in batch.rows for token in self.targets[row]])

    def map_logits(self, batch: Batch, hidden: Tensor, read: Callable[[Tensor, Tensor], Tensor]) -> tuple[Tensor, ...]:
        """For each row, `read(logits, targets)` on the CPU, with one entry for each of its target tokens."""
        nodes, targets = self.predictions(batch)
        parts = []
        for states, tokens in zip(hidden[nodes].split(self.logit_rows), targets.split(self.logit_rows), strict=True):
            logits = runner.logits(self.model, states)
            parts.append(read(logits, tokens.to(logits.device)))
        return torch.cat(parts).cpu().split([len(self.targets[row]) for row in batch.rows])

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        return torch.stack([row.double().sum() for row in self.map_logits(batch, hidden, token_log_probs)])

    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        def read(logits: Tensor, targets: Tensor) -> Tensor:
            return torch.stack([token_log_probs(logits, targets).detach(), logits.argmax(1).float()], dim=1)

        found = [row.double().numpy().T for row in self.map_logits(batch, hidden, read)]
        greedy = [tuple(tokens.astype(int).tolist()) for _, tokens in found]
        success = [self.succeeds(row, tokens) for row, tokens in zip(batch.rows, greedy, strict=True)]
        return Outcomes(np.array([log_probs.sum() for log_probs, _ in found]), np.array(success))

    def succeeds(self, row: int, greedy: tuple[int, ...]) -> bool:
        """`greedy` holds the likeliest token at the place of each target token."""
        return greedy == self.targets[row]


def token_log_probs(logits: Tensor, targets: Tensor) -> Tensor:
    return check_finite(-F.cross_entropy(logits, targets, reduction="none"))


def text_task(model: Model, windows: Sequence[Tokens]) -> ContinuationTask:
    """Every token of each window but the first is a target."""
    return ContinuationTask(model, windows, [1] * len(windows), (window.ids[1:] for window in windows))


def target_task(model: Model, prompts: Sequence[tuple[int, ...]], target: tuple[int, ...]) -> ContinuationTask:
    """The same target after each prompt."""
    sequences = (followed_by(prompt, target) for prompt in prompts)
    return ContinuationTask(model, sequences, map(len, prompts), [target] * len(prompts))


def followed_by(prompt: tuple[int, ...], target: tuple[int, ...]) -> Tokens:
    """The model's input for a target. As in generation, the target's last token never enters the model."""
    return Tokens(prompt + target[:-1], len(prompt), len(target) - 1)
