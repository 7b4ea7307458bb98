"""The one file that knows architectures: it finds a model's parts by their roles.

To add a family, add a line to `FAMILIES` and a tiny config to `tests/tiny.py`. The tests then cover it.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.errors import WorkbenchError


@dataclass(frozen=True)
class Layout:
    """Module paths: `base` from the model, `blocks` from the base, the rest from a block."""

    base: str = "model"
    blocks: str = "layers"
    attn_proj: str = "self_attn.o_proj"  # its input is the heads' output
    attn_out: str | None = None  # its output joins the residual stream; by default, attn_proj
    mlp_in: str | None = "post_attention_layernorm"  # its input is the stream between attention and MLP
    act: str = "mlp.act_fn"
    down: str = "mlp.down_proj"  # its input is the neurons
    mlp_out: str | None = None  # its output joins the residual stream; by default, down
    gated: bool = True


_GEMMA = Layout(
    attn_out="post_attention_layernorm", mlp_in="pre_feedforward_layernorm", mlp_out="post_feedforward_layernorm"
)
FAMILIES = {
    "gpt2": Layout("transformer", "h", "attn.c_proj", mlp_in="ln_2", act="mlp.act", down="mlp.c_proj", gated=False),
    "gpt_neox": Layout("gpt_neox", attn_proj="attention.dense", act="mlp.act", down="mlp.dense_4h_to_h", gated=False),
    "llama": Layout(),
    "mistral": Layout(),
    "qwen2": Layout(),
    "qwen3": Layout(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": Layout(act="mlp.activation_fn"),
    "opt": Layout(
        "model.decoder",
        attn_proj="self_attn.out_proj",
        mlp_in="final_layer_norm",
        act="activation_fn",
        down="fc2",
        gated=False,
    ),
}


def unsupported(family: str) -> WorkbenchError:
    return WorkbenchError(
        f"The architecture {family!r} is not supported. Supported: {', '.join(FAMILIES)}. Recording and editing by "
        "module path still work. To add it, give its module paths in FAMILIES, in workbench/core/anatomy.py."
    )


class Anatomy:
    """A model's parts and sizes. It reads no weights to find them, so it also resolves on the meta device."""

    def __init__(self, hf: Any) -> None:
        config = self.config = hf.config
        self.family: str = config.model_type
        if self.family not in FAMILIES:
            raise unsupported(self.family)
        if getattr(config, "use_bidirectional_attention", False):
            raise WorkbenchError("This model attends in both directions. Give a causal language model.")
        self.layout = FAMILIES[self.family]
        if getattr(config, "use_parallel_residual", False):
            self.layout = replace(self.layout, mlp_in=None)
        if not getattr(config, "do_layer_norm_before", True):
            self.layout = replace(self.layout, mlp_in="fc1")
        try:
            self.base: nn.Module = hf.get_submodule(self.layout.base)
            self.blocks: list[nn.Module] = list(self.base.get_submodule(self.layout.blocks).children())
            self.down = [block.get_submodule(self.layout.down) for block in self.blocks]
            self.acts = [block.get_submodule(self.layout.act) for block in self.blocks]
        except AttributeError as error:
            raise WorkbenchError(
                f"This {self.family} model lacks the stock layout ({error}). Load it afresh."
            ) from error
        self.head: Any = hf.get_output_embeddings()
        self.n_layers = len(self.blocks)
        self.d_model: int = config.hidden_size
        self.n_heads: int = config.num_attention_heads
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.d_mlp = _input_width(self.down[0])

    @property
    def windows(self) -> dict[str, int | None] | int | None:
        """How far attention reaches (None is no limit): one value, or one for each type of layer."""
        window = getattr(self.config, "sliding_window", None)
        if self.family in ("qwen2", "qwen3", "gemma2", "gemma3_text"):
            return {kind: window if kind == "sliding_attention" else None for kind in set(self.config.layer_types)}
        return window if self.family in ("mistral", "phi3") else None

    @property
    def rope_limit(self) -> int | None:
        """Past this length, the longest sequence in a batch changes the rotary frequencies of all the others."""
        limits = [
            rope["original_max_position_embeddings"] if kind == "longrope" else self.config.max_position_embeddings
            for rope in _ropes(self.config).values()
            if (kind := rope.get("rope_type")) in ("longrope", "dynamic")
        ]
        return min(limits, default=None)

    def reset_rope(self, device: torch.device) -> None:
        """Dynamic rope remembers the longest sequence that it has seen, until it sees a short one."""
        first = torch.zeros(1, 1, device=device)
        for layer_type, rope in _ropes(self.config).items():
            if rope.get("rope_type") == "dynamic":
                self.base.get_submodule("rotary_emb").forward(first, first.long(), *filter(None, [layer_type]))

    def cap(self, logits: Tensor) -> Tensor:
        """What the model does to logits after its output head."""
        limit = getattr(self.config, "final_logit_softcapping", None)
        return logits if limit is None else torch.tanh(logits / limit) * limit

    def neuron_axis(self, layer: int) -> int:
        """The axis of the down-projection's weight that runs over neurons."""
        return 0 if isinstance(self.down[layer], Conv1D) else 1

    def output_weights(self, layer: int) -> Tensor:
        """[neuron, d_model]: what each neuron writes. Offloaded weights are fetched."""
        down: Any = self.down[layer]
        with align_module_device(down):
            weight = down.weight.detach()
        if not weight.is_floating_point():
            raise WorkbenchError("This needs the MLP weights, which are quantised. Load the model unquantised.")
        return weight.movedim(self.neuron_axis(layer), 0)


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    length = getattr(config, "max_position_embeddings", None)
    factors = [rope["factor"] for rope in _ropes(config).values() if rope.get("rope_type") == "dynamic"]
    return int(length * min(factors, default=1)) if length else None


def _ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """Rotary settings by layer type; under None where all layers have the same."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return {kind: rope for kind, rope in ropes.items() if isinstance(rope, dict)} or {None: ropes}


def _input_width(projection: Any) -> int:
    return int(projection.weight.shape[0] if isinstance(projection, Conv1D) else projection.in_features)
