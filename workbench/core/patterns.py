"""Attention probabilities as a module's output, so that they can be hooked like any other activation."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from workbench.core.tensors import Intercept


def _through(point: nn.Module) -> Intercept:
    """Eager attention calls softmax. The fused kernel never forms the probabilities, so they are computed here."""

    def softmax(*args: Any, **kwargs: Any) -> Any:
        return point(F.softmax(*args, **kwargs).transpose(1, 2)).transpose(1, 2)

    def attend(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Any:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores, mask = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5), options.get("attn_mask")
        if options.get("is_causal"):
            mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
        return softmax(scores, -1, dtype=torch.float32).to(value.dtype) @ value

    return Intercept({F.softmax: softmax, F.scaled_dot_product_attention: attend})


@contextmanager
def pattern_point(attention: Any) -> Iterator[nn.Module]:
    """An identity module that the probabilities pass through. It stays in `attention` for as long as it has hooks."""
    if not hasattr(attention, "hook_pattern"):
        point: Any = nn.Identity()
        inner = attention.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with _through(point):
                return inner(*args, **kwargs)

        attention.hook_pattern, point.undo = point, ExitStack()
        point.undo.enter_context(patch.object(attention, "forward", forward))
    try:
        yield attention.hook_pattern
    finally:
        if not attention.hook_pattern._forward_hooks:
            attention.hook_pattern.undo.close()
            del attention.hook_pattern
