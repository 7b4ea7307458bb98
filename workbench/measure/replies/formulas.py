r"""Answers such as \frac{\sqrt{2}}{2}, which math-verify compares by value."""

import os
import threading
from functools import lru_cache
from typing import Any

import regex

_FORMULA = regex.compile(r"\\[a-z]{2}|[√π]|sqrt|(?<=[\d)}]|\b\p{L})\^")
_PROSE = regex.compile(r"(?<![\\\p{L}])(?!sqrt)\p{L}{3}|[\d ] ?[cdk]?m\^")  # a word, or a unit such as m^2
_LONGEST = 200  # characters
_TOO_LARGE = regex.compile(r"\^\W*\w+\W*\^|\^\W*\d{4}|\d{4}!|[!)}]!")  # such a value could take hours


def is_formula(text: str) -> bool:
    return len(text) <= _LONGEST and bool(_FORMULA.search(text)) and not _PROSE.search(text)


def same_value(answer: str, said: str) -> bool | None:
    """None if either cannot be parsed."""
    from math_verify import verify  # it imports SymPy, which takes a second

    expected = _parse(answer)
    stated = _parse(said)
    if not expected or not stated:
        return None
    return bool(verify(expected, stated, timeout_seconds=_seconds()))


@lru_cache(maxsize=256)
def _parse(text: str) -> list[Any]:
    from math_verify import LatexExtractionConfig, parse

    if len(text) > _LONGEST or _TOO_LARGE.search(text):
        return []
    latex = regex.sub(r"(?:√|(?<!\\)sqrt)(?:\(([^()]*)\)|(\w+))", r"\\sqrt{\1\2}", text).replace("π", r"\pi ")
    return list(parse(f"${latex}$", [LatexExtractionConfig()], fallback_mode="no_fallback", parsing_timeout=_seconds()))


def _seconds() -> Any:
    """math-verify's limit on time needs a signal, which only the main thread of a POSIX system can have."""
    return 5 if os.name == "posix" and threading.current_thread() is threading.main_thread() else None
