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
    """One kind of stored JSON file, and how to read it."""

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
        stored = parse_json(read_file(path, "utf-8"), str(path))
        return self.validate(stored, path)

    def read_in(self, folder: Path, name: str) -> S:
        """For a format that is a folder, from the JSON file that describes it."""
        path = folder / name
        if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises for a name that is too long)
            raise self._not_this_format(folder)
        return self.read(path)

    def validate(self, stored: object, path: Path) -> S:
        if not isinstance(stored, dict) or stored.get("format") != self.name:
            raise self._not_this_format(path)
        version = stored.get("version")
        if version not in (self.version, *self.older):
            raise WorkbenchError(
                f"{path} has format version {version!r}, and this release reads {self.version}. Upgrade workbench."
            )
        try:
            return self.schema.model_validate(stored)
        except ValidationError as error:
            raise self.damaged(path, _first_problem(error)) from error

    def damaged(self, path: Path, problem: object) -> WorkbenchError:
        return WorkbenchError(f"{path} is damaged ({str(problem).rstrip('.')}). {self.fix}")

    def _not_this_format(self, path: Path) -> WorkbenchError:
        return WorkbenchError(f"{path} is not {self.what}, or is damaged. {self.fix}")


def _first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    if problem["type"] == "missing":
        return f"it lacks {problem['loc'][-1]!r}, at {place}"
    return f"at {place}: {problem['msg']}"


def check_same_run(path: Path, saved: dict[str, Any], wanted: dict[str, Any], hints: Mapping[str, str] = {}) -> None:
    """A checkpoint resumes only under the settings that wrote it. `hints` has more advice for some that may differ."""
    changed = [name for name, value in wanted.items() if name not in saved or saved[name] != value]
    if not changed:
        return
    sentences = [
        f"{path} holds a run that differs in: {', '.join(changed)}.",
        "Repeat that run's arguments to resume it, or choose another checkpoint.",
    ]
    sentences += [hint for name, hint in hints.items() if name in changed]
    raise WorkbenchError(" ".join(sentences))
