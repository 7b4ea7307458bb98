"""Held-out accuracy with intervals, and what it does and does not show."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from workbench.inputs.cases import Case, group_rows
from workbench.inputs.splits import related_sets, set_numbers
from workbench.measure.intervals import Estimate, bootstrap_change, bootstrap_rate
from workbench.measure.scoring import Scores


@dataclass(frozen=True)
class Accuracy:
    group: str
    n_cases: int
    before: Estimate
    after: Estimate
    change: Estimate


def accuracies(cases: Sequence[Case], was: np.ndarray, now: np.ndarray, seed: int) -> list[Accuracy]:
    """Accuracy on all cases, then on each group. `was` and `now` say which cases are right before and after."""
    set_of = set_numbers(cases)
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


def mass_ratio(before: Scores, after: Scores) -> float:
    """The probability that the answers hold on average, as a share of what they held."""
    assert before.answer_mass is not None and after.answer_mass is not None
    return float(after.answer_mass.sum() / max(before.answer_mass.sum(), 1e-300))


def keeps_answers(before: Scores, after: Scores, least: float) -> bool:
    """Whether the answers hold this share of the probability that they held.

    A model that was sure of a wrong answer may be less sure of the right one. So a case whose likeliest token of all is
    now correct counts as having lost nothing, as long as the answers really hold half of that share.
    """
    assert before.answer_mass is not None and after.answer_mass is not None and after.top_is_correct is not None
    excused = np.maximum(after.answer_mass, before.answer_mass * after.top_is_correct)
    return bool(excused.sum() >= least * before.answer_mass.sum()) and mass_ratio(before, after) >= least / 2
