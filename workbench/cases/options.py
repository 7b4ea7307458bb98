"""Multiple choice: a question with options that are named by letters."""

import re
from collections.abc import Mapping, Sequence
from numbers import Integral
from string import ascii_uppercase
from typing import Any

from workbench.support.errors import WorkbenchError

_LETTER = re.compile(r"\(?(?P<letter>[A-Za-z])[.)]?")
_LETTERED = re.compile(r"\(?(?P<letter>[A-Za-z])(?:\)|[.:]\s)\s*(?P<text>\S.*)", re.DOTALL)


def check_options(options: Any) -> list[str]:
    """The options' texts, from a list, an array or a dict whose keys are A, B, C…"""
    if isinstance(options, Mapping) and "".join(map(str, options)).upper() == ascii_uppercase[: len(options)]:
        options = list(options.values())
    if hasattr(options, "tolist"):
        options = options.tolist()
    if not isinstance(options, list | tuple) or not 2 <= len(options) <= len(ascii_uppercase):
        raise WorkbenchError(f"options must be a list of 2 to 26 texts, not {options!r:.80}.")
    for letter, option in _by_letter(options).items():
        if not isinstance(option, str | Integral) or not str(option).strip():
            raise WorkbenchError(f"Option {letter} is {option!r:.80}. Give each option as text.")
    return _without_letters([str(option).strip() for option in options])


def _without_letters(options: list[str]) -> list[str]:
    """If all of them bring their own letters, as in "(A) trout", those are dropped."""
    bare = []
    for letter, option in _by_letter(options).items():
        lettered = _LETTERED.fullmatch(option)
        if not lettered or lettered["letter"].upper() != letter:
            return options
        bare.append(lettered["text"])
    return bare


def letters_of(options: list[str]) -> list[str]:
    return list(_by_letter(options))


def _by_letter(options: Sequence[Any]) -> dict[str, Any]:
    return dict(zip(ascii_uppercase, options, strict=False))


def to_letter(answer: Any, options: list[str]) -> str:
    """The option that an answer names: by its letter, its text, or its number from 0. An int is always a number."""
    letters = letters_of(options)
    text = str(answer).strip()
    named = set() if isinstance(answer, Integral) else _letters_named_by(text, _by_letter(options))
    if text.isdecimal() and len(text) < 3 and int(text) < len(options):
        named.add(letters[int(text)])
    if len(named) > 1:
        raise WorkbenchError(
            f"The answer {text!r} could mean option {' or '.join(sorted(named))}. "
            "Give its letter in brackets, as in '(A)'."
        )
    if not named:
        raise WorkbenchError(
            f"The answer {answer!r:.80} names no option: they are A to {letters[-1]}. Give one of those letters, an "
            "option's text, or its number from 0."
        )
    return named.pop()


def _letters_named_by(text: str, options: dict[str, str]) -> set[str]:
    """Option B may be named as "otter", as "B. otter" or as "(b)"."""
    named = {letter for letter, option in options.items() if option == text}
    lettered = _LETTERED.fullmatch(text)
    if lettered and options.get(lettered["letter"].upper()) == lettered["text"]:
        named.add(lettered["letter"].upper())
    alone = _LETTER.fullmatch(text)
    if alone and alone["letter"].upper() in options:
        named.add(alone["letter"].upper())
    return named


def with_options(prompt: Any, options: list[str]) -> Any:
    """The prompt with the options listed under its question, which in a chat is the user's last turn.

    One that lists them already stays as it is.
    """
    listing = "".join(f"\n{letter}. {option}" for letter, option in _by_letter(options).items())
    if isinstance(prompt, str):
        return prompt if listing in prompt else f"{prompt.rstrip()}{listing}\nAnswer:"
    if any(listing in turn["content"] for turn in prompt[-2:]):
        return prompt
    has_prefill = len(prompt) > 1 and prompt[-1]["role"] == "assistant"
    asking = -2 if has_prefill else -1
    question = prompt[asking]["content"].rstrip()
    messages = list(prompt)
    messages[asking] = prompt[asking] | {"content": f"{question}{listing}\nAnswer with the letter of the right option."}
    return messages
