"""What is saved is what was measured: with adapters and edits, or not at all."""

import warnings

import peft
import pytest
import tiny
import torch
from tiny import close
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.model.families import Anatomy

IDS, NEURONS = torch.arange(3, 15)[None], [wb.Neuron(1, index) for index in range(10)]


def adapted(family="llama", inject=False, base=None, **settings):
    hf = tiny.stock(family, **base or {})
    config = peft.LoraConfig(**{"r": 2, "target_modules": "all-linear", "init_lora_weights": False} | settings)
    with torch.random.fork_rng(), warnings.catch_warnings(action="ignore"):
        torch.manual_seed(0)
        hf.add_adapter(config) if inject else peft.get_peft_model(hf, config)
    return wb.load(hf.eval(), tiny.tokenizer())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"family": "gpt2"},
        {"use_dora": True},
        {"inject": True},
        {"layers_to_transform": [1], "target_modules": ["down_proj"]},
    ],
    ids=str,
)
def test_saving_and_baking_merge_an_adapter_and_leave_the_model_alone(settings, tmp_path):
    model = adapted(**settings)
    before, repair = tiny.logits(model, IDS), wb.Repair.of(model, NEURONS, scale=0.5)
    tiny.far(before, tiny.logits(tiny.build(settings.get("family", "llama")), IDS))
    close(AutoModelForCausalLM.from_pretrained(model.save(tmp_path / "saved"))(IDS).logits, before, 1e-3)
    baked = AutoModelForCausalLM.from_pretrained(repair.bake(model, tmp_path / "baked"))
    with repair.applied(model):
        close(baked(IDS).logits, tiny.logits(model, IDS), 1e-3)
    close(tiny.logits(model, IDS), before, 0)
    with pytest.raises(wb.WorkbenchError, match="has adapters"):
        wb.prune(model, mlp=0.5)


def test_an_adapter_that_is_switched_off_is_not_saved(tmp_path):
    model = adapted(inject=True)
    model.hf.disable_adapters()
    close(tiny.logits(wb.load(model.save(tmp_path)), IDS), tiny.logits(tiny.build(), IDS))


@pytest.mark.parametrize(
    "settings",
    [{"modules_to_save": ["norm"]}, {"target_modules": ["lm_head"], "base": {"tie_word_embeddings": True}}],
    ids=str,
)
@pytest.mark.filterwarnings("ignore")
def test_adapters_that_no_stock_checkpoint_can_hold_are_refused(settings, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="cannot be merged"):
        adapted(**settings).save(tmp_path / "saved")
    assert not list(tmp_path.iterdir())


def test_saving_inside_an_edit_is_refused_unless_that_edit_is_baked(llama, tmp_path):
    repair = wb.Repair.of(llama, NEURONS)
    for save in (llama.save, lambda folder: repair.bake(llama, folder)):
        with wb.steer(llama, "blocks.0.hook_resid_post", torch.ones(32)):
            tiny.logits(llama, IDS)
            with pytest.raises(wb.WorkbenchError, match="hooks that edit it"):
                save(tmp_path / "refused")
    with repair.applied(llama), llama.record("blocks.0.hook_resid_post"):
        close(tiny.logits(wb.load(repair.bake(llama, tmp_path / "baked")), IDS), tiny.logits(llama, IDS))
    with (
        Anatomy(llama.hf).down[0].register_forward_hook(lambda *args: None),
        pytest.raises(wb.WorkbenchError, match="your own"),
    ):
        llama.save(tmp_path / "refused")


@pytest.mark.parametrize("end", ["\r", "\r\n", "\x0b", "\u2028"])
def test_no_line_end_lets_markup_out_of_a_card(llama, tmp_path, end):
    llama.history = [{"source": f"a{end}<b>", "summary": f"fine{end}{end}<script>"}]
    card = (llama.save(tmp_path, dtype="bfloat16") / "README.md").read_text(encoding="utf-8")
    assert not any(line.startswith("<") for line in card.splitlines()) and "were rounded" in card
