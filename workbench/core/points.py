"""Tensors that exist only inside a forward pass, as the outputs of modules, so that they can be hooked like any other.

A point is an identity module that such a tensor passes through. It stays in the model for as long as it has hooks.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.core.experts import run_experts
from workbench.core.tensors import Intercept


class _Points(nn.Module):
    def __init__(self, *names: str) -> None:
        super().__init__()
        self.undo = ExitStack()
        for name in names:
            self.add_module(name, nn.Identity())


@contextmanager
def points(owner: Any, names: tuple[str, ...], install: Callable[[Any], AbstractContextManager[Any]]) -> Iterator[Any]:
    """`install` sends the tensors through the points, for a block. All open hooks on them share that block."""
    attribute = "hook_" + "_".join(names)
    if not hasattr(owner, attribute):
        setattr(owner, attribute, new := _Points(*names))
        new.undo.enter_context(install(new))
    try:
        yield (own := getattr(owner, attribute))
    finally:
        if not any(point._forward_hooks for point in own.children()):
            own.undo.close()
            delattr(owner, attribute)


@contextmanager
def inner_point(module: Any, side: str, width: int) -> Iterator[nn.Module]:
    """The point of an attention's pattern, a router's scores, or the weights or neurons of experts."""
    installs: dict[tuple[str, ...], Any] = {
        ("pattern",): lambda own: _intercepting(module, _attention(own.pattern, width)),
        ("router",): lambda own: _intercepting(module, {F.linear: partial(_scores, own.router, width)}),
        ("weights", "neurons"): lambda own: patch.object(module, "forward", partial(_experts, module, own)),
    }
    names = next(names for names in installs if side in names)
    with points(module, names, installs[names]) as own:
        yield getattr(own, side)


def _intercepting(module: nn.Module, replacements: dict[Any, Any]) -> AbstractContextManager[Any]:
    inner = module.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        with Intercept(replacements):
            return inner(*args, **kwargs)

    return patch.object(module, "forward", forward)


def _attention(point: nn.Module, heads: int) -> dict[Any, Any]:
    """Eager attention calls softmax. The fused kernel never forms the probabilities, so they are computed here."""

    def through(function: Any, *args: Any, **kwargs: Any) -> Any:
        weights = function(*args, **kwargs)  # some families merge the axes of batch and head
        by_query = weights.reshape(-1, heads, *weights.shape[-2:]).transpose(1, 2)
        return point(by_query).transpose(1, 2).reshape_as(weights)

    def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores, mask = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5), options.get("attn_mask")
        if options.get("is_causal"):
            mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
        return through(F.softmax, scores, -1, dtype=torch.float32).to(value.dtype) @ value

    softmaxes = {each: partial(through, each) for each in (F.softmax, torch.softmax, Tensor.softmax)}
    return softmaxes | {F.scaled_dot_product_attention: attend}


def _scores(point: nn.Module, experts: int, *args: Any, **kwargs: Any) -> Any:
    product = F.linear(*args, **kwargs)
    return point(product) if product.shape[-1] == experts else product


def _experts(experts: Any, own: Any, *args: Tensor, **kwargs: Tensor) -> Tensor:
    x, chosen, weights = *args, *kwargs.values()
    return run_experts(experts, x, chosen, weights, own.weights, own.neurons if own.neurons._forward_hooks else None)
