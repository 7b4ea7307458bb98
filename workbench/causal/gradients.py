"""The one gradient routine, and the attribution methods that are built on it."""

from collections.abc import Callable, Container, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from workbench.causal.relp import relp_rules
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout
from workbench.core.sites import site_layer
from workbench.core.tensors import check_finite, check_gradients
from workbench.loading.model import Model
from workbench.measure.tasks import Task
from workbench.support.errors import WorkbenchError, check_choice, check_count

MethodName = Literal["gradient", "integrated", "relp"]
METHODS = ("gradient", "integrated", "relp")
DEFAULT_METHOD: MethodName = "gradient"

# A Readout maps a batch's [node, width] final states to the values whose sum is differentiated, such as margins.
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


class Gradients(NamedTuple):
    """The result of one forward and backward pass. Each dict maps a site to a [node, ...] tensor."""

    values: Tensor  # what the readout gave
    activations: dict[str, Tensor]
    slopes: dict[str, Tensor]  # the gradient of the values' sum
    baseline: Mapping[str, Tensor]

    def contributions(self) -> dict[str, Tensor]:
        """(activation − baseline) × gradient in float32: the first-order drop if a unit moved to its baseline."""
        moves = {
            site: value - self.baseline[site] if site in self.baseline else value
            for site, value in self.activations.items()
        }
        return {site: moves[site].float() * slope.float() for site, slope in self.slopes.items()}


def gradients(
    model: Model,
    batch: Batch,
    sites: Sequence[str],
    readout: Readout,
    baseline: Mapping[str, Tensor] | None = None,
    *,
    alpha: float = 1.0,
    rules: AbstractContextManager[None] | None = None,
    resume: runner.Resume | None = None,
    optional: Container[str] = (),
) -> Gradients:
    """One forward and one backward pass. A site's baseline is zero unless it is given, as [node, ...].

    The gradient is taken where each site stands at baseline + `alpha` × (activation − baseline). `rules` change the
    backward pass of the model, but not that of the readout. `optional` sites need not be reached by the gradient.
    """
    check_gradients(model.hf)
    start: Mapping[str, Tensor] = baseline or {}
    real: dict[str, Tensor] = {}
    used: dict[str, Tensor] = {}

    def keep(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
        real[site] = value.detach().flatten(0, 1)
        if alpha != 1:
            value = alpha * value + ((1 - alpha) * start[site].view_as(value) if site in start else 0)
        if not used or not value.requires_grad:  # cut the graph here, as nothing earlier needs a gradient
            value = value.detach().requires_grad_()
        used[site] = value
        return value

    with torch.enable_grad(), hooked(model, {site: partial(keep, site) for site in sites}, reads=True):
        with rules or nullcontext():
            hidden = runner.forward(model, batch, grad=True, resume=resume)
        values = readout(batch, hidden)
        slopes = torch.autograd.grad(values.sum(), [used[site] for site in sites], allow_unused=True)
    reached = {site: slope for site, slope in zip(sites, slopes, strict=True) if slope is not None}
    if any(site not in reached and site not in optional for site in sites):
        raise WorkbenchError(f"No gradient reaches some of these sites in {model.name}. wb.effects needs none.")
    return Gradients(values.detach(), real, {s: check_finite(g).flatten(0, 1) for s, g in reached.items()}, start)


def contributions(task: Task, batch: Batch, sites: Sequence[str], method: Method) -> tuple[Tensor, dict[str, Tensor]]:
    """The batch's objective, and at each site the [node, ...] contributions to its sum, by an attribution method."""
    model = task.model
    if method.name != "integrated":
        rules = relp_rules(model, method.freeze_attention) if method.name == "relp" else None
        found = gradients(model, batch, sites, task.objective, rules=rules)
        return found.values, found.contributions()
    # Each site's units grow together from zero to their real values, with the layers before it left alone.
    layers = {site: site_layer(site) or 0 for site in sites}
    with runner.saving_streams(model, layers.values()) as streams:
        values = task.objective(batch, runner.forward(model, batch))
    integrals = dict.fromkeys(sites, torch.zeros(()))
    for site, layer in layers.items():
        for step in range(method.steps):
            alpha = (step + 0.5) / method.steps
            found = gradients(model, batch, [site], task.objective, alpha=alpha, resume=streams[layer])
            integrals[site] = integrals[site] + found.contributions()[site]
    return values, {site: integral / method.steps for site, integral in integrals.items()}
