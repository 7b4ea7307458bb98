"""Sites: the named places where an activation can be read or changed. The names are TransformerLens's.

A site's activation is [batch, position, ...]. Users can name the `PUBLIC` kinds, which a traced pass finds,
the features of an attached SAE, and any module by its path. The other kinds serve our own studies.
"""

import re
from collections.abc import Iterable
from itertools import cycle
from typing import Any, NamedTuple

from torch import nn

from workbench.core.anatomy import ALL_COLUMNS, Anatomy, Columns
from workbench.core.dictionary import FEATURES
from workbench.core.model import ModelBase
from workbench.core.structure import EXPERTS, HEADS, HOOKS, NEURONS, PUBLIC, RESID_MID, RESID_PRE, ROUTER, Side
from workbench.support.errors import WorkbenchError, did_you_mean

EMBED, FINAL_NORM = "hook_embed", "ln_final.hook_out"  # these two belong to no block
ATTN_IN, MLP_IN = "attn.hook_in", "mlp.hook_in"  # what the projections read: a norm's output, or else the stream itself
QKV = ("attn.hook_q", "attn.hook_k", "attn.hook_v")  # as projected, before any norm or rotary embedding
PATTERN = "attn.hook_pattern"  # [batch, query, head, key], so that `positions` chooses queries
UP = ("mlp.hook_pre", "mlp.hook_pre_linear")  # the activation function's input; a gated MLP's linear branch
ATTN_PROJ, DOWN_PROJ = "attn.o.hook_out", "mlp.out.hook_out"  # ATTN_OUT and MLP_OUT, before Gemma's norms on them
LINEAR_INPUTS = (ATTN_IN, HEADS, MLP_IN, NEURONS)  # what each group of `Anatomy.linears` reads
INPUT_OF = "input of "  # and a module's path
_NORMS = {2: ("ln1", "ln2"), 4: ("ln1", "ln1_post", "ln2", "ln2_post")}  # by how many a block has

_NAME = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")


class Site(NamedTuple):
    module: nn.Module
    side: Side
    shape: tuple[int, ...] | None = None  # after [batch, position]; unknown for a module path
    scale: float = 1.0  # these two are as in `Place`
    overwritten: bool = False
    columns: Columns = ALL_COLUMNS  # where a module fuses several sites, this one's part of its output


def site_name(layer: int, kind: str) -> str:
    return kind if kind in (EMBED, FINAL_NORM) else f"blocks.{layer}.{kind}"


def site_layer(name: str) -> int | None:
    """None for a module path, and for a site that belongs to no block."""
    return int(match[1]) if (match := _NAME.fullmatch(name)) else None


def site_kind(name: str) -> str:
    return match[2] if (match := _NAME.fullmatch(name)) else name


def under_features(name: str) -> str:
    """For the features of an SAE, the site at which it is attached. Any other name stays as it is."""
    return name.removesuffix(f".{FEATURES}")


def site_order(name: str) -> int:
    """When a public site, or the SAE at one, runs within its block."""
    return 2 * PUBLIC.index(under_features(site_kind(name))) + (under_features(name) != name)


def weight_sites(anatomy: Anatomy, layer: int) -> dict[str, Site]:
    """By kind, the sites around the weights of a block, in a family of the table."""
    stream = (anatomy.d_model,)
    (qkv, (attn_proj,), up, (down,)), norms = anatomy.linears(layer), anatomy.norms(layer)
    found = {
        ATTN_IN: Site(qkv[0], "shared input", stream),
        ATTN_PROJ: Site(attn_proj, "output", stream),
        MLP_IN: Site(up[0], "shared input", stream),
        DOWN_PROJ: Site(down, "output", stream),
    }
    heads = (anatomy.n_heads, anatomy.n_kv_heads, anatomy.n_kv_heads)
    for kind, linear, count, columns in zip(QKV, cycle(qkv), heads, anatomy.qkv_columns):
        found[kind] = Site(linear, "output", (count, anatomy.d_head), columns=columns)
    for kind, linear, columns in zip(UP, cycle(up), anatomy.up_columns):
        found[kind] = Site(linear, "output", (anatomy.d_mlp,), columns=columns)
    for name, norm in zip(_NORMS.get(len(norms), ()), norms, strict=False):
        found[f"{name}.hook_out"] = Site(norm, "output", stream)
    return found


def norm_kinds(anatomy: Anatomy, layer: int) -> list[str]:
    """The outputs of a block's norms. The final norm counts as the last block's."""
    final = [FINAL_NORM] if layer == anatomy.n_layers - 1 and anatomy.norms(None) else []
    return [kind for kind in weight_sites(anatomy, layer) if kind.startswith("ln")] + final


def public_sites(model: ModelBase) -> list[str]:
    names = [
        site_name(layer, kind) for layer, own in enumerate(model.structure.places) for kind in PUBLIC if kind in own
    ]
    return [each for name in names for each in [name, f"{name}.{FEATURES}"][: 1 + (name in model.dictionaries)]]


def layers_with(model: ModelBase, kind: str) -> list[int]:
    """The layers that have a kind of site. It is an error if none has."""
    layers = [site_layer(name) or 0 for name in public_sites(model) if site_kind(name) == kind]
    if not layers:
        known = [layer for layer, own in model.structure.missing if own == kind]
        raise WorkbenchError(_explain_unknown(model, site_name(min(known, default=0), kind), public_sites(model)))
    return layers


def find_site(model: ModelBase, name: str) -> Site:
    """A site of any kind by its name, or the output of the module at a path. `check_sites` vets a user's names."""
    if match := _NAME.fullmatch(name):
        layer, kind, under = int(match[1]), match[2], under_features(name)
        if under != name and under in model.dictionaries:
            return Site(find_site(model, under).module, "features", (model.dictionaries[under].n_features,))
        if kind == PATTERN:
            heads = find_site(model, site_name(layer, HEADS)).shape
            if (path := model.structure.wiring[layer].pattern) is None:
                raise WorkbenchError(f"Layer {layer} of {model.name} has no single attention pattern.")
            return Site(model.hf.get_submodule(path), "pattern", heads)
        if under_features(kind) not in PUBLIC:
            return weight_sites(model.anatomy, layer)[kind]
        if layer >= model.n_layers or not (place := model.structure.places[layer].get(kind)):
            raise WorkbenchError(_explain_unknown(model, name, public_sites(model)))
        return Site(model.hf.get_submodule(place.path), *place[1:])
    if name.startswith(INPUT_OF):
        return Site(model.hf.get_submodule(name.removeprefix(INPUT_OF)), "input")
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
    known = public_sites(model) + [path for path, _ in model.hf.named_modules(remove_duplicate=False) if path]
    for name in names:
        if not isinstance(name, str):
            raise WorkbenchError(f"A site is a name such as 'blocks.0.mlp.hook_post', not {name!r:.80}.")
        if name not in known:
            raise WorkbenchError(_explain_unknown(model, name, known))
    return list(dict.fromkeys(names))


def _explain_unknown(model: ModelBase, name: str, known: list[str]) -> str:
    if not (match := _NAME.fullmatch(name)):
        return f"There is no site or module {name!r}.{did_you_mean(name, known)} See model.sites."
    model.structure.require(HOOKS, model.name)
    layer, kind = int(match[1]), match[2]
    if layer >= model.n_layers:
        return f"There is no site {name!r}: the layers are 0 to {model.n_layers - 1}."
    own = [other for each in PUBLIC if (other := site_name(layer, each)) in known]
    has = f"This layer has {', '.join(own) or 'no sites'}. Any module can be hooked by its path."
    if reason := model.structure.missing.get((layer, kind)):
        return f"The site {name!r} is switched off, because {reason}. {has}"
    if under_features(name) != name:
        attached = f"There is one at {', '.join(model.dictionaries)}: index the result of wb.attach_sae for a feature."
        fix = attached if model.dictionaries else "Call wb.attach_sae first."
        return f"There is no site {name!r}: no SAE is attached there. {fix}"
    if kind in (ROUTER, EXPERTS) and not any(each.experts for each in model.layers):
        return f"{model.name} is not a mixture of experts, so it has no site {name!r}. {has}"
    if kind == RESID_MID and {HEADS, NEURONS, RESID_PRE} <= model.structure.places[layer].keys():
        return f"There is no site {name!r}: attention and MLP run side by side. Use {RESID_PRE}."
    return f"There is no site {name!r}.{'' if kind in PUBLIC else did_you_mean(name, own)} {has}"
