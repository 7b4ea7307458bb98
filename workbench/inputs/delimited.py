"""CSV and TSV files. Every cell stays text, exactly as written."""

import csv
import io
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import islice, zip_longest
from pathlib import Path
from typing import Any

from workbench.support.errors import WorkbenchError
from workbench.support.files import read_file

HEADER_WITHIN = 20  # rows; titles and notes may stand above the header


class MissingColumns(WorkbenchError):
    pass


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).lower().strip('\ufeff"').replace("-", " ").split())


def delimited_records(
    path: Path, required: Collection[str] | None, encoding: str | None = None
) -> Iterator[tuple[str, list[tuple[Any, str]]]]:
    """(place, [(column, cell), ...]) for each row under the header, which is the row that names `required`.

    With None there is no header, and the columns are numbered from 0.
    """
    text = read_file(path, encoding)
    if required is None:
        yield from _numbered(text, path.name)
        return
    delimiter, header_row = _find_header(text, required, path.name) if required else (_delimiter(text, path.name), 0)
    if not text.strip():
        return
    _, header = next(islice(_rows(text, delimiter, path.name), header_row, None))
    # In a file whose header reads "prompt, correct, wrong", that space belongs to the separator.
    spaced = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    rows = _rows(text, delimiter, path.name, spaced=spaced)
    _, header = next(islice(rows, header_row, None))
    named = max((column for column, name in enumerate(header) if name.strip()), default=0) + 1
    body = [(where, cells) for where, cells in rows if any(cell.strip() for cell in cells)]
    body = [(where, cells) for where, cells in body if not repeats_header(where, cells, header, required)]
    # An unquoted separator pushes the row's last cell out. If that one is optional and empty, only its place shows it.
    last_required = bool(header) and column_key(header[named - 1]) in map(column_key, required)
    trailing = len(body) > 1 and len({len(cells) for _, cells in body}) == 1  # as some programs end every row
    for where, cells in body:
        pushed = len(cells) > len(header) and cells[named - 1].strip() and not last_required
        if any(map(str.strip, cells[named:])) or (pushed and not (trailing and all(c[:1] != " " for c in cells))):
            raise WorkbenchError(
                f"{where} has more cells than the header has names. Put text that holds {delimiter!r} in double quotes."
            )
        _check_row(where, cells, delimiter, len(header))
        yield where, list(zip(header, cells + [""] * len(header), strict=False))


def _numbered(text: str, name: str) -> Iterator[tuple[str, list[tuple[Any, str]]]]:
    delimiter, width = _delimiter(text, name), 0
    for where, cells in _rows(text, delimiter, name):
        if any(map(str.strip, cells)):
            if len(cells) != (width := width or len(cells)):
                raise WorkbenchError(
                    f"{where} has {len(cells)} cells, and the first row {width}. In a file with no header, all need "
                    f"as many. Put text that holds {delimiter!r} in double quotes."
                )
            _check_row(where, cells, delimiter, width)
            yield where, list(enumerate(cells))


def _delimiters(name: str) -> str:
    return "\t,;|" if name.lower().endswith(".tsv") else ",\t;|"


def _delimiter(text: str, name: str) -> str:
    """With no names to look for, it is the one that gives each of the first rows the most cells."""

    def cells(delimiter: str) -> int:
        try:
            rows = islice(csv.reader(io.StringIO(text), delimiter=delimiter, strict=True), HEADER_WITHIN)
            return min((len(row) for row in rows if any(map(str.strip, row))), default=0)
        except csv.Error:
            return 0

    best = max(_delimiters(name), key=cells)
    return best if cells(best) > 1 else _delimiters(name)[0]


def repeats_header(where: str, cells: Sequence[str], header: Sequence[str], required: Collection[str]) -> bool:
    """Files that were joined end to end repeat their header. If its columns have moved, later rows would be misread."""
    own, first = ([column_key(cell) for cell in row] for row in (cells, header))
    if len(required) <= 1:  # a lone name may as well be a value
        return [cell.lstrip("\ufeff") for cell in cells] == list(header)
    if not set(map(column_key, required)) <= set(own):
        return False
    if any(new != old for new, old in zip_longest(own, first, fillvalue="")):
        raise WorkbenchError(
            f"{where} is a second header, with other columns than the first. Give each table its own file."
        )
    return True


def _check_row(where: str, cells: list[str], delimiter: str, width: int) -> None:
    if delimiter == "|" and all(re.fullmatch(r"\s*(:?-+:?)?\s*", cell) for cell in cells):
        raise WorkbenchError(f"{where} is the rule of a Markdown table, whose cells are padded. Save it as CSV.")
    if width > 2 and any("\n" in cell for cell in cells):
        lines = [line for line in delimiter.join(cells).split("\n") if line]
        if len(lines) > 1 and all(line.count(delimiter) == width - 1 for line in lines):
            raise WorkbenchError(
                f"{where} looks like {len(lines)} rows that a stray double quote has joined. Wrap a cell that holds "
                "one in double quotes and write it twice. If the cell is meant to span lines, use JSON Lines."
            )


def _rows(text: str, delimiter: str, name: str, spaced: bool = False) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=True)
    number = 0
    try:
        for number, cells in enumerate(reader, 1):
            yield f"{name}, row {number}", cells
    except csv.Error as error:
        raise WorkbenchError(
            f"{name}, row {number + 1} cannot be read ({error}). Wrap a cell that holds a double quote in double "
            "quotes and write the quote twice, or use JSON Lines, which also takes longer cells."
        ) from error


def _find_header(text: str, required: Collection[str], name: str) -> tuple[str, int]:
    wanted = {column_key(column) for column in required}
    closest: list[str] = []
    best, matches = (-1, 0), []
    for delimiter in _delimiters(name):  # a lone column fits any
        lines = islice(io.StringIO(text), HEADER_WITHIN)
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error:  # a huge cell below the header, which `_rows` reports with its row
            rows = [text.partition("\n")[0].split(delimiter)]
        for number, cells in enumerate(rows):
            found = wanted & {column_key(cell) for cell in cells}
            if found == wanted:
                matches.append((number, delimiter, rows))
            rank = (len(found), len(cells) if found or number == 0 else 0)
            if rank > best:
                best, closest = rank, cells
    if not matches:
        raise missing_columns(name, required, closest)
    number, delimiter, rows = min(matches, key=lambda match: match[0])
    check_header(name, wanted, rows[: number + 1], [own[later] for later, _, own in matches if later > number])
    return delimiter, number


def check_header(name: str, wanted: set[str], top: Sequence[Sequence[str]], later: Sequence[Sequence[str]]) -> None:
    """One name alone, such as "text", may as well be a title or a value.

    `top` are the rows down to the first that has the names, and `later` are other rows that have them.
    """
    *above, width = (sum(bool(cell.strip()) for cell in row) for row in top)
    titled = width == 1 and any(sum(bool(cell.strip()) for cell in row) > 1 for row in later)
    if len(wanted) == 1 and (titled or sum(other >= width for other in above) > (width == 1)):
        raise WorkbenchError(
            f"Row {len(top)} of {name} holds {min(wanted)!r}, but may be a title or data and not the header. "
            f"Make the header the first row, with a column named {min(wanted)!r}."
        )


def missing_columns(where: str, required: Collection[str], present: Collection[str]) -> WorkbenchError:
    keys = {column_key(name) for name in present}
    missing = [name for name in required if column_key(name) not in keys]
    sentences = " For pairs of whole sentences, give columns={'prompt': None, ...}." * ("prompt" in missing)
    return MissingColumns(
        f"{where} has no column {' or '.join(map(repr, missing))}; it has {list(present)!r:.400}. Rename the columns, "
        "or say which to use: columns={'prompt': 'question'} in Python, --column prompt=question on the command line."
        f"{sentences} If the first row is not a header, pass header=False and number the columns from 0."
    )
