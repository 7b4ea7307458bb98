"""A case: a prompt, the answers that should follow it, and those that should not."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

from workbench.cases.options import check_options, letters_of, to_letter, with_options
from workbench.support.errors import WorkbenchError

MAX_CHARACTERS = 1_000_000  # of a prompt, an answer, a reply or an example, each of which is tokenised whole
Messages = list[dict[str, str]]
Prompt = str | Messages
Answers = str | list[str]


def chat(question: str, *, prefill: str = "", system: str | None = None) -> Messages:
    """Returns messages for a model's chat template. `prefill` starts the answer, and the model continues it.

    wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is")
    """
    turns = {"system": system, "user": question, "assistant": prefill or None}
    return [{"role": role, "content": content} for role, content in turns.items() if content is not None]


def check_prompt(prompt: Any, name: str = "prompt") -> Prompt:
    """The prompt as a string, or as a fresh list of messages."""
    prompt = array_to_list(prompt)
    if isinstance(prompt, str | list | tuple) and not prompt:
        raise WorkbenchError(f"The {name} is empty. Give some text for the model to continue.")
    if isinstance(prompt, str):
        check_length(len(prompt), name)
        return check_characters(prompt, name)
    if not isinstance(prompt, list | tuple) or not all(_is_message(turn) for turn in prompt):
        raise WorkbenchError(
            f"The {name} must be a string, or a list of messages with a 'role' and a text 'content', "
            f"not {prompt!r:.80}."
        )
    check_length(sum(len(turn["content"]) for turn in prompt), name)
    for turn in prompt:
        check_characters(turn["content"], name)
    return [dict(turn) for turn in prompt]


def _is_message(turn: Any) -> bool:
    return isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)


def array_to_list(value: Any) -> Any:
    """pandas gives a list in a Parquet file as an array. Any other value stays as it is."""
    return value.tolist() if getattr(value, "ndim", None) == 1 else value


def check_length(characters: int, name: str) -> None:
    if characters > MAX_CHARACTERS:
        raise WorkbenchError(
            f"The {name} has {characters:,} characters, and the limit is {MAX_CHARACTERS:,}. Shorten it."
        )


def check_characters(text: str, name: str) -> str:
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise WorkbenchError(
            f"The {name} holds half of a surrogate pair, which is no character: an emoji may have been cut in two. "
            "Remove it, or decode the text again as UTF-8."
        )
    return text


def prompt_key(prompt: Prompt) -> str:
    """A hashable stand-in for a prompt."""
    return json.dumps(prompt, sort_keys=True)


def prompt_text(prompt: Prompt) -> str:
    """A prompt on one line, for tables and figures."""
    return prompt if isinstance(prompt, str) else " → ".join(turn["content"] for turn in prompt)


class SlotValues(dict[str, Any]):
    """The `values` of a case that was made from a template."""


@dataclass(frozen=True)
class Case:
    """One test of a model: a prompt, the answers that should follow it, and those that should not.

        wb.Case("The keys to the cabinet", "are", "is", group="plural")

    Attributes:
        prompt: Text or chat messages. An empty one compares whole sentences.
        correct: The right answer, or a list of them.
        wrong: A wrong answer, a list of them, or None.
        group: The name of a subset to report separately.
        counterfactual: A second prompt, for patching.
        related: Cases with the same value stay in one split.
        verbatim: If true, answers get no leading space added.
        options: Listed in the prompt as A, B, C…; `correct` names one.
        values: What filled each slot of a template, or the other cells of its row in a file.
    """

    prompt: Prompt
    correct: Answers
    wrong: Answers | None = None
    _: KW_ONLY
    group: str | None = None
    counterfactual: Prompt | None = None
    related: str | None = None
    verbatim: bool = False
    options: list[str] | None = field(default=None, compare=False, repr=False)
    values: dict[str, Any] | None = field(default=None, compare=False, repr=False)
    source: str | None = field(default=None, compare=False, repr=False)  # where it came from, for error messages

    def __post_init__(self) -> None:
        if self.options is not None:
            self._list_options()
        if not self.is_sentences:
            self._set("prompt", check_prompt(self.prompt))
        self._set("correct", check_answers(self.correct, "correct", self.verbatim))
        if self.wrong is not None:
            self._set("wrong", check_answers(self.wrong, "wrong", self.verbatim))
        if self.group is not None:
            self._set("group", str(self.group) or None)
        if self.related is not None:
            self._set("related", str(self.related))
        if self.counterfactual is not None:
            self._set("counterfactual", check_prompt(self.counterfactual, "counterfactual"))
        if self.is_sentences and self.wrong is None:
            raise WorkbenchError("The prompt is empty. Give one, or give a wrong sentence to compare with.")
        self._check_answers_differ()

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)  # the class is frozen

    def _list_options(self) -> None:
        """The options are put to the model under letters. Unless wrong ones are given, all the others are wrong."""
        options = check_options(self.options)
        right = self._as_letters(self.correct, options)
        if self.wrong is None:
            wrong = [letter for letter in letters_of(options) if letter not in right]
        else:
            wrong = self._as_letters(self.wrong, options)
        self._set("options", options)
        self._set("correct", right[0] if len(right) == 1 else right)
        self._set("wrong", wrong)
        self._set("prompt", with_options(check_prompt(self.prompt), options))
        if self.counterfactual is not None:
            self._set("counterfactual", with_options(check_prompt(self.counterfactual, "counterfactual"), options))

    def _as_letters(self, answers: Any, options: list[str]) -> list[str]:
        # A copy, as by dataclasses.replace, has wrong answers. Its letters must not be taken for options' texts.
        may_be_copy = self.wrong is not None
        if not isinstance(answers, list | tuple):
            answers = [answers]
        letters = []
        for answer in answers:
            if may_be_copy and answer in letters_of(options):
                letters.append(answer)
            else:
                letters.append(to_letter(answer, options))
        return letters

    def _check_answers_differ(self) -> None:
        ignored = "" if self.verbatim else " "
        wrongs = {answer.strip(ignored) for answer in self.wrongs}
        for answer in self.rights:
            if answer.strip(ignored) in wrongs:
                raise WorkbenchError(
                    f"The correct and wrong answers are identical ({answer!r}): no answer can be both right and wrong. "
                    "Make them differ."
                )

    def __hash__(self) -> int:
        return hash((prompt_key(self.prompt), *self.rights, *self.wrongs))

    @property
    def rights(self) -> list[str]:
        return as_list(self.correct)

    @property
    def wrongs(self) -> list[str]:
        return as_list(self.wrong)

    @property
    def is_sentences(self) -> bool:
        return isinstance(self.prompt, str) and not self.prompt

    @property
    def is_continued(self) -> bool:
        """Whether the model continues a text or a prefill, as opposed to starting a reply of its own."""
        return isinstance(self.prompt, str) or self.prompt[-1]["role"] == "assistant"


def as_list(answers: Answers | None) -> list[str]:
    return [answers] if isinstance(answers, str) else answers or []


def case_text(case: Case) -> str:
    """A case on one line: its prompt, or its correct sentence."""
    return prompt_text(case.prompt) or case.rights[0]


def answers_text(answers: Answers | None) -> str:
    """Answers in one cell of a table."""
    return " | ".join(as_list(answers))


def check_answers(answers: Any, name: str, verbatim: bool) -> Answers:
    answers = array_to_list(answers)
    if not isinstance(answers, list | tuple | range):
        return _check_answer(answers, name, verbatim)
    if not answers:
        raise WorkbenchError(f"The list of {name} answers is empty. Give at least one.")
    return [_check_answer(answer, name, verbatim) for answer in answers]


def _check_answer(value: Any, name: str, verbatim: bool) -> str:
    if isinstance(value, Integral) and not isinstance(value, bool):
        return str(value)
    if isinstance(value, Real) and not isinstance(value, bool):
        raise WorkbenchError(
            f"The {name} answer is the value {value!r}, not text, so its spelling is lost (9.10 becomes 9.1). "
            "Give it as a string; with pandas, read the file with dtype=str."
        )
    if value is not None and not isinstance(value, str):
        raise WorkbenchError(f"The {name} answer must be text, not {value!r:.80}. Give it as a string.")
    if not value or not (verbatim or value.strip(" ")):
        fix = "Fill it in, or leave the wrong answers out altogether." if name == "wrong" else "Fill it in."
        raise WorkbenchError(f"The {name} answer is empty. {fix}")
    check_length(len(value), f"{name} answer")
    return check_characters(value, f"{name} answer")


def locate(case: Case, index: int) -> str:
    """How an error message names a case."""
    return case.source or f"Case {index + 1}"


def group_rows(cases: Iterable[Case]) -> dict[str, list[int]]:
    """The rows of each group, by name. Empty if no case has a group."""
    rows: dict[str, list[int]] = {}
    for row, case in enumerate(cases):
        rows.setdefault(case.group or "", []).append(row)
    if not any(rows):
        return {}
    return {name or "(no group)": rows[name] for name in sorted(rows)}
