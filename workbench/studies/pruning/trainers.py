"""How a student is trained: which of its weights, by Adam or Sophia, and whether DoReMi weighs the domains."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import Model
from workbench.studies.pruning.corpus import DomainWindow
from workbench.toolkit import (
    Sophia,
    Trainer,
    backpropagate,
    block_linears,
    next_token_loss,
    text_task,
)


def make_trainer(
    model: Model,
    teacher: Model,
    *,
    steps: int,
    n_domains: int,
    loss: str = "kl",
    optimizer: str = "adam",
    doremi: bool = False,
    autocast: bool = False,
) -> Trainer:
    """A trainer that changes `model` in place. Only DoReMi needs to know the numbers of steps and domains."""
    weights = trainable_weights(model, teacher)
    sampled_loss = next_token_loss(model, None, autocast=autocast, sampled=True)
    if doremi and optimizer == "sophia":
        return DoReMiWithSophia(model, weights, teacher, steps, n_domains, autocast=autocast, sampled_loss=sampled_loss)
    if doremi:
        return DoReMi(model, weights, teacher, steps, n_domains, autocast=autocast)
    text_loss = next_token_loss(model, teacher if loss == "kl" else None, autocast=autocast)
    if optimizer == "sophia":
        return Sophia(model, weights, text_loss, sampled_loss)
    return Trainer(model, weights, text_loss)


def trainable_weights(model: Model, teacher: Model) -> dict[str, Any]:
    """The weights to train. Embeddings equal to the teacher's are frozen: they are large, and lost nothing.

    The zeros of a matrix get no gradient, however few they are, so a sparse student stays sparse.
    """
    model.hf.requires_grad_(True)
    _freeze_if_equal(model.hf.get_input_embeddings(), teacher.hf.get_input_embeddings())
    _freeze_if_equal(model.hf.get_output_embeddings(), teacher.hf.get_output_embeddings())
    for linear in block_linears(model).values():
        weight = linear.weight
        if 0 < weight.count_nonzero() < weight.numel():
            weight.register_hook(partial(torch.where, weight != 0, other=0))
    return {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}


def _freeze_if_equal(embedding: Any, teacher_embedding: Any) -> None:
    theirs = teacher_embedding.weight
    if not theirs.is_meta and torch.equal(embedding.weight, theirs.to(embedding.weight)):
        embedding.requires_grad_(False)


class _DomainSums(NamedTuple):
    """What some of a batch's windows add to its sums."""

    loss: float  # with the domains weighted
    kl: Tensor  # [domain], unweighted
    tokens: Tensor  # [domain]


class DoReMi(Trainer):
    """DoReMi (Xie et al., 2023), with the teacher as the reference: domains on which the student lags weigh more.

    Batches hold equal shares of the domains, and the loss is the KL with each domain's tokens weighted. A domain's
    excess loss is its KL. A step reads one row of the table and writes the next, so it can safely run twice.
    """

    STEP_SIZE = 1.0  # how fast the domains' weights move
    UNIFORM = 0.1  # the share of equal weights that is mixed in at each step

    def __init__(
        self,
        model: Model,
        weights: dict[str, Any],
        teacher: Model,
        steps: int,
        n_domains: int,
        *,
        autocast: bool = False,
        **options: Any,  # for Sophia
    ) -> None:
        super().__init__(model, weights, self._weighted_kl, **options)
        self.teacher = teacher
        self.autocast = autocast
        self.n_domains = n_domains
        table = torch.zeros(steps + 1, 2, n_domains, dtype=torch.float64)  # a checkpoint holds it as one tensor
        self.extra["doremi"] = table
        self.domain_weights, self.excess_losses = table.unbind(1)  # views, each [step, domain]
        self.domain_weights.fill_(1 / n_domains)

    def accumulate(self, batch: Sequence[Any], loss: Callable[..., Any] | None = None) -> Any:
        if loss is not None:  # Sophia's, which says nothing of the domains
            return super().accumulate(batch, loss)
        sums = super().accumulate(batch)
        self._reweigh(sums)
        return sums.loss

    def mean_domain_weights(self, steps: int) -> list[float]:
        """Over the first so many steps."""
        return self.domain_weights[: max(steps, 1)].mean(0).tolist()

    def _weighted_kl(self, windows: Sequence[DomainWindow], batch: Sequence[DomainWindow]) -> _DomainSums:
        batch_tokens = sum(len(window.ids) - 1 for window in batch)
        token_weights = self.domain_weights[self.steps] * self.n_domains / batch_tokens  # [domain]
        domains = torch.tensor([window.domain for window in windows])
        window_tokens = torch.tensor([len(window.ids) - 1 for window in windows], dtype=torch.float64)
        window_kls = torch.zeros_like(window_tokens)
        loss = backpropagate(
            text_task(self.model, windows),
            token_weights[domains].tolist(),
            self.teacher,
            autocast=self.autocast,
            by_row=window_kls,
        )
        zeros = torch.zeros_like(token_weights)
        return _DomainSums(loss, zeros.index_add(0, domains, window_kls), zeros.index_add(0, domains, window_tokens))

    def _reweigh(self, sums: _DomainSums) -> None:
        step = self.steps
        # A batch is too small to hold every domain. One that is absent keeps its last excess, or takes the mean.
        if_absent = self.excess_losses[step] if step else sums.kl.sum() / sums.tokens.sum()
        excess = torch.where(sums.tokens > 0, sums.kl / sums.tokens, if_absent)
        moved = (self.domain_weights[step].log() + self.STEP_SIZE * excess).softmax(0)
        self.domain_weights[step + 1] = (1 - self.UNIFORM) * moved + self.UNIFORM / self.n_domains
        self.excess_losses[step + 1] = excess


class DoReMiWithSophia(DoReMi, Sophia):
    """DoReMi's loss, and Sophia's steps."""
