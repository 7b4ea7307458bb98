"""Sorting neurons into named groups by what their exemplars are about."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy

from workbench.causal.units import Neuron, check_neurons
from workbench.core.metrics import Task, check_model
from workbench.core.model import Model
from workbench.core.results import Result
from workbench.core.storage import PathLike
from workbench.errors import WorkbenchError, check_count, nearest
from workbench.inputs.reading import Cases
from workbench.neurons.atlas import Atlas
from workbench.neurons.concepts import Concept
from workbench.neurons.embedding import MINILM, embedder_of
from workbench.neurons.indexing import atlas_of
from workbench.neurons.labels import common_tokens
from workbench.neurons.meanings import Meanings, Pole, driving_poles, stronger_poles


@dataclass(frozen=True, repr=False)
class Clusters(Result):
    """Concepts, the largest first. Index by place or by name."""

    groups: list[Concept]
    silent: list[Neuron]  # they never fired in the atlas, so they have no meaning to go by

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Concept]:
        return iter(self.groups)

    def __contains__(self, key: object) -> bool:
        return any(key is group or key == group.name for group in self)

    def __getitem__(self, key: int | str) -> Concept:
        named = {group.name: group for group in self}
        if isinstance(key, str) and key not in named:
            raise WorkbenchError(f"There is no group {key!r}.{nearest(key, named)} Choose from {list(named)}.")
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
    task, embed = None if cases is None else Task(model, cases), embedder_of(embedder)
    atlas = atlas_of(model, atlas)
    if isinstance(neurons, Concept):
        poles = neurons.poles(model)
    else:
        poles = driving_poles(task, listed) if task else stronger_poles(atlas, listed)
    silent = [neuron for neuron, sign in poles if not atlas[neuron].side(sign).exemplars]
    poles = [pole for pole in poles if pole.neuron not in silent]
    if not poles:
        raise WorkbenchError("None of these neurons fired in the atlas. Make one from text on which they do.")
    meanings = Meanings(atlas, embed)
    vectors = meanings.of_poles(poles)
    numbers = np.ones(1)
    if len(poles) > 1:  # Ward's linkage, since the average one leaves a single large group and some strays
        numbers = hierarchy.fcluster(hierarchy.linkage(vectors.numpy(), "ward"), groups, "maxclust")
    members = sorted((np.flatnonzero(numbers == number) for number in np.unique(numbers)), key=len, reverse=True)
    found: dict[str, Concept] = {}
    for rows in members:
        centre = vectors[rows].mean(0)
        scores, order = (vectors[rows] @ centre).sort(descending=True)
        ranked: list[Pole] = [poles[rows[place]] for place in order.tolist()]
        tokens = common_tokens([each for neuron, sign in ranked for each in atlas[neuron].side(sign).exemplars])
        quoted = ", ".join(json.dumps(token, ensure_ascii=False) for token, _ in tokens[:3])
        label = f"{quoted} near {meanings.nearest_phrases(centre, 1)[0]}"
        name = next(name for name in (label, *(f"{label} ({n})" for n in range(2, groups + 1))) if name not in found)
        found[name] = Concept.of(model, atlas, name, ranked, scores.tolist())
    return Clusters(list(found.values()), silent)
