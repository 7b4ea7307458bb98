from itertools import combinations

import numpy as np
import pytest
import tiny
import torch

import workbench as wb
from workbench.measure import asking, coverage, forcing
from workbench.measure.robustness import calibration_error

VERB = wb.Case("The keys to the cabinet", "are", "is")
OPTION = wb.Case(wb.chat("Which helps?"), "B", options=["iron", "vitamin C", "salt", "tin"])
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
    found = wb.Evaluation(CASES, answers.tolist(), outcomes, answers.tolist(), answers == "?", answers == "?", "")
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
    monkeypatch.setattr(asking, "sampler", lambda *args: lambda logits, rows: torch.full((len(rows),), next(script)))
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
        ([VERB], {"check": "number"}, "Case 1: the answer '(is|are)' is no number"),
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
    with pytest.warns(UserWarning, match="at 1 tokens .* Case 1 leaves no more room"):
        wb.evaluate(llama, [long, wb.Case("q", "x")], check=lambda reply, case: None)


def script(model, monkeypatch, *replies):
    """Row r of the next evaluation writes replies[r], and then "x" for ever."""
    queues = [iter(model.encoder.continuation(reply)) for reply in replies]
    filler = model.tokenizer.convert_tokens_to_ids("x")

    def draw(logits, rows):
        return torch.tensor([next(queues[row], filler) for row in rows])

    monkeypatch.setattr(asking, "sampler", lambda *args: draw)


def with_marks(*marks, template=tiny.TEMPLATE):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": list(marks)})
    tokenizer.chat_template = template
    return wb.load(tiny.stock(vocab_size=len(tokenizer)), tokenizer)


@pytest.mark.parametrize(
    "template",
    [tiny.TEMPLATE.replace("</s>", "<stop>"), tiny.TEMPLATE.replace("</s>", "").replace("<|", "<stop><|")],
    ids=["closes a turn", "opens the next"],
)
def test_a_reply_ends_at_the_templates_token_that_the_config_lacks(template, monkeypatch):
    model = with_marks("<stop>", template=template)
    script(model, monkeypatch, "It is 7.<stop>No, 8.")
    found = wb.evaluate(model, wb.Case(wb.chat("3 + 4?"), "7"))
    assert found.replies == ["It is 7."] and found.accuracy == 1


def test_a_model_that_was_tuned_on_chats_tells_other_programs_where_a_turn_ends():
    model = with_marks("<stop>", template=tiny.TEMPLATE.replace("</s>", "<stop>"))
    chats = [[*wb.chat(f"Say {n}."), {"role": "assistant", "content": str(n)}] for n in range(3)]
    tuned = wb.finetune(model, chats[:2], held_out=chats[2:], epochs=1)
    assert tuned.hf.generation_config.eos_token_id == [2, model.tokenizer.convert_tokens_to_ids("<stop>")]
    assert model.hf.generation_config.eos_token_id == 2


def test_a_thought_that_the_template_opened_must_be_closed(monkeypatch):
    template = tiny.TEMPLATE.replace("<|assistant|>\n{% endif", "<|assistant|>\n<think>\n{% endif")
    model = with_marks("<think>", "</think>", template=template)
    model.template_args = {"enable_thinking": True}
    script(model, monkeypatch, "The answer is 7.</s>", "The answer is 7.</think>It is 8.</s>")
    found = wb.evaluate(model, [wb.Case(wb.chat("3 + 4?"), "7"), wb.Case(wb.chat("4 + 3?"), "7")])
    assert found.outcomes[:, 0].tolist() == ["no answer", "wrong"] and "</think>" in found.replies[1]


@pytest.mark.parametrize("count", [1, 2], ids=["stock", "packed"])
def test_a_base_model_may_reason_and_is_stopped_after_its_answer(llama, monkeypatch, count):
    reply = " A bat has fur and gives milk to its young. So the answer is no.\n"
    script(llama, monkeypatch, reply, " yes\n")
    found = wb.evaluate(llama, [wb.Case(f"Q: Is a {each} a bird?\nA:", "no", "yes") for each in ("bat", "cod")][:count])
    assert found.replies == [reply, " yes\n"][:count] and found.outcomes[:, 0].tolist() == ["right", "wrong"][:count]


@pytest.mark.filterwarnings("ignore:.*cut off")
@pytest.mark.parametrize("samples", [1, 3])
def test_a_case_gets_the_same_replies_alone_and_among_others(samples):
    model = tiny.build(max_position_embeddings=64)
    cases = [VERB, wb.Case("1" * 60, "x"), wb.Case("2 + 2 =", "4"), wb.Case(wb.chat("Which city?"), "Lima")]
    together = wb.evaluate(model, cases, samples)
    for row, case in enumerate(cases):
        alone = wb.evaluate(model, case, samples)
        assert alone.texts[0] == together.texts[row] and (alone.outcomes[0] == together.outcomes[row]).all()
        assert len(set(alone.texts[0])) == samples
