import calendar
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.cases.splits import related_sets

MONTHS = calendar.month_name[1:]
NOUNS = [noun + ending for noun in ("key", "door", "cat", "book", "road", "tree") for ending in ("", "s")]


def month(values, sign=1):
    step = sign * (1 if values["way"] == "after" else -1)
    return MONTHS[(MONTHS.index(values["month"]) + step) % 12]


def month_cases(ways=("before", "after"), **options):
    template = wb.chat("What month comes {way} {month}?", prefill="The month {way} {month} is")
    return wb.template_cases(
        template, {"way": ways, "month": MONTHS}, correct=month, wrong=lambda values: month(values, -1), **options
    )


def agreement(**options):
    return wb.template_cases(
        "The {noun} near the {other}",
        {"noun": NOUNS, "other": NOUNS},
        correct=lambda values: "are" if values["noun"].endswith("s") else "is",
        wrong=lambda values: "is" if values["noun"].endswith("s") else "are",
        **options,
    )


def test_a_chat_is_filled_in_every_turn_and_few_values_name_the_groups():
    cases = month_cases()
    assert [tuple(case.values.values()) for case in cases] == list(product(("before", "after"), MONTHS))
    assert cases[5] == wb.Case(
        wb.chat("What month comes before June?", prefill="The month before June is"),
        "May",
        "July",
        group="before",
        related="June",
        counterfactual=wb.chat("What month comes after June?", prefill="The month after June is"),
    )


@pytest.mark.parametrize("ways", [("before",), ("before", "after")])
@pytest.mark.parametrize("seed", range(3))
def test_twelve_months_are_split_and_no_month_is_in_two_parts(ways, seed):
    cases = month_cases(ways)
    parts = [{case.values["month"] for case in part} for part in wb.split_cases(cases, seed=seed)]
    assert min(map(len, parts)) >= 3 and sum(map(len, parts)) == 12
    assert all(case.counterfactual for case in cases)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=14))
def test_sets_are_split_whenever_a_split_exists(sizes):
    cases = [wb.Case(f"{name} {row}", "a", "b", related=name) for name, size in enumerate(sizes) for row in range(size)]
    if len(sizes) < 9:
        with pytest.raises(wb.WorkbenchError, match="Too few cases"):
            wb.split_cases(cases)
        return
    split = wb.split_cases(cases)
    assert min(len(related_sets(part)) for part in split) >= 3 and sum(map(len, split)) == len(cases)


def test_a_filler_does_not_make_a_held_out_case_new_and_the_counterfactual_flips_the_answer():
    cases = agreement()
    assert {case.group for case in cases} == {"is", "are"}
    search, _, held_out = ({case.values["noun"] for case in part} for part in wb.split_cases(cases))
    assert search.isdisjoint(held_out)
    by_prompt = {case.prompt: case for case in cases}
    for case in cases:
        other = by_prompt[case.counterfactual]
        assert other.correct == case.wrong and other.values["noun"].rstrip("s") == case.values["noun"].rstrip("s")


def test_both_orders_are_related_and_equal_answers_are_left_out():
    numbers = {"a": range(10, 20), "b": range(10, 20)}
    cases = wb.template_cases(
        "The bigger of {a} and {b} is", numbers, correct=lambda v: max(v.values()), wrong=lambda v: min(v.values())
    )
    assert len(cases) == 90 and {len(rows) for rows in related_sets(cases)} == {2}


def test_a_huge_template_is_sampled_by_its_seed():
    def sample(seed):
        slots = dict.fromkeys("abcdef", range(1000))
        return wb.template_cases("{a} {b} {c} {d} {e} {f} ends in", slots, correct="{f}", n=40, seed=seed)

    assert len(set(sample(0))) == 40 and sample(0) == sample(0) != sample(1)
    assert all(case.prompt.split()[5] == case.correct and case.wrong is None for case in sample(0))


def test_your_own_groups_sets_and_lists_of_wrong_answers():
    cases = wb.template_cases(
        "After {month} comes", {"month": MONTHS}, correct=lambda v: month(v | {"way": "after"}), wrong=lambda v: MONTHS
    )
    assert all(len(case.wrong) == 11 for case in cases)
    cases = agreement(group="{other}", related=lambda values: values["noun"].rstrip("s"))
    assert len(related_sets(cases)) == 6 and {case.group for case in cases} == set(NOUNS)


@pytest.mark.parametrize(
    ("template", "slots", "correct", "message"),
    [
        ("{a} is", {"a": []}, "x", "'a' has no values"),
        ("{a} is", {"a": "word"}, "x", "needs a list"),
        ("{nuon} is", {"noun": [1]}, "x", "Did you mean 'noun'"),
        ("{a} is", {"a": [1], "b": [2]}, "x", "no slot {b}"),
        ("{a is", {"a": [1]}, "x", "plain brace"),
        ("{a} is", {"a": [1, 0]}, lambda values: 1 // values["a"], "With a=0: correct raised ZeroDivisionError"),
        ("{a} is", {"a": [9.1]}, lambda values: values["a"], "With a=9.1: .*spelling is lost"),
        ("{a} is", {"a": [1, 2]}, "no", "No case is left"),
    ],
)
def test_bad_input(template, slots, correct, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.template_cases(template, slots, correct=correct, wrong="no")
