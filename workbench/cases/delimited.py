"""The rows of CSV and TSV files. Every cell stays text as written, and a row that may be misread is refused."""

import csv
import io
import re
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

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
from workbench.support.files import read_file

_MARKDOWN_RULE = re.compile(r"\s*(:?-+:?)?\s*")


class _Line(NamedTuple):
    where: str
    cells: list[str]


class _HeaderLine(NamedTuple):
    number: int  # from 0
    delimiter: str
    cells: list[str]


def delimited_rows(path: Path, required: Collection[str] | None, encoding: str | None = None) -> list[Row]:
    """The rows under the header, which is the first row that names `required`.

    With None there is no header, and the columns are numbered from 0.
    """
    text = read_file(path, encoding)
    if required is None:
        return _numbered_rows(text, path.name)
    if required:
        header = _find_header(text, required, path.name)
    elif text.strip():
        delimiter = _detect_delimiter(text, path.name)
        header = _HeaderLine(0, delimiter, _top_rows(text, delimiter)[0])
    else:
        return []
    return _named_rows(text, path.name, header, required)


def _named_rows(text: str, file_name: str, header: _HeaderLine, required: Collection[str]) -> list[Row]:
    # In a file whose header reads "prompt, correct, wrong", that space belongs to the separator.
    spaced = len(header.cells) > 1 and all(name.startswith(" ") for name in header.cells[1:])
    lines = islice(_parse(text, header.delimiter, file_name, spaced=spaced), header.number, None)
    names = next(lines).cells
    filled = [line for line in lines if count_filled(line.cells)]
    body = [line for line in filled if not repeats_header(line.where, line.cells, names, required)]
    equally_long = len(body) > 1 and len({len(line.cells) for line in body}) == 1
    rows = []
    for where, cells in body:
        if _has_extra_cells(cells, names, required, equally_long):
            raise WorkbenchError(
                f"{where} has more cells than the header has names. "
                f"Put text that holds {header.delimiter!r} in double quotes."
            )
        _check_not_mangled(where, cells, header.delimiter, len(names))
        padded = cells + [""] * (len(names) - len(cells))
        rows.append(Row(where, zip(names, padded, strict=False)))
    return rows


def _has_extra_cells(cells: list[str], names: list[str], required: Collection[str], equally_long: bool) -> bool:
    """Whether an unquoted separator has pushed a row's cells to the right."""
    last = max((column for column, name in enumerate(names) if name.strip()), default=0)
    if count_filled(cells[last + 1 :]):
        return True
    # If the last column is optional, the cell that was pushed out may be blank. Only the row's length shows it.
    if len(cells) <= len(names) or not cells[last].strip():
        return False
    if names and column_key(names[last]) in column_keys(required):
        return False
    # Some programs end every row with a separator. One within a sentence would be followed by a space.
    ends_in_separator = equally_long and not any(cell.startswith(" ") for cell in cells)
    return not ends_in_separator


def _numbered_rows(text: str, file_name: str) -> list[Row]:
    delimiter = _detect_delimiter(text, file_name)
    lines = [line for line in _parse(text, delimiter, file_name) if count_filled(line.cells)]
    rows = []
    for where, cells in lines:
        width = len(lines[0].cells)
        if len(cells) != width:
            raise WorkbenchError(
                f"{where} has {len(cells)} cells, and the first row {width}. In a file with no header, all need "
                f"as many. Put text that holds {delimiter!r} in double quotes."
            )
        _check_not_mangled(where, cells, delimiter, width)
        rows.append(Row(where, enumerate(cells)))
    return rows


def _check_not_mangled(where: str, cells: list[str], delimiter: str, width: int) -> None:
    if delimiter == "|" and all(_MARKDOWN_RULE.fullmatch(cell) for cell in cells):
        raise WorkbenchError(f"{where} is the rule of a Markdown table, whose cells are padded. Save it as CSV.")
    if width > 2 and any("\n" in cell for cell in cells):
        lines = [line for line in delimiter.join(cells).split("\n") if line]
        if len(lines) > 1 and all(line.count(delimiter) == width - 1 for line in lines):
            raise WorkbenchError(
                f"{where} looks like {len(lines)} rows that a stray double quote has joined. Wrap a cell that holds "
                "one in double quotes and write it twice. If the cell is meant to span lines, use JSON Lines."
            )


def _parse(text: str, delimiter: str, file_name: str, spaced: bool = False) -> Iterator[_Line]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield _Line(f"{file_name}, row {number}", cells)
    except csv.Error as error:
        raise WorkbenchError(
            f"{file_name}, row {number + 1} cannot be read ({error}). Wrap a cell that holds a double quote in double "
            "quotes and write the quote twice, or use JSON Lines, which also takes longer cells."
        ) from error


def _delimiters(file_name: str) -> list[str]:
    """The likeliest comes first."""
    return ["\t", ",", ";", "|"] if file_name.lower().endswith(".tsv") else [",", "\t", ";", "|"]


def _detect_delimiter(text: str, file_name: str) -> str:
    """For a file with no names to look for, it is the one under which clevercsv finds the first rows most regular."""
    from clevercsv.detect_pattern import pattern_score
    from clevercsv.dialect import SimpleDialect

    sample = "".join(islice(io.StringIO(text), HEADER_WITHIN))
    if file_name.lower().endswith(".tsv") and "\t" in sample:
        return "\t"
    # clevercsv's full detector also judges the cells' types, and so would split a prompt such as "a|b is".
    return max(_delimiters(file_name), key=lambda delimiter: pattern_score(sample, SimpleDialect(delimiter, '"', "")))


def _top_rows(text: str, delimiter: str) -> list[list[str]]:
    try:
        return list(csv.reader(islice(io.StringIO(text), HEADER_WITHIN), delimiter=delimiter))
    except csv.Error:  # a huge cell below the header, which `_parse` reports with its row
        return [text.partition("\n")[0].split(delimiter)]


def _find_header(text: str, required: Collection[str], file_name: str) -> _HeaderLine:
    """The first row that names the columns under any delimiter, which is then the file's."""
    top_rows = {delimiter: _top_rows(text, delimiter) for delimiter in _delimiters(file_name)}
    candidates = []
    for delimiter, rows in top_rows.items():
        for number, cells in enumerate(rows):
            candidates.append(_HeaderLine(number, delimiter, cells))
    matches = [line for line in candidates if has_columns(line.cells, required)]
    if not matches:
        raise missing_columns(file_name, required, _likeliest_header(candidates, required))
    header = min(matches, key=lambda line: line.number)
    later = [line.cells for line in matches if line.number > header.number]
    check_header(file_name, required, top_rows[header.delimiter][: header.number + 1], later)
    return header


def _likeliest_header(candidates: list[_HeaderLine], required: Collection[str]) -> list[str]:
    """For an error to show: the row with the most of the names, or else the first row, split into the most cells."""

    def likeness(line: _HeaderLine) -> tuple[int, int]:
        shared = len(column_keys(required) & column_keys(line.cells))
        return shared, len(line.cells) if shared or line.number == 0 else 0

    return max(candidates, key=likeness).cells if candidates else []
