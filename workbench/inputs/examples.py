"""Training examples: texts, or conversations. They keep their order, because results refer to them by their rows."""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd

from workbench.inputs.cases import Prompt, check_prompt
from workbench.inputs.json_records import json_records
from workbench.inputs.text import RECORDS, names_a_path, read_text
from workbench.inputs.workbooks import WORKBOOKS
from workbench.support.errors import WorkbenchError, naming
from workbench.support.storage import as_path

Example = Prompt  # a string, or a list of messages
Examples = str | os.PathLike[str] | Iterable[Any]


def read_examples(source: Examples) -> list[Example]:
    """Strings, lists of messages, or records with "text" or "messages", in a list, a data set or a JSON (Lines) file.

    A text file has one example on each line, a table one in each cell of its column "text", and a folder one in each
    of its .txt and .md files.
    """
    found = []
    for where, record in _records(source):
        with naming(where):
            found.append(_example(record))
    if not found:
        raise WorkbenchError("There are no examples. Give a list of texts or of conversations, or a file of them.")
    return found


def _records(source: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(source, os.PathLike) or (isinstance(source, str) and names_a_path(source)):
        path = as_path(source)
        if path.suffix.lower() in RECORDS and os.path.isfile(path):  # noqa: PTH113 (Path raises for a long name)
            yield from json_records(path)
            return
        source = read_text(path)
        if path.is_file() and path.suffix.lower() not in (".csv", ".tsv", *WORKBOOKS):
            source = [line.rstrip() for line in source[0].split("\n") if line.strip()]
    elif isinstance(source, pd.DataFrame):
        source = source.to_dict("records")
    elif isinstance(source, str | bytes | Mapping) or not isinstance(source, Iterable):
        raise WorkbenchError(f"Give the examples as a list, a data set or a file, not {source!r:.80}.")
    yield from ((f"Example {number}", record) for number, record in enumerate(source, 1))


def _example(record: Any) -> Example:
    if isinstance(record, Mapping):
        own = [record[key] for key in ("messages", "text") if not isinstance(record.get(key), float | None)]
        if not own and record.keys().isdisjoint(("messages", "text")):
            one = " For a single conversation, put its list of messages inside another list." * ("role" in record)
            raise WorkbenchError(f"It needs the field 'text' or 'messages', but has {list(record)!r:.120}.{one}")
        record = own[0] if own else ""
    if isinstance(record, str | list | tuple) and not (record.strip() if isinstance(record, str) else record):
        raise WorkbenchError("The example is empty. Remove it, or give it some text.")
    example = check_prompt(record, "example")
    if not isinstance(example, str) and not any(is_reply(turn) for turn in example):
        raise WorkbenchError("The conversation has no reply to learn from. Add a message whose role is 'assistant'.")
    return example


def is_reply(turn: Mapping[str, Any]) -> bool:
    return bool(turn["role"] == "assistant" and turn["content"].strip())


def example_text(example: Example) -> str:
    return example if isinstance(example, str) else "\n".join(f"{turn['role']}: {turn['content']}" for turn in example)


def digest(examples: Iterable[Example]) -> str:
    """A hash of the examples and their order."""
    found = hashlib.sha256()
    for example in examples:
        found.update(json.dumps(example, sort_keys=True, default=str).encode())
    return found.hexdigest()
