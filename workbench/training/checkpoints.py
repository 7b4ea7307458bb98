"""The state of a training run as one safetensors file, which is replaced whole or not at all."""

import hashlib
import json
import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema, check_same_run
from workbench.support.storage import SCRATCH, PathLike, as_path, atomic_write, check_space, check_writable

FILE = "state.safetensors"
_UNREADABLE = (SafetensorError, OSError, ValueError, KeyError, TypeError)

State = dict[str, dict[str, Tensor]]


class Header(Schema):
    run: dict[str, Any]
    curve: list[dict[str, Any]]
    sha256: str | None = None  # of the curve and the tensors; older checkpoints have none


class Saved(NamedTuple):
    curve: list[dict[str, Any]]
    state: State
    upgraded: bool  # an earlier release wrote it, and may have measured its curve on other text or in another way


def stored_run(format: Format[Header], folder: PathLike) -> dict[str, Any]:
    """Empty if there is no checkpoint that can be read. `Checkpoint.read` then says what is wrong."""
    with suppress(*_UNREADABLE), safe_open(as_path(folder) / FILE, "pt") as file:
        return dict(_header(file, format)["run"])
    return {}


def _header(file: Any, format: Format[Header]) -> dict[str, Any]:
    return {"format": format.name, **json.loads((file.metadata() or {})[format.name])}  # the key names the format


class Checkpoint:
    """A folder that belongs to one run. `run` holds everything that decides that run's result.

    `upgrade` takes the `run` of an older version of the format, and gives it in today's terms.
    """

    def __init__(
        self,
        format: Format[Header],
        folder: PathLike,
        run: dict[str, Any],
        size: int,
        hints: Mapping[str, str] = {},
        upgrade: Callable[[dict[str, Any]], dict[str, Any]] = dict,
    ) -> None:
        self.format, self.folder, self.run, self.hints, self.upgrade = format, as_path(folder), run, hints, upgrade
        self.path = self.folder / FILE
        others = [p for p in self.folder.glob("*") if not p.name.startswith(SCRATCH)]
        if self.folder.is_file() or (others and not self.path.is_file()):
            raise WorkbenchError(f"{folder} exists, and is not a checkpoint. Choose a new or empty folder.")
        check_writable(self.path, overwrite=True)
        if not self.path.exists():
            check_space(self.path, 2 * size)  # the new state is written beside the old one

    def read(self) -> Saved | None:
        """The curve so far and the tensors, if there is a run to resume."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                header = self.format.validate(_header(file, self.format), self.path)
                upgraded = _header(file, self.format)["version"] != self.format.version
                stored = self.upgrade(header.run) if upgraded else header.run
                wanted = self.run | {name: None for name in stored if name not in self.run}
                check_same_run(self.folder, stored, wanted, self.hints)
                state: State = defaultdict(dict)
                for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                    part, name = key.split("/", 1)
                    state[part][name] = file.get_tensor(key).clone()  # cloned, as the next save replaces the file
            if header.sha256 != _digest(header.curve, state) if header.sha256 else self._ends_in_zeros():
                raise self.format.damaged(self.path, "its contents are not those that were written")
            return Saved(header.curve, state, upgraded)
        except WorkbenchError:
            raise
        except _UNREADABLE as error:
            raise self.format.damaged(self.path, "it is no whole checkpoint") from error

    def _ends_in_zeros(self) -> bool:
        """As a crash or a broken copy leaves a file. The last tensor is a trained weight, which never does."""
        with self.path.open("rb") as file:
            file.seek(-64, os.SEEK_END)
            return not any(file.read())

    def write(self, curve: list[dict[str, Any]], state: State) -> None:
        tensors = {f"{part}/{name}": value for part, values in state.items() for name, value in values.items()}
        header = {"version": self.format.version, "run": self.run, "curve": curve, "sha256": _digest(curve, state)}
        with atomic_write(self.path, overwrite=True) as draft:
            save_file(tensors, draft, metadata={self.format.name: json.dumps(header)})


def _digest(curve: list[dict[str, Any]], state: State) -> str:
    digest = hashlib.sha256(json.dumps(curve).encode())
    for part, name in sorted((part, name) for part, tensors in state.items() for name in tensors):
        digest.update(f"{part}/{name}".encode() + state[part][name].cpu().numpy().tobytes())
    return digest.hexdigest()
