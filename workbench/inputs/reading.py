"""Cases from files, DataFrames and Python objects."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from workbench.inputs import cases as case_types
from workbench.inputs.cases import Case
from workbench.inputs.conversions import check_unconverted
from workbench.inputs.delimited import column_key, delimited_records, missing_columns
from workbench.inputs.json_records import json_records
from workbench.inputs.workbooks import WORKBOOKS, workbook_records
from workbench.support.errors import WorkbenchError, did_you_mean, naming
from workbench.support.storage import as_path

Cases = Case | Iterable[Any] | str | os.PathLike[str]

_JSON, _DELIMITED = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv", ".txt")
CASE_SUFFIXES = _JSON + _DELIMITED + WORKBOOKS
_REQUIRED = ("prompt", "correct", "wrong")
_FIELDS = (*_REQUIRED, "group", "counterfactual", "related", "prefill", "verbatim")
_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


def read_cases(
    source: Cases,
    *,
    columns: Mapping[str, str] | None = None,
    chat: bool = False,
    prefill: str = "",
    encoding: str | None = None,
) -> list[Case]:
    """Cases from a CSV, TSV, Excel or JSON (Lines) file, a DataFrame, or Cases, dicts or (prompt, correct, wrong).

        wb.read_cases("cases.csv", columns={"prompt": "question"}, prefill="The answer is")

    `columns` maps our field names to the source's. With `chat`, a `prefill` or a prefill column, a string prompt
    becomes the user's turn of a conversation. A file's `encoding` is detected unless you name it, as in "cp1250".
    """
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping):
        raise WorkbenchError(f"columns must map fields to names, as in {{'prompt': 'question'}}, not {columns!r}.")
    for field in columns:
        if field not in _FIELDS:
            raise WorkbenchError(f"{field!r} is not a case field ({', '.join(_FIELDS)}).{did_you_mean(field, _FIELDS)}")
    names = {field: columns.get(field, field) for field in _FIELDS}
    required = [names[field] for field in _FIELDS if field in _REQUIRED or field in columns]
    cases = []
    for where, record in _records(source, required, list(names.values()), encoding):
        if isinstance(record, Case) and not (chat or prefill):
            cases.append(record)
            continue
        fields = _fields(record, names, required, where)
        with naming(where):
            cases.append(_build(fields, chat, prefill, where))
            if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _DELIMITED:
                check_unconverted(cases[-1])
    if not cases:
        raise WorkbenchError("There are no cases. Give at least one, with a prompt, a correct and a wrong answer.")
    return cases


class _Cells(list[tuple[Any, Any]]):
    """A table's row as (column, cell) pairs, which can show a column that is named twice."""


def _records(source: Any, required: list[str], used: list[str], encoding: str | None) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        if path.name.startswith("~$"):
            raise WorkbenchError(f"{path.name} is the lock file of an open workbook. Give {path.name[2:]} itself.")
        if path.suffix.lower() in _JSON:
            yield from json_records(path, encoding)
        elif path.suffix.lower() in _DELIMITED:
            yield from ((where, _Cells(cells)) for where, cells in delimited_records(path, required, encoding))
        elif path.suffix.lower() in WORKBOOKS:
            yield from ((where, _Cells(cells)) for where, cells in workbook_records(path, required, used))
        else:
            raise WorkbenchError(
                f"Cannot read cases from {str(source)!r:.200}. Give a .csv, .tsv, .xlsx, .json or .jsonl file."
            )
    elif isinstance(source, pd.DataFrame):
        for label, *cells in source.itertuples(name=None):
            yield f"DataFrame row {label}", _Cells(zip(source.columns, cells, strict=True))
    elif isinstance(source, Case | Mapping):
        yield "Case 1", source
    elif isinstance(source, Iterable):
        yield from ((f"Case {number}", record) for number, record in enumerate(source, 1))
    else:
        raise WorkbenchError(f"Cannot read cases from a {type(source).__name__}. Give a file, a DataFrame or a list.")


def _fields(record: Any, names: dict[str, str], required: list[str], where: str) -> dict[str, Any]:
    if isinstance(record, Case):
        return dict(vars(record))
    if isinstance(record, Mapping):
        record = _Cells(record.items())
    if not isinstance(record, _Cells):
        if isinstance(record, tuple | list) and len(record) == len(_REQUIRED):
            return dict(zip(_REQUIRED, record, strict=True))
        raise WorkbenchError(f"{where} must have a prompt, a correct and a wrong answer, but is {record!r:.80}.")
    keys = [column_key(name) for name, _ in record]
    fields = {}
    for field, name in names.items():
        count = keys.count(column_key(name))
        if count > 1:
            raise WorkbenchError(f"{where} has {count} columns named {name!r}. Keep one.")
        if count:
            cell = record[keys.index(column_key(name))][1]
            blank = pd.api.types.is_scalar(cell) and (pd.isna(cell) or cell == "")
            fields[field] = None if blank else cell.tolist() if isinstance(cell, np.ndarray) else cell
        elif name in required:
            raise missing_columns(where, required, [name for name, _ in record])
    return fields


def _build(fields: dict[str, Any], chat: bool, prefill: str, where: str) -> Case:
    prefill = fields.get("prefill") or prefill

    def as_prompt(value: Any) -> Any:
        if isinstance(value, str) and value and (chat or prefill):
            return case_types.chat(value, prefill=prefill)
        if prefill and value:
            messages = case_types.check_prompt(value)
            if isinstance(messages, list) and messages[-1]["role"] != "assistant":
                return [*messages, {"role": "assistant", "content": prefill}]
        return value

    def label(name: str) -> str | None:
        return None if fields.get(name) is None else str(fields[name]).strip() or None

    verbatim = (label("verbatim") or "false").lower()
    if verbatim not in _FLAGS:
        raise WorkbenchError(f"verbatim must be true or false, not {verbatim!r}.")
    return Case(
        as_prompt(fields["prompt"] or ""),
        fields["correct"],
        fields["wrong"],
        group=label("group"),
        counterfactual=as_prompt(fields.get("counterfactual")),
        related=label("related"),
        verbatim=_FLAGS[verbatim],
        source=fields.get("source") or where,
    )
