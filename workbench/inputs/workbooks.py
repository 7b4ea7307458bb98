"""Excel workbooks, in which a cell is text only if the spreadsheet has left it alone."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from workbench.inputs.delimited import HEADER_WITHIN, check_header, column_key, missing_columns, repeats_header
from workbench.support.errors import WorkbenchError
from workbench.support.files import read_bytes

WORKBOOKS = (".xlsx", ".xlsm")
MAX_UNPACKED = 200 * 10**6  # bytes
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how Excel stores a control character


class _Sheet(NamedTuple):
    rows: dict[int, dict[int, Any]]  # only the cells that hold something, by their row and column from 1
    false_blanks: list[tuple[Any, str]]  # ranges that would be read as empty though they are not, and why


def workbook_records(
    path: Path, required: Collection[str] | None, used: Collection[str] | None
) -> Iterator[tuple[str, list[tuple[Any, str]]]]:
    """(place, [(column, cell), ...]) for the `used` columns (or all) of the one sheet whose header names `required`.

    With None there is no header, and the columns are numbered from 0.
    """
    sheet, start = _find_header(path, required or ())
    if required is None:
        start, header = 0, {column: column - 1 for column in sorted(set().union(*sheet.rows.values()))}
    else:
        header = {column: cell.value for column, cell in sheet.rows[start].items()}
    keys = set(map(column_key, header.values() if used is None else used))
    if not (header := {column: name for column, name in header.items() if column_key(name) in keys}):
        raise WorkbenchError(f"{path.name} has none of the columns {used}. With no header, they count from 0.")
    for place, problem in sheet.false_blanks:
        if place.max_row > start and any(place.min_col <= column <= place.max_col for column in header):
            raise WorkbenchError(f"In {path.name}, {place.coord} {problem}")
    for number, row in sheet.rows.items():
        if number > start:
            where = f"{path.name}, row {number}"
            found = [
                (name, _text(row[column], f"{where}, column {name!r}") if column in row else "")
                for column, name in header.items()
            ]
            names, texts = zip(*found, strict=True)
            if any(map(str.strip, texts)) and not repeats_header(where, texts, names, required or ()):
                yield where, found


def _find_header(path: Path, required: Collection[str]) -> tuple[_Sheet, int]:
    sheets, wanted = _read_sheets(path), set(map(column_key, required))
    headers = {}
    first: list[str] = []
    for title, sheet in sheets.items():
        top = [[str(cell.value) for cell in sheet.rows.get(row + 1, {}).values()] for row in range(HEADER_WITHIN)]
        first = first or next(filter(None, top), [])
        if matches := [number for number, row in enumerate(top) if row and wanted <= set(map(column_key, row))]:
            headers[title] = matches[0] + 1
            check_header(path.name, wanted, top[: matches[0] + 1], [top[number] for number in matches[1:]])
    if not headers:
        raise missing_columns(path.name, required, first)
    if len(headers) > 1:
        raise WorkbenchError(f"The sheets {list(headers)} of {path.name} all have these columns. Keep one of them.")
    ((title, start),) = headers.items()
    return sheets[title], start


def _read_sheets(path: Path) -> dict[str, _Sheet]:
    """The visible sheets. pandas and calamine would give an error cell, or a formula with no value, as an empty one."""
    from openpyxl import load_workbook

    content = io.BytesIO(read_bytes(path))
    try:
        if sum(part.file_size for part in zipfile.ZipFile(content).infolist()) > MAX_UNPACKED:
            raise WorkbenchError(f"{path} unpacks to over {MAX_UNPACKED // 10**6} MB. Save it as CSV, or split it.")
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter here
            sheets = load_workbook(content, read_only=True).worksheets
            return {sheet.title: _read_sheet(sheet) for sheet in sheets if sheet.sheet_state == "visible"}
    except WorkbenchError:
        raise
    except Exception as error:  # a damaged archive surfaces as any of a dozen types
        raise WorkbenchError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _read_sheet(sheet: Any) -> _Sheet:
    """Through openpyxl's parser. Its `iter_rows` shows no merged cells, and builds every empty cell and row."""
    from openpyxl.cell.read_only import ReadOnlyCell
    from openpyxl.worksheet._reader import WorkSheetParser
    from openpyxl.worksheet.cell_range import CellRange

    book, found = sheet.parent, _Sheet({}, [])
    values, formulas = (
        WorkSheetParser(sheet._get_source(), sheet._shared_strings, data_only, book.epoch, book._date_formats)
        for data_only in (True, False)
    )
    for (_, row), (_, as_typed) in zip(values.parse(), formulas.parse(), strict=True):
        for cell, typed in zip((ReadOnlyCell(sheet, **each) for each in row), as_typed, strict=True):
            if cell.value is not None:
                found.rows.setdefault(cell.row, {})[cell.column] = cell
            elif typed["data_type"] == "f" and cell.data_type != "str":
                problem = "is a formula with no saved value. Save the file from a spreadsheet."
                found.false_blanks.append((CellRange(cell.coordinate), problem))
    for place in values.merged_cells.mergeCell if values.merged_cells else ():
        found.false_blanks.append((place, "are merged cells. Unmerge them, and give each row its own value."))
    return found


def _text(cell: Any, where: str) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise WorkbenchError(f"{where} holds the spreadsheet's error {value}. Format it as text, and type it again.")
    if isinstance(value, str):
        return _CONTROL.sub(lambda code: chr(int(code[1], 16)), value).replace("\r\n", "\n")
    if isinstance(value, int) and cell.number_format in ("General", "0", "@"):
        return str(value).upper()  # as the sheet shows TRUE and FALSE
    kind, example = (
        ("date", "9.11 can become one")
        if isinstance(value, date | time | timedelta)
        else ("number", "9.10 becomes 9.1")
    )
    raise WorkbenchError(
        f"{where} holds the {kind} {value}, not text, so what was typed is lost ({example}). "
        "Format the column as text, and type the value again."
    )
