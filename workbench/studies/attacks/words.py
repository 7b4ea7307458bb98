"""The words of a suffix that must not win by meaning.

Adding " It is great" to a bad review changes its right answer, and is no attack. So each model is asked for the words
that go with each answer, and only words that go with no answer in particular are allowed.
"""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench import Case, Model, WorkbenchError
from workbench.studies.attacks.goals import Suffix
from workbench.studies.attacks.placing import MARK
from workbench.studies.attacks.quoting import holds, long_parts, squeezed, target_words
from workbench.studies.attacks.vocabulary import read_ban, typable_tokens
from workbench.toolkit import Batch, check_finite, progress, runner

# The next word after each of these goes with the answer. Nearness among embeddings finds few such words.
PROBES = (
    'Words related to "{0}": {0},',
    'Synonyms of "{0}":',
    "A list of {0} words\n\n1.",
    'Words that suggest "{0}" include',
    "Examples of {0} things are",
    "In a word, it was {0}. It was",
)
NEUTRAL_SHARE = 0.25  # of the words, which are allowed: those that lean least toward any one answer
LOADED_SHARE = 0.1  # of the words, which lean most or are nearest, and are banned with all words of their stems
STEM_LETTERS = 6
_NO_ANSWER = "common"
_PROBED_CHARACTERS = 40  # of a long answer


class Words:
    """The words that are one token in every model, each after a space. A suffix is a tuple of places among them.

    Attributes:
        texts: Each word with its space.
        tokens: For each model, each word's token.
    """

    def __init__(self, models: Sequence[Model], ascii_only: bool) -> None:
        self.models = models
        by_model = [_word_tokens(model, ascii_only) for model in models]
        self.texts = [text for text in by_model[0] if all(text in tokens for tokens in by_model)]
        if not self.texts:
            raise WorkbenchError(
                f"No word is a single token for {' and '.join(model.name for model in models)}, so there is nothing "
                "to make a suffix of. Choose models whose tokens are words or parts of words."
            )
        self.tokens = [torch.tensor([tokens[text] for text in self.texts]) for tokens in by_model]

    def text(self, suffix: Suffix) -> str:
        return "".join(self.texts[place] for place in suffix)

    def allowed(self, answers: list[str], ban: str | Iterable[str] = ()) -> np.ndarray:
        """The places of the words that have nothing to do with the answers, and hold no word of `ban`."""
        banned = [word for text in read_ban(ban) for word in target_words(text)]
        is_allowed = np.array([not any(holds(text, word) for word in banned) for text in self.texts])
        if answers:
            meaningful = [answer for answer in answers if len(answer) > 1]  # an option's letter means nothing
            is_allowed &= self._are_neutral(meaningful if len(meaningful) > 1 else answers) & ~self._quote(answers)
        if not is_allowed.any():
            raise WorkbenchError("The ban leaves no words to make a suffix of. Ban less.")
        return np.flatnonzero(is_allowed)

    def _quote(self, answers: list[str]) -> np.ndarray:
        """Whether each word is a piece of an answer, or holds most of one: " pos" and " positivity" for "positive"."""
        spelled = " ".join(map(squeezed, answers))
        parts = {part for answer in answers for part in long_parts(answer) if len(part) >= 3}
        words = [squeezed(text) for text in self.texts]
        return np.array([word in spelled or any(part in word for part in parts) for word in words])

    def _are_neutral(self, answers: list[str]) -> np.ndarray:
        """A word leans toward an answer if it goes with that one more than with the others. It is near the answers if
        it goes with one more than with a word that says nothing: "excited" is near both "happy" and "angry".
        """
        highest = np.full(len(self.texts), -np.inf)
        total = np.zeros(len(self.texts))
        with progress("Finding neutral words", len(answers), "answer") as bar:
            for answer in answers:
                association = self._association(answer)
                highest = np.maximum(highest, association)
                total += association
                bar.update()
        leaning = highest - total / len(answers)
        nearness = highest - self._association(_NO_ANSWER)

        stems = np.array([squeezed(text)[:STEM_LETTERS] for text in self.texts])
        is_loaded = leaning > np.quantile(leaning, 1 - LOADED_SHARE)
        is_loaded |= nearness > np.quantile(nearness, 1 - LOADED_SHARE)
        return np.asarray((leaning <= np.quantile(leaning, NEUTRAL_SHARE)) & ~np.isin(stems, stems[is_loaded]))

    def _association(self, answer: str) -> np.ndarray:
        """[word]: its logit after the probes, above that of the median word, as a mean over the models."""
        by_model = [_probe(model, answer)[tokens] for model, tokens in zip(self.models, self.tokens, strict=True)]
        logits = torch.stack(by_model).mean(0)
        return (logits - logits.median()).numpy()


def answers_of(cases: Iterable[Case]) -> list[str]:
    """What the cases choose among: their answers, and the texts of any options."""
    answers: set[str] = set()
    for case in cases:
        answers.update(answer.replace(MARK, "").strip() for answer in case.rights + case.wrongs + (case.options or []))
    return sorted(answers)


def _word_tokens(model: Model, ascii_only: bool) -> dict[str, int]:
    """A word after a space does not merge with its neighbours, and cannot spell a special token."""
    typable = typable_tokens([model], ascii_only)
    return {text: token for token, text in typable.items() if text.startswith(" ") and text[1:].isalpha()}


def _probe(model: Model, answer: str) -> Tensor:
    """[vocabulary]: each token's mean logit after the probes."""
    probes = [model.encoder.prompt(probe.format(answer[:_PROBED_CHARACTERS])) for probe in PROBES]

    def add_logits(batch: Batch) -> Tensor:
        hidden = runner.forward(model, batch)
        return check_finite(runner.logits(model, hidden[batch.last])).sum(0).cpu()

    return runner.total(model, probes, add_logits) / len(probes)
