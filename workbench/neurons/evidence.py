"""Held-out accuracy with intervals, and what it does and does not show."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from workbench.inputs.cases import Case, group_rows
from workbench.inputs.splits import clusters

Verdict = Literal["repaired", "flipped", "harmful", "unspecific", "not generalised", "nothing found", "no errors"]

_RESAMPLES = 2000


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} [{self.low:.0%}, {self.high:.0%}]"


@dataclass(frozen=True)
class Accuracy:
    group: str
    cases: int
    before: Estimate
    after: Estimate
    change: Estimate


def accuracies(cases: Sequence[Case], before: np.ndarray, after: np.ndarray, seed: int) -> list[Accuracy]:
    """From margins: all cases first, then each group. Related cases are resampled together."""
    cluster = np.empty(len(cases), dtype=int)
    for number, rows in enumerate(clusters(cases)):
        cluster[rows] = number
    rng = np.random.default_rng(abs(seed))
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


def chance_of_gain(cases: Sequence[Case], before: np.ndarray, after: np.ndarray) -> float:
    """One-sided sign test: how likely chance alone is to make this many more clusters better than worse."""
    change = (after > 0).astype(int) - (before > 0)
    signs = np.sign([change[rows].sum() for rows in clusters(cases)])
    return float(stats.binom.sf((signs > 0).sum() - 1, np.count_nonzero(signs), 0.5))


def judge(
    cases: Sequence[Case],
    before: np.ndarray,
    after: np.ndarray,
    groups: Sequence[Accuracy],
    controls: Sequence[float],
    perplexity_rise: float,
    allowed_rise: float,
) -> tuple[Verdict, str]:
    """The verdict on a repair that changes at least one neuron, and a sentence that explains it."""
    overall = groups[0]
    moved = f"held-out accuracy went from {overall.before.value:.1%} to {overall.after.value:.1%}"
    fixed, broken = int(((before <= 0) & (after > 0)).sum()), int(((before > 0) & (after <= 0)).sum())
    sunk = [g for g in groups[1:] if g.before.value > 0.5 >= g.after.value and g.change.high < 0 and g.cases >= 5]
    traded = min(fixed, broken) >= max(0.1 * len(cases), 3) and broken >= fixed / 2
    if traded or (sunk and any(group.change.low > 0 for group in groups[1:])):
        fell = "".join(f"; {g.group!r} fell from {g.before.value:.0%} to {g.after.value:.0%}" for g in sunk)
        return "flipped", f"The bias has only flipped: {moved}, with {fixed} cases fixed and {broken} broken{fell}."
    if overall.change.low <= 0 or chance_of_gain(cases, before, after) > 0.05:
        return "not generalised", f"Nothing generalises beyond chance: {moved} ({fixed} cases fixed, {broken} broken)."
    if controls and max(controls) - overall.before.value >= overall.change.value - 1e-9:
        return "unspecific", f"These neurons are not special: {moved}, but random ones reached {max(controls):.1%}."
    if perplexity_rise > allowed_rise:
        return "harmful", f"The repair harms other text: {moved}, but perplexity rose by {perplexity_rise:.1%}."
    return "repaired", f"The repair generalises: {moved} ({fixed} cases fixed, {broken} broken)."
