"""95% intervals for rates and means, and a test for paired changes."""

from typing import NamedTuple

import numpy as np
from scipy import stats

_FEW_SETS = 10  # with fewer, a bootstrap's interval is too narrow
_RESAMPLES = 2000
_AT_A_TIME = 50  # resamples, to bound the memory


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
    """The share of independent trials that succeeded."""
    return wilson(float(success.mean()), len(success))


def sign_test(one: np.ndarray, other: np.ndarray) -> float:
    """For paired values or outcomes, the one-sided p-value that the first tend to be higher. Ties do not count."""
    n_higher, n_lower = int((one > other).sum()), int((one < other).sum())
    return float(stats.binom.sf(n_higher - 1, n_higher + n_lower, 0.5))


def _bootstrap_mean(values: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A cluster bootstrap: `sets` numbers each value's related set from 0, and sets are resampled whole."""
    sums = np.bincount(sets, values)
    sizes = np.bincount(sets)
    means = []
    for _ in range(_RESAMPLES // _AT_A_TIME):
        drawn = rng.integers(len(sums), size=(_AT_A_TIME, len(sums)))  # [resample, set]
        means.append(sums[drawn].sum(1) / sizes[drawn].sum(1))
    low, high = np.quantile(means, [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def bootstrap_rate(success: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A bootstrap is too sure near 0% and 100%, so its interval is widened to cover Wilson's."""
    estimate = _bootstrap_mean(success.astype(float), sets, rng)
    n_sets = int(sets.max()) + 1
    # With few sets, or sets that all agree, nothing shows how alike related cases are, so each set is one trial.
    is_informative = n_sets >= _FEW_SETS and estimate.low < estimate.high
    by_wilson = wilson(estimate.value, trials=len(success) if is_informative else n_sets)
    return _covering(estimate, by_wilson.low, by_wilson.high)


def bootstrap_change(changes: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """For the mean of changes from −1 to 1. It is widened where the sets are too few or too alike to show a spread."""
    estimate = _bootstrap_mean(changes, sets, rng)
    mean = estimate.value
    sizes = np.bincount(sets)
    n_sets = len(sizes)
    if 1 < n_sets < _FEW_SETS:  # Student's t, with the cluster-robust standard error
        residuals = np.bincount(sets, changes) - mean * sizes
        standard_error = np.linalg.norm(residuals) / sizes.sum() * np.sqrt(n_sets / (n_sets - 1))
        half_width = float(stats.t.ppf(0.975, n_sets - 1) * standard_error)
        estimate = _covering(estimate, max(mean - half_width, -1), min(mean + half_width, 1))
    if n_sets < 5 or estimate.high - estimate.low < 1e-9:
        unseen = wilson(0, n_sets).high  # the share of sets that could be unlike all of these
        estimate = _covering(estimate, mean - unseen * (1 + mean), mean + unseen * (1 - mean))
    return estimate


def _covering(estimate: Estimate, low: float, high: float) -> Estimate:
    return Estimate(estimate.value, min(estimate.low, low), max(estimate.high, high))
