"""Circuits, against interventions by plain hooks."""

import json
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
import planted
import pytest
import shrinking
import tiny
import torch
from tiny import close

import workbench as wb
from workbench.measure.margins import MarginTask
from workbench.measure.slots import Slots
from workbench.running import runner
from workbench.running.packing import Tokens
from workbench.studies.circuits.masks import Contrast, EdgeMask

CASES = planted.pairs(15)
HELD_OUT = wb.split_cases(CASES).held_out
FIXTURE = Path(__file__).parents[2] / "fixtures" / "circuit-v1.json"


def replaced(model, case, sites, keep, values=None):
    """The stock margin, with the units that `keep` rejects at their counterfactual values."""
    if values is None:
        with model.record(sites) as values:
            tiny.margins(model, [replace(case, prompt=case.counterfactual)])
    with ExitStack() as stack:
        for site in sites:
            gone = [index for index in range(values[site].shape[2]) if not keep(site, index)]

            def copy(x, gone=gone, source=values[site]):
                x[:, :, gone] = source[:, :, gone]

            stack.enter_context(model.edit(site, copy))
        return tiny.margins(model, [case])[0]


def check_against_hooks(model, found, endings):
    sites, own = [site for site in model.sites if site.endswith(endings)], {(u.site, u.index) for u in found.units}
    keeps = (lambda *_: True, lambda *_: False, lambda *unit: unit in own, lambda *unit: unit not in own)
    full, empty, alone, without = ([replaced(model, case, sites, keep) for case in HELD_OUT] for keep in keeps)
    close([found.full, found.empty, found.alone], [full, empty, alone])
    gap = np.mean(full) - np.mean(empty)
    close([found.faithfulness * gap, found.completeness * gap], np.mean([alone, without], 1) - np.mean(empty))
    close(found.errors * gap, np.subtract(alone, full))


@pytest.mark.usefixtures("any_gap")
def test_faithfulness_and_completeness_are_real_interventions(model):
    found = wb.circuit(model, CASES, size=20, steps=2)
    assert len(set(found.units)) == 20 and found.kinds == ["neurons", "heads"]
    check_against_hooks(model, found, ("hook_z", "mlp.hook_post"))


@pytest.mark.usefixtures("any_gap")
def test_experts_and_features_join_where_they_are_present(llama):
    mixture = wb.load(shrinking.stock("granitemoe"), tiny.tokenizer())
    found = wb.circuit(mixture, CASES, size=300, steps=1)
    assert {type(unit) for unit in found.units} == {wb.Neuron, wb.Head, wb.Expert}
    check_against_hooks(mixture, found, ("hook_z", "mlp.hook_post", "expert_weights"))
    sae = torch.nn.Sequential(torch.nn.Linear(32, 8), torch.nn.Linear(8, 32))
    sae.encode, sae.decode = sae
    wb.attach_sae(llama, sae, "blocks.1.hook_resid_post")
    assert "features" in wb.circuit(llama, CASES, size=4, steps=0).kinds
    check_against_hooks(llama, wb.circuit(llama, CASES, units="features", size=4, steps=1), ("acts_post",))


def test_a_planted_neuron_is_the_whole_circuit_and_a_random_one_is_none():
    found = wb.circuit(planted.faulty(), CASES, units="neurons", size=1)
    assert found.units == [planted.CULPRIT] and "gets only 0%" in repr(found)
    close([found.faithfulness, found.completeness, found.curve[0].random], [1, 0, 0], 0.02)
    assert {(edge.source, edge.target) for edge in found.edges} >= {
        ("embedding", planted.CULPRIT),
        (planted.CULPRIT, "logits"),
    }
    assert found.tokens[found.nodes[0].position] == "+"
    close(found.nodes[0].effect, (found.full - found.empty).mean(), 0.1)


@pytest.mark.usefixtures("any_gap")
def test_cases_with_no_counterfactual_use_means_by_position_of_the_other_cases(llama):
    cases = [wb.Case(f"{a} {b} is", " a", " the") for a in range(4) for b in range(4)]
    found, split = wb.circuit(llama, cases, units="heads", size=3, steps=1), wb.split_cases(cases)
    sites = [site for site in llama.sites if site.endswith("hook_z")]
    with llama.record(sites) as seen:
        wb.score(llama, split.search + split.validation)
    means, own = {site: seen[site].mean(0, keepdim=True) for site in sites}, {(u.site, u.index) for u in found.units}
    close(found.alone, [replaced(llama, case, sites, lambda *unit: unit in own, means) for case in split.held_out])
    assert "16 of the 16 cases have no counterfactual, and use means" in repr(found)


@pytest.mark.usefixtures("any_gap")
def test_held_out_cases_choose_nothing(llama):
    split = wb.split_cases(CASES)
    other = split._replace(held_out=[replace(case, correct=" of") for case in split.held_out])
    assert wb.circuit(llama, split, size=9, steps=3).units == wb.circuit(llama, other, size=9, steps=3).units


def test_learning_lowers_the_error_on_held_out_cases(llama):
    before, after = (wb.circuit(llama, planted.pairs(60), size=24, steps=steps) for steps in (0, 60))
    assert np.abs(after.errors).mean() < 0.8 * np.abs(before.errors).mean()


@pytest.mark.usefixtures("any_gap")
def test_an_edge_between_units_is_a_finite_difference(llama):
    split = wb.split_cases(CASES)
    found = wb.circuit(
        llama, split._replace(search=split.search[:1], validation=split.search[1:3]), units="neurons", size=144
    )
    edge = next(
        e
        for e in found.edges
        if isinstance(e.target, wb.Neuron) and getattr(e.source, "layer", 9) + 1 == e.target.layer
    )
    slopes = []
    for case in split.search[:3]:
        sites = [edge.source.site, edge.target.site]
        with llama.record(sites) as other:
            tiny.margins(llama, [replace(case, prompt=case.counterfactual)])
        ends = []
        for step in (0.05, -0.05):
            only = torch.eye(48)[edge.source.index]
            with (
                llama.edit(sites[0], lambda x, by=step * only, z=other[sites[0]]: x + by * (x - z)),
                llama.record(sites) as moved,
            ):
                tiny.margins(llama, [case])
            with llama.edit(sites[1], lambda x, z=moved[sites[1]]: torch.lerp(x, z, torch.eye(48)[edge.target.index])):
                ends.append(tiny.margins(llama, [case])[0])
        slopes.append((ends[0] - ends[1]) / 0.1)
    close(edge.weight, np.mean(slopes), 2e-3)


def test_a_mask_of_edges_runs_from_the_counterfactual_to_the_prompt(model, family):
    if family == "opt-350m":
        return
    cases, masked = Contrast(MarginTask(model, CASES[:3])), EdgeMask(model)
    cases.prepare(masked.sites, [0])
    (batch,) = runner.plan(model, cases.task.sequences, share="prefix", cache=cases.cached)
    reference = cases.reference(batch)
    listed = [CASES[row] for row in batch.rows]

    def values(mask):
        return masked.values(cases.task, batch, reference, mask)

    close(values(torch.ones(len(masked))), tiny.margins(model, listed))
    close(values(torch.zeros(len(masked))), tiny.margins(model, [replace(c, prompt=c.counterfactual) for c in listed]))
    at = next(
        n for n in range(len(masked)) if masked.edge(n)[0] == wb.Head(0, 1) and wb.Head(2, 3) in masked.edge(n)[1].parts
    )
    path = wb.patch_paths(model, listed, wb.Head(2, 3), via=masked.edge(at)[1].via)
    close(values(1 - torch.eye(len(masked))[at]), path.baseline + path.changes[:, 0, 1])
    mask, step = (torch.rand(len(masked), generator=torch.Generator().manual_seed(seed)) for seed in (0, 1))
    (slope,) = torch.autograd.grad(values(mask.requires_grad_()).sum(), mask)
    close(slope @ step, (values(mask + step / 500) - values(mask - step / 500)).sum() * 250, 0.02)


def test_eap_ig_scores_of_the_embeddings_edges_add_up_to_the_whole_effect(llama, monkeypatch):
    monkeypatch.setattr(EdgeMask, "STEPS", 200)
    cases, masked = Contrast(MarginTask(llama, CASES[:1])), EdgeMask(llama)
    cases.prepare(masked.sites, [0])
    scores = cases.total(lambda batch, reference: masked.scores(cases.task, batch, reference))
    gap = -np.diff(tiny.margins(llama, [CASES[0], replace(CASES[0], prompt=CASES[0].counterfactual)]))[0]
    close(sum(score for n, score in enumerate(scores) if masked.edge(n)[0] == "embedding"), gap, 0.05)


def test_the_planted_circuit_of_edges():
    found = wb.circuit(planted.faulty(), CASES, units="edges", size=3, steps=0)
    assert {edge[:2] for edge in found.edges} == {
        ("embedding", "L1.MLP"),
        ("L1.MLP", "logits"),
        ("embedding", "logits"),
    }
    close(found.faithfulness, 1, 0.05)


def test_prompts_line_up_by_their_common_tokens():
    rows = [
        (1, 5, 9, 7, 2, 6, 9, 8, 3),
        (1, 5, 5, 9, 4, 4, 2, 7, 9, 6, 3),
        (1, 8, 9, 6, 2, 4, 9, 5, 5, 3),
        (1, 8, 9, 8, 2, 8, 9, 8, 3),
    ]
    slots = Slots([Tokens(ids, len(ids)) for ids in rows])
    columns = slots.tokens().T.tolist()
    assert [7, 4, 6, 8] in columns and [8, 6, 5, 8] in columns and columns[-1] == [3] * 4
    assert all((row.diff() > 0).all() for row in slots.by_row)


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([CASES[0], *(replace(case, counterfactual="No") for case in CASES[1:])], {}, "Case 2: The prompt has"),
        ([*CASES, replace(CASES[0], counterfactual=CASES[0].prompt)], {}, "Case 16: The counterfactual is identical"),
        (CASES, {"units": "heads", "size": 13}, "the model has 12 heads"),
        (CASES, {"units": "experts"}, "not a mixture of experts"),
        (CASES, {"units": "features"}, "No SAE is attached"),
        (CASES, {"units": ["edges", "heads"]}, "'edges' alone"),
        (CASES, {"metric": lambda logits, case: 0 * logits[0]}, "no behaviour for a circuit"),
        (wb.Split(CASES[:8], CASES[8:14], CASES[14:]), {}, "at least 3 unrelated cases held out"),
        (
            [wb.Case("", f"{n} keys are here", f"{n} keys is here") for n in range(20)],
            {},
            "Case 1: Means need a prompt",
        ),
        (CASES[:4], {}, "Too few cases"),
    ],
)
def test_bad_input(llama, cases, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.circuit(llama, cases, **options)


@pytest.mark.usefixtures("any_gap")
def test_a_few_pairs_of_unequal_length_are_left_out_and_named(llama):
    with pytest.warns(UserWarning, match="1 of 16 cases are left out.*Case 16"):
        found = wb.circuit(
            llama, [*CASES, wb.Case("A pen", " a", " the", counterfactual="A very old pen")], size=2, steps=0
        )
    assert found.n_searched + len(found.prompts) == 15 and "left out" in repr(found)


def test_a_counterfactual_that_leaves_the_answer_alone_gives_no_faithfulness():
    cases = [wb.Case(f"{n} red things=", " the", " a", counterfactual=f"{n} old things=") for n in range(40)]
    found = wb.circuit(planted.faulty(), cases, size=4, steps=0)
    assert np.isnan(found.faithfulness) and "hardly a change (see Case" in repr(found)


def test_a_task_that_the_model_cannot_do_gives_no_faithfulness(llama, tmp_path):
    cases = [
        wb.Case(f"{n} is", *[" a", " the"][:: 1 - n // 3 % 2 * 2], counterfactual=f"{n + 1} is")
        for n in range(10, 90, 3)
    ]
    found = wb.circuit(llama, cases, size=4, steps=0)
    stored = wb.Circuit.load(FIXTURE.with_name("circuit-v2.json"))
    for each in (found, wb.Circuit.load(found.save(tmp_path / "c.json")), stored):
        assert np.isnan(each.faithfulness) and "within chance" in repr(each) and "nan" not in repr(each)
        assert "no measurable" in wb.graph(each).html and "no measurable" in wb.plot(each).layout.title.text


@pytest.mark.parametrize("units", ["neurons", "edges"])
@pytest.mark.usefixtures("any_gap")
def test_it_saves_loads_and_exports(llama, units, tmp_path):
    found = wb.circuit(llama, CASES, units=units, size=30, steps=0)
    loaded = wb.Circuit.load(found.save(tmp_path / "circuit.json"))
    assert (loaded.nodes, loaded.edges, repr(loaded)) == (found.nodes, found.edges, repr(found))
    with pytest.raises(wb.WorkbenchError, match="exists"):
        found.export(tmp_path / "circuit.json")
    graph = json.loads(found.export(tmp_path / "my graph.json").read_text())
    ids = [node["node_id"] for node in graph["nodes"]]
    assert len(set(ids)) == len(found.nodes) and graph["metadata"]["slug"] == "my-graph"
    assert all({link["source"], link["target"]} <= set(ids) for link in graph["links"])
    assert all(node["ctx_idx"] < len(graph["metadata"]["prompt_tokens"]) for node in graph["nodes"])
    assert ["(p=0." in node["clerp"] for node in graph["nodes"] if node["feature_type"] == "logit"] == [True]


def test_the_graph_shows_descriptions_and_refuses_other_labels():
    found = wb.Circuit.load(FIXTURE)
    evidence = {"exemplars": [], "tokens": ["+"], "promotes": [" the"], "suppresses": [" a"]}
    description = wb.Description(neuron=planted.CULPRIT, sign=1, guess="plus signs", score=0.9, **evidence)
    page = wb.graph(found, [description]).html
    assert "From a corpus" in page and "plus signs" in page
    with pytest.raises(wb.WorkbenchError, match="Labels are results of"):
        wb.graph(found, found.units)


def test_a_released_file_opens():
    found = wb.Circuit.load(FIXTURE)
    assert found.units[0] == planted.CULPRIT and len(found.units) == 4 and found.edges
    assert found.to_dict().items() <= json.loads(FIXTURE.read_text()).items()


@pytest.mark.parametrize(
    "damage",
    [
        {"size": 77},
        {"tokens": []},
        {"alone": []},
        {"nodes": []},
        {"edges": [{"source": "x", "target": "logits", "weight": 1.0, "via": ""}]},
    ],
)
def test_a_damaged_file_is_refused(damage, tmp_path):
    (tmp_path / "c.json").write_text(json.dumps(json.loads(FIXTURE.read_text()) | damage))
    with pytest.raises(wb.WorkbenchError, match="is damaged"):
        wb.Circuit.load(tmp_path / "c.json")
