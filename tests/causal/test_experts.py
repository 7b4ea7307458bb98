"""Experts, their neurons and their routers, against stock transformers."""

import json
from pathlib import Path

import numpy as np
import pytest
import references
import shrinking
import tiny
import torch
from tiny import CASES, TEXT, close

import workbench as wb

ROUTER, WEIGHTS, NEURONS = (f"blocks.1.mlp.hook_{kind}" for kind in ("router", "expert_weights", "post"))
PROMPT = CASES[0].prompt


@pytest.fixture
def mixtral():
    model = wb.load(shrinking.stock("mixtral"), tiny.tokenizer())
    yield model
    assert not tiny.leftovers(model) and not any("hook_" in path for path, _ in model.hf.named_modules())


def test_the_sites_hold_what_the_stock_model_computes(mixtral):
    ids, experts = mixtral.tokenize(PROMPT), mixtral.hf.model.layers[1].mlp.experts
    expected = mixtral.hf(ids, output_router_logits=True)
    with mixtral.record(ROUTER, WEIGHTS, NEURONS, "blocks.1.hook_mlp_out") as seen:
        close(tiny.logits(mixtral, ids), expected.logits)
    close(seen[ROUTER][0], expected.router_logits[1])
    top = seen[ROUTER][0].topk(2)
    close(seen[WEIGHTS][0], torch.zeros(ids.shape[1], 6).scatter(1, top.indices, top.values.softmax(1)))
    by_expert = seen[NEURONS][0].unflatten(1, (6, -1))
    assert torch.equal(by_expert.any(2), seen[WEIGHTS][0] > 0)
    close(
        torch.einsum("te,ten,edn->td", seen[WEIGHTS][0], by_expert, experts.down_proj), seen["blocks.1.hook_mlp_out"][0]
    )
    routing = wb.routing(mixtral, PROMPT)
    close(routing.weights[1], seen[WEIGHTS][0])
    assert len(routing.to_frame()) == 4 * ids.shape[1] * 2 and "".join(routing.tokens[1:]) == PROMPT


def test_an_experts_neurons_together_are_the_expert(mixtral):
    (expert,) = wb.attribute(mixtral, CASES, units="experts").top(1)
    one, other = wb.effects(mixtral, CASES, [expert, expert.neurons(mixtral)]).changes
    close(one, other)
    by_neuron = wb.attribute(mixtral, CASES)
    close(
        sum(map(by_neuron.__getitem__, expert.neurons(mixtral))), wb.attribute(mixtral, CASES, units="experts")[expert]
    )
    assert "does not see an ablation change the choice of experts" in repr(by_neuron)


def test_a_router_score_changes_the_choice_and_a_weight_runs_an_expert_that_was_not_chosen(mixtral):
    before = wb.routing(mixtral, PROMPT).weights[1]
    busiest = int((before > 0).sum(0).argmax())
    with wb.ablate(mixtral, wb.RouterScore(1, busiest), mode="set", value=-1e4):
        after = wb.routing(mixtral, PROMPT).weights[1]
    assert not after[:, busiest].any() and ((after > 0).sum(1) == 2).all()
    only = torch.eye(6)[3]
    with mixtral.edit(WEIGHTS, lambda weights: only.expand_as(weights)):
        forced = references.margins(mixtral)
    with wb.ablate(mixtral, wb.RouterScore(1, 3), mode="set", value=1e4):
        close(forced, references.margins(mixtral))


def test_means_and_samples_of_a_neuron_come_from_its_experts_own_tokens(mixtral):
    values = wb.activations(mixtral, TEXT[0][:300], NEURONS, position="all")[NEURONS][1:, 50]
    neuron, own = wb.Neuron(1, 50), values[values != 0]
    assert 0 < len(own) < len(values)
    with wb.ablate(mixtral, neuron, mode="mean", reference=TEXT[0][:300]):
        close(wb.activations(mixtral, PROMPT, NEURONS)[NEURONS][0, 50], own.mean())
    with wb.ablate(mixtral, neuron, mode="resample", reference=TEXT[0][:300]):
        drawn = wb.activations(mixtral, PROMPT, NEURONS, position="all")[NEURONS][:, 50]
    assert (drawn[:, None] - own).abs().amin(1).max() < 1e-4 and len(drawn.unique()) > 3


def test_a_diagnosis_can_choose_experts(mixtral):
    """The right answers are those that the model gives without one expert."""
    cases = wb.decimal_cases(120, chat=False, phrasings=["bigger", "smaller"])
    experts = [wb.Expert(layer, index) for layer in range(4) for index in range(6)]
    found = wb.effects(mixtral, cases, experts)
    healthy = found.baseline + found.changes
    best = (np.sign(healthy) != np.sign(found.baseline)).sum(1).argmax()
    cases = [
        wb.Case(case.prompt, *(case.correct, case.wrong)[:: 1 if margin > 0 else -1])
        for case, margin in zip(cases, healthy[best], strict=True)
    ]
    settings = {"max_neurons": 4, "max_perplexity_rise": 10, "controls": 1, "text_tokens": 100, "verbose": False}
    steps = wb.diagnose(mixtral, cases, experts=True, **settings).steps
    assert any(isinstance(unit, wb.Expert) for step in steps for unit in step.neurons)


def test_format_version_3_opens(tmp_path):
    repair = wb.Repair.load(path := Path(__file__).parents[1] / "fixtures" / "repair-v3.json")
    assert repair.units == [wb.Neuron(0, 50), wb.Expert(1, 2), wb.RouterScore(2, 3)] and repair.expert_scales == [0, 2]
    assert repair.to_dict() == json.loads(path.read_text()) | {"version": 4, "kind": "scales"}
    assert "1 neurons and 1 experts and 1 router scores" in repr(repair)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_offloaded_experts(mixtral, tmp_path, dtype):
    places = {"model.layers.1": "disk"} | {f"model.layers.{layer}": "cpu" for layer in (0, 2, 3)}
    places |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places, "dtype": dtype, "offload_folder": tmp_path / "disk"}
    moved = wb.load(type(mixtral.hf).from_pretrained(mixtral.save(tmp_path / "model"), **options), tiny.tokenizer())
    assert moved.sites == mixtral.sites and not moved.structure.off
    found, expected = (wb.attribute(each, CASES, units="experts").scores for each in (moved, mixtral))
    assert np.linalg.norm(found - expected) < (1e-3 if dtype == "float32" else 0.5) * np.linalg.norm(expected)


def test_bad_input(mixtral, llama):
    for call, message in (
        (lambda: wb.ablate(mixtral, wb.Expert(1, 6)), "has experts 0 to 5"),
        (lambda: wb.Expert(9, 0).neurons(mixtral), "has layers 0 to 3"),
        (lambda: wb.ablate(llama, wb.Expert(1, 0)), "not a mixture of experts"),
        (lambda: wb.routing(llama, PROMPT), "not a mixture of experts"),
        (lambda: wb.diagnose(llama, CASES, experts=True), "not a mixture of experts"),
        (lambda: wb.attribute(mixtral, CASES, units="expert"), "units must be one of"),
        (lambda: wb.attribute(mixtral, CASES, method="relp"), "role of each weight"),
        (lambda: wb.Repair.of(mixtral, [wb.Expert(0, 0)], offset=1), "no offset"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            call()
