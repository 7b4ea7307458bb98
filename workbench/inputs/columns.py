"""What a value of `columns=` takes from a row: a column, a nested key, several columns, a template or a function."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.inputs.delimited import column_key, missing_columns
from workbench.support.errors import WorkbenchError

Column = str | int | Sequence[str | int] | Callable[[dict[Any, Any]], Any] | None
_PLACEHOLDER = re.compile(r"\{([^{}\n]+)\}")
MISSING: Any = object()


class Row:
    """(column, cell) pairs, which can show a column that is named twice. A blank cell of a table is ""."""

    def __init__(self, where: str, cells: Iterable[tuple[Any, Any]]) -> None:
        self.where, self.cells = where, [(name, _plain(cell)) for name, cell in cells]
        self._keys = [column_key(name) for name, _ in self.cells]

    def find(self, name: str | int) -> Any:
        """A column's cell, or MISSING. In "choices.text" or "answers.0", each dot goes down one level."""
        if (count := self._keys.count(column_key(name))) > 1:
            raise WorkbenchError(f"{self.where} has {count} columns named {name!r}. Keep one.")
        if count:
            return self.cells[self._keys.index(column_key(name))][1]
        outer, dot, key = str(name).rpartition(".")
        return _descend(self.find(outer), key) if dot else MISSING

    def take(self, column: Column) -> Any:
        if callable(column):
            try:
                return _plain(column(dict(self.cells)))
            except Exception as error:
                raise WorkbenchError(
                    f"{self.where}: a function in columns= raised {error!r}. It gets the row as a dict, here with the "
                    f"keys {[name for name, _ in self.cells]!r:.400}. Cells of CSV and JSON files are text."
                ) from error
        if not isinstance(column, str | int):
            return [self.take(name) for name in column or ()]
        if (cell := self.find(column)) is not MISSING:
            return cell
        if isinstance(column, str) and _PLACEHOLDER.search(column):
            return _PLACEHOLDER.sub(lambda match: self._text(match[1]), column)
        raise missing_columns(self.where, [str(column)], [name for name, _ in self.cells])

    def _text(self, name: str) -> str:
        if isinstance(cell := self.take(name), str | int) and str(cell).strip():
            return str(cell)
        raise WorkbenchError(
            f"{self.where}: {{{name}}} in a template needs text, and is {cell!r:.80}. Fill it in, or give a function "
            "of the row instead."
        )


def _descend(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return _plain(value.get(key, MISSING))
    in_list = isinstance(value, list) and key.isdecimal() and int(key) < len(value)
    return _plain(value[int(key)]) if in_list else MISSING


def check_column(field: str, column: Any) -> None:
    names = column if isinstance(column, list | tuple) and column else [column]
    if not (
        callable(column)
        or (column is None and field in ("prompt", "wrong"))
        or all(isinstance(n, str | int) for n in names)
    ):
        raise WorkbenchError(
            f"columns[{field!r}] must be a column's name, a list of names, a template such as '{{context}} "
            f"{{question}}', or a function of the row, not {column!r:.80}."
        )


def names_in(column: Column) -> list[str]:
    """The columns that a table must have for it."""
    if isinstance(column, str):
        return _PLACEHOLDER.findall(column) or [column] * bool(column)
    if isinstance(column, int):
        return [str(column)]
    return [] if callable(column) else [name for each in column or () for name in names_in(each)]


def _plain(cell: Any) -> Any:
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    return "" if cell is not None and pd.api.types.is_scalar(cell) and pd.isna(cell) else cell
