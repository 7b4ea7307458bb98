"""What a run depended on."""

import hashlib
import json
import os
import platform
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from workbench.core.storage import writing
from workbench.errors import WorkbenchError, check_version
from workbench.inputs.files import parse_json, read_file
from workbench.reports.notebooks import tagged

FORMAT, VERSION = "workbench.manifest", 1
NOTEBOOK, PAGE, RESULTS, MANIFEST = "report.ipynb", "report.html", "results.json", "manifest.json"
_NEEDED = {"status": str, "notebook": dict, "given": dict, "folder": str, "tolerance": float | int}
_SECTIONS = ("models", "inputs", "packages", "hardware")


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


def write(path: Path, content: Any) -> None:
    with writing(path) as draft:
        draft.write_text(json.dumps(content, indent=1, ensure_ascii=False) + "\n", "utf-8", "backslashreplace")


def load(folder: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """A finished report's manifest and results."""
    path = folder / MANIFEST
    stored = parse_json(read_file(path), str(path)) if path.is_file() else None
    if not isinstance(stored, dict) or stored.get("format") != FORMAT:
        raise WorkbenchError(f"{folder} is not a report. Give a folder that `workbench report --out` wrote.")
    check_version(path, stored.get("version"), VERSION)
    for key, kind in (_NEEDED | dict.fromkeys(_SECTIONS, dict)).items():
        if not isinstance(stored.get(key), kind):
            raise WorkbenchError(f"{path} is damaged: {key!r} is missing or of the wrong kind. Restore it.")
    if stored["status"] != "done":
        raise WorkbenchError(f"The run in {folder} did not finish, so it has no results to verify. Run it again.")
    results = parse_json(read_file(folder / RESULTS), str(folder / RESULTS))
    if not isinstance(results, dict) or not all(isinstance(each, dict) for each in stored["models"].values()):
        raise WorkbenchError(f"The report in {folder} is damaged. Restore it, or run it again.")
    return stored, results
