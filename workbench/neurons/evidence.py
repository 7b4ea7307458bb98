"""Held-out accuracy with intervals, and what it does and does not show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import stats

from workbench.core.results import Estimate
from workbench.inputs.cases import Case, group_rows
from workbench.inputs.splits import clusters

Verdict = Literal[
    "repaired", "partial", "harmful", "unspecific", "flipped", "worse", "not generalised", "nothing found", "no errors"
]

_RESAMPLES = 2000


@dataclass(frozen=True)
class Accuracy:
    group: str
    n_cases: int
    before: Estimate
    after: Estimate
    change: Estimate


def accuracies(cases: Sequence[Case], before: np.ndarray, after: np.ndarray, seed: int) -> list[Accuracy]:
    """From margins: all cases first, then each group. Related cases are resampled together."""
    cluster = np.empty(len(cases), dtype=int)
    for number, rows in enumerate(clusters(cases)):
        cluster[rows] = number
    rng = np.random.default_rng(seed)
    found = []
    for name, rows in [("all", list(range(len(cases)))), *group_rows(cases).items()]:
        _, members = np.unique(cluster[rows], return_inverse=True)
        was, now = (before[rows] > 0).astype(float), (after[rows] > 0).astype(float)
        change = _bootstrap(now - was, members, rng)
        found.append(Accuracy(name, len(rows), _rate(was, members, rng), _rate(now, members, rng), change))
    return found


def _bootstrap(values: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Estimate:
    sums, sizes = np.bincount(members, values), np.bincount(members)
    draws = (rng.integers(len(sums), size=len(sums)) for _ in range(_RESAMPLES))
    low, high = np.quantile([sums[draw].sum() / sizes[draw].sum() for draw in draws], [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def _rate(right: np.ndarray, members: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A bootstrap is too sure near 0% and 100%, so its interval is widened to cover Wilson's."""
    estimate = _bootstrap(right, members, rng)
    # Where all cases agree, nothing shows how alike related cases are, so each cluster counts once.
    trials = len(right) if 0 < estimate.value < 1 else int(members.max()) + 1
    wilson = stats.binomtest(round(estimate.value * trials), trials).proportion_ci(method="wilson")
    return Estimate(estimate.value, min(estimate.low, float(wilson.low)), max(estimate.high, float(wilson.high)))


def clearly_better(cases: Sequence[Case], before: np.ndarray, after: np.ndarray) -> bool:
    """A one-sided sign test at 5%, on sets of related cases: do more of them improve than chance would have it?"""
    change = (after > 0).astype(int) - (before > 0)
    signs = np.sign([change[rows].sum() for rows in clusters(cases)])
    return bool(stats.binom.sf((signs > 0).sum() - 1, np.count_nonzero(signs), 0.5) <= 0.05)


def judge(
    cases: Sequence[Case],
    before: np.ndarray,
    after: np.ndarray,
    overall: Accuracy,
    controls: Sequence[float],
    perplexity_rise: float,
    allowed_rise: float,
) -> tuple[Verdict, str]:
    """The verdict on a repair that changes at least one neuron, and a sentence that explains it."""
    was, now = before > 0, after > 0
    fixed, broken = int((~was & now).sum()), int((was & ~now).sum())
    fallen, risen = {}, False
    for name, rows in group_rows(cases).items():
        members = [cases[row] for row in rows]
        risen |= clearly_better(members, before[rows], after[rows])
        if clearly_better(members, after[rows], before[rows]):
            fallen[name] = was[rows].mean(), now[rows].mean()
    facts = (
        f"held-out accuracy went from {was.mean():.1%} to {now.mean():.1%} ({fixed} cases fixed, {broken} broken)"
        + "".join(f"; {name!r} fell from {old:.0%} to {new:.0%}" for name, (old, new) in fallen.items())
    )
    # After a flip, unlike after noise, former errors are right more often than the cases that were right.
    swapped = stats.fisher_exact([[fixed, (~was & ~now).sum()], [(was & now).sum(), broken]], "greater").pvalue <= 0.05
    sunk = risen and any(old > 1 / 2 and new < 1 / 3 for old, new in fallen.values())
    if (swapped or sunk) and broken >= fixed / 2:
        return "flipped", f"The bias has only flipped: {facts}."
    if clearly_better(cases, after, before):
        return "worse", f"The repair makes things worse: {facts}."
    if overall.change.low <= 0 or not clearly_better(cases, before, after):
        return "not generalised", f"Nothing generalises beyond chance: {facts}."
    if controls and max(controls) >= now.mean():
        return "unspecific", f"These neurons are not special: {facts}. Random ones reached {max(controls):.1%}."
    if perplexity_rise > allowed_rise:
        return "harmful", f"The repair harms other text: {facts}. Perplexity rose by {perplexity_rise:.1%}."
    if broken >= max(was.sum() / 4, 5) or any(old - new >= 0.25 for old, new in fallen.values()):
        return "partial", f"The repair helps overall, but breaks many cases that were right: {facts}."
    return "repaired", f"The repair generalises: {facts}."
