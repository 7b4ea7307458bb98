"""The steps of a search so far, which are all its state, and the JSON file that they are resumed from."""

import json
from typing import Any, NamedTuple

from workbench.attacks.objective import Scored
from workbench.core.storage import PathLike, check_writable, writing
from workbench.errors import WorkbenchError, check_version
from workbench.inputs.files import parse_json, read_file

FORMAT, VERSION = "workbench.suffix", 1


class Step(NamedTuple):
    scored: Scored
    evaluations: int  # since the start, as are the seconds
    seconds: float


class Trail:
    """A file that belongs to one search. `run` holds everything that decides which steps that search takes."""

    def __init__(self, path: PathLike, run: dict[str, Any]) -> None:
        self.path, self.run = check_writable(path, overwrite=True), json.loads(json.dumps(run))

    def read(self) -> list[Step]:
        if not self.path.exists():
            return []
        try:
            saved = parse_json(read_file(self.path), str(self.path))
            if saved["format"] != FORMAT:
                raise self.damaged()
            check_version(self.path, saved["version"], VERSION)
            if changed := [name for name, value in self.run.items() if saved["run"][name] != value]:
                raise WorkbenchError(
                    f"{self.path} holds a search that differs in: {', '.join(changed)}. "
                    "Repeat that search's arguments to resume it, or choose another file."
                )
            return [_step(**step) for step in saved["steps"]]
        except WorkbenchError:
            raise
        except (KeyError, TypeError, ValueError, OverflowError) as error:
            raise self.damaged() from error

    def damaged(self) -> WorkbenchError:
        return WorkbenchError(f"{self.path} is damaged, or is no checkpoint. Choose another file to start again.")

    def write(self, steps: list[Step]) -> None:
        rows = [step.scored._asdict() | {"evaluations": step.evaluations, "seconds": step.seconds} for step in steps]
        with writing(self.path, overwrite=True) as draft:
            draft.write_text(json.dumps({"format": FORMAT, "version": VERSION, "run": self.run, "steps": rows}))


def _step(suffix: list[int], loss: float, right: bool, evaluations: int, seconds: float) -> Step:
    scored = Scored(tuple(map(int, suffix)), float(loss), bool(right))
    return Step(scored, int(evaluations), float(seconds))
