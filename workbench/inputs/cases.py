"""A case: a prompt, the answers that should follow it, and those that should not."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

from workbench.inputs.options import check_options, letters_of, to_letter, with_options
from workbench.support.errors import WorkbenchError

MAX_CHARACTERS = 1_000_000  # of a prompt, an answer, a reply or an example, each of which is tokenised whole
Messages = list[dict[str, str]]
Prompt = str | Messages
Answers = str | list[str]


def chat(question: str, *, prefill: str = "", system: str | None = None) -> Messages:
    """Messages for a model's chat template. `prefill` starts the answer, and the model continues it.

    wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is")
    """
    turns = [("system", system), ("user", question), ("assistant", prefill or None)]
    return [{"role": role, "content": content} for role, content in turns if content is not None]


def check_prompt(prompt: Any, name: str = "prompt") -> Prompt:
    """The prompt as a string, or as a fresh list of messages."""
    prompt = prompt.tolist() if getattr(prompt, "ndim", None) == 1 else prompt  # parquet gives messages as an array
    if isinstance(prompt, str | list | tuple) and not prompt:
        raise WorkbenchError(f"The {name} is empty. Give some text for the model to continue.")
    if isinstance(prompt, str):
        check_length(len(prompt), name)
        return check_characters(prompt, name)
    if isinstance(prompt, list | tuple) and all(
        isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in prompt
    ):
        check_length(sum(len(turn["content"]) for turn in prompt), name)
        return [{**turn, "content": check_characters(turn["content"], name)} for turn in prompt]
    raise WorkbenchError(
        f"The {name} must be a string, or a list of messages with a 'role' and a text 'content', not {prompt!r:.80}."
    )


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


@dataclass(frozen=True)
class Case:
    """One test of a model.

        wb.Case("The keys to the cabinet", "are", "is", group="plural")

    `correct` and `wrong` may be lists, and `wrong` may be left out. An empty prompt compares whole sentences.
    `group` names a subset to report separately. `counterfactual` is a second prompt, for patching. Cases with the same
    `related` value stay in one split. An answer gets the leading space that it needs, unless `verbatim` is set.
    `options` are listed in the prompt as A, B, C…, and `correct` then names one of them. `source` says where the case
    came from, for error messages.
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
    source: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        if self.options is not None:
            self._list_options()
        checked: dict[str, Any] = {
            "prompt": "" if self.is_sentences else check_prompt(self.prompt),
            "correct": check_answers(self.correct, "correct", self.verbatim),
            "wrong": None if self.wrong is None else check_answers(self.wrong, "wrong", self.verbatim),
            "group": None if self.group is None else str(self.group) or None,
            "related": None if self.related is None else str(self.related),
        }
        if self.counterfactual is not None:
            checked["counterfactual"] = check_prompt(self.counterfactual, "counterfactual")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.is_sentences and self.wrong is None:
            raise WorkbenchError("The prompt is empty. Give one, or give a wrong sentence to compare with.")
        spaces = "" if self.verbatim else " "
        wrongs = {answer.strip(spaces) for answer in self.wrongs}
        for answer in self.rights:
            if answer.strip(spaces) in wrongs:
                raise WorkbenchError(
                    f"The correct and wrong answers are identical ({answer!r}): no answer can be both right and wrong. "
                    "Make them differ."
                )

    def _list_options(self) -> None:
        """The options are put to the model under letters. Unless wrong ones are given, all the others are wrong."""
        own, options = vars(self), check_options(self.options)
        own["options"], letters = options, letters_of(options)

        def lettered(answers: Any) -> list[str]:
            given = answers if isinstance(answers, list | tuple) else [answers]
            copied = self.wrong is not None  # as by dataclasses.replace, after which a letter is never an option's text
            return [each if copied and each in letters else to_letter(each, options) for each in given]

        right = lettered(self.correct)
        own["wrong"] = [each for each in letters if each not in right] if self.wrong is None else lettered(self.wrong)
        own["correct"] = right[0] if len(right) == 1 else right
        for name in ("prompt", "counterfactual"):
            own[name] = None if own[name] is None else with_options(check_prompt(own[name], name), options)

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


def check_answers(value: Any, name: str, verbatim: bool) -> Answers:
    value = value.tolist() if getattr(value, "ndim", None) == 1 else value
    if not isinstance(value, list | tuple | range):
        return _answer(value, name, verbatim)
    if not value:
        raise WorkbenchError(f"The list of {name} answers is empty. Give at least one.")
    return [_answer(each, name, verbatim) for each in value]


def _answer(value: Any, name: str, verbatim: bool) -> str:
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
    rows: dict[str | None, list[int]] = {}
    for row, case in enumerate(cases):
        rows.setdefault(case.group, []).append(row)
    if set(rows) <= {None}:
        return {}
    return {name or "(no group)": rows[name] for name in sorted(rows, key=lambda name: name or "")}
