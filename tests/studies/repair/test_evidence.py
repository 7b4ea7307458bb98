import numpy as np
import pytest
from scipy import stats

import workbench as wb
from workbench.studies.repair.evidence import estimate_accuracies
from workbench.studies.repair.verdicts import Harm, give_verdict


def cases_in(count, size=1, groups=False):
    return [wb.Case(str(n), "a", "b", related=n // size, group=n % 2 if groups else None) for n in range(count)]


def test_intervals_agree_with_the_binomial_and_widen_for_related_cases():
    right = np.repeat([True, False], [280, 120])
    for size in (1, 10):
        found = estimate_accuracies(cases_in(400, size), right, right, seed=0).overall
        expected = stats.binomtest(280 // size, 400 // size).proportion_ci(method="wilson")
        assert found.before == pytest.approx((0.7, *expected), abs=0.03 if size > 1 else 0.01)


def test_a_perfect_score_still_has_an_interval():
    found = estimate_accuracies(cases_in(40, 4), ALL[:40], ALL[:40], seed=0).overall
    assert found.after.low < 0.75


def test_intervals_cover_the_truth_when_related_cases_are_alike():
    rng, cases = np.random.default_rng(0), cases_in(150, 5)
    draws = [np.repeat(rng.random(30) < 0.7, 5) for _ in range(60)]
    estimates = [estimate_accuracies(cases, right, right, seed=0).overall.before for right in draws]
    assert np.mean([estimate.low <= 0.7 <= estimate.high for estimate in estimates]) >= 0.85


ODD = np.arange(200) % 2 == 1  # right in one group, wrong in the other
ALL = np.ones(200, dtype=bool)


@pytest.mark.parametrize("groups", [True, False])
@pytest.mark.parametrize(
    ("after", "controls", "rise", "verdict"),
    [
        (ALL, [0.55], 0.01, "repaired"),
        (np.where(np.arange(200) < 30, ~ODD, ALL), [0.55], 0.01, "repaired"),
        (~ODD, [0.5], 0.0, "flipped"),
        (np.where(np.arange(200) < 140, ~ODD, ALL), [0.5], 0.0, "flipped"),  # although accuracy rose
        (np.where(np.arange(200) < 8, ALL, ODD), [0.5], 0.0, "not generalised"),
        (np.where(np.arange(200) < 96, ~ODD, ALL), [0.5], 0.0, "partial"),  # one group ends at 52%
        (np.where(np.arange(200) // 2 % 2, ODD, ~ODD), [0.5], 0.0, "not generalised"),  # a coin toss
        (~ALL, [0.5], 0.0, "worse"),
        (ALL, [0.5, 1.0], 0.0, "unspecific"),
        (ALL, [0.5], 0.03, "harmful"),
    ],
)
def test_verdicts(groups, after, controls, rise, verdict):
    cases = cases_in(200, groups=groups)
    assert (
        give_verdict(
            cases, ODD, after, estimate_accuracies(cases, ODD, after, 0).overall, controls, Harm(rise, 0, 0.02)
        )[0]
        == verdict
    )


def test_a_fallen_group_is_named_unless_one_set_of_cases_explains_it():
    cases, after = cases_in(200, groups=True), np.where(np.arange(200) < 30, ~ODD, ALL)
    overall = estimate_accuracies(cases, ODD, after, 0).overall
    assert "'1' fell from 100% to 85%" in give_verdict(cases, ODD, after, overall, [], Harm(0, 0, 0.02))[1]
    cases += [wb.Case(f"odd {n}", "a", "b", group="few", related="one") for n in range(5)]
    verdict, summary = give_verdict(
        cases, np.r_[ODD, [True] * 5], np.r_[ALL, [False] * 5], overall, [], Harm(0, 0, 0.02)
    )
    assert verdict == "repaired" and "fell" not in summary


@pytest.mark.parametrize("sets", [1, 2, 3, 6, 20])
def test_intervals_cover_the_truth_however_few_the_sets(sets):
    """Each set has a rate of its own, and their mean over all possible sets is one half."""
    rng, cases, covered = np.random.default_rng(sets), cases_in(8 * sets, 8), []
    for _ in range(60):
        now = rng.random(8 * sets) < np.repeat(rng.beta(0.5, 0.5, sets), 8)
        found = estimate_accuracies(cases, np.zeros_like(now), now, seed=0).overall
        covered.append([estimate.low <= 0.5 <= estimate.high for estimate in (found.after, found.change)])
    assert (np.mean(covered, axis=0) >= 0.88).all()


def test_sets_that_all_change_alike_still_leave_an_interval():
    change = estimate_accuracies(cases_in(200, 2), ODD, ALL, seed=0).overall.change
    assert 0.4 < change.low < change.value == 0.5 < change.high < 0.6
