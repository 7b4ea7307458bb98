import copy
import json

import peft
import pytest
import tiny
import torch

import workbench as wb

LORA = {"target_modules": "all-linear", "init_lora_weights": False, "r": 2}


def adapted(config=None):
    torch.manual_seed(0)
    return peft.get_peft_model(tiny.stock(), config or peft.LoraConfig(**LORA)).eval()


def saved(folder, model, **changes):
    """The adapter's folder, beside that of a base model which it names."""
    tiny.build(**changes).save(folder / "base")
    model.peft_config["default"].base_model_name_or_path = str(folder / "base")
    model.save_pretrained(folder / "adapter", save_embedding_layers=False)
    return folder / "adapter"


def same_logits(model, theirs):
    ids = model.tokenize("The keys to the cabinet")
    tiny.close(model.hf(ids).logits.detach(), theirs(input_ids=ids).logits.detach(), 1e-3)


def test_a_peft_model_is_merged_into_a_copy(model):
    lora = peft.LoraConfig(**LORA, fan_in_fan_out=model.hf.config.model_type == "gpt2")
    theirs = peft.get_peft_model(copy.deepcopy(model.hf), lora).eval()
    ours = wb.load(theirs, tiny.tokenizer())
    same_logits(ours, theirs)
    assert any("lora" in name for name in theirs.state_dict())
    assert ours.hf.state_dict().keys() == model.hf.state_dict().keys()
    tiny.far(wb.score(ours, tiny.CASES).margins, wb.score(model, tiny.CASES).margins)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(**LORA),
        peft.LoraConfig(**LORA, use_dora=True, modules_to_save=["norm"]),
        peft.IA3Config(init_ia3_weights=False),
    ],
)
def test_an_adapters_folder_gives_the_merged_model(tmp_path, config):
    theirs = adapted(config=config)
    ours = wb.load(folder := saved(tmp_path, theirs))
    same_logits(ours, theirs)
    same_logits(wb.load(ours.save(tmp_path / "whole")), theirs)
    assert ours.name == str(folder) and wb.independence(folder, tmp_path / "base", tests=["weights"]).related


def test_a_base_that_has_moved_can_be_named(tmp_path):
    folder = saved(tmp_path, theirs := adapted())
    (tmp_path / "base").rename(tmp_path / "moved")
    with pytest.raises(wb.WorkbenchError, match=r"base= can replace.*not a folder"):
        wb.load(folder)
    same_logits(wb.load(folder, base=tmp_path / "moved"), theirs)
    with pytest.raises(wb.WorkbenchError, match="base is the hub id or folder of the model under an adapter"):
        wb.load(tmp_path / "moved", base=tmp_path / "moved")


@pytest.mark.parametrize(
    "other", [{"num_hidden_layers": 2}, {"num_hidden_layers": 4}, {"intermediate_size": 24}, {"family": "gpt2"}]
)
def test_an_adapter_of_another_model_is_refused(tmp_path, other):
    with pytest.raises(wb.WorkbenchError, match="is an adapter of another model"):
        wb.load(saved(tmp_path, adapted(), **other))


def test_what_cannot_be_merged_is_refused(tmp_path):
    prompted = adapted(config=peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
    for source in ((prompted, tiny.tokenizer()), (saved(tmp_path, prompted),)):
        with pytest.raises(wb.WorkbenchError, match="Only adapters that change weights"):
            wb.load(*source)
    with (disabled := adapted()).disable_adapter(), pytest.raises(wb.WorkbenchError, match="changed what it computes"):
        wb.load(disabled, tiny.tokenizer())


def test_no_pickle_is_read_and_no_named_module_is_imported(tmp_path):
    config = (folder := saved(tmp_path, adapted())) / "adapter_config.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"megatron_config": {"a": 1}, "megatron_core": "this"})
    )
    with pytest.raises(wb.WorkbenchError, match="not a plain adapter"):
        wb.load(folder)
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(wb.WorkbenchError, match="pickled weights are never read"):
        wb.load(folder)
