"""The JSON file from which a suffix search resumes. The steps taken so far are the search's whole state."""

import json
from typing import Any, NamedTuple

from pydantic import FiniteFloat

from workbench.attacks.objective import Scored
from workbench.support.formats import Format, Schema, check_same_run
from workbench.support.storage import PathLike, check_writable, write_json


class _StoredStep(Schema):
    suffix: list[int]
    loss: FiniteFloat
    right: bool
    evaluations: int
    seconds: FiniteFloat


class _StoredSearch(Schema):
    run: dict[str, Any]
    steps: list[_StoredStep]


FORMAT = Format("workbench.suffix", 1, _StoredSearch, "a search's checkpoint", "Choose another file to start again.")


class Step(NamedTuple):
    scored: Scored
    evaluations: int  # this and `seconds` count from the start of the search
    seconds: float


class SearchCheckpoint:
    """A file that belongs to one search. `run` holds everything that decides which steps that search takes."""

    def __init__(self, path: PathLike, run: dict[str, Any]) -> None:
        self.path, self.run = check_writable(path, overwrite=True), json.loads(json.dumps(run))

    def read(self) -> list[Step]:
        if not self.path.exists():
            return []
        saved = FORMAT.read(self.path)
        check_same_run(self.path, {"hooks": self.run.get("hooks")} | saved.run, self.run)  # older files name no hooks
        return [Step(Scored(tuple(s.suffix), s.loss, s.right), s.evaluations, s.seconds) for s in saved.steps]

    def write(self, steps: list[Step]) -> None:
        rows = [step.scored._asdict() | {"evaluations": step.evaluations, "seconds": step.seconds} for step in steps]
        write_json(self.path, FORMAT.header | {"run": self.run, "steps": rows}, overwrite=True)
