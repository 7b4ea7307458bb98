"""A circuit in the format of circuit-tracer's graph viewer."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from scipy.special import expit

from workbench.causal.paths import EMBEDDING, LOGITS
from workbench.circuits.graph import Edge, Node


def viewer_graph(
    slug: str,
    model: str,
    tokens: list[str],
    nodes: list[Node],
    edges: list[Edge],
    labels: Mapping[Any, str],
    margin: float,
) -> dict[str, Any]:
    """The viewer knows only transcoders' features, so each unit poses as one, with its own name as its label."""
    inner = sorted((node for node in nodes if node.part != LOGITS), key=lambda node: -abs(node.effect))
    sums = np.cumsum([abs(node.effect) for node in inner])
    influence = {node.part: total / max(sums[-1], 1e-30) for node, total in zip(inner, sums, strict=True)}
    entries = {}
    for number, (part, layer, position, effect) in enumerate(nodes):
        kind, name = "cross layer transcoder", f"{part}: {labels[part]}" if part in labels else str(part)
        if part == LOGITS:  # the probability of the correct answer, if the model gives one of the two
            kind, name = "logit", f'Output "correct" (p={expit(margin):.3f})'
        row, kind = ("E", "embedding") if part == EMBEDDING else (str(layer), kind)
        entries[part] = {
            "node_id": f"{row}_{number}_{position}",
            "jsNodeId": f"{row}_{number}-{position}",
            "feature": number,
            "layer": row,
            "ctx_idx": position,
            "feature_type": kind,
            "clerp": name,
            "influence": influence.get(part),  # cumulative, so that the most important is the smallest
            "activation": effect,
            "token_prob": float(expit(margin)) * (part == LOGITS),
            "is_target_logit": part == LOGITS,
            "run_idx": 0,
            "reverse_ctx_idx": 0,
        }
    weights: dict[tuple[Any, Any], float] = {}
    for source, target, weight, _ in edges:  # a head's query, key and value are one link there
        weights[source, target] = weights.get((source, target), 0) + weight
    return {
        "metadata": {"slug": slug, "scan": model, "prompt_tokens": tokens, "prompt": "".join(tokens)}
        | {"transcoder_list": [], "node_threshold": 1.0, "schema_version": 1},
        "qParams": {"pinnedIds": [], "supernodes": [], "linkType": "both", "clickedId": "", "sg_pos": ""},
        "nodes": list(entries.values()),
        "links": [
            {"source": entries[source]["node_id"], "target": entries[target]["node_id"], "weight": weight}
            for (source, target), weight in weights.items()
        ],
    }
