from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import planted
import pytest
import tiny
import torch

import workbench as wb
from workbench.studies.repair import learners, prompting, rivals
from workbench.studies.repair.lessons import Lessons
from workbench.toolkit import Streams

QUICK = {"text_tokens": 200, "verbose": False, "controls": 1}
KEEP = [replace(case, prompt="Yes, " + case.prompt) for case in planted.cases(24) if case.group == "equals"]


@pytest.fixture(scope="module")
def diagnosed():
    model = planted.faulty()
    return model, wb.diagnose(model, planted.cases(), keep=KEEP, **QUICK)


def test_every_rival_takes_the_same_test_and_the_model_is_left_alone(diagnosed, monkeypatch):
    model, diagnosis = diagnosed
    monkeypatch.setattr(learners, "LORA_RATE", 0.02)
    weights, state = {name: each.clone() for name, each in model.hf.state_dict().items()}, torch.get_rng_state()
    found = wb.compare_rivals(model, diagnosis, instruction="Mind the sign.", steps=12)
    assert [each.name for each in found] == ["repair", *rivals.RIVALS] and not found.skipped
    assert (
        found["repair"].accuracy == diagnosis.overall
        and found["offset"].accuracy.after.value == diagnosis.offset_accuracy
    )
    told = [replace(case, prompt=f"Mind the sign.\n\n{case.prompt}") for case in diagnosis.split.held_out]
    assert found["instruction"].accuracy.after.value == wb.score(model, told).accuracy
    assert found["instruction"].against_repair == "worse" and found["instruction"].kept == 0
    assert found["lora"].accuracy.after.value == 1 and found["lora"].against_repair == "level"
    assert found["lora"].perplexity_rise != 0 != found["steering"].perplexity_rise
    assert all(torch.equal(weights[name], each) for name, each in model.hf.state_dict().items())
    assert all(each.requires_grad and each.grad is None for each in model.hf.parameters())
    assert torch.equal(state, torch.get_rng_state()) and not tiny.leftovers(model)


def test_training_lowers_the_loss_in_every_family(model, diagnosed):
    cases = [wb.Case(f"It is {n}", " a", " the") for n in range(8)]
    split = wb.Split(cases, cases, [])
    material = replace(diagnosed[1].baseline.material, split=split, keep_guard=[], allowed_rise=9)
    unedited = wb.score(model, cases).margins.mean()
    lessons, neurons = Lessons(model, material, Streams(model)), [wb.Neuron(1, 3), wb.Neuron(2, 5)]
    for make in (learners.vector_learner, learners.lora_learner, partial(learners.neuron_learner, neurons=neurons)):
        with lessons.train(make(model, material), 2).edit.applied(model):
            assert wb.score(model, cases).margins.mean() > unedited


def test_held_out_labels_cannot_reach_a_rival(diagnosed):
    model, diagnosis = diagnosed
    material = diagnosis.baseline.material
    hidden = dict.fromkeys(["held_out_replies", "keep_test", "test_text"])
    blind = replace(material, split=material.split._replace(held_out=None), **hidden)
    one, other = (
        Lessons(model, m, Streams(model)).train(learners.lora_learner(model, m), 2) for m in (material, blind)
    )
    assert one.edit == other.edit


def test_a_trained_rival_is_kept_as_it_was_measured(diagnosed, tmp_path, monkeypatch):
    model, diagnosis = diagnosed
    monkeypatch.setattr(learners, "LORA_RATE", 0.02)
    found = wb.compare_rivals(model, diagnosis, rivals=["offset", "steering", "lora"], steps=6)
    assert found["offset"].edit is None and found["repair"].edit == diagnosis.repair
    for name in ("steering", "lora"):
        edit = wb.Repair.load(found[name].edit.save(tmp_path / name))
        assert edit.evidence == found[name].summary
        with edit.applied(model):
            assert wb.score(model, diagnosis.split.held_out).accuracy == found[name].accuracy.after.value
        (own,) = wb.compare_edits(model, diagnosis.split, {name: edit.applied(model)}, keep=KEEP, text_tokens=200)
        assert (own.summary, own.kl) == (found[name].summary, pytest.approx(found[name].kl, abs=1e-6))


def test_examples_and_instructions_in_a_chat():
    case = wb.Case(wb.chat("B?", prefill="It is", system="Be brief."), "b", "c")
    example = wb.Case(wb.chat("A?", prefill="It is", system="Be brief."), "a", "c")
    assert [turn["content"] for turn in prompting.with_examples([example], case).prompt] == [
        "Be brief.",
        "A?",
        "It is a",
        "B?",
        "It is",
    ]
    assert prompting.with_instruction("Think.", case).prompt[1]["content"] == "Think.\n\nB?"
    assert prompting.with_examples([wb.Case("1 + 1 =", "2")], wb.Case("2 + 2 =", "4")).prompt == "1 + 1 = 2\n\n2 + 2 ="


def test_a_rival_that_cannot_run_or_is_interrupted_loses_no_other(diagnosed, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("workbench.training.trainer.Trainer.step", interrupt)
    found = wb.compare_rivals(*diagnosed, instruction="Very " * 300)
    assert [each.name for each in found] == ["repair", "offset", "examples"]
    assert "context" in found.skipped["instruction"] and "interrupted" in found.skipped["lora"]
    with pytest.raises(wb.WorkbenchError, match="was made for"):
        wb.compare_rivals(tiny.build("gpt2"), diagnosed[1])


def test_replies_outrank_margins():
    def behaviour(margins, replies):
        cases = planted.cases(40)
        scores, said = (SimpleNamespace(cases=cases, success=np.arange(40) < right) for right in (margins, replies))
        return SimpleNamespace(scores=scores, replies=said)

    found = [rivals._standing(behaviour(*each), behaviour(38, 25)) for each in ((30, 40), (30, 26), (39, 24), (40, 9))]
    assert found == ["better", "worse", "level", "worse"]
