"""Sites: the named places where an activation can be read or changed. The names are TransformerLens's."""

import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from torch import nn

from workbench.errors import WorkbenchError, nearest

if TYPE_CHECKING:
    from workbench.core.model import Model

RESID_PRE = "hook_resid_pre"
HEADS = "attn.hook_z"
ATTN_OUT = "hook_attn_out"
RESID_MID = "hook_resid_mid"
NEURONS = "mlp.hook_post"
MLP_OUT = "hook_mlp_out"
RESID_POST = "hook_resid_post"

_NAME = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")


@dataclass(frozen=True)
class Site:
    """`side` says where the tensor is. A "shared input" is also held by the block, so an edit must go in place."""

    name: str
    module: nn.Module
    side: Literal["input", "shared input", "output"]
    layer: int | None = None
    shape: tuple[int, ...] | None = None  # after [batch, position]; unknown for a module path


def site_name(layer: int, kind: str) -> str:
    return f"blocks.{layer}.{kind}"


def block_sites(model: "Model", layer: int) -> dict[str, Site]:
    """One block's sites, in the order in which they run."""
    anatomy = model.anatomy
    layout, stream = anatomy.layout, (anatomy.d_model,)
    parts: list[tuple[str, str | None, Literal["input", "shared input", "output"], tuple[int, ...]]] = [
        (RESID_PRE, "", "input", stream),
        (HEADS, layout.attn_proj, "input", (anatomy.n_heads, anatomy.d_head)),
        (ATTN_OUT, layout.attn_out or layout.attn_proj, "output", stream),
        (RESID_MID, layout.mlp_in, "shared input", stream),
        (NEURONS, layout.down, "input", (anatomy.d_mlp,)),
        (MLP_OUT, layout.mlp_out or layout.down, "output", stream),
        (RESID_POST, "", "output", stream),
    ]
    sites = [
        Site(site_name(layer, kind), anatomy.blocks[layer].get_submodule(path), side, layer, shape)
        for kind, path, side, shape in parts
        if path is not None
    ]
    return {site.name: site for site in sites}


def find_site(model: "Model", name: str) -> Site:
    """A site by name, or the output of the module at a path."""
    if not isinstance(name, str):
        raise WorkbenchError(f"A site is a name such as 'blocks.0.mlp.hook_post', not {name!r:.80}.")
    if match := _NAME.fullmatch(name):
        layer = int(match[1])
        if layer >= model.n_layers:
            raise WorkbenchError(f"There is no site {name!r}: the layers are 0 to {model.n_layers - 1}.")
        sites = block_sites(model, layer)
        if name in sites:
            return sites[name]
        if match[2] == RESID_MID:
            raise WorkbenchError(f"There is no site {name!r}: attention and MLP run side by side. Use {RESID_PRE}.")
        raise WorkbenchError(f"There is no site {name!r}.{nearest(name, sites)} This layer has {', '.join(sites)}.")
    modules = dict(model.hf.named_modules(remove_duplicate=False))
    if name and name in modules:
        return Site(name, modules[name], "output")
    known = [*(model.sites if model.supported else ()), *modules]
    raise WorkbenchError(f"There is no site or module {name!r}.{nearest(name, known)} See model.sites.")
