"""The run log: while a report runs, it lists the files and models that the notebook reads. Otherwise it does nothing.

The notebook runs in another process, which learns where the log is from an environment variable.
"""

import hashlib
import json
import os
import re
import sys
from pathlib import Path
from typing import Any

VARIABLE = "WORKBENCH_REPORT"
LOG = "reads.jsonl"
PINS = "pins.json"
RESULTS = "results.json"


def run_folder() -> Path | None:
    folder = os.environ.get(VARIABLE)
    return Path(folder) if folder else None


def log_read(kind: str, name: str, facts: dict[str, Any]) -> None:
    folder = run_folder()
    if folder:
        with (folder / LOG).open("a", encoding="utf-8") as log:
            log.write(json.dumps([kind, name, facts]) + "\n")


def is_input(path: Path) -> bool:
    """Whether reading this file is logged. Files in the run's temporary folder or in the cache are not inputs."""
    folder = run_folder()
    if folder is None:
        return False
    cache = Path(os.environ.get("WORKBENCH_CACHE") or folder).resolve()
    not_inputs = (folder, cache / "atlases", cache / "samples")
    return not any(path.resolve().is_relative_to(place) for place in not_inputs)


def log_file(path: Path, content: bytes) -> None:
    if is_input(path) and path.name != "model.safetensors.index.json":
        log_read("inputs", shown_path(path), {"sha256": hashlib.sha256(content).hexdigest()})


def shown_path(path: Path, project: Path | None = None) -> str:
    """A path as a report names it, which tells nothing of the folders above the project."""
    whole = Path(os.path.normpath(path.absolute()))
    data = package_path("data")
    if whole.is_relative_to(data):
        return f"<package>/data/{whole.relative_to(data).as_posix()}"
    project = project or Path.cwd()
    if whole.is_relative_to(project):
        return whole.relative_to(project).as_posix()
    return f"<elsewhere>/{whole.name}"


def without_paths(text: str) -> str:
    """Text without the folders that a traceback or a model's name would give away."""
    stand_ins = {
        Path(sys.prefix): "<python>/",
        Path(__file__).parents[1]: "<package>/",
        Path.home(): "~/",
        Path.cwd(): "",
    }
    deepest_first = sorted(stand_ins, key=lambda folder: len(folder.parts), reverse=True)
    for folder in deepest_first:
        if not folder.name:  # the root, with which every path starts
            continue
        mention = rf"(?<![\w/.]){re.escape(str(folder))}"
        text = re.sub(mention + re.escape(os.sep), stand_ins[folder], text)  # a path inside the folder
        text = re.sub(rf"{mention}(?![\w.-])", stand_ins[folder].rstrip("/") or ".", text)  # the folder itself
    return text


def model_key(name: str, revision: str | None) -> str:
    """How the log and the pins name a request for a model."""
    if Path(name).is_absolute():
        name = shown_path(Path(name))
    return name if revision is None else f"{name}@{revision}"


def pinned_revision(name: str, revision: str | None) -> str | None:
    """The commit that this request gave in the run being verified, or else the revision asked for."""
    folder = run_folder()
    if folder is None:
        return revision
    pins: dict[str, str] = json.loads((folder / PINS).read_text())
    return pins.get(model_key(name, revision), revision)


def package_path(folder: str) -> Path:
    """A wheel holds `data`, `docs` and `notebooks` inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    if (package / folder).is_dir():
        return package / folder
    return package.parent / folder
