"""The records of a file of cases, whatever its kind."""

import io
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from workbench.cases.columns import Row
from workbench.cases.delimited import delimited_rows
from workbench.cases.headers import MissingColumns
from workbench.cases.json_records import JSON_SUFFIXES, json_records
from workbench.cases.workbooks import WORKBOOKS, workbook_rows
from workbench.support.errors import WorkbenchError
from workbench.support.files import MAX_BYTES, read_bytes

DELIMITED = (".csv", ".tsv", ".txt")
CASE_SUFFIXES = (*JSON_SUFFIXES, *DELIMITED, *WORKBOOKS, ".parquet")
MAX_ROWS = 1_000_000  # of a Parquet file, which can unpack to far more than its size


def file_records(
    path: Path, headers: list[list[str]], used: list[str] | None, encoding: str | None = None, rows: str | None = None
) -> Iterable[tuple[str, Any]]:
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
    if suffix in JSON_SUFFIXES:
        return json_records(path, encoding, rows)
    if suffix == ".parquet":
        return [(f"{path.name}, row {number}", record) for number, record in enumerate(_parquet_records(path), 1)]
    for required in headers[:-1]:
        with suppress(MissingColumns):
            return [(row.where, row) for row in table_rows(path, required, used, encoding)]
    last_choice = headers[-1] if headers else None
    return [(row.where, row) for row in table_rows(path, last_choice, used, encoding)]


def table_rows(
    path: Path, required: list[str] | None, used: list[str] | None, encoding: str | None = None
) -> list[Row]:
    """The rows of a workbook or a CSV file, under the header that names `required`."""
    if path.suffix.lower() in WORKBOOKS:
        return workbook_rows(path, required, used)
    return delimited_rows(path, required, encoding)


def _parquet_records(path: Path) -> list[dict[str, Any]]:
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
