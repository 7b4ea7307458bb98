"""Running a notebook through papermill, into a folder that says how to run it again."""

import json
import logging
import os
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
from nbclient.exceptions import DeadKernelError

from workbench.reports import manifest, notebooks
from workbench.reports.page import page
from workbench.support import runlog
from workbench.support.storage import atomic_write, cache_folder, check_writable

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
    notebook, out, folder = notebooks.read(source), check_writable(out, folder=True), folder or Path.cwd()
    parameters = notebooks.defaults(notebook) | given
    notebook.cells = [cell for cell in notebook.cells if not notebooks.tagged(cell, "injected-parameters")]
    record = {
        **manifest.FORMAT.header,
        "status": "interrupted",
        "notebook": {"name": source.name, "sha256": manifest.code_hash(notebook)},
        "given": given,
        "parameters": parameters,
        "seeds": {name: value for name, value in parameters.items() if "seed" in name.lower()},
        "folder": str(folder),
        "cache": cache,
        "tolerance": tolerance,
        "started": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    notebook.cells.append(nbformat.v4.new_code_cell(_COLLECT))
    out.mkdir(parents=True, exist_ok=True)
    start = time.monotonic()
    with _scratch(cache, pins or {}) as scratch:
        try:
            _execute(notebook, given, out / manifest.NOTEBOOK, folder, scratch / runlog.RESULTS)
            manifest.write(out / manifest.RESULTS, json.loads((scratch / runlog.RESULTS).read_text(encoding="utf-8")))
            record["status"] = "done"
        except Failed as error:
            record |= {"status": "failed", "error": str(error)}
            raise
        finally:
            record["seconds"] = round(time.monotonic() - start, 1)
            record |= manifest.reads(scratch / runlog.LOG) | manifest.environment()
            manifest.write(out / manifest.MANIFEST, record)
    with atomic_write(out / manifest.PAGE) as draft:
        draft.write_text(page(notebooks.read(out / manifest.NOTEBOOK), source.stem, source.parent), encoding="utf-8")
    return record


def _execute(notebook: Any, given: dict[str, Any], path: Path, folder: Path, results: Path) -> None:
    """papermill saves the notebook after each cell."""
    logging.getLogger("papermill").setLevel(logging.ERROR)
    options = {"kernel_name": "python3", "language": "python", "cwd": str(folder), "store_widget_state": False}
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
        raise Failed(f"{stopped} failed: {problem.rstrip('.')}. The notebook so far is {path}.")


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
    notebook.cells = [cell for cell in notebook.cells if cell.source != _COLLECT]
    notebook.metadata.pop("papermill", None)  # it holds a second copy of the notebook
    with atomic_write(path, overwrite=True) as draft:
        nbformat.write(notebook, draft)
    return stopped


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
