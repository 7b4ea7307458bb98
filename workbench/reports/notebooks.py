"""Finding a notebook, and reading and setting its parameters."""

import ast
import json
import shutil
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbformat

from workbench.support.errors import WorkbenchError, did_you_mean
from workbench.support.files import parse_json, read_file
from workbench.support.runlog import package_path
from workbench.support.storage import as_path, atomic_write


def bundled() -> list[Path]:
    return sorted(package_path("notebooks").glob("*.ipynb"))


def copy_notebooks(folder: Path) -> list[Path]:
    """The manual and the data go inside the folder, not beside it as in a checkout, so links between them change."""
    with atomic_write(folder, folder=True) as draft:
        for name in ("docs", "data"):
            shutil.copytree(package_path(name), draft / name, copy_function=shutil.copyfile)
        for path in bundled():
            (draft / path.name).write_bytes(path.read_bytes().replace(b"](../", b"]("))
        for page in draft.glob("*/*.md"):
            page.write_bytes(page.read_bytes().replace(b"](../notebooks/", b"](../"))
    return [folder / path.name for path in bundled()]


def find(name: str) -> Path:
    """A file, or a shipped notebook by its name or number."""
    if as_path(name).is_file():
        return as_path(name)
    for path in bundled():
        if name in (path.name, path.stem, path.stem.split("_")[0]):
            return path
    names = [path.stem for path in bundled()]
    raise WorkbenchError(
        f"There is no notebook {name!r}.{did_you_mean(name, names)} Give a file, or one of {', '.join(names)}."
    )


def read(path: Path) -> Any:
    stored = parse_json(read_file(path), str(path))
    cells = stored.get("cells") if isinstance(stored, dict) and stored.get("nbformat") == 4 else None
    if whole := isinstance(cells, list) and all(isinstance(cell, dict) for cell in cells):
        # Older notebooks have no ids, and the cells that a run adds do.
        stored |= {"nbformat_minor": 5, "cells": [cell | {"id": f"cell-{n}"} for n, cell in enumerate(stored["cells"])]}
    if not whole or not nbformat.validator.isvalid(stored):
        raise WorkbenchError(f"{path} is not a valid notebook of format 4. Open it in Jupyter and save it again.")
    notebook = nbformat.reads(json.dumps(stored), as_version=4)
    if (language := notebook.metadata.get("kernelspec", {}).get("language", "python")) != "python":
        raise WorkbenchError(f"{path} is written in {language}. Give a Python notebook.")
    return notebook


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def defaults(notebook: Any) -> dict[str, Any]:
    """The names that the cell tagged "parameters" assigns. A value that is not plain JSON is given as its code."""
    source = next((cell.source for cell in notebook.cells if tagged(cell, "parameters")), "")
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise WorkbenchError(
            f"The parameters cell is not plain Python ({error}). Keep only assignments in it."
        ) from error
    found = {}
    for statement in statements:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value is not None:
            for target in statement.targets if isinstance(statement, ast.Assign) else [statement.target]:
                if isinstance(target, ast.Name):
                    found[target.id] = _value(ast.unparse(statement.value), {"code": ast.unparse(statement.value)})
    return found


def parse(pairs: Iterable[str], known: dict[str, Any]) -> dict[str, Any]:
    """From name=value. Where the default is a string the value stays as typed, so 9.10 is not made 9.1."""
    given: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or name in given:
            raise WorkbenchError(f"Give each parameter once, as -p name=value. {pair!r} is not that.")
        if name not in known:
            has = f"It has {', '.join(known)}." if known else "Assign it in a cell with the tag 'parameters'."
            raise WorkbenchError(f"The notebook has no parameter {name!r}.{did_you_mean(name, known)} {has}")
        default = known[name]
        value = given[name] = text if isinstance(default, str) else _value(text, text)
        if isinstance(default, int | float | list) and value is not None and _kind(value) != _kind(default):
            raise WorkbenchError(f"{name} takes a value like {default!r}, not {text!r}.")
    return given


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def _value(text: str, otherwise: Any) -> Any:
    for parser in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.loads(json.dumps(parser(text), allow_nan=False))
    return otherwise
