"""The statistics by which every edit is compared with the unedited model: in the search, the test and comparisons.

Throughout, `was` and `now` say for each case whether it is right before and after an edit.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, SupportsFloat

import numpy as np

from workbench import Case, Scores
from workbench.toolkit import (
    Estimate,
    bootstrap_change,
    bootstrap_rate,
    group_rows,
    related_sets,
    set_numbers,
    sign_test,
)


@dataclass(frozen=True)
class Accuracy:
    """That of one group of cases, or of "all", with 95% intervals."""

    group: str
    n_cases: int
    before: Estimate
    after: Estimate
    change: Estimate


class Accuracies(NamedTuple):
    overall: Accuracy
    by_group: dict[str, Accuracy]


def estimate_accuracies(cases: Sequence[Case], was: np.ndarray, now: np.ndarray, seed: int) -> Accuracies:
    """Bootstraps accuracy and its change. Related cases are resampled together."""
    set_of_case = set_numbers(cases)
    rng = np.random.default_rng(seed)

    def estimate(group: str, rows: list[int]) -> Accuracy:
        _, sets = np.unique(set_of_case[rows], return_inverse=True)
        change = bootstrap_change(now[rows].astype(float) - was[rows], sets, rng)
        if now is was:  # one measurement, and not two that agree
            change = Estimate(0.0, 0.0, 0.0)
        before = bootstrap_rate(was[rows], sets, rng)
        after = bootstrap_rate(now[rows], sets, rng)
        return Accuracy(group=group, n_cases=len(rows), before=before, after=after, change=change)

    overall = estimate("all", list(range(len(cases))))
    return Accuracies(overall, {group: estimate(group, rows) for group, rows in group_rows(cases).items()})


def interval_columns(name: str, estimate: Estimate) -> dict[str, float]:
    """An estimate as three columns of a table."""
    return {name: estimate.value, f"{name}_low": estimate.low, f"{name}_high": estimate.high}


def gains_by_set(cases: Sequence[Case], was: np.ndarray, now: np.ndarray) -> np.ndarray:
    """For each set of related cases, how many more of them are right now."""
    return np.array([now[rows].sum() - was[rows].sum() for rows in related_sets(cases)])


def is_clearly_better(cases: Sequence[Case], was: np.ndarray, now: np.ndarray) -> bool:
    """Whether more sets of related cases improve than chance would explain, by a one-sided sign test at 5%."""
    gains = gains_by_set(cases, was, now)
    return sign_test(gains, np.zeros_like(gains)) <= 0.05


def share_fixed(was: np.ndarray, now: np.ndarray) -> float:
    """The share of the errors that are gone, less any new ones."""
    return float((now.sum() - was.sum()) / max((~was).sum(), 1))


def sample_cases(cases: list[Case], size: int, rng: random.Random) -> list[Case]:
    return rng.sample(cases, min(len(cases), size))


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
    excused = np.where(after.top_is_correct, np.maximum(after.answer_mass, before.answer_mass), after.answer_mass)
    return bool(excused.sum() >= least * before.answer_mass.sum()) and mass_ratio(before, after) >= least / 2


def logistic_loss(margins: np.ndarray) -> float:
    return float(np.logaddexp(0, -margins).mean())


def relative_rise(before: SupportsFloat, after: SupportsFloat) -> float:
    """Of a perplexity: 0.01 is 1% worse."""
    return float(after) / float(before) - 1
