"""The run log: while a report runs, it lists the files and models that the notebook reads. Otherwise it does nothing.

The notebook runs in another process, which learns where the log is from an environment variable.
"""

import hashlib
import json
import os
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
        path = path.absolute()
        for base, lead in ((package_path("data"), "<package>/data/"), (Path.cwd(), "")):
            if path.is_relative_to(base):
                return log_read("inputs", lead + path.relative_to(base).as_posix(), _digest(content))
        log_read("inputs", str(path), _digest(content))


def _digest(content: bytes) -> dict[str, str]:
    return {"sha256": hashlib.sha256(content).hexdigest()}


def model_key(name: str, revision: str | None) -> str:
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
