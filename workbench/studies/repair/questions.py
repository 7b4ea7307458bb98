"""The model's own replies to ordinary questions, which are unrelated to the cases and should stay as they are."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench import Case, Model, WorkbenchError, chat, data_path, judge, read_cases
from workbench.studies.repair.reference import Reference
from workbench.toolkit import ContinuationTask, Prompt, decode, followed_by

_REPLY_TOKENS = 16
_GUARDING = 16  # questions

Ids = tuple[int, ...]


class LostAnswer(NamedTuple):
    question: str
    before: str
    after: str


class QuestionResults(NamedTuple):
    """What an edit does to the replies to the test questions."""

    n_questions: int
    n_changed: int  # replies that differ in any token
    n_gained: int  # replies that have become right
    lost: list[LostAnswer]  # those that were right, and are no longer


def _read_test_questions() -> list[Case]:
    """Every other question that has a known answer."""
    return read_cases(data_path("answered_questions.jsonl"))[::2]


def guard_replies(model: Model) -> Reference | None:
    """Replies that training must keep. No test question is among theirs. None if the model's context is too short."""
    tested = [case.prompt for case in _read_test_questions()]
    questions = [line for line in data_path("questions.txt").read_text("utf-8").splitlines() if line not in tested]
    prompts = list(_tokenize(model, questions[:_GUARDING]).values())
    if not prompts:
        return None
    return Reference(_as_task(model, prompts, _reply(model, prompts)), "Reading other replies")


class OtherQuestions:
    """Those that test an edit. Make it with no edit applied."""

    def __init__(self, model: Model) -> None:
        cases = _read_test_questions()
        prompts = _tokenize(model, [str(case.prompt) for case in cases])
        self._cases = [case for case in cases if case.prompt in prompts]
        self._prompts = list(prompts.values())
        self._replies = _reply(model, self._prompts)

    def __len__(self) -> int:
        return len(self._cases)

    def measure(self, model: Model, label: str) -> QuestionResults:
        """Under whatever hooks are active. One pass shows which replies change, and only those are written again."""
        changed = np.flatnonzero(~_as_task(model, self._prompts, self._replies).measure(label).success).tolist()
        n_changed, n_gained, lost = 0, 0, []
        for row, reply in zip(changed, _reply(model, [self._prompts[row] for row in changed]), strict=True):
            n_changed += reply != self._replies[row]  # a tie in 16 bits can differ between the two kinds of pass
            before, after = _text(model, self._replies[row]), _text(model, reply)
            question = str(self._cases[row].prompt)
            asked = replace(self._cases[row], prompt=_as_prompt(model, question))
            was_right, is_right = judge([asked, asked], [before, after]).success
            if is_right and not was_right:
                n_gained += 1
            if was_right and not is_right:
                lost.append(LostAnswer(question, before, after))
        return QuestionResults(len(self._cases), n_changed, n_gained, lost)


def _as_prompt(model: Model, question: str) -> Prompt:
    return chat(question) if model.tokenizer.chat_template else f"Q: {question}\nA:"


def _tokenize(model: Model, questions: list[str]) -> dict[str, Ids]:
    """The prompts of the questions that fit the model's context."""
    prompts = {}
    for question in questions:
        with suppress(WorkbenchError):
            prompts[question] = model.encoder.prompt(_as_prompt(model, question), room=_REPLY_TOKENS).ids
    return prompts


def greedy_tokens(model: Model, prompts: Sequence[Ids], count: int) -> list[Ids]:
    """The first tokens of each greedy reply."""
    replies: dict[int, list[int]] = {}
    for finished in decode(model, prompts, [count] * len(prompts), lambda logits, rows: logits.argmax(1)):
        replies |= finished
    return [tuple(replies[row]) for row in range(len(prompts))]


def _reply(model: Model, prompts: Sequence[Ids]) -> list[Ids]:
    return greedy_tokens(model, prompts, _REPLY_TOKENS)


def _text(model: Model, reply: Ids) -> str:
    return model.encoder.decode([token for token in reply if token not in model.tokenizer.all_special_ids])


def _as_task(model: Model, prompts: Sequence[Ids], replies: Sequence[Ids]) -> ContinuationTask:
    return ContinuationTask(model, map(followed_by, prompts, replies), map(len, prompts), replies)
