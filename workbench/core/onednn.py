"""Float32 matrix products through oneDNN, which with AVX-512 can beat the BLAS that `F.linear` calls."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 alone, the BLAS is faster
_MIN_WEIGHTS = 1 << 16  # on smaller matrices, setting up costs more than it saves


def _product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")
    return product


class _Linear(torch.autograd.Function):
    """It keeps its input only if the weight needs a gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[1] else None)
        return _product(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight, x), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grad.reshape(-1, grad.shape[-1])
        return (
            _product(grad, weight.t(), None) if wanted[0] else None,
            _product(rows.t(), x.reshape(len(rows), -1).t(), None) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )


class _OneDnn(TorchFunctionMode):
    def __init__(self, train: bool) -> None:
        super().__init__()
        self.train = train

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if (func is F.linear or func is torch.addmm) and len(args) == 3 and not kwargs:
            x, weight, bias = args if func is F.linear else (args[1], args[2].t(), args[0])  # GPT-2 calls addmm
            if _suits(x, weight, bias):
                if not self.train:
                    weight, bias = weight.detach(), None if bias is None else bias.detach()
                return _Linear.apply(x, weight, bias)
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


def onednn_matmuls(device: torch.device, train: bool = False) -> AbstractContextManager[Any]:
    """Within the block, and in this thread only, products use oneDNN where it applies.

    Unless `train`, weights get no gradient, which saves keeping every product's input.
    """
    usable = (
        device.type == "cpu"
        and HAS_AVX512
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not torch.is_autocast_enabled("cpu")
    )
    return _OneDnn(train) if usable else nullcontext()


def cross_products(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b in float32: for [token, i] and [token, j], the [i, j] sums of products over tokens."""
    with onednn_matmuls(a.device):
        return F.linear(a.float().T, b.to(a.device).float().T, None)
