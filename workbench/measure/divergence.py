"""How far one model's next-token predictions lie from another's."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from workbench.measure.continuations import text_task
from workbench.model.model import Model
from workbench.running import runner
from workbench.running.packing import Batch, Tokens
from workbench.support.tensors import to_numpy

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
    """Whether a token's id means the same to both models."""
    return bool(one.tokenizer is other.tokenizer or one.tokenizer.get_vocab() == other.tokenizer.get_vocab())


def kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p ‖ q) for each row. Models may pad one vocabulary to different sizes; the padding is left out."""
    if log_p.shape != log_q.shape:
        size = min(log_p.shape[1], log_q.shape[1])
        log_p = log_p[:, :size].log_softmax(1)
        log_q = log_q[:, :size].log_softmax(1)
    log_p = log_p.to(log_q.device)
    return (log_p.exp() * (log_p - log_q)).sum(1)


def divergences(models: Sequence[Model], windows: Sequence[Tokens], label: str) -> list[Divergence]:
    """Each model on the text, against the first. One batch at a time, so memory does not grow with the text."""
    task = text_task(models[0], windows)
    loss_sums, kl_sums, agreement_sums = np.zeros((3, len(models)))

    def predicting_states(batch: Batch) -> list[tuple[Tensor, ...]]:
        """For each model, its final states in parts of `KL_ROWS` tokens."""
        nodes, _ = task.predictions(batch)
        return [runner.forward(model, batch)[nodes].split(KL_ROWS) for model in models]

    for batch, states in runner.run(models[0], windows, predicting_states, share="none", label=label):
        _, all_targets = task.predictions(batch)
        for part, targets in enumerate(all_targets.split(KL_ROWS)):
            for number, model in enumerate(models):
                log_probs = runner.logits(model, states[number][part]).log_softmax(1)
                top_tokens = log_probs.argmax(1).cpu()
                if number == 0:
                    reference_log_probs, reference_tokens = log_probs, top_tokens
                loss_sums[number] += _sum(F.nll_loss(log_probs, targets.to(log_probs.device), reduction="none"))
                kl_sums[number] += _sum(kl(reference_log_probs, log_probs))
                agreement_sums[number] += _sum(top_tokens == reference_tokens)

    n_tokens = task.n_targets.sum()
    return [
        Divergence(
            loss=float(loss_sums[number] / n_tokens),
            kl=float(kl_sums[number] / n_tokens),
            agreement=float(agreement_sums[number] / n_tokens),
        )
        for number in range(len(models))
    ]


def _sum(values: Tensor) -> float:
    return float(to_numpy(values).sum(dtype=np.float64))
