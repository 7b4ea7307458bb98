"""Recognising a table's header by the names of the columns that are wanted."""

from collections.abc import Collection, Sequence
from itertools import zip_longest

from workbench.support.errors import WorkbenchError

HEADER_WITHIN = 20  # rows; titles and notes may stand above the header

Cells = Sequence[str]


class MissingColumns(WorkbenchError):
    """A table lacks a column. A caller that knows other names for it may try those."""


def column_key(name: object) -> str:
    """Column names match whatever their letter case and spacing."""
    return "_".join(str(name).lower().strip('\ufeff"').replace("-", " ").split())


def column_keys(names: Collection[object]) -> set[str]:
    return {column_key(name) for name in names}


def has_columns(cells: Cells, required: Collection[str]) -> bool:
    return column_keys(required) <= column_keys(cells)


def count_filled(cells: Cells) -> int:
    return sum(1 for cell in cells if cell.strip())


def check_header(file_name: str, required: Collection[str], top: Sequence[Cells], later: Sequence[Cells]) -> None:
    """One name alone, such as "text", may as well be a title or a value.

    `top` are the rows down to the first that has the names, and `later` are other rows that have them.
    """
    keys = column_keys(required)
    if len(keys) != 1:
        return
    width = count_filled(top[-1])
    as_wide_above = sum(1 for row in top[:-1] if count_filled(row) >= width)
    if width == 1:
        may_be_title = any(count_filled(row) > 1 for row in later)
        is_doubtful = may_be_title or as_wide_above > 1  # a single row above may be the table's title
    else:
        is_doubtful = as_wide_above > 0
    if is_doubtful:
        key = keys.pop()
        raise WorkbenchError(
            f"Row {len(top)} of {file_name} holds {key!r}, but may be a title or data and not the header. "
            f"Make the header the first row, with a column named {key!r}."
        )


def repeats_header(where: str, cells: Cells, header: Cells, required: Collection[str]) -> bool:
    """Files that were joined end to end repeat their header. If its columns have moved, later rows would be misread."""
    if len(required) <= 1:  # a lone name may as well be a value
        return [cell.lstrip("\ufeff") for cell in cells] == list(header)
    if not has_columns(cells, required):
        return False
    for cell, name in zip_longest(cells, header, fillvalue=""):
        if column_key(cell) != column_key(name):
            raise WorkbenchError(
                f"{where} is a second header, with other columns than the first. Give each table its own file."
            )
    return True


def missing_columns(where: str, required: Collection[str], present: Collection[str]) -> MissingColumns:
    keys = column_keys(present)
    missing = [name for name in required if column_key(name) not in keys]
    sentences = [
        f"{where} has no column {' or '.join(map(repr, missing))}; it has {list(present)!r:.400}.",
        "Rename the columns, or say which to use: columns={'prompt': 'question'} in Python, --column prompt=question "
        "on the command line.",
    ]
    if "prompt" in missing:
        sentences.append("For pairs of whole sentences, give columns={'prompt': None, ...}.")
    sentences.append("If the first row is not a header, pass header=False and number the columns from 0.")
    return MissingColumns(" ".join(sentences))
