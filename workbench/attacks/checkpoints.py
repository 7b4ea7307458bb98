"""The JSON file from which a suffix search resumes. Its state is the steps so far, and any mixtures."""

import json
from typing import Any, NamedTuple

from pydantic import FiniteFloat

from workbench.attacks.objective import Scored
from workbench.attacks.relaxation import Mixtures
from workbench.support.formats import Format, Schema, check_same_run
from workbench.support.storage import PathLike, check_writable, write_json


class _StoredStep(Schema):
    suffix: list[int]
    loss: FiniteFloat
    right: bool
    evaluations: int
    seconds: FiniteFloat


class _StoredSearch(Schema):
    version: int
    run: dict[str, Any]
    steps: list[_StoredStep]
    mixtures: Mixtures | None = None


FORMAT = Format(
    "workbench.suffix", 2, _StoredSearch, "a search's checkpoint", "Choose another file to start again.", (1,)
)


class Step(NamedTuple):
    scored: Scored
    evaluations: int  # this and `seconds` count from the start of the search
    seconds: float


class SearchCheckpoint:
    """A file that belongs to one search. One of version 1 keeps that version, and with it the ban that wrote it."""

    def __init__(self, path: PathLike) -> None:
        self.path = check_writable(path, overwrite=True)
        self._saved = saved = FORMAT.read(self.path) if self.path.exists() else None
        self.version = saved.version if saved else FORMAT.version
        self.mode, self.mixtures = (saved.run.get("mode"), saved.mixtures) if saved else (None, None)

    def read(self, run: dict[str, Any]) -> list[Step]:
        """`run` holds everything that decides which steps the search takes."""
        self._run = json.loads(json.dumps(run))
        if not (saved := self._saved):
            return []
        unnamed = {"hooks": self._run.get("hooks"), "max_perplexity": None}  # in older files
        check_same_run(self.path, unnamed | saved.run, self._run)
        return [Step(Scored(tuple(s.suffix), s.loss, s.right), s.evaluations, s.seconds) for s in saved.steps]

    def write(self, steps: list[Step], mixtures: Mixtures | None) -> None:
        rows = [step.scored._asdict() | {"evaluations": step.evaluations, "seconds": step.seconds} for step in steps]
        content = {"version": self.version, "run": self._run, "steps": rows}
        content |= {"mixtures": mixtures.model_dump()} if mixtures else {}
        write_json(self.path, FORMAT.header | content, overwrite=True)
