"""95% intervals for rates and means."""

from typing import NamedTuple

import numpy as np
from scipy import stats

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


def bootstrap_mean(values: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A cluster bootstrap: `sets` numbers each value's related set from 0, and sets are resampled whole."""
    sums, sizes = np.bincount(sets, values), np.bincount(sets)
    draws = (rng.integers(len(sums), size=(_RESAMPLES[1], len(sums))) for _ in range(_RESAMPLES[0]))
    low, high = np.quantile([sums[draw].sum(1) / sizes[draw].sum(1) for draw in draws], [0.025, 0.975])
    return Estimate(float(values.mean()), float(low), float(high))


def bootstrap_rate(success: np.ndarray, sets: np.ndarray, rng: np.random.Generator) -> Estimate:
    """A bootstrap is too sure near 0% and 100%, so its interval is widened to cover Wilson's."""
    estimate = bootstrap_mean(success.astype(float), sets, rng)
    # Where all cases agree, nothing shows how alike related cases are, so each set counts as one trial.
    bound = wilson(estimate.value, len(success) if 0 < estimate.value < 1 else int(sets.max()) + 1)
    return Estimate(estimate.value, min(estimate.low, bound.low), max(estimate.high, bound.high))
