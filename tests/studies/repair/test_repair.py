import json
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from tiny import close, far

import workbench as wb

NEURONS = [wb.Neuron(2, 1), wb.Neuron(0, 40), wb.Neuron(2, 9)]
VERSION_1 = Path(__file__).parents[2] / "fixtures" / "repair-v1.json"


def test_a_saved_repair_applies_again(llama, tmp_path):
    repair = wb.Repair.of(llama, NEURONS, scale=[0, 0.5, 0], offset=[0, 0, 2])
    loaded = wb.Repair.load(repair.save(tmp_path / "new" / "repair.json"))
    assert loaded == repair
    with loaded.applied(llama):
        found = wb.score(llama, tiny.CASES).margins
    with (
        wb.ablate(llama, NEURONS[0]),
        wb.ablate(llama, NEURONS[1], mode="scale", value=0.5),
        wb.ablate(llama, NEURONS[2], mode="set", value=2),
    ):
        close(found, tiny.margins(llama))


def test_format_version_1_opens():
    repair = wb.Repair.load(VERSION_1)
    assert (repair.neurons, repair.scales, repair.offsets) == (NEURONS, [0, 0.5, 0], [0, 0, 2])
    assert repair.to_dict() == json.loads(VERSION_1.read_text()) | {
        "version": 4,
        "kind": "scales",
        "heads": [],
        "experts": [],
    }


def test_a_baked_model_keeps_its_history(llama, tmp_path):
    sparse = wb.sparsify(llama, method="magnitude")
    baked = wb.load(wb.Repair.of(sparse, NEURONS).bake(sparse, tmp_path / "baked"))
    assert [step["step"] for step in baked.history] == [sparse.history[0]["step"], "repaired"]
    assert len(sparse.history) == 1 and "scaling 3 neurons" in (tmp_path / "baked" / "README.md").read_text()


def test_baked_checkpoints_load_without_this_package(tmp_path):
    ids, expected = torch.arange(3, 15)[None], {}
    for family in tiny.CONFIGS:
        model = tiny.build(family)
        before, repair = tiny.logits(model, ids), wb.Repair.of(model, NEURONS, scale=[0, -3, 0])
        repair.bake(model, tmp_path / family)
        close(tiny.logits(model, ids), before, 0)
        with repair.applied(model):
            expected[family] = tiny.logits(model, ids)[0, -1]
        far(expected[family], before[0, -1])
    script = """
import json, pathlib, sys, torch, transformers
found = {}
for folder in pathlib.Path(sys.argv[1]).iterdir():
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    found[folder.name] = model(torch.arange(3, 15)[None]).logits[0, -1].tolist()
assert "workbench" not in sys.modules
print(json.dumps(found))
"""
    found = json.loads(subprocess.check_output([sys.executable, "-c", script, tmp_path]))
    for family, logits in expected.items():
        close(found[family], logits)


def test_other_weights_are_refused_but_another_dtype_is_not(llama):
    repair = wb.Repair.of(llama, NEURONS)
    repair.applied(wb.load(tiny.stock().bfloat16(), llama.tokenizer))
    repair.applied(tiny.build(seed=1), force=True)
    with pytest.raises(wb.WorkbenchError, match="weights of its neurons differ"):
        repair.applied(tiny.build(seed=1))
    with pytest.raises(wb.WorkbenchError, match="was made for"):
        repair.applied(tiny.build("gpt2"), force=True)


def test_nothing_is_overwritten_or_half_written(llama, tmp_path, monkeypatch):
    repair, path = wb.Repair.of(llama, NEURONS), tmp_path / "mine"
    path.write_text("precious")
    for write in (lambda: repair.save(path), lambda: repair.bake(llama, path), lambda: repair.bake(llama, tmp_path)):
        with pytest.raises(wb.WorkbenchError, match="already exists"):
            write()
    with pytest.raises(wb.WorkbenchError, match="zeroes or scales"):
        wb.Repair.of(llama, NEURONS, offset=1).bake(llama, tmp_path / "baked")

    def disk_full(folder):
        raise OSError("No space left")

    monkeypatch.setattr(llama.tokenizer, "save_pretrained", disk_full)
    with pytest.raises(wb.WorkbenchError, match="No space left"):
        repair.bake(llama, tmp_path / "baked")
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("mine", "precious")]
    assert wb.Repair.load(repair.save(path, overwrite=True)) == repair


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 5}, "Upgrade"),
        ({"format": "other"}, "not a repair"),
        ({"neurons": [{"layer": 1}]}, "damaged .it lacks 'index'"),
        ({"neurons": [{"layer": 1, "index": 1, "scale": "x", "offset": 0}]}, "damaged"),
        ({"model": None}, "damaged"),
    ],
)
def test_bad_files_are_explained(tmp_path, change, message):
    (tmp_path / "r.json").write_text(json.dumps(json.loads(VERSION_1.read_text()) | change))
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.Repair.load(tmp_path / "r.json")


def test_a_repair_with_heads_saves_and_bakes(model, tmp_path):
    repair = wb.Repair.of(model, [wb.Head(1, 2), NEURONS[0]], scale=[2, 0])
    assert wb.Repair.load(repair.save(tmp_path / "r.json")) == repair
    assert (repair.units, repair.scales, repair.head_scales) == ([NEURONS[0], wb.Head(1, 2)], [0], [2])
    with wb.ablate(model, NEURONS[0]), wb.ablate(model, wb.Head(1, 2), mode="scale", value=2):
        expected = tiny.margins(model)
    with repair.applied(model):
        close(tiny.margins(model), expected)
    baked = wb.load(repair.bake(model, tmp_path / "baked"))
    baked.hf.set_attn_implementation(model.hf.config._attn_implementation)
    close(tiny.margins(baked), expected)


def test_format_version_2_opens():
    repair = wb.Repair.load(path := VERSION_1.with_name("repair-v2.json"))
    assert (repair.neurons, repair.heads, repair.head_scales) == (NEURONS[:1], [wb.Head(1, 2)], [2])
    assert repair.to_dict() == json.loads(path.read_text()) | {"version": 4, "kind": "scales", "experts": []}
