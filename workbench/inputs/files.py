"""Text and JSON files, however they were saved."""

import codecs
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError
from workbench.inputs.provenance import note_file, shipped

MAX_BYTES = 2 * 10**9
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16, whose mark it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise WorkbenchError(
                f"{path} is over {MAX_BYTES // 10**9} GB, and files are read whole. Give a part of it."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    note_file(path, raw)
    return raw


def read_file(path: Path) -> str:
    """A file's text with LF line ends. It may be UTF-8, Windows-1252, or UTF-16 or UTF-32 with a byte-order mark."""
    raw = read_bytes(path)
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), None)
    if encoding is None:
        # Windows-1252 text hardly ever forms a valid multi-byte character. A file that has one is UTF-8, maybe damaged.
        encoding = "cp1252" if not raw.isascii() and raw.decode("utf-8", "ignore").isascii() else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        raise WorkbenchError(f"{path} is not valid {encoding} text at byte {error.start}. Save it as UTF-8.") from error
    if "\0" in text:
        raise WorkbenchError(f"{path} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8 text.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_json(text: str, where: str, **options: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, **options)
    except ValueError as error:
        raise WorkbenchError(f"{where} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise WorkbenchError(f"{where} is nested too deeply to read. Flatten it.") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(pairs)
    if len(found) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"the key {max(keys, key=keys.count)!r} is repeated in one object")
    return found


def json_records(path: Path) -> Iterator[tuple[str, Any]]:
    """(place, record) for a JSON list, or for JSON Lines. Numbers keep their spelling, so 9.10 stays "9.10"."""
    text = read_file(path)
    as_written = {"parse_float": str, "parse_int": str}
    if path.suffix.lower() != ".json":
        for number, line in enumerate(text.split("\n"), 1):
            if line.strip():
                where = f"{path.name}, line {number}"
                yield where, parse_json(line, where, **as_written)
        return
    records = parse_json(text, path.name, **as_written)
    if not isinstance(records, list):
        raise WorkbenchError(f"{path.name} must hold a list, with one item for each row: [{{...}}, {{...}}].")
    for number, record in enumerate(records, 1):
        yield f"{path.name}, row {number}", record


def data_path(name: str) -> Path:
    """The path of a file that comes with the package, such as "decimals.csv"."""
    return shipped("data") / name
