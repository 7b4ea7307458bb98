"""What accuracy hides: the worst of a case's variants, the worst group, and calibration. Each has a 95% interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.cases.case import Case, group_rows
from workbench.cases.splits import set_numbers
from workbench.measure.intervals import Estimate, bootstrap_rate, wilson
from workbench.support.results import Result

_BINS = 10
_RESAMPLES = 400
MIN_CALIBRATED = 2 * _BINS  # cases; about 300 are needed for a narrow interval


class Judged(Result):
    """A result that says how often the model gets each case right."""

    cases: list[Case]

    @property
    def success(self) -> np.ndarray:
        """[case]: whether it is right, or the share of its samples that are."""
        raise NotImplementedError

    @property
    def accuracy(self) -> float:
        return float(self.success.mean())

    @property
    def by_group(self) -> dict[str, float]:
        """Accuracy in each group."""
        return {name: float(self.success[rows].mean()) for name, rows in group_rows(self.cases).items()}

    @property
    def interval(self) -> Estimate:
        """Accuracy as (value, low, high)."""
        return rate_of(self.cases, self.success)

    @property
    def worst_variant(self) -> Estimate:
        """The mean, over sets of related cases, of the worst result in each: the share of sets that are all right."""
        sets = set_numbers(self.cases)
        worst = np.ones(sets.max() + 1)
        np.minimum.at(worst, sets, self.success)
        return wilson(float(worst.mean()), len(worst))

    @property
    def worst_group(self) -> tuple[str, Estimate] | None:
        """Its name and accuracy. Another group may truly be the worst, so the interval starts at the lowest of all."""
        rates = {}
        for name, rows in group_rows(self.cases).items():
            rates[name] = rate_of([self.cases[row] for row in rows], self.success[rows])
        if not rates:
            return None
        worst = min(rates, key=lambda name: rates[name].value)
        lowest = min(rate.low for rate in rates.values())
        return worst, rates[worst]._replace(low=lowest)

    @property
    def calibration(self) -> Estimate | None:
        """The expected calibration error, over ten bins of equal count. None with no confidences, or too few cases."""
        choices = self._confidence()
        if choices is None or len(self.cases) < MIN_CALIBRATED:
            return None
        confidence, right = choices
        return calibration_error(confidence, right, set_numbers(self.cases))

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        """How sure the model is of the answer that it chose in each case, and whether that answer is right."""
        raise NotImplementedError

    def robustness(self) -> dict[str, Any]:
        """Those of the three figures that these cases can give, by name."""
        figures: dict[str, Any] = {}
        n_sets = set_numbers(self.cases).max() + 1
        if n_sets < len(self.cases):
            figures["worst variant"] = self.worst_variant
        worst_group = self.worst_group if len(group_rows(self.cases)) > 1 else None
        if worst_group:
            _, figures["worst group"] = worst_group
        calibration = self.calibration
        if calibration:
            figures["calibration error"] = calibration
        return figures

    def _robustness_lines(self) -> list[str]:
        """One line for a `repr`, or none."""
        figures = [f"{name} {estimate}" for name, estimate in self.robustness().items()]
        return [f"With 95% intervals: {'; '.join(figures)}."] if figures else []


def rate_of(cases: Sequence[Case], success: np.ndarray) -> Estimate:
    """The mean success, with an interval that allows for related cases. It is the same each time."""
    return bootstrap_rate(success, set_numbers(cases), np.random.default_rng(0))


def calibration_error(confidence: np.ndarray, right: np.ndarray, sets: np.ndarray) -> Estimate:
    """Noise only ever adds to this error, so a bootstrap of the error itself would never reach 0.

    The interval comes from the triangle inequality instead: the error is off by at most the noise in the bins' gaps.
    """
    n_cases, n_sets = len(right), sets.max() + 1
    bins = np.empty(n_cases, dtype=int)
    bins[np.argsort(confidence, kind="stable")] = np.arange(n_cases) * _BINS // n_cases
    gaps = np.zeros((n_sets, _BINS))  # each set's part in each bin's gap between accuracy and confidence
    np.add.at(gaps, (sets, bins), (right - confidence) / n_cases)
    error = float(np.abs(gaps.sum(0)).sum())

    rng = np.random.default_rng(0)
    shifts = []
    for _ in range(_RESAMPLES):
        times_drawn = np.bincount(rng.integers(n_sets, size=n_sets), minlength=n_sets)
        shifts.append(np.abs((times_drawn - 1) @ gaps).sum())
    noise = float(np.quantile(shifts, 0.95))
    return Estimate(error, max(error - noise, 0), min(error + noise, 1))
