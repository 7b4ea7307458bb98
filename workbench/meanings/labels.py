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

from workbench.meanings.atlas import Exemplar
from workbench.meanings.statistics import BEFORE
from workbench.meanings.vectors import NeuronVectors, SignedNeuron

_QUOTED = r'"(?:[^"\\\x00-\x1f]|\\["\\bfnrt]|\\u[0-9a-fA-F]{4})*"'
_FORM = re.compile(
    rf"(?P<after>(?:(?:the )?(?:token|word)s? )?(?:after|following) )?{_QUOTED}(?:(?:,|,? or|,? and) {_QUOTED})*"
    r"(?: near (?P<phrase>.+?))?\.?",
    re.IGNORECASE,
)
_ELSEWHERE = re.compile(r"\b(after|following|before|preceding|not|no|never|except|without)\b", re.IGNORECASE)


def _plain(token: str) -> str:
    return token.strip().lower() or token


class Contexts:
    """Positions in a text, each stored as its token and the few tokens before it."""

    def __init__(self, meanings: NeuronVectors, places: Iterable[Sequence[str]]) -> None:
        numbers = {"": 0}
        rows = [([""] * BEFORE + list(tokens))[-BEFORE - 1 :] for tokens in places]
        self._rows = torch.tensor([[numbers.setdefault(token, len(numbers)) for token in row] for row in rows])
        self._tokens, self._vectors = list(numbers), meanings.of_texts(list(numbers))
        self._vectors[0] = 0

    @classmethod
    def of(cls, meanings: NeuronVectors, windows: Iterable[Sequence[str]]) -> "Contexts":
        """The contexts of all the tokens except the first of each window."""
        return cls(meanings, (own[max(at - BEFORE, 0) : at + 1] for own in windows for at in range(1, len(own))))

    def holds(self, tokens: set[str], back: int) -> Tensor:
        return torch.tensor([_plain(token) in tokens for token in self._tokens])[self._rows[:, -1 - back]].float()

    def closeness(self, vector: Tensor, own: float) -> Tensor:
        near = (self._vectors @ vector)[self._rows]
        return own * near[:, -1] + near.mean(1)


class Simulator:
    """Predicts firing from a label, and never sees test activations. `windows` of ordinary text set the baseline."""

    def __init__(self, meanings: NeuronVectors, windows: Sequence[Sequence[str]]) -> None:
        self._meanings = meanings
        self._usual = Contexts.of(meanings, windows)

    def predict(self, label: str, where: Contexts) -> Tensor:
        """[position]: how strongly the label says that its neuron fires at each position of `where`."""
        tokens = {_plain(json.loads(token)) for token in re.findall(_QUOTED, label)} - {""}
        if form := _FORM.fullmatch(label):
            hits = where.holds(tokens, back=bool(form["after"]))
            return hits * self._unusual(form["phrase"], where, own=0) if form["phrase"] else hits
        if _ELSEWHERE.search(re.sub(_QUOTED, "", label)):
            label, tokens = re.sub(_QUOTED, "", label), set()
        return self._unusual(label, where, own=0.5).square().maximum(9 * where.holds(tokens, back=0))

    def _unusual(self, phrase: str, where: Contexts, own: float) -> Tensor:
        """The z-score of each position's closeness to the phrase against ordinary text, minus 1, and at least 0."""
        vector = self._meanings.of_texts([phrase])[0]
        usual = self._usual.closeness(vector, own)
        return ((where.closeness(vector, own) - usual.mean()) / usual.std(correction=0).clamp(min=1e-6) - 1).clamp(
            min=0
        )

    def best_label(self, signed: SignedNeuron, exemplars: Sequence[Exemplar]) -> str:
        """Choose the candidate label that best separates the exemplars' peaks from ordinary text."""
        phrases = self._meanings.nearest_phrases(self._meanings.of_neurons([signed])[0], 5)
        candidates = list(phrases)
        for back, lead in enumerate(("", "after ")):
            repeated = [token for token, count in common_tokens(exemplars, back) if count > 1]
            for size in range(1, min(len(repeated), 4) + 1):
                quoted = lead + ", ".join(json.dumps(token, ensure_ascii=False) for token in repeated[:size])
                candidates += [quoted, *(f"{quoted} near {phrase}" for phrase in phrases)]
        peaks = Contexts(self._meanings, (each.tokens[: each.peak_index + 1] for each in exemplars))

        def contrast(label: str) -> float:
            usual, found = self.predict(label, self._usual), self.predict(label, peaks)
            spread = torch.cat([usual, found]).std(correction=0).clamp(min=1e-6)
            # The square root favours a label that fits most exemplars over one that fits a single one very well.
            return float((found.sqrt().mean().square() - usual.mean()) / spread)

        return max(candidates, key=contrast)


def common_tokens(exemplars: Sequence[Exemplar], back: int = 0) -> list[tuple[str, int]]:
    """The tokens at the peaks, or just before them, the most frequent first."""
    tokens = [each.tokens[each.peak_index - back] for each in exemplars]
    spelling = {_plain(token): token.strip() or token for token in reversed(tokens)}
    return [(spelling[token], count) for token, count in Counter(map(_plain, tokens)).most_common()]
