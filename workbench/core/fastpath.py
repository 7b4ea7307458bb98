"""Float32 matrix products through oneDNN, which on many CPUs beats the BLAS that `F.linear` calls."""

import platform
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MIN_WEIGHTS = 1 << 16  # on smaller matrices, setting up costs more than it saves


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    """Differentiable in its input only, so that it need not keep the input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return _product(grad, ctx.weight.t(), None), None, None


class _OneDnn(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (func is F.linear or func is torch.addmm) and len(args) == 3 and not kwargs:
            x, weight, bias = args if func is F.linear else (args[1], args[2].t(), args[0])  # GPT-2 calls addmm
            if _suits(x, weight, bias):
                return _Linear.apply(x, weight.detach(), None if bias is None else bias.detach())
        return func(*args, **(kwargs or {}))


def _suits(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(weight) in (Tensor, torch.nn.Parameter)
        and x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and weight.is_cpu
        and weight.ndim == 2
        and weight.numel() >= _MIN_WEIGHTS
        and (bias is None or bias.ndim == 1)
    )


def fast_products(device: torch.device) -> AbstractContextManager[Any]:
    """Within the block, and in this thread only, products use oneDNN where it applies. Weights get no gradient."""
    usable = (
        device.type == "cpu"
        and platform.machine().lower() in ("x86_64", "amd64")
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not torch.is_autocast_enabled("cpu")
    )
    return _OneDnn() if usable else nullcontext()
