"""The role of each weight, in the families whose weights we change or compare: for pruning, lineage and RelP.

Hooks need none of this; see `discovery.py`. To add a family, add a line to `FAMILIES` and a tiny config to
`tests/tiny.py`. The tests then cover it.
"""

import copy
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import cycle
from typing import Any, Literal

import numpy as np
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from workbench.hooks.hooks import ALL_COLUMNS, Columns, Site
from workbench.model.structure import Kind
from workbench.running.packing import rope_settings
from workbench.support.errors import WorkbenchError

_NORM_NAMES = {2: ("ln1", "ln2"), 4: ("ln1", "ln1_post", "ln2", "ln2_post")}  # by how many a block has


@dataclass(frozen=True)
class FamilySpec:
    """Module paths (`base` from the model, `blocks` from the base, the rest from a block), then the config's rules."""

    base: str = "model"
    blocks: str = "layers"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one that fuses them
    attn_proj: str = "self_attn.o_proj"  # its input is the heads' output
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # a fused one stacks them
    act: str = "mlp.act_fn"
    down: str = "mlp.down_proj"  # its input is the neurons
    norms_outputs: bool = False  # a norm lies between each output projection and the residual stream
    gated: bool = True
    qkv_by_head: bool = False  # a fused projection holds query, key and value head by head, not kind by kind
    norm_offset: int = 0  # a norm's gain is its weight plus this
    scales_embedding: bool = False  # by the root of the width
    mlp_key: str = "intermediate_size"
    width_rule: Literal["product", "multiple", "free"] = "free"  # width = heads × head size, a multiple of heads, any


_GEMMA = FamilySpec(
    norms_outputs=True,
    norm_offset=1,
    scales_embedding=True,
    width_rule="multiple",
)
FAMILIES = {
    "gpt2": FamilySpec(
        base="transformer",
        blocks="h",
        qkv=("attn.c_attn",),
        attn_proj="attn.c_proj",
        up=("mlp.c_fc",),
        act="mlp.act",
        down="mlp.c_proj",
        gated=False,
        mlp_key="n_inner",
        width_rule="product",
    ),
    "gpt_neox": FamilySpec(
        base="gpt_neox",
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
        base="model.decoder",
        attn_proj="self_attn.out_proj",
        up=("fc1",),
        act="activation_fn",
        down="fc2",
        gated=False,
        mlp_key="ffn_dim",
        width_rule="product",
    ),
}


def unsupported(family: str) -> WorkbenchError:
    """The error for a family that is not in the table."""
    return WorkbenchError(
        f"The architecture {family!r} is not supported by this study, which needs to know the role of each weight. "
        f"It takes these families: {', '.join(FAMILIES)}. Scoring, generation, hooks, attribution, "
        "distillation and diagnosis do not need that: print the model to see what works."
    )


class Anatomy:
    """A model's parts and sizes. It reads no weights to find them, so it also resolves on the meta device."""

    def __init__(self, hf: Any) -> None:
        config = hf.config
        self.config = config
        self.family: str = config.model_type
        if self.family not in FAMILIES:
            raise unsupported(self.family)
        self.spec = FAMILIES[self.family]
        self.parallel: bool = getattr(config, "use_parallel_residual", False)  # attention and MLP run side by side
        self.norms_first: bool = getattr(config, "do_layer_norm_before", True)
        if rope_settings(config).get(None, {}).get("rope_type") == "longrope" and self.family == "phi3":
            self.spec = replace(self.spec, width_rule="product")  # its config checks the factors against that
        # Whether the output projections add straight into a stream that no norm rescales.
        self.additive: bool = self.norms_first and not self.spec.norms_outputs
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
        projections = [getattr(self.base, name, None) for name in ("project_in", "project_out")]
        self.projections = [module for module in projections if module is not None]

    @property
    def head(self) -> Any:
        """The output head. Resizing the vocabulary can replace it."""
        return self._hf.get_output_embeddings()

    def parts(self, layer: int, *paths: str) -> list[Any]:
        """The modules at some paths from a block."""
        return [self.blocks[layer].get_submodule(path) for path in paths]

    def norms(self, layer: int | None) -> list[Any]:
        """A block's norms over the stream's channels; for None, the final one, if there is one."""
        return [self._hf.get_submodule(path) for path in self._norm_paths(layer)]

    def _norm_paths(self, layer: int | None) -> list[str]:
        owner = self.spec.base if layer is None else f"{self.spec.base}.{self.spec.blocks}.{layer}"
        children = self._hf.get_submodule(owner).named_children()
        return [f"{owner}.{name}" for name, child in children if type(child).__name__.endswith("Norm")]

    def weight_sites(self, layer: int) -> dict[str, Site]:
        """By kind, the sites around the weights of a block."""
        spec = self.spec
        stream = (self.d_model,)
        block = f"{spec.base}.{spec.blocks}.{layer}"
        sites = {
            Kind.ATTN_IN: Site(f"{block}.{spec.qkv[0]}", "shared input", stream),
            Kind.ATTN_PROJ: Site(f"{block}.{spec.attn_proj}", "output", stream),
            Kind.MLP_IN: Site(f"{block}.{spec.up[0]}", "shared input", stream),
            Kind.DOWN_PROJ: Site(f"{block}.{spec.down}", "output", stream),
        }
        head_counts = (self.n_heads, self.n_kv_heads, self.n_kv_heads)
        for kind, path, count, columns in zip(Kind.QKV, cycle(spec.qkv), head_counts, self.qkv_columns):
            sites[kind] = Site(f"{block}.{path}", "output", (count, self.d_head), columns=columns)
        for kind, path, columns in zip(Kind.UP, cycle(spec.up), self.up_columns):
            sites[kind] = Site(f"{block}.{path}", "output", (self.d_mlp,), columns=columns)
        norms = self._norm_paths(layer)
        for name, path in zip(_NORM_NAMES.get(len(norms), ()), norms, strict=False):
            sites[f"{name}.hook_out"] = Site(path, "output", stream)
        return sites

    def module(self, site: Site) -> Any:
        """The module that holds a site."""
        return self._hf.get_submodule(site.path)

    def final_norm_site(self) -> Site:
        return Site(self._norm_paths(None)[0], "output", (self.d_model,))

    def norm_kinds(self, layer: int) -> list[str]:
        """The kinds of site at the outputs of a block's norms. The final norm counts as the last block's."""
        kinds = [kind for kind in self.weight_sites(layer) if kind.startswith("ln")]
        if layer == self.n_layers - 1 and self.norms(None):
            kinds.append(Kind.FINAL_NORM)
        return kinds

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
        first_key = self.n_heads * self.d_head
        first_value = first_key + self.n_kv_heads * self.d_head
        return [slice(first_key), slice(first_key, first_value), slice(first_value, None)]

    @property
    def up_columns(self) -> list[Columns]:
        """The same for what enters the activation function and, in a gated MLP, for the linear branch."""
        is_fused = self.spec.gated and len(self.spec.up) == 1
        if is_fused:
            return [slice(self.d_mlp), slice(self.d_mlp, None)]
        return [ALL_COLUMNS] * len(self.spec.up)

    def query_scale(self, layer: int) -> float:
        """The part of attention's scale that depends on a block's place."""
        return 1 / (layer + 1) if getattr(self.config, "scale_attn_by_inverse_layer_idx", False) else 1.0

    def resized(self, layers: list[int], heads: int, kv_heads: int, width: int, d_mlp: int) -> Any:
        """The config of a model with only some of the layers, and other sizes. The head size stays."""
        config = copy.deepcopy(self.config)
        config.num_hidden_layers = len(layers)
        config.num_attention_heads = heads
        config.hidden_size = width
        setattr(config, self.spec.mlp_key, d_mlp)
        if hasattr(config, "num_key_value_heads"):
            config.num_key_value_heads = kv_heads
            config.head_dim = self.d_head
        if getattr(config, "layer_types", None):
            config.layer_types = [config.layer_types[layer] for layer in layers]
        if hasattr(config, "word_embed_proj_dim") and not self.projections:
            config.word_embed_proj_dim = width
        return config


def matrix(linear: Any) -> Tensor:
    """[output, input]: a view of a linear map's weight. GPT-2 stores it transposed."""
    weight: Tensor = linear.weight.detach()
    return weight.T if isinstance(linear, Conv1D) else weight


def input_axis(linear: Any) -> int:
    """The axis of a linear map's weight that runs over its inputs. An adapter keeps the map as its base_layer."""
    return 0 if isinstance(getattr(linear, "base_layer", linear), Conv1D) else 1
