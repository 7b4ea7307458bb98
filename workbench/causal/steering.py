"""Adding a direction to activations, or removing one."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from workbench.core.hooks import editing
from workbench.core.positions import Positions, TokenLayout
from workbench.core.sites import check_sites
from workbench.loading.model import Model, check_model
from workbench.support.errors import WorkbenchError, check_number


def steer(
    model: Model, sites: str | Iterable[str], direction: Any, *, strength: float = 1.0, positions: Positions = "all"
) -> AbstractContextManager[None]:
    """Add `strength` × `direction` at some sites inside a `with` block. The direction is not normalised.

    with wb.steer(model, "blocks.9.hook_resid_post", happy.mean(0) - sad.mean(0), strength=2):
        wb.generate(model, "Today I feel")
    """
    check_model(model)
    vector, strength = _vector(direction), check_number("strength", strength)

    def add(value: Tensor, layout: TokenLayout) -> Tensor:
        return value + (strength * _fitted(vector, value)).to(value.dtype)

    return editing(model, dict.fromkeys(check_sites(model, sites), add), positions)


def project_out(
    model: Model, sites: str | Iterable[str], direction: Any, *, positions: Positions = "all"
) -> AbstractContextManager[None]:
    """Remove the component along `direction` at some sites inside a `with` block."""
    check_model(model)
    vector = _vector(direction)
    if not vector.any():
        raise WorkbenchError("The direction is all zeros, so there is nothing to project out. Give another.")

    def remove(value: Tensor, layout: TokenLayout) -> Tensor:
        along = _fitted(vector, value)
        along = along / along.norm()
        return value - (value.float() * along).sum(tuple(range(-along.ndim, 0)), keepdim=True) * along

    return editing(model, dict.fromkeys(check_sites(model, sites), remove), positions)


def _vector(direction: Any) -> Tensor:
    """A tensor stays the caller's own, so that each pass follows it while it is trained."""
    try:
        vector = torch.as_tensor(direction)
    except (TypeError, ValueError, RuntimeError) as error:
        raise WorkbenchError(f"The direction must be a tensor or an array, not {direction!r:.80}.") from error
    if not vector.isfinite().all():
        raise WorkbenchError("The direction holds NaN or infinity. Give finite numbers.")
    return vector


def _fitted(vector: Tensor, value: Tensor) -> Tensor:
    shape = value.shape[2:] or value.shape[-1:]
    if vector.squeeze().shape != torch.Size(size for size in shape if size > 1):
        raise WorkbenchError(f"The direction has shape {tuple(vector.shape)}, but this site needs {tuple(shape)}.")
    return vector.reshape(shape).to(value.device, torch.float32)
