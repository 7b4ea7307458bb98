"""Faster float32 matrix products on a CPU, above all through oneDNN, which with AVX-512 can beat the BLAS."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.precision import without_autocast
from workbench.core.tensors import Intercept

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


def _linear(train: bool, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not _suits(input, weight, bias):
        return F.linear(input, weight, bias)
    if not train:
        weight, bias = weight.detach(), None if bias is None else bias.detach()
    return _Linear.apply(input, weight, bias)


def _addmm(train: bool, *args: Tensor, **kwargs: Any) -> Any:
    """GPT-2's layers call addmm(bias, x, weight), with the weight transposed."""
    if len(args) == 3 and not kwargs and _suits(args[1], args[2], args[0]):
        return _linear(train, args[1], args[2].t(), args[0])
    return torch.addmm(*args, **kwargs)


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
    return (
        Intercept({F.linear: partial(_linear, train), torch.addmm: partial(_addmm, train)}) if usable else nullcontext()
    )


def thin_matmuls(device: torch.device) -> AbstractContextManager[Any]:
    """For the few rows of a step of generation, the BLAS is up to twice as fast with the weight on the left."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not _suits(x, weight, bias) or (rows := x.reshape(-1, x.shape[-1])).shape[0] == 1:
            return F.linear(x, weight, bias)
        product = (weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
        return product if bias is None else product + bias

    return Intercept({F.linear: linear}) if device.type == "cpu" else nullcontext()


def cross_products(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b in float32: for [token, i] and [token, j], the [i, j] sums of products over tokens."""
    with without_autocast(a.device), onednn_matmuls(a.device):
        return F.linear(a.float().T, b.to(a.device).float().T, None)
