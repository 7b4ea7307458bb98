"""Running a notebook through papermill, into a folder that says how to run it again."""

import json
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from unittest.mock import patch

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError
from nbconvert.filters import strip_ansi

from workbench.reports import manifest, notebooks
from workbench.reports.manifest import FILES
from workbench.reports.page import copy_linked_files, page
from workbench.support import runlog
from workbench.support.progress import say
from workbench.support.storage import as_path, atomic_write, cache_folder, check_writable

_COLLECT = "__import__('workbench.reports.results').reports.results.collect(globals())"
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Failed(Exception):
    """A cell raised, or the kernel died. The partial notebook is kept."""


def run(
    source: Path,
    given: dict[str, Any],
    out: Path,
    *,
    tolerance: float,
    cache: bool,
    folder: Path | None = None,
    pins: dict[str, str] | None = None,
) -> dict[str, Any]:
    """Writes the report into `out`, and returns its manifest. `pins` are commits, by the model that was asked for."""
    notebook, folder = notebooks.read(source), folder or Path.cwd()
    out = as_path(out) if manifest.is_unfinished(as_path(out)) else check_writable(out, folder=True)
    given = {name: _relative(value, folder) for name, value in given.items()}
    parameters = notebooks.defaults(notebook) | given
    notebook.cells = [cell for cell in notebook.cells if not notebooks.tagged(cell, "injected-parameters")]
    record = {
        **manifest.FORMAT.header,
        "status": "interrupted",
        "notebook": {
            "name": source.name,
            "path": runlog.shown_path(source.absolute(), folder),
            "sha256": manifest.code_hash(notebook),
        },
        "given": given,
        "parameters": parameters,
        "seeds": {name: value for name, value in parameters.items() if "seed" in name.lower()},
        "folder": os.path.relpath(folder, out.resolve()) if out.resolve().is_relative_to(folder) else None,
        "cache": cache,
        "tolerance": tolerance,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
        "models": {},
        "inputs": {},
        **manifest.environment(),
    }
    notebook.cells.append(nbformat.v4.new_code_cell(_COLLECT))
    out.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(out / FILES, ignore_errors=True)  # of an unfinished run
    manifest.write(out / manifest.MANIFEST, record, overwrite=True)
    start = time.monotonic()
    with _scratch(cache, pins or {}) as scratch:
        try:
            _execute(notebook, given, out / manifest.NOTEBOOK, folder, scratch / runlog.RESULTS)
            with atomic_write(out / manifest.RESULTS, overwrite=True) as draft:
                shutil.copyfile(scratch / runlog.RESULTS, draft)
        except Failed as error:
            record |= {"status": "failed", "error": runlog.without_paths(str(error))}
            raise Failed(f"{error} It ran in {folder}, and the notebook so far is {out / manifest.NOTEBOOK}.") from None
        finally:
            record["seconds"] = round(time.monotonic() - start, 1)
            record |= manifest.reads(scratch / runlog.LOG)
            manifest.write(out / manifest.MANIFEST, record, overwrite=True)
    _write_page(source, out)
    record["status"] = "done"
    manifest.write(out / manifest.MANIFEST, record, overwrite=True)
    return record


def _write_page(source: Path, out: Path) -> None:
    executed = notebooks.read(out / manifest.NOTEBOOK)
    if missed := copy_linked_files(executed, source.parent, out):
        say(f"These links will not work in the page, as they lead to no file of up to 20 MB: {', '.join(missed)}")
    with atomic_write(out / manifest.NOTEBOOK, overwrite=True) as draft:
        nbformat.write(executed, draft)
    with atomic_write(out / manifest.PAGE, overwrite=True) as draft:
        draft.write_text(page(executed, source.stem, out), encoding="utf-8")


def _relative(value: Any, folder: Path) -> Any:
    """A parameter's absolute path is taken from the project, so that a copy of the project reads its own file."""
    if isinstance(value, list):
        return [_relative(item, folder) for item in value]
    if isinstance(value, dict):
        return {key: _relative(item, folder) for key, item in value.items()}
    if not isinstance(value, str) or not Path(value).is_absolute() or not Path(value).name:
        return value
    if Path(value).is_relative_to(folder) or os.path.exists(value):  # noqa: PTH110 (Path raises for a long name)
        return os.path.relpath(value, folder)
    return value


class _OwnKernel(AsyncKernelManager):
    """Runs this interpreter, whatever kernel the user has installed under the name python3."""

    def __init__(self, **options: Any) -> None:
        super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)


def _execute(notebook: Any, given: dict[str, Any], path: Path, folder: Path, results: Path) -> None:
    """papermill saves the notebook after each cell."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    options: dict[str, Any] = {"kernel_name": "python3", "kernel_manager_class": _OwnKernel, "language": "python"}
    options |= {"cwd": str(folder), "store_widget_state": False}
    problem = "it ended the run"
    try:
        with _output_to_stderr():
            literal = str(path).replace("{", "{{").replace("}", "}}")  # papermill fills parameters into a path
            papermill.execute_notebook(notebook, literal, given, extra_arguments=["--log-level=CRITICAL"], **options)
    except papermill.PapermillExecutionError as error:
        problem = f"{error.ename}: {error.evalue}"
    except DeadKernelError:
        problem = "the kernel died, perhaps for lack of memory"
    finally:
        stopped = _tidy(path) if path.exists() else None
    if not results.exists():
        raise Failed(f"{stopped} failed: {problem.rstrip('.')}.")


@contextmanager
def _output_to_stderr() -> Iterator[None]:
    """The kernel inherits our standard output, where --json must stand alone."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def _tidy(path: Path) -> str | None:
    """Takes out our last cell and the widgets, which need a kernel. Names the last cell that was started."""
    notebook, stopped = nbformat.read(path, as_version=4), None
    own = [cell for cell in notebook.cells if not notebooks.tagged(cell, "injected-parameters")]
    for number, cell in enumerate((cell for cell in own if cell.cell_type == "code"), 1):
        if cell.metadata.get("papermill", {}).get("start_time"):
            first = cell.source.strip().partition("\n")[0]
            stopped = "Collecting the results" if cell.source == _COLLECT else f"Code cell {number} ({first!r:.60})"
        for output in cell.outputs:
            output.get("data", {}).pop(_WIDGET, None)
            _remove_paths(output)
    notebook.cells = [cell for cell in notebook.cells if cell.source != _COLLECT]
    notebook.metadata.pop("papermill", None)  # it holds a second copy of the notebook
    with atomic_write(path, overwrite=True) as draft:
        nbformat.write(notebook, draft)
    return stopped


def _remove_paths(output: Any) -> None:
    data = output.get("data", {})
    texts = [(output, "text"), (output, "evalue"), *((data, kind) for kind in data if kind.startswith("text/"))]
    for holder, key in texts:
        if isinstance(holder.get(key), str):
            holder[key] = runlog.without_paths(holder[key])
    if "traceback" in output:  # colours would hide where a path starts
        output["traceback"] = [runlog.without_paths(strip_ansi(line)) for line in output["traceback"]]


@contextmanager
def _scratch(cache: bool, pins: dict[str, str]) -> Iterator[Path]:
    """A folder for the kernel's log and temporary files, with the environment that it inherits."""
    with tempfile.TemporaryDirectory(prefix="workbench-") as name:
        scratch = Path(name).resolve()
        (scratch / runlog.PINS).write_text(json.dumps(pins))
        settings = {
            runlog.VARIABLE: str(scratch),
            "TMPDIR": str(scratch),
            "WORKBENCH_CACHE": str(cache_folder().absolute() if cache else scratch / "cache"),
            "TQDM_DISABLE": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        }
        with patch.dict(os.environ, settings):
            yield scratch
