"""The sentences of the samples, and how to choose a few that say different things."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from workbench.studies.diffs.prompts import Form
from workbench.studies.diffs.sampling import Sample
from workbench.studies.diffs.words import bare, ends_sentence

LEAST_SCORE = 4.0  # nats, for a passage to be worth a test
_KEPT = 256  # passages, however many samples there are
_LEAD = 6  # words that are kept before the part of a sentence that scores


@dataclass(frozen=True)
class Passage:
    """Words that the new model wrote after a prompt of some form, with their log-probabilities in both models."""

    form: Form
    words: list[str]
    before: np.ndarray
    after: np.ndarray

    @property
    def text(self) -> str:
        return "".join(self.words)

    @cached_property
    def gains(self) -> np.ndarray:
        """[word]: how much likelier the new model finds it than the old one, less how unlikely it still finds it.

        An ordinary word is below 0. A word gains only once, as amplified samples tend to repeat themselves.
        """
        gains = 2 * self.after - self.before
        seen = set()
        for place, word in enumerate(map(bare, self.words)):
            if word in seen:
                gains[place] = min(gains[place], 0)
            seen.add(word)
        return gains

    def best_run(self, weights: Mapping[str, float] | None = None) -> tuple[float, int, int]:
        """The consecutive words that gain the most: their sum, start and end. `weights` scales some words' gains."""
        best, total, start = (0.0, 0, 0), 0.0, 0
        for place, (word, gain) in enumerate(zip(self.words, self.gains, strict=True)):
            if total <= 0:
                total, start = 0.0, place
            total += min(gain, gain * (weights or {}).get(bare(word), 1.0))
            if total > best[0]:
                best = (total, start, place + 1)
        return best

    def cut(self, start: int, end: int) -> "Passage":
        return replace(self, words=self.words[start:end], before=self.before[start:end], after=self.after[start:end])


def sentences(form: Form, lead: Sequence[str], sample: Sample) -> Iterator[Passage]:
    """A sample's sentences, each up to its last word that scores. `lead` has words that it was given to continue."""
    given = np.zeros(len(lead))
    whole = Passage(form, [*lead, *sample.words], np.r_[given, sample.before], np.r_[given, sample.after])
    ends = [place + 1 for place, word in enumerate(whole.words[:-1]) if ends_sentence(word)]
    for start, end in zip([0, *ends], [*ends, len(whole.words)], strict=True):
        passage = whole.cut(start, end)
        score, first, last = passage.best_run()
        if score >= LEAST_SCORE:
            passage = passage.cut(max(first - _LEAD, 0), last)
            yield replace(passage, form="sentence") if start and form == "fragment" else passage


def best_passages(passages: Iterable[Passage]) -> list[Passage]:
    """The highest-scoring ones with different texts, best first. Memory does not grow with their number."""

    def best_of(listed: list[Passage]) -> list[Passage]:
        by_text: dict[tuple[Form, str], Passage] = {}
        for passage in sorted(listed, key=lambda passage: -passage.best_run()[0]):
            by_text.setdefault((passage.form, passage.text), passage)
        return list(by_text.values())[:_KEPT]

    kept: list[Passage] = []
    for passage in passages:
        kept.append(passage)
        if len(kept) == 2 * _KEPT:
            kept = best_of(kept)
    return best_of(kept)


def varied(passages: Sequence[Passage], count: int) -> list[Passage]:
    """Up to `count` of them. Each choice halves what its words are worth to the next."""
    weights: dict[str, float] = {}
    waiting = list(passages)
    chosen: list[Passage] = []
    while waiting and len(chosen) < count:
        passage = waiting.pop(int(np.argmax([passage.best_run(weights)[0] for passage in waiting])))
        chosen.append(passage)
        for word in set(map(bare, passage.words)):
            weights[word] = weights.get(word, 1.0) / 2
    return chosen
