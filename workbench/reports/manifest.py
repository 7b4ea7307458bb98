"""A report's folder, and its manifest: the record of what the run depended on."""

import hashlib
import json
import os
import platform
from collections import defaultdict
from contextlib import suppress
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.reports.notebooks import own_code_cells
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
    if stored.version == 1:
        project = Path(stored.folder or ".")
        record["models"] = _with_shown_paths(record["models"], project)
        record["inputs"] = _with_shown_paths(record["inputs"], project)
    return record, results


def _with_shown_paths(by_name: dict[str, Any], project: Path) -> dict[str, Any]:
    """Version 1 named files by their absolute paths."""
    renamed = {}
    for name, facts in by_name.items():
        shown = shown_path(Path(name), project) if Path(name).is_absolute() else name
        renamed[shown] = facts
    return renamed


def is_unfinished(folder: Path) -> bool:
    """Whether the folder holds a run that failed or was stopped, and nothing else."""
    try:
        stored = FORMAT.read_in(folder, MANIFEST)
    except WorkbenchError:
        return False
    names = {path.name for path in folder.iterdir() if not path.name.startswith(SCRATCH)}
    return stored.status != "done" and names <= {MANIFEST, NOTEBOOK, RESULTS, PAGE, FILES}


def code_hash(notebook: Any) -> str:
    sources = [cell.source for cell in own_code_cells(notebook)]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()


def logged_reads(log: Path) -> dict[str, dict[str, Any]]:
    """The "models" and "inputs" of a run's log. One that was read in several states has an entry for each."""
    lines = log.read_text(encoding="utf-8").splitlines() if log.exists() else []
    states: dict[tuple[str, str], list[Any]] = defaultdict(list)
    for line in lines:
        section, name, facts = json.loads(line)
        if facts not in states[section, name]:
            states[section, name].append(facts)

    sections: dict[str, dict[str, Any]] = {"models": {}, "inputs": {}}
    for (section, name), (first, *later) in states.items():
        sections[section][name] = first
        for number, facts in enumerate(later, 2):
            sections[section][f"{name} ({number})"] = facts
    return sections


def installed_packages() -> dict[str, str]:
    """The version of Python, and of each package."""
    versions = {package.name.lower(): package.version for package in metadata.distributions() if package.name}
    return {"python": platform.python_version()} | dict(sorted(versions.items()))


def describe_hardware() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "processor": f"{_processor_name()}, {torch.backends.cpu.get_cpu_capability()}",
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "memory_gb": round(psutil.virtual_memory().total / 1e9),
        "gpus": [torch.cuda.get_device_name(gpu) for gpu in range(torch.cuda.device_count())],
    }


def _processor_name() -> str:
    """On Linux, `platform` knows only the architecture."""
    with suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
