"""Hypotheses on a model whose variable is known, and swaps against stock transformers."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest
import tiny
import torch

import workbench as wb
from workbench.studies.hypotheses import swaps as swaps_module
from workbench.studies.hypotheses.hypothesis import predict
from workbench.studies.hypotheses.pairs import Pair, draw_pairs
from workbench.studies.hypotheses.recording import Place, Recording
from workbench.studies.hypotheses.swaps import Swaps
from workbench.toolkit import MarginTask

FIXTURES = Path(__file__).parents[2] / "fixtures"
SIGN = wb.Hypothesis("the sign", lambda v: v["sign"], lambda v, sign: "a" if sign == "+" else "the")
AGE = wb.Hypothesis("the age", lambda v: v["age"] == "old", lambda v, is_old: "a" if is_old else "the")


@pytest.fixture(autouse=True, scope="module")
def shorter():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(swaps_module, "ROUNDS", 1)
        yield


@pytest.fixture(scope="module")
def found(shorter):
    model = planted.relaying()
    repair = wb.Repair.of(model, [planted.READER])
    return wb.compare_hypotheses(model, planted.signs(), [AGE, SIGN], repair=repair)


def test_the_planted_variable_wins_in_its_own_channel(found):
    assert found.best == "the sign" and found["the sign"].interchange == 1
    assert not found["the age"].holds and found["the age"].interchange < 0.7
    subspace = found["the sign"].subspace
    assert (subspace.site, subspace.position, subspace.basis.shape) == ("blocks.1.hook_resid_pre", -1, (32, 1))
    assert abs(subspace.basis[2, 0]) > 0.95
    assert found["the sign"].controls["random subspace"] < 0.6 and found["the sign"].controls["whole vector"] == 1


def test_its_writer_and_reader_are_found_and_a_repair_of_the_reader_needs_it(found):
    for group, unit in ((found.writers, planted.WRITER), (found.readers, planted.READER)):
        assert group.units[0] == unit and group.measured > 0.9 and abs(group.control) < 0.1
    assert found.through_subspace.share > 0.3 and abs(found.through_subspace.control) < 0.2


def test_a_repair_that_has_nothing_to_do_with_it_does_not_act_through_it():
    model = planted.relaying()
    other = wb.Repair.of(model, [planted.BYSTANDER], offset=0.05)
    assert abs(wb.compare_hypotheses(model, planted.signs(), SIGN, repair=other).through_subspace.share) < 0.1


def test_a_unit_shows_its_share_in_place_of_unexplained(found):
    explained = wb.explain(planted.relaying(), planted.signs(), [planted.WRITER, wb.Neuron(0, 0)], hypotheses=found)
    assert explained[0].role.startswith("writes about") and explained[1].role is None
    failing = replace(explained[0], score=0.0)
    assert failing.label == failing.role and "unexplained" not in repr(failing)


def test_no_winner_among_false_hypotheses_or_in_a_random_model(llama):
    false = wb.compare_hypotheses(planted.relaying(), planted.signs(), AGE)
    assert false.best is None and false.writers is None and repr(false).startswith("No hypothesis holds")
    assert wb.compare_hypotheses(llama, planted.signs(), [SIGN, AGE]).best is None


def test_a_control_that_does_as_well_takes_the_win_away(found):
    test = found["the sign"]
    assert not replace(test, controls=test.controls | {"arbitrary variable": 0.99}).holds


def test_the_arbitrary_variable_is_never_the_real_one_in_disguise():
    model, cases = planted.relaying(), planted.signs()
    tests = [wb.compare_hypotheses(model, cases, SIGN, seed=seed)["the sign"] for seed in range(3)]
    assert all(0.1 < test.controls["arbitrary variable"] < 0.7 for test in tests)


def test_with_no_hypotheses_it_explains_what_the_model_does_and_not_what_is_right():
    cases = [replace(case, correct="a", wrong="the") for case in planted.signs()]
    guessed = wb.compare_hypotheses(planted.relaying(), cases)
    assert guessed.best == "the value of sign" and guessed[guessed.best].agreement_on_errors == 1


def test_held_out_cases_cannot_reach_the_subspace():
    model, split = planted.relaying(), wb.split_cases(planted.signs())
    other = split._replace(
        held_out=[replace(case, prompt=case.prompt.replace("things", "thing")) for case in split.held_out]
    )
    one, two = (wb.compare_hypotheses(model, cases, SIGN)["the sign"].subspace.basis for cases in (split, other))
    tiny.close(one.abs(), two.abs())


def test_a_subspace_steers_saves_and_loads(found, tmp_path, llama):
    model, cases = planted.relaying(), planted.signs()[:8]
    subspace = wb.Subspace.load(found["the sign"].subspace.save(tmp_path / "sign.json"))
    for loaded in (subspace, wb.Subspace.load(FIXTURES / "subspace-v1.json")):
        with loaded.steered(model, "+"):
            assert list(wb.score(model, cases).success) == [case.correct == "a" for case in cases]
    with pytest.raises(wb.WorkbenchError, match="already exists"):
        subspace.save(tmp_path / "sign.json")
    with pytest.raises(wb.WorkbenchError, match="other weights"):
        subspace.steered(llama, "+")
    with pytest.raises(wb.WorkbenchError, match="had no value"):
        subspace.steered(model, "-")
    bad_centres = [{"centres": {"+": centre}} for centre in ([1.0, 2.0], [float("nan")])]
    for change in ({"directions": [[1.0, 1.0]]}, {"directions": []}, *bad_centres):
        (tmp_path / "bad.json").write_text(json.dumps(subspace.to_dict() | change))
        with pytest.raises(wb.WorkbenchError, match="damaged"):
            wb.Subspace.load(tmp_path / "bad.json")


@pytest.mark.parametrize("packs", [True, False])
def test_a_swap_is_that_of_a_plain_hook_on_prompts_of_unequal_length(model, packs, monkeypatch):
    if not packs:
        monkeypatch.setattr("workbench.running.runner.may_pack", lambda model: False)
    cases = [wb.Case(f"In the old town by the river, {n} of them", "are", "is") for n in (7, 12, 305)]
    pairs = [Pair(0, 2, "is", True), Pair(0, 1, "are", False), Pair(2, 0, "is", True)]
    recording = Recording(MarginTask(model, cases), [0, 1, 2], pairs)
    place = Place(0, recording.tokens.index(" of") - 1)  # each number's last digit
    basis = torch.linalg.qr(torch.randn(32, 4, generator=torch.Generator().manual_seed(0))).Q
    measured = Swaps(recording, pairs, place).margins(basis, "")

    def last_digit(row):
        return model.tokenize(cases[row].prompt.removesuffix(" of them")).shape[1] - 1

    expected = []
    for pair in pairs:
        with torch.no_grad():
            source = model.hf(model.tokenize(cases[pair.source].prompt), output_hidden_states=True).hidden_states[1]

        def swap(module, args, pair=pair, source=source):
            stream, at = args[0].clone(), last_digit(pair.base)
            stream[0, at] += (source[0, last_digit(pair.source)] - stream[0, at]) @ basis @ basis.T
            return stream, *args[1:]

        with model.hf.get_submodule(model.structure.blocks[1]).register_forward_pre_hook(swap):
            other = "is" if pair.target == "are" else "are"
            expected.extend(tiny.margins(model, [wb.Case(cases[pair.base].prompt, f" {pair.target}", f" {other}")]))
    tiny.close(measured, expected)


def test_half_of_the_pairs_change_and_contested_ones_are_preferred():
    cases = planted.signs()
    sign, age = predict(SIGN, cases), predict(AGE, cases)
    pairs = draw_pairs(sign, [age], [case.correct for case in cases], range(len(cases)), 400, np.random.default_rng(0))
    assert [pair.target != cases[pair.base].correct for pair in pairs] == [True, False] * 200
    assert np.mean([age.answer(pair.base, pair.source) != pair.target for pair in pairs]) > 0.7


def test_answers_may_come_from_the_other_case(llama):
    names = ["a", "the", "of", "to", "in"]
    slots = {"n": range(20), "word": names}
    cases = wb.template_cases("{n} {word} and", slots, correct="{word}", wrong="is", related="{n}")
    copy = wb.Hypothesis("the word", lambda v: v["word"], lambda v, word: word)
    test = wb.compare_hypotheses(llama, cases, copy)["the word"]
    assert any(pair.target != cases[pair.base].correct for pair in test.pairs) and not test.holds


def test_a_files_other_columns_are_the_values(tmp_path):
    rows = [f"{case.prompt},{case.correct},{case.wrong},{case.values['sign']}" for case in planted.signs()]
    (tmp_path / "cases.csv").write_text("\n".join(["prompt,correct,wrong,sign", *rows]))
    assert wb.read_cases(tmp_path / "cases.csv")[0].values == {"sign": "+"}
    assert wb.compare_hypotheses(planted.relaying(), tmp_path / "cases.csv", SIGN).best == "the sign"


@pytest.mark.parametrize(
    ("hypotheses", "message"),
    [
        (replace(SIGN, variable=lambda v: v["colour"]), "With n=0.*the variable of 'the sign' raised KeyError"),
        (replace(SIGN, answer=lambda v: "a"), "the answer of 'the sign' raised TypeError"),
        (replace(SIGN, answer=lambda v, sign: sign == "+"), "must be the text"),
        (replace(SIGN, answer=lambda v, sign: sign), "never predicts one of a case's own answers"),
        (replace(SIGN, variable=lambda v: 1), "is 1 in every case.*Add cases"),
        (replace(SIGN, answer=lambda v, sign: "a"), "same answer whatever its variable"),
        ([SIGN, replace(SIGN, name="twin")], "cannot tell 'the sign' from 'twin'.*Add cases"),
        ([SIGN, SIGN], "Rename one"),
        (["the sign"], "list of wb.Hypothesis"),
    ],
)
def test_a_hypothesis_that_cannot_be_tested_is_refused(llama, hypotheses, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.compare_hypotheses(llama, planted.signs(), hypotheses)


def test_cases_that_cannot_test_it_are_refused(llama):
    with pytest.raises(wb.WorkbenchError, match="has no values"):
        wb.compare_hypotheses(llama, planted.cases(), SIGN)
    with pytest.raises(wb.WorkbenchError, match=r"usable pairs.*Add unrelated cases"):
        wb.compare_hypotheses(llama, planted.signs()[::13], SIGN)
