"""`wb.cluster`: sorting neurons into named groups by what their exemplars are about."""

from collections.abc import Container, Iterable
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.cluster import hierarchy
from torch import Tensor

from workbench import Model, Neuron, WorkbenchError
from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.checks import check_neurons
from workbench.studies.meanings.concepts import Concept
from workbench.studies.meanings.embedder import MINILM, load_embedder
from workbench.studies.meanings.indexing import resolve_atlas
from workbench.studies.meanings.labels import common_tokens
from workbench.studies.meanings.profiles import quoted
from workbench.studies.meanings.signs import SignedNeuron, signs_on_cases, stronger_signs
from workbench.studies.meanings.vectors import NeuronVectors
from workbench.toolkit import Cases, ListResult, MarginTask, PathLike, check_count, check_model, did_you_mean


@dataclass(frozen=True, repr=False)
class Clusters(ListResult[Concept]):
    """What `wb.cluster` returns: a sequence of `Concept`, which is indexed by position or by name.

    Attributes:
        groups: The concepts, the largest first.
        silent: Neurons that never fired in the atlas, and so have no group.
    """

    _items = "groups"
    groups: list[Concept]
    silent: list[Neuron]

    def __contains__(self, key: object) -> bool:
        return any(key is group or key == group.name for group in self)

    def __getitem__(self, key: int | str) -> Concept:
        if not isinstance(key, str):
            return self.groups[key]
        by_name = {group.name: group for group in self}
        if key not in by_name:
            raise WorkbenchError(f"There is no group {key!r}.{did_you_mean(key, by_name)} Choose from {list(by_name)}.")
        return by_name[key]

    def to_frame(self) -> pd.DataFrame:
        frames = {group.name: group.to_frame() for group in self}
        return pd.concat(frames, names=["group"]).reset_index("group").reset_index(drop=True)

    def __repr__(self) -> str:
        lines = [repr(group) for group in self]
        if self.silent:
            lines.append(f"Silent in the atlas: {' '.join(map(str, self.silent))}")
        return "\n".join(lines)


def cluster(
    model: Model,
    neurons: Iterable[Neuron],
    *,
    groups: int = 6,
    cases: Cases | None = None,
    atlas: Atlas | None = None,
    embedder: PathLike = MINILM,
) -> Clusters:
    """Sorts neurons by their exemplars, and returns `Clusters` of at most `groups` concepts. Each is named by its
    commonest tokens and the nearest built-in phrase.

        wb.cluster(model, wb.attribute(model, cases).top(40), cases=cases)

    A neuron is placed by the sign that matters for `cases`, or without them by its stronger sign. A name is a
    suggestion: `wb.describe(model, group, describer=lambda _: group.name)` tests one.
    """
    check_model(model)
    check_count("groups", groups)
    listed = list(dict.fromkeys(check_neurons(model, neurons)))
    task = None if cases is None else MarginTask(model, cases)
    embed = load_embedder(embedder)
    atlas = resolve_atlas(model, atlas)  # the slow step, so everything else is checked first

    if isinstance(neurons, Concept):
        signed_neurons = neurons.signed_neurons(model)
    elif task is not None:
        signed_neurons = signs_on_cases(task, listed)
    else:
        signed_neurons = stronger_signs(atlas, listed)
    silent = [neuron for neuron, sign in signed_neurons if not atlas[neuron].side(sign).exemplars]
    active = [signed for signed in signed_neurons if signed.neuron not in silent]
    if not active:
        raise WorkbenchError("None of these neurons fired in the atlas. Make one from text on which they do.")

    meanings = NeuronVectors(atlas, embed)
    vectors = meanings.of_neurons(active)
    concepts: dict[str, Concept] = {}
    for rows in _group_rows(vectors, groups):
        centre = vectors[rows].mean(0)
        scores, order = (vectors[rows] @ centre).sort(descending=True)
        members = [active[rows[place]] for place in order.tolist()]
        name = _unused_name(_name_group(meanings, members, centre), taken=concepts)
        concepts[name] = Concept.of(model, atlas, name, members, scores.tolist())
    return Clusters(list(concepts.values()), silent)


def _group_rows(vectors: Tensor, most_groups: int) -> list[np.ndarray]:
    """The rows of each group of similar vectors, the largest group first."""
    if len(vectors) == 1:
        return [np.array([0])]
    tree = hierarchy.linkage(vectors.numpy(), "ward")  # average linkage would leave one large group and a few strays
    group_of_row = hierarchy.fcluster(tree, most_groups, "maxclust")
    groups = [np.flatnonzero(group_of_row == group) for group in np.unique(group_of_row)]
    return sorted(groups, key=len, reverse=True)


def _name_group(meanings: NeuronVectors, members: list[SignedNeuron], centre: Tensor) -> str:
    """A name in the form of a label, so that `wb.describe` can test it."""
    exemplars = []
    for neuron, sign in members:
        exemplars += meanings.atlas[neuron].side(sign).exemplars
    tokens = list(common_tokens(exemplars))[:3]
    (phrase,) = meanings.nearest_phrases(centre, 1)
    return f"{', '.join(map(quoted, tokens))} near {phrase}"


def _unused_name(name: str, taken: Container[str]) -> str:
    candidate = name
    number = 1
    while candidate in taken:
        number += 1
        candidate = f"{name} ({number})"
    return candidate
