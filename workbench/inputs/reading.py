"""Cases from files, DataFrames and Python objects."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.inputs import cases as case_types
from workbench.inputs.cases import Case
from workbench.inputs.columns import MISSING, Column, Row, check_column, names_in
from workbench.inputs.conversions import check_unconverted
from workbench.inputs.delimited import column_key
from workbench.inputs.json_records import JsonInt
from workbench.inputs.tables import DELIMITED, file_records
from workbench.support.errors import WorkbenchError, did_you_mean, naming
from workbench.support.storage import as_path

Cases = Case | Iterable[Any] | str | os.PathLike[str]

_FIELDS = ("prompt", "correct", "wrong", "options", "group", "counterfactual", "related", "prefill", "verbatim")
_OTHER_NAMES = ("wrong answer", "wrong_answer", "wrongs", "worng", "wrnog", "incorrect")  # looked for in a workbook too
_FLAGS = {"true": True, "yes": True, "1": True, "1.0": True, "false": False, "no": False, "0": False, "0.0": False}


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
    """Cases from a CSV, TSV, Excel, JSON (Lines) or Parquet file, a DataFrame, a data set, or Cases, dicts or tuples.

        wb.read_cases("cases.csv", columns={"prompt": "question"}, prefill="The answer is")

    `columns` says where each field comes from: a column ("question", or "item.text" in nested data), a list of columns,
    a template ("{context} {question}") or a function of the row. A prompt of None compares whole sentences. With
    `chat`, a `prefill` or a prefill column, a string prompt becomes the user's turn of a conversation. With
    `header=False`, columns are numbered from 0. `rows` names the list of cases in a JSON file that holds several.
    A file's `encoding` is detected unless you name it, as in "cp1250".
    """
    columns = {} if columns is None else columns
    if not isinstance(columns, Mapping):
        raise WorkbenchError(f"columns must map fields to names, as in {{'prompt': 'question'}}, not {columns!r}.")
    for field, column in columns.items():
        if field not in _FIELDS:
            raise WorkbenchError(f"{field!r} is not a case field ({', '.join(_FIELDS)}).{did_you_mean(field, _FIELDS)}")
        check_column(field, column)
    if not (header or columns):
        columns = {"prompt": 0, "correct": 1, "wrong": lambda row: row.get(2)}
    wanted = {"prompt": "prompt", "correct": "correct"} | dict(columns)
    from_sheet = isinstance(source, str | os.PathLike) and as_path(source).suffix.lower() in DELIMITED
    cases = []
    for where, record in _records(source, wanted, encoding, header, rows):
        if isinstance(record, Case) and not (chat or prefill):
            cases.append(record)
            continue
        fields = _fields(record, wanted, where)
        with naming(where):
            cases.append(_build(fields, chat, prefill, where))
            if from_sheet:
                check_unconverted(cases[-1])
    if not cases:
        raise WorkbenchError("There are no cases. Give at least one, with a prompt and a correct answer.")
    pairs = [case for case in cases if case.is_sentences]
    if callable(wanted["prompt"]):
        expected = len(pairs) == len(cases)
    else:
        expected = not isinstance(source, str | os.PathLike) or wanted["prompt"] in (None, "")
    if pairs and not expected:
        raise WorkbenchError(f"{pairs[0].source}: The prompt is empty. Give some text for the model to continue.")
    return cases


def _records(
    source: Any, wanted: Mapping[str, Column], encoding: str | None, header: bool, rows: str | None
) -> Iterator[tuple[str, Any]]:
    if isinstance(source, str | os.PathLike):
        required = [name for column in wanted.values() for name in names_in(column)]
        # A column may really be called "q{1}", which also reads as a template.
        literal = [n for c in wanted.values() for n in ([c] if c and isinstance(c, str) else names_in(c))]
        headers = [[*required, "wrong"]] * ("wrong" not in wanted) + [literal] * (literal != required) + [required]
        others = set(_FIELDS) - set(wanted) - {"options"}
        used = None if any(map(callable, wanted.values())) else [*required, *literal, *others, *_OTHER_NAMES]
        yield from file_records(as_path(source), headers if header else [], used, encoding, rows)
    elif isinstance(source, pd.DataFrame):
        for label, *cells in source.itertuples(name=None):
            yield (where := f"DataFrame row {label}"), Row(where, zip(source.columns, cells, strict=True))
    elif isinstance(source, Mapping) and any(hasattr(split, "column_names") for split in source.values()):
        raise WorkbenchError(f"This data set has the splits {list(source)}. Give one: data[{next(iter(source))!r}].")
    elif isinstance(source, Case | Mapping):
        yield "Case 1", source
    elif isinstance(source, Iterable):
        yield from ((f"Case {number}", record) for number, record in enumerate(source, 1))
    else:
        raise WorkbenchError(f"Cannot read cases from a {type(source).__name__}. Give a file, a DataFrame or a list.")


def _fields(record: Any, wanted: Mapping[str, Column], where: str) -> dict[str, Any]:
    """A field that the record lacks is left out. The prompt is None for a pair of sentences."""
    if isinstance(record, Case):
        return vars(record) | {"prompt": record.prompt or None}
    if isinstance(record, tuple | list) and any(isinstance(column, int) for column in wanted.values()):
        record = dict(enumerate(record))
    elif isinstance(record, tuple | list) and len(record) in (2, 3):
        return dict(zip(_FIELDS, record, strict=False)) | {"prompt": _or_sentences(record[0])}
    row = Row(where, record.items()) if isinstance(record, Mapping) else record
    if not isinstance(row, Row):
        raise WorkbenchError(f"{where} must have a prompt, a correct and a wrong answer, but is {record!r:.80}.")
    fields = {field: row.take(column) for field, column in wanted.items() if column not in (None, "")}
    for field in _FIELDS:
        # Beside wrong answers, a column that happens to be called "options" is not ours.
        unused = field in wanted or (field == "options" and "wrong" in fields)
        if not unused and (cell := row.find(field)) is not MISSING:
            fields[field] = cell
    if not {"wrong", "options"} & {*fields, *wanted}:
        _check_not_misspelt(row, wanted)
    for field in ("correct", "wrong", "options"):
        if isinstance(wanted.get(field), list | tuple):  # rows may have fewer answers than there are columns
            last = max((at for at, cell in enumerate(fields[field]) if cell not in (None, "")), default=-1)
            fields[field] = [c for c in fields[field][: last + 1] if field == "options" or c not in (None, "")]
    if isinstance(wanted["prompt"], list | tuple):
        fields["prompt"] = "\n".join(str(cell) for cell in fields["prompt"] if cell not in (None, ""))
    prompt = "" if fields.get("prompt", MISSING) is None else fields.get("prompt")
    return fields | {"prompt": _or_sentences(prompt) if callable(wanted["prompt"]) else prompt}


def _check_not_misspelt(row: Row, wanted: Mapping[str, Column]) -> None:
    """Without this, cases whose wrong answers stand under "wrnog" would be read as having none."""
    taken = {name for column in wanted.values() for name in names_in(column)}
    for name, _ in row.cells:
        key = column_key(name)
        if str(name) not in taken and (key.startswith(("wrong", "incorrect")) or did_you_mean(key, ["wrong"], 0.8)):
            raise WorkbenchError(
                f"{row.where}: there is a column {name!r}, but none named 'wrong'. Pass columns={{'wrong': {name!r}}} "
                "to use it, or columns={'wrong': None} for cases with a right answer alone."
            )


def _or_sentences(prompt: Any) -> Any:
    return None if isinstance(prompt, str) and not prompt else "" if prompt is None else prompt


def _build(fields: dict[str, Any], chat: bool, prefill: str, where: str) -> Case:
    prefill = fields.get("prefill") or prefill
    correct, options = fields.get("correct"), fields.get("options")
    # In JSON as in Python, an int is an option's number. Among options that are ints too, it may be either.
    if isinstance(correct, JsonInt) and isinstance(options, list) and 0 <= int(correct) < len(options):
        correct = correct if any(isinstance(option, JsonInt) for option in options) else int(correct)

    def as_prompt(value: Any, name: str) -> Any:
        prompt = case_types.check_prompt(value, name)
        if isinstance(prompt, str):
            return case_types.chat(prompt, prefill=prefill) if chat or prefill else prompt
        return (
            [*prompt, {"role": "assistant", "content": prefill}]
            if prefill and prompt[-1]["role"] != "assistant"
            else prompt
        )

    def label(name: str) -> str | None:
        return None if fields.get(name) is None else str(fields[name]).strip() or None

    verbatim = (label("verbatim") or "false").lower()
    if verbatim not in _FLAGS:
        raise WorkbenchError(f"verbatim must be true or false, not {verbatim!r}.")
    if fields["prompt"] is None and (chat or prefill):
        raise WorkbenchError("Whole sentences have no prompt to put in a chat. Leave chat and prefill out.")
    return Case(
        "" if fields["prompt"] is None else as_prompt(fields["prompt"], "prompt"),
        correct,  # type: ignore[arg-type]
        fields.get("wrong"),
        group=label("group"),
        counterfactual=as_prompt(fields["counterfactual"], "counterfactual") if fields.get("counterfactual") else None,
        related=label("related"),
        verbatim=_FLAGS[verbatim],
        options=options,
        source=fields.get("source") or where,
    )
