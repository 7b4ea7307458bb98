"""How a pass computes: more exactly where rounding would spoil a result, and faster on a CPU.

Each function gives a `with` block that intercepts some of torch's functions, so the model itself does not change.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.support.tensors import Intercept, replaced

Block = AbstractContextManager[Any]

HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"  # with AVX2 alone, the BLAS is faster than oneDNN
QUERIES = 64  # in one run of attention over a tree
_MIN_WEIGHTS = 1 << 16  # on smaller matrices, setting oneDNN up costs more than it saves
_ENTRIES = 1 << 26  # of a 16-bit head's weight that are converted at a time
_SDPA: Any = F.scaled_dot_product_attention


def without_autocast(device: torch.device) -> Block:
    """Turns off a caller's autocast, which would round our own float32 arithmetic."""
    if torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type):
        return torch.autocast(device.type, enabled=False)
    return nullcontext()


def float32_head(head: Any) -> Block:
    """The output head computes in float32. Its hooks, adapters and offloading work as before.

    Many models' logits lie far from 0: Pythia's near 1,000, where bfloat16 moves in steps of 4 or 8.
    """
    if head is None:
        return nullcontext()
    stock_forward = head.forward

    def forward(states: Tensor) -> Any:
        with without_autocast(states.device), Intercept({F.linear: _float32_linear}):
            return stock_forward(states)

    return replaced(head, "forward", forward)


def _float32_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dtype.itemsize >= 4:
        return F.linear(x.to(weight.dtype), weight, bias)
    product = _Float32Product.apply(x.float(), weight)
    return product if bias is None else product + bias.float()


class _Float32Product(torch.autograd.Function):
    """x @ weight.T. It converts the weight a slice at a time, and keeps no converted copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        slices = weight.split(_ENTRIES // weight.shape[1])
        return torch.cat([F.linear(x, rows.float()) for rows in slices], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, Tensor | None]:
        x, weight = ctx.saved_tensors
        size = _ENTRIES // weight.shape[1]
        grad_slices = grad.split(size, -1)
        grad_x = sum(part @ rows.float() for part, rows in zip(grad_slices, weight.split(size), strict=True))
        if not ctx.needs_input_grad[1]:
            return grad_x, None
        inputs = x.reshape(-1, x.shape[-1])
        grad_rows = [(part.reshape(len(inputs), -1).T @ inputs).to(weight.dtype) for part in grad_slices]
        return grad_x, torch.cat(grad_rows)


def centred_keys(*, keep_values: bool = False) -> Block:
    """While gradients are on, fused attention gets its keys without their mean, which changes no probability.

    Its backward pass counts on a sum that is zero only up to rounding, and multiplies that by the keys. Pythia-14m's
    share a large offset, which makes its gradients wrong by more than half in float32. With `keep_values`, not even the
    rounding of the forward pass changes, and attention runs twice.
    """

    def attend(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 or args[1].dtype != torch.float32:
            return _SDPA(*args, **kwargs)
        queries, keys, *rest = args
        centred = _SDPA(queries, keys - keys.detach().mean(-2, keepdim=True), *rest, **kwargs)
        if not keep_values or kwargs.get("dropout_p"):
            return centred
        with torch.no_grad():
            plain = _SDPA(*args, **kwargs)
        return plain + (centred - centred.detach())  # the plain values, with the centred gradient

    return Intercept({_SDPA: attend}) if torch.is_grad_enabled() else nullcontext()


def onednn_matmuls(device: torch.device) -> Block:
    """Float32 matrix products on a CPU go through oneDNN, where that is faster."""
    is_usable = (
        device.type == "cpu"
        and HAS_AVX512
        and torch.backends.mkldnn.is_available()
        and bool(torch.backends.mkldnn.enabled)
        and hasattr(torch.ops.mkldnn, "_linear_pointwise")
        and not torch.is_autocast_enabled("cpu")
    )
    return Intercept({F.linear: _onednn_linear, torch.addmm: _onednn_addmm}) if is_usable else nullcontext()


def _is_large_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    return (
        type(weight) in (Tensor, torch.nn.Parameter)
        and x.dtype == weight.dtype == torch.float32
        and x.is_cpu
        and weight.is_cpu
        and weight.ndim == 2
        and weight.numel() >= _MIN_WEIGHTS
        and (bias is None or bias.ndim == 1)
    )


def _onednn_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if _is_large_float32(input, weight, bias):
        return _OneDnnProduct.apply(input, weight, bias)
    return F.linear(input, weight, bias)


def _onednn_addmm(*args: Tensor, **kwargs: Any) -> Any:
    """GPT-2's layers call addmm(bias, x, weight), with the weight transposed."""
    if len(args) == 3 and not kwargs:
        bias, x, weight = args
        if _is_large_float32(x, weight, bias):
            return _OneDnnProduct.apply(x, weight.t(), bias)
    return torch.addmm(*args, **kwargs)


class _OneDnnProduct(torch.autograd.Function):
    """x @ weight.T + bias. Its backward pass is made of the same products, so it can be differentiated again."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        ctx.save_for_backward(weight, x if ctx.needs_input_grad[1] else None)
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        weight, x = ctx.saved_tensors
        grad_rows = grad.reshape(-1, grad.shape[-1])
        grad_x = grad_weight = grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = _OneDnnProduct.apply(grad, weight.t(), None)
        if ctx.needs_input_grad[1]:
            grad_weight = _OneDnnProduct.apply(grad_rows.t(), x.reshape(len(grad_rows), -1).t(), None)
        if ctx.needs_input_grad[2]:
            grad_bias = grad_rows.sum(0)
        return grad_x, grad_weight, grad_bias


def thin_matmuls(device: torch.device) -> Block:
    """For the few rows of a step of generation, the BLAS is up to twice as fast with the weight on the left."""

    def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if len(rows) == 1 or not _is_large_float32(x, weight, bias):
            return F.linear(x, weight, bias)
        product = (weight @ rows.T).T.contiguous().view(*x.shape[:-1], -1)
        return product if bias is None else product + bias

    return Intercept({F.linear: linear}) if device.type == "cpu" else nullcontext()


def cross_products(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b in float32: for [token, i] and [token, j], the [i, j] sums of products over tokens."""
    with without_autocast(a.device), onednn_matmuls(a.device):
        return F.linear(a.float().T, b.to(a.device).float().T, None)


def tree_attention(mask: Tensor | dict[str, Tensor]) -> Block:
    """In a pass with this mask, or these by layer type, each run of queries meets only the keys that it can see.

    Most of a prefix tree's mask is closed, and a CPU's stock kernel computes it anyway. Padded rows, small trees and
    GPUs are left alone.
    """
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    if masks[0].ndim != 4 or not masks[0].is_cpu or masks[0].shape[2] <= QUERIES:
        return nullcontext()
    runs_by_mask = {id(whole): [_open_keys(run) for run in whole.split(QUERIES, dim=2)] for whole in masks}

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        runs = runs_by_mask.get(id(kwargs.get("attn_mask")))
        if runs is None or len(args) != 3 or kwargs.get("is_causal") or not args[0].is_cpu:
            return _SDPA(*args, **kwargs)
        queries, keys, values = args
        outputs = []
        for run_queries, (seen, run_mask) in zip(queries.split(QUERIES, dim=2), runs, strict=True):
            options = kwargs | {"attn_mask": run_mask}
            outputs.append(_SDPA(run_queries, keys.index_select(2, seen), values.index_select(2, seen), **options))
        return torch.cat(outputs, dim=2)

    return Intercept({_SDPA: attend})


def _open_keys(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The keys that some query of an additive mask sees, and the mask on those alone."""
    (seen,) = (mask[0, 0] == 0).any(0).nonzero(as_tuple=True)
    return seen, mask[..., seen]
