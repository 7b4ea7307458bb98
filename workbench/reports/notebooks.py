"""Notebooks as files: finding, copying and reading them, and the parameters that they take."""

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
    """The notebooks that come with the package."""
    return sorted(package_path("notebooks").glob("*.ipynb"))


def copy_notebooks(folder: Path) -> list[Path]:
    """The manual and the data go inside the folder, not beside it as in a checkout, so links between them change."""
    with atomic_write(folder, folder=True) as draft:
        for name in ("docs", "data", "skills"):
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
        number = path.stem.partition("_")[0]
        if name in (path.name, path.stem, number):
            return path
    names = [path.stem for path in bundled()]
    raise WorkbenchError(
        f"There is no notebook {name!r}.{did_you_mean(name, names)} Give a file, or one of {', '.join(names)}."
    )


def read(path: Path) -> Any:
    """A valid Python notebook, as nbformat holds it."""
    stored = parse_json(read_file(path), str(path))
    invalid = WorkbenchError(f"{path} is not a valid notebook of format 4. Open it in Jupyter and save it again.")
    if not _has_cells(stored):
        raise invalid
    # Older notebooks have no ids, and the cells that a run adds do.
    stored["nbformat_minor"] = 5
    for number, cell in enumerate(stored["cells"]):
        cell["id"] = f"cell-{number}"
    if not nbformat.validator.isvalid(stored):
        raise invalid

    notebook = nbformat.reads(json.dumps(stored), as_version=4)
    language = notebook.metadata.get("kernelspec", {}).get("language", "python")
    if language != "python":
        raise WorkbenchError(f"{path} is written in {language}. Give a Python notebook.")
    return notebook


def _has_cells(stored: Any) -> bool:
    if not isinstance(stored, dict) or stored.get("nbformat") != 4:
        return False
    cells = stored.get("cells")
    return isinstance(cells, list) and all(isinstance(cell, dict) for cell in cells)


def is_injected(cell: Any) -> bool:
    """Whether papermill added the cell, to set a run's parameters."""
    return _has_tag(cell, "injected-parameters")


def own_code_cells(notebook: Any) -> list[Any]:
    """Those that papermill did not add."""
    return [cell for cell in notebook.cells if cell.cell_type == "code" and not is_injected(cell)]


def _has_tag(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def default_parameters(notebook: Any) -> dict[str, Any]:
    """The names that the cell tagged "parameters" assigns. A value that is not plain JSON is given as its code."""
    source = next((cell.source for cell in notebook.cells if _has_tag(cell, "parameters")), "")
    try:
        statements = ast.parse(source).body
    except SyntaxError as error:
        raise WorkbenchError(
            f"The parameters cell is not plain Python ({error}). Keep only assignments in it."
        ) from error
    defaults = {}
    for statement in statements:
        if not isinstance(statement, ast.Assign | ast.AnnAssign) or statement.value is None:
            continue
        code = ast.unparse(statement.value)
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        for target in targets:
            if isinstance(target, ast.Name):
                defaults[target.id] = _read_literal(code, otherwise={"code": code})
    return defaults


def parse_parameters(pairs: Iterable[str], defaults: dict[str, Any]) -> dict[str, Any]:
    """From name=value. Where the default is a string the value stays as typed, so 9.10 is not made 9.1."""
    parameters: dict[str, Any] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or name in parameters:
            raise WorkbenchError(f"Give each parameter once, as -p name=value. {pair!r} is not that.")
        if name not in defaults:
            hint = f"It has {', '.join(defaults)}." if defaults else "Assign it in a cell with the tag 'parameters'."
            raise WorkbenchError(f"The notebook has no parameter {name!r}.{did_you_mean(name, defaults)} {hint}")
        default = defaults[name]
        value = text if isinstance(default, str) else _read_literal(text, otherwise=text)
        if isinstance(default, int | float | list) and value is not None and _kind_of(value) != _kind_of(default):
            raise WorkbenchError(f"{name} takes a value like {default!r}, not {text!r}.")
        parameters[name] = value
    return parameters


def _kind_of(value: Any) -> type:
    """Whole numbers and fractions are of one kind, but truth values are not."""
    return float if type(value) is int else type(value)


def _read_literal(text: str, otherwise: Any) -> Any:
    """A value that is written as JSON or as Python, and that JSON can hold."""
    for parser in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return json.loads(json.dumps(parser(text), allow_nan=False))
    return otherwise
