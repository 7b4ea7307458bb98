"""Repeated sampling: how often any of k samples is right, how that grows with k, and how far guessing gets."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import stats

from workbench.cases.case import Case


def pass_at(right: np.ndarray, total: np.ndarray | int, k: np.ndarray | int) -> np.ndarray:
    """The chance that k of `total` items, drawn without replacement, include one of the `right` ones."""
    return np.asarray(stats.hypergeom.sf(0, total, right, k))


def fit_coverage(coverage: np.ndarray) -> tuple[float, float] | None:
    """(a, b) of exp(a × k ** b), for coverage at k = 1, 2, … (Brown et al., 2024). It needs three points short of 1."""
    (usable,) = np.nonzero((coverage > 0) & (coverage < 1 - 1e-9))
    if len(usable) < 3:
        return None
    ks = usable + 1
    slope, intercept = np.polyfit(np.log(ks), np.log(-np.log(coverage[usable])), 1)  # the curve is a line in these
    return -float(np.exp(intercept)), float(slope)


def guessing(cases: Sequence[Case], most: int) -> np.ndarray:
    """[k]: the coverage of 1 to `most` different guesses that never read the prompt.

    A case with wrong answers is guessed at random among its answers. Any other gets the commonest right answers of the
    other cases, with ties in random order.
    """
    cases_with_answer: Counter[str] = Counter()
    for case in cases:
        cases_with_answer.update(answer.strip() for answer in set(case.rights))
    answers_with_count = Counter(cases_with_answer.values())

    ks = np.arange(1, most + 1)
    covered = np.zeros(most)
    for case in cases:
        if case.wrongs:
            n_answers = len(case.rights) + len(case.wrongs)
            covered += pass_at(np.array(len(case.rights)), n_answers, ks.clip(max=n_answers))
            continue
        # Without this case, its answer is counted once less. It leaves the commoner answers, and joins a tie.
        count_elsewhere = max(cases_with_answer[answer.strip()] for answer in case.rights) - 1
        if count_elsewhere:
            n_commoner = sum(n for count, n in answers_with_count.items() if count > count_elsewhere) - 1
            n_tied = answers_with_count[count_elsewhere] + 1
            covered += ((ks - n_commoner) / n_tied).clip(0, 1)
    return covered / len(cases)
