"""Where in the model's reply the explorer measures a case."""

import re
from dataclasses import replace
from typing import NamedTuple

import torch

from workbench import Case, Model, WorkbenchError, margins
from workbench.toolkit import evaluate_cases, move_to_answers, move_to_word, prompt_text

_IMPROBABLE = 0.1  # for the two answers together, where the prompt ends
_WORD = re.compile(r"\w+(?:[.,'’-]\w+)*")
_MOST_WORDS = 80


class Place(NamedTuple):
    typed: Case
    reply: str  # the unedited model's, to the typed prompt
    case: Case  # what is measured
    note: str  # how it came to differ from the typed one, or why it should

    def pieces(self) -> list[tuple[str, re.Match[str]]]:
        """The reply's words, each as it is shown, with the marks that follow it."""
        words = list(_WORD.finditer(self.reply))
        ends = [word.start() for word in words[1:]] + [len(self.reply)]
        pieces = [(self.reply[word.start() : end].strip(), word) for word, end in zip(words, ends, strict=False)]
        return pieces[:_MOST_WORDS]

    def at_word(self, word: re.Match[str]) -> "Place":
        case = _as_pair(move_to_word(self.typed, self.reply[: word.start()], word[0]))
        return self._replace(case=case, note=_describe(case, self.reply[: word.start()], "the word that you clicked"))


def find_place(model: Model, typed: Case) -> Place:
    """Where the prompt ends, unless the answers are improbable there and the reply gives one later."""
    try:
        with torch.no_grad():
            alone = [replace(typed, correct=answer, wrong=None) for answer in typed.rights + typed.wrongs]
            probability = float(margins(model, alone).exp().sum())
        replies = evaluate_cases(model, [typed])
    except WorkbenchError as error:  # there is only one case, so its number says nothing
        raise WorkbenchError(re.sub(r"^Case \d: ", "", str(error))) from None
    (reply,) = replies.replies
    if probability >= _IMPROBABLE:
        return Place(typed, reply, typed, "")
    why = f"Where the prompt ends, the two answers have a probability of {probability:.1%}."
    (moved,) = move_to_answers(replies)
    if moved.prompt == typed.prompt and _as_pair(moved) == typed:
        return Place(typed, reply, typed, f"{why} No later place in the reply was found, so they are measured there.")
    before = prompt_text(moved.prompt)[len(prompt_text(typed.prompt)) :].removeprefix(" → ")
    case = _as_pair(moved)
    return Place(typed, reply, case, f"{why} {_describe(case, before, 'the answer in the reply')}")


def _as_pair(case: Case) -> Case:
    return replace(case, correct=case.rights[0], wrong=case.wrongs[0])


def _describe(case: Case, before: str, place: str) -> str:
    where = f"after {before.strip()!r}" if before.strip() else "at the reply's start"
    return f"Measuring at {place}: {case.rights[0].strip()!r} against {case.wrongs[0].strip()!r}, {where}."
