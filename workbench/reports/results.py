"""A notebook's key results: collecting them in its kernel, and comparing those of two runs."""

import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.support import runlog
from workbench.support.results import Result, to_plain

OWN = "key_results"  # the dict in which a notebook can name results of its own
_TIMINGS = ("prefill_speed", "decode_speed")  # of a Comparison; no two runs agree on them
_ROUNDING = 0.01  # times the tolerance: how far rounding moves a sum that cancels, as a share of a typical one
_LONG = 32  # numbers; a shorter list may be of unlike things


def collect(variables: Mapping[str, Any]) -> None:
    """Runs as the notebook's last cell. It keeps each variable that holds a result, or a list or dict of them."""
    found = {name: value for name, value in variables.items() if name[0] != "_" and name != "Out" and _holds(value)}
    if not isinstance(own := variables.get(OWN, {}), Mapping):
        raise TypeError(f"{OWN} must be a dict of names and values.")
    found |= {f"{OWN}.{_without_paths(str(name))}": value for name, value in own.items()}
    folder = runlog.run_folder()
    assert folder is not None
    (folder / runlog.RESULTS).write_text(json.dumps(_stored(to_plain(found))), encoding="utf-8")


def _holds(value: Any) -> bool:
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return bool(members) and all(isinstance(member, Result) for member in members)


def _stored(value: Any) -> Any:
    """A plain value as JSON can hold it, without timings or the paths of this machine."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return _without_paths(value)
    if isinstance(value, list):
        return [_stored(item) for item in value]
    if isinstance(value, dict):
        if "timing_spread" in value and isinstance(value.get("models"), dict):
            value = _untimed(value)
        stored: dict[str, Any] = {}
        for key, item in value.items():
            name = _without_paths(str(key))
            stored[f"{name} ({len(stored) + 1})" if name in stored else name] = _stored(item)
        return stored
    if isinstance(value, pd.DataFrame | pd.Series):  # as lists, since an index may repeat
        frame = pd.DataFrame(value)
        by_column = [frame.iloc[:, place].tolist() for place in range(frame.shape[1])]
        return _stored(to_plain({"index": list(frame.index), "columns": list(frame.columns), "by_column": by_column}))
    if isinstance(value, date | timedelta):
        return str(value)
    if hasattr(value, "tolist"):
        return _stored(to_plain(value.tolist()))
    raise TypeError(f"{OWN} holds a {type(value).__name__}. Give numbers, text, arrays, tables or results.")


def _without_paths(text: str) -> str:
    """A model is named after its folder, which may be a temporary one."""
    if os.sep not in text:
        return text
    text = re.sub(re.escape(str(runlog.run_folder())) + r"[\w/\\.-]*", "<temporary>", text)
    if os.path.isabs(text) and len(Path(text).parts) > 2 and os.path.exists(text):  # noqa: PTH110, PTH117 (any text)
        return runlog.shown_path(Path(text))
    return runlog.without_paths(text)


def _untimed(comparison: dict[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in comparison.items() if key != "timing_spread"}
    kept["models"] = {
        name: {key: value for key, value in measures.items() if key not in _TIMINGS}
        for name, measures in comparison["models"].items()
    }
    return kept


def as_in_version_1(old: Any, new: Any) -> Any:
    """The part of a new result that version 1 kept: a summary of a large array, and some of a comparison."""
    if isinstance(old, dict) and "mixed" in old and isinstance(new, list):
        numbers = np.array(new, dtype=float)
        flat = np.nan_to_num(numbers.ravel())
        mixed = flat @ np.cos(np.arange(len(flat))) / len(flat) ** 0.5
        moments = {"mean": flat.mean(), "std": flat.std(), "min": flat.min(), "max": flat.max(), "mixed": mixed}
        return to_plain({"shape": numbers.shape, "missing": np.isnan(numbers).sum(), **moments})
    if isinstance(old, dict) and isinstance(new, dict):
        if "by_column" in new:  # tables were kept by row
            new = new | {"data": [list(row) for row in zip(*new["by_column"], strict=True)]}
        return {key: as_in_version_1(old[key], item) for key, item in new.items() if key in old}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and old != new:
        return list(map(as_in_version_1, old, new))
    return new


def differences(old: Any, new: Any, tolerance: float, path: str = "", slack: float = 0.0) -> Iterator[str]:
    """Each place where they differ. Numbers may be apart by `tolerance` as a share of their size, or by `slack`."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, "(absent)"), new.get(key, "(absent)"), tolerance, f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        slack = tolerance * _ROUNDING * _cancelling_size(old)
        for place, (was, now) in enumerate(zip(old, new, strict=True)):
            yield from differences(was, now, tolerance, f"{path}[{place}]", slack)
    elif not _are_close(old, new, tolerance, slack):
        yield f"{path.removeprefix('.') or 'value'}: {old!r:.70} → {new!r:.70}"


def _cancelling_size(values: list[Any]) -> float:
    """The typical size in a long list of both signs, where a number near zero has the rounding error of any other."""
    numbers = [value for value in values if isinstance(value, float)]
    if len(numbers) < _LONG or min(numbers) >= 0 or max(numbers) <= 0:
        return 0.0
    return float(np.median(np.abs(numbers)))


def _are_close(old: Any, new: Any, tolerance: float, slack: float) -> bool:
    """Counts and text must be equal."""
    if {type(old), type(new)} not in ({float}, {int, float}):
        return False
    return math.isclose(old, new, rel_tol=tolerance, abs_tol=slack)
