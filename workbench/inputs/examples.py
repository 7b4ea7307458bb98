"""Training examples. They keep their order, because results refer to them by their rows."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from workbench.inputs.cases import check_prompt
from workbench.inputs.columns import MISSING, Column, Row, check_column, names_in
from workbench.inputs.conversations import (
    Conversation,
    is_learned,
    read_conversation,
    read_flag,
    unlearned,
    unpacked,
)
from workbench.inputs.delimited import MissingColumns
from workbench.inputs.json_records import json_records
from workbench.inputs.tables import file_records
from workbench.inputs.text import RECORDS, names_a_path, read_text
from workbench.inputs.workbooks import WORKBOOKS
from workbench.support.errors import WorkbenchError, did_you_mean, naming
from workbench.support.storage import as_path

# The columns of each kind of record. A record is of the first kind whose columns it fills.
_KINDS = (
    ("messages",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("prompt", "completion"),
    ("text",),
)
_FIELDS = (
    *(name for kind in _KINDS for name in kind),
    "input",
    "history",
    "system",
    "tools",
    "label",
    "weight",
    "verbatim",
)
_TABLES = (".csv", ".tsv", ".parquet", *WORKBOOKS)
_NAME_THEM = (
    "It needs 'text', 'messages', 'conversations', 'instruction' with 'output', or 'prompt' with 'completion'. Name "
    "others as in columns={'instruction': 'question', 'output': 'answer'}."
)


@dataclass(frozen=True)
class Completion:
    """Plain text, of which only the completion is learned."""

    prompt: str
    completion: str
    learned: bool = True
    verbatim: bool = False  # whether no space may be put between the two


Example = str | Completion | Conversation
Examples = str | os.PathLike[str] | Iterable[Any]
Columns = Mapping[str, Column]


def read_examples(source: Examples, columns: Columns | None = None) -> list[Example]:
    """Texts, conversations or records, in a list, a data set, a table or a JSON (Lines) file.

    A text file has one example on each line, and a folder one in each of its .txt and .md files.
    """
    columns = _check_columns(columns)
    found = []
    for where, record in _records(source, columns):
        if isinstance(record, Mapping):
            record = Row(where, record.items())
        fields = _fields(record, columns) if isinstance(record, Row) else None
        with naming(where):
            found.append(_example(record) if fields is None else _from_fields(fields, record))
    if not found:
        raise WorkbenchError("There are no examples. Give a list of texts or of conversations, or a file of them.")
    return found


def teaches(example: Example) -> bool:
    """False if all its replies are marked as not to be learned."""
    if isinstance(example, Completion):
        return example.learned
    return isinstance(example, str) or any(map(is_learned, example))


def example_text(example: Example | list[dict[str, Any]]) -> str:
    if isinstance(example, str):
        return example
    if isinstance(example, Completion):
        return f"{example.prompt.rstrip()} {example.completion.lstrip()}"
    lines = []
    for message in example:
        calls = [
            json.dumps(call["function"], ensure_ascii=False, default=str) for call in message.get("tool_calls", [])
        ]
        lines.append(" ".join([f"{message['role']}:", message["content"], *calls]))
    return "\n".join(lines)


def with_template_args(examples: Iterable[Example], arguments: Mapping[str, Any]) -> list[Example]:
    """Its conversations are rendered with these arguments, whatever those of the model are."""
    found = list(map(copy.copy, examples))
    for example in found:
        if isinstance(example, Conversation):
            example.template_args = arguments
    return found


def digest(examples: Iterable[Example]) -> str:
    """A hash of the examples and their order."""
    found = hashlib.sha256()
    for example in examples:
        whole: Any = asdict(example) if isinstance(example, Completion) else example
        if isinstance(example, Conversation) and example.tools:
            whole = {"messages": example, "tools": example.tools}
        found.update(json.dumps(whole, sort_keys=True, default=str).encode())
    return found.hexdigest()


def _check_columns(columns: Any) -> Columns:
    if not isinstance(columns, Mapping | None):
        raise WorkbenchError(f"columns must map fields to names, as in {{'text': 'body'}}, not {columns!r:.80}.")
    for field, column in (columns or {}).items():
        if field not in _FIELDS:
            raise WorkbenchError(
                f"{field!r} is no field of an example ({', '.join(_FIELDS)}).{did_you_mean(field, _FIELDS)}"
            )
        if column is not None:
            check_column(field, column)
    return columns or {}


def _records(source: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_path(source)):
        path = as_path(source)
        is_file = os.path.isfile(path)  # noqa: PTH113 (Path raises for a long name)
        if is_file and path.suffix.lower() in RECORDS:
            records = list(json_records(path, as_written=False))
            if records and all(isinstance(each, dict) and {"role", "content"} <= each.keys() for _, each in records):
                records = [(path.name, [message for _, message in records])]  # the file is one conversation
            yield from records
            return
        if is_file and path.suffix.lower() in _TABLES:
            yield from _table_records(path, columns)
            return
        source = read_text(path)
        if is_file:
            source = [line.rstrip() for line in source[0].split("\n") if line.strip()]
    elif isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    elif isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise WorkbenchError(f"Give the examples as a list, a data set or a file, not {source!r:.80}.")
    yield from ((f"Example {number}", record) for number, record in enumerate(source, 1))


def _table_records(path: Any, columns: Columns) -> Iterator[tuple[str, Any]]:
    """A row whose cells of an example are all blank is no example."""
    named = [name for column in columns.values() for name in names_in(column)]
    headers = [[*named, *(name for name in kind if name not in columns)] for kind in _kinds(columns)]
    used = None if any(map(callable, columns.values())) else [*named, *_FIELDS]
    try:
        for where, record in file_records(path, headers, used, None, None):
            row = record if isinstance(record, Row) else Row(where, record.items())
            fields = _fields(row, columns)
            if any(name in fields for kind in _KINDS for name in kind) or all(
                row.find(h[-1]) is MISSING for h in headers if h
            ):
                yield where, row
    except MissingColumns as error:
        raise WorkbenchError(str(error) if named else f"{path.name} has no column of examples. {_NAME_THEM}") from None


def _kinds(columns: Columns) -> list[tuple[str, ...]]:
    """Those that `columns` names, or else all."""
    named: list[tuple[str, ...]] = [kind for kind in _KINDS if any(columns.get(name) is not None for name in kind)]
    return named or [kind for kind in _KINDS if not any(name in columns for name in kind)]


def _fields(row: Row, columns: Columns) -> dict[str, Any]:
    """The fields that are filled, without those of kinds that `columns` rules out."""
    others = {name for kind in _KINDS if kind not in _kinds(columns) for name in kind}
    fields = {}
    for field in _FIELDS:
        if field in others or (field in columns and columns[field] is None):
            continue
        cell = row.take(columns[field]) if field in columns else row.find(field)
        if isinstance(columns.get(field), list | tuple):
            cell = "\n".join(str(each) for each in cell if each not in (None, ""))
        if cell is not MISSING and cell is not None and not (isinstance(cell, str) and not cell.strip()):
            fields[field] = cell
    if "tools" not in fields and "tools" not in columns and isinstance(functions := row.find("functions"), list):
        fields["tools"] = functions  # OpenAI's earlier name
    return fields


def _example(record: Any) -> Example:
    if isinstance(record, Conversation | Completion):
        return record
    if isinstance(record, str | list | tuple) and not (record.strip() if isinstance(record, str) else record):
        raise WorkbenchError("The example is empty. Remove it, or give it some text.")
    return _text(record, "example") if isinstance(record, str) else read_conversation(record)


def _from_fields(fields: dict[str, Any], row: Row) -> Example:
    kind = next((kind for kind in _KINDS if all(name in fields for name in kind)), None)
    if kind is None:
        names = [name for name, _ in row.cells]
        if blank := [name for kind in _KINDS if set(kind) <= set(names) for name in kind if name not in fields]:
            raise WorkbenchError(f"The example is empty in {blank[0]!r}. Remove it, or give it some text.")
        hint = " For a single conversation, put its list of messages inside another list." if "role" in names else ""
        raise WorkbenchError(f"It has the fields {names!r:.120}. {_NAME_THEM}{hint}")
    if kind == ("text",):  # beside a text, a label is a class, and says nothing against it
        if not read_flag("weight", fields.get("weight")):
            return Completion("", _text(fields["text"], "text"), learned=False)
        return _text(fields["text"], "text")
    learned = read_flag("label", fields.get("label")) and read_flag("weight", fields.get("weight"))
    if kind == ("prompt", "completion") and not isinstance(fields["prompt"], list):
        texts = _text(fields["prompt"], "prompt"), _text(fields["completion"], "completion")
        return Completion(*texts, learned, read_flag("verbatim", fields.get("verbatim", False)))
    messages = _messages(kind, fields)
    conversation = read_conversation(messages, fields.get("tools"), learned=learned)
    if "system" in fields and conversation[0]["content"] != fields["system"]:
        conversation.insert(0, _said("system", fields["system"]))
    conversation.is_instruction = "instruction" in kind
    return conversation


def _messages(kind: tuple[str, ...], fields: dict[str, Any]) -> Any:
    if len(kind) == 1:
        return unpacked(fields[kind[0]])
    if kind == ("prompt", "completion"):
        reply = (
            fields["completion"]
            if isinstance(fields["completion"], list)
            else [_said("assistant", fields["completion"])]
        )
        return [*(unlearned(each) if isinstance(each, Mapping) else each for each in fields["prompt"]), *reply]
    request = "\n\n".join(_text(fields[name], name) for name in ("instruction", "input") if name in fields)
    history = unpacked(fields.get("history", []))
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise WorkbenchError(f"history must be a list of [instruction, output] pairs, not {history!r:.80}.")
    turns = [*history, (request, fields["output"])]
    return [_said(role, text) for pair in turns for role, text in zip(("user", "assistant"), pair, strict=True)]


def _said(role: str, text: Any) -> dict[str, str]:
    return {"role": role, "content": _text(text, f"{role}'s message")}


def _text(value: Any, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise WorkbenchError(f"The {name} must be text, not {value!r:.80}. Give it as a string.")
    check_prompt(value, name)
    return value
