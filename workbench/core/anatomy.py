"""The one file that knows architectures: it finds a model's parts by their roles.

To add a family, add a line to `FAMILIES` and a tiny config to `tests/tiny.py`. The tests then cover it.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.core.precision import float32_head
from workbench.core.tensors import check_finite
from workbench.support.errors import WorkbenchError

Columns = slice | list[int]  # a part of a linear map's outputs
ALL_COLUMNS = slice(None)


@dataclass(frozen=True)
class FamilySpec:
    """Module paths (`base` from the model, `blocks` from the base, the rest from a block), then the config's rules."""

    base: str = "model"
    blocks: str = "layers"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that fuses them
    attn_proj: str = "self_attn.o_proj"  # its input is the heads' output
    attn_out: str | None = None  # its output joins the residual stream; by default, attn_proj
    mlp_in: str | None = "post_attention_layernorm"  # its input is the stream between attention and MLP
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # a fused one stacks them
    act: str = "mlp.act_fn"
    down: str = "mlp.down_proj"  # its input is the neurons
    mlp_out: str | None = None  # its output joins the residual stream; by default, down
    gated: bool = True
    qkv_by_head: bool = False  # a fused projection holds query, key and value head by head, not kind by kind
    norm_offset: int = 0  # a norm's gain is its weight plus this
    scales_embedding: bool = False  # by the root of the width
    mlp_key: str = "intermediate_size"
    width_rule: Literal["product", "multiple", "free"] = "free"  # width = heads × head size, a multiple of heads, any


_GEMMA = FamilySpec(
    attn_out="post_attention_layernorm",
    mlp_in="pre_feedforward_layernorm",
    mlp_out="post_feedforward_layernorm",
    norm_offset=1,
    scales_embedding=True,
    width_rule="multiple",
)
FAMILIES = {
    "gpt2": FamilySpec(
        "transformer",
        "h",
        qkv=("attn.c_attn",),
        attn_proj="attn.c_proj",
        mlp_in="ln_2",
        up=("mlp.c_fc",),
        act="mlp.act",
        down="mlp.c_proj",
        gated=False,
        mlp_key="n_inner",
        width_rule="product",
    ),
    "gpt_neox": FamilySpec(
        "gpt_neox",
        qkv=("attention.query_key_value",),
        attn_proj="attention.dense",
        up=("mlp.dense_h_to_4h",),
        act="mlp.act",
        down="mlp.dense_4h_to_h",
        gated=False,
        qkv_by_head=True,
        width_rule="product",
    ),
    "llama": FamilySpec(width_rule="multiple"),
    "mistral": FamilySpec(),
    "qwen2": FamilySpec(),
    "qwen3": FamilySpec(),
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA,
    "phi3": FamilySpec(qkv=("self_attn.qkv_proj",), up=("mlp.gate_up_proj",), act="mlp.activation_fn"),
    "opt": FamilySpec(
        "model.decoder",
        attn_proj="self_attn.out_proj",
        mlp_in="final_layer_norm",
        up=("fc1",),
        act="activation_fn",
        down="fc2",
        gated=False,
        mlp_key="ffn_dim",
        width_rule="product",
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
        self.spec = FAMILIES[self.family]
        if getattr(config, "use_parallel_residual", False):
            self.spec = replace(self.spec, mlp_in=None)
        self.norms_first: bool = getattr(config, "do_layer_norm_before", True)
        if not self.norms_first:
            self.spec = replace(self.spec, mlp_in="fc1")
        if _ropes(config).get(None, {}).get("rope_type") == "longrope" and self.family == "phi3":
            self.spec = replace(self.spec, width_rule="product")  # its config checks the factors against that
        # Whether the output projections add straight into a stream that no norm rescales.
        self.additive: bool = self.norms_first and self.spec.mlp_out is None
        try:
            self.base: nn.Module = hf.get_submodule(self.spec.base)
            self.blocks: list[nn.Module] = list(self.base.get_submodule(self.spec.blocks).children())
            self.down = [block.get_submodule(self.spec.down) for block in self.blocks]
            self.acts = [block.get_submodule(self.spec.act) for block in self.blocks]
        except AttributeError as error:
            raise WorkbenchError(
                f"This {self.family} model lacks the stock layout ({error}). Load it afresh."
            ) from error
        self._hf = hf
        self.n_layers = len(self.blocks)
        self.d_model: int = config.hidden_size
        self.n_heads: int = config.num_attention_heads
        self.d_head: int = getattr(config, "head_dim", None) or self.d_model // self.n_heads
        self.n_kv_heads: int = getattr(config, "num_key_value_heads", None) or self.n_heads
        self.d_mlp: int = getattr(self.down[0], "in_features", None) or len(matrix(self.down[0]).T)
        # OPT-350m's embeddings have a width of their own, with projections to and from the stream.
        self.projections = [m for name in ("project_in", "project_out") if (m := getattr(self.base, name, None))]

    @property
    def head(self) -> Any:
        """The output head. Resizing the vocabulary can replace it."""
        return self._hf.get_output_embeddings()

    def parts(self, layer: int, *paths: str) -> list[Any]:
        return [self.blocks[layer].get_submodule(path) for path in paths]

    def norms(self, layer: int | None) -> list[Any]:
        """A block's norms over the stream's channels; for None, the final one, if there is one."""
        owner = self.base if layer is None else self.blocks[layer]
        return [part for part in owner.children() if type(part).__name__.endswith("Norm")]

    def linears(self, layer: int) -> list[list[Any]]:
        """A block's linear maps in the order in which they run, grouped by the input that they share."""
        spec = self.spec
        return [self.parts(layer, *paths) for paths in (spec.qkv, [spec.attn_proj], spec.up, [spec.down])]

    @cached_property
    def qkv_columns(self) -> list[Columns]:
        """Where queries, keys and values lie in the output of the projection that makes them."""
        if len(self.spec.qkv) == 3:
            return [ALL_COLUMNS] * 3
        if self.spec.qkv_by_head:
            by_head = np.arange(3 * self.n_heads * self.d_head).reshape(self.n_heads, 3, self.d_head)
            return [by_head[:, part].ravel().tolist() for part in range(3)]
        keys, values = self.n_heads * self.d_head, (self.n_heads + self.n_kv_heads) * self.d_head
        return [slice(keys), slice(keys, values), slice(values, None)]

    @property
    def up_columns(self) -> list[Columns]:
        """The same for what enters the activation function and, in a gated MLP, for the linear branch."""
        fused = self.spec.gated and len(self.spec.up) == 1
        return [slice(self.d_mlp), slice(self.d_mlp, None)] if fused else [ALL_COLUMNS] * len(self.spec.up)

    def query_scale(self, layer: int) -> float:
        """The part of attention's scale that depends on a block's place."""
        return 1 / (layer + 1) if getattr(self.config, "scale_attn_by_inverse_layer_idx", False) else 1.0

    def resized(self, layers: list[int], heads: int, kv_heads: int, width: int, d_mlp: int) -> Any:
        """The config of a model with only some of the layers, and other sizes. The head size stays."""
        config = copy.deepcopy(self.config)
        config.num_hidden_layers, config.num_attention_heads, config.hidden_size = len(layers), heads, width
        setattr(config, self.spec.mlp_key, d_mlp)
        if hasattr(config, "num_key_value_heads"):
            config.num_key_value_heads, config.head_dim = kv_heads, self.d_head
        if getattr(config, "layer_types", None):
            config.layer_types = [config.layer_types[layer] for layer in layers]
        if hasattr(config, "word_embed_proj_dim") and not self.projections:
            config.word_embed_proj_dim = width
        return config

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

    def output_weights(self, layer: int) -> Tensor:
        """[neuron, d_model]: what each neuron writes."""
        return by_input(self.down[layer])

    def direct_logits(self, layer: int, written: Tensor) -> Tensor:
        """[n, vocabulary]: how [n, d_model] outputs of a layer's MLP move the logits directly, up to scale."""
        path = self.parts(layer, self.spec.mlp_out) if self.spec.mlp_out else []
        states = torch.cat([torch.zeros_like(written[:1]), written])  # the image of zero is all the biases
        with torch.no_grad(), float32_head(self.head):
            for module in (*path, *self.norms(None), *self.projections[1:], self.head):
                states = module.forward(states)  # not a call, which would run the user's hooks
        moved = states[1:].float() - states[0].float()
        return check_finite(moved) - moved.mean(1, keepdim=True)


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    length = getattr(config, "max_position_embeddings", None)
    factors = [rope["factor"] for rope in _ropes(config).values() if rope.get("rope_type") == "dynamic"]
    return int(length * min(factors, default=1)) if length else None


def _ropes(config: Any) -> dict[str | None, dict[str, Any]]:
    """Rotary settings by layer type; under None where all layers have the same."""
    ropes = getattr(config, "rope_parameters", None) or {}
    return {kind: rope for kind, rope in ropes.items() if isinstance(rope, dict)} or {None: ropes}


def matrix(linear: Any) -> Tensor:
    """[output, input]: a view of a linear map's weight. GPT-2 stores it transposed."""
    weight: Tensor = linear.weight.detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def input_axis(linear: Any) -> int:
    """The axis of a linear map's weight that runs over its inputs. An adapter keeps the map as its base_layer."""
    return 0 if isinstance(getattr(linear, "base_layer", linear), Conv1D) else 1


def by_input(linear: Any) -> Tensor:
    """[input, output]: a linear map's weight. An offloaded one is fetched."""
    with align_module_device(linear):
        weight: Tensor = linear.weight.detach()
    if not weight.is_floating_point():
        raise WorkbenchError("This needs the weights, which are quantised. Load the model unquantised.")
    return weight.movedim(input_axis(linear), 0)
