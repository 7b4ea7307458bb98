"""Where the stored values of two runs differ."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from workbench.support.results import to_plain

ABSENT = "(absent)"  # stands for a value that only the other run has
_ROUNDING = 0.01  # times the tolerance: how far rounding moves a sum that cancels, as a share of a typical one
_LONG = 32  # numbers; a shorter list may be of unlike things


def differences(old: Any, new: Any, tolerance: float, path: str = "", slack: float = 0.0) -> Iterator[str]:
    """Each place where they differ. Numbers may be apart by `tolerance` as a share of their size, or by `slack`."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, ABSENT), new.get(key, ABSENT), tolerance, f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        slack = tolerance * _ROUNDING * _cancelling_size(old)
        for place, (old_item, new_item) in enumerate(zip(old, new, strict=True)):
            yield from differences(old_item, new_item, tolerance, f"{path}[{place}]", slack)
    elif not _are_close(old, new, tolerance, slack):
        yield f"{path.removeprefix('.') or 'value'}: {old!r:.70} → {new!r:.70}"


def _cancelling_size(values: list[Any]) -> float:
    """The typical size in a long list of both signs, where a number near zero has the rounding error of any other."""
    numbers = [value for value in values if isinstance(value, float)]
    if len(numbers) < _LONG or min(numbers) >= 0 or max(numbers) <= 0:
        return 0.0
    return float(np.median(np.abs(numbers)))


def _are_close(old: Any, new: Any, tolerance: float, slack: float) -> bool:
    """For two values that are not equal. Counts and text are then never close."""
    types = {type(old), type(new)}
    if float not in types or not types <= {int, float}:
        return False
    return math.isclose(old, new, rel_tol=tolerance, abs_tol=slack)


def as_in_version_1(old: Any, new: Any) -> Any:
    """The part of a new result that version 1 kept: a summary of a large array, and some of a comparison."""
    if isinstance(old, dict) and "mixed" in old and isinstance(new, list):
        return _array_summary(np.array(new, dtype=float))
    if isinstance(old, dict) and isinstance(new, dict):
        if "by_column" in new:  # tables were kept by row
            rows = [list(row) for row in zip(*new["by_column"], strict=True)]
            new = new | {"data": rows}
        return {key: as_in_version_1(old[key], item) for key, item in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old != new:
        return [as_in_version_1(old_item, new_item) for old_item, new_item in zip(old, new, strict=True)]
    return new


def _array_summary(array: np.ndarray) -> Any:
    numbers = np.nan_to_num(array.ravel())
    summary = {
        "shape": array.shape,
        "missing": np.isnan(array).sum(),
        "mean": numbers.mean(),
        "std": numbers.std(),
        "min": numbers.min(),
        "max": numbers.max(),
        "mixed": numbers @ np.cos(np.arange(len(numbers))) / len(numbers) ** 0.5,  # it depends on their order
    }
    return to_plain(summary)
