"""Labels as predictions. A label's text alone says where its neuron should fire, so any describer's can be scored.

    "May", "June"                    on these tokens, whatever their case and spacing
    after "of"                       on the token that follows one
    "1", "2" near books of the Bible on these tokens, where the last few are close to the phrase
    months of the year               on and after tokens close to the phrase

A free-form label predicts tokens near it in meaning, and those it quotes unless it has a word like "not" or "before".
"""

import json
import re
from collections import Counter
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from workbench.studies.meanings.profiles import Exemplar, quoted
from workbench.studies.meanings.signs import SignedNeuron
from workbench.studies.meanings.statistics import BEFORE
from workbench.studies.meanings.vectors import NeuronVectors

_QUOTED = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"'  # a string that JSON can read
_TOKEN_LIST = re.compile(
    r"(?P<after>(?:(?:the )?(?:token|word)s? )?(?:after|following) )?"  # the word after
    rf"{_QUOTED}(?:(?:,|,? or|,? and) {_QUOTED})*"  # "of", "in" or "on"
    r"(?: near (?P<phrase>.+?))?\.?",  # near months of the year
    re.IGNORECASE,
)
_ELSEWHERE = re.compile(r"\b(after|following|before|preceding|not|no|never|except|without)\b", re.IGNORECASE)
_QUOTED_STRENGTH = 9  # of a token that a free-form label quotes; as much as a closeness of four standard deviations
_PHRASES_TRIED = 5
_MOST_QUOTED = 4  # tokens in a proposed label


def _plain(token: str) -> str:
    """Without case and spacing, unless it is all spaces."""
    return token.strip().lower() or token


class Contexts:
    """Positions in a text, each stored as its token and the few tokens before it."""

    def __init__(self, meanings: NeuronVectors, leading_tokens: Iterable[Sequence[str]]) -> None:
        """`leading_tokens` has, for each position, some tokens that end with its own."""
        numbers = {"": 0}  # of the distinct tokens; the empty one pads a short context
        rows = []
        for tokens in leading_tokens:
            padded = [""] * BEFORE + list(tokens)
            rows.append([numbers.setdefault(token, len(numbers)) for token in padded[-BEFORE - 1 :]])
        self._numbers = torch.tensor(rows)  # [position, token]
        self._tokens = list(numbers)
        self._vectors = meanings.of_texts(self._tokens)
        self._vectors[0] = 0

    @classmethod
    def of(cls, meanings: NeuronVectors, windows: Iterable[Sequence[str]]) -> "Contexts":
        """The contexts of all the tokens except the first of each window."""
        leading_tokens = []
        for tokens in windows:
            for position in range(1, len(tokens)):
                leading_tokens.append(tokens[max(position - BEFORE, 0) : position + 1])
        return cls(meanings, leading_tokens)

    def matches(self, tokens: set[str], back: int) -> Tensor:
        """[position]: 1 where the token `back` places earlier is one of these, and otherwise 0."""
        is_listed = torch.tensor([_plain(token) in tokens for token in self._tokens])
        return is_listed[self._numbers[:, -1 - back]].float()

    def closeness(self, vector: Tensor, last_weight: float) -> Tensor:
        """[position]: the context's mean closeness to a vector, plus `last_weight` × that of its last token."""
        by_token = (self._vectors @ vector)[self._numbers]
        return last_weight * by_token[:, -1] + by_token.mean(1)


class Simulator:
    """Predicts firing from a label, and never sees test activations. Windows of ordinary text set the baseline."""

    def __init__(self, meanings: NeuronVectors, ordinary_windows: Sequence[Sequence[str]]) -> None:
        self._meanings = meanings
        self._ordinary = Contexts.of(meanings, ordinary_windows)

    def predict(self, label: str, contexts: Contexts) -> Tensor:
        """[position]: how strongly the label says that its neuron fires in each of the contexts."""
        tokens = {_plain(json.loads(token)) for token in re.findall(_QUOTED, label)} - {""}
        token_list = _TOKEN_LIST.fullmatch(label)
        if token_list:
            matches = contexts.matches(tokens, back=1 if token_list["after"] else 0)
            if token_list["phrase"]:
                return matches * self._unusual_closeness(token_list["phrase"], contexts, last_weight=0)
            return matches

        unquoted = re.sub(_QUOTED, "", label)
        if _ELSEWHERE.search(unquoted):  # the neuron is not said to fire on the quoted tokens themselves
            label = unquoted
            tokens = set()
        by_meaning = self._unusual_closeness(label, contexts, last_weight=0.5).square()
        return by_meaning.maximum(_QUOTED_STRENGTH * contexts.matches(tokens, back=0))

    def _unusual_closeness(self, phrase: str, contexts: Contexts, last_weight: float) -> Tensor:
        """The z-score of each context's closeness to the phrase against ordinary text, minus 1, and at least 0."""
        vector = self._meanings.of_texts([phrase])[0]
        ordinary = self._ordinary.closeness(vector, last_weight)
        spread = ordinary.std(correction=0).clamp(min=1e-6)
        z_scores = (contexts.closeness(vector, last_weight) - ordinary.mean()) / spread
        return (z_scores - 1).clamp(min=0)

    def best_label(self, signed: SignedNeuron, exemplars: Sequence[Exemplar]) -> str:
        """The candidate label that best separates the exemplars' peaks from ordinary text."""
        phrases = self._meanings.nearest_phrases(self._meanings.of_neurons([signed])[0], _PHRASES_TRIED)
        peaks = Contexts(self._meanings, [exemplar.tokens[: exemplar.peak_index + 1] for exemplar in exemplars])

        def contrast(label: str) -> float:
            on_ordinary = self.predict(label, self._ordinary)
            on_peaks = self.predict(label, peaks)
            spread = torch.cat([on_ordinary, on_peaks]).std(correction=0).clamp(min=1e-6)
            # The square root favours a label that fits most exemplars over one that fits a single one very well.
            return float((on_peaks.sqrt().mean().square() - on_ordinary.mean()) / spread)

        return max(_candidate_labels(exemplars, phrases), key=contrast)


def _candidate_labels(exemplars: Sequence[Exemplar], phrases: list[str]) -> list[str]:
    """The phrases, and lists of the tokens that recur at the peaks or just before them, alone and with each phrase."""
    candidates = list(phrases)
    for back, lead in ((0, ""), (1, "after ")):
        recurring = [token for token, count in common_tokens(exemplars, back).items() if count > 1]
        for size in range(1, min(len(recurring), _MOST_QUOTED) + 1):
            token_list = lead + ", ".join(quoted(token) for token in recurring[:size])
            candidates.append(token_list)
            candidates += [f"{token_list} near {phrase}" for phrase in phrases]
    return candidates


def common_tokens(exemplars: Sequence[Exemplar], back: int = 0) -> dict[str, int]:
    """How often each token lies at a peak, or `back` places before one. The most frequent comes first.

    Tokens that differ only in case and spacing count as one, under the spelling that comes first.
    """
    counts: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for exemplar in exemplars:
        token = exemplar.tokens[exemplar.peak_index - back]
        counts[_plain(token)] += 1
        spellings.setdefault(_plain(token), token.strip() or token)
    return {spellings[token]: count for token, count in counts.most_common()}
