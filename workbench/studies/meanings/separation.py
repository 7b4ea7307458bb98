"""`wb.separation`, the test of a concept: do its neurons tell passages on its topic from the others?"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from workbench import Model, WorkbenchError
from workbench import topics as bundled_topics
from workbench.studies.meanings.clustering import Clusters
from workbench.studies.meanings.concepts import Concept
from workbench.studies.meanings.indexing import WINDOW
from workbench.studies.meanings.signs import iter_firing
from workbench.toolkit import Result, Text, check_model, in_pieces, naming, read_text, table, text_windows


@dataclass(frozen=True, eq=False, repr=False)
class Separation(Result):
    """How well some concepts pick out the passages of some topics, from `wb.separation`.

    Attributes:
        concepts, topics: Their names.
        auc: [concept, topic], the chance that a topic's passage beats another's.
        strengths: [passage, concept], the mean of (activation / level)².
        topic_of: [passage], the index of its topic in `topics`.
    """

    _derived = ("auc",)
    concepts: list[str]
    topics: list[str]
    topic_of: np.ndarray
    strengths: np.ndarray

    @property
    def auc(self) -> np.ndarray:
        columns = []
        for topic in range(len(self.topics)):
            on_topic = self.strengths[self.topic_of == topic]
            off_topic = self.strengths[self.topic_of != topic]
            wins = stats.mannwhitneyu(on_topic, off_topic, method="asymptotic").statistic  # [concept], of all pairs
            columns.append(wins / len(on_topic) / len(off_topic))
        return np.stack(columns, axis=1)

    def to_frame(self) -> pd.DataFrame:
        """Each concept's AUC on the topic of its name, if there is one, and on the topic that it picks out best."""
        auc = self.auc
        on_named_topic = []
        for name, by_topic in zip(self.concepts, auc, strict=True):
            on_named_topic.append(by_topic[self.topics.index(name)] if name in self.topics else np.nan)
        return pd.DataFrame(
            {
                "concept": self.concepts,
                "auc": on_named_topic,
                "best_topic": [self.topics[topic] for topic in auc.argmax(1)],
                "best_auc": auc.max(1),
            }
        )

    def __repr__(self) -> str:
        return f"Separation of {len(self.topic_of)} passages; 0.5 is chance:\n{table(self.to_frame().round(3))}"


def separation(
    model: Model,
    concepts: Concept | Iterable[Concept] | Mapping[str, Concept],
    topics: Mapping[str, Text] | None = None,
) -> Separation:
    """Returns a `Separation`, which says how well each concept's activity picks out the passages of each topic. The
    default topics are `wb.topics(held_out=True)`.

        wb.separation(model, {"dates": wb.find_concept(model, "months and dates")})

    It is a test only if the passages are in neither the atlas nor the examples that found the concept.
    """
    check_model(model)
    by_name = _concepts_by_name(concepts)
    if topics is None:
        topics = bundled_topics(held_out=True)
    if not isinstance(topics, Mapping) or len(topics) < 2:
        raise WorkbenchError("Give at least two topics, as a dict of names and passages, to tell apart.")

    passages: list[str] = []
    topic_of = []
    for topic, text in enumerate(topics.values()):
        for passage in read_text(text):
            passages.append(passage)
            topic_of.append(topic)
    return Separation(
        concepts=[str(name) for name in by_name],
        topics=[str(name) for name in topics],
        topic_of=np.array(topic_of),
        strengths=_strengths(model, list(by_name.values()), passages),
    )


def _concepts_by_name(concepts: Any) -> Mapping[str, Concept]:
    if isinstance(concepts, Concept):
        return {concepts.name: concepts}
    if isinstance(concepts, Mapping) and _are_concepts(list(concepts.values())):
        return concepts
    if isinstance(concepts, Clusters | list | tuple) and _are_concepts(list(concepts)):
        by_name = {concept.name: concept for concept in concepts}
        if len(by_name) == len(concepts):
            return by_name
    raise WorkbenchError("Give a concept from wb.find_concept, or several with distinct names, as a list or a dict.")


def _are_concepts(items: list[Any]) -> bool:
    return bool(items) and all(isinstance(item, Concept) for item in items)


def _strengths(model: Model, concepts: list[Concept], passages: list[str]) -> np.ndarray:
    """[passage, concept]: the mean of (activation / level)² over the passage's tokens and the concept's neurons."""
    signed_neurons = []
    levels = []
    for concept in concepts:
        signed_neurons += concept.signed_neurons(model)
        levels += concept.levels
    concept_sizes = [len(concept) for concept in concepts]

    windows = []
    passage_of_window = []
    for number, passage in enumerate(passages):
        with naming(f"The passage {passage!r:.80}"):
            for window in text_windows(model, in_pieces([passage], WINDOW), WINDOW):
                windows.append(window)
                passage_of_window.append(number)

    sums = np.zeros((len(passages), len(concepts)))
    n_tokens = np.zeros((len(passages), 1))
    scales = torch.tensor(levels)
    for row, firing in iter_firing(model, windows, signed_neurons):
        by_neuron = (firing / scales).square().sum(0)
        sums[passage_of_window[row]] += [float(part.mean()) for part in by_neuron.split(concept_sizes)]
        n_tokens[passage_of_window[row]] += len(firing)
    return sums / n_tokens
