"""When the cases of a diagnosis are moved to the answers in the model's replies, and take the replies' spelling."""

from dataclasses import replace
from typing import NamedTuple

from workbench import Case, Evaluation, Model, Split
from workbench.toolkit import Prompt, evaluate_cases, move_to_answers, prompt_text

# After plain text or a prefill, a few replies give their answer later by chance, and their words may change which
# answer is right. So this share of them must, for the cases to be moved.
_MIN_LATER = 0.25
_MIN_PLACED = 0.25  # the share of replies that must have a place for their answer, for any to be of use


class Placed(NamedTuple):
    split: Split
    note: str  # a sentence on the cases that were moved, if any were
    given_prompts: dict[str, Prompt]  # by the text of a moved search case's prompt, the prompt that it had before


def ask(model: Model, cases: list[Case], label: str) -> Evaluation | None:
    """Pairs of sentences have no replies."""
    asked = [case for case in cases if not case.is_sentences]
    return evaluate_cases(model, asked, label=label) if asked else None


def often_has_place(replies: Evaluation | None) -> bool:
    """A model that rambles names a number now and then. That is read as a wrong answer, but it has no place."""
    if replies is None:
        return False
    n_placed = len(replies.cases) - len(move_to_answers(replies).stayed)
    return n_placed >= _MIN_PLACED * len(replies.cases)


def place_split(model: Model, split: Split, validation: Evaluation | None, held_out: Evaluation | None) -> Placed:
    """The replies to the validation cases decide. If they change nothing, the search cases are not even asked."""
    may_move = validation is not None and _answers_later(validation)
    is_informative = may_move or often_has_place(validation)
    if not is_informative or _place(split.validation, validation, may_move) == split.validation:
        return Placed(split, "", {})
    replies = [ask(model, split.search, "Finding the answers"), validation, held_out]
    placed = Split(*(_place(part, said, may_move) for part, said in zip(split, replies, strict=True)))
    if not may_move:
        return Placed(placed, "", {})

    n_cases = sum(map(len, split))
    n_moved = sum(len(said.cases) - len(move_to_answers(said).stayed) for said in replies if said)
    note = f"{n_moved} of {n_cases} cases are measured where the model's own reply gives its answer."
    if n_moved < n_cases:
        note += " The others stay where their prompts end, as their replies have no such place."
    given_prompts = {}
    for given, case in zip(split.search, placed.search, strict=True):
        if case.prompt != given.prompt:
            given_prompts[prompt_text(case.prompt)] = given.prompt
    return Placed(placed, note, given_prompts)


def place_kept(model: Model, cases: list[Case]) -> list[Case]:
    """Cases to keep are moved if they leave the whole reply to the model."""
    if all(case.is_sentences or case.is_continued for case in cases):
        return cases
    return _place(cases, ask(model, cases, "Finding the answers to keep"), may_move=True)


def _answers_later(replies: Evaluation) -> bool:
    later = []
    for case, moved in zip(replies.cases, move_to_answers(replies), strict=True):
        if moved.prompt != case.prompt:
            later.append(case)
    return len(later) >= _MIN_LATER * len(replies.cases) or any(not case.is_continued for case in later)


def _place(cases: list[Case], replies: Evaluation | None, may_move: bool) -> list[Case]:
    """An answer that is given at once always lends its spelling, as "Yes" does to "yes"."""
    if replies is None:
        return cases
    at_answers = iter(move_to_answers(replies))
    placed = []
    for case in cases:
        moved = case if case.is_sentences else next(at_answers)
        # All cases with no wrong answer get theirs by one rule, or those would give the labels away.
        if case.wrong is None:
            moved = replace(moved, wrong=None)
        is_new = may_move if moved.prompt != case.prompt else _answers(moved) != _answers(case)
        placed.append(moved if is_new else case)
    return placed


def _answers(case: Case) -> tuple[str, set[str]]:
    """The right one that is trained on, and all of them."""
    return case.rights[0].strip(), {answer.strip() for answer in case.rights + case.wrongs}
