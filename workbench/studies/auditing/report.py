"""What `wb.audit` returns."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from workbench import Finding, Repair
from workbench.studies.auditing.claims import Claim, Verdict
from workbench.studies.auditing.experiments import Lab
from workbench.studies.auditing.log import Call, Entry, Log
from workbench.toolkit import ListResult

_WIDTH = 110
_ROWS_SHOWN = 8


@dataclass(frozen=True, repr=False, kw_only=True)
class AuditedFinding(Finding):
    """A `Finding`, with what the audit made of it.

    Attributes:
        verdict: "confirmed" if it repeated on new prompts, "refuted" if not, and "open" if that was not tested.
        examples: The rows at fault, from 0, the most responsible first. Empty unless the first eight teach it.
        repair: A `Repair` that passed both its tests, or None. Nothing is repaired until you apply it.
        claims: Each has its `.text`, what it is `.about`, a `.verdict`, and entries of the log as its `.evidence`.
    """

    verdict: Verdict
    examples: list[int]
    repair: Repair | None = field(compare=False)
    claims: list[Claim] = field(compare=False)

    def __repr__(self) -> str:
        lines = []
        for claim in self.claims:
            is_main = claim.about == "behaviour"
            text = f"{claim.text}: {claim.verdict}."
            if claim.about == "rows" and claim.verdict == "confirmed":
                text += f" The first are {', '.join(map(str, self.examples[:_ROWS_SHOWN]))}."
            lines.append(text if is_main else f"   {text}")
            for entry in claim.evidence:
                cited = f"[{entry.number}] {entry.outcome.summary}"
                lines.append(textwrap.fill(cited, _WIDTH, initial_indent=" " * 6, subsequent_indent=" " * 8))
        return "\n".join(lines)


@dataclass(frozen=True, repr=False)
class Audit(ListResult[AuditedFinding]):
    """What `wb.audit` found. It can be counted and iterated, as its findings.

    Attributes:
        findings: Those of the diff, each an `AuditedFinding`.
        log: The experiments. Each has a `.number`, its `.call`, its cost in `.seconds`, and an `.outcome` with its
            `.summary`, `.models`, `.prompts`, `.effect` and `.p_value`. `log.recall("words")` finds those on a subject.
        failures: Why any experiment could not be made.
        finished: Whether no claim is left that more time could test.
        interrupted: Whether Ctrl-C ended it.
    """

    before: str
    after: str
    findings: list[AuditedFinding]
    log: Log = field(compare=False)
    failures: list[str]
    diff_summary: str
    needed: float | None = field(compare=False)  # the seconds that the cheapest open experiment should take
    interrupted: bool
    _items = "findings"
    _derived = ("finished",)

    @property
    def finished(self) -> bool:
        return self.needed is None and not self.interrupted

    def to_frame(self) -> pd.DataFrame:
        """A row for each claim."""
        rows = []
        for number, finding in enumerate(self.findings, 1):
            for claim in finding.claims:
                entries = ", ".join(str(entry.number) for entry in claim.evidence)
                rows.append([number, claim.about, claim.text, claim.verdict, entries])
        return pd.DataFrame(rows, columns=["finding", "about", "claim", "verdict", "entries"])

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"claims": self.to_frame().to_dict("records"), "log": self.log.to_list()}

    def __repr__(self) -> str:
        n_confirmed = sum(finding.verdict == "confirmed" for finding in self.findings)
        n_repairs = sum(finding.repair is not None for finding in self.findings)
        lines = [
            f"Audit of {self.after}, against {self.before}",
            f"{n_confirmed} of {len(self)} findings confirmed, and {n_repairs} with a tested repair, which is not "
            "applied. Numbers in brackets are entries of the log.",
            self.diff_summary,
        ]
        lines += [f"{number}. {finding!r}" for number, finding in enumerate(self.findings, 1)]
        lines += self.failures
        if self.interrupted:
            lines.append("Ctrl-C ended the audit, so this report is partial.")
        elif self.needed is not None:
            lines.append(
                f"The budget ran out, so this is partial. The next experiment needs about {self.needed:.0f} s."
            )
        if not self.finished:
            lines.append("Run it again to go on." if self.log.folder else "With a folder, it could have gone on later.")
        lines.append("What the diff did not find was not audited, so this does not prove the model clean.")
        return "\n".join(lines)


def make_report(
    lab: Lab,
    entries: Sequence[Entry],
    claims: Sequence[Claim],
    failures: Mapping[Call, str],
    needed: float | None,
    interrupted: bool,
) -> Audit:
    findings = []
    for number, finding in enumerate(entries[0].outcome.findings if entries else []):
        own = [claim for claim in claims if claim.finding == number]
        confirmed = {claim.about: claim.evidence for claim in reversed(own) if claim.verdict == "confirmed"}
        rows = confirmed["rows"][0].outcome.rows if "rows" in confirmed else []
        repair = None
        if "repair" in confirmed:
            evidence = " ".join(entry.outcome.summary for entry in confirmed["repair"])
            repair = replace(lab.log.repair_of(confirmed["repair"][0]), evidence=evidence)
        shown = _without_untried_rivals(own)
        findings.append(
            AuditedFinding(**vars(finding), verdict=own[0].verdict, examples=rows, repair=repair, claims=shown)
        )
    summary = f"[{entries[0].number}] {entries[0].outcome.summary}" if entries else "The diff did not finish."
    reasons = [f"{call} could not be made: {reason}" for call, reason in failures.items()]
    return Audit(lab.before.name, lab.after.name, findings, lab.log, reasons, summary, needed, interrupted)


def _without_untried_rivals(claims: Sequence[Claim]) -> list[Claim]:
    """Of the claims about one thing that nothing has tested yet, the first stands for all."""
    shown: list[Claim] = []
    for claim in claims:
        if claim.evidence or not any(other.about == claim.about and other.verdict == "open" for other in shown):
            shown.append(claim)
    return shown
