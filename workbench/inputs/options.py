"""Multiple choice: a question with options that are named by letters."""

import re
from collections.abc import Mapping
from numbers import Integral
from string import ascii_uppercase
from typing import Any

from workbench.support.errors import WorkbenchError

_LETTER = re.compile(r"\(?([A-Za-z])[.)]?")
_LETTERED = re.compile(r"\(?([A-Za-z])(?:\)|[.:]\s)\s*(\S.*)", re.DOTALL)


def check_options(options: Any) -> list[str]:
    if isinstance(options, Mapping) and "".join(map(str, options)).upper() == ascii_uppercase[: len(options)]:
        options = list(options.values())
    options = options.tolist() if hasattr(options, "tolist") else options
    if not isinstance(options, list | tuple) or not 2 <= len(options) <= len(ascii_uppercase):
        raise WorkbenchError(f"options must be a list of 2 to 26 texts, not {options!r:.80}.")
    for letter, option in zip(ascii_uppercase, options, strict=False):
        if not isinstance(option, str | Integral) or not str(option).strip():
            raise WorkbenchError(f"Option {letter} is {option!r:.80}. Give each option as text.")
    texts = [str(option).strip() for option in options]
    marked = [_LETTERED.fullmatch(text) for text in texts]
    if all(match and match[1].upper() == letter for match, letter in zip(marked, ascii_uppercase, strict=False)):
        return [match[2] for match in marked if match]  # they bring their own letters
    return texts


def letters_of(options: list[str]) -> list[str]:
    return list(ascii_uppercase[: len(options)])


def to_letter(answer: Any, options: list[str]) -> str:
    """The option that an answer names: by its letter, its text, or its number from 0."""
    letters, text = letters_of(options), str(answer).strip()
    named = {letter for letter, option in zip(letters, options, strict=True) if option == text}
    if (match := _LETTERED.fullmatch(text)) and dict(zip(letters, options, strict=True)).get(match[1].upper()) == match[
        2
    ]:
        named.add(match[1].upper())
    if (match := _LETTER.fullmatch(text)) and match[1].upper() in letters:
        named.add(match[1].upper())
    if isinstance(answer, Integral):
        named = set()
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


def with_options(prompt: Any, options: list[str]) -> Any:
    """The prompt with the options listed under its question, which in a chat is the user's last turn. One that lists
    them already stays as it is."""
    lines = "".join(f"\n{letter}. {option}" for letter, option in zip(ascii_uppercase, options, strict=False))
    if any(lines in text for text in ([prompt] if isinstance(prompt, str) else [t["content"] for t in prompt[-2:]])):
        return prompt
    if isinstance(prompt, str):
        return f"{prompt.rstrip()}{lines}\nAnswer:"
    at = len(prompt) - 1 - (len(prompt) > 1 and prompt[-1]["role"] == "assistant")
    asked = f"{prompt[at]['content'].rstrip()}{lines}\nAnswer with the letter of the right option."
    return [*prompt[:at], prompt[at] | {"content": asked}, *prompt[at + 1 :]]
