import calendar
from dataclasses import replace

import pytest

import workbench as wb
from workbench.measure import answer_places

MONTH = wb.Case(wb.chat("What month comes before June?"), "May", "July")
NUMBER = wb.Case(wb.chat("Which is bigger, 9.11 or 9.8?"), "9.8", "9.11")
GAP = "The gap between 9.11 and 9.8 is 0.3, which is greater than 9.8."


def moved(monkeypatch, cases, replies):
    monkeypatch.setattr(answer_places, "evaluate_cases", lambda model, cases, label: wb.judge(cases, replies))
    return wb.at_answer(None, cases)


@pytest.mark.parametrize(
    ("case", "reply", "prefill", "correct", "wrong"),
    [
        (MONTH, "The month before June is usually July.", "The month before June is usually", "May", "July"),
        (MONTH, "It is May. So the answer is May.", "It is", "May", "July"),
        (MONTH, "The answer is **July**.", "The answer is **", "May", "July"),
        (MONTH, "The answer is:\nJuly", "The answer is:", "\nMay", "\nJuly"),
        (replace(MONTH, wrong=None), "The answer is April.", "The answer is", "May", "April"),
        (NUMBER, "9.11 is bigger than 9.8.", "", "9.8", "9.11"),
        (NUMBER, f"{GAP} So, the answer is 9.11.", f"{GAP} So, the answer is", "9.8", "9.11"),
        (NUMBER, "Subtract them. Therefore, 9.11 is bigger than 9.8.", "Subtract them. Therefore,", "9.8", "9.11"),
        (
            MONTH,
            "The month before June is the month of March.",
            "The month before June is the month of",
            "May",
            ["March", "July"],
        ),
        (
            NUMBER,
            "Let us compare 9.11 and 9.8. The bigger number is 9.11.",
            "Let us compare 9.11 and 9.8. The bigger number is",
            "9.8",
            "9.11",
        ),
        (wb.Case(wb.chat("Is a whale a fish?"), "no", "yes"), "Yes, it is.", "", "No", "Yes"),
    ],
)
def test_a_case_moves_to_the_answer_that_counts(monkeypatch, case, reply, prefill, correct, wrong):
    (new,) = result = moved(monkeypatch, [case], [reply])
    assert new.prompt == wb.chat(case.prompt[0]["content"], prefill=prefill)
    assert (new.correct, new.wrong, result.stayed) == (correct, wrong, [])


@pytest.mark.parametrize("reply", ["I cannot say.", "", "9.8 is smaller than 9.11."])
def test_a_reply_with_no_place_for_an_answer_leaves_its_case_and_says_so(monkeypatch, reply):
    result = moved(monkeypatch, [MONTH, NUMBER], ["It is July.", reply])
    assert result[1] == NUMBER and result.stayed == [1] and "1 of 2" in repr(result) and "case 2" in repr(result)


def test_plain_text_options_and_counterfactuals(monkeypatch):
    one = wb.Case("Q: What follows May?\nA:", "June", "April", counterfactual="Q: What precedes May?\nA:")
    other = wb.Case(one.counterfactual, "April", "June", counterfactual="Q: What is May?\nA:")
    choice = wb.Case(wb.chat("Which is a fish?"), "trout", options=["otter", "trout"])
    result = moved(monkeypatch, [one, other, choice], [" It is June.", " That is June.", "The answer is A."])
    assert result[0].prompt == one.prompt + " It is" and result[0].counterfactual == other.prompt + " That is"
    assert result[1].counterfactual is None
    assert result[2].prompt == [*choice.prompt, {"role": "assistant", "content": "The answer is"}]


@pytest.mark.real
def test_at_the_answer_a_margin_says_what_the_model_says():
    model, months = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct", device="cpu"), calendar.month_name[1:]
    cases = wb.template_cases(
        wb.chat("What month comes before {month}?"),
        {"month": months[3:9]},
        correct=lambda values: months[months.index(values["month"]) - 1],
        wrong=lambda values: months[months.index(values["month"]) + 1],
    )
    result = wb.at_answer(model, cases)
    rows = [row for row in range(len(cases)) if row not in result.stayed]
    before, after = (wb.score(model, [listed[row] for row in rows]) for listed in (cases, result))
    assert len(rows) >= 3 and after.answer_mass.mean() > 5 * before.answer_mass.mean()
    assert list(after.margins > 0) == list(wb.judge(cases, result.replies).outcomes[rows, 0] == "right")
