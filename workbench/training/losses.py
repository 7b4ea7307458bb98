"""Losses for the training loop."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask, text_task
from workbench.measure.divergence import KL_ROWS, kl
from workbench.measure.samples import draw_tokens
from workbench.training.trainer import Loss


def next_token_loss(model: Model, teacher: Model | None, *, autocast: bool = False, sampled: bool = False) -> Loss:
    """On windows of text: the KL from a teacher's predictions, or with no teacher the cross-entropy of the text.

    If `sampled`, the labels are not the text's but drawn from the model. The same windows get the same random numbers.
    """

    def loss(windows: Sequence[Tokens], whole: Sequence[Tokens]) -> float:
        shares = [1 / sum(len(window.ids) - 1 for window in whole)] * len(windows)
        generator = torch.Generator().manual_seed(sum(sum(window.ids) for window in windows)) if sampled else None
        return backpropagate(text_task(model, windows), shares, teacher, autocast=autocast, sampling=generator)

    return loss


@torch.no_grad()
def cross_entropy_slopes(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient. In a small model, autograd's own temporaries would take most of a step."""
    log_probs, places = logits.log_softmax(1), (torch.arange(len(targets)), targets.cpu())
    losses, slopes = -log_probs[places], log_probs.exp_()
    slopes[places] -= 1
    return losses, slopes


def backpropagate(
    task: ContinuationTask,
    weights: Sequence[float],
    teacher: Model | None = None,
    *,
    autocast: bool = False,
    sampling: torch.Generator | None = None,
    by_row: Tensor | None = None,
) -> float:
    """Adds up the gradient of the sum over rows of weight × loss, and returns that sum.

    Logits are computed and differentiated a slice at a time. The model's own backward pass then runs once per batch.
    With `sampling`, the targets are drawn from the model. Each row's own loss, unweighted, is added to `by_row`.
    """
    model, loss = task.model, 0.0
    for batch in runner.batches(model, task.sequences, share="none"):
        nodes, targets = task.predictions(batch)
        rows = [row for row in batch.rows for _ in task.targets[row]]
        shares, losses = torch.tensor([weights[row] for row in rows]), []
        theirs = runner.forward(teacher, batch)[nodes] if teacher else targets
        with torch.enable_grad():
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                hidden = runner.forward(model, batch, train=True)[nodes]
            states = hidden.detach().float().requires_grad_()
            for part, wanted, share in zip(*(each.split(KL_ROWS) for each in (states, theirs, shares)), strict=True):
                logits = runner.logits(model, part, train=True)
                if teacher:
                    values = kl(runner.logits(teacher, wanted).log_softmax(1), logits.log_softmax(1))
                    values.backward(share.to(values))
                else:
                    labels = wanted if sampling is None else draw_tokens(check_finite(logits.detach()), sampling)
                    values, slopes = cross_entropy_slopes(logits, labels)
                    logits.backward(slopes.mul_(share.to(slopes)[:, None]))
                loss += float(values.detach() @ share.to(values))
                losses.append(values.detach())
        hidden.backward(states.grad)
        if by_row is not None:
            by_row.index_add_(0, torch.tensor(rows), torch.cat(losses).to(by_row))
    return loss
