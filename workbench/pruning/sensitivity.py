"""How much an error matters to the model's predictions: in which direction, and from which neuron.

The KL that a small error e in an activation causes is about ½ E[(g·e)²], where g is the activation's gradient under
labels that the model draws itself (the Fisher information). One backward pass gives two summaries of g. Both are
noisy, so both are used in a form that leans toward the plain squared error.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.core import runner
from workbench.core.onednn import cross_products
from workbench.core.packing import Batch
from workbench.core.precision import in_float64
from workbench.core.sites import DOWN_PROJ, site_name
from workbench.core.structure import NEURONS
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.core.workers import Partition
from workbench.loading.model import Model
from workbench.loading.weights import copy_model
from workbench.measure.divergence import KL_ROWS
from workbench.measure.samples import draw_tokens
from workbench.training.losses import cross_entropy_slopes

_EVEN = 0.1  # the part of the metric that counts every direction alike


@dataclass(frozen=True)
class Sensitivity:
    directions: dict[str, Tensor]  # by the neurons' site: the sum of g gᵀ / |g|² at their output
    units: dict[str, Tensor]  # by the neurons' site: for each, the sum over tokens of (activation × gradient)²

    def in_metric(self, site: str, weight: Tensor) -> Tensor:
        """An [output, input] matrix in coordinates where the squared error of its output stands for the KL."""
        moments = self.directions[site].to(weight)
        moments = moments / moments.diagonal().mean().clamp(min=1e-30) + _EVEN * torch.eye(len(moments)).to(weight)
        return torch.linalg.cholesky(moments).T @ weight

    def factors(self, site: str, weight: Tensor, gram: Tensor) -> Tensor:
        """For each neuron, a factor on its cost. It is large if the model depends on the neuron just when that fires.

        The metric cannot see this, as it averages over all tokens. `weight` is already in the metric.
        """
        measured = self.units[site].to(gram)
        predicted = gram.diagonal() * weight.square().sum(0)
        # The small terms give a neuron that never fired an average factor.
        ratios = (measured + 1e-4 * measured.mean()) / (predicted + 1e-4 * predicted.mean())
        return torch.nan_to_num(ratios / ratios.median(), nan=1.0).sqrt()


@torch.inference_mode(False)
def measure_sensitivity(model: Model, windows: Sequence[Tokens]) -> Sensitivity:
    if any(weight.is_inference() for weight in model.hf.parameters()):  # those would give no gradient
        model = copy_model(model)
    partition = Partition(len(windows))
    own = partition.of(sorted(windows, key=lambda window: len(window.ids)))
    pairs = {site_name(layer, NEURONS): site_name(layer, DOWN_PROJ) for layer in range(model.n_layers)}
    directions: dict[str, Any] = dict.fromkeys(pairs, 0)
    units: dict[str, Any] = dict.fromkeys(pairs, 0)
    for batch in runner.batches(model, own, share="none", label="Measuring sensitivity"):
        found = gradients(model, batch, [*pairs, *pairs.values()], partial(_sampled_loss, model, own))
        for site, output in pairs.items():  # padding has no gradient, so it adds nothing
            slopes = torch.nn.functional.normalize(found.slopes[output].float(), dim=1, eps=1e-20)
            directions[site] += cross_products(slopes, slopes).cpu()
            products = found.activations[site].float() * found.slopes[site].float()
            units[site] += in_float64(products.square().sum(0)).cpu()
    return Sensitivity(
        *({site: partition.all_reduce(sums) for site, sums in each.items()} for each in (directions, units))
    )


def _sampled_loss(model: Model, windows: Sequence[Tokens], batch: Batch, hidden: Tensor) -> Tensor:
    """Its gradient is that of the sampled labels' cross-entropy. A window draws the same labels in any batch."""
    states = hidden.detach().float().requires_grad_()
    for row, nodes in zip(batch.rows, batch.nodes, strict=True):
        generator = torch.Generator().manual_seed(sum(windows[row].ids))
        for part in nodes.split(KL_ROWS):  # only one slice of logits is held at a time
            logits = runner.logits(model, states[part])
            slopes = cross_entropy_slopes(check_finite(logits), draw_tokens(logits.detach(), generator))[1]
            logits.backward(slopes, inputs=[states])
    assert states.grad is not None
    return hidden * states.grad
