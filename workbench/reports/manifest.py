"""What a run depended on."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.reports.notebooks import tagged
from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file
from workbench.support.formats import Format, Schema
from workbench.support.runlog import shown_path
from workbench.support.storage import SCRATCH, write_json

NOTEBOOK, PAGE, RESULTS, MANIFEST = "report.ipynb", "report.html", "results.json", "manifest.json"
FILES = "linked"  # the folder of the files that the notebook links to; nbconvert drops "files/" from a link


class _Manifest(Schema):
    """The fields that verification needs."""

    version: int
    status: str
    notebook: dict[str, Any]
    given: dict[str, Any]
    folder: str | None
    tolerance: float
    models: dict[str, dict[str, Any]]
    inputs: dict[str, Any]
    packages: dict[str, Any]
    hardware: dict[str, Any]


FORMAT = Format(
    "workbench.manifest", 2, _Manifest, "a report", "Give a whole folder that `workbench report` wrote.", older=(1,)
)


def code_hash(notebook: Any) -> str:
    code = [
        cell.source for cell in notebook.cells if cell.cell_type == "code" and not tagged(cell, "injected-parameters")
    ]
    return hashlib.sha256(json.dumps(code).encode()).hexdigest()


def reads(log: Path) -> dict[str, dict[str, Any]]:
    """The models and inputs of a run's log. One that was read in several states has an entry for each."""
    states: dict[tuple[str, str], list[Any]] = {}
    for line in log.read_text(encoding="utf-8").splitlines() if log.exists() else []:
        kind, name, facts = json.loads(line)
        if facts not in states.setdefault((kind, name), []):
            states[kind, name].append(facts)
    found: dict[str, dict[str, Any]] = {"models": {}, "inputs": {}}
    for (kind, name), each in states.items():
        found[kind] |= {f"{name} ({number + 1})" if number else name: facts for number, facts in enumerate(each)}
    return found


def environment() -> dict[str, Any]:
    packages = {each.name.lower(): each.version for each in metadata.distributions() if each.name}
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    hardware = {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": f"{processor}, {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
    }
    return {"packages": {"python": platform.python_version(), **dict(sorted(packages.items()))}, "hardware": hardware}


write = partial(write_json, indent=1, ensure_ascii=False)


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A finished report's manifest and results."""
    stored = FORMAT.read_in(folder, MANIFEST)
    if stored.status != "done":
        raise WorkbenchError(f"The run in {folder} did not finish, so it has no results to verify. Run it again.")
    results = parse_json(read_file(folder / RESULTS), str(folder / RESULTS))
    if not isinstance(results, dict):
        raise FORMAT.damaged(folder / RESULTS, "it does not hold results by name")
    record = stored.model_dump()
    if stored.version == 1:  # which named files by their absolute paths
        project = Path(stored.folder or ".")
        for kind in ("models", "inputs"):
            record[kind] = {
                shown_path(Path(name), project) if Path(name).is_absolute() else name: facts
                for name, facts in record[kind].items()
            }
    return record, results


def is_unfinished(folder: Path) -> bool:
    """Whether the folder holds a run that failed or was stopped, and nothing else."""
    try:
        stored = FORMAT.read_in(folder, MANIFEST)
    except WorkbenchError:
        return False
    names = {path.name for path in folder.iterdir() if not path.name.startswith(SCRATCH)}
    return stored.status != "done" and names <= {MANIFEST, NOTEBOOK, RESULTS, PAGE, FILES}
