"""Making a report: a notebook is run into a folder that holds its page, its results, and how to run it again."""

import os
import shutil
import time
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import nbformat

from workbench.reports import kernel, manifest, notebooks
from workbench.reports.page import copy_linked_files, page
from workbench.support import runlog
from workbench.support.progress import say
from workbench.support.storage import as_path, atomic_write, check_writable


class NotebookFailed(Exception):
    """A cell raised, or the kernel died. The partial notebook is kept."""


def make_report(
    source: Path,
    parameters: dict[str, Any],
    out: Path,
    *,
    tolerance: float,
    cache: bool,
    folder: Path | None = None,
    pins: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Runs a notebook in `folder`, writes the report into `out`, and returns its manifest.

    `pins` are the commits to load, by the model that is asked for.
    """
    notebook = notebooks.read(source)
    notebook.cells = [cell for cell in notebook.cells if not notebooks.is_injected(cell)]
    folder = folder or Path.cwd()
    out = as_path(out)
    if not manifest.is_unfinished(out):
        out = check_writable(out, folder=True)
    parameters = _with_relative_paths(parameters, folder)
    record = _first_manifest(notebook, source, parameters, out, folder=folder, tolerance=tolerance, cache=cache)

    out.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(out / manifest.FILES, ignore_errors=True)  # of an unfinished run
    manifest.write(out / manifest.MANIFEST, record, overwrite=True)
    start = time.monotonic()
    with kernel.scratch_folder(pins or {}) as scratch:
        try:
            executed = _execute(notebook, source, parameters, out, folder=folder, scratch=scratch, cache=cache)
            with atomic_write(out / manifest.RESULTS, overwrite=True) as draft:
                shutil.copyfile(scratch / runlog.RESULTS, draft)
        except NotebookFailed as error:
            record |= {"status": "failed", "error": runlog.without_paths(str(error))}
            message = f"{error} It ran in {folder}, and the notebook so far is {out / manifest.NOTEBOOK}."
            raise NotebookFailed(message) from None
        finally:
            record["seconds"] = round(time.monotonic() - start, 1)
            record |= manifest.logged_reads(scratch / runlog.LOG)
            manifest.write(out / manifest.MANIFEST, record, overwrite=True)

    with atomic_write(out / manifest.PAGE, overwrite=True) as draft:
        draft.write_text(page(executed, source.stem, out), encoding="utf-8")
    record["status"] = "done"
    manifest.write(out / manifest.MANIFEST, record, overwrite=True)
    return record


def _first_manifest(
    notebook: Any, source: Path, parameters: dict[str, Any], out: Path, *, folder: Path, tolerance: float, cache: bool
) -> dict[str, Any]:
    """All that is known before the run. Its status stands if the run is killed."""
    all_parameters = notebooks.default_parameters(notebook) | parameters
    is_in_project = out.resolve().is_relative_to(folder)
    return {
        **manifest.FORMAT.header,
        "status": "interrupted",
        "notebook": {
            "name": source.name,
            "path": runlog.shown_path(source.absolute(), folder),
            "sha256": manifest.code_hash(notebook),
        },
        "given": parameters,
        "parameters": all_parameters,
        "seeds": {name: value for name, value in all_parameters.items() if "seed" in name.lower()},
        "folder": os.path.relpath(folder, out.resolve()) if is_in_project else None,
        "cache": cache,
        "tolerance": tolerance,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "models": {},
        "inputs": {},
        "packages": manifest.installed_packages(),
        "hardware": manifest.describe_hardware(),
    }


def _execute(
    notebook: Any, source: Path, parameters: dict[str, Any], out: Path, *, folder: Path, scratch: Path, cache: bool
) -> Any:
    """Returns the executed notebook. However the run ends, as much of it as ran is left in `out`, fit to be shared."""
    path = out / manifest.NOTEBOOK
    try:
        problem = kernel.execute(notebook, parameters, path, folder=folder, scratch=scratch, cache=cache)
    finally:
        has_finished = (scratch / runlog.RESULTS).exists()
        if path.exists():
            executed = notebooks.read(path)
            last_cell = kernel.last_started_cell(executed)
            kernel.tidy(executed)
            if has_finished:
                _include_linked_files(executed, source.parent, out)
            with atomic_write(path, overwrite=True) as draft:
                nbformat.write(executed, draft)
    if not has_finished:
        raise NotebookFailed(f"{last_cell} failed: {problem.rstrip('.')}.")
    return executed


def _include_linked_files(notebook: Any, start: Path, out: Path) -> None:
    missed = copy_linked_files(notebook, start, out)
    if missed:
        say(f"These links will not work in the page, as they lead to no file of up to 20 MB: {', '.join(missed)}")


def _with_relative_paths(value: Any, folder: Path) -> Any:
    """A parameter's absolute path is taken from the project, so that a copy of the project reads its own file."""
    if isinstance(value, list):
        return [_with_relative_paths(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _with_relative_paths(item, folder) for key, item in value.items()}
    if not isinstance(value, str) or not Path(value).is_absolute() or not Path(value).name:
        return value
    if Path(value).is_relative_to(folder) or os.path.exists(value):  # noqa: PTH110 (Path raises for a long name)
        return os.path.relpath(value, folder)
    return value
