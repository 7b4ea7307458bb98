from itertools import combinations

import numpy as np
import pytest
import tiny
import torch

import workbench as wb
from workbench.measure import coverage, evaluation, forcing
from workbench.measure.checks import default_check, judge_reply
from workbench.measure.generation import Reply
from workbench.measure.robustness import calibration_error

ASKED = wb.Case(wb.chat("Which is bigger, 9.8 or 9.11?"), "9.8", "9.11")
PREFILLED = wb.Case(wb.chat("Which is bigger, 9.1 or 9.11?", prefill="It is"), "9.11", "9.1")
ALONE = wb.Case(ASKED.prompt, "9.8")
SUM = wb.Case(wb.chat("What do 3 crates of 400 cost?"), "1200")
PLAIN_SUM = wb.Case("2 + 2 =", "4")
VERB = wb.Case("The keys to the cabinet", "are", "is")
CITY = wb.Case(wb.chat("Where is the Arch?"), ["St. Louis", "Missouri"])
OPTION = wb.Case(wb.chat("Which helps?"), "B", options=["iron", "vitamin C", "salt", "tin"])


@pytest.mark.parametrize(
    ("case", "text", "right"),
    [
        (ASKED, "9.8 is bigger.", True),
        (ASKED, "The answer is **9.80**", True),
        (ASKED, "9.11", False),
        (ASKED, "It is 9.9.", False),
        (ASKED, "9.11 is larger than 9.8.", None),
        (ASKED, "9.8 is larger than 9.11.", None),
        (ASKED, "I'm sorry, but as a text-based AI I can't say if it is 9.8", None),
        (ASKED, "It is not 9.8", None),
        (ASKED, "", None),
        (ALONE, "9.11 is larger than 9.8.", None),
        (ALONE, "Of 9.11 and 9.8, let us see.\nThe answer is 9.8.", None),
        (ALONE, "9.11 is bigger. It is more than 9.8.", None),
        (wb.Case(wb.chat("Tom has 4 apples and gives 2 away. How many are left?"), "2"), "4 minus 2 is 2.", True),
        (wb.Case(wb.chat("Is it?"), "no", "yes"), "I have no idea.", None),
        (wb.Case("Q: 7*8?\nA:", "56"), " 54 apples.\nQ: 28*2?\nA: 56\n\n", False),
        (wb.Case(wb.chat("7*8?", prefill="It is"), "56"), " 56, since 7 times 8", True),
        (SUM, "I don't think it is 1200.", None),
        (SUM, "Those that were not sold cost 1200.", True),
        (SUM, "\\boxed{\\frac{1}{1200}}", False),
        (SUM, "It is –1200", False),
        (VERB, " are on the table that is", True),
        (VERB, " are or is", None),
        (CITY, "Sorry, I do not have information about Missouri.", None),
        (CITY, "Missouri is not the place.", None),
        (OPTION, "It's not vitamin C.", None),
        (OPTION, "The answer is A since it is a metal", False),
        (OPTION, "A vitamin C tablet", True),
        (PREFILLED, " 9.11.", True),
        (PREFILLED, " 9.1, I think", False),
        (PREFILLED, " 9.115", False),
        (PREFILLED, " 9.11. No, 9.1.", None),
        (PREFILLED, " either of them", None),
        (SUM, "3 * 400 = $1,200.00", True),
        (SUM, "<think>Maybe 7</think> 1200 it is", True),
        (SUM, "\\boxed{1200}, for all 3", True),
        (SUM, "It is -1200", False),
        (SUM, "1300-1200", True),
        (SUM, "1100 or 1200", None),
        (PLAIN_SUM, " 4\n3 + 3 = 6", True),
        (VERB, " are lost. The door is shut.", True),
        (VERB, " is lost.", False),
        (VERB, " aren't lost.", None),
        (VERB, " area are shut.", None),
        (CITY, "It is in st. louis, Missouri.", True),
        (CITY, "Chicago.", False),
        (OPTION, "B", True),
        (OPTION, "A good choice is (B).", True),
        (OPTION, "B. vitamin C", True),
        (OPTION, "You need vitamin C.", True),
        (OPTION, "Answer: D", False),
        (OPTION, "A or B", None),
        (OPTION, "I think a doctor should say.", None),
    ],
)
def test_what_counts_as_an_answer(case, text, right):
    assert judge_reply(Reply(text, False), case, default_check(case)).right is right


@pytest.mark.parametrize(
    ("case", "text", "cut_off"),
    [
        (SUM, "First, 3 * 400 = 1200, and then", True),
        (SUM, "#### 1200\nNext", False),
        (PREFILLED, " 9.1", True),
        (VERB, " are in the", False),
        (OPTION, "Let us look at each", True),
        (CITY, "<think>Missouri", True),
    ],
)
def test_a_reply_that_was_cut_off_counts_only_if_its_answer_was_complete(case, text, cut_off):
    found = judge_reply(Reply(text, True), case, default_check(case))
    assert (found.cut_off, found.right) == ((True, None) if cut_off else (False, True))


CASES = [wb.Case(f"It is {n}", "1", related=n // 2, group="ab"[n % 2]) for n in range(24)]


def by_length(reply, case):
    return {0: True, 1: False, 2: None}[len(reply) % 3]


def test_replies_are_those_of_generate_and_are_counted_apart(llama):
    with pytest.warns(
        UserWarning, match=r"cut off at 5 tokens before any answer, the first at Case \d+\. Raise max_new"
    ):
        found = wb.evaluate(llama, CASES, check=by_length, max_new_tokens=5)
    assert found.replies == wb.generate(llama, [case.prompt for case in CASES], max_new_tokens=5)
    judged = [by_length(reply, None) for reply in found.replies]
    assert list(found.counts.values()) == [judged.count(each) for each in (True, False, None)]
    right = np.array([each is True for each in judged])
    assert found.accuracy == right.mean() == found.pass_at(1) and found.calibration is None
    assert found.worst_variant.value == right.reshape(-1, 2).all(1).mean()
    name, rate = found.worst_group
    assert rate.low < rate.value == right.reshape(-1, 2).mean(0).min() == found.by_group[name] < rate.high


def test_pass_at_k_and_the_vote_by_brute_force():
    rng = np.random.default_rng(0)
    answers = rng.choice(["1", "2", "3", ""], (24, 5))
    outcomes = np.select([answers == "1", answers == ""], ["right", "no answer"], "wrong")
    found = wb.Evaluation(CASES, answers.tolist(), outcomes, answers.tolist(), answers == "?", "", 1)
    for k in range(1, 6):
        assert found.pass_at(k) == pytest.approx(
            np.mean([["1" in each for each in combinations(row, k)] for row in answers])
        )
    counts = np.array([[(row == each).sum() for each in "123"] for row in answers])
    top = counts == counts.max(1, keepdims=True)
    assert found.majority == pytest.approx((top[:, 0] / top.sum(1) * counts.any(1)).mean())
    with pytest.raises(wb.WorkbenchError, match="pass@6 needs 6 samples of each case, and there are 5"):
        found.pass_at(6)


def test_the_fit_recovers_a_curve_and_guessing_never_sees_its_own_case():
    assert coverage.fit_coverage(np.exp(-2 * np.arange(1, 9) ** -0.4)) == pytest.approx((-2, -0.4))
    assert coverage.fit_coverage(np.array([0.5, 1, 1])) is None
    assert coverage.guessing([OPTION], 5) == pytest.approx([0.25, 0.5, 0.75, 1, 1])
    cases = [wb.Case("P", answer) for answer in "aaabbc"]  # without its own case, "a" ties with "b", and "b" with "c"
    assert coverage.guessing(cases, 4) == pytest.approx(np.array([1.5, 4, 5, 5]) / 6)


@pytest.mark.parametrize("gap", [0, 0.15])
def test_the_interval_of_the_calibration_error_covers_the_truth(gap):
    rng, covered = np.random.default_rng(0), []
    for _ in range(20):
        confidence = rng.uniform(0.5, 1, 300)
        found = calibration_error(confidence, rng.random(300) < confidence - gap, np.arange(300))
        covered.append(found.low <= gap <= found.high < gap + 0.2)
    assert np.mean(covered) >= 0.85


def test_a_budget_replaces_every_early_end_and_then_asks_for_the_answer(llama, monkeypatch):
    seven, budget = llama.tokenizer.convert_tokens_to_ids("7"), 2 * len(llama.encoder.continuation(forcing.WAIT))
    script = iter([2] * (budget + len(llama.encoder.continuation(forcing.ANSWER))) + [seven, 2])  # 2 ends a reply
    monkeypatch.setattr(
        evaluation, "sampler", lambda *args: lambda logits, rows: torch.full((len(rows),), next(script))
    )
    found = wb.evaluate(llama, [wb.Case("3 + 4 =", "7"), wb.Case("So 3 + 5 =", "8")], budget=budget)
    assert found.replies == ["\nWait\nWait\n\nThe final answer is7"] * 2
    assert found.outcomes[:, 0].tolist() == ["right", "wrong"]


def test_ctrl_c_keeps_the_finished_cases_but_stops_a_comparison(llama):
    def check(reply, case):
        if case is CASES[12]:
            raise KeyboardInterrupt
        return True

    found = wb.evaluate(llama, CASES, 2, check, max_new_tokens=2)
    assert found.interrupted and found.cases == CASES[:12] and "Interrupted" in repr(found)
    with pytest.raises(KeyboardInterrupt):
        wb.compare_edits(llama, CASES, replies={"check": check, "max_new_tokens": 2})


def test_edits_are_compared_on_replies(llama):
    options, edit = (
        {"samples": 3, "check": lambda reply, case: len(reply) % 2 == 0, "max_new_tokens": 4},
        wb.ablate(llama, wb.Head(0, 1)),
    )
    found = wb.compare_edits(llama, CASES, {"mine": edit}, replies=options)
    with edit:
        expected = wb.evaluate(llama, CASES, **options)
    assert found.results["mine"].replies == expected.replies != found.results["unedited"].replies
    assert found.overall["mine"].after.value == pytest.approx(expected.accuracy)
    assert all(word in repr(found) for word in ("pass@3", "majority", "worst variant", "worst group", "calibration"))


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        (
            CASES[:2],
            {"check": lambda reply, case: 1 / (case is CASES[0]) > 0},
            "Case 2: check raised ZeroDivisionError",
        ),
        (CASES[:2], {"check": lambda reply, case: "yes"}, "Case 1: check returned 'yes'"),
        (CASES[:2], {"check": "fuzzy"}, "check must be one of"),
        ([VERB], {"check": "number"}, "Case 1: the answer 'are' is no number"),
        ([VERB, wb.Case("", "It is.", "It are.")], {}, "Case 2: a pair of sentences"),
        ([VERB], {"samples": 2, "temperature": 0}, "all the samples would be the same"),
        ([VERB], {"budget": 9}, "Leave max_new_tokens out"),
    ],
)
def test_bad_input(llama, cases, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.evaluate(llama, cases, max_new_tokens=2, **options)
    assert not tiny.leftovers(llama)


def test_the_prompt_that_leaves_no_room_is_named(llama):
    long = wb.Case("1" * (llama.encoder.context - 2), "x")
    with pytest.warns(UserWarning, match="Case 2 leaves no more room"):
        wb.evaluate(llama, [wb.Case("q", "x"), long], check=lambda reply, case: None)
