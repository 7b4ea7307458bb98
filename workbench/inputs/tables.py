"""The records of a file of cases, whatever its kind."""

import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from workbench.inputs.columns import Row
from workbench.inputs.delimited import MissingColumns, delimited_records
from workbench.inputs.json_records import json_records
from workbench.inputs.workbooks import WORKBOOKS, workbook_records
from workbench.support.errors import WorkbenchError
from workbench.support.files import MAX_BYTES, read_bytes

_JSON, DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
CASE_SUFFIXES = (*_JSON, *DELIMITED, *WORKBOOKS, ".parquet")
MAX_ROWS = 1_000_000  # of a Parquet file, which can unpack to far more than its size


def file_records(
    path: Path, headers: list[list[str]], used: list[str] | None, encoding: str | None, rows: str | None
) -> Iterator[tuple[str, Any]]:
    """(place, record). A table's header has the names of the first of `headers` that fits; with none, it has no header.

    Only the `used` columns of a workbook are read, or all for None. `rows` is the key of the list in nested JSON.
    """
    suffix = path.suffix.lower()
    if path.name.startswith("~$"):
        raise WorkbenchError(f"{path.name} is the lock file of an open workbook. Give {path.name[2:]} itself.")
    if suffix not in CASE_SUFFIXES:
        raise WorkbenchError(
            f"Cannot read cases from {str(path)!r:.200}. Give a .csv, .tsv, .xlsx, .json, .jsonl or .parquet file."
        )
    if suffix in _JSON:
        return json_records(path, encoding, rows)
    if suffix == ".parquet":
        return ((f"{path.name}, row {number}", record) for number, record in enumerate(_parquet(path), 1))

    def read(names: list[str] | None) -> Iterator[tuple[str, Row]]:
        found = workbook_records(path, names, used) if suffix in WORKBOOKS else delimited_records(path, names, encoding)
        return iter([(where, Row(where, cells)) for where, cells in found])

    for names in headers[:-1]:
        try:
            return read(names)
        except MissingColumns:
            continue
    return read(headers[-1] if headers else None)


def _parquet(path: Path) -> list[dict[str, Any]]:
    import pyarrow.parquet

    content = io.BytesIO(read_bytes(path))
    try:
        file = pyarrow.parquet.ParquetFile(content)
        size = sum(file.metadata.row_group(group).total_byte_size for group in range(file.num_row_groups))
        if size <= MAX_BYTES and file.metadata.num_rows <= MAX_ROWS:
            return list(file.read().to_pylist())
    except (pyarrow.ArrowException, OSError, UnicodeError) as error:
        raise WorkbenchError(f"{path} is not a readable Parquet file ({error}). Write it again.") from error
    raise WorkbenchError(f"{path} holds over {MAX_ROWS:,} rows or {MAX_BYTES // 10**9} GB. Give a part of it.")
