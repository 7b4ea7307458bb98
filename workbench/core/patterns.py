"""Attention probabilities as a module's output, so that they can be hooked like any other activation."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from workbench.support.attributes import patch_attribute


class _ThroughPoint(TorchFunctionMode):
    """Eager attention calls softmax. The fused kernel never forms the probabilities, so they are computed here."""

    def __init__(self, point: nn.Module) -> None:
        super().__init__()
        self.point = point

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        return self._through(result) if func is F.softmax else result

    def _through(self, pattern: Tensor) -> Tensor:
        changed: Tensor = self.point(pattern.transpose(1, 2))
        return changed.transpose(1, 2)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        key, value = (each.repeat_interleave(query.shape[1] // each.shape[1], dim=1) for each in (key, value))
        scores, mask = query @ key.mT * (options.get("scale") or query.shape[-1] ** -0.5), options.get("attn_mask")
        if options.get("is_causal"):
            mask = torch.ones_like(scores[0, 0], dtype=torch.bool).tril()
        if mask is not None:
            scores = scores.where(mask, torch.finfo(scores.dtype).min) if mask.dtype == torch.bool else scores + mask
        return self._through(scores.softmax(-1, dtype=torch.float32)).to(value.dtype) @ value


@contextmanager
def pattern_point(attention: Any) -> Iterator[nn.Module]:
    """An identity module that the probabilities pass through. It stays in `attention` for as long as it has hooks."""
    if not hasattr(attention, "hook_pattern"):
        point: Any = nn.Identity()
        inner = attention.forward

        def forward(*args: Any, **kwargs: Any) -> Any:
            with _ThroughPoint(point):
                return inner(*args, **kwargs)

        attention.hook_pattern, point.undo = point, ExitStack()
        point.undo.enter_context(patch_attribute(attention, "forward", forward))
    try:
        yield attention.hook_pattern
    finally:
        if not attention.hook_pattern._forward_hooks:
            attention.hook_pattern.undo.close()
            del attention.hook_pattern
