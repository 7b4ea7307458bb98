"""The records of JSON and JSON Lines files."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file

_LINES = re.compile(r"\s*\{.*\}[ \t]*\n[\s\ufeff]*\{")  # JSON Lines, whatever the file is called


def json_records(path: Path, encoding: str | None = None) -> Iterator[tuple[str, Any]]:
    """(place, record) for a JSON list, or for JSON Lines. Numbers keep their spelling, so 9.10 stays "9.10"."""
    text = read_file(path, encoding)
    as_written = {"parse_float": str, "parse_int": str}
    if path.suffix.lower() != ".json" or _LINES.match(text):
        for number, line in enumerate(text.split("\n"), 1):
            if (line := line.removeprefix("\ufeff")).strip():  # each of several joined files may have that mark
                where = f"{path.name}, line {number}"
                yield where, parse_json(line, where, **as_written)
        return
    records = parse_json(text, path.name, **as_written)
    if not isinstance(records, list):
        raise WorkbenchError(f"{path.name} must hold a list, with one item for each row: [{{...}}, {{...}}].")
    for number, record in enumerate(records, 1):
        yield f"{path.name}, row {number}", record
