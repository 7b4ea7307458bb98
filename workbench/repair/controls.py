"""Controls: random neurons that resemble the chosen ones in all but their role, and a constant shift of the answers."""

import random
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special
from torch import Tensor

from workbench.causal.activations import moments
from workbench.causal.units import Neuron
from workbench.measure.margins import MarginTask

_RIDGE = 0.01  # keeps the offset of a token that is always right, or always wrong, finite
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


def with_offsets(fitted_on: MarginTask, margins: np.ndarray, task: MarginTask, others: np.ndarray) -> np.ndarray:
    """The margins `others` of a task, after a constant is added to the logit of each answer's token.

    The constants minimise the logistic loss of `margins`, which are those of `fitted_on`. They read no prompt.
    """
    numbers: dict[tuple[int, ...], int] = {}
    fitted, tested = (
        np.array(
            [
                [numbers.setdefault(rest[:1], len(numbers)) for rest in (each.correct, each.wrong)]
                for each in own.tokenized
            ]
        )
        for own in (fitted_on, task)
    )

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        shifted = margins + offsets[fitted[:, 0]] - offsets[fitted[:, 1]]
        pulls = np.outer(special.expit(-shifted), [-1, 1]).ravel()
        slope = np.bincount(fitted.ravel(), pulls, len(offsets)) + _RIDGE * offsets
        return np.logaddexp(0, -shifted).sum() + _RIDGE * offsets @ offsets / 2, slope

    offsets = optimize.minimize(loss, np.zeros(len(numbers)), jac=True, method="L-BFGS-B").x
    return np.asarray(others + offsets[tested[:, 0]] - offsets[tested[:, 1]])
