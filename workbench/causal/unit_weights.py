"""The weights that belong to a unit: scaling them scales the unit."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench.causal.units import Unit, count_units
from workbench.model.families import input_axis
from workbench.model.model import Model
from workbench.model.sites import find_site, site_kind, site_module
from workbench.model.structure import Kind
from workbench.support.errors import WorkbenchError


def _unit_axes(model: Model, site: str) -> dict[str, tuple[int, ...]]:
    """The names of the site's weights in its module, each with the axes that run over the units, in order."""
    kind, side = site_kind(site), find_site(model, site).side
    if kind == Kind.ROUTER:
        router = site_module(model, site)
        return {name: (0,) for name in ("weight", "bias") if getattr(router, name, None) is not None}
    if kind == Kind.EXPERTS:
        experts = site_module(model, site)
        return {name: (0,) for name in ("down_proj", "down_proj_bias") if hasattr(experts, name)}
    if side == "neurons":  # of experts, whose weights are stacked
        neuron_axis = 1 if site_module(model, site).is_transposed else 2
        return {"down_proj": (0, neuron_axis)}
    if side == "input":
        return {"weight": (input_axis(site_module(model, site)),)}
    return {}


def _to_front(weight: Tensor, axes: tuple[int, ...]) -> Tensor:
    """A view with those axes first."""
    return weight.movedim(axes, tuple(range(len(axes))))


def output_weights(model: Model, site: str) -> Tensor:
    """[unit, dimension, d_model]: what the units of a site write. For a router score, it is what the score reads.

    A neuron has one dimension, and an expert has one for all of its weights. Offloaded weights are fetched.
    """
    axes_by_name = _unit_axes(model, site)
    if not axes_by_name:
        raise WorkbenchError(f"The units of {site!r} have no weights of their own. Change them with wb.ablate.")
    name, axes = next(iter(axes_by_name.items()))  # any second one is a bias
    module = site_module(model, site)
    with align_module_device(module):
        weight: Tensor = getattr(module, name).detach()
    if not weight.is_floating_point():
        raise WorkbenchError("This needs the weights, which are quantised. Load the model unquantised.")
    n_units, *unit_shape = find_site(model, site).shape or ()
    return _to_front(weight, axes).reshape(n_units, math.prod(unit_shape), -1)


def scaled_weights(model: Model, scales: Iterable[tuple[Unit, float]]) -> dict[str, Tensor]:
    """By name, new weights with which the stock model computes what it does with each unit scaled."""
    factors_by_site: dict[str, Tensor] = {}
    for unit, scale in scales:
        if unit.site not in factors_by_site:
            factors_by_site[unit.site] = torch.ones(count_units(model, unit.site))
        factors_by_site[unit.site][unit.index] = scale

    new_weights: dict[str, Tensor] = {}
    for site, factors in factors_by_site.items():
        output_weights(model, site)  # refuses quantised weights, and units that have none
        module = site_module(model, site)
        is_normed = site_kind(site) == Kind.EXPERTS and module.has_post_expert_norm
        for name, axes in _unit_axes(model, site).items():
            if is_normed:
                raise WorkbenchError(f"{site!r} cannot be baked, as it is normed. Use applied().")
            _scale_in_place(copy_weight(model, module, name, new_weights), axes, factors)
    return new_weights


def copy_weight(model: Model, module: nn.Module, name: str, copies: dict[str, Tensor]) -> Tensor:
    """A copy of a module's weight, for baking. It is kept in `copies` by its path, and made only once."""
    weight = getattr(module, name)
    paths = [path for path, other in model.hf.named_parameters(remove_duplicate=False) if other is weight]
    if len(paths) != 1:
        raise WorkbenchError(f"This edit cannot be baked, as {model.name} shares the weights. Use applied().")
    if not weight.is_floating_point():
        raise WorkbenchError("Baking needs the weights, which are quantised. Load the model unquantised.")
    if paths[0] not in copies:
        copies[paths[0]] = weight.detach().clone()
    return copies[paths[0]]


def add_to_output_weights(model: Model, neuron: Unit, change: Tensor, copies: dict[str, Tensor]) -> None:
    """Adds [d_model] to what a neuron writes, in the `copies` of the weights."""
    ((name, axes),) = _unit_axes(model, neuron.site).items()
    by_neuron = _to_front(copy_weight(model, site_module(model, neuron.site), name, copies), axes)
    place = np.unravel_index(neuron.index, by_neuron.shape[:-1])  # in a layer of experts, (expert, neuron)
    by_neuron[place] += change.to(by_neuron.device)


def _scale_in_place(weight: Tensor, axes: tuple[int, ...], factors: Tensor) -> None:
    """`factors` is [unit]. A head spans several entries of the axes, which all get its factor."""
    units_first = _to_front(weight, axes)
    sizes = units_first.shape[: len(axes)]
    by_entry = factors.repeat_interleave(sizes.numel() // len(factors)).to(weight.device)
    other_axes = (1,) * (weight.ndim - len(axes))
    units_first *= by_entry.view(*sizes, *other_axes)
