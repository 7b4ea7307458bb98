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
LOG, PINS, RESULTS = "reads.jsonl", "pins.json", "results.json"


def run_folder() -> Path | None:
    return Path(folder) if (folder := os.environ.get(VARIABLE)) else None


def log_read(kind: str, name: str, facts: dict[str, Any]) -> None:
    if folder := run_folder():
        with (folder / LOG).open("a", encoding="utf-8") as log:
            log.write(json.dumps([kind, name, facts]) + "\n")


def is_input(path: Path) -> bool:
    """Whether reading this file is logged. Files in the run's temporary folder or in the cache are not inputs."""
    if (folder := run_folder()) is None:
        return False
    cache = Path(os.environ.get("WORKBENCH_CACHE") or folder).resolve()
    return not any(map(path.resolve().is_relative_to, (folder, cache / "atlases", cache / "samples")))


def log_file(path: Path, content: bytes) -> None:
    if is_input(path) and path.name != "model.safetensors.index.json":
        log_read("inputs", shown_path(path), _digest(content))


def shown_path(path: Path, project: Path | None = None) -> str:
    """A path as a report names it, which tells nothing of the folders above the project."""
    whole = Path(os.path.normpath(path.absolute()))
    for base, lead in ((package_path("data"), "<package>/data/"), (project or Path.cwd(), "")):
        if whole.is_relative_to(base):
            return lead + whole.relative_to(base).as_posix()
    return f"<elsewhere>/{whole.name}"


def without_paths(text: str) -> str:
    """Text without the folders that a traceback or a model's name would give away."""
    folders = {
        Path(sys.prefix): "<python>/",
        Path(__file__).parents[1]: "<package>/",
        Path.home(): "~/",
        Path.cwd(): "",
    }
    for folder in sorted(folders, key=lambda each: -len(each.parts)):
        if folder.name:
            start = rf"(?<![\w/.]){re.escape(str(folder))}"
            text = re.sub(start + re.escape(os.sep), folders[folder], text)
            text = re.sub(rf"{start}(?![\w.-])", folders[folder].rstrip("/") or ".", text)
    return text


def _digest(content: bytes) -> dict[str, str]:
    return {"sha256": hashlib.sha256(content).hexdigest()}


def model_key(name: str, revision: str | None) -> str:
    name = shown_path(Path(name)) if Path(name).is_absolute() else name
    return name if revision is None else f"{name}@{revision}"


def pinned_revision(name: str, revision: str | None) -> str | None:
    """The commit that this request gave in the run being verified, or else the revision asked for."""
    folder = run_folder()
    pins: dict[str, str] = json.loads((folder / PINS).read_text()) if folder else {}
    return pins.get(model_key(name, revision), revision)


def package_path(folder: str) -> Path:
    """A wheel holds `data`, `docs` and `notebooks` inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / folder).is_dir() else package.parent) / folder
