"""The one reader of the files that workbench stores. Each format has a name, a version and a pydantic schema."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from workbench.support.errors import WorkbenchError
from workbench.support.files import parse_json, read_file

S = TypeVar("S", bound=BaseModel)


class Schema(BaseModel):
    """Nothing is converted: a number written as text is damage. Keys that a schema does not name are kept."""

    model_config = ConfigDict(strict=True, extra="allow")


@dataclass(frozen=True)
class Format(Generic[S]):
    name: str
    version: int
    schema: type[S]
    what: str  # how an error names such a file: "a repair"
    fix: str  # what to do about one that cannot be read
    older: tuple[int, ...] = ()  # earlier versions, which the same schema reads

    @property
    def header(self) -> dict[str, Any]:
        """The fields that every file of this format starts with."""
        return {"format": self.name, "version": self.version}

    def read(self, path: Path) -> S:
        return self.validate(parse_json(read_file(path), str(path)), path)

    def read_in(self, folder: Path, name: str) -> S:
        """For a format that is a folder, from the JSON file that describes it."""
        path = folder / name
        return self.read(path) if os.path.isfile(path) else self.validate(None, folder)  # noqa: PTH113

    def validate(self, stored: object, path: Path) -> S:
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise WorkbenchError(f"{path} is not {self.what}, or is damaged. {self.fix}")
        if (version := stored.get("version")) not in (self.version, *self.older):
            raise WorkbenchError(
                f"{path} has format version {version!r}, and this release reads {self.version}. Upgrade workbench."
            )
        try:
            return self.schema.model_validate(stored)
        except ValidationError as error:
            first = error.errors()[0]
            place = ".".join(map(str, first["loc"]))
            missing = first["type"] == "missing"
            problem = f"it lacks {first['loc'][-1]!r}, at {place}" if missing else f"at {place}: {first['msg']}"
            raise self.damaged(path, problem) from error

    def damaged(self, path: Path, problem: object) -> WorkbenchError:
        return WorkbenchError(f"{path} is damaged ({str(problem).rstrip('.')}). {self.fix}")


def check_same_run(path: Path, saved: dict[str, Any], wanted: dict[str, Any], hints: Mapping[str, str] = {}) -> None:
    """A checkpoint resumes only under the settings that wrote it. `hints` has more advice for some that may differ."""
    if changed := [name for name, value in wanted.items() if name not in saved or saved[name] != value]:
        raise WorkbenchError(
            f"{path} holds a run that differs in: {', '.join(changed)}. "
            "Repeat that run's arguments to resume it, or choose another checkpoint."
            + "".join(f" {hint}" for name, hint in hints.items() if name in changed)
        )
