"""Attention over a prefix tree on a CPU, where most of the mask is closed and the stock kernel computes it anyway."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

QUERIES = 64  # in one run


class _InRuns(TorchFunctionMode):
    """Each run of queries meets only the keys that one of them sees. It applies to the given additive masks alone."""

    def __init__(self, masks: list[Tensor]) -> None:
        super().__init__()
        self.masks = masks  # so that their ids stay theirs
        self.runs = {id(mask): [_seen(part) for part in mask.split(QUERIES, dim=2)] for mask in masks}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        runs = self.runs.get(id(kwargs.get("attn_mask"))) if func is F.scaled_dot_product_attention else None
        if runs is None or len(args) != 3 or kwargs.get("is_causal") or not args[0].is_cpu:
            return func(*args, **kwargs)
        queries, keys, values = args
        parts = [
            func(own, keys.index_select(2, seen), values.index_select(2, seen), **kwargs | {"attn_mask": mask})
            for own, (seen, mask) in zip(queries.split(QUERIES, dim=2), runs, strict=True)
        ]
        return torch.cat(parts, dim=2)


def tree_attention(mask: Tensor | dict[str, Tensor]) -> AbstractContextManager[Any]:
    """For a pass with this mask, or these by layer type. It leaves padded rows, small trees and GPUs alone."""
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    usable = masks[0].ndim == 4 and masks[0].is_cpu and masks[0].shape[2] > QUERIES
    return _InRuns(masks) if usable else nullcontext()


def _seen(mask: Tensor) -> tuple[Tensor, Tensor]:
    (seen,) = (mask[0, 0] == 0).any(0).nonzero(as_tuple=True)
    return seen, mask[..., seen]
