"""Ablation, exact effects, steering and plain activations."""

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close, far

import workbench as wb

UNITS = [wb.Neuron(0, 5), wb.Neuron(2, 47), wb.Head(1, 3), wb.Neuron(0, 5)]
REFERENCE = ["The river rose in the night.", "Seven boats were lost"]


def tokens_of(model, site, prompts):
    found = []
    for prompt in prompts:
        with model.record(site) as seen:
            model.hf(model.tokenize(prompt))
        found.append(seen[site][0])
    return found


@pytest.mark.parametrize(("options", "scale"), [({}, 0), ({"mode": "scale", "value": -2}, -2)])
def test_ablation_equals_changing_the_weights(model, options, scale):
    twin = tiny.scaled_weights(model, set(UNITS), scale)
    far(tiny.margins(twin), tiny.margins(model))
    with wb.ablate(model, UNITS, **options):
        close(wb.score(model, CASES).margins, tiny.margins(twin))  # with an edit inside the cached prefix
        close(tiny.margins(model), tiny.margins(twin))
        assert wb.generate(model, "The keys", max_new_tokens=6) == wb.generate(twin, "The keys", max_new_tokens=6)


@pytest.mark.parametrize("unit", UNITS[1:3], ids=str)
def test_set_mean_and_resample_put_in_the_stated_values(model, unit):
    def ablated(**options):
        with wb.ablate(model, unit, **options):
            return tokens_of(model, unit.site, [CASES[0].prompt])[0][:, unit.index]

    pool = torch.cat([tokens[1:, unit.index] for tokens in tokens_of(model, unit.site, REFERENCE)])
    assert (ablated(mode="set", value=1.5) == 1.5).all()
    mean = ablated(mode="mean", reference=REFERENCE)
    close(mean, pool.mean(0).expand_as(mean))
    drawn = ablated(mode="resample", reference=REFERENCE)
    assert torch.cdist(drawn.reshape(len(drawn), -1), pool.reshape(len(pool), -1), p=1).amin(1).max() < 1e-3
    if pool.count_nonzero() > 3:  # a ReLU neuron may be silent
        far(drawn, drawn[0])
        far(drawn, ablated(mode="resample", reference=REFERENCE, seed=1))


@pytest.mark.parametrize(
    "options",
    [{}, {"mode": "mean", "reference": CASES}, {"mode": "resample", "reference": REFERENCE}, {"positions": [3, -1]}],
    ids=["zero", "mean", "resample", "positions"],
)
def test_effects_equal_one_ablation_at_a_time(model, options):
    cases, candidates = CASES[:3], [*UNITS[:3], UNITS[1:3]]
    found = wb.effects(model, cases, candidates, **options)
    close(found.baseline, tiny.margins(model, cases))
    for candidate, changes in zip(candidates, found.changes, strict=True):
        with wb.ablate(model, candidate, **options):
            close(found.baseline + changes, tiny.margins(model, cases))


def test_the_last_position_of_a_case_is_the_one_that_predicts_its_answer(llama):
    case, last_layer = CASES[3], [[wb.Neuron(2, index) for index in range(48)]]  # its answers share " 9."
    everywhere = wb.effects(llama, case, last_layer).changes
    far(everywhere, 0)
    close(wb.effects(llama, case, last_layer, positions=-1).changes, everywhere)
    close(wb.effects(llama, case, last_layer, positions="generated").changes, everywhere)
    close(wb.effects(llama, case, last_layer, positions="prompt").changes, [[0.0]])


def test_resampling_draws_afresh_for_each_prompt_and_ignores_the_cache(llama):
    unit = wb.Neuron(0, 5)
    block = wb.ablate(llama, unit, mode="resample")  # and a block can be entered again
    with block:
        drawn = wb.activations(llama, [f"The number {n} is" for n in range(100, 200)], unit.site)[unit.site]
    assert len(drawn[:, unit.index].unique()) > 80
    with block, llama.record(unit.site) as steps:
        ids = llama.hf.generate(llama.tokenize("The keys"), max_new_tokens=5, min_new_tokens=5)
    with block, llama.record(unit.site) as at_once:
        llama.hf(ids[:, :-1])
    close(steps[unit.site], at_once[unit.site])


def test_the_mean_uses_all_of_a_long_reference(llama):
    texts, margins = ["7" * 9000, "so " * 5000], []
    for reference in (texts, texts[::-1]):
        with wb.ablate(llama, UNITS, mode="mean", reference=reference):
            margins.append(tiny.margins(llama))
    close(*margins)


def test_effects_inside_an_edit_of_the_stream(llama):
    with wb.steer(llama, "blocks.2.hook_resid_pre", torch.arange(32) / 10):
        found = wb.effects(llama, CASES, [UNITS[1]])
        with wb.ablate(llama, UNITS[1]):
            close(found.baseline + found.changes[0], tiny.margins(llama))


@pytest.mark.parametrize(
    ("units", "options", "message"),
    [
        (wb.Neuron(0, 48), {}, "neurons 0 to 47"),
        (wb.Neuron(3, 0), {}, "layers 0 to 2"),
        (wb.Neuron(-1, 0), {}, "out of range"),
        (wb.Head(0, 4), {}, "heads 0 to 3"),
        ([(0, 1)], {}, r"Give wb\.Neuron"),
        (UNITS, {"mode": "scale"}, "needs a finite number"),
        (UNITS, {"mode": "mean", "reference": wb.data_path("decimals.csv")}, "is a table"),
        (UNITS, {"value": 2}, "takes no value"),
        (UNITS, {"mode": "drop"}, "mode must be one of"),
    ],
)
def test_bad_ablations_are_explained(llama, units, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.ablate(llama, units, **options)


def test_units_take_array_integers_and_keep_their_kind():
    assert wb.Neuron(np.int64(1), torch.tensor(2)) == wb.Neuron(1, 2) != wb.Head(1, 2)
    with pytest.raises(wb.WorkbenchError, match="whole number"):
        wb.Neuron(1.5, 2)


@pytest.mark.parametrize("site", ["blocks.1.hook_resid_post", "blocks.1.attn.hook_z"])
def test_steering_adds_and_projection_removes(model, site):
    (plain,) = tokens_of(model, site, ["The keys"])
    direction = plain[1] + 0.3
    with wb.steer(model, site, direction.numpy(), strength=2, positions=-1):
        (steered,) = tokens_of(model, site, ["The keys"])
    close(steered, torch.cat([plain[:-1], plain[-1:] + 2 * direction]))
    with wb.project_out(model, site, direction):
        (projected,) = tokens_of(model, site, ["The keys"])
    column = direction.reshape(-1, 1)
    close(projected.flatten(1), plain.flatten(1) - plain.flatten(1) @ column @ torch.linalg.pinv(column))


def test_bad_directions_are_explained(llama):
    with pytest.raises(wb.WorkbenchError, match=r"needs \(32,\)"), wb.steer(llama, "blocks.0.hook_resid_pre", [1.0]):
        wb.score(llama, CASES)
    with pytest.raises(wb.WorkbenchError, match="all zeros"):
        wb.project_out(llama, "blocks.0.hook_resid_pre", torch.zeros(32))


def test_activations_equal_recordings(model):
    sites, prompts = ["blocks.0.attn.hook_z", "blocks.1.mlp.hook_post"], [case.prompt for case in CASES]
    for site in sites:
        tokens = tokens_of(model, site, prompts)
        close(wb.activations(model, prompts, sites)[site], torch.stack([row[-1] for row in tokens]))
        close(wb.activations(model, CASES, sites, position=2)[site], torch.stack([row[2] for row in tokens]))
        close(wb.activations(model, prompts, sites, position="all")[site], torch.cat(list(tokens)))
        close(wb.activations(model, CASES[3], site)[site][0], tokens_of(model, site, [prompts[3] + " 9."])[0][-1])
    with pytest.raises(wb.WorkbenchError, match="no position 90"):
        wb.activations(model, CASES, sites, position=90)
