"""DoReMi (Xie et al., 2023), with the teacher as the reference: domains on which the student lags weigh more."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from workbench.core.workers import Partition
from workbench.loading.model import Model
from workbench.measure.continuations import text_task
from workbench.training.losses import backpropagate
from workbench.training.texts import Drawn
from workbench.training.trainer import Loss, Trainer

STEP, UNIFORM = 1.0, 0.1  # how fast the weights move, and the share of equal weights that is mixed in at each step
KEY = "doremi"  # of the table, in a trainer's `extra`


def start(steps: int, domains: int) -> Tensor:
    """[step, (weight, excess loss), domain]. A step reads one row and writes the next, so it can safely run twice."""
    table = torch.zeros(steps + 1, 2, domains, dtype=torch.float64)
    table[:, 0] = 1 / domains
    return table


def mean_weights(trainer: Trainer, steps: int) -> list[float]:
    return trainer.extra[KEY][: max(steps, 1), 0].mean(0).tolist()


def doremi_loss(
    model: Model, teacher: Model, table: Tensor, step: Callable[[], int], *, autocast: bool = False
) -> Loss:
    """The KL on batches of equal shares, with each domain's tokens weighted. A domain's excess loss is its KL."""

    def loss(windows: Sequence[Drawn], whole: Sequence[Drawn]) -> float:
        weights, excess = table[step()]
        shares = weights * len(weights) / sum(len(each.ids) - 1 for each in whole)
        found = torch.zeros(2, len(windows), dtype=torch.float64)
        found[1] = torch.tensor([len(each.ids) - 1 for each in windows])
        domains = torch.tensor([each.domain for each in windows])
        task = text_task(model, windows)
        value = backpropagate(task, shares[domains].tolist(), teacher, autocast=autocast, by_row=found[0])
        sums, counts = Partition(len(whole)).all_reduce(torch.zeros_like(table[0]).index_add_(1, domains, found))
        # A batch is too small to hold every domain. One that is absent keeps its last excess, or takes the mean.
        excess = torch.where(counts > 0, sums / counts, excess if step() else sums.sum() / counts.sum())
        moved = (weights.log() + STEP * excess).softmax(0)
        table[step() + 1] = torch.stack([(1 - UNIFORM) * moved + UNIFORM / len(moved), excess])
        return value

    return loss
