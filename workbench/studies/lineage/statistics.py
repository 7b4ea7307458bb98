"""P-values as logarithms, since those of related models underflow. They are natural unless the name says log10."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats


def spearman_log_p(one: np.ndarray, other: np.ndarray) -> float:
    """The log chance that two rankings agree this well if one is random. Neither may hold a value twice."""
    n = len(one)
    rank_gaps = (_ranks(one) - _ranks(other)).astype(float)
    rho = 1 - 6 * float(rank_gaps @ rank_gaps) / (n * (n * n - 1))
    lowest = -math.lgamma(n + 1)  # no order is rarer than one in n!
    if rho >= 1:
        return lowest
    if rho <= -1:
        return 0.0
    return max(_log_tail(rho, degrees=n - 2), lowest)


def _ranks(values: np.ndarray) -> np.ndarray:
    return values.argsort().argsort()


def _log_tail(rho: float, degrees: int) -> float:
    """The log chance of a correlation this high, by Student's t."""
    unexplained = 1 - rho * rho
    tail = stats.t.sf(rho * math.sqrt(degrees / unexplained), degrees)
    if tail > 1e-250:
        return math.log(tail)
    # The tail is half of an incomplete beta function. Far out, a geometric series bounds that closely from above.
    return degrees / 2 * math.log(unexplained) - math.log(degrees * rho) - float(special.betaln(degrees / 2, 0.5))


def fisher_log_p(log_ps: Sequence[float]) -> float:
    """Combines independent log p-values into one, by Fisher's method."""
    # For k p-values whose logs add up to −x, it is exp(−x) times the sum of x ** i / i! over i < k.
    x = -sum(log_ps)
    powers = np.arange(len(log_ps))
    log_terms = special.xlogy(powers, x) - special.gammaln(powers + 1)
    return min(float(special.logsumexp(log_terms)) - x, 0.0)


def bonferroni(log10_p: float, tries: int) -> float:
    """Bonferroni's correction, in base 10."""
    return min(log10_p + math.log10(tries), 0.0)
