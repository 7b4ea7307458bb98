import random
from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
import torch
from planted import CULPRIT
from tiny import close

import workbench as wb
from workbench.causal.edits import Edit
from workbench.causal.units import UnitIndex
from workbench.measure.perplexity import perplexity_of
from workbench.model.families import Anatomy, matrix
from workbench.studies.repair import controls, guard, search

QUICK = {"text_tokens": 300, "verbose": False}


@pytest.fixture(scope="module")
def faulty():
    return planted.faulty()


def test_a_planted_fault_is_found_and_nothing_else(faulty):
    found = wb.diagnose(faulty, planted.cases(), **QUICK)
    assert (found.verdict, found.repair.neurons) == ("repaired", [CULPRIT])
    rates = {
        entry.group: (entry.before.value, entry.after.value) for entry in (found.overall, *found.by_group.values())
    }
    assert rates == {"all": (0.5, 1), "equals": (1, 1), "plus": (0, 1)}
    assert [control.accuracy for control in found.controls] == [0.5] * 3 and found.location == "where the error lives"
    twin = tiny.scaled_weights(faulty, [CULPRIT], 0)
    spaced = [replace(c, correct=" " + c.correct, wrong=" " + c.wrong) for c in found.split.held_out]
    before, after = tiny.margins(faulty, spaced), tiny.margins(twin, spaced)
    close(found.margins_after, after)
    (effect,) = found.neuron_effects
    close(effect.measured, (after - before)[before <= 0].mean())
    assert effect.predicted > 0
    assert found.repair.evidence == found.summary
    assert not tiny.leftovers(faulty)


def test_held_out_cases_cannot_steer_the_search(faulty):
    split = wb.split_cases(planted.cases())
    inverted = [replace(case, correct=case.wrong, wrong=case.correct) for case in split.held_out]
    one, other = (wb.diagnose(faulty, s, **QUICK) for s in (split, split._replace(held_out=inverted)))
    assert one.steps == other.steps
    assert other.verdict == "worse"
    with pytest.raises(wb.WorkbenchError, match="stands in both"):
        wb.diagnose(faulty, split._replace(held_out=split.search))


def test_a_step_that_harms_text_is_rejected_when_measured(monkeypatch):
    model = planted.faulty(harm=1.0)
    monkeypatch.setattr(search, "predict_harm", lambda *args: (torch.zeros(3 * 48), guard.predict_harm(*args)[1]))
    found = wb.diagnose(model, planted.cases(), retrain=False, **QUICK)
    assert any(step.neurons == [CULPRIT] and step.outcome == "harms text" for step in found.steps)
    assert CULPRIT not in found.repair.neurons
    assert CULPRIT in wb.diagnose(model, planted.cases(), max_perplexity_rise=1e6, **QUICK).repair.neurons


def test_harm_is_predicted_for_the_neuron_that_text_needs():
    model = planted.faulty(harm=0.5)
    guarded, other = guard.split_text(model, None, 300)
    assert not set(guarded) & set(other)
    harm, perplexity = guard.predict_harm(model, guarded, UnitIndex(model, wb.Neuron))
    assert wb.Neuron(*divmod(int(harm.argmax()), 48)) == CULPRIT
    assert perplexity == pytest.approx(float(perplexity_of(model, guarded)), rel=1e-4)


def test_random_labels_are_never_called_repaired(llama):
    for seed in range(5):
        rng = random.Random(seed)
        cases = [wb.Case(f"Item {rng.random()}", *rng.sample(["a", "the"], 2)) for _ in range(100)]
        found = wb.diagnose(llama, cases, max_perplexity_rise=1, controls=1, seed=seed, **QUICK)
        assert found.verdict in ("nothing found", "not generalised", "flipped", "worse")


def test_it_runs_on_every_family_and_reports_what_the_repair_does(model):
    """The labels are what the model says without one neuron, so there is something to find."""
    cases = [wb.Case(f"It is {n}", " a", " the") for n in range(100, 220)]
    cases = [
        wb.Case(c.prompt, *([" a", " the"][:: 1 if m > 0 else -1]))
        for c, m in zip(
            cases, tiny.margins(tiny.scaled_weights(model, wb.attribute(model, cases).top(3), 0), cases), strict=True
        )
    ]
    found = wb.diagnose(model, cases, max_neurons=3, max_perplexity_rise=10, controls=1, **QUICK)
    assert len(found.repair.neurons) <= 3
    # A case may have taken the spelling of the model's reply, which leaves the space to be joined.
    spaced = [wb.Case(c.prompt, f" {c.correct.strip()}", f" {c.wrong.strip()}") for c in found.split.held_out]
    with found.repair.applied(model):
        close(found.margins_after, tiny.margins(model, spaced))


def test_a_model_that_is_right_is_left_alone(faulty):
    found = wb.diagnose(tiny.scaled_weights(faulty, [CULPRIT], 0), planted.cases(), **QUICK)
    assert (found.verdict, found.repair.neurons) == ("no errors", [])


def test_ctrl_c_keeps_what_was_found(faulty, monkeypatch):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    loop = search.Search._add_units
    monkeypatch.setattr(search.Search, "_add_units", lambda self: interrupt(loop(self)))
    found = wb.diagnose(faulty, planted.cases(), **QUICK)
    assert (found.verdict, found.stopped) == ("repaired", "it was interrupted")
    monkeypatch.setattr("workbench.studies.repair.diagnosis.measure_controls", interrupt)
    with pytest.raises(KeyboardInterrupt) as second:
        wb.diagnose(faulty, planted.cases(), **QUICK)
    assert second.value.repair.neurons == [CULPRIT]


def test_a_diagnosis_prints_the_scale_of_a_unit_that_is_no_neuron(faulty):
    found = wb.diagnose(faulty, planted.cases(), max_neurons=1, controls=0, **QUICK)
    expert = wb.Expert(1, 2)
    repair = replace(found.repair, edit=found.repair.edit.with_scale(expert, 3))
    effects = [*found.neuron_effects, replace(found.neuron_effects[0], neuron=expert)]
    assert f"{expert}×3" in repr(replace(found, repair=repair, neuron_effects=effects))


def test_a_proposal_prefers_separating_cases_to_shifting_them():
    margins = torch.tensor([-1.0, 1.0])
    scores = torch.tensor([[-9.0, -2.0, -3.0], [4.0, 0.0, 0.0]])  # a big shift, a fix, and a better fix that harms text
    assert search.propose(margins, scores, torch.tensor([0, 0, 0.9]), 1, 0.0) == [(1, 0.0)]
    assert search.propose(margins, -scores, torch.tensor([9, 0, 9]), 1, 0.0, (0, 2)) == [(1, 2)]


def test_controls_match_layer_and_write_strength(model):
    neurons = [wb.Neuron(1, 3), wb.Neuron(1, 4), wb.Neuron(2, 9)]
    strengths = controls.write_strengths(model, tiny.CASES[:1], neurons)
    with model.record(neurons[0].site) as seen:
        tiny.margin(model, tiny.CASES[0])
    writes = seen[neurons[0].site][0, 1:, :, None] * matrix(Anatomy(model.hf).down[1]).T
    close(strengths[neurons[0].site], writes.square().sum(-1).mean(0).sqrt())
    stand_ins = controls.draw_stand_ins(Edit.of(neurons), strengths, random.Random(0)).units
    assert len({*neurons, *stand_ins}) == 6
    for neuron, stand_in in zip(neurons, stand_ins, strict=True):
        assert stand_in.layer == neuron.layer
        sizes = strengths[neuron.site].numpy()
        distance = np.abs(np.log(sizes.clip(1e-12)) - np.log(sizes[neuron.index].clip(1e-12)))
        assert (distance < distance[stand_in.index]).sum() < 20
