"""A trainer that uses the Sophia optimiser in place of Adam."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from workbench.model.model import Model
from workbench.running.packing import Tokens
from workbench.running.workers import deferred_interrupts
from workbench.training.trainer import Trainer

RHO = 0.01


class Sophia(Trainer):
    """Sophia (Liu et al., 2023): momentum divided by an estimate of the curvature, and clipped for each weight.

    `sampled_loss` is the cross-entropy of labels that the model draws itself. The square of its gradient, times the
    number of tokens, estimates the diagonal of the Gauss-Newton matrix. The larger `rho` is, the fewer weights take a
    full, clipped step.
    """

    MOMENTUM_DECAY = 0.9
    CURVATURE_DECAY = 0.99
    RENEW_EVERY = 10  # steps between estimates of the curvature

    def __init__(
        self,
        model: Model,
        weights: dict[str, Any],
        loss: Callable[..., Any],
        sampled_loss: Callable[..., Any],
        rho: float = RHO,
    ) -> None:
        super().__init__(model, weights, loss, _SophiaOptimizer(list(weights.values()), rho))
        self.sampled_loss = sampled_loss

    def step(self, batch: Sequence[Tokens], rate: float) -> float:
        with deferred_interrupts():  # half a step could not be resumed
            if self.steps % self.RENEW_EVERY == 0:
                self._renew_curvature(batch)
            return super().step(batch, rate)

    def _renew_curvature(self, batch: Sequence[Tokens]) -> None:
        self.accumulate(batch, self.sampled_loss)
        tokens = sum(len(window.ids) - 1 for window in batch)
        # The first estimates are averaged equally. From zero, a short run would end before the curvature had grown.
        n_estimates = self.steps // self.RENEW_EVERY + 1
        share = max(1 / n_estimates, 1 - self.CURVATURE_DECAY)
        for weight in self.weights.values():
            self.optimizer.state[weight]["exp_avg_sq"].lerp_(tokens * weight.grad.square(), share)
        self.optimizer.zero_grad()


class _SophiaOptimizer(torch.optim.Optimizer):
    """Its state has Adam's names, so that one checkpoint format holds both. `exp_avg_sq` is the curvature."""

    def __init__(self, weights: Sequence[Any], rho: float) -> None:
        super().__init__(weights, {"lr": 0.0, "rho": rho})
        for weight in weights:
            self.state[weight] = {
                "step": torch.zeros(()),
                "exp_avg": torch.zeros_like(weight),
                "exp_avg_sq": torch.zeros_like(weight),
            }

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        for weight in group["params"]:
            state = self.state[weight]
            state["step"] += 1
            momentum = state["exp_avg"].lerp_(weight.grad, 1 - Sophia.MOMENTUM_DECAY)
            ratio = momentum / (group["rho"] * state["exp_avg_sq"] + 1e-15)
            weight.sub_(ratio.clamp_(-1, 1), alpha=group["lr"])
