"""Rerunning a report from its manifest, and saying what is no longer the same."""

import os
from contextlib import suppress
from dataclasses import asdict, dataclass
from itertools import count
from pathlib import Path
from typing import Any

from workbench.reports import manifest, notebooks
from workbench.reports.results import OWN, as_in_version_1, differences
from workbench.reports.running import run
from workbench.support.errors import WorkbenchError
from workbench.support.storage import as_path

_SHOWN = 3  # differences in one result


@dataclass(frozen=True)
class Verification:
    matched: list[str]
    drifted: dict[str, list[str]]  # the places where each differs
    changed: list[str]  # code, models and input files
    environment: list[str]  # packages and hardware, which may differ in a verified report
    tolerance: float
    rerun: str
    notebook: str  # the one that ran
    folder: str  # where it ran
    notes: list[str]

    @property
    def verified(self) -> bool:
        return bool(self.matched) and not self.drifted and not self.changed

    def to_dict(self) -> dict[str, Any]:
        return {"verified": self.verified, **asdict(self)}

    def __str__(self) -> str:
        total = len(self.matched) + len(self.drifted)
        verdict = "Verified" if self.verified else "NOT verified"
        lines = [f"{verdict}: {len(self.matched)} of {total} results match within {self.tolerance:g}."]
        if not total:
            lines.append(f"The notebook keeps no result in a variable, and has no dict called {OWN}.")
        drifts = [
            f"{name}, in {len(places)} places: {'; '.join(places[:_SHOWN])}" for name, places in self.drifted.items()
        ]
        for title, entries in (
            ("Match", [", ".join(self.matched)] if self.matched else []),
            ("Drifted", drifts),
            ("Changed inputs", self.changed),
            ("Changed environment", self.environment),
        ):
            lines += [f"{title}:", *(f"  {entry}" for entry in entries)] if entries else []
        ran = f"It ran {self.notebook} in {self.folder}, and the rerun is in {self.rerun}."
        return "\n".join([*lines, *self.notes, ran])


def verify(report: Path, out: Path | None, tolerance: float | None) -> Verification:
    """Caches are off, or the rerun would only read back what the first run stored."""
    old, expected = manifest.load(report)
    out = (
        as_path(out) if out else next(path for number in count(1) if not (path := report / f"rerun-{number}").exists())
    )
    tolerance = old["tolerance"] if tolerance is None else tolerance
    pins = {name: facts["revision"] for name, facts in old["models"].items() if facts.get("revision")}
    folder, notebook = _project(report, old), report / manifest.NOTEBOOK
    run(notebook, old["given"], out, tolerance=tolerance, cache=False, folder=folder, pins=pins)
    new, found = manifest.load(out)
    notes = _about_source(old["notebook"], folder)
    if old["version"] == 1:
        found = as_in_version_1(expected, found)
        notes.append(
            "This report's format kept only summaries of large arrays and comparisons. Verify the rerun for all."
        )
    places = {
        name: list(differences(expected.get(name, "(absent)"), found.get(name, "(absent)"), tolerance))
        for name in expected | found
    }

    def changes(*sections: str) -> list[str]:
        return [line for key in sections for line in differences(old[key], new[key], 0, key)]

    code = ["the notebook's code was edited"] * (old["notebook"].get("sha256") != new["notebook"]["sha256"])
    return Verification(
        [name for name, own in places.items() if not own],
        {name: own for name, own in places.items() if own},
        code + changes("models", "inputs"),
        changes("packages", "hardware"),
        tolerance,
        str(out),
        str(notebook),
        str(folder),
        notes,
    )


def _project(report: Path, record: dict[str, Any]) -> Path:
    """The current folder. If that holds none of the report's inputs, the project around the report may."""
    names = [*record["inputs"], *record["models"], record["notebook"].get("path", manifest.NOTEBOOK)]
    around = (report / (record["folder"] or Path.cwd())).resolve()
    folders = [Path.cwd(), around] if report.resolve().is_relative_to(around) else []
    for folder in folders:
        if any(os.path.exists(folder / name) for name in names):  # noqa: PTH110 (not every name is a path)
            return folder
    return Path.cwd()


def _about_source(stored: dict[str, Any], folder: Path) -> list[str]:
    source = folder / stored.get("path", stored.get("name", ""))
    with suppress(WorkbenchError):
        if manifest.code_hash(notebooks.read(source)) != stored.get("sha256"):
            return [f"The code of {source.name} has changed since the report was made. The report's own copy ran."]
    return []
