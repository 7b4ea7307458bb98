"""Activation × gradient for every neuron and token of a batch, by each attribution method."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from workbench.causal.relp import relp_rules
from workbench.core import runner
from workbench.core.hooks import tapped
from workbench.core.metrics import check_gradients
from workbench.core.model import Model
from workbench.core.packing import Batch
from workbench.core.positions import Frame
from workbench.core.sites import NEURONS, site_name
from workbench.errors import WorkbenchError, check_choice, check_count

MethodName = Literal["gradient", "integrated", "relp"]
METHODS = ("gradient", "integrated", "relp")
DEFAULT_METHOD: MethodName = "gradient"

# From a batch's [node, width] final states to one value for each of its sequences.
Readout = Callable[[Batch, Tensor], Tensor]


@dataclass(frozen=True)
class Method:
    name: MethodName
    steps: int = 8
    freeze_attention: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.name, METHODS)
        check_count("steps", self.steps)
        if self.freeze_attention and self.name != "relp":
            raise WorkbenchError("freeze_attention belongs to method='relp'. Choose that method, or leave it out.")


def contributions(
    model: Model, batch: Batch, readout: Readout, layers: Sequence[int], method: Method
) -> tuple[Tensor, list[Tensor]]:
    """The batch's values, and for each layer the float32 [node, neuron] contributions to their sum."""
    check_gradients("Attribution")
    if method.name != "integrated":
        return _one_pass(model, batch, readout, layers, method)
    # Each layer's neurons grow together from zero to their real values, with the layers before it left alone.
    with runner.keeping_streams(model, layers) as streams:
        values = readout(batch, runner.forward(model, batch))
    midpoints = [(step + 0.5) / method.steps for step in range(method.steps)]
    integrals = []
    for layer in layers:
        parts = (_one_pass(model, batch, readout, [layer], method, share, streams[layer])[1][0] for share in midpoints)
        integrals.append(sum(parts, torch.zeros(())) / method.steps)
    return values, integrals


def _one_pass(
    model: Model,
    batch: Batch,
    readout: Readout,
    layers: Sequence[int],
    method: Method,
    share: float = 1.0,
    resume: runner.Resume | None = None,
) -> tuple[Tensor, list[Tensor]]:
    """Real activation × the gradient where the neurons stand at `share` of it."""
    real: dict[int, Tensor] = {}
    used: dict[int, Tensor] = {}

    def keep(layer: int, value: Tensor, frame: Frame) -> Tensor:
        real[layer] = value.detach()
        if layer == min(layers):  # nothing before this needs a gradient, so its graph is dropped
            value = (value.detach() * share).requires_grad_()
        used[layer] = value
        return value

    taps = {site_name(layer, NEURONS): partial(keep, layer) for layer in layers}
    with torch.enable_grad(), tapped(model, taps, reads=True):
        with relp_rules(model, method.freeze_attention) if method.name == "relp" else nullcontext():
            hidden = runner.forward(model, batch, grad=True, resume=resume)
        values = readout(batch, hidden)  # outside the rules, which must not reach a user's metric
        grads = torch.autograd.grad(values.sum(), [used[layer] for layer in layers])
    products = [(real[layer].float() * grad.float()).flatten(0, 1) for layer, grad in zip(layers, grads, strict=True)]
    return values.detach(), products
