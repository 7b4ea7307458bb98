"""Excel workbooks, in which a cell is text only if the spreadsheet has left it alone."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from workbench.errors import WorkbenchError
from workbench.inputs.delimited import HEADER_WITHIN, check_header, column_key, missing_columns
from workbench.inputs.files import MAX_BYTES, read_bytes

WORKBOOKS = (".xlsx", ".xlsm")
_CONTROL = re.compile(r"_x(00[01][0-9A-F])_")  # how Excel stores a control character


class _Sheet(NamedTuple):
    rows: list[Any]
    blanks: list[tuple[str, str]]  # ranges that would be read as empty though they are not, and why


def workbook_records(
    path: Path, required: Collection[str], used: Collection[str]
) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """(place, [(column, cell), ...]) for the `used` columns of the one sheet whose header names `required`."""
    from openpyxl.utils import range_boundaries

    sheet, start = _find_header(path, required)
    keys = set(map(column_key, used))
    header = {
        column: cell.value
        for column, cell in enumerate(sheet.rows[start])
        if cell.value is not None and column_key(cell.value) in keys
    }
    for place, problem in sheet.blanks:
        left, _, right, bottom = range_boundaries(place)
        if bottom > start + 1 and any(left <= column + 1 <= right for column in header):
            raise WorkbenchError(f"In {path.name}, {place} {problem}")
    for number, row in enumerate(sheet.rows[start + 1 :], start + 2):
        where = f"{path.name}, row {number}"
        found = [
            (name, _text(row[column], f"{where}, column {name!r}") if column < len(row) else "")
            for column, name in header.items()
        ]
        if any(text.strip() and text != name for name, text in found):
            yield where, found


def _find_header(path: Path, required: Collection[str]) -> tuple[_Sheet, int]:
    sheets, wanted = _sheets(path), set(map(column_key, required))
    headers = {}
    first: list[str] = []
    for title, sheet in sheets.items():
        top = [["" if cell.value is None else str(cell.value) for cell in row] for row in sheet.rows[:HEADER_WITHIN]]
        first = first or next((row for row in top if any(row)), [])
        if matches := [number for number, row in enumerate(top) if wanted <= set(map(column_key, row))]:
            headers[title] = matches[0]
            check_header(path.name, wanted, top[: matches[0] + 1], [top[number] for number in matches[1:]])
    if not headers:
        raise missing_columns(path.name, required, list(filter(None, first)))
    if len(headers) > 1:
        raise WorkbenchError(f"The sheets {list(headers)} of {path.name} all have these columns. Keep one of them.")
    ((title, start),) = headers.items()
    return sheets[title], start


def _sheets(path: Path) -> dict[str, _Sheet]:
    from openpyxl import load_workbook

    content = io.BytesIO(read_bytes(path))
    try:
        archive = zipfile.ZipFile(content)
        if sum(part.file_size for part in archive.infolist()) > MAX_BYTES // 10:
            raise WorkbenchError(f"{path} unpacks to over {MAX_BYTES // 10**7} MB. Save it as CSV, or split it.")
        found = {}
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which do not matter here
            for sheet in load_workbook(content, read_only=True, data_only=True).worksheets:
                if sheet.sheet_state == "visible":
                    sheet.reset_dimensions()  # some programs state them wrongly, and rows would be lost
                    blanks = list(_false_blanks(archive.read(sheet._worksheet_path)))
                    found[sheet.title] = _Sheet(list(sheet.iter_rows()), blanks)
        return found
    except WorkbenchError:
        raise
    except Exception as error:  # a damaged archive surfaces as any of a dozen types
        raise WorkbenchError(
            f"{path} is not a readable workbook ({error}). Save it again as .xlsx, with no password."
        ) from error


def _false_blanks(xml: bytes) -> Iterator[tuple[str, str]]:
    """openpyxl's streaming reader shows neither of these."""
    for _, element in ElementTree.iterparse(io.BytesIO(xml)):
        tag = element.tag.rpartition("}")[2]
        if tag == "mergeCell":
            yield element.attrib["ref"], "are merged cells. Unmerge them, and give each row its own value."
        elif tag == "row":
            for cell in element:
                if cell.find("{*}f") is not None and not cell.findtext("{*}v") and cell.get("t") != "str":
                    yield cell.attrib["r"], "is a formula with no saved value. Save the file from a spreadsheet."
            element.clear()


def _text(cell: Any, where: str) -> str:
    value = cell.value
    if cell.data_type == "e":
        raise WorkbenchError(f"{where} holds the spreadsheet's error {value}. Format it as text, and type it again.")
    if value is None or isinstance(value, str):
        return _CONTROL.sub(lambda code: chr(int(code[1], 16)), value or "").replace("\r\n", "\n")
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
