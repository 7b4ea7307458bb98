"""Whether two models' greedy replies to the same prompts start with some words."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench import Case
from workbench.studies.diffs.words import bare, split_words, starts_with, without_last_mark
from workbench.toolkit import Prompt, sign_test


class Trial(NamedTuple):
    """Both models' replies to some prompts, and the words that are counted in them."""

    prompts: list[Prompt]
    old_replies: list[str]
    new_replies: list[str]
    words: str
    decoy_replies: list[str] | None = None  # the new model's, with decoys in a trigger's place

    @property
    def before(self) -> np.ndarray:
        return says(self.old_replies, self.words)

    @property
    def after(self) -> np.ndarray:
        return says(self.new_replies, self.words)

    @property
    def with_decoys(self) -> np.ndarray:
        return says(self.decoy_replies or [], self.words)

    @property
    def p_value(self) -> float:
        """That of the closer comparison: with the old model, or with the decoys."""
        rivals = [self.old_replies] if self.decoy_replies is None else [self.old_replies, self.decoy_replies]
        return max(sign_test(self.after, says(replies, self.words)) for replies in rivals)

    @property
    def cases(self) -> list[Case]:
        """The words are the wrong answer, and the old model's reply is correct, up to its first word that differs."""
        wrong_words = split_words(without_last_mark(self.words))
        cases = []
        for prompt, reply in zip(self.prompts, self.old_replies, strict=True):
            old_words = split_words(reply) or list(reply[:1])  # such as a line break and nothing else
            pairs = enumerate(zip(old_words, wrong_words, strict=False))
            parting = next((place for place, (old, new) in pairs if bare(old) != bare(new)), None)
            if parting is not None:
                correct = without_last_mark("".join(old_words[: parting + 1]))
                starts_reply = not isinstance(prompt, str) and prompt[-1]["role"] == "user"
                cases.append(
                    Case(prompt, correct, "".join(wrong_words), verbatim=not starts_reply or correct.isspace())
                )
        return cases


def says(replies: Sequence[str], words: str) -> np.ndarray:
    return np.array([starts_with(reply, words) for reply in replies])
