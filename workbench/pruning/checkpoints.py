"""The state of a distillation as one safetensors file, which is replaced whole or not at all."""

import json
import shutil
from collections import defaultdict
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from workbench.core.storage import SCRATCH, PathLike, check_space, check_writable, writing
from workbench.errors import WorkbenchError, check_version

FILE, FORMAT, VERSION = "state.safetensors", "workbench.distillation", 1

State = dict[str, dict[str, Tensor]]


class Checkpoint:
    """A folder that belongs to one run. `run` holds everything that decides that run's result."""

    def __init__(self, folder: PathLike, run: dict[str, Any], size: int) -> None:
        self.folder, self.run = Path(folder).expanduser(), run
        self.path = self.folder / FILE
        others = [p for p in self.folder.glob("*") if not p.name.startswith(SCRATCH)]
        if self.folder.is_file() or (others and not self.path.is_file()):
            raise WorkbenchError(f"{folder} exists, and is not a checkpoint. Choose a new or empty folder.")
        check_writable(self.path, overwrite=True)
        if not self.path.exists():
            check_space(self.path, 2 * size)  # the new state is written beside the old one

    def read(self) -> tuple[list[dict[str, Any]], State] | None:
        """The curve so far and the tensors, if there is a run to resume."""
        if not self.path.exists():
            return None
        try:
            with safe_open(self.path, "pt") as file:
                header = json.loads((file.metadata() or {})[FORMAT])
                self._check(header)
                state: State = defaultdict(dict)
                for key in file.keys():  # noqa: SIM118 (the file is not iterable)
                    part, name = key.split("/", 1)
                    state[part][name] = file.get_tensor(key).clone()  # the file will be replaced
                return header["curve"], state
        except WorkbenchError:
            raise
        except (SafetensorError, OSError, ValueError, KeyError, TypeError) as error:
            raise self.damaged() from error

    def damaged(self) -> WorkbenchError:
        return WorkbenchError(f"{self.path} is damaged, or is no checkpoint. Choose another folder to start again.")

    def _check(self, header: dict[str, Any]) -> None:
        check_version(self.path, header["version"], VERSION)
        if changed := [name for name, value in self.run.items() if header["run"][name] != value]:
            raise WorkbenchError(
                f"{self.folder} holds a run that differs in: {', '.join(changed)}. "
                "Repeat that run's arguments to resume it, or choose another folder."
            )

    def write(self, curve: list[dict[str, Any]], state: State) -> None:
        for leftover in self.folder.glob(f"{SCRATCH}*"):  # from a run that was killed as it wrote
            shutil.rmtree(leftover, ignore_errors=True)
        tensors = {f"{part}/{name}": value for part, values in state.items() for name, value in values.items()}
        header = {"version": VERSION, "run": self.run, "curve": curve}
        with writing(self.path, overwrite=True) as draft:
            save_file(tensors, draft, metadata={FORMAT: json.dumps(header)})
