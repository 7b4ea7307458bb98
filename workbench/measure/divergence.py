"""How far one model's next-token predictions lie from another's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tensors import to_numpy
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.continuations import text_task

KL_ROWS = 128  # tokens at a time; a KL holds several tensors of the vocabulary's size


class Divergence(NamedTuple):
    """Means over all predicted tokens."""

    loss: float  # nats; the log of perplexity
    kl: float  # KL(reference ‖ model), in nats
    agreement: float  # how often both have the same top token

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # more would overflow


def same_vocabulary(one: Model, other: Model) -> bool:
    return bool(one.tokenizer is other.tokenizer or one.tokenizer.get_vocab() == other.tokenizer.get_vocab())


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each row. Models may pad one vocabulary to different sizes; the padding is left out."""
    if log_p.shape != log_q.shape:
        size = min(log_p.shape[1], log_q.shape[1])
        log_p, log_q = (values[:, :size].log_softmax(1) for values in (log_p, log_q))
    log_p = log_p.to(log_q.device)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def divergences(models: Sequence[Model], windows: Sequence[Tokens], label: str) -> list[Divergence]:
    """Each model on the text, against the first. One batch at a time, so memory does not grow with the text."""
    sums, task = np.zeros((len(models), len(Divergence._fields))), text_task(models[0], windows)

    def work(batch: Batch) -> list[tuple[Tensor, ...]]:
        return [runner.forward(model, batch)[task.predictions(batch)[0]].split(KL_ROWS) for model in models]

    for batch, states in runner.run(models[0], windows, work, share="none", label=label):
        _, targets = task.predictions(batch)
        for part, wanted in enumerate(targets.split(KL_ROWS)):
            for index, model in enumerate(models):
                own = runner.logits(model, states[index][part]).log_softmax(1)
                if not index:
                    reference, top = own, own.argmax(1).cpu()
                losses = F.nll_loss(own, wanted.to(own.device), reduction="none")
                measures = losses, kl(reference, own), own.argmax(1).cpu() == top
                sums[index] += [to_numpy(values).sum(dtype=np.float64) for values in measures]
    return [Divergence(*row) for row in (sums / task.n_targets.sum()).tolist()]
