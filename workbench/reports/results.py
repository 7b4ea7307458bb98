"""Collecting a notebook's key results. This runs in the notebook's kernel, as its last cell."""

import json
import os
import re
from collections.abc import Mapping
from datetime import date, timedelta
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.support import runlog
from workbench.support.results import Result, to_plain

KEY_RESULTS = "key_results"  # the dict in which a notebook can name results of its own
_TIMINGS = ("prefill_speed", "decode_speed")  # of a Comparison; no two runs agree on them


def collect(variables: Mapping[str, Any]) -> None:
    """Stores each variable that holds a result, or a list or dict of them, and each entry of `key_results`."""
    results = {}
    for name, value in variables.items():
        is_ipythons = name.startswith("_") or name == "Out"  # these repeat the cells' outputs
        if not is_ipythons and _holds_results(value):
            results[name] = value
    key_results = variables.get(KEY_RESULTS, {})
    if not isinstance(key_results, Mapping):
        raise TypeError(f"{KEY_RESULTS} must be a dict of names and values.")
    for name, value in key_results.items():
        results[f"{KEY_RESULTS}.{_without_paths(str(name))}"] = value

    folder = runlog.run_folder()
    assert folder is not None
    (folder / runlog.RESULTS).write_text(json.dumps(_to_stored(to_plain(results))), encoding="utf-8")


def _holds_results(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(isinstance(item, Result) for item in value)
    return isinstance(value, Result)


def _to_stored(value: Any) -> Any:
    """A plain value as JSON can hold it, without timings or the paths of this machine."""
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        return _without_paths(value)
    if isinstance(value, list):
        return [_to_stored(item) for item in value]
    if isinstance(value, dict):
        return _dict_to_stored(value)
    if isinstance(value, pd.DataFrame | pd.Series):  # as lists, since an index may repeat
        frame = pd.DataFrame(value)
        by_column = [column.tolist() for _, column in frame.items()]
        table = {"index": list(frame.index), "columns": list(frame.columns), "by_column": by_column}
        return _to_stored(to_plain(table))
    if isinstance(value, date | timedelta):
        return str(value)
    if hasattr(value, "tolist"):
        return _to_stored(to_plain(value.tolist()))
    raise TypeError(f"{KEY_RESULTS} holds a {type(value).__name__}. Give numbers, text, arrays, tables or results.")


def _dict_to_stored(entries: dict[Any, Any]) -> dict[str, Any]:
    is_comparison = "timing_spread" in entries and isinstance(entries.get("models"), dict)
    if is_comparison:
        entries = _without_timings(entries)
    if entries.keys() == {"number", "call", "seconds", "outcome"}:  # an entry of an audit's log
        entries = {key: value for key, value in entries.items() if key != "seconds"}
    stored: dict[str, Any] = {}
    for key, value in entries.items():
        name = _without_paths(str(key))
        if name in stored:  # two temporary paths look alike
            name = f"{name} ({len(stored) + 1})"
        stored[name] = _to_stored(value)
    return stored


def _without_timings(comparison: dict[str, Any]) -> dict[str, Any]:
    models = {}
    for name, measures in comparison["models"].items():
        models[name] = {key: value for key, value in measures.items() if key not in _TIMINGS}
    untimed = comparison | {"models": models}
    del untimed["timing_spread"]
    return untimed


def _without_paths(text: str) -> str:
    """A model is named after its folder, which may be a temporary one."""
    if os.sep not in text:
        return text
    text = re.sub(re.escape(str(runlog.run_folder())) + r"[\w/\\.-]*", "<temporary>", text)
    if os.path.isabs(text) and len(Path(text).parts) > 2 and os.path.exists(text):  # noqa: PTH110, PTH117 (any text)
        return runlog.shown_path(Path(text))
    return runlog.without_paths(text)
