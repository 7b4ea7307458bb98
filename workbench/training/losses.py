"""Losses for the training loop. Each computes its own gradient, so that a whole batch's logits are never held."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.measure.continuations import ContinuationTask, text_task
from workbench.measure.divergence import KL_ROWS, kl
from workbench.model.model import Model
from workbench.running import runner
from workbench.running.decoding import draw_tokens
from workbench.running.packing import Tokens
from workbench.support.tensors import check_finite
from workbench.training.trainer import Loss


def next_token_loss(model: Model, teacher: Model | None, *, autocast: bool = False, sampled: bool = False) -> Loss:
    """On windows of text: the KL from a teacher's predictions, or with no teacher the cross-entropy of the text.

    If `sampled`, the labels are not the text's but drawn from the model. The same windows get the same random numbers.
    """

    def loss(windows: Sequence[Tokens], batch: Sequence[Tokens]) -> float:
        n_targets = sum(len(window.ids) - 1 for window in batch)
        weights = [1 / n_targets] * len(windows)
        generator = None
        if sampled:
            generator = torch.Generator().manual_seed(sum(sum(window.ids) for window in windows))
        return backpropagate(text_task(model, windows), weights, teacher, autocast=autocast, sampling=generator)

    return loss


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
    model = task.model
    total = 0.0
    # Gradients that were added cannot be taken back, so if memory runs out it is the trainer that starts again.
    for batch in runner.plan(model, task.sequences, share="none"):
        nodes, targets = task.predictions(batch)
        token_rows = [row for row in batch.rows for _ in task.targets[row]]
        token_weights = torch.tensor([weights[row] for row in token_rows])
        if teacher:
            teacher_states = runner.forward(teacher, batch)[nodes]

        token_losses = []
        with torch.enable_grad():
            with torch.autocast("cuda", torch.bfloat16, enabled=autocast):
                hidden = runner.forward(model, batch, grad=True)[nodes]
            states = hidden.detach().float().requires_grad_()  # [token, width]; it gathers the slices' gradients
            for number, slice_states in enumerate(states.split(KL_ROWS)):
                tokens = slice(number * KL_ROWS, (number + 1) * KL_ROWS)
                logits = runner.logits(model, slice_states)
                if teacher:
                    teacher_log_probs = runner.logits(teacher, teacher_states[tokens]).log_softmax(1)
                    losses = _backpropagate_kl(logits, teacher_log_probs, token_weights[tokens])
                else:
                    labels = targets[tokens]
                    if sampling is not None:
                        labels = draw_tokens(check_finite(logits.detach()), sampling)
                    losses = _backpropagate_cross_entropy(logits, labels, token_weights[tokens])
                total += float(losses @ token_weights[tokens].to(losses))
                token_losses.append(losses)
        hidden.backward(states.grad)

        if by_row is not None:
            by_row.index_add_(0, torch.tensor(token_rows), torch.cat(token_losses).to(by_row))
    return total


def _backpropagate_kl(logits: Tensor, teacher_log_probs: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's loss, unweighted."""
    losses = kl(teacher_log_probs, logits.log_softmax(1))
    losses.backward(weights.to(losses))
    return losses.detach()


def _backpropagate_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Returns each token's loss, unweighted."""
    losses, slopes = cross_entropy_slopes(logits, labels)
    logits.backward(slopes.mul_(weights.to(slopes)[:, None]))
    return losses


@torch.no_grad()
def cross_entropy_slopes(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's loss and its gradient. In a small model, autograd's own temporaries would take most of a step."""
    at_targets = (torch.arange(len(targets)), targets.cpu())
    log_probs = logits.log_softmax(1)
    losses = -log_probs[at_targets]
    slopes = log_probs.exp_()
    slopes[at_targets] -= 1
    return losses, slopes
