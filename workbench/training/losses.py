"""Losses for the training loop."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from workbench.core import runner
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.continuations import text_task
from workbench.measure.divergence import KL_ROWS, kl
from workbench.training.trainer import Loss


def next_token_loss(model: Model, teacher: Model | None, *, autocast: bool = False) -> Loss:
    """On windows of text: the KL from a teacher's predictions, or with no teacher the cross-entropy of the text.

    Logits are computed and differentiated a slice at a time. The model's own backward pass then runs once per batch.
    """

    def backpropagate(windows: Sequence[Tokens], whole: Sequence[Tokens]) -> float:
        task, count, loss = text_task(model, windows), sum(len(window.ids) - 1 for window in whole), 0.0
        for batch in runner.batches(model, windows, share="none"):
            nodes, targets = task.predictions(batch)
            theirs = runner.forward(teacher, batch)[nodes] if teacher else targets
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                hidden = runner.forward(model, batch, train=True)[nodes]
            states = hidden.detach().float().requires_grad_()
            for part, wanted in zip(states.split(KL_ROWS), theirs.split(KL_ROWS), strict=True):
                own = runner.logits(model, part, train=True).log_softmax(1)
                if teacher:
                    value = kl(runner.logits(teacher, wanted).log_softmax(1), own).sum() / count
                else:
                    value = F.nll_loss(own, wanted.to(own.device), reduction="sum") / count
                value.backward()
                loss += value.item()
            hidden.backward(states.grad)
        return loss

    return backpropagate
