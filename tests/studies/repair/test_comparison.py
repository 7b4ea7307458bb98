"""Comparing edits."""

from contextlib import contextmanager

import planted
import pytest
import tiny
import torch
from planted import CULPRIT
from tiny import close

import workbench as wb


def test_each_edit_is_measured_alone_against_the_unedited_model():
    model, cases, text = planted.faulty(harm=1), planted.cases(40), tiny.TEXT[:2]
    edits = {"culprit": wb.ablate(model, CULPRIT), "other": wb.ablate(model, wb.Neuron(0, 0))}
    found = wb.compare_edits(model, cases, edits, text=text)
    for name, units in {"unedited": [], "culprit": [CULPRIT], "other": [wb.Neuron(0, 0)]}.items():
        twin = tiny.scaled_weights(model, units, 0)
        close(found.margins[name], wb.score(twin, cases).margins)
        close(found.perplexities[name], float(wb.perplexity(twin, text)))
    frame = found.to_frame().set_index(["edit", "group"])
    assert (
        frame.loc["unedited", "accuracy"].tolist()
        == (frame.loc["culprit", "accuracy"] - frame.loc["culprit", "change"]).tolist()
    )
    assert frame.loc[("culprit", "plus"), "change_low"] > 0.5 > frame.loc[("other", "plus"), "change_high"]


@pytest.mark.parametrize(("edits", "message"), [({"a": [CULPRIT]}, "`with` blocks"), ([], "must be a dict")])
def test_bad_input(llama, edits, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare_edits(llama, tiny.CASES, edits)


def test_your_own_edits_get_the_verdict_of_a_diagnosis():
    model = planted.speaking()
    diagnosis = wb.diagnose(model, planted.cases(), text_tokens=300, verbose=False)
    noise = 3 * torch.randn(32, generator=torch.Generator().manual_seed(0)) * (torch.arange(32) > 2)
    edits = {
        "<b>same": wb.ablate(model, CULPRIT),
        "idle": wb.ablate(model, wb.Neuron(0, 0)),
        "rough": both(wb.ablate(model, CULPRIT), wb.steer(model, "blocks.2.hook_resid_post", noise)),
    }
    found = wb.compare_edits(model, diagnosis, edits)
    assert [method.verdict for method in found] == ["repaired", "repaired", "not generalised", "harmful"]
    assert diagnosis.summary.startswith(found["<b>same"].summary) and found["idle"].against_repair == "worse"
    assert found["rough"].changed_replies > 0.5 and found["rough"].kl > 0.1
    assert "&lt;b&gt;same" in wb.plot(found).data[1].name

    with pytest.raises(wb.WorkbenchError, match="acts only at some tokens"):
        wb.compare_edits(model, diagnosis, {"late": wb.ablate(model, CULPRIT, positions=-1)})
    with pytest.raises(wb.WorkbenchError, match="split_cases"):
        wb.compare_edits(model, planted.cases(), edits, keep=tiny.CASES)


@contextmanager
def both(one, other):
    with one, other:
        yield
