"""Each importance against a plain reference, and what `wb.prune` makes of them."""

import copy

import numpy as np
import pytest
import tiny
import torch
from accelerate import cpu_offload
from tiny import CASES, TEXT, close
from torch.profiler import profile

import workbench as wb
from workbench.measure.divergence import divergences
from workbench.measure.margins import MarginTask
from workbench.measure.windows import take, text_windows
from workbench.model.families import Anatomy, matrix
from workbench.studies.pruning import importance, layerwise
from workbench.studies.pruning.budget import candidates
from workbench.studies.pruning.calibration import Calibration
from workbench.studies.pruning.second_order import add_damping, elimination_costs
from workbench.studies.pruning.shapes import current_shape

SHORT = {"calibration": TEXT, "calibration_tokens": 1500}


def divergence(model, other):
    windows = take(text_windows(model, tiny.OTHER_TEXT, 512), 1000)
    return divergences([model, other], windows, "")[1].kl


def test_second_order_elimination_equals_brute_force_least_squares():
    rng = np.random.default_rng(0)
    inputs, weight = rng.normal(size=(200, 18)) @ rng.normal(size=(18, 18)), rng.normal(size=(5, 18))

    def error(kept):
        return np.linalg.lstsq(inputs[:, kept], inputs @ weight.T)[1].sum()

    scores = elimination_costs(torch.tensor(weight), torch.tensor(inputs.T @ inputs), 4)
    staying = list(range(18))
    for unit in scores.argsort()[:4].tolist():
        assert unit == min(staying, key=lambda gone: error([other for other in staying if other != gone]))
        staying.remove(unit)
        assert float(scores[unit]) == pytest.approx(error(staying), rel=1e-6)


def test_the_refit_of_the_first_layer_is_ridge_regression(llama, monkeypatch):
    monkeypatch.setattr("workbench.studies.pruning.refit.best_prior", lambda *_: 2)
    small, bare = (wb.prune(llama, mlp=0.5, refit=refit, **SHORT) for refit in (True, False))
    windows, kept = take(Calibration(llama, TEXT, 0).windows(), 750), small.report.kept.neurons[0]
    inputs = torch.cat([recorded(llama, window, "blocks.0.mlp.hook_post") for window in windows]).double()
    stream = torch.cat([recorded(bare, window, "blocks.0.hook_resid_post") for window in windows]).double()
    inputs = inputs / stream.norm(dim=1, keepdim=True)
    weight, own = matrix(Anatomy(llama.hf).down[0]).double(), inputs[:, kept]
    ridge = add_damping(own.T @ own, len(own), 2) - own.T @ own
    stacked = torch.cat([own, ridge.sqrt()]), torch.cat([inputs @ weight.T, ridge.sqrt() @ weight[:, kept].T])
    close(matrix(Anatomy(small.hf).down[0]), torch.linalg.lstsq(*stacked).solution.T.float())


def test_heads_are_ranked_by_their_activations_by_default(llama):
    default, plain = (wb.prune(llama, heads=0.5, **SHORT, **how) for how in ({}, {"importance": "activation"}))
    assert default.report.kept.heads == plain.report.kept.heads


def recorded(model, window, site):
    with torch.no_grad(), model.record(site) as seen:
        model.hf(torch.tensor([window.ids]))
    return seen[site][0]


def test_activation_importance_is_minitrons_formula(model):
    windows = take(text_windows(model, TEXT, window=40, seed=0), 300)
    scores = importance.by_activation(model, windows)
    neurons, heads, before, after = (
        [recorded(model, window, f"blocks.1.{site}") for window in windows]
        for site in ("mlp.hook_post", "attn.hook_z", "hook_resid_pre", "hook_resid_post")
    )
    close(scores["mlp"][1], torch.stack([x.abs().mean(0) for x in neurons]).norm(dim=0))
    close(scores["heads"][1], torch.stack([x.norm(dim=-1).mean(0) for x in heads]).norm(dim=0))
    close(scores["layers"][1], (1 - torch.cosine_similarity(torch.cat(before), torch.cat(after))).sum())


def test_gradient_importance_is_the_size_of_each_tokens_attribution(model):
    attribution = wb.attribute(model, CASES, per_token=True)
    expected = sum(np.abs(scores).sum(1) for scores in attribution.token_scores)
    close(importance.by_gradient(MarginTask(model, CASES))["mlp"], expected)


@pytest.mark.parametrize("method", ["second-order", "activation", "gradient", "magnitude"])
def test_every_importance_finds_dead_neurons_heads_and_layers(method):
    model = tiny.build("mistral")
    for layer in range(3):
        qkv, (out,), up, (down,) = ([matrix(linear) for linear in group] for group in Anatomy(model.hf).linears(layer))
        up[1][:12] = down[:, :12] = qkv[2][:12] = out[:, :24] = 0  # the first key-value head, and its two queries
        if layer == 1:
            out[:], down[:] = 0, 0
    options = SHORT | {"importance": method, "cases": CASES, "refit": False}
    kept = wb.prune(model, mlp=0.25, heads=0.75, layers=0.34, **options).report.kept
    assert (kept.layers, kept.neurons) == ([0, 2], [list(range(12, 48))] * 2)
    assert all(heads[0] in (2, 3) for heads in kept.heads)


def test_of_two_copies_of_a_neuron_only_one_goes_and_nothing_is_lost(llama):
    options = {"calibration_tokens": 16000}
    for layer in range(3):
        for linear in Anatomy(llama.hf).linears(layer)[2]:
            matrix(linear)[24:] = matrix(linear)[:24]
    small = wb.prune(llama, mlp=0.5, **options)
    assert all(sorted(neuron % 24 for neuron in kept) == list(range(24)) for kept in small.report.kept.neurons)
    assert divergence(llama, small) < 0.01 * divergence(llama, wb.prune(llama, mlp=0.5, refit=False, **options))


@pytest.mark.parametrize("shares", [{"mlp": 0.5}, {"layers": 0.34}, {"heads": 0.5, "channels": 0.25}], ids=str)
def test_the_refit_brings_a_model_closer_on_other_text(model, family, shares):
    if "heads" in shares and family.startswith(("gpt", "opt")):
        shares = {"heads": 0.25, "channels": 0.25}
    if "layers" in shares and not Anatomy(model.hf).additive:
        pytest.skip("a norm follows each output projection, so they cannot stand in for a layer")
    options = SHORT | shares | {"importance": "random", "calibration_tokens": 760}
    fitted, bare = (wb.prune(model, refit=refit, **options) for refit in (True, False))
    assert divergence(model, fitted) < divergence(model, bare)


def test_a_large_constant_in_the_final_state_survives_a_cut_of_channels(monkeypatch):
    """Pythia has one. With the head's columns merely dropped, the logits lose their bias."""
    model = tiny.build("gpt_neox")
    Anatomy(model.hf).norms(None)[0].bias.data += 5 * torch.randn(32, generator=torch.Generator().manual_seed(0))
    options = SHORT | {"heads": 0.25, "channels": 0.25, "importance": "random"}
    fitted = wb.prune(model, **options)
    monkeypatch.setattr("workbench.studies.pruning.refit._Refit.fit_head", lambda *_: None)
    assert divergence(model, fitted) < 0.5 * divergence(model, wb.prune(model, **options))


def test_a_budget_is_met_by_the_shape_that_measures_best(llama):
    for linear in (Anatomy(llama.hf).linears(1)[1][0], Anatomy(llama.hf).down[1]):
        matrix(linear).zero_()
    budget = llama.n_parameters - sum(weight.numel() for weight in Anatomy(llama.hf).blocks[1].parameters())
    small = wb.prune(llama, max_parameters=float(budget), **SHORT)
    trials = small.report.trials
    assert len(trials) >= 4 and all(trial.parameters <= budget for trial in trials)
    assert small.report.after == current_shape(Anatomy(llama.hf))._replace(layers=2) and small.report.kept.layers == [
        0,
        2,
    ]
    assert trials[0].loss < 1e-6 < trials[1].loss


def test_pruning_for_a_task_keeps_its_margins_better_than_chance(llama):
    def drift(**options):
        return np.abs(tiny.margins(wb.prune(llama, mlp=0.3, refit=False, **options)) - tiny.margins(llama)).mean()

    assert drift(cases=CASES) < np.mean([drift(importance="random", seed=seed) for seed in range(5)])


def test_with_no_text_the_model_samples_its_own_once(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKBENCH_CACHE", str(tmp_path))
    first = wb.prune(llama, mlp=0.5, calibration_tokens=600)
    (cached,) = tmp_path.glob("samples/*.json")
    written = cached.stat().st_mtime_ns
    assert wb.prune(llama, mlp=0.5, calibration_tokens=600).report.kept == first.report.kept
    assert cached.stat().st_mtime_ns == written and "the model sampled" in repr(first.report)
    cached.write_text("{")
    assert wb.prune(llama, mlp=0.5, calibration_tokens=600).report.kept == first.report.kept


def test_calibration_memory_does_not_grow_with_the_text(llama):
    def peak(tokens):
        with profile(profile_memory=True) as trace:
            wb.prune(llama, mlp=0.5, calibration=" ".join(TEXT * 3), calibration_tokens=tokens)
        events = [event for event in trace.profiler.kineto_results.events() if event.name() == "[memory]"]
        return np.cumsum([event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]).max()

    assert 0 < peak(8000) < 1.3 * peak(1000)


@pytest.mark.parametrize("failing_pass", [7, 25, 60])
def test_running_out_of_memory_midway_changes_nothing(failing_pass, monkeypatch):
    """The batches change, so the stored streams and goals no longer match them."""
    options = {"mlp": 0.5, "channels": 0.25, "importance": "activation", **SHORT}
    expected = wb.prune(tiny.build(), **options)
    read_sites, passes = layerwise.read_sites, []

    def failing_once(model, batch, *args):
        if len(batch.rows) > 1:
            passes.append(batch)
            if len(passes) == failing_pass:
                raise MemoryError
        return read_sites(model, batch, *args)

    monkeypatch.setattr(layerwise, "read_sites", failing_once)
    with pytest.warns(UserWarning, match="Memory ran out"):
        pruned = wb.prune(tiny.build(), **options)
    assert pruned.report.kept == expected.report.kept
    close(tiny.margins(pruned), tiny.margins(expected), 1e-3)


def test_an_offloaded_model_prunes_to_the_same_result(llama):
    offloaded = wb.load(cpu_offload(copy.deepcopy(llama.hf), torch.device("cpu")), llama.tokenizer)
    assert divergence(wb.prune(llama, mlp=0.5, **SHORT), wb.prune(offloaded, mlp=0.5, **SHORT)) < 1e-6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Say how much"),
        ({"mlp": 25}, "give 0.25"),
        ({"mlp": -0.1}, "at least 0"),
        ({"heads": float("nan")}, "finite"),
        ({"layers": 0.05}, "would remove 0 of 3"),
        ({"layers": 0.9}, "would remove 3 of 3"),
        ({"mlp": 0.5, "max_parameters": 40000}, "in one way"),
        ({"max_parameters": 10**9}, "has only"),
        ({"max_parameters": 10}, "No shape"),
        ({"mlp": 0.5, "importance": "wanda"}, "must be one of"),
        ({"mlp": 0.5, "importance": "gradient"}, "Give its cases"),
        ({"mlp": 0.5, "calibration": {"prose": TEXT, "code": " "}}, "The domain 'code': The text is empty"),
        ({"mlp": 0.5, "calibration": "Too short."}, "Too little calibration text"),
    ],
)
def test_bad_input(llama, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.prune(llama, **options)


def test_a_refit_does_not_silently_fill_zeros(llama):
    sparse = wb.sparsify(llama, method="magnitude")
    for model in (sparse, wb.load(sparse.hf, sparse.tokenizer)):  # the second has no history
        with pytest.raises(wb.WorkbenchError, match="sparsify last"):
            wb.prune(model, mlp=0.5)


@pytest.mark.parametrize(("share", "width"), [(0.2, 192), (0.001 + 1 / 256, 224), (0.75, 64)])
def test_a_wide_mlp_is_cut_to_a_multiple_of_32(share, width):
    model, options = tiny.build(intermediate_size=256), {"importance": "random", "refit": False}
    assert wb.prune(model, mlp=share, **options).d_mlp == width


def test_a_budget_tries_only_widths_that_gguf_can_quantise():
    model = tiny.build("mistral", hidden_size=512, intermediate_size=1024)
    shapes = candidates(model, model.n_parameters * 3 // 4)
    assert any(shape.channels < 512 for shape in shapes) and any(shape.mlp < 1024 for shape in shapes)
    assert all(shape.mlp % 32 == shape.channels % 32 == 0 for shape in shapes)


def test_an_ablation_in_force_is_not_silently_dropped(llama):
    with pytest.raises(wb.WorkbenchError, match="has hooks"), wb.ablate(llama, wb.Neuron(0, 1)):
        wb.prune(llama, mlp=0.5)
