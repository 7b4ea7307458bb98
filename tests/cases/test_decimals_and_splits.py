import re
from collections import Counter
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.cases.decimals import PHRASINGS
from workbench.support.files import data_path


def test_every_comparison_is_true_and_in_its_stated_group():
    cases = wb.decimal_cases(2400, phrasings=list(PHRASINGS), chat=False)
    prompts = {case.prompt for case in cases}
    for case in cases:
        first, second = re.findall(r"\d+\.\d+", case.prompt)
        assert {first, second} == {case.correct, case.wrong}
        small, big = sorted([first, second], key=Decimal)
        asked = "smaller" if re.search("smaller|minimum", case.prompt) else "bigger"
        assert case.correct == {"smaller": small, "bigger": big}[asked]
        kind = {-1: "trap", 0: "same", 1: "agree"}[len(big) - len(small)]
        assert case.group == f"{kind}, {asked} {'first' if first == case.correct else 'second'}"
        assert case.counterfactual in prompts
        assert re.findall(r"\d+\.\d+", case.counterfactual) == [second, first]
    forms = Counter((case.group, re.sub(r"[\d.]", "", case.prompt)) for case in cases)
    assert (len(forms), set(forms.values())) == (48, {50})


def test_the_generator_is_seeded_and_the_shipped_file_is_its_output():
    assert wb.decimal_cases(240, seed=0) == wb.read_cases(data_path("decimals.csv")) != wb.decimal_cases(240, seed=1)


@given(st.integers(0, 1000))
def test_no_pair_of_fractions_crosses_a_split(seed):
    cases = wb.decimal_cases(
        2400, phrasings="bigger", seed=seed
    )  # enough for fractions to recur with other whole parts
    split = wb.split_cases(cases, seed=seed)
    assert Counter(case for part in split for case in part) == Counter(cases)
    fractions = [{(c.correct.split(".")[1], c.wrong.split(".")[1]) for c in part} for part in split]
    assert sum(map(len, fractions)) == len(set.union(*fractions))
    for part, share in zip(split, (0.4, 0.2, 0.4), strict=True):
        assert all(abs(count - 400 * share) <= 6 for count in Counter(case.group for case in part).values())


def test_equal_prompts_and_counterfactuals_stay_together():
    cases = [
        case
        for n in range(30)
        for case in (
            wb.Case(f"{n} a", "x", "y"),
            wb.Case(f"{n} a", "x", "z"),
            wb.Case(f"{n} b", "y", "x", counterfactual=f"{n} a"),
        )
    ]
    split = wb.split_cases(cases)
    assert all(set(Counter(case.prompt.split()[0] for case in part).values()) == {3} for part in split)
    assert split == wb.split_cases(cases) != wb.split_cases(cases, seed=1)


def test_too_few_cases_to_split():
    with pytest.raises(wb.WorkbenchError, match="Too few cases to split: 100 cases form 4 unrelated sets"):
        wb.split_cases([wb.Case(str(n), "a", "b", related=n % 4) for n in range(100)])


def test_the_seed_decides_where_small_groups_go():
    cases = [wb.Case(str(n), "a", "b", group=n) for n in range(30)]
    assert wb.split_cases(cases, seed=0).held_out != wb.split_cases(cases, seed=1).held_out


def test_kinds_can_be_chosen():
    for case in wb.decimal_cases(144, kinds="teen", phrasings="bigger"):
        assert case.group.startswith("teen") and float(case.correct) > float(case.wrong)
        assert 11 <= int(case.wrong.split(".")[1]) <= 19 and len(case.correct) < len(case.wrong)
    with pytest.raises(wb.WorkbenchError, match="kinds must be one of"):
        wb.decimal_cases(kinds=["tricky"])


@pytest.mark.parametrize("wrap", [str, wb.chat, lambda text: wb.chat("Go on.", prefill=text)])
def test_copies_that_differ_only_in_spacing_or_composition_stay_together(wrap):
    forms = ("Café {}", "Café {} ", "Cafe\u0301 {}")
    cases = [wb.Case(wrap(form.format(n)), "a", "b", group=n) for n in range(30) for form in forms]
    groups = [{case.group for case in part} for part in wb.split_cases(cases)]
    assert sum(map(len, groups)) == 30
