"""The JSON file from which a suffix search resumes. Its state is the steps so far, and any mixtures."""

import json
from collections.abc import Collection
from typing import Any, NamedTuple

from pydantic import FiniteFloat

from workbench import Model, WorkbenchError
from workbench.studies.attacks.objective import Scored
from workbench.studies.attacks.relaxation import Mixtures
from workbench.toolkit import (
    Format,
    PathLike,
    Schema,
    check_same_run,
    check_writable,
    edits_in,
    fingerprint,
    write_json,
)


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


_FORMAT = Format(
    name="workbench.suffix",
    version=2,
    schema=_StoredSearch,
    what="a search's checkpoint",
    fix="Choose another file to start again.",
    older=(1,),
)


class Step(NamedTuple):
    """Where a step of the search ended. `evaluations` and `seconds` count from the start of the search."""

    scored: Scored
    evaluations: int
    seconds: float


def describe_models(models: Collection[Model]) -> dict[str, object]:
    """The part of a run's description that says which models it searches, and under which edits."""
    hooks = []
    for model in models:
        for site, hook in edits_in(model.hf):
            hooks.append((site, repr(getattr(hook, "args", ""))))
    return {"weights": [fingerprint(model) for model in models], "hooks": hooks}


class SearchCheckpoint:
    """A file that belongs to one search. `mode`, `first` and `mixtures` are what it held when it was opened."""

    def __init__(self, path: PathLike) -> None:
        self.path = check_writable(path, overwrite=True)
        self._stored = _FORMAT.read(self.path) if self.path.exists() else None
        self.mode: str | None = None
        self.first: tuple[int, ...] = ()
        self.mixtures: Mixtures | None = None
        if self._stored is not None:
            self.mode = self._stored.run.get("mode")
            self.mixtures = self._stored.mixtures
            if self._stored.steps:
                self.first = tuple(self._stored.steps[0].suffix)

    def read(self, run: dict[str, Any], banned_words: list[str] | None = None) -> list[Step]:
        """The steps so far. `run` holds everything that decides which steps the search takes, and must be the file's.

        A file of version 1 lists only the ban's whole words, so it is compared with `banned_words`.
        """
        self._run = json.loads(json.dumps(run))  # tuples become lists, as in the file
        if self._stored is None:
            return []
        absent_from_older_files = {"hooks": self._run.get("hooks"), "max_perplexity": None}
        expected = self._run
        if self._stored.version == 1:
            expected = expected | {"ban": banned_words}
        check_same_run(self.path, absent_from_older_files | self._stored.run, expected)

        steps = []
        for step in self._stored.steps:
            scored = Scored(tuple(step.suffix), step.loss, step.right)
            steps.append(Step(scored, step.evaluations, step.seconds))
        return steps

    def write(self, steps: list[Step], mixtures: Mixtures | None) -> None:
        """Replaces the file, in today's version, for the run that was given to `read`."""
        rows = [step.scored._asdict() | {"evaluations": step.evaluations, "seconds": step.seconds} for step in steps]
        content = _FORMAT.header | {"run": self._run, "steps": rows}
        if mixtures is not None:
            content["mixtures"] = mixtures.model_dump()
        write_json(self.path, content, overwrite=True)

    def damaged(self, problem: str) -> WorkbenchError:
        return _FORMAT.damaged(self.path, problem)
