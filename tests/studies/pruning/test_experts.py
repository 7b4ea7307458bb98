"""Removing whole experts."""

import json

import pytest
import references
import shrinking
import tiny
import torch
from click.testing import CliRunner
from tiny import CASES, TEXT, close
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.cli import main
from workbench.studies.pruning.calibration import Calibration

SHORT = {"calibration": TEXT[0][:300]}
GROUPS = {"n_routed_experts": 8, "n_group": 2, "topk_group": 2}


def build(family, **changes):
    return wb.load(shrinking.stock(family, **changes), tiny.tokenizer())


@pytest.mark.parametrize("family", ["granitemoe", "gpt_oss", "qwen2_moe", "deepseek_v3"])
def test_the_checkpoint_reloads_and_equals_a_router_that_never_chooses_them(family, tmp_path, monkeypatch):
    monkeypatch.setattr(Calibration, "windows", Calibration.user_windows)  # sampling is slow, and any text will do
    model = build(family, **GROUPS if family == "deepseek_v3" else {})
    for name, bias in model.hf.named_buffers():
        if "correction" in name:
            bias -= torch.linspace(0, 0.01, len(bias))
    before = references.margins(model)
    pruned = wb.prune(model, experts=0.3, **SHORT)
    gone = pruned.report.to_frame().query("not kept")
    assert len(gone) == 2 * len(pruned.report.layers) and pruned.n_parameters < model.n_parameters
    with wb.ablate(model, list(map(wb.RouterScore, gone["layer"], gone["expert"])), mode="set", value=-1e4):
        expected = references.margins(model)
    close(references.margins(model, AutoModelForCausalLM.from_pretrained(pruned.save(tmp_path))), expected, 1e-3)
    close(wb.score(pruned, CASES).margins, expected, 1e-3)
    close(references.margins(model), before, 0)
    if family == "deepseek_v3":
        assert all(sum(expert < 4 for expert in kept) == 3 for kept in pruned.report.kept)


def test_the_importance_is_reaps(monkeypatch):
    monkeypatch.setattr(Calibration, "windows", Calibration.user_windows)
    model, calls = build("mixtral"), []
    experts = model.hf.model.layers[2].mlp.experts
    with experts.register_forward_pre_hook(lambda module, args: calls.append(args)):
        tiny.logits(model, model.tokenize(text := TEXT[0][:180]))
    x, chosen, weights = calls[0]
    with torch.no_grad():
        alone = [experts(x, chosen, weights * (chosen == e)).norm(dim=1)[(chosen == e).any(1)] for e in range(6)]
    expected = torch.stack([each.mean() for each in alone]).nan_to_num()
    report = wb.prune(model, experts=0.5, calibration=text).report
    close(report.scores[2], expected)
    assert report.kept[2] == sorted(expected.topk(3).indices.tolist())
    assert json.dumps(report.to_dict()) and "keeps 3 of 6" in repr(report) and wb.plot(report)


def test_the_command(tmp_path):
    source = build("mixtral").save(tmp_path / "model")
    (text := tmp_path / "text.txt").write_text(TEXT[0])
    arguments = ["prune", source, "--experts", 0.5, "--calibration", text, "--compare-text", text, "--pass-tokens", 64]
    arguments += ["--calibration-tokens", 200]
    done = CliRunner().invoke(main, [*map(str, arguments), "--out", str(tmp_path / "small")], catch_exceptions=False)
    assert "keeps 3 of 6" in done.stdout and wb.load(tmp_path / "small").layers[0].experts == 3


def test_bad_input(llama):
    mixtral = build("mixtral")
    for model, options, message in (
        (llama, {}, "not a mixture of experts"),
        (mixtral, {"experts": 0.9}, "each token uses 2. Give a share from 0.167 to 0.667"),
        (mixtral, {"experts": 0.01}, "would leave 6 of 6"),
        (mixtral, {"experts": 25}, "share to remove"),
        (mixtral, {"mlp": 0.5}, "on their own"),
        (mixtral, {"importance": "magnitude"}, "must be one of 'activation', 'random'"),
        (build("deepseek_v4"), {}, "look experts up in a table"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.prune(model, **{"experts": 0.5} | options)
