"""Where rounding would spoil a result: logits in 16 bits, and the gradient of fused attention.

Many models' logits lie far from 0: Pythia's near 1,000, where bfloat16 moves in steps of 4 or 8.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.tensors import Intercept

_ENTRIES = 1 << 26  # of the head's weight that are converted at a time


class _Float32Product(torch.autograd.Function):
    """x @ weight.T. It converts the weight a slice at a time, and keeps no converted copy for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        return torch.cat([F.linear(x, rows.float()) for rows in weight.split(_ENTRIES // weight.shape[1])], dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Any, None]:
        (weight,) = ctx.saved_tensors
        size = _ENTRIES // weight.shape[1]
        return sum(
            part @ rows.float() for part, rows in zip(grad.split(size, -1), weight.split(size), strict=True)
        ), None


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if weight.dtype.itemsize >= 4:
        return F.linear(x.to(weight.dtype), weight, bias)
    product = _Float32Product.apply(x.float(), weight.detach())
    return product if bias is None else product + bias.detach().float()


def without_autocast(device: torch.device) -> AbstractContextManager[Any]:
    """Turns off a caller's autocast, which would round our own float32 arithmetic."""
    active = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.autocast(device.type, enabled=False) if active else nullcontext()


def float32_head(head: Any) -> AbstractContextManager[Any]:
    """Within the block the output head computes in float32. Its hooks, adapters and offloading work as before."""
    if head is None:
        return nullcontext()
    inner = head.forward

    def forward(x: Tensor) -> Any:
        with without_autocast(x.device), Intercept({F.linear: _linear}):
            return inner(x)

    return patch.object(head, "forward", forward)


def exact_logits(head: Any) -> AbstractContextManager[Any]:
    """Like `float32_head`, for a pass in which the head's own weights may need their gradient."""

    def correct(module: Any, args: tuple[Tensor], rounded: Tensor) -> Tensor | None:
        if rounded.dtype.itemsize >= 4:
            return None
        with torch.no_grad(), float32_head(module):
            exact = module.forward(*args)
        return _with_gradient_of(rounded, exact)

    return nullcontext() if head is None else head.register_forward_hook(correct, prepend=True)


def centred_keys(*, keep_values: bool = False) -> AbstractContextManager[Any]:
    """While gradients are on, fused attention gets its keys without their mean, which changes no probability.

    Its backward pass counts on a sum that is zero only up to rounding, and multiplies that by the keys. Pythia-14m's
    share a large offset, which makes its gradients wrong by more than half in float32. With `keep_values`, not even the
    rounding of the forward pass changes, and attention runs twice.
    """

    def attend(*args: Any, **kwargs: Any) -> Any:
        if len(args) < 3 or args[1].dtype != torch.float32:
            return F.scaled_dot_product_attention(*args, **kwargs)
        queries, keys, *rest = args
        centred = F.scaled_dot_product_attention(queries, keys - keys.detach().mean(-2, keepdim=True), *rest, **kwargs)
        if not keep_values or kwargs.get("dropout_p"):
            return centred
        with torch.no_grad():
            plain = F.scaled_dot_product_attention(*args, **kwargs)
        return _with_gradient_of(centred, plain)

    return Intercept({F.scaled_dot_product_attention: attend}) if torch.is_grad_enabled() else nullcontext()


def _with_gradient_of(source: Tensor, values: Tensor) -> Tensor:
    return values + (source - source.detach())


def in_float64(values: Tensor) -> Tensor:
    """On the same device if that has float64, and otherwise, as for Apple's MPS, on the CPU."""
    return (values if values.device.type in ("cpu", "cuda") else values.cpu()).double()
