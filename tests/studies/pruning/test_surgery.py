"""Cutting tensors changes nothing but what was cut, and the result is a stock model."""

import json
import re
import subprocess
import sys

import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tiny import close

import workbench as wb
from workbench.model.families import Anatomy, matrix
from workbench.model.weights import fingerprint
from workbench.studies.pruning.calibration import Calibration
from workbench.studies.pruning.shapes import current_shape
from workbench.studies.pruning.surgery import Kept, count_parameters, cut_out

IDS = torch.arange(3, 23)[None]
CUTS = {
    "mlp": {"mlp": 0.25},
    "heads": {"heads": 0.5},
    "channels": {"channels": 0.25},
    "layers": {"layers": 0.34},
    "all": {"mlp": 0.25, "heads": 0.25, "channels": 0.25, "layers": 0.34},
}
RELOAD = """
import sys, torch
from pathlib import Path
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

for folder in sorted(Path(sys.argv[1]).iterdir()):
    hf, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), (folder, report)
    if hf.config.model_type == "gemma2":
        hf.set_attn_implementation("eager")
    want = load_file(folder / "expected")
    torch.testing.assert_close(hf(want["ids"]).logits, want["logits"], atol=1e-4, rtol=1e-4, msg=str(folder))
    made = hf.generate(want["ids"], max_new_tokens=6, do_sample=False, use_cache=True, eos_token_id=[499])
    assert made.tolist() == want["generated"].tolist(), folder
    assert hf.num_parameters() == want["parameters"] and AutoTokenizer.from_pretrained(folder).chat_template, folder
    print(folder.name)
assert "workbench" not in sys.modules
"""


def expressible(family):
    """Each cut that the family's stock config allows."""
    cuts = dict(CUTS)
    if family.startswith(("gpt", "opt")):  # heads and channels go together
        del cuts["heads"], cuts["channels"]
        cuts["both"] = {"heads": 0.25, "channels": 0.25}
    else:  # three queries cannot share two key-value heads
        cuts["all"] = cuts["all"] | {"heads": 0.5}
        cuts["key-value"] = {"heads": 0.75}
    return cuts


def test_every_family_and_axis_reloads_in_a_process_without_workbench(tmp_path, monkeypatch):
    monkeypatch.setattr(Calibration, "windows", Calibration.user_windows)  # sampling is slow, and any text will do
    names = []
    for family in tiny.CONFIGS:
        model = tiny.build(family)
        before = fingerprint(model), model.hf.config.to_dict()
        for axis, shares in expressible(family).items():
            small = wb.prune(model, **shares, calibration=tiny.TEXT, calibration_tokens=300)
            assert small.n_parameters == count_parameters(model, small.report.after) < model.n_parameters
            assert current_shape(Anatomy(small.hf)) == small.report.after
            folder, generated = small.save(tmp_path / f"{family}-{axis}"), IDS
            while generated.shape[1] < IDS.shape[1] + 6 and generated[0, -1] != 499:  # with no cache
                generated = torch.cat([generated, tiny.logits(small, generated)[:, -1:].argmax(2)], dim=1)
            expected = {"ids": IDS, "logits": tiny.logits(small, IDS), "generated": generated}
            save_file(expected | {"parameters": torch.tensor(small.n_parameters)}, folder / "expected")
            names.append(folder.name)
        assert before == (fingerprint(model), model.hf.config.to_dict()) and not tiny.leftovers(model)
    assert subprocess.check_output([sys.executable, "-c", RELOAD, tmp_path], text=True).split() == sorted(names)


def test_removing_neurons_equals_ablating_them(model):
    small = wb.prune(model, mlp=0.5, importance="random", refit=False)
    kept = small.report.kept.neurons
    gone = [wb.Neuron(layer, i) for layer in range(3) for i in range(model.d_mlp) if i not in kept[layer]]
    close(tiny.logits(small, IDS), tiny.logits(tiny.scaled_weights(model, gone, 0), IDS))
    tiny.far(tiny.logits(small, IDS), tiny.logits(model, IDS))


@pytest.mark.parametrize("share", [0.5, 0.75])
@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "gemma2", "gemma3", "phi3"])
def test_removing_heads_equals_ablating_them(family, share):
    model = tiny.build(family)
    small = wb.prune(model, heads=share, importance="random", refit=False)
    gone = [wb.Head(layer, i) for layer in range(3) for i in range(4) if i not in small.report.kept.heads[layer]]
    close(tiny.logits(small, IDS), tiny.logits(tiny.scaled_weights(model, gone, 0), IDS))


@pytest.mark.parametrize("layers", [[1, 2], [0, 2], [1]])
def test_removing_layers_equals_skipping_them(family, layers):
    model = tiny.build(family, **({"scale_attn_by_inverse_layer_idx": True} if family == "gpt2" else {}))
    count = len(layers)
    small = cut_out(model, Kept(layers, list(range(32)), [list(range(48))] * count, [list(range(4))] * count))
    for layer in {0, 1, 2} - set(layers):
        Anatomy(model.hf).blocks[layer].register_forward_hook(lambda module, args, output: args[0])
    close(tiny.logits(small, IDS), tiny.logits(model, IDS))


def test_reordering_every_axis_changes_nothing(model):
    """It fails if any tensor that runs over channels, neurons or heads is missed, or is indexed on the wrong axis."""
    order = torch.Generator().manual_seed(0)
    channels, neurons = (torch.randperm(size, generator=order).tolist() for size in (32, 48))
    shuffled = cut_out(model, Kept([0, 1, 2], channels, [neurons] * 3, [[3, 2, 0, 1]] * 3))
    close(tiny.logits(shuffled, IDS), tiny.logits(model, IDS))
    tiny.far(matrix(Anatomy(shuffled.hf).down[0]), matrix(Anatomy(model.hf).down[0]))


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "phi3"])
def test_unused_channels_go_without_a_trace(family):
    """The norms then divide by another width, and Gemma scales its embedding by one. The refit must undo that."""
    model = tiny.build(family, tie_word_embeddings=True)
    model.hf.get_input_embeddings().weight.data[:, 8:16] = 0
    for layer in range(3):
        _, (out,), _, (down,) = Anatomy(model.hf).linears(layer)
        matrix(out)[8:16] = matrix(down)[8:16] = 0
    small = wb.prune(model, channels=0.25, calibration=tiny.TEXT, calibration_tokens=600)
    assert small.report.kept.channels == [*range(8), *range(16, 32)]
    close(tiny.logits(small, IDS), tiny.logits(model, IDS), 1e-3)
    assert Anatomy(small.hf).head.weight is small.hf.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("family", "shares", "rule"),
    [
        ("gpt2", {"heads": 0.25}, "heads × 8"),
        ("gpt_neox", {"channels": 0.2}, "heads × 8"),
        ("opt-350m", {"heads": 0.5, "channels": 0.5}, "embeddings"),
        ("llama", {"channels": 0.1}, "multiple of its heads"),
        ("mistral", {"heads": 0.25}, "key-value"),
    ],
)
def test_an_inexpressible_shape_is_refused_before_any_work_and_the_nearest_one_works(family, shares, rule):
    model = tiny.build(family)
    with pytest.raises(wb.WorkbenchError, match=rule) as refusal:
        wb.prune(model, **shares, calibration="missing.txt")
    offer = {axis: float(share) for axis, share in re.findall(r"(heads|channels)=(\d+(?:\.\d+)?)", str(refusal.value))}
    small = wb.prune(model, **offer, importance="magnitude", refit=False)
    assert f"nearest shape is {small.n_heads} heads and {small.d_model} channels" in str(refusal.value)


def test_the_saved_folder_is_smaller_and_tells_its_story(llama, tmp_path):
    source = wb.load(llama.save(tmp_path / "source"))
    small = wb.prune(source, mlp=0.5, importance="magnitude", refit=False)
    again = wb.sparsify(wb.load(small.save(tmp_path / "small")), method="magnitude")
    folder = again.save(tmp_path / "again", dtype="bfloat16")
    sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("source", "small")]
    assert sizes[0] - sizes[1] == pytest.approx(4 * 3 * 3 * 24 * 32, abs=100)
    assert {weight.dtype for weight in load_file(folder / "model.safetensors").values()} == {torch.bfloat16}
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    assert again.hf.dtype == torch.float32
    card = (folder / "README.md").read_text(encoding="utf-8")
    assert "`source`" in card and "magnitude importance" in card and "save neither" in card
    assert [step["step"] for step in wb.load(folder).history] == ["pruned", "sparsified"]
    assert not any(str(tmp_path).encode() in file.read_bytes() for file in folder.iterdir())
