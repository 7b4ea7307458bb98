"""A bias is never a repair, and neither is a gain that costs something else."""

import random
import warnings
from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
from planted import CULPRIT, speaking

import workbench as wb
from workbench.measure.margins import MarginTask
from workbench.measure.scoring import score_task
from workbench.studies.repair import search
from workbench.studies.repair.offsets import describe_one_sidedness, fit_offsets
from workbench.studies.repair.wrong_answers import with_wrong_answers

QUICK = {"text_tokens": 300, "verbose": False, "controls": 1}
PLUS = [case for case in planted.cases(160) if case.group == "plus"]
# Here the culprit is needed: after "+", these want what it makes the model say.
NEEDED = [wb.Case(f"Some {n} boxes+", "the", "a") for n in range(30)]


def passed(found):
    return {check.name: check.passed for check in found.checks}


def test_one_sided_cases_get_a_warning_before_the_search_and_are_no_repair(monkeypatch):
    with pytest.warns(UserWarning, match="' a' is always right.*Add cases in which it is wrong") as caught:
        found = wb.diagnose(planted.faulty(), PLUS, **QUICK)
    assert caught[0].filename == __file__
    assert (found.verdict, found.overall.after.value, found.offset_accuracy) == ("bias", 1, 1)
    monkeypatch.setattr(search.Search, "run", lambda self: pytest.fail("the warning came too late"))
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        wb.diagnose(planted.faulty(), PLUS, **QUICK)


def test_when_a_tenth_of_the_labels_go_the_other_way_the_offset_decides():
    cases = [replace(c, correct=c.wrong, wrong=c.correct) if n % 10 == 0 else c for n, c in enumerate(PLUS)]
    found = wb.diagnose(planted.faulty(), cases, **QUICK)
    assert found.verdict == "bias" and found.offset_accuracy == found.overall.after.value < 1


def test_offsets_find_a_position_even_for_answers_that_they_never_saw(llama):
    pairs = [random.Random(n).sample(range(100, 999), 2) for n in range(90)]
    tasks = [MarginTask(llama, [wb.Case(f"{a} or {b}? It is", b, a) for a, b in pairs[n::3]]) for n in range(3)]
    searched, validation, held_out = map(score_task, tasks)
    assert held_out.accuracy < 0.9
    assert fit_offsets(llama, searched, validation).added_to(llama, held_out).accuracy == 1
    assert "lists in place" in describe_one_sidedness(*tasks[:2])


def test_offsets_do_as_well_as_the_best_of_a_grid(llama):
    margins = wb.score(llama, [wb.Case(f"It is {n}", " a", " the") for n in range(300)]).margins
    signs = np.where(
        margins + np.random.default_rng(0).normal(0, margins.std() / 4, 300) > np.quantile(margins, 0.5), 1, -1
    )
    task = MarginTask(llama, [wb.Case(f"It is {n}", *[" a", " the"][::sign]) for n, sign in enumerate(signs)])
    scores = score_task(task)
    best = max(((margins + shift) * signs > 0).mean() for shift in np.linspace(-10, 10, 2001))
    assert fit_offsets(llama, scores, scores).added_to(llama, scores).accuracy >= best - 0.02 > scores.accuracy


def test_asking_for_the_smaller_number_too_makes_decimals_two_sided(llama):
    def warning(*phrasings):
        split = wb.split_cases(wb.decimal_cases(400, phrasings=phrasings))
        return describe_one_sidedness(MarginTask(llama, split.search), MarginTask(llama, split.validation))

    assert warning("bigger") and warning("bigger", "smaller") is None


def test_cases_to_keep_guard_the_search_and_test_its_result(monkeypatch):
    model = planted.faulty()
    unharmed = [replace(case, prompt="Yes, " + case.prompt) for case in planted.cases() if case.group == "equals"]
    found = wb.diagnose(model, planted.cases(), keep=unharmed, **QUICK)
    assert (found.verdict, passed(found)["keep"]) == ("repaired", True)
    guarded = wb.diagnose(model, planted.cases(), keep=NEEDED[:6], **QUICK)
    assert CULPRIT not in guarded.repair.neurons and "breaks kept" in {step.outcome for step in guarded.steps}
    monkeypatch.setattr(search, "MAX_KEPT_LOSS", 1)
    assert wb.diagnose(model, planted.cases(), keep=NEEDED[:6], **QUICK).verdict == "breaks kept cases"
    with pytest.raises(wb.WorkbenchError, match="Case 31: this case of keep is also among the cases to repair"):
        wb.diagnose(model, planted.cases(), keep=[*NEEDED, planted.cases()[3]], **QUICK)


def test_the_summary_says_what_did_not_apply():
    found = wb.diagnose(planted.faulty(), planted.cases(), **QUICK)
    assert passed(found) == {"offset": True, "keep": None, "probability": True, "replies": None, "questions": True}
    assert found.summary.count("Not checked") == 2 and found.replies_after is None


def test_replies_must_improve_and_the_answers_keep_their_probability(monkeypatch):
    found = wb.diagnose(speaking(), planted.cases(), **QUICK)
    assert (found.verdict, found.replies_before.accuracy, found.replies_after.accuracy) == ("repaired", 0.5, 1)
    spilling, loose = speaking(spill=3), QUICK | {"max_perplexity_rise": 1e3, "max_neurons": 1, "retrain": False}
    assert "loses answers" in {step.outcome for step in wb.diagnose(spilling, planted.cases(), **loose).steps}
    monkeypatch.setattr(search, "MIN_MASS", 0)
    found = wb.diagnose(spilling, planted.cases(), **loose)
    assert (found.verdict, found.overall.after.value, passed(found)["replies"]) == ("answers lost", 1, False)
    monkeypatch.setattr("workbench.studies.repair.checks.MIN_MASS", 0)
    assert wb.diagnose(spilling, planted.cases(), **loose).verdict == "replies not improved"


def test_a_right_answer_alone_gets_its_wrong_one_from_the_model():
    model, alone = speaking(), [replace(case, wrong=None) for case in planted.cases()]
    said, rival = with_wrong_answers(model, alone[:2])
    assert said.wrong == "the" and rival.wrong.strip() != "the" and wb.score(model, rival).accuracy == 1
    found = wb.diagnose(model, alone, **QUICK)
    assert (found.verdict, found.repair.neurons, found.replies_after.accuracy) == ("repaired", [CULPRIT], 1)


def test_sentences_and_several_answers_can_be_diagnosed():
    several = [replace(case, wrong=[case.wrong, case.wrong + " 1"]) for case in planted.cases()]
    sentences = [wb.Case("", f"{c.prompt} {c.correct}", f"{c.prompt} {c.wrong}") for c in planted.cases()]
    for cases in (several, sentences):
        found = wb.diagnose(planted.faulty(), cases, **QUICK)
        assert (found.verdict, found.repair.neurons) == ("repaired", [CULPRIT])


def test_the_search_finds_a_head_that_made_the_labels(llama):
    cases = [wb.Case(f"{word} is {n}", " a", " the") for n in range(10, 70) for word in ("It", "That", "He")]
    with wb.ablate(llama, wb.Head(2, 1)):
        signs = np.where(wb.score(llama, cases).margins > 0, 1, -1)
    labelled = [wb.Case(case.prompt, *[" a", " the"][::sign]) for case, sign in zip(cases, signs, strict=True)]
    found = wb.diagnose(llama, labelled, heads=True, max_neurons=1, max_perplexity_rise=1e3, **QUICK)
    assert (found.repair.units, found.overall.after.value) == ([wb.Head(2, 1)], 1)
    assert isinstance(found.controls[0].neurons[0], wb.Head) and "L2.H1" in repr(found)


def test_the_search_amplifies_a_neuron_that_is_too_weak():
    weak = tiny.scaled_weights(planted.faulty(), [CULPRIT], 0.2)
    with pytest.warns(UserWarning, match="fixed preference"):
        found = wb.diagnose(weak, NEEDED, scales=(0, 5), max_neurons=1, **QUICK)
    assert (found.repair.neurons, found.repair.scales) == ([CULPRIT], [5])
    tiny.close(found.margins_after, wb.score(planted.faulty(), found.split.held_out).margins)
    assert found.neuron_effects[0].predicted > 0 < found.neuron_effects[0].measured


def test_a_few_pairs_of_sentences_do_not_switch_off_the_replies_check():
    pairs = [wb.Case("", f"The {n} keys are", f"The {n} keys is") for n in range(8)]
    found = wb.diagnose(speaking(), planted.cases(100) + pairs, **QUICK)
    assert any(case.is_sentences for case in found.split.held_out) and passed(found)["replies"]


def test_wrong_replies_are_not_no_errors_and_an_empty_repair_still_knows_its_model():
    cases = [replace(case, wrong=None) for case in planted.cases(100) if case.group != "plus"]
    with pytest.warns(UserWarning, match="always right"):
        found = wb.diagnose(planted.faulty(), cases, **QUICK)
    assert (found.verdict, found.replies_before.accuracy) == ("nothing found", 0) and "replies_before" in found.summary
    with pytest.raises(wb.WorkbenchError, match="made for"):
        wb.compare_rivals(tiny.build("gpt2"), found)
