"""The rows of Excel workbooks, in which a cell is text only if the spreadsheet has left it alone.

calamine reads the values. It shows neither a formula that has no saved value nor a number's format, so the columns in
use are checked for those with openpyxl.
"""

import io
import warnings
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineSheet, CellError, SheetTypeEnum, SheetVisibleEnum, load_workbook

from workbench.cases.columns import Row
from workbench.cases.headers import (
    HEADER_WITHIN,
    check_header,
    column_key,
    column_keys,
    count_filled,
    has_columns,
    missing_columns,
    repeats_header,
)
from workbench.support.errors import WorkbenchError
from workbench.support.files import read_bytes

WORKBOOKS = (".xlsx", ".xlsm")
MAX_UNPACKED = 200 * 10**6  # bytes
_LAST_ROW = 1_048_576  # of a sheet in Excel
_EXACT_BELOW = 2**53  # a float holds every whole number up to here
_PLAIN_FORMATS = ("General", "0", "@")  # these show the number 2 as "2", and not as "2.00" or "200%"

_Values = dict[int, dict[int, Any]]  # the cells that hold something, by their row and column from 1


class _Table(NamedTuple):
    sheet: CalamineSheet
    header_row: int  # from 1


def workbook_rows(path: Path, required: Collection[str] | None, used: Collection[str] | None) -> list[Row]:
    """The `used` columns (or all) of the one sheet whose header names `required`.

    With None there is no header, and the columns are numbered from 0.
    """
    content = read_bytes(path)
    sheet, header_row = _find_table(_visible_sheets(path, content), required or (), path.name)
    values = _read_values(sheet)
    if required is None:
        header_row = 0
    header = _used_columns(values, header_row, used)
    if not header:
        raise WorkbenchError(f"{path.name} has none of the columns {used}. With no header, they count from 0.")

    typed = _cells_as_typed(path, content, sheet.name, header_row, header)
    _check_formulas_saved(typed, values, path.name)
    _check_unmerged(sheet, header_row, header, path.name)
    formatted = {(cell.row, cell.column) for cell in typed if cell.number_format not in _PLAIN_FORMATS}

    names = list(header.values())
    rows = []
    for number, row in values.items():
        if number <= header_row:
            continue
        where = f"{path.name}, row {number}"
        texts = []
        for column, name in header.items():
            texts.append(_cell_text(row.get(column, ""), (number, column) in formatted, f"{where}, column {name!r}"))
        if count_filled(texts) and not repeats_header(where, texts, names, required or ()):
            rows.append(Row(where, zip(names, texts, strict=True)))
    return rows


@contextmanager
def _refusing_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except WorkbenchError:
        raise
    except Exception as error:  # a damaged archive surfaces as any of a dozen types
        raise WorkbenchError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _visible_sheets(path: Path, content: bytes) -> list[CalamineSheet]:
    with _refusing_damage(path):
        unpacked = sum(part.file_size for part in zipfile.ZipFile(io.BytesIO(content)).infolist())
        if unpacked > MAX_UNPACKED:
            raise WorkbenchError(f"{path} unpacks to over {MAX_UNPACKED // 10**6} MB. Save it as CSV, or split it.")
        book = load_workbook(io.BytesIO(content))
        sheets = []
        for sheet in book.sheets_metadata:
            if sheet.typ == SheetTypeEnum.WorkSheet and sheet.visible == SheetVisibleEnum.Visible:
                sheets.append(book.get_sheet_by_name(sheet.name, load_merged_cells=True))
        return sheets


def _read_values(sheet: CalamineSheet, rows: int | None = None) -> _Values:
    grid = sheet.to_python(skip_empty_area=False, nrows=rows, preserve_errors=True, empty_as_none=True)
    values = {}
    for number, row in enumerate(grid, 1):
        if row.count(None) < len(row):
            values[number] = {column: _as_shown(value) for column, value in enumerate(row, 1) if value is not None}
    return values


def _as_shown(value: Any) -> Any:
    """A workbook stores whole numbers as floats too."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _EXACT_BELOW:
        return int(value)
    return value


def _find_table(sheets: list[CalamineSheet], required: Collection[str], file_name: str) -> _Table:
    tables = []
    first_filled: list[str] = []  # for an error to show
    for sheet in sheets:
        values = _read_values(sheet, HEADER_WITHIN)
        top = []
        matches = []
        for number in range(1, HEADER_WITHIN + 1):
            cells = [str(value) for value in values.get(number, {}).values()]
            top.append(cells)
            first_filled = first_filled or cells
            if cells and has_columns(cells, required):
                matches.append(number)
        if matches:
            later = [top[number - 1] for number in matches[1:]]
            check_header(file_name, required, top[: matches[0]], later)
            tables.append(_Table(sheet, matches[0]))
    if not tables:
        raise missing_columns(file_name, required, first_filled)
    if len(tables) > 1:
        titles = [table.sheet.name for table in tables]
        raise WorkbenchError(f"The sheets {titles} of {file_name} all have these columns. Keep one of them.")
    return tables[0]


def _used_columns(values: _Values, header_row: int, used: Collection[str] | None) -> dict[int, Any]:
    """Their names, by their numbers from 1. A `header_row` of 0 says that there is none."""
    if header_row:
        header = values[header_row]
    else:
        filled: set[int] = set().union(*values.values())
        header = {column: column - 1 for column in sorted(filled)}
    if used is None:
        return header
    keys = column_keys(used)
    return {column: name for column, name in header.items() if column_key(name) in keys}


def _check_formulas_saved(typed: list[Any], values: _Values, file_name: str) -> None:
    """A formula that a program wrote, and no spreadsheet worked out, would be read as blank."""
    for cell in typed:
        if cell.data_type == "f" and cell.column not in values.get(cell.row, {}):
            raise WorkbenchError(
                f"In {file_name}, {cell.coordinate} is a formula with no saved value. Save the file from a spreadsheet."
            )


def _check_unmerged(sheet: CalamineSheet, header_row: int, columns: Collection[int], file_name: str) -> None:
    """Of merged cells, all but the first would be read as blank."""
    from openpyxl.worksheet.cell_range import CellRange

    for (top, left), (bottom, right) in sheet.merged_cell_ranges:  # calamine counts from 0
        merged = CellRange(min_row=top + 1, min_col=left + 1, max_row=bottom + 1, max_col=right + 1)
        if merged.max_row > header_row and any(merged.min_col <= column <= merged.max_col for column in columns):
            raise WorkbenchError(
                f"In {file_name}, {merged.coord} are merged cells. Unmerge them, and give each row its own value."
            )


def _cells_as_typed(path: Path, content: bytes, title: str, header_row: int, columns: Collection[int]) -> list[Any]:
    """openpyxl's cells under the header in those columns. A formula's `data_type` is "f"."""
    import openpyxl

    cells = []
    with _refusing_damage(path), warnings.catch_warnings(action="ignore"):  # about styles and extensions
        sheet = openpyxl.load_workbook(io.BytesIO(content), read_only=True)[title]
        for row in sheet.iter_rows(min_row=header_row + 1, max_row=_LAST_ROW, max_col=max(columns)):
            cells += [row[column - 1] for column in columns if row[column - 1].value is not None]
    return cells


def _cell_text(value: Any, is_formatted: bool, where: str) -> str:
    if isinstance(value, CellError):
        raise WorkbenchError(
            f"{where} holds the spreadsheet's error {value.value}. Format it as text, and type it again."
        )
    if isinstance(value, str):
        return value.replace("\r\n", "\n")
    if isinstance(value, int) and not is_formatted:
        return str(value).upper()  # as the sheet shows TRUE and FALSE
    if isinstance(value, date | time | timedelta):
        kind, example = "date", "9.11 can become one"
    else:
        kind, example = "number", "9.10 becomes 9.1"
    raise WorkbenchError(
        f"{where} holds the {kind} {value}, not text, so what was typed is lost ({example}). "
        "Format the column as text, and type the value again."
    )
