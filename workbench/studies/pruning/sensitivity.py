"""How much an error matters to the model's predictions: in which direction, and from which neuron.

The KL that a small error e in an activation causes is about ½ E[(g·e)²], where g is the activation's gradient under
labels that the model draws itself (the Fisher information). One backward pass gives two summaries of g. Both are
noisy, so both are used in a form that leans toward the plain squared error.
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Model
from workbench.toolkit import (
    Batch,
    Kind,
    Tokens,
    batch_gradients,
    check_finite,
    copy_model,
    cross_entropy_slopes,
    cross_products,
    draw_tokens,
    in_float64,
    runner,
    site_name,
)

LOGIT_ROWS = 128  # tokens whose logits are held at a time
_EVEN = 0.1  # the part of the metric that counts every direction alike


class Sensitivity(NamedTuple):
    """That of one layer's MLP. Both fields are sums over tokens."""

    directions: Tensor  # [channel, channel]: g gᵀ / |g|² at its output
    neurons: Tensor  # [neuron]: (activation × gradient)²

    def in_metric(self, weight: Tensor) -> Tensor:
        """An [output, input] matrix in coordinates where the squared error of its output stands for the KL."""
        moments = self.directions.to(weight)
        moments = moments / moments.diagonal().mean().clamp(min=1e-30)
        metric = moments + _EVEN * torch.eye(len(moments)).to(weight)
        return torch.linalg.cholesky(metric).T @ weight

    def factors(self, weight: Tensor, gram: Tensor) -> Tensor:
        """For each neuron, a factor on its cost. It is large if the model depends on the neuron just when that fires.

        The metric cannot see this, as it averages over all tokens. `weight` is already in the metric.
        """
        measured = self.neurons.to(gram)
        predicted = gram.diagonal() * weight.square().sum(0)
        # The small terms give a neuron that never fired an average factor.
        ratios = (measured + 1e-4 * measured.mean()) / (predicted + 1e-4 * predicted.mean())
        return torch.nan_to_num(ratios / ratios.median(), nan=1.0).sqrt()


@torch.inference_mode(False)
def measure_sensitivity(model: Model, windows: Sequence[Tokens]) -> list[Sensitivity]:
    """One for each layer."""
    if any(weight.is_inference() for weight in model.hf.parameters()):  # those would give no gradient
        model = copy_model(model)
    windows = sorted(windows, key=lambda window: len(window.ids))  # less padding
    neuron_sites = [site_name(layer, Kind.NEURONS) for layer in range(model.n_layers)]
    output_sites = [site_name(layer, Kind.DOWN_PROJ) for layer in range(model.n_layers)]

    def measure_batch(batch: Batch) -> list[Sensitivity]:
        gradients = batch_gradients(model, batch, neuron_sites + output_sites, partial(_sampled_loss, model, windows))
        by_layer = []
        for neuron_site, output_site in zip(neuron_sites, output_sites, strict=True):
            # Padding has no gradient, so it adds nothing.
            directions = F.normalize(gradients.slopes[output_site].float(), dim=1, eps=1e-20)
            products = gradients.activations[neuron_site].float() * gradients.slopes[neuron_site].float()
            squares = in_float64(products.square().sum(0))
            by_layer.append(Sensitivity(cross_products(directions, directions).cpu(), squares.cpu()))
        return by_layer

    return runner.total(model, windows, measure_batch, share="none", label="Measuring sensitivity")


def _sampled_loss(model: Model, windows: Sequence[Tokens], batch: Batch, hidden: Tensor) -> Tensor:
    """Its gradient is that of the sampled labels' cross-entropy. A window draws the same labels in any batch."""
    states = hidden.detach().float().requires_grad_()
    for row, nodes in zip(batch.rows, batch.nodes, strict=True):
        generator = torch.Generator().manual_seed(sum(windows[row].ids))
        for part in nodes.split(LOGIT_ROWS):
            logits = check_finite(runner.logits(model, states[part]))
            labels = draw_tokens(logits.detach(), generator)
            _, slopes = cross_entropy_slopes(logits, labels)
            logits.backward(slopes, inputs=[states])
    assert states.grad is not None
    return hidden * states.grad
