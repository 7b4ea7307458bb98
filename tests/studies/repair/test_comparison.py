"""Comparing edits."""

import planted
import pytest
import tiny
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
