"""What printing a model shows: its sizes, what works on it, and why the rest does not."""

from __future__ import annotations

from typing import TYPE_CHECKING

from workbench.model.structure import DECODING, HOOKS, PACKING, SCORING, Kind, Structure

if TYPE_CHECKING:
    from workbench.model.model import Model


def summary(model: Model) -> str:
    """One line if everything works, and otherwise also what does and what does not."""
    structure = model.structure
    dtype = str(model.hf.dtype).removeprefix("torch.")
    lines = [f"Model({model.name!r}: {model.hf.config.model_type}, {_sizes(model)}{dtype} on {model.device})"]
    for site, sae in model.dictionaries.items():
        lines.append(f"  An SAE of {sae.n_features} features is at {site}.")
    if model.supported and not structure.off and not structure.missing:
        return "\n".join(lines)

    working = [ability for ability in (SCORING, HOOKS, PACKING) if ability not in structure.off]
    lines.append(f"  Works: {', '.join(['generation', *working])}.")
    for kind in Kind.TRACED:
        layers = [layer for layer, sites in enumerate(structure.sites) if kind in sites]
        if 0 < len(layers) < len(structure.sites):
            lines.append(f"  Only {_layers_text(layers)}: {kind}.")
    for reason, things in _off_by_reason(structure).items():
        lines.append(f"  Off: {', '.join(things)}, because {reason}.")
    if not model.supported:
        has_experts = any(layer.experts for layer in structure.layers)
        pruning = "pruning (except of experts)" if has_experts else "pruning"
        lines.append(f"  Off: {pruning}, lineage and RelP, which need the role of each weight.")
    return "\n".join(lines)


def _off_by_reason(structure: Structure) -> dict[str, list[str]]:
    """The abilities and the kinds of site that are switched off."""
    by_reason: dict[str, list[str]] = {}
    for ability, reason in structure.off.items():
        goes_without_saying = ability == DECODING and PACKING in structure.off
        if not goes_without_saying:
            by_reason.setdefault(reason, []).append(ability)

    layers_without: dict[tuple[str, str], list[int]] = {}
    for (layer, kind), reason in structure.missing.items():
        layers_without.setdefault((kind, reason), []).append(layer)
    for (kind, reason), layers in layers_without.items():
        is_everywhere = len(layers) == len(structure.blocks)
        by_reason.setdefault(reason, []).append(kind if is_everywhere else f"{kind} in {_layers_text(layers)}")
    return by_reason


def _sizes(model: Model) -> str:
    if HOOKS in model.structure.off:
        return ""
    layers = model.layers
    neurons = _span([layer.neurons for layer in layers if layer.neurons])
    heads = _span([layer.heads for layer in layers if layer.heads])
    expert_counts = [layer.experts for layer in layers if layer.experts]
    in_experts = f" in {_span(expert_counts)} experts" if expert_counts else ""
    return f"{model.n_layers} layers × {neurons} neurons{in_experts}, {heads} heads, "


def _span(numbers: list[int]) -> str:
    low, high = min(numbers, default=0), max(numbers, default=0)
    return str(low) if low == high else f"{low} to {high}"


def _layers_text(layers: list[int]) -> str:
    """Such as "layers 0 to 2, 5"."""
    runs: list[list[int]] = []
    for layer in layers:
        if runs and layer == runs[-1][-1] + 1:
            runs[-1].append(layer)
        else:
            runs.append([layer])
    noun = "layers" if len(layers) > 1 else "layer"
    return f"{noun} {', '.join(map(_span, runs))}"
