"""Choosing among the shapes that meet a budget.

A short refit finds the likeliest rival to removing neurons alone. It underrates neurons, which gain most from a long
refit, so those two are then built in full. The rival is taken only if it is clearly better.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import stats

from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast
from workbench.loading.model import Model
from workbench.measure.divergence import divergences
from workbench.measure.margins import MarginTask
from workbench.pruning.shapes import Shape, current_shape
from workbench.pruning.surgery import Kept, parameters
from workbench.support.progress import progress

_PARTS = 8  # of the judging text
_LEVEL = 0.01  # of the one-sided, paired t test by which a rival must win

Build = Callable[[Shape, list[Tokens]], tuple[Model, Kept]]


class Trial(NamedTuple):
    shape: Shape
    parameters: int
    loss: float  # KL from the original on text that was set aside; with cases, the logistic loss of their margins
    full: bool  # whether it was refitted in full


def choose_shape(
    model: Model,
    shapes: list[Shape],
    build: Build,
    short: list[Tokens],
    fitted: list[Tokens],
    judging: MarginTask | list[Tokens],
) -> tuple[list[Trial], Model, Kept]:
    """The trials, with the chosen one first, and that one's model."""
    whole = current_shape(model.anatomy)
    neurons_alone = next((shape for shape in shapes if shape._replace(mlp=whole.mlp) == whole), None)
    rivals = [shape for shape in shapes if shape != neurons_alone]
    trials = []
    with progress("Trying shapes", len(rivals), "shape") as bar:
        for shape in rivals:
            loss = _losses(model, build(shape, short)[0], judging).mean()
            trials.append(Trial(shape, parameters(model, shape), float(loss), False))
            bar.update()
    rival, *others = sorted(trials, key=lambda trial: trial.loss)

    pruned, kept = build(rival.shape, fitted)
    rival_losses = _losses(model, pruned, judging)
    rival = rival._replace(loss=float(rival_losses.mean()), full=True)
    if neurons_alone is None:
        return [rival, *others], pruned, kept
    narrow, narrow_kept = build(neurons_alone, fitted)
    losses = _losses(model, narrow, judging)
    plain = Trial(neurons_alone, parameters(model, neurons_alone), float(losses.mean()), True)
    if len(losses) > 1 and stats.ttest_rel(rival_losses, losses, alternative="less").pvalue < _LEVEL:
        return [rival, plain, *others], pruned, kept
    return [plain, rival, *others], narrow, narrow_kept


def _losses(model: Model, pruned: Model, judging: MarginTask | list[Tokens]) -> np.ndarray:
    """For each case, or each part of the text."""
    if isinstance(judging, MarginTask):
        losses = np.logaddexp(0, -MarginTask(pruned, judging.cases).values())
    else:
        parts = [judging[start::_PARTS] for start in range(min(_PARTS, len(judging)))]
        losses = np.array([divergences([model, pruned], part, "Judging")[1].kl for part in parts])
    return np.asarray(broadcast(np.nan_to_num(losses, nan=np.inf)))
