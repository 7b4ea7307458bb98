"""What a value of `columns=` takes from a row: a column, a nested key, several columns, a template or a function."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from workbench.cases.headers import column_key, missing_columns
from workbench.support.errors import WorkbenchError

Column = str | int | Sequence[str | int] | Callable[[dict[Any, Any]], Any] | None
# "{{suffix}}" names no column. As in wb.template_cases, it becomes the mark "{suffix}" of a suffix search.
_PLACEHOLDER = re.compile(r"\{(\{suffix\}|[^{}\n]+)\}")
_SUFFIX_MARK = "{suffix}"
MISSING: Any = object()


class Row:
    """(column, cell) pairs, which can show a column that is named twice. A blank cell of a table is ""."""

    def __init__(self, where: str, cells: Iterable[tuple[Any, Any]]) -> None:
        self.where = where
        self.cells = [(name, _plain(cell)) for name, cell in cells]
        self.names = [name for name, _ in self.cells]
        self._keys = [column_key(name) for name in self.names]

    def find(self, name: str | int) -> Any:
        """A column's cell, or MISSING. In "choices.text" or "answers.0", each dot goes down one level."""
        key = column_key(name)
        count = self._keys.count(key)
        if count > 1:
            raise WorkbenchError(f"{self.where} has {count} columns named {name!r}. Keep one.")
        if count == 1:
            _, cell = self.cells[self._keys.index(key)]
            return cell
        outer, dot, inner = str(name).rpartition(".")
        return _descend(self.find(outer), inner) if dot else MISSING

    def take(self, column: Column) -> Any:
        """What a value of `columns=` gives for this row. A column that the row lacks is an error."""
        if callable(column):
            return self._call(column)
        if not isinstance(column, str | int):
            return [self.take(name) for name in column or ()]
        cell = self.find(column)
        if cell is not MISSING:
            return cell
        if isinstance(column, str) and _PLACEHOLDER.search(column):
            return _PLACEHOLDER.sub(lambda match: self._placeholder_text(match[1]), column)
        raise missing_columns(self.where, [str(column)], self.names)

    def _call(self, function: Callable[[dict[Any, Any]], Any]) -> Any:
        try:
            return _plain(function(dict(self.cells)))
        except Exception as error:
            raise WorkbenchError(
                f"{self.where}: a function in columns= raised {error!r}. It gets the row as a dict, here with the "
                f"keys {self.names!r:.400}. Cells of CSV and JSON files are text."
            ) from error

    def _placeholder_text(self, name: str) -> str:
        if name == _SUFFIX_MARK:
            return name
        cell = self.take(name)
        if isinstance(cell, str | int) and str(cell).strip():
            return str(cell)
        raise WorkbenchError(
            f"{self.where}: {{{name}}} in a template needs text, and is {cell!r:.80}. Fill it in, or give a function "
            "of the row instead."
        )


def check_column(field: str, column: Any) -> None:
    if callable(column) or (column is None and field in ("prompt", "wrong")):
        return
    names = column if isinstance(column, list | tuple) else [column]
    if not names or not all(isinstance(name, str | int) for name in names):
        raise WorkbenchError(
            f"columns[{field!r}] must be a column's name, a list of names, a template such as '{{context}} "
            f"{{question}}', or a function of the row, not {column!r:.80}."
        )


def names_in(columns: Iterable[Column]) -> list[str]:
    """The names that a table's header must have for these values of `columns=`."""
    names = []
    for column in columns:
        if callable(column) or column is None or column == "":
            continue
        if isinstance(column, str):
            names += [name for name in _PLACEHOLDER.findall(column) or [column] if name != _SUFFIX_MARK]
        elif isinstance(column, int):
            names.append(str(column))
        else:
            names += names_in(column)
    return names


def is_blank(cell: Any) -> bool:
    return cell in (None, "")


def join_lines(cells: Iterable[Any]) -> str:
    """Several columns as one text, with a line for each that is filled."""
    return "\n".join(str(cell) for cell in cells if not is_blank(cell))


def _descend(value: Any, key: str) -> Any:
    if isinstance(value, Mapping):
        return _plain(value.get(key, MISSING))
    if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
        return _plain(value[int(key)])
    return MISSING


def _plain(cell: Any) -> Any:
    """An array as a list, and pandas' marks of a missing value as a blank."""
    if isinstance(cell, np.ndarray):
        return cell.tolist()
    if cell is not None and pd.api.types.is_scalar(cell) and pd.isna(cell):
        return ""
    return cell
