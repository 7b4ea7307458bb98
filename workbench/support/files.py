"""Text and JSON files, however they were saved."""

import json
import warnings
from collections import Counter
from pathlib import Path
from typing import Any

import chardet

from workbench.support.errors import WorkbenchError
from workbench.support.runlog import log_file, package_path

MAX_BYTES = 2 * 10**9
_NAME_IT = "Save it as UTF-8, or for a case file name its encoding: encoding='cp1250' (--encoding cp1250)."


def read_bytes(path: Path) -> bytes:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise WorkbenchError(
                f"{path} is over {MAX_BYTES // 10**9} GB, and files are read whole. Give a part of it."
            )
        raw = path.read_bytes()
    except OSError as error:
        raise WorkbenchError(f"Cannot read {path}: {error.strerror}. Check the path.") from error
    log_file(path, raw)
    return raw


def read_file(path: Path, encoding: str | None = None) -> str:
    """A file's text with LF line ends. Its encoding is detected, unless one is given."""
    raw = read_bytes(path)
    if encoding is None:
        encoding = "utf-8" if _is_utf8(raw) else _guess_encoding(path, raw)
    try:
        text = raw.decode(encoding)
    except UnicodeError as error:
        raise WorkbenchError(f"{path} is not valid {encoding} text ({error}). {_NAME_IT}") from error
    except (LookupError, TypeError) as error:  # a code page may be given by its number
        raise WorkbenchError(f"{encoding!r} is not a text encoding. Give one such as 'utf-8' or 'cp1250'.") from error
    if "\0" in text:
        raise WorkbenchError(f"{path} is binary, or is not {encoding} text. {_NAME_IT}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _is_utf8(raw: bytes) -> bool:
    """Whether most of its characters beyond ASCII, if it has any, are valid UTF-8.

    chardet takes ASCII such as "x+AOkA6Q-" for UTF-7, and UTF-8 with one damaged byte for a code page.
    """
    text = raw.decode("utf-8", "replace")
    damaged = text.count("\ufffd") - raw.count("\ufffd".encode())
    beyond_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return "\0" not in text and (damaged == 0 or damaged < beyond_ascii / 2)  # UTF-16 is full of zero bytes


def _guess_encoding(path: Path, raw: bytes) -> str:
    guess = chardet.detect(raw, max_bytes=len(raw) + 1, prefer_superset=True)
    encoding = guess["encoding"] or "utf-8"  # a binary file has none, and is refused when it is decoded
    if not encoding.lower().startswith("utf"):
        warnings.warn(f"{path} is not UTF-8, and was read as {encoding}, which is a guess. {_NAME_IT}", stacklevel=1)
    return encoding


def parse_json(text: str, where: str, **options: Any) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_unique_keys, **options)
    except ValueError as error:
        raise WorkbenchError(f"{where} is not valid JSON: {error}.") from error
    except RecursionError as error:
        raise WorkbenchError(f"{where} is nested too deeply to read. Flatten it.") from error


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        repeated = max(counts, key=lambda key: counts[key])
        raise ValueError(f"the key {repeated!r} is repeated in one object")
    return members


def data_path(name: str) -> Path:
    """Returns the path of a file that comes with the package, such as "decimals.csv"."""
    return package_path("data") / name
