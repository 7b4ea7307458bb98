"""How far one model's next-token predictions lie from another's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core import runner
from workbench.core.metrics import array
from workbench.core.model import Model
from workbench.core.packing import Batch
from workbench.core.tokens import Tokens

ROWS = 128  # full-vocabulary logits are made in slices of this many tokens


class Fit(NamedTuple):
    """Means over all predicted tokens."""

    loss: float  # nats; the log of perplexity
    kl: float  # KL(reference ‖ model), in nats
    agreement: float  # how often both have the same top token

    @property
    def perplexity(self) -> float:
        return math.exp(min(self.loss, 700))  # more would overflow


def same_vocabulary(one: Model, other: Model) -> bool:
    return bool(one.tokenizer is other.tokenizer or one.tokenizer.get_vocab() == other.tokenizer.get_vocab())


def predictions(batch: Batch) -> tuple[Tensor, Tensor]:
    """The nodes that have a next token, and those tokens."""
    following = torch.cat([path[1:] for path in batch.nodes])
    return torch.cat([path[:-1] for path in batch.nodes]), batch.frame.ids.flatten()[following]


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each row. Models may pad one vocabulary to different sizes; the padding is left out."""
    if log_p.shape != log_q.shape:
        size = min(log_p.shape[1], log_q.shape[1])
        log_p, log_q = (values[:, :size].log_softmax(1) for values in (log_p, log_q))
    log_p = log_p.to(log_q.device)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def fits(models: Sequence[Model], windows: Sequence[Tokens], label: str) -> list[Fit]:
    """Each model on the text, against the first. One batch at a time, so memory does not grow with the text."""
    sums = np.zeros((len(models), len(Fit._fields)))
    for batch in runner.batches(models[0], windows, share="none", label=label):
        nodes, targets = predictions(batch)
        states = [runner.forward(model, batch)[nodes].split(ROWS) for model in models]
        for part, wanted in enumerate(targets.split(ROWS)):
            for index, model in enumerate(models):
                own = runner.logits(model, states[index][part]).log_softmax(1)
                if not index:
                    reference, top = own, own.argmax(1).cpu()
                losses = F.nll_loss(own, wanted.to(own.device), reduction="none")
                measures = losses, kl(reference, own), own.argmax(1).cpu() == top
                sums[index] += [array(values).sum(dtype=np.float64) for values in measures]
    return [Fit(*row) for row in (sums / sum(len(window.ids) - 1 for window in windows)).tolist()]
