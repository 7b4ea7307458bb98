"""A case: a prompt, the answer that should follow it, and one that should not."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any

from workbench.support.errors import WorkbenchError

Messages = list[dict[str, str]]
Prompt = str | Messages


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
        return check_characters(prompt, name)
    if isinstance(prompt, list | tuple) and all(
        isinstance(turn, Mapping) and isinstance(turn.get("role"), str) and isinstance(turn.get("content"), str)
        for turn in prompt
    ):
        return [{**turn, "content": check_characters(turn["content"], name)} for turn in prompt]
    raise WorkbenchError(
        f"The {name} must be a string, or a list of messages with a 'role' and a text 'content', not {prompt!r:.80}."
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

    `group` names a subset to report separately. `counterfactual` is a second prompt, for patching. Cases with the same
    `related` value stay in one split. An answer gets the leading space that it needs, unless `verbatim` is set.
    `source` says where the case came from, for error messages.
    """

    prompt: Prompt
    correct: str
    wrong: str
    _: KW_ONLY
    group: str | None = None
    counterfactual: Prompt | None = None
    related: str | None = None
    verbatim: bool = False
    source: str | None = field(default=None, compare=False, repr=False)

    def __post_init__(self) -> None:
        checked: dict[str, Any] = {
            "prompt": check_prompt(self.prompt),
            "correct": _answer(self.correct, "correct", self.verbatim),
            "wrong": _answer(self.wrong, "wrong", self.verbatim),
            "group": None if self.group is None else str(self.group) or None,
            "related": None if self.related is None else str(self.related),
        }
        if self.counterfactual is not None:
            checked["counterfactual"] = check_prompt(self.counterfactual, "counterfactual")
        for name, value in checked.items():
            object.__setattr__(self, name, value)
        if self.correct == self.wrong or (not self.verbatim and self.correct.strip(" ") == self.wrong.strip(" ")):
            raise WorkbenchError(f"The correct and wrong answers are identical ({self.correct!r}). Make them differ.")

    def __hash__(self) -> int:
        return hash((prompt_key(self.prompt), self.correct, self.wrong))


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
        raise WorkbenchError(f"The {name} answer is empty. Every case needs a correct and a wrong answer.")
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
