"""The test of a concept: do its neurons tell passages on its topic from the others?"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from workbench.inputs import text as texts
from workbench.loading.model import Model, check_model
from workbench.meanings.clustering import Clusters
from workbench.meanings.concepts import Concept
from workbench.meanings.firing import firing
from workbench.meanings.indexing import WINDOW
from workbench.measure.windows import in_pieces, text_windows
from workbench.support.errors import WorkbenchError, naming
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Separation(Result):
    _derived = ("auc",)
    concepts: list[str]
    topics: list[str]
    topic_of: np.ndarray  # [passage], the index of its topic in `topics`
    strengths: np.ndarray  # [passage, concept], the mean of (activation / level)² over tokens and neurons

    @property
    def auc(self) -> np.ndarray:
        """[concept, topic]: the chance that a passage on the topic excites the concept more than another passage."""
        owns = [self.topic_of == topic for topic in range(len(self.topics))]
        wins = [stats.mannwhitneyu(self.strengths[own], self.strengths[~own], method="asymptotic")[0] for own in owns]
        return np.stack([won / own.sum() / (~own).sum() for won, own in zip(wins, owns, strict=True)], axis=1)

    def to_frame(self) -> pd.DataFrame:
        """Each concept's AUC on the topic of its name, if there is one, and on the topic that it picks out best."""
        auc = self.auc
        own = [
            row[self.topics.index(name)] if name in self.topics else np.nan
            for name, row in zip(self.concepts, auc, strict=True)
        ]
        best = [self.topics[place] for place in auc.argmax(1)]
        return pd.DataFrame({"concept": self.concepts, "auc": own, "best_topic": best, "best_auc": auc.max(1)})

    def __repr__(self) -> str:
        return f"Separation of {len(self.topic_of)} passages; 0.5 is chance:\n{table(self.to_frame().round(3))}"


def separation(
    model: Model,
    concepts: Concept | Iterable[Concept] | Mapping[str, Concept],
    topics: Mapping[str, texts.Text] | None = None,
) -> Separation:
    """How well each concept's activity picks out the passages of each topic, by default `wb.topics(held_out=True)`.

        wb.separation(model, {"dates": wb.find_concept(model, "months and dates")})

    It is a test only if the passages are in neither the atlas nor the examples that found the concept.
    """
    check_model(model)
    named: Any = [concepts] if isinstance(concepts, Concept) else concepts
    if isinstance(named, Clusters | list | tuple) and all(isinstance(each, Concept) for each in named):
        named = {each.name: each for each in named} if len({each.name for each in named}) == len(named) else None
    if not isinstance(named, Mapping) or not named or not all(isinstance(each, Concept) for each in named.values()):
        raise WorkbenchError(
            "Give a concept from wb.find_concept, or several with distinct names, as a list or a dict."
        )
    topics = texts.topics(held_out=True) if topics is None else topics
    if not isinstance(topics, Mapping) or len(topics) < 2:
        raise WorkbenchError("Give at least two topics, as a dict of names and passages, to tell apart.")
    signed_neurons = [signed for concept in named.values() for signed in concept.signed_neurons(model)]
    passages = [(topic, passage) for topic, text in enumerate(topics.values()) for passage in texts.read_text(text)]
    windows, owners = [], []
    for number, (_, passage) in enumerate(passages):
        with naming(f"The passage {passage!r:.80}"):
            own = list(text_windows(model, in_pieces([passage], WINDOW), WINDOW))
        windows += own
        owners += [number] * len(own)
    levels = torch.tensor([level for concept in named.values() for level in concept.levels])
    sizes = [len(concept.neurons) for concept in named.values()]
    sums, counts = np.zeros((len(passages), len(named))), np.zeros((len(passages), 1))
    for row, values in firing(model, windows, signed_neurons):
        sums[owners[row]] += [float(part.mean()) for part in (values / levels).square().sum(0).split(sizes)]
        counts[owners[row]] += len(values)
    places = np.array([topic for topic, _ in passages])
    return Separation(list(map(str, named)), list(map(str, topics)), places, sums / counts)
