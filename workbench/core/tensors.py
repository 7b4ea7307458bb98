"""Helpers on torch: checks, conversion to NumPy, and replacing torch functions for one block."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.support.errors import WorkbenchError


class Intercept(TorchFunctionMode):
    """Within its `with` block, and in this thread only, a call of each torch function goes to its replacement.

    A replacement can call the function itself, as the interception is off while it runs.
    """

    def __init__(self, replacements: Mapping[Any, Callable[..., Any]]) -> None:
        super().__init__()
        self.replacements = replacements

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:
        return self.replacements.get(func, func)(*args, **kwargs or {})


def check_gradients(hf: nn.Module) -> None:
    if torch.is_inference_mode_enabled():
        raise WorkbenchError("This study needs gradients. Call it outside torch.inference_mode(); no_grad is fine.")
    if any(weight.is_inference() for weight in hf.parameters()):
        raise WorkbenchError(
            "The model was built under torch.inference_mode(), so it gives no gradients. Load it outside."
        )


class NotFinite(WorkbenchError):
    pass


def check_finite(values: Tensor) -> Tensor:
    # A sum is finite only if all its terms are, and it is several times quicker to take.
    if not values.detach().sum().isfinite() and not values.isfinite().all():
        raise NotFinite(
            "The model gave NaN or infinity. Check its weights, use a gentler edit, or load it in bfloat16 or float32."
        )
    return values


def differ(one: Tensor, other: Tensor, dtype: torch.dtype | None = None) -> bool:
    """Whether two results differ by more than rounding in `dtype` explains. NaN differs from nothing."""
    backend: Any = torch.backends.cuda if other.is_cuda else torch.backends.mkldnn
    exact = (dtype or other.dtype).itemsize >= 4 and backend.matmul.fp32_precision in ("ieee", "none")
    one, other = one.detach().float().cpu(), other.detach().float().cpu()
    return one.shape != other.shape or bool((one - other).norm() > (1e-3 if exact else 0.1) * other.norm())


def to_numpy(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
