"""CSV and TSV files. Every cell stays text, exactly as written."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path

from workbench.errors import WorkbenchError
from workbench.inputs.files import read_file

_HEADER_WITHIN = 20  # rows; titles and notes may stand above the header


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).lower().replace("-", " ").split())


def delimited_records(path: Path, required: Collection[str]) -> Iterator[tuple[str, list[tuple[str, str]]]]:
    """(place, [(column, cell), ...]) for each row under the header, which is the row that names `required`."""
    text = read_file(path)
    delimiter, header_row = _find_header(text, required, path.name)
    _, header = next(islice(_rows(text, delimiter, path.name), header_row, None))
    # In a file whose header reads "prompt, correct, wrong", that space belongs to the separator.
    rows = _rows(text, delimiter, path.name, spaced=all(name.startswith(" ") for name in header[1:]))
    _, header = next(islice(rows, header_row, None))
    named = max(column for column, name in enumerate(header) if name.strip()) + 1
    for where, cells in rows:
        if not any(cell.strip() for cell in cells) or cells == header:
            continue
        if any(cell.strip() for cell in cells[named:]):
            raise WorkbenchError(
                f"{where} has more cells than the header has names. Put text that holds {delimiter!r} in double quotes."
            )
        yield where, list(zip(header, cells + [""] * len(header), strict=False))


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
    best = (-1, 0)
    for delimiter in ",\t;|":
        lines = islice(io.StringIO(text), _HEADER_WITHIN)
        try:
            rows = list(csv.reader(lines, delimiter=delimiter))
        except csv.Error:  # a huge cell below the header, which `_rows` reports with its row
            rows = [text.partition("\n")[0].split(delimiter)]
        for number, cells in enumerate(rows):
            found = wanted & {column_key(cell) for cell in cells}
            if found == wanted:
                return delimiter, number
            rank = (len(found), len(cells) if found or number == 0 else 0)
            if rank > best:
                best, closest = rank, cells
    raise missing_columns(name, required, closest)


def missing_columns(where: str, required: Collection[str], present: Collection[str]) -> WorkbenchError:
    keys = {column_key(name) for name in present}
    missing = [name for name in required if column_key(name) not in keys]
    return WorkbenchError(
        f"{where} has no column {' or '.join(map(repr, missing))}; it has {list(present)!r:.400}. Rename the columns, "
        "or say which to use: columns={'prompt': 'question'} in Python, --column prompt=question on the command line."
    )
