import itertools
import math

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats
from scipy.optimize import linear_sum_assignment

import workbench as wb
from workbench.model.families import Anatomy
from workbench.studies.lineage.statistics import fisher_log_p, spearman_log_p


@given(st.permutations(range(20)))
def test_spearman_agrees_with_scipy(order):
    expected = stats.spearmanr(np.arange(20), order, alternative="greater").pvalue
    assert math.exp(spearman_log_p(np.arange(20) ** 2, np.array(order))) == pytest.approx(expected, abs=1e-12)


def test_far_tails_stay_finite_and_agree_with_an_integral():
    n, rng = 4000, np.random.default_rng(0)
    order = (np.arange(n) + 800 * rng.standard_normal(n)).argsort()
    rho = stats.spearmanr(np.arange(n), order).statistic
    t, density = rho * math.sqrt((n - 2) / (1 - rho**2)), stats.t(n - 2).logpdf
    expected = density(t) + math.log(integrate.quad(lambda x: math.exp(density(x) - density(t)), t, t + 20)[0])
    assert expected < -1000
    assert spearman_log_p(np.arange(n), order) == pytest.approx(expected, abs=0.01)
    assert spearman_log_p(np.arange(10), np.arange(10)) == pytest.approx(-math.log(math.factorial(10)))


@given(st.lists(st.floats(1e-9, 1), min_size=1, max_size=12))
def test_fisher_agrees_with_scipy(ps):
    assert fisher_log_p(np.log(ps)) == pytest.approx(math.log(stats.combine_pvalues(ps).pvalue), abs=1e-6)


def _mixed(family, share):
    """A model, and one whose weights are partly its own: a weak relation, so p is far from its floor."""
    a, b = tiny.build(family), tiny.build(family, seed=1)
    for own, other in zip(a.hf.parameters(), b.hf.parameters(), strict=True):
        other.data = (other.data + share * own.data) / math.hypot(1, share)
    return a, b


@pytest.mark.parametrize(("test", "share"), [("weights", 0.47), ("activations", 2.2)])
def test_a_test_is_the_papers(test, share):
    models, text, vectors = _mixed("llama", share), tiny.TEXT[:4], []
    for model in models:
        if test == "weights":
            vectors.append([block.mlp.up_proj.weight.detach() for block in model.hf.model.layers])
            continue
        seen = [[] for _ in range(3)]
        for passage, layer in itertools.product(text, range(3)):
            with torch.no_grad(), model.record(site := f"blocks.{layer}.mlp.hook_post") as recording:
                model.hf(model.tokenize(passage))
            seen[layer].append(recording[site][0, 2:].bfloat16().float())
        vectors.append([(torch.cat(parts) - torch.cat(parts).mean(0)).T for parts in seen])
    ps = []
    for one, other in zip(*vectors, strict=True):
        cosines = torch.cosine_similarity(one[:, None], other[None], dim=2).abs()
        ps.append(stats.spearmanr(*linear_sum_assignment(cosines, maximize=True), alternative="greater").pvalue)
    result = wb.independence(*models, tests=test, blocks="same", text=text)
    assert -150 < result.log10_p < -3
    assert result.log10_p == pytest.approx(math.log10(stats.combine_pvalues(ps).pvalue))
    tiny.close(np.diag(result.tests[test].blocks), np.log10(np.minimum(3 * np.array(ps), 1)))


def test_the_permutation_test_agrees_with_all_permutations():
    a, b = (tiny.build("gpt_neox", seed=seed, intermediate_size=6, num_hidden_layers=1) for seed in (0, 1))
    mlps = [model.hf.gpt_neox.layers[0].mlp for model in (a, b)]
    one, other = (torch.cat([m.dense_h_to_4h.weight, m.dense_4h_to_h.weight.T], 1).detach() for m in mlps)
    distances = np.array([float((one - other[list(order)]).norm()) for order in itertools.permutations(range(6))])
    found = wb.independence(a, b, tests="permutation")
    assert 10**found.log10_p == pytest.approx((distances <= distances[0]).mean(), abs=0.04)
    assert wb.independence(*_mixed("gpt_neox", 0.3), tests="permutation").log10_p == pytest.approx(-math.log10(2000))


def _null_model(family, seed, kind):
    model = tiny.build(family, seed=seed, num_hidden_layers=2)
    if kind == "trained":
        ids = torch.tensor(model.tokenizer(" ".join(tiny.TEXT)).input_ids[:512]).view(8, 64)
        optimizer = torch.optim.Adam(model.hf.parameters(), 0.02)
        for _ in range(12):
            model.hf(ids, labels=ids).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
    for layer in range(2) if kind in ("dead", "twins") else ():
        for up in Anatomy(model.hf).linears(layer)[2]:
            for weight in up.parameters():  # in the same places in every model
                weight.data[24:] = 0 if kind == "dead" else weight.data[24].clone()
    return model


def test_independent_models_are_flagged_no_more_often_than_the_level_says():
    tests, found = ["weights", "activations", "robust", "permutation"], []
    kinds = list(itertools.product(["llama", "gpt_neox"], ["fresh", "trained", "dead", "twins"])) * 5
    for number, (family, kind) in enumerate(kinds):
        pair = [_null_model(family, 2 * number + side, kind) for side in (0, 1)]
        result = wb.independence(*pair, tests=tests, text=tiny.TEXT[:3], seed=number)
        found.append([10 ** result.tests[test].log10_p for test in tests])
    for ps in np.transpose(found):
        assert (ps <= 0.05).sum() <= stats.binom.ppf(0.999, len(kinds), 0.05)
        assert stats.kstest(ps, "uniform").pvalue > 0.001
