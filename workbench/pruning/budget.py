"""Candidate shapes for a parameter budget. Each one prunes a different mix of axes."""

from workbench.loading.model import Model
from workbench.pruning.shapes import ALIGNED_FROM, AXES, MULTIPLE, Shape, aligned, current_shape, nearest_shape
from workbench.pruning.surgery import parameters
from workbench.support.errors import WorkbenchError

MIXES = [*((axis,) for axis in AXES), *(("mlp", axis) for axis in AXES[1:]), AXES[:3], AXES]
_SHARES = [step / 100 for step in range(1, 96)]
_NARROWEST = 0.9  # the least share of a shape's channels that rounding may leave


def candidates(model: Model, budget: int) -> list[Shape]:
    """For each mix of axes, the largest shape within the budget that removes the same fraction of each axis."""
    if budget >= model.n_parameters:
        raise WorkbenchError(f"max_parameters is {budget:,}, and the model has only {model.n_parameters:,}. Lower it.")
    found = [shape for axes in MIXES if (shape := _largest(model, axes, budget))]
    if not found:
        least = min(parameters(model, shape) for axes in MIXES if (shape := _cut(model, axes, _SHARES[-1])))
        raise WorkbenchError(f"No shape of this model has as few as {budget:,} parameters. Allow {least:,} or more.")
    return list(dict.fromkeys(found))


def _cut(model: Model, axes: tuple[str, ...], share: float) -> Shape | None:
    full = current_shape(model.anatomy)
    sizes = {axis: max(round(getattr(full, axis) * (1 - share * (axis in axes))), 1) for axis in AXES}
    shape = nearest_shape(model.anatomy, sizes)
    if shape is None or shape.channels == full.channels:
        return shape
    # GGUF needs the channels in blocks too. A shape keeps its own width if the family allows no such width near it.
    for channels in range(aligned(shape.channels), ALIGNED_FROM - 1, -MULTIPLE):
        other = nearest_shape(model.anatomy, sizes | {"heads": shape.heads, "channels": channels})
        if other and (other.heads, other.channels) == (shape.heads, channels):
            return other if channels >= _NARROWEST * shape.channels else shape
    return shape


def _largest(model: Model, axes: tuple[str, ...], budget: int) -> Shape | None:
    shapes = dict.fromkeys(filter(None, (_cut(model, axes, share) for share in _SHARES)))
    shape = next((shape for shape in shapes if parameters(model, shape) <= budget), None)
    if shape is None or "mlp" not in axes:
        return shape
    # The other axes shrink in large steps, so spend what is left of the budget on neurons.
    used = parameters(model, shape)
    each = used - parameters(model, shape._replace(mlp=shape.mlp - 1)) if shape.mlp > 1 else budget
    width = min(shape.mlp + (budget - used) // each, model.d_mlp)
    return shape._replace(mlp=aligned(width) if width < model.d_mlp else width)
