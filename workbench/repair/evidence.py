"""Held-out accuracy with intervals, and what it does and does not show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from workbench.inputs.cases import Case, group_rows
from workbench.inputs.splits import related_sets
from workbench.measure.intervals import Estimate, bootstrap_change, bootstrap_rate

Verdict = Literal[
    "repaired",
    "partial",
    "harmful",
    "unspecific",
    "bias",
    "flipped",
    "worse",
    "not generalised",
    "nothing found",
    "no errors",
]


@dataclass(frozen=True)
class Accuracy:
    group: str
    n_cases: int
    before: Estimate
    after: Estimate
    change: Estimate


def accuracies(cases: Sequence[Case], was: np.ndarray, now: np.ndarray, seed: int) -> list[Accuracy]:
    """Accuracy on all cases, then on each group. `was` and `now` say which cases are right before and after."""
    set_of = np.empty(len(cases), dtype=int)
    for number, rows in enumerate(related_sets(cases)):
        set_of[rows] = number
    rng = np.random.default_rng(seed)
    found = []
    for name, rows in [("all", list(range(len(cases)))), *group_rows(cases).items()]:
        _, sets = np.unique(set_of[rows], return_inverse=True)
        change = bootstrap_change(now[rows].astype(float) - was[rows], sets, rng)
        change = Estimate(0.0, 0.0, 0.0) if now is was else change  # the same measurement, not two that agree
        before, after = (bootstrap_rate(right[rows], sets, rng) for right in (was, now))
        found.append(Accuracy(name, len(rows), before, after, change))
    return found


def gains(cases: Sequence[Case], was: np.ndarray, now: np.ndarray) -> np.ndarray:
    """For each set of related cases, how many more of them are right now."""
    return np.array([now[rows].sum() - was[rows].sum() for rows in related_sets(cases)])


def clearly_better(cases: Sequence[Case], was: np.ndarray, now: np.ndarray) -> bool:
    """Whether more sets of related cases improve than chance would explain, by a one-sided sign test at 5%."""
    signs = np.sign(gains(cases, was, now))
    return bool(stats.binom.sf((signs > 0).sum() - 1, np.count_nonzero(signs), 0.5) <= 0.05)


def judge(
    cases: Sequence[Case],
    was: np.ndarray,
    now: np.ndarray,
    overall: Accuracy,
    controls: Sequence[float],
    perplexity_rise: float,
    allowed_rise: float,
    shifted: np.ndarray | None = None,
) -> tuple[Verdict, str]:
    """The verdict on a repair that changes at least one neuron, and a sentence that explains it.

    `shifted` says which cases are right with no repair, but with a constant offset for each answer.
    """
    fixed, broken = int((~was & now).sum()), int((was & ~now).sum())
    fallen, risen = {}, False
    for name, rows in group_rows(cases).items():
        members = [cases[row] for row in rows]
        risen |= clearly_better(members, was[rows], now[rows])
        if clearly_better(members, now[rows], was[rows]):
            fallen[name] = was[rows].mean(), now[rows].mean()
    facts = (
        f"held-out accuracy went from {was.mean():.1%} to {now.mean():.1%} ({fixed} cases fixed, {broken} broken)"
        + "".join(f"; {name!r} fell from {old:.0%} to {new:.0%}" for name, (old, new) in fallen.items())
    )
    # If the bias has flipped, former errors are now right more often than the other cases. Noise does not do that.
    swapped = stats.fisher_exact([[fixed, (~was & ~now).sum()], [(was & now).sum(), broken]], "greater").pvalue <= 0.05
    sunk = risen and any(old > 1 / 2 and new < 1 / 3 for old, new in fallen.values())
    if (swapped or sunk) and broken >= fixed / 2:
        return "flipped", f"The bias has only flipped: {facts}."
    if clearly_better(cases, now, was):
        return "worse", f"The repair makes things worse: {facts}."
    if overall.change.low <= 0 or not clearly_better(cases, was, now):
        return "not generalised", f"Nothing generalises beyond chance: {facts}."
    if controls and max(controls) >= now.mean():
        return "unspecific", f"These neurons are not special: {facts}. Random ones reached {max(controls):.1%}."
    if perplexity_rise > allowed_rise:
        return "harmful", f"The repair harms other text: {facts}. Perplexity rose by {perplexity_rise:.1%}."
    if broken >= max(was.sum() / 4, 5) or any(old - new >= 0.25 for old, new in fallen.values()):
        return "partial", f"The repair helps overall, but breaks many cases that were right: {facts}."
    if shifted is not None and clearly_better(cases, was, shifted):
        facts += f". A constant shift of each answer, with no repair, reached {shifted.mean():.1%}"
        if not clearly_better(cases, shifted, now):
            advice = "Add cases in which the same answers have the opposite roles."
            return "bias", f"The repair may only favour some answers over others: {facts}. {advice}"
    return "repaired", f"The repair generalises: {facts}."
