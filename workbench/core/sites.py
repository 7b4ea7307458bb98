"""Sites: the named places where an activation can be read or changed. The names are TransformerLens's.

A site's activation is [batch, position, ...]. Users can name the seven `PUBLIC` kinds, and any module by its path. The
other kinds serve the library's own studies.
"""

import re
from collections.abc import Iterable
from itertools import cycle
from typing import Any, Literal, NamedTuple

from torch import nn

from workbench.core.anatomy import ALL_COLUMNS, Anatomy, Columns
from workbench.core.model import ModelBase
from workbench.support.errors import WorkbenchError, did_you_mean

RESID_PRE, RESID_MID, RESID_POST = "hook_resid_pre", "hook_resid_mid", "hook_resid_post"
HEADS, ATTN_OUT = "attn.hook_z", "hook_attn_out"
NEURONS, MLP_OUT = "mlp.hook_post", "hook_mlp_out"
PUBLIC = (RESID_PRE, HEADS, ATTN_OUT, RESID_MID, NEURONS, MLP_OUT, RESID_POST)  # in the order in which they run

EMBED, FINAL_NORM = "hook_embed", "ln_final.hook_out"  # these two belong to no block
ATTN_IN, MLP_IN = "attn.hook_in", "mlp.hook_in"  # what the projections read: a norm's output, or else the stream itself
QKV = ("attn.hook_q", "attn.hook_k", "attn.hook_v")  # as projected, before any norm or rotary embedding
PATTERN = "attn.hook_pattern"  # [batch, query, head, key], so that `positions` chooses queries
UP = ("mlp.hook_pre", "mlp.hook_pre_linear")  # the activation function's input; a gated MLP's linear branch
ATTN_PROJ, DOWN_PROJ = "attn.o.hook_out", "mlp.out.hook_out"  # ATTN_OUT and MLP_OUT, before Gemma's norms on them
LINEAR_INPUTS = (ATTN_IN, HEADS, MLP_IN, NEURONS)  # what each group of `Anatomy.linears` reads
_NORMS = {2: ("ln1", "ln2"), 4: ("ln1", "ln1_post", "ln2", "ln2_post")}  # by how many a block has

_NAME = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")


class Site(NamedTuple):
    """`side` says where the tensor is. Other modules read a "shared input" too, so an edit of it must go in place."""

    module: nn.Module
    side: Literal["input", "shared input", "output", "pattern"]
    shape: tuple[int, ...] | None = None  # after [batch, position]; unknown for a module path
    columns: Columns = ALL_COLUMNS  # where a module fuses several sites, this one's part of its output


def site_name(layer: int, kind: str) -> str:
    return kind if kind in (EMBED, FINAL_NORM) else f"blocks.{layer}.{kind}"


def site_layer(name: str) -> int | None:
    """None for a module path, and for a site that belongs to no block."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def block_sites(anatomy: Anatomy, layer: int, *, public: bool = False) -> dict[str, Site]:
    """One block's sites by kind, or only the public ones."""
    spec, block, stream = anatomy.spec, anatomy.blocks[layer], (anatomy.d_model,)
    part = block.get_submodule
    found = {
        RESID_PRE: Site(block, "input", stream),
        HEADS: Site(part(spec.attn_proj), "input", (anatomy.n_heads, anatomy.d_head)),
        ATTN_OUT: Site(part(spec.attn_out or spec.attn_proj), "output", stream),
        **({RESID_MID: Site(part(spec.mlp_in), "shared input", stream)} if spec.mlp_in else {}),
        NEURONS: Site(part(spec.down), "input", (anatomy.d_mlp,)),
        MLP_OUT: Site(part(spec.mlp_out or spec.down), "output", stream),
        RESID_POST: Site(block, "output", stream),
    }
    if public:
        return found
    (qkv, (attn_proj,), up, (down,)), norms = anatomy.linears(layer), anatomy.norms(layer)
    found |= {
        ATTN_IN: Site(qkv[0], "shared input", stream),
        PATTERN: Site(part(spec.attn_proj.rpartition(".")[0]), "pattern"),
        ATTN_PROJ: Site(attn_proj, "output", stream),
        MLP_IN: Site(up[0], "shared input", stream),
        DOWN_PROJ: Site(down, "output", stream),
    }
    heads = (anatomy.n_heads, anatomy.n_kv_heads, anatomy.n_kv_heads)
    for kind, linear, count, columns in zip(QKV, cycle(qkv), heads, anatomy.qkv_columns):
        found[kind] = Site(linear, "output", (count, anatomy.d_head), columns)
    for kind, linear, columns in zip(UP, cycle(up), anatomy.up_columns):
        found[kind] = Site(linear, "output", (anatomy.d_mlp,), columns)
    for name, norm in zip(_NORMS.get(len(norms), ()), norms, strict=False):
        found[f"{name}.hook_out"] = Site(norm, "output", stream)
    return found


def norm_kinds(anatomy: Anatomy, layer: int) -> list[str]:
    """The outputs of a block's norms. The final norm counts as the last block's."""
    final = [FINAL_NORM] if layer == anatomy.n_layers - 1 and anatomy.norms(None) else []
    return [kind for kind in block_sites(anatomy, layer) if kind.startswith("ln")] + final


def public_sites(model: ModelBase) -> list[str]:
    kinds = block_sites(model.anatomy, 0, public=True)
    return [site_name(layer, kind) for layer in range(model.n_layers) for kind in kinds]


def find_site(model: ModelBase, name: str) -> Site:
    """A site of any kind by its name, or the output of the module at a path. `check_sites` vets a user's names."""
    if match := _NAME.fullmatch(name):
        return block_sites(model.anatomy, int(match[1]), public=match[2] in PUBLIC)[match[2]]
    if name == EMBED:
        return Site(model.hf.get_input_embeddings(), "output")
    if name == FINAL_NORM:
        return Site(model.anatomy.norms(None)[0], "output", (model.d_model,))
    return Site(model.hf.get_submodule(name), "output")


def check_sites(model: ModelBase, *given: str | Iterable[str]) -> list[str]:
    """A user's names as one list, each a public site or a module path."""
    names: list[Any] = []
    for entry in given:
        names += entry if isinstance(entry, Iterable) and not isinstance(entry, str) else [entry]
    if not names:
        raise WorkbenchError("Name at least one site, such as 'blocks.0.mlp.hook_post'. See model.sites.")
    known = public_sites(model) if model.supported else []
    known += [path for path, _ in model.hf.named_modules(remove_duplicate=False) if path]
    for name in names:
        if not isinstance(name, str):
            raise WorkbenchError(f"A site is a name such as 'blocks.0.mlp.hook_post', not {name!r:.80}.")
        if name not in known:
            raise WorkbenchError(_explain_unknown(model, name, known))
    return list(dict.fromkeys(names))


def _explain_unknown(model: ModelBase, name: str, known: list[str]) -> str:
    if not (match := _NAME.fullmatch(name)):
        return f"There is no site or module {name!r}.{did_you_mean(name, known)} See model.sites."
    if int(match[1]) >= model.n_layers:
        return f"There is no site {name!r}: the layers are 0 to {model.n_layers - 1}."
    if match[2] == RESID_MID:
        return f"There is no site {name!r}: attention and MLP run side by side. Use {RESID_PRE}."
    own = [other for kind in PUBLIC if (other := site_name(int(match[1]), kind)) in known]
    return f"There is no site {name!r}.{did_you_mean(name, own)} This layer has {', '.join(own)}."
