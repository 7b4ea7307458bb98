"""Random neurons that resemble the chosen ones in everything but their role."""

import random
from collections.abc import Sequence

from torch import Tensor

from workbench.causal.activations import moments
from workbench.causal.units import Neuron
from workbench.measure.margins import MarginTask

_NEIGHBOURS = 16  # a control neuron is drawn from this many neurons that are nearest in strength


def output_strengths(task: MarginTask, neurons: Sequence[Neuron]) -> dict[int, Tensor]:
    """For the neurons' layers, how strongly each neuron writes: RMS activation on the cases × its output's norm."""
    layers = {neuron.site: neuron.layer for neuron in neurons}
    squares = moments(task.model, task.sequences, list(layers), power=2)
    return {
        layer: squares[site].sqrt() * task.model.anatomy.output_weights(layer).float().norm(dim=1).cpu()
        for site, layer in layers.items()
    }


def matched(neurons: Sequence[Neuron], strengths: dict[int, Tensor], rng: random.Random) -> list[Neuron]:
    """Draw a distinct control for each neuron, from its layer and of similar strength, while the layer has any left."""
    taken = set(neurons)
    stand_ins = []
    for neuron in neurons:
        size = strengths[neuron.layer].clamp(min=1e-12).log()
        nearest = (size - size[neuron.index]).abs().argsort(stable=True)[: _NEIGHBOURS + len(taken)]
        free = [other for index in nearest.tolist() if (other := Neuron(neuron.layer, index)) not in taken]
        if free:
            stand_ins.append(rng.choice(free[:_NEIGHBOURS]))
            taken.add(stand_ins[-1])
    return stand_ins


def total_strength(neurons: Sequence[Neuron], strengths: dict[int, Tensor]) -> float:
    return sum(float(strengths[neuron.layer][neuron.index]) for neuron in neurons)
