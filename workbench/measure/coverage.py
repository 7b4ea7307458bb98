"""Repeated sampling: how often any of k samples is right, how that grows with k, and how far guessing gets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import stats

from workbench.inputs.cases import Case


def pass_at(right: np.ndarray, total: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
    """The chance that k of `total` items, drawn without replacement, include one of the `right` ones."""
    return np.asarray(stats.hypergeom.sf(0, total, right, k))


def fit_coverage(coverage: np.ndarray) -> tuple[float, float] | None:
    """(a, b) of exp(a × k ** b), for coverage at k = 1, 2, … (Brown et al., 2024). It needs three points short of 1."""
    (usable,) = np.nonzero((coverage > 0) & (coverage < 1 - 1e-9))
    if len(usable) < 3:
        return None
    slope, intercept = np.polyfit(np.log(usable + 1), np.log(-np.log(coverage[usable])), 1)
    return -float(np.exp(intercept)), float(slope)


def guessing(cases: Sequence[Case], most: int) -> np.ndarray:
    """[k]: the coverage of 1 to `most` different guesses that never read the prompt.

    A case with wrong answers is guessed at random among its answers. Any other gets the commonest right answers of the
    other cases, with ties in random order.
    """
    counts, ks = Counter(answer.strip() for case in cases for answer in set(case.rights)), np.arange(1, most + 1)
    frequencies, covered = Counter(counts.values()), np.zeros(most)
    for case in cases:
        if case.wrongs:
            total = len(case.rights) + len(case.wrongs)
            covered += pass_at(np.array(len(case.rights)), total, ks.clip(max=total))
        elif elsewhere := max(counts[answer.strip()] for answer in case.rights) - 1:
            ahead = sum(number for count, number in frequencies.items() if count > elsewhere) - 1
            covered += ((ks - ahead) / (frequencies[elsewhere] + 1)).clip(0, 1)
    return covered / len(cases)
