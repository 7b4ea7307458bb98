"""Attention over a prefix tree on a CPU, where most of the mask is closed and the stock kernel computes it anyway."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core.tensors import Intercept

QUERIES = 64  # in one run
_SDPA: Any = F.scaled_dot_product_attention


def tree_attention(mask: Tensor | dict[str, Tensor]) -> AbstractContextManager[Any]:
    """Each run of queries meets only the keys that one of them sees, in a pass with this mask or these by layer type.

    It leaves padded rows, small trees and GPUs alone.
    """
    masks = list(mask.values()) if isinstance(mask, dict) else [mask]
    if not (masks[0].ndim == 4 and masks[0].is_cpu and masks[0].shape[2] > QUERIES):
        return nullcontext()
    runs = [[_seen(part) for part in each.split(QUERIES, dim=2)] for each in masks]

    def attend(*args: Any, **kwargs: Any) -> Tensor:
        own = next((run for each, run in zip(masks, runs, strict=True) if each is kwargs.get("attn_mask")), None)
        if own is None or len(args) != 3 or kwargs.get("is_causal") or not args[0].is_cpu:
            return _SDPA(*args, **kwargs)
        queries, keys, values = args
        parts = [
            _SDPA(some, keys.index_select(2, seen), values.index_select(2, seen), **kwargs | {"attn_mask": part})
            for some, (seen, part) in zip(queries.split(QUERIES, dim=2), own, strict=True)
        ]
        return torch.cat(parts, dim=2)

    return Intercept({_SDPA: attend})


def _seen(mask: Tensor) -> tuple[Tensor, Tensor]:
    (seen,) = (mask[0, 0] == 0).any(0).nonzero(as_tuple=True)
    return seen, mask[..., seen]
