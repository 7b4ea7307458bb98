"""The audit's memory: a log of experiments that only grows.

In a folder, `audit.json` identifies the two models, and each entry and each repair is a file that is written once.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

import pandas as pd
from pydantic import FiniteFloat, TypeAdapter, ValidationError

from workbench import Finding, Repair, WorkbenchError
from workbench.toolkit import (
    Estimate,
    Format,
    PathLike,
    Schema,
    as_path,
    atomic_write,
    check_count,
    naming,
    write_json,
)

Experiment = Literal["diff", "retest", "influence", "replant", "undo", "recheck", "ablate"]
_DECAY = 0.9  # of an entry's recency, with each later one


@dataclass(frozen=True)
class Call:
    """All that an experiment's outcome depends on, besides the two models."""

    experiment: Experiment
    seed: int
    finding: int | None = None  # its place among the diff's findings
    method: str | None = None  # that ranked the rows
    examples: str | None = None  # a hash of them, if it uses any
    steps: int | None = None  # of a repair's training

    def __str__(self) -> str:
        details = [] if self.finding is None else [f"finding {self.finding + 1}"]
        if self.method:
            details.append(f"rows by {self.method}")
        if self.steps:
            details.append(f"{self.steps} steps")
        return f"{self.experiment}({', '.join(details)})"


@dataclass(frozen=True)
class Outcome:
    """What an experiment showed. One that only proposes something has no effect or p-value."""

    summary: str
    models: list[str]
    prompts: list[str] = field(default_factory=list)  # of its cases
    effect: Estimate | None = None  # a share, as the summary says
    p_value: FiniteFloat | None = None
    large_enough: bool = True  # whether the effect would support a claim, if it is no accident
    findings: list[Finding] = field(default_factory=list)
    rows: list[int] = field(default_factory=list)
    neurons: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    number: int  # from 1
    call: Call
    seconds: FiniteFloat
    outcome: Outcome

    def __repr__(self) -> str:
        return f"[{self.number}] {self.call}, {self.seconds:.0f} s: {self.outcome.summary}"


class Identity(NamedTuple):
    name: str
    fingerprint: str


class _Header(Schema):
    before: str
    after: str
    fingerprints: list[str]


class _StoredEntry(Schema):
    entry: dict[str, Any]


_LOG = Format("workbench.audit", 1, _Header, "an audit's log", "Give the folder of an audit, or a new or empty one.")
_ENTRY = Format(
    "workbench.audit-entry",
    1,
    _StoredEntry,
    "an entry of an audit's log",
    "Move this file out of its folder. The audit will repeat that one experiment, and keep the others.",
)
_ENTRIES = TypeAdapter(Entry)
_HEADER = "audit.json"


class Log:
    """The experiments on two models, in the order in which they were made. It can be counted and iterated."""

    def __init__(self, before: Identity, after: Identity, folder: PathLike | None = None) -> None:
        self.entries: list[Entry] = []
        self.folder = None if folder is None else as_path(folder)
        self._repairs: dict[int, Repair] = {}
        if self.folder is not None:
            _open(self.folder, before, after)
            self.entries = sorted(map(_read_entry, self.folder.glob("entry-*.json")), key=lambda entry: entry.number)

    def __iter__(self) -> Iterator[Entry]:
        return iter(self.entries)

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, place: int) -> Entry:
        return self.entries[place]

    def __repr__(self) -> str:
        return "\n".join(map(repr, self.entries))

    @property
    def last_number(self) -> int:
        return self.entries[-1].number if self.entries else 0

    def find(self, call: Call) -> Entry | None:
        return next((entry for entry in self.entries if entry.call == call), None)

    def append(self, call: Call, seconds: float, outcome: Outcome, repair: Repair | None = None) -> Entry:
        number = self.last_number + 1
        while self.folder is not None and self.repair_file(number).exists():  # left by a run that was killed
            number += 1
        entry = Entry(number, call, seconds, outcome)
        if self.folder is not None:
            if repair is not None:
                repair.save(self.repair_file(number))
            stored = _ENTRY.header | {"entry": _ENTRIES.dump_python(entry, mode="json")}
            write_json(self.folder / f"entry-{number:04}.json", stored, indent=1)
        if repair is not None:
            self._repairs[number] = repair
        self.entries.append(entry)
        return entry

    def repair_of(self, entry: Entry) -> Repair:
        if entry.number not in self._repairs:
            with naming(
                f"The repair of entry {entry.number}, which is trained again if you move that entry's file out"
            ):
                self._repairs[entry.number] = Repair.load(self.repair_file(entry.number))
        return self._repairs[entry.number]

    def recall(self, query: str, k: int = 3) -> list[Entry]:
        """The `k` entries with the highest sum of relevance, importance and recency, as in Park et al., 2023.

        Relevance is the share of the query's words that an entry holds, and counts three times. Importance is the
        size of its effect.
        """
        wanted = _words(query)

        def score(age: int, entry: Entry) -> float:
            relevance = len(wanted & _words(f"{entry.call} {entry.outcome.summary}")) / max(len(wanted), 1)
            importance = min(abs(entry.outcome.effect.value), 1) if entry.outcome.effect else 0
            return 3 * relevance + importance / 2 + _DECAY**age / 2

        ranked = sorted(enumerate(reversed(self.entries)), key=lambda aged: -score(*aged))
        return [entry for _, entry in ranked[: check_count("k", k)]]

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for entry in self.entries:
            outcome = entry.outcome
            effect = outcome.effect or (None, None, None)
            rows.append([entry.number, str(entry.call), *effect, outcome.p_value, entry.seconds, outcome.summary])
        return pd.DataFrame(rows, columns=["entry", "call", "effect", "low", "high", "p_value", "seconds", "summary"])

    def to_list(self) -> list[dict[str, Any]]:
        return [_ENTRIES.dump_python(entry, mode="json", exclude={"outcome": {"findings"}}) for entry in self.entries]

    def repair_file(self, number: int) -> Path:
        assert self.folder is not None
        return self.folder / f"repair-{number:04}.json"


def _open(folder: Path, before: Identity, after: Identity) -> None:
    """Starts a log in a new or empty folder, or checks that the one there is of these models."""
    fingerprints = [before.fingerprint, after.fingerprint]
    if not folder.exists() or (folder.is_dir() and not any(folder.iterdir())):
        with atomic_write(folder, folder=True) as draft:
            draft.mkdir()
            header = {"before": before.name, "after": after.name, "fingerprints": fingerprints}
            write_json(draft / _HEADER, _LOG.header | header)
    stored = _LOG.read_in(folder, _HEADER)
    if stored.fingerprints != fingerprints:
        raise WorkbenchError(
            f"{folder} holds the log of other models, {stored.before} and {stored.after}, or of these in another "
            "order, dtype or chat template. Give those models, or another folder."
        )


def _read_entry(path: Path) -> Entry:
    try:
        return _ENTRIES.validate_python(_ENTRY.read(path).entry)
    except ValidationError as error:
        first = error.errors()[0]
        raise _ENTRY.damaged(path, f"at {'.'.join(map(str, first['loc']))}: {first['msg']}") from error
    except WorkbenchError as error:
        if _ENTRY.fix in str(error) or "Upgrade" in str(error):
            raise
        raise WorkbenchError(f"{error} {_ENTRY.fix}") from error


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))
