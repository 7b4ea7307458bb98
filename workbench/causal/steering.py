"""Adding a direction to activations, or removing one."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from workbench.hooks.layout import TokenLayout
from workbench.hooks.positions import Positions
from workbench.model.hooking import editing
from workbench.model.model import Model, check_model
from workbench.model.sites import check_sites
from workbench.support.errors import WorkbenchError, check_number


def steer(
    model: Model, sites: str | Iterable[str], direction: Any, *, strength: float = 1.0, positions: Positions = "all"
) -> AbstractContextManager[None]:
    """Return a `with` block inside which `strength` × `direction` is added at some sites. The direction is not
    normalised.

        with wb.steer(model, "blocks.9.hook_resid_post", happy.mean(0) - sad.mean(0), strength=2):
            wb.generate(model, "Today I feel")

    `positions` is "all", "prompt", "generated", token numbers, or text from the prompt, such as "feel", which chooses
    the tokens that overlap it.
    """
    check_model(model)
    vector = _check_direction(direction)
    strength = check_number("strength", strength)

    def add(value: Tensor, layout: TokenLayout) -> Tensor:
        return value + (strength * _fitted(vector, value)).to(value.dtype)

    return editing(model, dict.fromkeys(check_sites(model, sites), add), positions)


def project_out(
    model: Model, sites: str | Iterable[str], direction: Any, *, positions: Positions = "all"
) -> AbstractContextManager[None]:
    """Return a `with` block inside which the component along `direction` is removed at some sites."""
    check_model(model)
    vector = _check_direction(direction)
    if not vector.any():
        raise WorkbenchError("The direction is all zeros, so there is nothing to project out. Give another.")

    def remove(value: Tensor, layout: TokenLayout) -> Tensor:
        fitted = _fitted(vector, value)
        unit_vector = fitted / fitted.norm()
        site_axes = tuple(range(-unit_vector.ndim, 0))  # two for the heads' site
        component = (value.float() * unit_vector).sum(site_axes, keepdim=True)
        return value - component * unit_vector

    return editing(model, dict.fromkeys(check_sites(model, sites), remove), positions)


def _check_direction(direction: Any) -> Tensor:
    """A tensor stays the caller's own, so that each pass follows it while it is trained."""
    try:
        vector = torch.as_tensor(direction)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"The direction must be a tensor or an array, not {direction!r:.80}.") from error
    if not vector.isfinite().all():
        raise WorkbenchError("The direction holds NaN or infinity. Give finite numbers.")
    return vector


def _fitted(vector: Tensor, value: Tensor) -> Tensor:
    """The direction in float32, with the shape of one token's activation, on its device."""
    shape = value.shape[2:] or value.shape[-1:]
    if vector.squeeze().shape != torch.Size(size for size in shape if size > 1):
        raise WorkbenchError(f"The direction has shape {tuple(vector.shape)}, but this site needs {tuple(shape)}.")
    return vector.reshape(shape).to(value.device, torch.float32)
