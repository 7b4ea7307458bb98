"""What every result offers."""

import csv
import re
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from workbench.core.storage import PathLike, writing

_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} [{self.low:.0%}, {self.high:.0%}]"


class Result:
    """A frozen dataclass with a readable `repr`, a table, and a form that `json.dumps` takes."""

    def to_frame(self) -> pd.DataFrame:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        return plain_fields(self)

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` for a spreadsheet. Text that one would run as a formula gets an apostrophe before it."""
        frame = self.to_frame()
        frame = frame.reset_index(allow_duplicates=True) if any(frame.index.names) else frame
        with writing(path, overwrite=overwrite) as draft:
            options = {"encoding": "utf-8-sig", "errors": "backslashreplace", "quoting": csv.QUOTE_NONNUMERIC}
            frame.map(_inert).rename(columns=_inert).to_csv(draft, index=False, **options)
        return Path(path).expanduser()


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def plain_fields(result: Any) -> dict[str, Any]:
    return {field.name: plain(getattr(result, field.name)) for field in fields(result) if field.compare}


def plain(value: Any) -> Any:
    """Nested lists, dicts and scalars. JSON has no NaN or infinity, so those become None."""
    if isinstance(value, Result):
        return value.to_dict()
    if is_dataclass(value):
        return plain_fields(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist() if value.dtype.kind in "biuf" and np.isfinite(value).all() else plain(value.tolist())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return plain(value._asdict())
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    return None if isinstance(value, float) and not np.isfinite(value) else value


def table(frame: pd.DataFrame) -> str:
    """A frame as indented text, for a `repr`."""
    return "\n".join("  " + line for line in frame.to_string(index=False).splitlines())
