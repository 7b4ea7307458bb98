"""The weights that belong to a unit: scaling them scales the unit."""

from collections.abc import Iterable

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.causal.units import Unit, count_units
from workbench.core.anatomy import input_axis
from workbench.core.precision import float32_head
from workbench.core.sites import find_site, site_kind
from workbench.core.structure import EXPERTS, MLP_OUT, NEURONS, ROUTER
from workbench.core.tensors import check_finite
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError


def _axes(model: Model, site: str) -> dict[str, tuple[int, ...]]:
    """The names of the site's weights in its module, each with the axes that run over the units, in order."""
    module, side = find_site(model, site)[:2]
    if site_kind(site) == ROUTER:
        return {name: (0,) for name in ("weight", "bias") if getattr(module, name, None) is not None}
    if site_kind(site) == EXPERTS:
        return {name: (0,) for name in ("down_proj", "down_proj_bias") if hasattr(module, name)}
    if side == "neurons":
        return {"down_proj": (0, 1 if module.is_transposed else 2)}
    return {"weight": (input_axis(module),)} if side == "input" else {}


def _to_front(weight: Tensor, axes: tuple[int, ...]) -> Tensor:
    return weight.movedim(axes, tuple(range(len(axes))))


def output_weights(model: Model, site: str) -> Tensor:
    """[unit, dimension, d_model]: what the units of a site write. For a router score, it is what the score reads.

    A neuron has one dimension, and an expert has one for all of its weights. Offloaded weights are fetched.
    """
    module, _, shape = find_site(model, site)[:3]
    assert shape is not None
    if not (axes := _axes(model, site)):
        raise WorkbenchError(f"The units of {site!r} have no weights of their own. Change them with wb.ablate.")
    name = next(iter(axes))
    with align_module_device(module):
        weight: Tensor = getattr(module, name).detach()
    if not weight.is_floating_point():
        raise WorkbenchError("This needs the weights, which are quantised. Load the model unquantised.")
    return _to_front(weight, axes[name]).reshape(shape[0], torch.Size(shape[1:]).numel(), -1)


def scaled_weights(model: Model, scales: Iterable[tuple[Unit, float]]) -> dict[str, Tensor]:
    """By name, new weights with which the stock model computes what it does with each unit scaled."""
    factors: dict[str, Tensor] = {}
    for unit, scale in scales:
        factors.setdefault(unit.site, torch.ones(count_units(model, unit.site)))[unit.index] = scale
    found: dict[str, Tensor] = {}
    for site, factor in factors.items():
        module, _ = find_site(model, site).module, output_weights(model, site)  # which refuses quantised weights
        for name, axes in _axes(model, site).items():
            weight = getattr(module, name)
            paths = [path for path, own in model.hf.named_parameters(remove_duplicate=False) if own is weight]
            if len(paths) != 1 or (site_kind(site) == EXPERTS and module.has_post_expert_norm):
                raise WorkbenchError(f"{site!r} cannot be baked, as it is shared or normed. Use applied().")
            front = _to_front(found.setdefault(paths[0], weight.detach().clone()), axes)
            sizes = front.shape[: len(axes)]
            spread = factor.repeat_interleave(sizes.numel() // len(factor)).to(front.device)
            front *= spread.view(*sizes, *[1] * (front.ndim - len(axes)))
    return found


def direct_logits(model: Model, neuron: Unit, sign: int) -> Tensor:
    """[vocabulary]: how a neuron's output moves the logits directly, up to scale."""
    places, head = model.structure.places[neuron.layer], model.hf.get_output_embeddings()
    if model.structure.readout is None or MLP_OUT not in places:
        raise WorkbenchError(
            f"In {model.name}, a neuron's output does not reach the logits by a plain sum and a norm, so what it "
            "promotes cannot be read from the weights. wb.atlas and wb.attribute still work."
        )
    written = sign * output_weights(model, neuron.site)[neuron.index]
    normed = not places[NEURONS].path.startswith(out := places[MLP_OUT].path)  # Gemma norms an MLP's output
    states = torch.cat([torch.zeros_like(written), written])[None]  # the image of zero is all the biases
    with torch.no_grad(), float32_head(head):
        for module in (*map(model.hf.get_submodule, [out] * normed + model.structure.readout), head):
            states = module.forward(states)  # not a call, which would run the user's hooks
    moved = states[0, 1].float() - states[0, 0].float()
    return check_finite(moved) - moved.mean()
