"""P-values as natural logarithms, since those of related models underflow."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import special, stats


def spearman_log_p(one: np.ndarray, other: np.ndarray) -> float:
    """The log chance that two rankings agree this well if one is random. Neither may hold a value twice."""
    n = len(one)
    gaps = (one.argsort().argsort() - other.argsort().argsort()).astype(float)
    rho = 1 - 6 * float(gaps @ gaps) / (n * (n * n - 1))
    floor = -math.lgamma(n + 1)  # no order is rarer than one in n!
    if abs(rho) >= 1:
        return floor if rho > 0 else 0.0
    rest, half = 1 - rho * rho, (n - 2) / 2
    tail = stats.t.sf(rho * math.sqrt((n - 2) / rest), n - 2)
    if tail > 1e-250:
        return max(math.log(tail), floor)
    # The tail is half of an incomplete beta function. Far out, a geometric series bounds that closely from above.
    return max(half * math.log(rest) - math.log((n - 2) * rho) - float(special.betaln(half, 0.5)), floor)


def fisher_log_p(log_ps: Sequence[float]) -> float:
    """Combine independent log p-values into one, by Fisher's method."""
    total, terms = -sum(log_ps), np.arange(len(log_ps))
    return min(float(special.logsumexp(special.xlogy(terms, total) - special.gammaln(terms + 1))) - total, 0.0)


def bonferroni(log10_p: float, tries: int) -> float:
    """Bonferroni's correction, in base 10."""
    return min(log10_p + math.log10(tries), 0.0)
