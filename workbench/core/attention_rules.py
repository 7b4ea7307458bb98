"""What a config says about positions and about how far attention reaches, which a packed pass has to respect."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

import torch

FULL, SLIDING = "full_attention", "sliding_attention"
_NO_WINDOWS = ("llama", "gpt2", "gpt_neox", "opt")  # their configs can carry a sliding_window that they ignore


def text_config(config: Any) -> Any:
    """A multimodal config holds that of its text model."""
    return getattr(config, "text_config", None) or config


def plain_kernel(hf: Any) -> AbstractContextManager[Any]:
    """Eager attention replaces, for a block, a kernel that we cannot see into, such as FlashAttention."""
    config = text_config(hf.config)
    if config._attn_implementation in ("sdpa", "eager") or not hf._supports_attention_backend:
        return nullcontext()
    return patch.dict(vars(config), _attn_implementation_internal="eager")


def layer_types(config: Any) -> set[str]:
    return set(getattr(text_config(config), "layer_types", None) or ())


def windows(config: Any) -> dict[str, int | None] | int | None:
    """How far attention reaches (None is no limit): one value, or one for each type of layer."""
    if config.model_type in _NO_WINDOWS:
        return None
    window = getattr(text_config(config), "sliding_window", None)
    reach = {kind: window if kind == SLIDING else None for kind in layer_types(config) or [SLIDING]}
    return reach if len(reach) > 1 else reach.popitem()[1]


def softcap(config: Any) -> float | None:
    return getattr(text_config(config), "final_logit_softcapping", None)


def ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """Rotary settings by layer type; under None where all layers have the same."""
    found = getattr(text_config(config), "rope_parameters", None) or {}
    return {kind: rope for kind, rope in found.items() if isinstance(rope, dict)} or {None: found}


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    length = getattr(text_config(config), "max_position_embeddings", None)
    factors = [rope["factor"] for rope in ropes(config).values() if rope.get("rope_type") == "dynamic"]
    return int(length * min(factors, default=1)) if length and length > 0 else None


def rope_limit(config: Any) -> int | None:
    """Past this length, the longest sequence in a batch changes the rotary frequencies of all the others."""
    limits = [
        rope["original_max_position_embeddings"] if kind == "longrope" else text_config(config).max_position_embeddings
        for rope in ropes(config).values()
        if (kind := rope.get("rope_type")) in ("longrope", "dynamic")
    ]
    return min(limits, default=None)


def reset_rope(hf: Any, device: torch.device) -> None:
    """Dynamic rope remembers the longest sequence that it has seen, until it sees a short one."""
    for layer_type, rope in ropes(hf.config).items():
        for module in hf.modules() if rope.get("rope_type") == "dynamic" else ():
            if hasattr(module, "original_max_seq_len"):
                first = torch.zeros(1, 1, device=device)
                module.forward(first, first.long(), *filter(None, [layer_type]))
