"""The records of JSON and JSON Lines files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DEEPEST = 8  # levels of objects in which a list of records is looked for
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
    is_one_document = path.suffix.lower() == ".json" or _LIST.match(text)
    if is_one_document and not _LINES.match(text):
        records = _choose_list(parse_json(text, path.name, **numbers), rows, path.name)
        for number, record in enumerate(records, 1):
            yield f"{path.name}, row {number}", record
        return
    for number, line in enumerate(text.split("\n"), 1):
        line = line.removeprefix("\ufeff")  # each of several joined files may have that mark
        if line.strip():
            where = f"{path.name}, line {number}"
            yield where, parse_json(line, where, **numbers)


def _choose_list(document: Any, rows: str | None, file_name: str) -> list[Any]:
    lists = {"": document} if isinstance(document, list) else dict(_lists_of_objects(document))
    if not lists:
        raise WorkbenchError(f"{file_name} must hold a list, with one item for each row: [{{...}}, {{...}}].")
    names = list(lists)
    if rows is None and len(names) == 1:
        return lists[names[0]]
    if rows is None or rows not in lists:
        raise WorkbenchError(
            f"{file_name} holds the lists {names!r:.400}. Name the one with the cases, as in "
            f"rows={names[0]!r} (--rows on the command line)."
        )
    return lists[rows]


def _lists_of_objects(value: Any, keys: tuple[str, ...] = ()) -> Iterator[tuple[str, list[Any]]]:
    """Each comes with the keys that lead to it, as in "data.test"."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        yield ".".join(keys), value
    elif isinstance(value, dict) and len(keys) < _DEEPEST:
        for key, inner in value.items():
            yield from _lists_of_objects(inner, (*keys, key))
