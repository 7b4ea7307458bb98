"""Controls: random neurons that resemble the chosen ones in all but their role, and a constant shift of the answers."""

import random
from collections.abc import Sequence

import numpy as np
import torch
from scipy import optimize, special
from torch import Tensor

from workbench.causal.activations import moments
from workbench.causal.units import Neuron
from workbench.core import runner
from workbench.core.tensors import to_numpy
from workbench.measure.margins import MarginTask

_RIDGE = 0.01  # keeps the offset of a token that is always right, or always wrong, finite
_NEIGHBOURS = 16  # a control neuron is drawn from this many neurons that are nearest in strength

Offsets = dict[tuple[int, ...], float]  # by an answer's first token that differs from its rival's, if it has one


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


def fit_offsets(task: MarginTask) -> Offsets:
    """The constants which, added to the logits of the answers' tokens, make the correct ones likeliest among them all.

    A fit to the margins alone would be told which two answers compete. On decimals it would favour large digits so much
    that the model always said "9".
    """
    answers = sorted({rest[:1] for each in task.tokenized for rest in (each.correct, each.wrong)})
    column = {answer: place for place, answer in enumerate(answers)}
    correct = np.array([column[each.correct[:1]] for each in task.tokenized])
    logits = _answer_logits(task, answers)

    def loss(offsets: np.ndarray) -> tuple[float, np.ndarray]:
        log_probs = special.log_softmax(logits + offsets, axis=1)
        slope = np.exp(log_probs).sum(0) - np.bincount(correct, minlength=len(answers)) + _RIDGE * offsets
        return _RIDGE * offsets @ offsets / 2 - log_probs[np.arange(len(correct)), correct].sum(), slope

    fitted = optimize.minimize(loss, np.zeros(len(answers)), jac=True, method="L-BFGS-B").x
    return dict(zip(answers, fitted.tolist(), strict=True))


def with_offsets(task: MarginTask, margins: np.ndarray, offsets: Offsets) -> np.ndarray:
    shifts = [offsets.get(each.correct[:1], 0) - offsets.get(each.wrong[:1], 0) for each in task.tokenized]
    return margins + np.array(shifts)


def _answer_logits(task: MarginTask, answers: Sequence[tuple[int, ...]]) -> np.ndarray:
    """[case, answer]. The empty answer, which ends where the other goes on, pools the tokens that end a word."""
    model, found = task.model, np.empty((len(task), len(answers)))
    for batch in task.batches("Fitting offsets"):
        logits = runner.logits(model, runner.forward(model, batch)[batch.last])
        columns = [logits[:, list(answer or model.encoder.word_boundaries)].logsumexp(1) for answer in answers]
        found[batch.rows] = to_numpy(torch.stack(columns, dim=1))
    return found
