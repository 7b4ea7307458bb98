"""What accuracy hides: the worst of a case's variants, the worst group, and calibration. Each has a 95% interval."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from workbench.inputs.cases import Case, group_rows
from workbench.inputs.splits import set_numbers
from workbench.measure.intervals import Estimate, bootstrap_rate, wilson
from workbench.support.results import Result

_BINS, _RESAMPLES = 10, 400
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
        rates = {
            name: rate_of([self.cases[row] for row in rows], self.success[rows])
            for name, rows in group_rows(self.cases).items()
        }
        if not rates:
            return None
        name = min(rates, key=lambda name: rates[name].value)
        return name, rates[name]._replace(low=min(rate.low for rate in rates.values()))

    @property
    def calibration(self) -> Estimate | None:
        """The expected calibration error, over ten bins of equal count. None with no confidences, or too few cases."""
        if (found := self._confidence()) is None or len(self.cases) < MIN_CALIBRATED:
            return None
        return calibration_error(*found, set_numbers(self.cases))

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        """How sure the model is of the answer that it chose in each case, and whether that answer is right."""
        raise NotImplementedError

    def robustness(self) -> dict[str, Any]:
        """Those of the three figures that these cases can give, by name."""
        found: dict[str, Any] = {}
        if set_numbers(self.cases).max() + 1 < len(self.cases):
            found["worst variant"] = self.worst_variant
        if len(group_rows(self.cases)) > 1 and (group := self.worst_group):
            found["worst group"] = group[1]
        if calibration := self.calibration:
            found["calibration error"] = calibration
        return found

    def _robustness_lines(self) -> list[str]:
        figures = "; ".join(f"{name} {estimate}" for name, estimate in self.robustness().items())
        return [f"With 95% intervals: {figures}."] * bool(figures)


def rate_of(cases: Sequence[Case], success: np.ndarray) -> Estimate:
    return bootstrap_rate(success, set_numbers(cases), np.random.default_rng(0))


def calibration_error(confidence: np.ndarray, right: np.ndarray, sets: np.ndarray) -> Estimate:
    """Noise only ever adds to this error, so a bootstrap of the error itself would never reach 0.

    The interval comes from the triangle inequality instead: the error is off by at most the noise in the bins' gaps.
    """
    order, bins = np.argsort(confidence, kind="stable"), np.empty(len(right), dtype=int)
    bins[order] = np.arange(len(right)) * _BINS // len(right)
    gaps = np.zeros((sets.max() + 1, _BINS))
    np.add.at(gaps, (sets, bins), (right - confidence) / len(right))
    value, rng = float(np.abs(gaps.sum(0)).sum()), np.random.default_rng(0)
    weights = (np.bincount(rng.integers(len(gaps), size=len(gaps)), minlength=len(gaps)) for _ in range(_RESAMPLES))
    noise = float(np.quantile([np.abs((each - 1) @ gaps).sum() for each in weights], 0.95))
    return Estimate(value, max(value - noise, 0), min(value + noise, 1))
