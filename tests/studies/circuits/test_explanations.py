"""Explanations of planted neurons: one that the answer uses, one that it ignores, and noise."""

import numpy as np
import planted
import pytest
import tiny
import torch
from tiny import close

import workbench as wb
from workbench.studies.circuits.explaining import best_variable, code_variable, fit_table, r_squared

CASES = planted.cases(120)
IDLE = wb.Neuron(1, 8)


@pytest.fixture(scope="module")
def faulty():
    """IDLE is a copy of the culprit that writes almost nothing."""
    model = planted.faulty()
    mlp = model.hf.model.layers[1].mlp
    with torch.no_grad():
        for projection in (mlp.gate_proj, mlp.up_proj):
            projection.weight[IDLE.index] = projection.weight[planted.CULPRIT.index]
        mlp.down_proj.weight[:, IDLE.index] *= 1e-6
    return model


def test_a_used_neuron_is_explained_and_an_idle_copy_fails_interchange(faulty):
    used, idle = found = wb.explain(faulty, CASES, [planted.CULPRIT, IDLE], variables={"sign": lambda c: c.prompt[-1]})
    assert (used.variable, used.position, used.explained) == ("sign", len(found.tokens) - 1, True)
    assert used.score > 0.95 > 0.25 > used.control and used.table["+"] > 1 > used.table["="]
    assert idle.holds and not idle.explained and idle.label == "unexplained" and "fails interchange" in repr(idle)
    with wb.ablate(faulty, planted.CULPRIT):
        moved = wb.score(faulty, CASES[::2]).margins.mean()
    plus, equals = (wb.score(faulty, CASES[start::2]).margins.mean() for start in (0, 1))
    assert np.sign(used.carries) == np.sign((moved - plus) * (-equals - plus))


def test_random_neurons_that_follow_the_sign_are_not_explained_by_it(faulty):
    found = wb.explain(faulty, CASES, [wb.Neuron(1, index) for index in range(30)])
    assert sum(each.holds for each in found) > 10
    assert [each.unit for each in found if each.explained] == [planted.CULPRIT]
    few = wb.explain(faulty, CASES[:16], planted.CULPRIT)
    assert few[0].label == "untested" and "Give more cases" in repr(few)


def test_a_variable_that_fits_only_the_known_cases_does_not_hold(llama):
    cases = [wb.Case(text[:40], "a", "b") for text in tiny.read_text()]
    split, unit = wb.split_cases(cases), wb.Neuron(2, 3)
    listed = [case for part in split for case in part]
    values = wb.activations(llama, listed, unit.site)[unit.site][:, unit.index].numpy()
    (true,) = wb.explain(llama, split, unit, variables={"itself": values})
    assert true.variable == "itself" and true.holds
    values[-len(split.held_out) :] = np.random.default_rng(0).permutation(values[-len(split.held_out) :])
    (false,) = wb.explain(llama, split, unit, variables={"itself": values})
    assert false.variable == "itself" and not false.holds and false.p_value is None


def test_a_unit_is_explained_at_the_token_where_it_acts(llama):
    cases = [wb.Case(f"{n % 7} {'+=#'[n % 3]} {n} is", " a", " the") for n in range(10, 100)]
    unit = wb.Neuron(0, 1)
    (found,) = wb.explain(llama, cases, unit)
    assert found.position > 0 and found.table


def test_heads_and_neurons_of_every_family_can_be_explained(model):
    cases = [wb.Case(f"{n % 7} {'+=#'[n % 3]} {n} is", " a", " the") for n in range(10, 50)]
    head, neuron = wb.explain(model, cases, [wb.Head(1, 1), wb.Neuron(0, 1)])
    assert head.table and neuron.table and neuron.position > 0


def test_a_unit_that_never_varies_is_unexplained(faulty):
    silent = tiny.scaled_weights(faulty, [], 1)
    silent.hf.model.layers[1].mlp.up_proj.weight.data[3] = 0
    (found,) = wb.explain(silent, CASES, wb.Neuron(1, 3))
    assert found.variable is None and "constant" in repr(found)


def test_choosing_a_variable_leaves_out_whole_related_sets_and_finds_pairs():
    rng, rows, sets = np.random.default_rng(0), np.arange(80), np.arange(80) // 2
    one, two = rng.integers(2, size=(2, 80))
    values = (one ^ two)[:, None] + rng.normal(0, 0.1, (80, 1))
    values -= values.mean()
    variables = [code_variable(name, column.tolist()) for name, column in (("one", one), ("two", two))]
    merit, best = best_variable(variables, values, rows, sets)
    assert set(best.name.split(" with ")) == {"one", "two"}
    guesses = [fit_table(best, values, rows[sets != sets[row]])[best.codes[row]] for row in rows]
    close(merit + 0.1, r_squared(np.array(guesses), values), 2e-3)


def test_bad_input(llama):
    for units, variables, message in (
        ([], None, "no units"),
        (wb.Neuron(9, 0), None, "out of range"),
        (IDLE, ["group"], "must map names"),
        (IDLE, {"x": [1, 2]}, "'x' has 2 values"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.explain(llama, CASES, units, variables=variables)
