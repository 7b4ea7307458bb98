"""Cases from files, DataFrames and Python objects."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.cases.case import Case
from workbench.cases.columns import Column, Row, check_column, names_in
from workbench.cases.conversions import check_unconverted
from workbench.cases.fields import FIELDS, build_case, read_fields
from workbench.cases.tables import DELIMITED, file_records
from workbench.support.errors import WorkbenchError, did_you_mean, naming
from workbench.support.storage import as_path

Cases = Case | Iterable[Any] | str | os.PathLike[str]

# These are read from a workbook too, so that an error can point to them.
_MISSPELT_WRONG = ("wrong answer", "wrong_answer", "wrongs", "worng", "wrnog", "incorrect")


def read_cases(
    source: Cases,
    *,
    columns: Mapping[str, Column] | None = None,
    chat: bool = False,
    prefill: str = "",
    encoding: str | None = None,
    header: bool = True,
    rows: str | None = None,
) -> list[Case]:
    """Returns a list of cases from a CSV, TSV, Excel, JSON (Lines) or Parquet file, a DataFrame, a data set, or a list
    of Cases, dicts or tuples.

        wb.read_cases("cases.csv", columns={"prompt": "question"}, prefill="The answer is")

    `columns` says where each field comes from: a column ("question", or "item.text" in nested data), a list of columns,
    a template ("{context} {question}") or a function of the row. A prompt of None compares whole sentences. With
    `chat`, a `prefill` or a prefill column, a string prompt becomes the user's turn of a conversation. With
    `header=False`, columns are numbered from 0. `rows` names the list of cases in a JSON file that holds several.
    A file's `encoding` is detected unless you name it, as in "cp1250".

    With `options`, `correct` may be a letter, an option's text or its number from 0. In a workbook, `007` in a cell
    that is not text arrives as `7`.
    """
    columns = _choose_columns({} if columns is None else columns, header)
    is_file = isinstance(source, str | os.PathLike)
    may_be_converted = False
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        may_be_converted = path.suffix.lower() in DELIMITED
        headers = _possible_headers(columns) if header else []
        records = file_records(path, headers, _used_names(columns), encoding, rows)
    else:
        records = _object_records(source)

    cases = []
    for where, record in records:
        if isinstance(record, Case) and not (chat or prefill):
            cases.append(record)
            continue
        fields = read_fields(record, columns, where)
        with naming(where):
            case = build_case(fields, chat, prefill, where)
            if may_be_converted:
                check_unconverted(case)
        cases.append(case)
    if not cases:
        raise WorkbenchError("There are no cases. Give at least one, with a prompt and a correct answer.")
    _check_sentences_are_meant(cases, columns["prompt"], is_file)
    return cases


def _choose_columns(columns: Mapping[str, Column], header: bool) -> dict[str, Column]:
    """The user's columns, with the defaults for the fields that every case needs."""
    if not isinstance(columns, Mapping):
        raise WorkbenchError(f"columns must map fields to names, as in {{'prompt': 'question'}}, not {columns!r}.")
    for field, column in columns.items():
        if field not in FIELDS:
            raise WorkbenchError(f"{field!r} is not a case field ({', '.join(FIELDS)}).{did_you_mean(field, FIELDS)}")
        check_column(field, column)
    if not header and not columns:
        return {"prompt": 0, "correct": 1, "wrong": lambda row: row.get(2)}
    return {"prompt": "prompt", "correct": "correct", **columns}


def _possible_headers(columns: Mapping[str, Column]) -> list[list[str]]:
    """The lists of names by which to look for a table's header, in the order in which they are tried."""
    required = names_in(columns.values())
    literal = _literal_names(columns)
    headers = []
    if "wrong" not in columns:
        headers.append([*required, "wrong"])
    if literal != required:
        headers.append(literal)
    return [*headers, required]


def _literal_names(columns: Mapping[str, Column]) -> list[str]:
    """A column may really be called "q{1}", which also reads as a template."""
    names = []
    for column in columns.values():
        if isinstance(column, str) and column:
            names.append(column)
        else:
            names += names_in([column])
    return names


def _used_names(columns: Mapping[str, Column]) -> list[str] | None:
    """The columns that may matter. None stands for all, since a function may read any."""
    if any(callable(column) for column in columns.values()):
        return None
    optional = [field for field in FIELDS if field not in columns and field != "options"]
    return [*names_in(columns.values()), *_literal_names(columns), *optional, *_MISSPELT_WRONG]


def _object_records(source: Any) -> Iterator[tuple[str, Any]]:
    """(place, record) for whatever is not a file."""
    if isinstance(source, pd.DataFrame):
        for label, *cells in source.itertuples(name=None):
            where = f"DataFrame row {label}"
            yield where, Row(where, zip(source.columns, cells, strict=True))
    elif isinstance(source, Mapping) and any(hasattr(split, "column_names") for split in source.values()):
        raise WorkbenchError(f"This data set has the splits {list(source)}. Give one: data[{next(iter(source))!r}].")
    elif isinstance(source, Case | Mapping):
        yield "Case 1", source
    elif isinstance(source, Iterable):
        for number, record in enumerate(source, 1):
            yield f"Case {number}", record
    else:
        raise WorkbenchError(f"Cannot read cases from a {type(source).__name__}. Give a file, a DataFrame or a list.")


def _check_sentences_are_meant(cases: list[Case], prompt_column: Column, is_file: bool) -> None:
    """An empty prompt compares whole sentences. In a file it is more likely a cell that was left blank."""
    pairs = [case for case in cases if case.is_sentences]
    if callable(prompt_column):
        are_meant = len(pairs) == len(cases)
    elif is_file:
        are_meant = prompt_column in (None, "")
    else:
        are_meant = True
    if pairs and not are_meant:
        raise WorkbenchError(f"{pairs[0].source}: The prompt is empty. Give some text for the model to continue.")
