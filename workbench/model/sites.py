"""The names of sites, which are the places where an activation can be read or changed.

A site's activation is [batch, position, ...]. Users can name those of `model.sites`, and any module by its path.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from workbench.hooks.hooks import Site
from workbench.model.families import Anatomy
from workbench.model.structure import HOOKS, Kind
from workbench.support.errors import WorkbenchError, did_you_mean

if TYPE_CHECKING:
    from workbench.model.model import Model

_NAME = re.compile(r"blocks\.(\d+)\.(.*hook_.+)")


def site_name(layer: int, kind: str) -> str:
    """The name of a layer's site of some kind."""
    return kind if kind in (Kind.EMBED, Kind.FINAL_NORM) else f"blocks.{layer}.{kind}"


def site_layer(name: str) -> int | None:
    """None for a module path, and for a site that belongs to no block."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def site_kind(name: str) -> str:
    """A site's name without its layer."""
    match = _NAME.fullmatch(name)
    return match[2] if match else name


def under_features(name: str) -> str:
    """For the features of an SAE, the site at which it is attached. Any other name stays as it is."""
    return name.removesuffix(f".{Kind.FEATURES}")


def site_order(name: str) -> tuple[int, bool]:
    """Sorts the traced sites of one block, and the SAEs at them, as they run."""
    return Kind.TRACED.index(under_features(site_kind(name))), under_features(name) != name


def public_sites(model: Model) -> list[str]:
    """The names that users can give, in the order in which they run."""
    structure = model.structure
    names = [Kind.EMBED] if structure.sites else []
    for layer, sites in enumerate(structure.sites):
        for kind in Kind.TRACED:
            if kind not in sites:
                continue
            if kind == Kind.HEADS and structure.wiring[layer].pattern is not None:
                names.append(site_name(layer, Kind.PATTERN))
            name = site_name(layer, kind)
            names.append(name)
            if name in model.dictionaries:
                names.append(f"{name}.{Kind.FEATURES}")
    return names


def layers_with(model: Model, kind: str) -> list[int]:
    """The layers that have a kind of site. It is an error if none has."""
    names = public_sites(model)
    layers = [site_layer(name) or 0 for name in names if site_kind(name) == kind]
    if not layers:
        switched_off = [layer for layer, missing_kind in model.structure.missing if missing_kind == kind]
        raise WorkbenchError(_explain_unknown(model, site_name(min(switched_off, default=0), kind), names))
    return layers


def find_site(model: Model, name: str) -> Site:
    """A site of any kind by its name, or the output of the module at a path. `check_sites` vets a user's names."""
    layer, kind = site_layer(name), site_kind(name)
    if name == Kind.EMBED:
        embedding = model.hf.get_input_embeddings()
        path = next(path for path, module in model.hf.named_modules() if module is embedding)
        return Site(path, "output", overwritten=True)  # some families go on to scale it in place
    if name == Kind.FINAL_NORM:
        return Anatomy(model.hf).final_norm_site()
    if name.startswith(Kind.INPUT_OF):
        return Site(name.removeprefix(Kind.INPUT_OF), "input")
    if name.startswith(Kind.OUTPUT_OF):
        return Site(find_site(model, name.removeprefix(Kind.OUTPUT_OF)).path, "output", (model.d_model,))
    if layer is None:
        return Site(name, "output")

    base = under_features(name)
    if base != name and base in model.dictionaries:  # `hooked` puts a point there, for as long as it is needed
        point = f"features_{Kind.TRACED.index(site_kind(base))}"
        path = f"{find_site(model, base).path}.hook_{point}.{point}"
        return Site(path, "output", (model.dictionaries[base].n_features,))
    if kind == Kind.PATTERN:
        heads = find_site(model, site_name(layer, Kind.HEADS))
        attention = model.structure.wiring[layer].pattern
        if attention is None:
            raise WorkbenchError(f"Layer {layer} of {model.name} has no single attention pattern.")
        return Site(attention, "pattern", heads.shape)
    if under_features(kind) not in Kind.TRACED:
        return Anatomy(model.hf).weight_sites(layer)[kind]
    if layer >= model.n_layers or kind not in model.structure.sites[layer]:
        raise WorkbenchError(_explain_unknown(model, name, public_sites(model)))
    return model.structure.sites[layer][kind]


def site_module(model: Model, name: str) -> Any:
    """The module that holds a site."""
    return model.hf.get_submodule(find_site(model, name).path)


def check_sites(model: Model, *given: str | Iterable[str]) -> list[str]:
    """A user's names as one list, each a public site or a module path."""
    names: list[Any] = []
    for entry in given:
        if isinstance(entry, Iterable) and not isinstance(entry, str):
            names.extend(entry)
        else:
            names.append(entry)
    if not names:
        raise WorkbenchError("Name at least one site, such as 'blocks.0.mlp.hook_post'. See model.sites.")
    known = public_sites(model) + [path for path, _ in model.hf.named_modules(remove_duplicate=False) if path]
    for name in names:
        if not isinstance(name, str):
            raise WorkbenchError(f"A site is a name such as 'blocks.0.mlp.hook_post', not {name!r:.80}.")
        if name not in known:
            raise WorkbenchError(_explain_unknown(model, name, known))
    return list(dict.fromkeys(names))


def _explain_unknown(model: Model, name: str, known: list[str]) -> str:
    layer, kind = site_layer(name), site_kind(name)
    if layer is None:
        return f"There is no site or module {name!r}.{did_you_mean(name, known)} See model.sites."
    model.structure.require(HOOKS, model.name)
    if layer >= model.n_layers:
        return f"There is no site {name!r}: the layers are 0 to {model.n_layers - 1}."
    in_layer = [other for other in known if site_layer(other) == layer]
    alternatives = f"This layer has {', '.join(in_layer) or 'no sites'}. Any module can be hooked by its path."
    if (layer, kind) in model.structure.missing:
        return f"The site {name!r} is switched off, because {model.structure.missing[layer, kind]}. {alternatives}"
    if under_features(name) != name:
        fix = "Call wb.attach_sae first."
        if model.dictionaries:
            fix = f"There is one at {', '.join(model.dictionaries)}: index the result of wb.attach_sae for a feature."
        return f"There is no site {name!r}: no SAE is attached there. {fix}"
    if kind in (Kind.ROUTER, Kind.EXPERTS) and not any(sizes.experts for sizes in model.layers):
        return f"{model.name} is not a mixture of experts, so it has no site {name!r}. {alternatives}"
    if kind == Kind.RESID_MID and {Kind.HEADS, Kind.NEURONS, Kind.RESID_PRE} <= model.structure.sites[layer].keys():
        return f"There is no site {name!r}: attention and MLP run side by side. Use {Kind.RESID_PRE}."
    suggestion = "" if kind in Kind.TRACED else did_you_mean(name, in_layer)
    return f"There is no site {name!r}.{suggestion} {alternatives}"
