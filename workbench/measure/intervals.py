"""95% intervals for rates and means."""

from typing import NamedTuple

import numpy as np
from scipy import stats

_FEW_SETS = 10  # with fewer, a bootstrap's interval is too narrow
_RESAMPLES = 40, 50  # 2,000 in all, drawn 50 at a time to bound the memory


class Estimate(NamedTuple):
    """A value with its 95% interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.value:.1%} [{self.low:.0%}, {self.high:.0%}]"


def wilson(share: float, trials: int) -> Estimate:
    """Wilson's interval for a share of independent trials."""
    interval = stats.binomtest(round(share * trials), trials).proportion_ci(method="wilson")
    return Estimate(share, float(interval.low), float(interval.high))


def success_rate(success: np.ndarray) -> Estimate:
    return wilson(float(success.mean()), len(success))


def _bootstrap_mean(values: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A cluster bootstrap: `sets` numbers each value's related set from 0, and sets are resampled whole."""
    sums, sizes = np.bincount(sets, values), np.bincount(sets)
    draws = (rng.integers(len(sums), size=(_RESAMPLES[1], len(sums))) for _ in range(_RESAMPLES[0]))
    low, high = np.quantile([sums[draw].sum(1) / sizes[draw].sum(1) for draw in draws], [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def bootstrap_rate(success: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A bootstrap is too sure near 0% and 100%, so its interval is widened to cover Wilson's."""
    estimate, count = _bootstrap_mean(success.astype(float), sets, rng), int(sets.max()) + 1
    # With few sets, or sets that all agree, nothing shows how alike related cases are, so each set is one trial.
    informative = count >= _FEW_SETS and estimate.low < estimate.high
    return _covering(estimate, *wilson(estimate.value, len(success) if informative else count)[1:])


def bootstrap_change(changes: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """For the mean of changes from −1 to 1. It is widened where the sets are too few or too alike to show a spread."""
    estimate, sizes = _bootstrap_mean(changes, sets, rng), np.bincount(sets)
    value, count = estimate.value, len(sizes)
    if 1 < count < _FEW_SETS:  # Student's t, with the cluster-robust standard error
        error = np.linalg.norm(np.bincount(sets, changes) - value * sizes) / sizes.sum() * np.sqrt(count / (count - 1))
        half = float(stats.t.ppf(0.975, count - 1) * error)
        estimate = _covering(estimate, max(value - half, -1), min(value + half, 1))
    if count < 5 or estimate.high - estimate.low < 1e-9:
        unseen = wilson(0, count).high  # the share of sets that could be unlike all of these
        estimate = _covering(estimate, value - unseen * (1 + value), value + unseen * (1 - value))
    return estimate


def _covering(estimate: Estimate, low: float, high: float) -> Estimate:
    return Estimate(estimate.value, min(estimate.low, low), max(estimate.high, high))
