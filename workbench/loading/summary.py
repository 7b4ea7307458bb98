"""What printing a model shows: its sizes, what works on it, and why the rest does not."""

from itertools import groupby

from workbench.core.model import ModelBase
from workbench.core.structure import DECODING, HOOKS, PACKING, PUBLIC, SCORING


def summary(model: ModelBase) -> str:
    found, dtype = model.structure, str(model.hf.dtype).removeprefix("torch.")
    lines = [f"Model({model.name!r}: {model.hf.config.model_type}, {_sizes(model)}{dtype} on {model.device})"]
    lines += [f"  An SAE of {sae.n_features} features is at {site}." for site, sae in model.dictionaries.items()]
    if model.supported and not found.off and not found.missing:
        return "\n".join(lines)
    works = ["generation", *(each for each in (SCORING, HOOKS, PACKING) if each not in found.off)]
    lines.append(f"  Works: {', '.join(works)}.")
    for kind in PUBLIC:
        layers = [layer for layer, own in enumerate(found.places) if kind in own]
        lines += [f"  Only {_layers(layers)}: {kind}."] if 0 < len(layers) < len(found.places) else []
    off: dict[str, list[str]] = {}
    for ability, reason in found.off.items():
        off.setdefault(reason, []).extend([] if ability == DECODING and PACKING in found.off else [ability])
    for kind, reason in dict.fromkeys((kind, reason) for (_, kind), reason in found.missing.items()):
        layers = [layer for (layer, own), why in found.missing.items() if (own, why) == (kind, reason)]
        off.setdefault(reason, []).append(kind + f" in {_layers(layers)}" * (len(layers) < len(found.blocks)))
    lines += [f"  Off: {', '.join(things)}, because {reason}." for reason, things in off.items()]
    if not model.supported:
        but = " (except of experts)" * any(layer.experts for layer in found.layers)
        lines.append(f"  Off: pruning{but}, distillation, lineage and RelP, which need the role of each weight.")
    return "\n".join(lines)


def _sizes(model: ModelBase) -> str:
    if HOOKS in model.structure.off:
        return ""
    heads, neurons, experts = (sorted(set(counts) - {0}) or [0] for counts in zip(*model.layers, strict=True))
    return (
        f"{model.n_layers} layers × {_span(neurons)} neurons{f' in {_span(experts)} experts' * any(experts)}, "
        f"{_span(heads)} heads, "
    )


def _span(numbers: list[int]) -> str:
    return str(numbers[0]) if len(numbers) == 1 else f"{numbers[0]} to {numbers[-1]}"


def _layers(layers: list[int]) -> str:
    runs = [[layer for _, layer in run] for _, run in groupby(enumerate(layers), lambda each: each[1] - each[0])]
    return f"layer{'s' * (len(layers) > 1)} {', '.join(map(_span, runs))}"
