"""Meeting a budget of parameters: some candidate shapes, each of which prunes other axes, and the choice among them.

A short refit finds the likeliest rival to removing neurons alone. It underrates neurons, which gain most from a long
refit, so those two are then built in full. The rival is taken only if it is clearly better.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy import stats

from workbench import Model, WorkbenchError
from workbench.studies.pruning.shapes import ALIGNED_FROM, AXES, MULTIPLE, Shape, aligned, current_shape, nearest_shape
from workbench.studies.pruning.surgery import Kept, count_parameters
from workbench.toolkit import Anatomy, MarginTask, Tokens, divergences, progress

_MIXES = [
    ("mlp",),
    ("heads",),
    ("channels",),
    ("layers",),
    ("mlp", "heads"),
    ("mlp", "channels"),
    ("mlp", "layers"),
    ("mlp", "heads", "channels"),
    ("mlp", "heads", "channels", "layers"),
]
_SHARES = [percent / 100 for percent in range(1, 96)]
_NARROWEST = 0.9  # the least share of a shape's channels that rounding may leave
_JUDGING_PARTS = 8
_LEVEL = 0.01  # of the one-sided, paired t test by which a rival must win


class ShapeTrial(NamedTuple):
    """A shape that was built and measured."""

    shape: Shape
    parameters: int
    loss: float  # KL from the original on text that was set aside; with cases, the logistic loss of their margins
    full: bool  # whether it was refitted in full


class Built(NamedTuple):
    """A pruned model, and what it kept of the original."""

    model: Model
    kept: Kept


def candidates(model: Model, budget: int) -> list[Shape]:
    """For each mix of axes, the largest shape within the budget that removes the same fraction of each axis."""
    if budget >= model.n_parameters:
        raise WorkbenchError(f"max_parameters is {budget:,}, and the model has only {model.n_parameters:,}. Lower it.")
    shapes = []
    for axes in _MIXES:
        shape = _largest_within(model, axes, budget)
        if shape is not None and shape not in shapes:
            shapes.append(shape)
    if not shapes:
        smallest = [_without_share(Anatomy(model.hf), axes, _SHARES[-1]) for axes in _MIXES]
        fewest = min(count_parameters(model, shape) for shape in smallest if shape is not None)
        raise WorkbenchError(f"No shape of this model has as few as {budget:,} parameters. Allow {fewest:,} or more.")
    return shapes


def _largest_within(model: Model, axes: tuple[str, ...], budget: int) -> Shape | None:
    for shape in _ever_smaller(Anatomy(model.hf), axes):
        if count_parameters(model, shape) <= budget:
            return _with_more_neurons(model, shape, budget) if "mlp" in axes else shape
    return None


def _ever_smaller(anatomy: Anatomy, axes: tuple[str, ...]) -> Iterator[Shape]:
    """The shapes that growing shares of these axes leave, each once."""
    seen = set()
    for share in _SHARES:
        shape = _without_share(anatomy, axes, share)
        if shape is not None and shape not in seen:
            seen.add(shape)
            yield shape


def _without_share(anatomy: Anatomy, axes: tuple[str, ...], share: float) -> Shape | None:
    """The valid shape that comes nearest to removing one share of each of these axes."""
    full = current_shape(anatomy)
    sizes = {axis: getattr(full, axis) for axis in AXES}
    for axis in axes:
        sizes[axis] = max(round(sizes[axis] * (1 - share)), 1)
    shape = nearest_shape(anatomy, sizes)
    if shape is None or shape.channels == full.channels:
        return shape
    # GGUF needs the channels in blocks too. A shape keeps its own width if the family allows no such width near it.
    for channels in range(aligned(shape.channels), ALIGNED_FROM - 1, -MULTIPLE):
        rounded = nearest_shape(anatomy, sizes | {"heads": shape.heads, "channels": channels})
        if rounded is not None and (rounded.heads, rounded.channels) == (shape.heads, channels):
            return rounded if channels >= _NARROWEST * shape.channels else shape
    return shape


def _with_more_neurons(model: Model, shape: Shape, budget: int) -> Shape:
    """The other axes shrink in large steps, so spend what is left of the budget on neurons."""
    width = shape.mlp
    if width > 1:
        used = count_parameters(model, shape)
        per_neuron = used - count_parameters(model, shape._replace(mlp=width - 1))
        width += (budget - used) // per_neuron
    return shape._replace(mlp=aligned(width) if width < model.d_mlp else model.d_mlp)


def choose_shape(
    model: Model,
    shapes: list[Shape],
    build: Callable[[Shape, list[Tokens]], Built],
    *,
    short_text: list[Tokens],
    full_text: list[Tokens],
    judged_on: MarginTask | list[Tokens],
) -> tuple[list[ShapeTrial], Built]:
    """The trials, with the chosen one first, and that one's model. `build` refits a shape on one of the two texts."""

    def trial(shape: Shape, losses: np.ndarray, *, full: bool) -> ShapeTrial:
        return ShapeTrial(shape, count_parameters(model, shape), float(losses.mean()), full)

    whole = current_shape(Anatomy(model.hf))
    neurons_alone = next((shape for shape in shapes if shape._replace(mlp=whole.mlp) == whole), None)
    rival_shapes = [shape for shape in shapes if shape != neurons_alone]
    short_trials = []
    with progress("Trying shapes", len(rival_shapes), "shape") as bar:
        for shape in rival_shapes:
            losses = _losses(model, build(shape, short_text).model, judged_on)
            short_trials.append(trial(shape, losses, full=False))
            bar.update()
    likeliest, *others = sorted(short_trials, key=lambda short_trial: short_trial.loss)

    rival = build(likeliest.shape, full_text)
    rival_losses = _losses(model, rival.model, judged_on)
    rival_trial = trial(likeliest.shape, rival_losses, full=True)
    if neurons_alone is None:
        return [rival_trial, *others], rival

    plain = build(neurons_alone, full_text)
    plain_losses = _losses(model, plain.model, judged_on)
    plain_trial = trial(neurons_alone, plain_losses, full=True)
    if len(plain_losses) > 1 and stats.ttest_rel(rival_losses, plain_losses, alternative="less").pvalue < _LEVEL:
        return [rival_trial, plain_trial, *others], rival
    return [plain_trial, rival_trial, *others], plain


def _losses(model: Model, pruned: Model, judged_on: MarginTask | list[Tokens]) -> np.ndarray:
    """For each case, or each part of the text."""
    if isinstance(judged_on, MarginTask):
        losses = np.logaddexp(0, -MarginTask(pruned, judged_on.cases).values())
    else:
        losses = np.zeros(min(_JUDGING_PARTS, len(judged_on)))
        for part in range(len(losses)):
            _, of_pruned = divergences([model, pruned], judged_on[part::_JUDGING_PARTS], "Judging")
            losses[part] = of_pruned.kl
    return np.nan_to_num(losses, nan=np.inf)
