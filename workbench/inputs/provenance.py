"""While a report runs, the files and models that its notebook reads are written down. At other times this does nothing.

The runner names a scratch folder in the environment, which is how it reaches the notebook's process.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

VARIABLE = "WORKBENCH_REPORT"
LOG, PINS, RESULTS = "reads.jsonl", "pins.json", "results.json"


def scratch() -> Path | None:
    return Path(folder) if (folder := os.environ.get(VARIABLE)) else None


def note(kind: str, name: str, facts: dict[str, Any]) -> None:
    if folder := scratch():
        with (folder / LOG).open("a", encoding="utf-8") as log:
            log.write(json.dumps([kind, name, facts]) + "\n")


def is_input(path: Path) -> bool:
    """What is in the run's temporary folder or in the cache is not."""
    if (folder := scratch()) is None:
        return False
    cache = Path(os.environ.get("WORKBENCH_CACHE") or folder).resolve()
    return not any(map(path.resolve().is_relative_to, (folder, cache / "atlases", cache / "samples")))


def note_file(path: Path, content: bytes) -> None:
    if is_input(path) and path.name != "model.safetensors.index.json":
        path = path.absolute()
        for base, lead in ((shipped("data"), "<package>/data/"), (Path.cwd(), "")):
            if path.is_relative_to(base):
                return note("inputs", lead + path.relative_to(base).as_posix(), _digest(content))
        note("inputs", str(path), _digest(content))


def _digest(content: bytes) -> dict[str, str]:
    return {"sha256": hashlib.sha256(content).hexdigest()}


def model_key(name: str, revision: str | None) -> str:
    return name if revision is None else f"{name}@{revision}"


def pinned(name: str, revision: str | None) -> str | None:
    """The commit that this request gave in the run being verified, or else the revision asked for."""
    folder = scratch()
    pins: dict[str, str] = json.loads((folder / PINS).read_text()) if folder else {}
    return pins.get(model_key(name, revision), revision)


def shipped(folder: str) -> Path:
    """A wheel holds `data` and `notebooks` inside the package, and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / folder).is_dir() else package.parent) / folder
