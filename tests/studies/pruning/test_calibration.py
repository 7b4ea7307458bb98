"""What pruning is calibrated on, and how it weighs errors."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import TEXT, close

import workbench as wb
from workbench.measure.windows import take, text_windows
from workbench.model.families import Anatomy, matrix
from workbench.running.decoding import draw_tokens
from workbench.studies.pruning.calibration import Calibration
from workbench.studies.pruning.second_order import REFIT_PRIORS, NormalEquations, add_damping, best_prior
from workbench.studies.pruning.sensitivity import measure_sensitivity
from workbench.studies.pruning.texts import count_tokens, interleave, read_openings, sample_windows


def test_sources_get_their_shares_of_the_size_until_one_runs_out():
    sources = {"a": ["x" * 7] * 999, "b": ["y" * 2] * 999, "short": ["z"] * 3, "unused": ["w"]}
    drawn = Counter("".join(item for _, item in islice(interleave(sources, len, {"a": 1, "b": 3, "short": 9}), 500)))
    assert drawn["y"] / drawn["x"] == pytest.approx(3, rel=0.03) and (drawn["z"], drawn["w"]) == (3, 0)


def test_a_users_text_is_a_third_of_the_calibration(llama):
    source = Calibration(llama, TEXT, 0)
    own, windows = {window.ids for window in source.user_windows()}, take(source.windows(), 6000)
    assert count_tokens(window for window in windows if window.ids in own) == pytest.approx(2000, abs=150)


def test_samples_continue_each_domains_openings_and_a_chat_models_template(llama):
    starts = read_openings(llama, 256)
    drawn = list(islice(sample_windows(llama, starts, 256, 0), 14))
    assert Counter(name for name, _ in drawn) == dict.fromkeys(starts, 2)
    for name, window in drawn:
        assert any(window.ids[: len(ids)] == ids and len(window.ids) > len(ids) for ids in starts[name])
    question = llama.encoder.prompt(wb.chat("Who was Ibn Battuta?")).ids
    llama.tokenizer.chat_template = None
    assert question in starts["chat"] and "chat" not in read_openings(llama, 256)


def test_sensitivity_is_that_of_autograd_on_stock_transformers(model):
    windows = take(text_windows(model, TEXT, 40, seed=0), 150)
    found, units, directions, seen = measure_sensitivity(model, windows), 0, 0, []
    with Anatomy(model.hf).down[1].register_forward_hook(lambda _, args, output: seen.append((args[0], output))):
        for window in windows:
            logits = model.hf(torch.tensor([window.ids])).logits[0]
            labels = draw_tokens(logits.detach(), torch.Generator().manual_seed(sum(window.ids)))
            into, after = torch.autograd.grad(F.cross_entropy(logits, labels, reduction="sum"), seen[-1])
            units += (seen[-1][0] * into).reshape(len(labels), -1).square().sum(0)
            unit = F.normalize(after.reshape(len(labels), -1), dim=1)
            directions += unit.T @ unit
    close(found[1].neurons, units, 1e-3)
    close(found[1].directions, directions, 1e-3)


def test_large_neurons_that_no_prediction_depends_on_tend_to_go_first():
    """They write to channels that the output head ignores. Plain squared error would keep them."""
    model = tiny.build(num_hidden_layers=1, tie_word_embeddings=False)
    down = matrix(Anatomy(model.hf).down[0])
    Anatomy(model.hf).head.weight.data[:, :8] = 0
    down[:, :12], down[:8, 12:] = 0, 0
    down[:8, :12] = 0.45 * torch.randn(8, 12, generator=torch.Generator().manual_seed(0))
    options = {"mlp": 0.25, "calibration": TEXT, "calibration_tokens": 3000, "refit": False}
    kept = {
        method: sum(n < 12 for n in wb.prune(model, importance=method, **options).report.kept.neurons[0])
        for method in ("second-order", "magnitude")
    }
    assert kept["second-order"] <= 3 < kept["magnitude"]  # of 12; a part of the metric still counts every direction


@pytest.mark.parametrize(("noise", "expected"), [(0.0, min), (30.0, max)])
def test_the_ridge_is_the_one_that_does_best_on_the_text_set_aside(noise, expected):
    rng = np.random.default_rng(0)
    x = torch.tensor(rng.normal(size=(2, 300, 20)))
    y = x @ torch.tensor(rng.normal(size=(20, 5))) + noise * torch.tensor(rng.normal(size=(2, 300, 5)))

    def error(prior):
        return (x[1] @ torch.linalg.solve(add_damping(x[0].T @ x[0], 300, prior), x[0].T @ y[0]) - y[1]).norm()

    fitting, set_aside = (NormalEquations(x[part].T @ x[part], x[part].T @ y[part]) for part in (0, 1))
    assert best_prior(fitting, set_aside, 300) == min(REFIT_PRIORS, key=error) == expected(REFIT_PRIORS)


def test_inference_mode_changes_nothing(llama):
    outside = wb.prune(llama, mlp=0.5, calibration_tokens=600)
    with torch.inference_mode():
        for model in (llama, tiny.build()):
            assert wb.prune(model, mlp=0.5, calibration_tokens=600).report.kept == outside.report.kept
