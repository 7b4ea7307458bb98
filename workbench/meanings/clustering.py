"""Sorting neurons into named groups by what their exemplars are about."""

import json
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from workbench.causal.units import Neuron, check_neurons
from workbench.inputs.reading import Cases
from workbench.loading.model import Model, check_model
from workbench.meanings.atlas import Atlas
from workbench.meanings.concepts import Concept
from workbench.meanings.embedder import MINILM, load_embedder
from workbench.meanings.indexing import resolve_atlas
from workbench.meanings.labels import common_tokens
from workbench.meanings.vectors import NeuronVectors, SignedNeuron, signs_on_cases, stronger_signs
from workbench.measure.margins import MarginTask
from workbench.support.errors import WorkbenchError, check_count, did_you_mean
from workbench.support.results import ListResult
from workbench.support.storage import PathLike


@dataclass(frozen=True, repr=False)
class Clusters(ListResult[Concept]):
    """A list of concepts, the largest first. Index it by position or by name."""

    _items = "groups"
    groups: list[Concept]
    silent: list[Neuron]  # neurons that never fired in the atlas, and so could not be grouped

    def __contains__(self, key: object) -> bool:
        return any(key is group or key == group.name for group in self)

    def __getitem__(self, key: int | str) -> Concept:
        named = {group.name: group for group in self}
        if isinstance(key, str) and key not in named:
            raise WorkbenchError(f"There is no group {key!r}.{did_you_mean(key, named)} Choose from {list(named)}.")
        return named[key] if isinstance(key, str) else self.groups[key]

    def to_frame(self) -> pd.DataFrame:
        frames = {group.name: group.to_frame() for group in self}
        return pd.concat(frames, names=["group"]).reset_index("group").reset_index(drop=True)

    def __repr__(self) -> str:
        silent = [f"Silent in the atlas: {' '.join(map(str, self.silent))}"] if self.silent else []
        return "\n".join([*map(repr, self), *silent])


def cluster(
    model: Model,
    neurons: Iterable[Neuron],
    *,
    groups: int = 6,
    cases: Cases | None = None,
    atlas: Atlas | None = None,
    embedder: PathLike = MINILM,
) -> Clusters:
    """Sort neurons into at most `groups` concepts, each named by its commonest tokens and the nearest built-in phrase.

        wb.cluster(model, wb.attribute(model, cases).top(40), cases=cases)

    A neuron is placed by the sign that matters for `cases`, or without them by its stronger sign. A name is a
    suggestion: `wb.describe(model, group, describer=lambda _: group.name)` tests one.
    """
    check_model(model)
    check_count("groups", groups)
    listed = list(dict.fromkeys(check_neurons(model, neurons)))
    task, embed = None if cases is None else MarginTask(model, cases), load_embedder(embedder)
    atlas = resolve_atlas(model, atlas)
    if isinstance(neurons, Concept):
        signed_neurons = neurons.signed_neurons(model)
    else:
        signed_neurons = signs_on_cases(task, listed) if task else stronger_signs(atlas, listed)
    silent = [neuron for neuron, sign in signed_neurons if not atlas[neuron].side(sign).exemplars]
    signed_neurons = [signed for signed in signed_neurons if signed.neuron not in silent]
    if not signed_neurons:
        raise WorkbenchError("None of these neurons fired in the atlas. Make one from text on which they do.")
    meanings = NeuronVectors(atlas, embed)
    vectors = meanings.of_neurons(signed_neurons)
    numbers = np.ones(1)
    if len(signed_neurons) > 1:  # average linkage would leave one large group and a few strays, so use Ward's
        numbers = hierarchy.fcluster(hierarchy.linkage(vectors.numpy(), "ward"), groups, "maxclust")
    members = sorted((np.flatnonzero(numbers == number) for number in np.unique(numbers)), key=len, reverse=True)
    found: dict[str, Concept] = {}
    for rows in members:
        centre = vectors[rows].mean(0)
        scores, order = (vectors[rows] @ centre).sort(descending=True)
        ranked: list[SignedNeuron] = [signed_neurons[rows[place]] for place in order.tolist()]
        tokens = common_tokens([each for neuron, sign in ranked for each in atlas[neuron].side(sign).exemplars])
        quoted = ", ".join(json.dumps(token, ensure_ascii=False) for token, _ in tokens[:3])
        label = f"{quoted} near {meanings.nearest_phrases(centre, 1)[0]}"
        name = next(name for name in (label, *(f"{label} ({n})" for n in range(2, groups + 1))) if name not in found)
        found[name] = Concept.of(model, atlas, name, ranked, scores.tolist())
    return Clusters(list(found.values()), silent)
