"""The state of a training run as one safetensors file, which is replaced whole or not at all."""

import json
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from workbench.running.workers import writes_files
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema, check_same_run
from workbench.support.storage import SCRATCH, PathLike, as_path, atomic_write, check_space, check_writable
from workbench.support.tensors import hash_tensors

FILE = "state.safetensors"
_UNREADABLE = (SafetensorError, OSError, ValueError, KeyError, TypeError)

State = dict[str, dict[str, Tensor]]  # by part, such as "weights" or "exp_avg", and then by the weight's name


class Header(Schema):
    """The JSON that the file holds beside its tensors."""

    run: dict[str, Any]
    curve: list[dict[str, Any]]
    sha256: str | None = None  # of the curve and the tensors; older checkpoints have none


class Saved(NamedTuple):
    """What a run resumes from."""

    curve: list[dict[str, Any]]
    state: State
    upgraded: bool  # an earlier release wrote it, and may have measured its curve on other text or in another way


class Checkpoint:
    """A folder that belongs to one run. `run` holds everything that decides that run's result.

    `size` is that of the state, in bytes. `hints` has advice for some of the settings, in case they differ from the
    stored ones. `upgrade` takes the `run` of an older version of the format, and gives it in today's terms.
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
        self.format = format
        self.folder = as_path(folder)
        self.path = self.folder / FILE
        self.run = run
        self.hints = hints
        self.upgrade = upgrade
        is_in_use = any(not path.name.startswith(SCRATCH) for path in self.folder.glob("*"))
        if self.folder.is_file() or (is_in_use and not self.path.is_file()):
            raise WorkbenchError(f"{folder} exists, and is not a checkpoint. Choose a new or empty folder.")
        check_writable(self.path, overwrite=True)
        if not self.path.exists():
            check_space(self.path, 2 * size)  # the new state is written beside the old one

    def read(self) -> Saved | None:
        """The curve so far and the tensors, if there is a run to resume."""
        if not self.path.exists():
            return None
        try:
            return self._read()
        except WorkbenchError:
            raise
        except _UNREADABLE as error:
            raise self.format.damaged(self.path, "it is no whole checkpoint") from error

    def _read(self) -> Saved:
        with safe_open(self.path, "pt") as file:
            fields = _header_fields(file, self.format)
            header = self.format.validate(fields, self.path)
            upgraded = fields["version"] != self.format.version
            stored = self.upgrade(header.run) if upgraded else header.run
            wanted = self.run | {name: None for name in stored if name not in self.run}
            check_same_run(self.folder, stored, wanted, self.hints)
            state: State = defaultdict(dict)
            for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                part, name = key.split("/", 1)
                state[part][name] = file.get_tensor(key).clone()  # cloned, as the next save replaces the file
        if header.sha256 and header.sha256 != _digest(header.curve, state):
            raise self.format.damaged(self.path, "its contents are not those that were written")
        return Saved(header.curve, state, upgraded)

    def write(self, curve: list[dict[str, Any]], state: State) -> None:
        if not writes_files():
            return
        tensors = {}
        for part, by_name in state.items():
            for name, tensor in by_name.items():
                tensors[f"{part}/{name}"] = tensor
        header = {"version": self.format.version, "run": self.run, "curve": curve, "sha256": _digest(curve, state)}
        with atomic_write(self.path, overwrite=True) as draft:
            save_file(tensors, draft, metadata={self.format.name: json.dumps(header)})


def stored_run(format: Format[Header], folder: PathLike) -> dict[str, Any]:
    """The settings of the run in a folder. Empty if they cannot be read; `Checkpoint.read` then says what is wrong."""
    with suppress(*_UNREADABLE), safe_open(as_path(folder) / FILE, "pt") as file:
        return dict(_header_fields(file, format)["run"])
    return {}


def _header_fields(file: Any, format: Format[Header]) -> dict[str, Any]:
    """The file keeps them under the name of its format."""
    metadata = file.metadata() or {}
    return {"format": format.name, **json.loads(metadata[format.name])}


def _digest(curve: list[dict[str, Any]], state: State) -> str:
    pieces: list[Tensor | np.ndarray] = [_as_bytes(json.dumps(curve))]
    for part in sorted(state):
        for name in sorted(state[part]):
            pieces += [_as_bytes(f"{part}/{name}"), state[part][name]]
    return hash_tensors(pieces)


def _as_bytes(text: str) -> np.ndarray:
    return np.frombuffer(bytearray(text.encode()), np.uint8)
