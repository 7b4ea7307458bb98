from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close, far

import workbench as wb
from workbench.causal.attribution import Method, per_case_scores
from workbench.causal.relp import relp_rules
from workbench.causal.units import UnitIndex
from workbench.measure.margins import MarginTask
from workbench.model.families import Anatomy


def by_plain_hooks(model, case):
    """[layer, position, neuron] gradient × activation, with no workbench hook or runner."""
    kept = []
    handles = [
        down.register_forward_pre_hook(lambda module, args: kept.append(args[0])) for down in Anatomy(model.hf).down
    ]
    margin = tiny.margin(model, case)
    for handle in handles:
        handle.remove()
    return torch.stack(
        [(a * g).reshape(-1, 48) for a, g in zip(kept, torch.autograd.grad(margin, kept), strict=True)]
    ).detach()


def test_packed_gradients_equal_plain_ones(model):
    expected = [by_plain_hooks(model, case) for case in CASES]
    mean = torch.stack([scores.sum(1) for scores in expected]).mean(0)
    close(wb.attribute(model, CASES, method="gradient").scores, mean)  # the shared prefix counts too
    by_token = wb.attribute(model, CASES, method="gradient", per_token=True)
    close(by_token.scores, mean)
    for found, scores, tokens in zip(by_token.token_scores, expected, by_token.tokens, strict=True):
        close(found, scores)
        assert len(tokens) == scores.shape[1]


def test_scores_for_each_case_do_not_mix_on_shared_tokens(model):
    task = MarginTask(model, CASES)
    shared = len(model.tokenizer("In the old town by the river,").input_ids)
    _, scores = per_case_scores(task, UnitIndex(model, wb.Neuron), Method("gradient"))
    close(scores, torch.stack([by_plain_hooks(model, case)[:, shared:].sum(1).flatten() for case in CASES]))


def test_a_score_predicts_a_small_real_intervention_with_its_sign(model):
    attribution = wb.attribute(model, CASES, method="gradient")
    neurons = attribution.top(4)
    measured = wb.effects(model, CASES, neurons, mode="scale", value=0.998).mean / 0.002
    close(measured, [-attribution[neuron] for neuron in neurons], 0.03)


def test_the_result_says_when_the_answers_are_improbable(llama):
    for per_token in (False, True):
        found = wb.attribute(llama, CASES, layers=[1, 2], per_token=per_token)
        close(found.answer_mass, wb.score(llama, CASES).answer_mass)
    assert np.isnan(found.scores[0]).all() and "not what the model says" in repr(found)
    assert "not what" not in repr(replace(found, answer_mass=np.array([0.4])))
    assert wb.attribute(llama, CASES, metric=lambda logits, case: logits[3]).answer_mass is None


def test_relp_changes_gradients_but_not_values(model):
    plain, relp = (wb.attribute(model, CASES, method=method) for method in ("gradient", "relp"))
    close(relp.baseline, plain.baseline, 1e-6)
    far(relp.scores, plain.scores)
    close(wb.attribute(model, CASES, method="relp", per_token=True).scores, relp.scores)


def test_relp_conserves_the_margin(family):
    """With no biases, the rules make the model linear in its first stream, and each MLP linear in its neurons."""
    hf = tiny.stock(family)
    hf.config.final_logit_softcapping = None
    for name, weight in hf.named_parameters():
        if name.endswith("bias"):
            weight.data.zero_()
    model, stream = wb.load(hf, tiny.tokenizer()), "blocks.0.hook_resid_pre"
    with relp_rules(model, freeze_attention=True), model.record(stream, "blocks.1.hook_mlp_out", grad=True) as seen:
        margin = tiny.margin(model, CASES[0])
    relevance = {site: (gradient * seen[site]).sum() for site, gradient in seen.gradients(margin).items()}
    close(relevance[stream], margin, 1e-3)
    neurons = wb.attribute(model, CASES[0], method="relp", freeze_attention=True).scores[1].sum()
    close(neurons, relevance["blocks.1.hook_mlp_out"], 1e-3)


def test_a_users_metric(llama):
    def doubled(logits, case):
        _, good, bad = tiny.fork(llama, case)
        return 2 * (logits[good] - logits[bad])

    close(wb.attribute(llama, CASES, metric=doubled).scores, 2 * wb.attribute(llama, CASES).scores)
    with pytest.raises(wb.WorkbenchError, match="A metric must return a tensor"):
        wb.attribute(llama, CASES, metric=lambda logits, case: logits[0].item())


def test_relp_leaves_a_users_metric_alone(llama):
    ways = (lambda x, case: torch.nn.functional.softmax(x, 0)[7] * 100, lambda x, case: x.softmax(0)[7] * 100)
    close(*(wb.attribute(llama, CASES, method="relp", freeze_attention=True, metric=way).scores for way in ways))


def test_top_ranks_by_size_or_by_sign(llama):
    attribution = wb.attribute(llama, CASES, layers=[0, 2])
    everything = [attribution[neuron] for neuron in attribution.top(1000)]
    assert len(everything) == 96
    assert everything == sorted(everything, key=abs, reverse=True) == attribution.to_frame()["score"].tolist()
    assert [attribution[n] for n in attribution.top(1000, sign="negative")] == sorted(x for x in everything if x < 0)


def test_attribution_under_an_ablation_sees_it(llama):
    (neuron,) = wb.attribute(llama, CASES).top(1)
    with wb.ablate(llama, neuron):
        found = wb.attribute(llama, CASES)
    close(found.scores, wb.attribute(tiny.scaled_weights(llama, [neuron], 0), CASES).scores)
