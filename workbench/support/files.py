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
# What editors and spreadsheets save today. With all of chardet's encodings, short files are misread more often.
_ENCODINGS = [
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac-roman"),
    *(f"cp{page}" for page in (874, 932, 949, *range(1250, 1259))),
    *("gb18030", "big5hkscs", "euc_jis_2004"),
]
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
    encoding = _detect_encoding(path, raw) if encoding is None else encoding
    try:
        text = raw.decode(encoding)
    except UnicodeError as error:
        raise WorkbenchError(f"{path} is not valid {encoding} text ({error}). {_NAME_IT}") from error
    except (LookupError, TypeError) as error:
        raise WorkbenchError(f"{encoding!r} is not a text encoding. Give one such as 'utf-8' or 'cp1250'.") from error
    if "\0" in text:
        raise WorkbenchError(f"{path} is binary, or is not {encoding} text. {_NAME_IT}")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _detect_encoding(path: Path, raw: bytes) -> str:
    options: dict[str, Any] = {"max_bytes": len(raw) + 1, "prefer_superset": True, "include_encodings": _ENCODINGS}
    guesses = chardet.detect_all(raw, ignore_threshold=True, **options)
    # A few accents are too little to go by. Unless another encoding is clearly likelier, take the commonest code page.
    close = [guess["encoding"] for guess in guesses if guess["confidence"] >= guesses[0]["confidence"] / 2]
    if close[0] and close[0].lower().startswith("utf"):
        return close[0]
    found = "Windows-1252" if "Windows-1252" in close else close[0]
    # chardet takes UTF-8 with one damaged byte for a code page, which would garble every other accent in the file.
    as_utf8 = raw.decode("utf-8", "replace")
    damaged = as_utf8.count("\ufffd")
    if found is None or not damaged or len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) > 2 * damaged:
        return "utf-8"
    warnings.warn(f"{path} is not UTF-8, and was read as {found}, which is a guess. {_NAME_IT}", stacklevel=1)
    return found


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
        ((repeated, _),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {repeated!r} is repeated in one object")
    return found


def data_path(name: str) -> Path:
    """The path of a file that comes with the package, such as "decimals.csv"."""
    return package_path("data") / name
