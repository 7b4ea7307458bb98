"""The edits that can be trained, each at its start, where it changes nothing."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench import Model, Neuron
from workbench.studies.repair.lessons import Learner
from workbench.studies.repair.material import Material
from workbench.toolkit import (
    Adapter,
    Kind,
    MarginTask,
    NewWeights,
    Vector,
    layers_with,
    site_name,
    token_activations,
)

# Each is how far one step moves a layer's output, as a share of that output's typical entry.
WEIGHTS_RATE, VECTOR_RATE = 0.08, 0.08
RANK, LORA_RATE = 8, 1e-3
_TYPICAL_CASES, _TYPICAL_WINDOWS = 16, 2


def neuron_learner(model: Model, material: Material, neurons: Sequence[Neuron]) -> Learner:
    """New output weights. A quiet neuron's weights move faster, so that every neuron has the same chance to act."""
    layers = {neuron.site: neuron.layer for neuron in neurons}
    routers = {site: site_name(layer, Kind.EXPERTS) for site, layer in layers.items() if model.layers[layer].experts}
    outputs = [Kind.OUTPUT_OF + site for site in layers]
    typical = _typical_activations(model, material, [*layers, *routers.values(), *outputs])
    for site, router in routers.items():  # an expert's neurons act only as strongly as it is routed to
        expert_size = typical[site].shape[1] // typical[router].shape[1]
        typical[site] = typical[site] * typical[router].repeat_interleave(expert_size, dim=1)
    speeds = []
    for neuron in neurons:
        output_size = typical[Kind.OUTPUT_OF + neuron.site].abs().median()
        strength = _root_mean_square(typical[neuron.site][:, neuron.index])
        # A neuron that is silent here may be loud elsewhere, so it moves no faster than one of its layer's average.
        speeds.append(output_size / strength.clamp(min=max(float(_root_mean_square(typical[neuron.site])), 1e-12)))
    speed = torch.stack(speeds)[:, None].to(model.device)
    steps = torch.zeros(len(neurons), model.d_model, device=model.device, requires_grad=True)
    return Learner(
        weights={"steps": steps},
        make_edit=lambda: NewWeights.of(neurons, steps * speed),
        layer=min(neuron.layer for neuron in neurons),
        rate=WEIGHTS_RATE / len(neurons) ** 0.5,
    )


def vector_learner(model: Model, material: Material) -> Learner:
    """One vector, which the MLP of the middle layer adds to the residual stream at every token."""
    layers = layers_with(model, Kind.NEURONS)
    layer = layers[(len(layers) - 1) // 2]
    site = site_name(layer, Kind.NEURONS)
    (output,) = _typical_activations(model, material, [Kind.OUTPUT_OF + site]).values()
    weights = {site: torch.zeros(model.d_model, device=model.device, requires_grad=True)}
    return Learner(weights, lambda: Vector(weights), layer, rate=VECTOR_RATE * float(output.abs().median()))


def lora_learner(model: Model, material: Material) -> Learner:
    """Low-rank adapters on every linear map of every block. As in peft, alpha is twice the rank."""
    weights = Adapter.untrained(model, RANK, material.seed).tensors

    def make_edit() -> Adapter:
        return Adapter({name: 2 * weight if name.endswith(".B") else weight for name, weight in weights.items()})

    return Learner(weights, make_edit, layer=0, rate=LORA_RATE)


def _typical_activations(model: Model, material: Material, sites: list[str]) -> dict[str, Tensor]:
    """By site, [token, ...] on a few search cases and some of the guard text."""
    cases = material.split.search
    spread = cases[:: max(len(cases) // _TYPICAL_CASES, 1)][:_TYPICAL_CASES]
    sequences = [*MarginTask(model, spread).sequences, *material.guard_text[:_TYPICAL_WINDOWS]]
    parts: dict[str, list[Tensor]] = {site: [] for site in sites}
    for site, by_token in token_activations(model, sequences, sites):
        parts[site].append(by_token.cpu())
    return {site: torch.cat(by_batch) for site, by_batch in parts.items()}


def _root_mean_square(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
