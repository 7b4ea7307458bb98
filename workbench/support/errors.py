"""The one exception that means "fix your input", and helpers that word it."""

import difflib
import math
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from numbers import Integral, Real


class WorkbenchError(ValueError):
    """A mistake that the caller can correct. The message names the cause and the fix."""


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Errors in the block start by saying which row or case they are about."""
    try:
        yield
    except WorkbenchError as error:
        raise WorkbenchError(f"{place}: {error}") from error.__cause__


def did_you_mean(word: str, known: Iterable[str], likeness: float = 0.6) -> str:
    """A sentence that suggests the closest known name, or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=likeness)
    return f" Did you mean {close[0]!r}?" if close else ""


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise WorkbenchError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_choices(name: str, value: object, choices: Collection[str]) -> list[str]:
    """One choice, or a list of at least one. They come back once each, in the order of `choices`."""
    chosen = list(value) if isinstance(value, list | tuple) else [value]
    if not chosen:
        check_choice(name, None, choices)
    for choice in chosen:
        check_choice(name, choice, choices)
    return [choice for choice in choices if choice in chosen]


def check_count(name: str, value: object, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise WorkbenchError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")
    return int(value)


def check_seed(seed: object) -> int:
    return check_count("seed", seed, 0)


def check_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise WorkbenchError(f"{name} needs a finite number, not {value!r}.")
    return float(value)


def check_probability(name: str, value: object, example: float) -> float:
    probability = check_number(name, value)
    if not 0 < probability < 1:
        raise WorkbenchError(f"{name} must lie between 0 and 1, such as {example}, not {value!r}.")
    return probability
