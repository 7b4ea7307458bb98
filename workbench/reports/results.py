"""A notebook's key results: collecting them in its kernel, and comparing those of two runs."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas as pd

from workbench.support import runlog
from workbench.support.results import Result, to_plain

OWN = "key_results"  # the dict in which a notebook can name results of its own
_TIMINGS = ("prefill_speed", "decode_speed")  # of a Comparison; no two runs agree on them
_LARGE = 10_000  # numbers; a larger array is stored as a few statistics


def collect(variables: Mapping[str, Any]) -> None:
    """Runs as the notebook's last cell. It keeps each variable that holds a result, or a list or dict of them."""
    found = {name: value for name, value in variables.items() if name[0] != "_" and name != "Out" and _holds(value)}
    if not isinstance(own := variables.get(OWN, {}), Mapping):
        raise TypeError(f"{OWN} must be a dict of names and values.")
    found |= {f"{OWN}.{name}": value for name, value in own.items()}
    folder = runlog.run_folder()
    assert folder is not None
    text = json.dumps({name: _condensed(to_plain(value)) for name, value in found.items()}, default=_converted)
    # A model that the notebook saved to a temporary folder is named after it.
    text = re.sub(re.escape(json.dumps(str(folder))[1:-1]) + r"(?:[\w/.-]|\\\\)*", "<temporary>", text)
    (folder / runlog.RESULTS).write_text(text, encoding="utf-8")


def _holds(value: Any) -> bool:
    members = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
    return bool(members) and all(isinstance(member, Result) for member in members)


def _converted(value: Any) -> Any:
    """Tables, tensors and dates."""
    if isinstance(value, pd.DataFrame | pd.Series):  # as lists, since an index may repeat
        return _condensed(to_plain(pd.DataFrame(value).to_dict("split")))
    if isinstance(value, date | timedelta):
        return str(value)
    if hasattr(value, "tolist"):
        return _condensed(to_plain(value.tolist()))
    raise TypeError(f"{OWN} holds a {type(value).__name__}. Give numbers, text, arrays, tables or results.")


def _condensed(value: Any) -> Any:
    if isinstance(value, dict):
        if "timing_spread" in value and isinstance(value.get("models"), dict):
            value = {
                "models": {name: _untimed(each) for name, each in value["models"].items()},
                "n_tokens": value["n_tokens"],
            }
        return {str(key): _condensed(item) for key, item in value.items()}
    if not isinstance(value, list):
        return value
    with suppress(TypeError, ValueError):
        cells = np.array(value, dtype=object)
        if cells.size > _LARGE and not any(isinstance(cell, str) for cell in cells.flat):
            numbers = cells.astype(float)
            flat = np.nan_to_num(numbers.ravel())
            mixed = flat @ np.cos(np.arange(len(flat))) / len(flat) ** 0.5  # changes if the order does
            moments = {"mean": flat.mean(), "std": flat.std(), "min": flat.min(), "max": flat.max(), "mixed": mixed}
            return to_plain({"shape": numbers.shape, "missing": np.isnan(numbers).sum(), **moments})
    return [_condensed(item) for item in value]


def _untimed(measures: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in measures.items() if name not in _TIMINGS}


def differences(old: Any, new: Any, tolerance: float, path: str = "") -> Iterator[str]:
    """Each place where they differ. Numbers may be apart by `tolerance`, absolutely or as a share of their size."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key, "(absent)"), new.get(key, "(absent)"), tolerance, f"{path}.{key}")
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for place, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(pair[0], pair[1], tolerance, f"{path}[{place}]")
    elif old != new and not (
        float in (type(old), type(new))
        and {type(old), type(new)} <= {int, float}
        and math.isclose(old, new, rel_tol=tolerance, abs_tol=tolerance)
    ):
        yield f"{path.removeprefix('.') or 'value'}: {old!r:.70} → {new!r:.70}"
