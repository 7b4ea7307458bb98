"""Rerunning a report from its manifest, and saying what is no longer the same."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from workbench.reports import manifest, notebooks
from workbench.reports.comparing import ABSENT, as_in_version_1, differences
from workbench.reports.results import KEY_RESULTS
from workbench.reports.running import make_report
from workbench.support.errors import WorkbenchError
from workbench.support.storage import as_path

_SHOWN = 3  # differences in one result


@dataclass(frozen=True)
class Verification:
    """How a rerun compares with its report."""

    matched: list[str]  # the names of results
    drifted: dict[str, list[str]]  # for each other result, the places where it differs
    changed: list[str]  # code, models and input files
    environment: list[str]  # packages and hardware, which may differ in a verified report
    tolerance: float
    rerun: str  # the folder that it was written into
    notebook: str  # the one that ran
    folder: str  # where it ran
    notes: list[str]

    @property
    def verified(self) -> bool:
        return bool(self.matched) and not self.drifted and not self.changed

    def to_dict(self) -> dict[str, Any]:
        return {"verified": self.verified, **asdict(self)}

    def __str__(self) -> str:
        n_results = len(self.matched) + len(self.drifted)
        verdict = "Verified" if self.verified else "NOT verified"
        lines = [f"{verdict}: {len(self.matched)} of {n_results} results match within {self.tolerance:g}."]
        if not n_results:
            lines.append(f"The notebook keeps no result in a variable, and has no dict called {KEY_RESULTS}.")
        drifts = []
        for name, places in self.drifted.items():
            drifts.append(f"{name}, in {len(places)} places: {'; '.join(places[:_SHOWN])}")
        sections = {
            "Match": [", ".join(self.matched)] if self.matched else [],
            "Drifted": drifts,
            "Changed inputs": self.changed,
            "Changed environment": self.environment,
        }
        for title, entries in sections.items():
            if entries:
                lines.append(f"{title}:")
                lines += [f"  {entry}" for entry in entries]
        lines += self.notes
        lines.append(f"It ran {self.notebook} in {self.folder}, and the rerun is in {self.rerun}.")
        return "\n".join(lines)


def verify(report: Path, out: Path | None, tolerance: float | None) -> Verification:
    """Runs a report's notebook again into `out`, with the models at their recorded commits, and compares the two."""
    old, old_results = manifest.load(report)
    out = as_path(out) if out else _next_rerun_folder(report)
    if tolerance is None:
        tolerance = old["tolerance"]
    pins = {name: facts["revision"] for name, facts in old["models"].items() if facts.get("revision")}
    folder = _project_folder(report, old)
    notebook = report / manifest.NOTEBOOK
    # Caches are off, or the rerun would only read back what the first run stored.
    make_report(notebook, old["given"], out, tolerance=tolerance, cache=False, folder=folder, pins=pins)
    new, new_results = manifest.load(out)

    notes = _notes_on_source(old["notebook"], folder)
    if old["version"] == 1:
        new_results = as_in_version_1(old_results, new_results)
        notes.append(
            "This report's format kept only summaries of large arrays and comparisons. Verify the rerun for all."
        )
    matched = []
    drifted = {}
    for name in old_results | new_results:
        places = list(differences(old_results.get(name, ABSENT), new_results.get(name, ABSENT), tolerance))
        if places:
            drifted[name] = places
        else:
            matched.append(name)
    changed = []
    if old["notebook"].get("sha256") != new["notebook"]["sha256"]:
        changed.append("the notebook's code was edited")
    changed += _changes(old, new, "models") + _changes(old, new, "inputs")
    return Verification(
        matched=matched,
        drifted=drifted,
        changed=changed,
        environment=_changes(old, new, "packages") + _changes(old, new, "hardware"),
        tolerance=tolerance,
        rerun=str(out),
        notebook=str(notebook),
        folder=str(folder),
        notes=notes,
    )


def _changes(old: dict[str, Any], new: dict[str, Any], section: str) -> list[str]:
    """The differences in one section of two manifests."""
    return list(differences(old[section], new[section], tolerance=0, path=section))


def _next_rerun_folder(report: Path) -> Path:
    number = 1
    while (report / f"rerun-{number}").exists():
        number += 1
    return report / f"rerun-{number}"


def _project_folder(report: Path, record: dict[str, Any]) -> Path:
    """The current folder. If that holds none of the report's inputs, the project around the report may."""
    names = [*record["inputs"], *record["models"], record["notebook"].get("path", manifest.NOTEBOOK)]

    def holds_an_input(folder: Path) -> bool:
        return any(os.path.exists(folder / name) for name in names)  # noqa: PTH110 (not every name is a path)

    if record["folder"] and not holds_an_input(Path.cwd()):
        around: Path = (report / record["folder"]).resolve()
        if report.resolve().is_relative_to(around) and holds_an_input(around):
            return around
    return Path.cwd()


def _notes_on_source(recorded: dict[str, Any], folder: Path) -> list[str]:
    """A note if the notebook that the report was made from is still there, and has been edited."""
    source = folder / recorded.get("path", recorded.get("name", ""))
    with suppress(WorkbenchError):
        if manifest.code_hash(notebooks.read(source)) != recorded.get("sha256"):
            return [f"The code of {source.name} has changed since the report was made. The report's own copy ran."]
    return []
