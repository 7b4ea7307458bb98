"""The records of JSON and JSON Lines files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file

_LINES = re.compile(r"\s*[{\[].*[}\]][ \t]*\n[\s\ufeff]*[{\[]")  # JSON Lines, whatever the file is called
_LIST = re.compile(r"\s*\[\s*\{")  # and likewise a list of objects


class JsonInt(str):
    """A whole number, as it was written."""


def json_records(
    path: Path, encoding: str | None = None, rows: str | None = None, *, as_written: bool = True
) -> Iterator[tuple[str, Any]]:
    """(place, record) for a JSON list, or for JSON Lines. `as_written` keeps numbers as text, so 9.10 stays "9.10".

    A list inside an object is found by itself if it is the only one. Otherwise `rows` names it, as in "data.test".
    """
    text = read_file(path, encoding)
    numbers = {"parse_float": str, "parse_int": JsonInt} if as_written else {}
    if _LINES.match(text) or not (path.suffix.lower() == ".json" or _LIST.match(text)):
        for number, line in enumerate(text.split("\n"), 1):
            if (line := line.removeprefix("\ufeff")).strip():  # each of several joined files may have that mark
                where = f"{path.name}, line {number}"
                yield where, parse_json(line, where, **numbers)
        return
    lists = dict(_lists_in(parse_json(text, path.name, **numbers)))
    if not lists:
        raise WorkbenchError(f"{path.name} must hold a list, with one item for each row: [{{...}}, {{...}}].")
    if rows not in lists and (rows is not None or len(lists) > 1):
        raise WorkbenchError(
            f"{path.name} holds the lists {list(lists)!r:.400}. Name the one with the cases, as in "
            f"rows={next(iter(lists))!r} (--rows on the command line)."
        )
    for number, record in enumerate(lists[next(iter(lists)) if rows is None else rows], 1):
        yield f"{path.name}, row {number}", record


def _lists_in(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    """The file's own list, or the lists of objects within its objects, each by its keys."""
    if isinstance(value, list) and (not keys or (value and isinstance(value[0], dict))):
        yield ".".join(keys), value
    elif isinstance(value, dict) and len(keys) < 8:
        for key, inner in value.items():
            yield from _lists_in(inner, (*keys, key))
