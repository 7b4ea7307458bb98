"""Training examples. They keep their order, because results refer to them by their rows."""

import copy
import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.cases.case import check_prompt
from workbench.cases.columns import MISSING, Column, Row, check_column, join_lines, names_in
from workbench.cases.conversations import Conversation, is_learned, read_conversation, read_flag, unlearned, unpacked
from workbench.cases.headers import MissingColumns
from workbench.cases.json_records import JSON_SUFFIXES, json_records
from workbench.cases.tables import file_records
from workbench.cases.text import names_a_path, read_text
from workbench.cases.workbooks import WORKBOOKS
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
_KIND_FIELDS = tuple(chain.from_iterable(_KINDS))
_FIELDS = (*_KIND_FIELDS, "input", "history", "system", "tools", "label", "weight", "verbatim")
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
    examples = []
    for where, record in _records(source, columns):
        if isinstance(record, Mapping):
            record = Row(where, record.items())
        if isinstance(record, Row):
            fields = _filled_fields(record, columns)
            with naming(where):
                examples.append(_from_fields(fields, record))
        else:
            with naming(where):
                examples.append(_from_value(record))
    if not examples:
        raise WorkbenchError("There are no examples. Give a list of texts or of conversations, or a file of them.")
    return examples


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
        parts = [f"{message['role']}:", message["content"]]
        for call in message.get("tool_calls", []):
            parts.append(json.dumps(call["function"], ensure_ascii=False, default=str))
        lines.append(" ".join(parts))
    return "\n".join(lines)


def with_template_args(examples: Iterable[Example], arguments: Mapping[str, Any]) -> list[Example]:
    """Its conversations are rendered with these arguments, whatever those of the model are."""
    copies = [copy.copy(example) for example in examples]
    for example in copies:
        if isinstance(example, Conversation):
            example.template_args = arguments
    return copies


def digest(examples: Iterable[Example]) -> str:
    """A hash of the examples and their order."""
    running = hashlib.sha256()
    for example in examples:
        content: Any = example
        if isinstance(example, Completion):
            content = asdict(example)
        elif isinstance(example, Conversation) and example.tools:
            content = {"messages": example, "tools": example.tools}
        running.update(json.dumps(content, sort_keys=True, default=str).encode())
    return running.hexdigest()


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


def _records(source: Any, columns: Columns) -> Iterable[tuple[str, Any]]:
    """(place, record) for each example."""
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_path(source)):
        return _path_records(as_path(source), columns)
    if isinstance(source, pd.DataFrame):
        return _numbered(source.to_dict("records"))
    if isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise WorkbenchError(f"Give the examples as a list, a data set or a file, not {source!r:.80}.")
    return _numbered(source)


def _numbered(records: Iterable[Any]) -> Iterator[tuple[str, Any]]:
    for number, record in enumerate(records, 1):
        yield f"Example {number}", record


def _path_records(path: Path, columns: Columns) -> Iterable[tuple[str, Any]]:
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
        return _numbered(read_text(path))
    if path.suffix.lower() in JSON_SUFFIXES:
        records = list(json_records(path, as_written=False))
        values = [value for _, value in records]
        if values and all(isinstance(value, dict) and {"role", "content"} <= value.keys() for value in values):
            return [(path.name, values)]  # the file is one conversation
        return records
    if path.suffix.lower() in _TABLES:
        return _table_records(path, columns)
    lines = read_text(path)[0].split("\n")
    return _numbered(line.rstrip() for line in lines if line.strip())


def _table_records(path: Path, columns: Columns) -> Iterator[tuple[str, Row]]:
    """A row whose cells of an example are all blank is no example."""
    named = names_in(columns.values())
    headers = []
    for kind in _possible_kinds(columns):
        headers.append(named + [field for field in kind if field not in columns])
    used = None if any(map(callable, columns.values())) else [*named, *_FIELDS]
    try:
        for where, record in file_records(path, headers, used):
            row = record if isinstance(record, Row) else Row(where, record.items())
            fields = _filled_fields(row, columns)
            is_filled = any(field in fields for field in _KIND_FIELDS)
            # A Parquet file has no header to check. If it lacks the columns, its first row goes on to be refused.
            if is_filled or all(row.find(header[-1]) is MISSING for header in headers if header):
                yield where, row
    except MissingColumns as error:
        raise WorkbenchError(str(error) if named else f"{path.name} has no column of examples. {_NAME_THEM}") from None


def _possible_kinds(columns: Columns) -> list[tuple[str, ...]]:
    """The kinds for which `columns` names a column, or else all that it does not rule out with None."""
    named: list[tuple[str, ...]] = []
    unmentioned: list[tuple[str, ...]] = []
    for kind in _KINDS:
        if any(columns.get(field) is not None for field in kind):
            named.append(kind)
        elif not any(field in columns for field in kind):
            unmentioned.append(kind)
    return named or unmentioned


def _filled_fields(row: Row, columns: Columns) -> dict[str, Any]:
    """The fields that are filled, without those that `columns` rules out."""
    ruled_out = set(_KIND_FIELDS).difference(*_possible_kinds(columns))
    ruled_out |= {field for field, column in columns.items() if column is None}
    fields = {}
    for field in _FIELDS:
        if field in ruled_out:
            continue
        cell = row.take(columns[field]) if field in columns else row.find(field)
        if isinstance(columns.get(field), list | tuple):
            cell = join_lines(cell)
        is_empty = cell is MISSING or cell is None or (isinstance(cell, str) and not cell.strip())
        if not is_empty:
            fields[field] = cell
    if "tools" not in fields and "tools" not in columns:
        functions = row.find("functions")  # OpenAI's earlier name
        if isinstance(functions, list):
            fields["tools"] = functions
    return fields


def _from_value(record: Any) -> Example:
    """From a text or a list of messages."""
    if isinstance(record, Conversation | Completion):
        return record
    if isinstance(record, str) and record.strip():
        return _check_text(record, "example")
    if isinstance(record, str) or (isinstance(record, list | tuple) and not record):
        raise WorkbenchError("The example is empty. Remove it, or give it some text.")
    return read_conversation(record)


def _from_fields(fields: dict[str, Any], row: Row) -> Example:
    kind = _kind_of(fields, row)
    if kind == ("text",):  # beside a text, a label is a class, and says nothing against it
        learned = read_flag("weight", fields.get("weight"))
        text = _check_text(fields["text"], "text")
        return text if learned else Completion("", text, learned=False)
    learned = read_flag("label", fields.get("label")) and read_flag("weight", fields.get("weight"))
    if kind == ("prompt", "completion") and not isinstance(fields["prompt"], list):
        return Completion(
            prompt=_check_text(fields["prompt"], "prompt"),
            completion=_check_text(fields["completion"], "completion"),
            learned=learned,
            verbatim=read_flag("verbatim", fields.get("verbatim", False)),
        )

    if kind == ("prompt", "completion"):
        messages = _completion_messages(fields["prompt"], fields["completion"])
    elif kind == ("instruction", "output"):
        messages = _instruction_messages(fields)
    else:
        messages = unpacked(fields[kind[0]])
    conversation = read_conversation(messages, fields.get("tools"), learned=learned)
    if "system" in fields and conversation[0]["content"] != fields["system"]:
        conversation.insert(0, _message("system", fields["system"]))
    conversation.is_instruction = "instruction" in kind
    return conversation


def _kind_of(fields: dict[str, Any], row: Row) -> tuple[str, ...]:
    for kind in _KINDS:
        if all(field in fields for field in kind):
            return kind
    for kind in _KINDS:
        if all(field in row.names for field in kind):
            blank = next(field for field in kind if field not in fields)
            raise WorkbenchError(f"The example is empty in {blank!r}. Remove it, or give it some text.")
    hint = " For a single conversation, put its list of messages inside another list." if "role" in row.names else ""
    raise WorkbenchError(f"It has the fields {row.names!r:.120}. {_NAME_THEM}{hint}")


def _completion_messages(prompt: list[Any], completion: Any) -> list[Any]:
    """Replies within the prompt are read, but not learned."""
    messages = [unlearned(message) if isinstance(message, Mapping) else message for message in prompt]
    if isinstance(completion, list):
        return messages + completion
    return [*messages, _message("assistant", completion)]


def _instruction_messages(fields: dict[str, Any]) -> list[Any]:
    """Alpaca's fields: any earlier exchanges in `history`, then the instruction with its input, then the output."""
    request = "\n\n".join(_check_text(fields[name], name) for name in ("instruction", "input") if name in fields)
    history = unpacked(fields.get("history", []))
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise WorkbenchError(f"history must be a list of [instruction, output] pairs, not {history!r:.80}.")
    messages = []
    for instruction, output in [*history, (request, fields["output"])]:
        messages.append(_message("user", instruction))
        messages.append(_message("assistant", output))
    return messages


def _message(role: str, text: Any) -> dict[str, str]:
    return {"role": role, "content": _check_text(text, f"{role}'s message")}


def _check_text(value: Any, name: str) -> str:
    if isinstance(value, int) and not isinstance(value, bool):
        return str(value)
    if not isinstance(value, str):
        raise WorkbenchError(f"The {name} must be text, not {value!r:.80}. Give it as a string.")
    check_prompt(value, name)
    return value
