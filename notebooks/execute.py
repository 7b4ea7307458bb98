"""Executes notebooks in place, as they are committed: without progress bars, timings or widgets.

python notebooks/execute.py notebooks/01_hooks_and_ablation.ipynb
"""

import os
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from workbench.support.storage import atomic_write

os.environ |= {"TQDM_DISABLE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
for path in map(Path, sys.argv[1:]):
    notebook = nbformat.read(path, as_version=4)
    options = {"timeout": None, "record_timing": False, "store_widget_state": False}
    NotebookClient(notebook, resources={"metadata": {"path": path.parent}}, **options).execute()
    for cell in notebook.cells:
        for output in cell.get("outputs", []):
            output.get("data", {}).pop("application/vnd.jupyter.widget-view+json", None)  # its text form stays
    with atomic_write(path, overwrite=True) as draft:
        nbformat.write(notebook, draft)
