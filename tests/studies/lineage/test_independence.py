import json

import numpy as np
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

import workbench as wb
from workbench.model.hooking import hooked
from workbench.studies.lineage import independence, sources

TEXT = tiny.TEXT[:6]
SAME = [(0, 0), (1, 1), (2, 2)]


def tuned(model):
    twin, generator = tiny.scaled_weights(model, [], 1), torch.Generator().manual_seed(0)
    for weight in twin.hf.parameters():
        weight.data += 0.01 * torch.randn(weight.shape, generator=generator)
    return twin


@pytest.mark.parametrize("test", ["weights", "activations", "robust"])
def test_a_relative_is_found_and_a_stranger_is_not(model, family, test):
    found = wb.independence(model, tuned(model), tests=test, text=TEXT)
    assert found.related and found.log10_p < -100 and found.matches == SAME and found.exact == (test != "robust")
    level = 0.001 / (3 * len(tiny.CONFIGS))  # for all runs of this test together
    stranger = wb.independence(model, tiny.build(family, seed=1), tests=test, text=TEXT, alpha=level)
    assert not stranger.related and not stranger.matches and "does not prove" in repr(stranger)


def test_a_checkpoint_gives_what_the_model_in_memory_gives(model, family, tmp_path, monkeypatch):
    model.hf.save_pretrained(tmp_path, max_shard_size="40KB")
    other = tiny.build(family, seed=1)
    monkeypatch.setattr(sources, "load", None)  # it must be streamed
    streamed, whole = (wb.independence(each, other, tests=["weights", "permutation"]) for each in (tmp_path, model))
    assert streamed.to_dict()["tests"] == whole.to_dict()["tests"]


@pytest.mark.parametrize("steps", [None, "permute", "rotate", "rescale", "flip"])
def test_camouflage_changes_weights_and_keeps_outputs(model, family, steps, tmp_path):
    if (family == "opt-350m" and steps not in (None, "permute")) or (family.startswith("gemma") and steps == "rotate"):
        with pytest.raises(wb.WorkbenchError, match="Choose among permute"):
            wb.camouflage(model, steps)
        return
    ids = model.tokenize(TEXT[0])
    before, copy = tiny.logits(model, ids), wb.camouflage(model, steps)
    tiny.far(*(sources.ComparedModel(each).neurons(0, "up") for each in (model, copy)))
    for each in (model, copy, wb.load(copy.save(tmp_path))):
        tiny.close(tiny.logits(each, ids), before, 5e-4)
    assert "Camouflaged by" in (tmp_path / "README.md").read_text()


def test_camouflage_fools_all_tests_but_the_robust_one(model):
    found = wb.independence(model, wb.camouflage(tuned(model)), text=TEXT)
    assert (found.related, found.test, found.exact, found.matches) == (True, "robust", False, SAME)
    assert min(found.tests[test].log10_p for test in ("weights", "activations")) > -3
    assert "not exact" in repr(found)


def test_a_few_neurons_in_common_do_not_make_relatives():
    """Independent models learn some neurons alike. Here no MLP writes, so both models have the same stream."""
    a, b = (tiny.build(seed=0, intermediate_size=400, num_hidden_layers=8) for _ in range(2))
    generator = torch.Generator().manual_seed(0)
    for one, other in zip(a.hf.model.layers, b.hf.model.layers, strict=True):
        for block in (one, other):
            block.mlp.down_proj.weight.data.zero_()
        for linear in (other.mlp.gate_proj, other.mlp.up_proj):
            others = torch.arange(400) % 12 > 0
            linear.weight.data[others] = 0.2 * torch.randn(int(others.sum()), 32, generator=generator)
    assert not wb.independence(a, b, tests="robust", blocks="same", text=TEXT).related


def test_a_neuron_that_has_all_but_decayed_hides_nothing(llama):
    twin = tuned(llama)
    for block in twin.hf.model.layers:
        block.mlp.up_proj.weight.data[0] *= 1e-24
    found = wb.independence(twin, llama, tests="weights")
    assert found.matches == SAME and found.tests["weights"].similarity.max() < 1.001


def test_the_permutation_test_can_reach_its_level_or_refuses(llama):
    assert wb.kinship(dict.fromkeys("abc", llama), tests="permutation").groups == [["a", "b", "c"]]
    with pytest.raises(wb.WorkbenchError, match="cannot reach"):
        wb.independence(llama, llama, tests="permutation", alpha=1e-9)


def test_sign_flips_do_not_fool_the_weight_test(llama):
    flipped = tiny.build()
    for block in flipped.hf.model.layers:
        block.mlp.up_proj.weight.data[::2] *= -1
    assert wb.independence(llama, flipped, tests="weights").log10_p < -150


@pytest.mark.parametrize("family_name", ["llama", "gpt_neox"])
@pytest.mark.parametrize("hidden", [False, True])
def test_a_pruned_model_is_traced_to_its_blocks_and_neurons(family_name, hidden):
    parent = tiny.build(family_name, num_hidden_layers=6)
    child = wb.prune(parent, mlp=0.25, layers=1 / 3, importance="random", refit=False)
    kept, child = child.report.kept, wb.camouflage(child) if hidden else child
    down, up = wb.independence(parent, child), wb.independence(child, parent)
    assert down.matches == [(layer, place) for place, layer in enumerate(kept.layers)]
    assert up.matches == [pair[::-1] for pair in down.matches] and up.kept == down.kept
    assert up.tests[up.test].blocks.shape == (4, 6)
    if hidden:
        assert np.mean([len({*a} & {*b}) / len(b) for a, b in zip(down.kept, kept.neurons, strict=True)]) > 0.95
    else:
        assert down.kept == kept.neurons and list(down.skipped) == ["activations", "robust"]


def test_a_repeated_block_is_matched_twice(llama):
    deeper = tiny.build(seed=1, num_hidden_layers=4)
    for place, layer in enumerate([0, 1, 1, 2]):
        deeper.hf.model.layers[place].load_state_dict(llama.hf.model.layers[layer].state_dict())
    assert wb.independence(llama, deeper).matches == [(0, 0), (1, 1), (1, 2), (2, 3)]
    assert wb.kinship({"a": llama, "b": deeper})["b", "a"].matches == [(0, 0), (1, 1), (2, 1), (3, 2)]


def test_fewer_channels_need_the_activations():
    parent = tiny.build("mistral")
    child = wb.prune(parent, channels=1 / 16, importance="random", refit=False)
    found = wb.independence(parent, child)
    assert (found.test, found.matches) == ("activations", SAME) and "32 and 30 channels" in repr(found)
    with pytest.raises(wb.WorkbenchError, match=r"does not apply.*32 and 30 channels"):
        wb.independence(parent, child, tests="weights")


def test_tokens_are_aligned_across_tokenizers(llama):
    """The twin has no BOS and lacks some merges, so its tokens are more, and in other places."""
    stored = json.loads(llama.tokenizer.backend_tokenizer.to_str())["model"]
    core = Tokenizer(models.BPE(stored["vocab"], [tuple(pair) for pair in stored["merges"][:-40]]))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    twin = wb.load(llama.hf, PreTrainedTokenizerFast(tokenizer_object=core))
    assert twin.tokenize(TEXT[0]).shape != llama.tokenize(TEXT[0]).shape
    assert wb.independence(llama, twin, tests="activations").matches == SAME
    assert not wb.independence(twin, tiny.build("gpt2", hidden_size=24, num_hidden_layers=2)).related


def test_many_models_form_groups_and_each_runs_once(llama, monkeypatch):
    recorded, original = [], independence.StoredActivations
    monkeypatch.setattr(independence, "StoredActivations", lambda *args: recorded.append(args[0]) or original(*args))
    gpt2 = tiny.build("gpt2", seed=1)
    given = {"a": llama, "b": gpt2, "c": wb.camouflage(llama), "d": tuned(gpt2), "e": tiny.build(seed=2)}
    found = wb.kinship(given, text=TEXT)
    assert found.groups == [["a", "c"], ["b", "d"], ["e"]] and len(recorded) == 5
    assert found["d", "b"].matches == SAME and found["a", "b"].alpha == pytest.approx(0.001 / 10)
    assert found.log10_p[2, 0] == found.log10_p[0, 2] == found["a", "c"].log10_p
    with pytest.raises(wb.WorkbenchError, match="was not tested"):
        found["a", "z"]


def test_ctrl_c_keeps_the_finished_pairs(llama, monkeypatch):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr(independence, "StoredActivations", interrupt)
    found = wb.kinship({"a": llama, "b": tuned(llama), "c": tiny.build(seed=1)})
    assert found.interrupted and len(found.pairs) == 1 and "Interrupted" in repr(found)


def test_activations_are_whole_after_memory_ran_out_in_a_pass(llama):
    twin = tuned(llama)
    expected = wb.independence(llama, wb.camouflage(twin), tests="activations", text=TEXT)
    passes = []

    def fail_once(value, layout):
        passes.append(layout)
        if len(passes) == 2:
            raise torch.OutOfMemoryError("out of memory")

    with hooked(llama, {"blocks.1.hook_resid_post": fail_once}, reads=True), pytest.warns(match="Memory ran out"):
        found = wb.independence(llama, wb.camouflage(twin), tests="activations", text=TEXT)
    tiny.close(found.tests["activations"].similarity, expected.tests["activations"].similarity, 1e-3)


def _edit(folder, change):
    shard = sorted(folder.glob("*.safetensors"))[1]
    save_file({key: change(value) for key, value in load_file(shard).items()}, shard)


def _configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def _pickled(folder):
    for file in folder.glob("model*"):
        file.unlink()
    torch.save({}, folder / "pytorch_model.bin")


DAMAGE = {
    "truncated or damaged": lambda f: (s := min(f.glob("*.safetensors"))).write_bytes(s.read_bytes()[:-9]),
    "lacks the shard": lambda f: max(f.glob("*.safetensors")).unlink(),
    "NaN": lambda f: _edit(f, lambda value: value * torch.nan),
    "quantised": lambda f: _edit(f, lambda value: value.to(torch.int8)),
    "is quantised": lambda f: _configure(f, quantization_config={"quant_method": "gptq"}),
    "its config says": lambda f: _configure(f, intermediate_size=40),
    "lacks the weight": lambda f: _configure(f, num_hidden_layers=4),
    "Cannot load": lambda f: _configure(f, num_attention_heads=5),
    "pickled": _pickled,
    "no weight_map": lambda f: (f / "model.safetensors.index.json").write_text("[]"),
    "not supported": lambda f: _configure(f, model_type="bert"),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_checkpoint_gives_no_p_value(llama, tmp_path, message):
    llama.hf.save_pretrained(tmp_path, max_shard_size="40KB")
    DAMAGE[message](tmp_path)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.independence(llama, tmp_path)


def test_a_checkpoint_that_cannot_run_gets_the_weight_test_and_says_so(llama, tmp_path):
    tiny.stock(seed=1).save_pretrained(tmp_path)
    found = wb.independence(llama, tmp_path)
    assert list(found.tests) == ["weights"] and "cannot run" in found.skipped["robust"]
    assert "only the weight test" in repr(wb.kinship([llama, tmp_path]))
    with pytest.raises(wb.WorkbenchError, match="tokenizer"):
        wb.independence(llama, tmp_path, tests="robust")


def test_models_without_live_neurons_give_no_p_value(llama):
    for weight in llama.hf.model.layers.parameters():
        weight.data.zero_()
    for tests in (None, "permutation"):
        with pytest.raises(wb.WorkbenchError, match="No test applies"):
            wb.independence(llama, tiny.build(), tests=tests)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tests": "weight"}, "tests must be one of"),
        ({"tests": []}, "tests must be one of"),
        ({"blocks": 3}, "blocks must be"),
        ({"alpha": 5}, "between 0 and 1"),
        ({"sampled_neurons": 2}, "at least 8"),
        ({"tests": "robust", "text": "Too short."}, "at least 64"),
    ],
)
def test_bad_arguments_are_explained(llama, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.independence(llama, llama, **options)


def test_bad_models_are_explained(llama):
    with pytest.raises(wb.WorkbenchError, match="Cannot test a LlamaForCausalLM"):
        wb.independence(llama, llama.hf)
    with pytest.raises(wb.WorkbenchError, match="at least 2"):
        wb.kinship([llama])
    with pytest.raises(wb.WorkbenchError, match="name them in a dict"):
        wb.kinship([llama, llama])


@pytest.mark.real
def test_distilgpt2_comes_from_six_blocks_of_gpt2():
    found = wb.independence("openai-community/gpt2", "distilbert/distilgpt2")
    assert found.matches == [(0, 0), (2, 1), (4, 2), (7, 3), (9, 4), (11, 5)]
