"""Sophia (Liu et al., 2023): momentum divided by an estimate of the curvature, and clipped for each weight."""

from collections.abc import Sequence
from typing import Any

import torch

from workbench.core.tokens import Tokens
from workbench.core.workers import deferred_interrupts
from workbench.training.trainer import Loss, Trainer

BETAS, EVERY = (0.9, 0.99), 10
RHO = 0.01  # the larger it is, the fewer weights take a full, clipped step


class _Update(torch.optim.Optimizer):
    """Its state has Adam's names, so that one checkpoint format holds both. `exp_avg_sq` is the curvature."""

    def __init__(self, weights: Sequence[Any]) -> None:
        super().__init__(weights, {"lr": 0.0})
        for weight in weights:
            moments = {part: torch.zeros_like(weight) for part in ("exp_avg", "exp_avg_sq")}
            self.state[weight] = {"step": torch.zeros(()), **moments}

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state["step"] += 1
            momentum = state["exp_avg"].lerp_(weight.grad, 1 - BETAS[0])
            ratio = momentum / (RHO * state["exp_avg_sq"] + 1e-15)
            weight.sub_(ratio.clamp_(-1, 1), alpha=self.param_groups[0]["lr"])


class Sophia(Trainer):
    """`sampled` is the cross-entropy of labels that the model draws itself.

    The square of its gradient, times the number of tokens, estimates the diagonal of the Gauss-Newton matrix.
    """

    def __init__(self, weights: dict[str, Any], loss: Loss, sampled: Loss) -> None:
        super().__init__(weights, loss, _Update(list(weights.values())))
        self.sampled = sampled

    def step(self, batch: Sequence[Tokens], rate: float) -> float:
        with deferred_interrupts():  # half a step could not be resumed
            if self.steps % EVERY == 0:
                self._renew_curvature(batch)
            return super().step(batch, rate)

    def _renew_curvature(self, batch: Sequence[Tokens]) -> None:
        self.accumulate(batch, self.sampled)
        tokens = sum(len(window.ids) - 1 for window in batch)
        # The first estimates are averaged equally. From zero, a short run would end before the curvature had grown.
        share = max(1 / (self.steps // EVERY + 1), 1 - BETAS[1])
        for weight in self.weights.values():
            self.optimizer.state[weight]["exp_avg_sq"].lerp_(tokens * weight.grad.square(), share)
        self.optimizer.zero_grad()
