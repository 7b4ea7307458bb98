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
from workbench.core.tensors import check_finite, check_gradients
from workbench.loading.model import Model
from workbench.measure.tasks import Task
from workbench.support.errors import WorkbenchError, check_choice

MethodName = Literal["gradient", "relp"]
METHODS = ("gradient", "relp")
DEFAULT_METHOD: MethodName = "gradient"

# A Readout maps a batch's [node, width] final states to the values whose sum is differentiated, such as margins.
Readout = Callable[[Batch, Tensor], Tensor]


@dataclass(frozen=True)
class Method:
    name: MethodName
    freeze_attention: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.name, METHODS)
        if self.freeze_attention and self.name != "relp":
            raise WorkbenchError("freeze_attention belongs to method='relp'. Choose that method, or leave it out.")


class Gradients(NamedTuple):
    """The result of one forward and backward pass. Each dict maps a site to a [node, ...] tensor."""

    values: Tensor  # what the readout gave
    activations: dict[str, Tensor]
    slopes: dict[str, Tensor]  # the gradient of the values' sum
    baseline: Mapping[str, Tensor]
    hidden: Tensor  # the final states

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
    rules: AbstractContextManager[None] | None = None,
    optional: Container[str] = (),
) -> Gradients:
    """One forward and one backward pass. A site's baseline is zero unless it is given, as [node, ...].

    `rules` change the backward pass of the model, but not that of the readout. `optional` sites need not be reached by
    the gradient.
    """
    check_gradients(model.hf)
    real: dict[str, Tensor] = {}
    used: dict[str, Tensor] = {}

    def keep(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
        real[site] = value.detach().flatten(0, 1)
        if not used or not value.requires_grad:  # cut the graph here, as nothing earlier needs a gradient
            value = value.detach().requires_grad_()
        used[site] = value
        return value

    with torch.enable_grad(), hooked(model, {site: partial(keep, site) for site in sites}, reads=True):
        with rules or nullcontext():
            hidden = runner.forward(model, batch, grad=True)
        values = readout(batch, hidden)
        slopes = torch.autograd.grad(values.sum(), [used[site] for site in sites], allow_unused=True)
    reached = {site: slope for site, slope in zip(sites, slopes, strict=True) if slope is not None}
    if any(site not in reached and site not in optional for site in sites):
        raise WorkbenchError(f"No gradient reaches some of these sites in {model.name}. wb.effects needs none.")
    by_node = {site: check_finite(slope).flatten(0, 1) for site, slope in reached.items()}
    return Gradients(values.detach(), real, by_node, baseline or {}, hidden.detach())


def task_gradients(task: Task, batch: Batch, sites: Sequence[str], method: Method) -> Gradients:
    """The gradients of the sum of the batch's objective, by an attribution method's backward rules."""
    rules = relp_rules(task.model, method.freeze_attention) if method.name == "relp" else None
    return gradients(task.model, batch, sites, task.objective, rules=rules)
