"""Executing a notebook through papermill, in a kernel that logs what it reads and ends by storing its results."""

import json
import logging
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from jupyter_client import AsyncKernelManager
from jupyter_client.kernelspec import KernelSpecManager
from nbclient.exceptions import DeadKernelError
from nbconvert.filters import strip_ansi

from workbench.reports.notebooks import own_code_cells
from workbench.support import runlog
from workbench.support.storage import cache_folder

_COLLECT = "__import__('workbench.reports.results').reports.results.collect(globals())"  # it binds no name
_WIDGET = "application/vnd.jupyter.widget-view+json"


@contextmanager
def scratch_folder(pins: dict[str, str]) -> Iterator[Path]:
    """A folder for the kernel's log, results and temporary files. It tells the kernel which commits to load."""
    with tempfile.TemporaryDirectory(prefix="workbench-") as name:
        scratch = Path(name).resolve()
        (scratch / runlog.PINS).write_text(json.dumps(pins))
        yield scratch


def execute(notebook: Any, parameters: dict[str, Any], path: Path, *, folder: Path, scratch: Path, cache: bool) -> str:
    """Runs the notebook in `folder`, and saves it at `path` after each cell.

    It has finished if its results are then in `scratch`. Otherwise, the text that is returned says why not.
    """
    notebook.cells.append(nbformat.v4.new_code_cell(_COLLECT))
    variables = {
        runlog.VARIABLE: str(scratch),
        "TMPDIR": str(scratch),
        "WORKBENCH_CACHE": str(cache_folder().absolute() if cache else scratch / "cache"),
        "TQDM_DISABLE": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    literal_path = str(path).replace("{", "{{").replace("}", "}}")  # papermill fills parameters into a path
    logging.getLogger("papermill").setLevel(logging.ERROR)
    try:
        with _output_to_stderr():
            papermill.execute_notebook(
                notebook,
                literal_path,
                parameters,
                cwd=str(folder),
                language="python",
                kernel_name="python3",
                kernel_manager_class=_kernel_manager(os.environ | variables),
                extra_arguments=["--log-level=CRITICAL"],
                store_widget_state=False,
            )
    except papermill.PapermillExecutionError as error:
        return f"{error.ename}: {error.evalue}"
    except DeadKernelError:
        return "the kernel died, perhaps for lack of memory"
    return "it ended the run"  # papermill takes a cell's SystemExit for success


def _kernel_manager(environment: dict[str, str]) -> type[AsyncKernelManager]:
    """Its kernel is this interpreter, whatever the user has installed under the name python3, in this environment."""

    class KernelManager(AsyncKernelManager):
        def __init__(self, **options: Any) -> None:
            super().__init__(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]), **options)

        async def start_kernel(self, **options: Any) -> None:  # type: ignore[override]
            await super().start_kernel(env=environment, **options)

    return KernelManager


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


def last_started_cell(executed: Any) -> str:
    """How an error names the cell at which a run stopped."""
    name = "Starting the notebook"
    for number, cell in enumerate(own_code_cells(executed), 1):
        if not cell.metadata.get("papermill", {}).get("start_time"):
            continue
        first_line = cell.source.strip().partition("\n")[0]
        name = "Collecting the results" if cell.source == _COLLECT else f"Code cell {number} ({first_line!r:.60})"
    return name


def tidy(executed: Any) -> None:
    """Takes out our last cell, this machine's folders, and the widgets, which need a kernel."""
    executed.cells = [cell for cell in executed.cells if cell.source != _COLLECT]
    executed.metadata.pop("papermill", None)  # it holds a second copy of the notebook
    for cell in own_code_cells(executed):
        for output in cell.outputs:
            output.get("data", {}).pop(_WIDGET, None)
            _remove_paths(output)


def _remove_paths(output: Any) -> None:
    for key in ("text", "evalue"):
        if isinstance(output.get(key), str):
            output[key] = runlog.without_paths(output[key])
    data = output.get("data", {})
    for media_type, content in data.items():
        if media_type.startswith("text/") and isinstance(content, str):
            data[media_type] = runlog.without_paths(content)
    if "traceback" in output:  # colours would hide where a path starts
        output["traceback"] = [runlog.without_paths(strip_ansi(line)) for line in output["traceback"]]
