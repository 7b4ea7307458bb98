"""When zeroing does not fix the replies, a diagnosis retrains the neurons."""

import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import planted
import pytest
import tiny
import torch
from planted import CULPRIT

import workbench as wb
from workbench.studies.repair import ladder, learners, moving, questions
from workbench.studies.repair.case_losses import AnswerLoss
from workbench.studies.repair.lessons import Lessons
from workbench.studies.repair.reference import Reference
from workbench.toolkit import Trainer, text_task, text_windows

QUICK = {"text_tokens": 300, "verbose": False}


@pytest.fixture(autouse=True)
def faster(monkeypatch):
    """The planted model's MLPs write far less beside its stream than a real model's do."""
    monkeypatch.setattr(learners, "WEIGHTS_RATE", 300)


def test_zeroing_is_taken_where_it_is_enough():
    found = wb.diagnose(planted.speaking(), planted.cases(), **QUICK)
    assert (found.repair.kind, found.repair.neurons) == ("scales", [CULPRIT])
    assert not any(step.retrained for step in found.steps)


def test_new_weights_fix_replies_that_zeroing_cannot(tmp_path):
    model = planted.stubborn()
    assert wb.diagnose(model, planted.cases(), retrain=False, **QUICK).verdict == "nothing found"
    found = wb.diagnose(model, planted.cases(), **QUICK)
    assert (found.verdict, found.repair.kind, len(found.repair.neurons)) == ("repaired", "weights", 16)
    assert CULPRIT in found.repair.neurons and found.replies_before.accuracy == 0.5
    baked = wb.load(found.repair.bake(model, tmp_path / "baked"))
    assert wb.evaluate(baked, found.split.held_out).accuracy == found.replies_after.accuracy == 1
    assert all(weight.requires_grad and weight.grad is None for weight in model.hf.parameters())
    assert not tiny.leftovers(model)

    lines = repr(found).splitlines()
    assert lines[0] == "Verdict: repaired, with 16 retrained neurons" and len(lines) <= 32
    assert lines[2].endswith("(wrong)") and lines[3].endswith("(right)")
    assert "trained alike" in wb.plot(found).to_json()


def test_the_claim_of_location_follows_the_trained_controls():
    model = planted.stubborn()
    mlp = model.hf.model.layers[CULPRIT.layer].mlp
    alone = wb.diagnose(model, planted.cases(), max_neurons=1, **QUICK)
    assert (alone.location, len(alone.controls)) == ("where the error lives", 3)
    with torch.no_grad():  # now half of that layer's neurons are its copies
        for weight in (mlp.gate_proj.weight, mlp.up_proj.weight, mlp.down_proj.weight.T):
            weight[:24] = weight[CULPRIT.index].clone()
    anywhere = wb.diagnose(model, planted.cases(), max_neurons=1, **QUICK)
    assert (anywhere.verdict, anywhere.location) == ("repaired", "a place where it can be fixed")
    assert len(anywhere.controls) == 1 and "where the error lives" not in anywhere.summary


def test_held_out_labels_cannot_reach_the_training():
    model, split = planted.stubborn(), wb.split_cases(planted.cases())
    inverted = [replace(case, correct=case.wrong, wrong=case.correct) for case in split.held_out]
    one, other = (wb.diagnose(model, s, controls=0, **QUICK) for s in (split, split._replace(held_out=inverted)))
    assert one.repair.addition == other.repair.addition and other.verdict == "worse"


def test_labels_with_no_rule_are_called_memorised():
    model, rng = planted.speaking(), random.Random(0)
    letters = "bcdfghjklmnpqrsuvwxyzBCDFGHJKLMNPQRSUVWXYZ"
    with torch.no_grad():  # each letter now makes it answer
        for letter in letters:
            model.hf.model.embed_tokens.weight[model.encoder.continuation(letter)[0], 0] = rng.choice([-0.6, 0.6])
    cases = []
    for letter in letters:
        answers = rng.sample(["a", "the"], 2)
        cases += [wb.Case(f"{number}:{letter}", *answers, related=letter) for number in range(4)]
    found = wb.diagnose(model, cases, max_perplexity_rise=1e3, controls=0, **QUICK)
    assert found.verdict == "memorised" and "other wordings" in found.summary
    with found.repair.applied(model):
        assert wb.score(model, found.split.search).accuracy > 0.8


def test_ctrl_c_in_training_keeps_the_best_edit_so_far(monkeypatch):
    step = Trainer.step

    def step_until_interrupted(trainer, batch, rate):
        if trainer.steps == ladder.SHORT_TRAINING - 1:
            raise KeyboardInterrupt
        return step(trainer, batch, rate)

    monkeypatch.setattr(Trainer, "step", step_until_interrupted)
    found = wb.diagnose(planted.stubborn(), planted.cases(), **QUICK)
    assert found.interrupted and found.repair.kind == "weights" and found.replies_after.accuracy == 1
    assert found.location is None and not found.controls


def test_the_kl_is_that_of_the_stock_logits(llama):
    windows = list(text_windows(llama, tiny.TEXT[:3], 24))
    reference = Reference(text_task(llama, windows), None)
    twin = tiny.scaled_weights(llama, [wb.Neuron(0, 1), wb.Neuron(1, 2)], 0)
    by_token = []
    for window in windows:
        before, after = (tiny.logits(m, torch.tensor([window.ids]))[0, :-1].log_softmax(1) for m in (llama, twin))
        by_token += (before.exp() * (before - after)).sum(1).tolist()
    with wb.ablate(llama, [wb.Neuron(0, 1), wb.Neuron(1, 2)]):
        assert reference.measure(llama, None).kl == pytest.approx(np.mean(by_token), rel=1e-3)


def test_changed_replies_are_those_that_generate_changes(llama):
    asked = [wb.chat(case.prompt) for case in wb.read_cases(wb.data_path("answered_questions.jsonl"))[::2]]
    tested, before = questions.OtherQuestions(llama), wb.generate(llama, asked, max_new_tokens=16)
    with wb.ablate(llama, wb.Neuron(2, 2), mode="scale", value=0.8):
        after, results = wb.generate(llama, asked, max_new_tokens=16), tested.measure(llama, None)
    assert 0 < results.n_changed == sum(map(str.__ne__, before, after)) < len(asked)


@pytest.mark.real
def test_cases_are_moved_to_the_answer_and_an_answer_that_is_lost_is_named():
    model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    cases = [wb.Case(wb.chat(f"What number comes just after {n}?"), n + 1, n - 1) for n in range(11, 23)]
    found = wb.diagnose(model, cases, controls=0, retrain=False, max_neurons=1, text_tokens=128, verbose=False)
    assert all(case.prompt[-1]["content"].endswith(" is") for case in found.split.validation)
    assert all(len(case.prompt) == 1 for case in found.replies_before.cases)
    assert "measured where the model's own reply" in " ".join(repr(found).split())
    with wb.ablate(model, [wb.Head(layer, head) for layer in range(20, 28) for head in range(9)]):
        lost = found.baseline.questions.measure(model, None).lost
    assert lost[0].question == "What is the capital of Spain?" and "Madrid" in lost[0].before
    assert "Madrid" not in lost[0].after


def test_ctrl_c_in_the_controls_or_a_failed_training_loses_no_result(monkeypatch):
    def raising(error):
        def fail(*args):
            raise error

        return fail

    monkeypatch.setattr(Lessons, "train_whole", raising(KeyboardInterrupt))
    found = wb.diagnose(planted.stubborn(), planted.cases(), **QUICK)
    assert (found.verdict, found.location, found.interrupted) == ("repaired", None, True)
    monkeypatch.setattr(ladder, "PASSING", 2)
    monkeypatch.setattr(Trainer, "step", raising(wb.WorkbenchError("Memory ran out")))
    found = wb.diagnose(planted.speaking(), planted.cases(), **QUICK)
    assert (found.verdict, found.repair.neurons) == ("repaired", [CULPRIT]) and "Memory ran out" in found.stopped


def test_cases_take_the_replies_spelling_and_move_only_if_many_answer_later():
    def place(prompt, replies, wrong="no"):
        cases = [wb.Case(prompt(f"Is {n} odd?"), "yes", wrong) for n in range(len(replies))]
        said = wb.judge(cases, replies)
        return moving._place(cases, said, moving._answers_later(said))

    assert place(wb.chat, ["Yes."])[0].rights == ["Yes"]
    assert place(wb.chat, ["The answer is no.", *["yes"] * 9], wrong=None)[0].wrong is None
    later = ["The answer is no.", *["yes"] * 9]
    assert place(wb.chat, later)[0].prompt[-1]["content"] == "The answer is"
    later = [" I think no.", *[" yes"] * 9]
    assert place(lambda text: f"{text} A:", later)[0].prompt == "Is 0 odd? A:"
    assert place(lambda text: f"{text} A:", later[:4])[0].prompt == "Is 0 odd? A: I think"


def test_stray_numbers_in_rambling_replies_change_no_case_and_start_no_training():
    cases = [wb.Case(f"Of {n}.5 and {n}.25, the bigger is", f"{n}.5", f"{n}.25") for n in range(8)]
    rambling = wb.judge(cases, [" 30 miles", *[" begs 698orce furn"] * 3, *[" so on"] * 4])
    assert rambling.counts["wrong"] == 4 and not moving.often_has_place(rambling)
    assert moving.often_has_place(wb.judge(cases, [" 30", " 31", *[" so on"] * 6]))
    split = wb.Split(cases, cases, cases)
    assert moving.place_split(None, split, rambling, rambling).split == split


def test_the_loss_is_the_answers_cross_entropy_and_a_number_must_end():
    llama = tiny.build()
    cases = [wb.Case("It is", " 9", " 9.5", verbatim=True), wb.Case("It was", " a town", " the", verbatim=True)]
    loss = AnswerLoss(llama, SimpleNamespace(split=wb.Split(cases, [], []), given_prompts={}))
    expected = 0
    for case in cases:
        ids, start = llama.tokenize(case.prompt + case.correct), llama.tokenize(case.prompt).shape[1]
        log_probs = tiny.logits(llama, ids)[0].log_softmax(1)
        expected -= sum(log_probs[place - 1, ids[0, place]] for place in range(start, ids.shape[1]))
        if case.correct == " 9":
            stops = set(llama.encoder.word_boundaries) - set(llama.encoder.continuation("."))
            expected -= log_probs[-1, list(stops)].logsumexp(0)
    assert loss.backpropagate(llama, [0, 1], 1.0) == pytest.approx(expected.item() / 2, rel=1e-4)


def test_a_full_stop_is_learned_where_the_model_would_go_on_to_the_wrong_answer():
    model = planted.speaking()
    cases = [wb.Case("1 red things", "=", wrong, verbatim=True) for wrong in (" the", " a")]
    task = AnswerLoss(model, SimpleNamespace(split=wb.Split(cases, [], []), given_prompts={})).task
    assert [model.encoder.decode(target, special=False) for target in task.targets] == ["=.", "= the"]
