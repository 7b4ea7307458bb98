"""What every result offers."""

import csv
import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pandas as pd

from workbench.support.errors import WorkbenchError, did_you_mean
from workbench.support.storage import PathLike, as_path, atomic_write

Item = TypeVar("Item")
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r\n]")  # noqa: RUF001


class Serialisable:
    """A dataclass with a form that `json.dumps` takes."""

    _derived: ClassVar[tuple[str, ...]] = ()  # properties that it gives besides the fields

    def to_dict(self) -> dict[str, Any]:
        """Returns the result as nested dicts, lists and scalars, which `json.dumps` takes."""
        derived = {name: to_plain(getattr(self, name)) for name in self._derived}
        return derived | _fields_to_plain(self)


class Result(Serialisable):
    """A frozen dataclass that also has a readable `repr` and a table."""

    def to_frame(self) -> pd.DataFrame:
        """Returns the result's table."""
        raise NotImplementedError

    def to_csv(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` for a spreadsheet. Text that one would run as a formula gets an apostrophe before it."""
        frame = self.to_frame()
        if any(frame.index.names):
            frame = frame.reset_index(allow_duplicates=True)
        frame = frame.map(_escape_formula).rename(columns=_escape_formula)
        with atomic_write(path, overwrite=overwrite) as draft:
            # Excel reads a file as UTF-8 only if it starts with the byte-order mark.
            frame.to_csv(
                draft, index=False, encoding="utf-8-sig", errors="backslashreplace", quoting=csv.QUOTE_NONNUMERIC
            )
        return as_path(path)


class ListResult(Result, Generic[Item]):
    """A result that can be counted and iterated, as the field that `_items` names."""

    _items: ClassVar[str]

    def __iter__(self) -> Iterator[Item]:
        return iter(getattr(self, self._items))

    def __len__(self) -> int:
        return len(getattr(self, self._items))


class ByModel(ListResult[str], Generic[Item]):
    """`result[name]` is one model's part."""

    _items = "models"
    models: dict[str, Item]

    def __getitem__(self, name: str) -> Item:
        if name not in self.models:
            raise WorkbenchError(f"No model named {name!r} was compared.{did_you_mean(str(name), self.models)}")
        return self.models[name]


def _escape_formula(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _fields_to_plain(result: Any) -> dict[str, Any]:
    """A field with `compare=False` is working state, and is left out."""
    return {field.name: to_plain(getattr(result, field.name)) for field in fields(result) if field.compare}


def to_plain(value: Any) -> Any:
    """Nested lists, dicts and scalars. JSON has no NaN or infinity, so those become None."""
    if is_dataclass(value):
        return value.to_dict() if isinstance(value, Serialisable) else _fields_to_plain(value)
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "biuf" and np.isfinite(value).all():  # so no item needs a visit
            return value.tolist()
        return to_plain(value.tolist())
    if isinstance(value, dict):
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, tuple) and hasattr(value, "_asdict"):
        return to_plain(value._asdict())
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, float) and not np.isfinite(value):
        return None
    return value


def table(frame: pd.DataFrame) -> str:
    """A frame as indented text, for a `repr`."""
    return "\n".join("  " + line for line in frame.to_string(index=False).splitlines())
