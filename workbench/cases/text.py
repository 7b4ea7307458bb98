"""Ordinary text, as a list of passages."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.cases.case import check_characters
from workbench.cases.headers import MissingColumns, column_key
from workbench.cases.json_records import JSON_SUFFIXES, json_records
from workbench.cases.tables import table_rows
from workbench.cases.workbooks import WORKBOOKS
from workbench.support.errors import WorkbenchError
from workbench.support.files import data_path, read_file
from workbench.support.storage import as_path

Text = str | os.PathLike[str] | Iterable[Any]

_STARTER = 96  # the leading passages of the corpus, six on each topic: enough for a perplexity or a mean
_IN_FOLDERS = (".txt", ".md", ".jsonl", ".ndjson")
_SUFFIX = r"\.(txt|text|md|rst|jsonl?|ndjson|[ct]sv|xls[xm]?|parquet|arrow|pdf|docx?|html?|xml|py|log|gz|zip)"
_PATH = re.compile(
    rf"(\S+ ){{0,3}}\S+{_SUFFIX}"  # "my notes.txt"
    r"|(?=.*[^\W\d_])\S*[\w.:][/\\]\S*"  # "data/corpus", but not "1/2"
    r"|(\.{0,2}/|~/|[a-z]:\\)[^\s/*].*",  # "/my texts/corpus"
    re.IGNORECASE,
)


class Passages(list[str]):
    """Text that has been read. Reading it again changes nothing, even if a passage looks like a file's name."""


def read_text(source: Text | None = None) -> Passages:
    """Passages from a string, a file, a folder, a list of strings or of files, or a data set with a "text" column.

    With no source, the starter corpus. A string that looks like a path is read from there, and {"text": string} says
    that it is the text itself.
    """
    if isinstance(source, Passages):
        return source
    texts = islice(_passages(data_path("corpus.jsonl")), _STARTER) if source is None else _passages(source)
    passages = Passages(check_characters(text, "text") for text in texts if text.strip())
    if not passages:
        raise WorkbenchError(
            f"The text is empty. Give a string, a file, or a folder of {', '.join(_IN_FOLDERS)} files."
        )
    return passages


def topics(*, held_out: bool = False) -> dict[str, list[str]]:
    """Returns the model-written passages that come with the package, as {topic: passages}.

    Two thirds of them make the default atlas. `held_out=True` gives the other third, for testing what was found.
    """
    corpus: dict[str, list[str]] = {}
    for _, record in json_records(data_path("corpus.jsonl"), "utf-8"):
        corpus.setdefault(record["topic"], []).append(record["text"])
    for passages in corpus.values():
        if held_out:
            passages[:] = passages[2::3]
        else:
            del passages[2::3]
    return corpus


def _passages(source: Any) -> Iterator[str]:
    if isinstance(source, str) and not names_a_path(source):
        yield source
    elif isinstance(source, str | os.PathLike):
        yield from _path_passages(source)
    elif isinstance(source, pd.DataFrame):
        columns = [name for name in source.columns if column_key(name) == "text"]
        if len(columns) != 1:
            raise WorkbenchError(f"The DataFrame needs one column 'text', and has {list(source.columns)!r:.200}.")
        yield from _passages(iter(source[columns[0]].dropna()))
    elif isinstance(source, list | tuple) and _lists_paths(source):
        for name in source:
            yield from _passages(Path(name))
    elif isinstance(source, Mapping) and isinstance(source.get("text"), str):
        yield source["text"]
    elif isinstance(source, dict) and source and all(isinstance(texts, list) for texts in source.values()):
        # Columns, or passages by topic. Topics alternate, so that a leading part holds them all.
        lists = [source["text"]] if "text" in source else source.values()
        yield from _passages(chain.from_iterable(zip_longest(*lists, fillvalue="")))
    elif isinstance(source, Iterable) and not isinstance(source, Mapping | bytes):
        for number, record in enumerate(source, 1):
            yield _text_of(record, f"Passage {number}")
    else:
        raise WorkbenchError(
            f"Cannot read text from a {type(source).__name__}. Give a string, a path, a list of strings, "
            "or one split of a data set."
        )


def _path_passages(source: str | os.PathLike[str]) -> Iterator[str]:
    path = as_path(source)
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        raise WorkbenchError(
            f"Cannot read {str(source)!r:.200}: there is no such file or folder. Check the path. "
            "If this is the text itself, give it as {'text': ...}."
        )
    if path.is_dir():
        for file in sorted(path.rglob("*")):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            if file.suffix.lower() in _IN_FOLDERS and file.is_file() and not hidden:
                yield from _path_passages(file)
    elif path.suffix.lower() in JSON_SUFFIXES:
        for where, record in json_records(path):
            yield _text_of(record, where)
    elif path.suffix.lower() in (".csv", ".tsv", *WORKBOOKS):
        yield from _text_column(path)
    else:
        yield read_file(path)


def _text_column(path: Path) -> list[str]:
    try:
        return [row.find("text") for row in table_rows(path, required=["text"], used=["text"])]
    except MissingColumns:
        raise WorkbenchError(
            f"{path} is a table with no column 'text'. Name one so, or use wb.read_cases(...) for cases."
        ) from None


def names_a_path(text: str) -> bool:
    """A missing "notes.txt" counts too: it should fail, not be scored as nine characters of text."""
    if _looks_like_path(text):
        return True
    exists = os.path.exists(text[:4096])  # noqa: PTH110 (as above)
    if exists and " " in text:
        raise WorkbenchError(
            f"{text!r:.80} could be a text, or the file or folder of that name. Give {{'text': ...}} for the text, or "
            f"{'./' + text!r:.80} for the path."
        )
    return exists


def _lists_paths(items: Sequence[Any]) -> bool:
    """All of them look like paths, or one is a file and the others could be misspelt names."""
    if not items or not all(isinstance(item, str | os.PathLike) and "\n" not in str(item) for item in items):
        return False
    if any(isinstance(item, os.PathLike) or (_looks_like_path(item) and _is_file(item)) for item in items):
        return True
    return all(_looks_like_path(item) or _is_file(item) for item in items)


def _looks_like_path(text: str) -> bool:
    return len(text) < 1024 and bool(_PATH.fullmatch(text))


def _is_file(name: str) -> bool:
    return os.path.isfile(name)  # noqa: PTH113 (as above)


def _text_of(record: Any, where: str) -> str:
    text = record.get("text") if isinstance(record, Mapping) else record
    if not isinstance(text, str):
        raise WorkbenchError(f"{where} must be a string or have a 'text' field, but is {record!r:.80}.")
    return text
