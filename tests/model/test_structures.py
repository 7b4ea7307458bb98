"""One family for each kind of structure. `benchmarks/families.py` runs the same references on every family."""

import copy

import numpy as np
import pytest
import references
import shrinking
import tiny
import torch
from tiny import CASES, TEXT, close
from torch import nn
from transformers import AutoModelForImageTextToText, DynamicCache, LlamaForCausalLM, LlavaConfig, T5Config

import workbench as wb
from workbench.model import structure
from workbench.model.families import Anatomy
from workbench.model.sites import site_module

# Each with its first and last layer's heads, neurons and experts, and whether it shares prefixes.
KINDS = {
    "olmo2": ("norms after attention and the MLP", (4, 48, 0), (4, 48, 0), True),
    "granite": ("scaled outputs and logits", (4, 48, 0), (4, 48, 0), True),
    "falcon": ("parallel, and adds in place", (4, 48, 0), (4, 48, 0), False),
    "bloom": ("ALiBi, and adds the stream inside attention", (4, 128, 0), (4, 128, 0), False),
    "roberta": ("numbers its own positions", (4, 48, 0), (4, 48, 0), False),
    "gemma3": ("multimodal", (4, 48, 0), (4, 48, 0), True),
    "gemma3n_text": ("several streams", (4, 48, 0), (4, 48, 0), True),
    "gemma4_text": ("layers share keys and values", (4, 48, 0), (4, 48, 0), True),
    "granitemoe": ("experts", (4, 288, 6), (4, 288, 6), True),
    "gpt_oss": ("experts with biases, and attention sinks", (4, 288, 6), (4, 288, 6), True),
    "deepseek_v3": ("dense, then shared experts; latent attention", (4, 48, 0), (4, 144, 6), True),
    "lfm2": ("convolutions between attentions", (0, 256, 0), (4, 256, 0), False),
    "qwen3_next": ("linear attention and experts", (0, 144, 6), (4, 144, 6), False),
    "mamba": ("recurrent", (0, 0, 0), (0, 0, 0), False),
    "rwkv": ("recurrent, with an MLP", (0, 48, 0), (0, 48, 0), False),
}
N_SITES = 1 + 3 * 8  # of a tiny model: the embedding's, and those of three layers
CHANGES = {"granite": {"residual_multiplier": 0.3, "logits_scaling": 4.0}}


def build(family, **changes):
    return wb.load(shrinking.stock(family, **CHANGES.get(family, {}) | changes), tiny.tokenizer())


@pytest.fixture(scope="module", params=KINDS)
def odd(request):
    model = build(request.param)
    yield model
    assert not tiny.leftovers(model)


def test_its_layers_are_found_and_printed(odd):
    _, first, last, packs = KINDS[odd.hf.config.model_type if odd.hf.config.model_type in KINDS else "gemma3"]
    assert (odd.layers[0], odd.layers[-1], odd.n_layers, odd.d_model) == (first, last, 4, 32)
    assert ("Off: prefix sharing, because" in repr(odd)) != packs and "Works: generation, scoring, hooks" in repr(odd)
    assert "lineage and RelP" in repr(odd) and "distillation" not in repr(odd)


def test_scoring_and_generation_equal_stock(odd):
    references.check_scoring(odd)
    references.check_generation(odd)
    references.check_positions(odd)


def test_ablation_equals_editing_weights_and_attribution_equals_finite_differences(odd):
    references.check_outputs(odd)
    for kind in references.unit_kinds(odd):
        references.check_units(odd, kind)


@pytest.mark.parametrize(
    ("check", "refused"),
    [
        (references.check_lens, {"gemma3n_text"}),
        (references.check_patterns, {"mamba", "rwkv"}),
        (references.check_direct_effects, {"gemma3n_text"}),
        (references.check_projections, {"mamba", "rwkv", "deepseek_v3", "gemma4_text", "gemma3n_text"}),
        (
            references.check_edges,
            set(KINDS) - {"olmo2", "granite", "falcon", "bloom", "gemma3", "granitemoe", "gpt_oss"},
        ),
    ],
)
def test_an_instrument_equals_its_reference_or_is_refused(odd, check, refused):
    if odd.hf.config.model_type in refused:
        with pytest.raises(wb.WorkbenchError):
            check(odd)
    else:
        check(odd)


def test_a_diagnosis_saves_applies_and_bakes(odd, tmp_path):
    if not odd.layers[-1].neurons:
        with pytest.raises(
            wb.WorkbenchError, match=r"no site 'blocks.0.mlp.hook_post'. This layer has blocks.0.hook_r"
        ):
            wb.diagnose(odd, CASES)
        return
    cases = wb.decimal_cases(60, chat=False, phrasings=["bigger", "smaller"])
    assert wb.diagnose(odd, cases, max_neurons=2, controls=1, text_tokens=100, verbose=False).steps
    units = [unit for kind in references.unit_kinds(odd) for unit in wb.attribute(odd, CASES, units=kind).top(2)]
    repair = wb.Repair.load(wb.Repair.of(odd, units, scale=0.5).save(tmp_path / "repair.json"))
    with repair.applied(odd):
        expected = references.margins(odd)
    tiny.far(expected, references.margins(odd))
    close(references.margins(wb.load(repair.bake(odd, tmp_path / "baked"))), expected, 1e-3)


@pytest.mark.parametrize("family", ["falcon", "deepseek_v3", "lfm2", "mamba"])
def test_the_other_studies_run_or_say_what_does(family, embedder):
    model = build(family)
    assert np.isfinite(wb.extraction(model, TEXT[:1], prefix=8, suffix=4, top_k=None, control=False).log_probs).all()
    assert wb.evaluate(model, CASES, check=lambda *_: True, max_new_tokens=2).accuracy == 1
    assert wb.search_suffix(model, "The keys", " the", length=3, steps=2).curve
    patched = wb.patch(model, CASES[0])  # the prompts differ in one token, so patching it at layer 0 recovers all
    close(np.nansum(patched.recovered[0]), 1.0, 1e-3)
    for study in (lambda: wb.prune(model, mlp=0.25), lambda: wb.independence(model, model), lambda: wb.sparsify(model)):
        with pytest.raises(wb.WorkbenchError, match=r"needs to know the role of each weight.*diagnosis do not"):
            study()
    if family != "mamba":
        top = wb.attribute(model, CASES[0]).top(2)
        atlas = wb.atlas(model, TEXT[:4], cache=False)
        assert len(wb.describe(model, top, atlas=atlas, embedder=embedder, text=TEXT[20:24])) == 4
        assert wb.explore(model, CASES[0]) and wb.plot(wb.attribute(model, CASES[0]))
        heads = wb.patch(model, CASES[0], over="heads")
        assert np.isfinite(heads.changes[0]).all(1).tolist() == [bool(layer.heads) for layer in model.layers]
        assert repr(heads) and wb.plot(heads)


@pytest.mark.parametrize("family", ["granite", "falcon", "granitemoe"])
def test_the_outputs_are_what_is_added_to_the_stream(family):
    """Granite scales them first, and Falcon adds one into the other in place."""
    model = build(family, **{"residual_multiplier": 0.3} if "granite" in family else {})
    names = [f"blocks.1.hook_{kind}" for kind in ("resid_pre", "attn_out", "mlp_out", "resid_post")]
    with wb.steer(model, names[2], torch.ones(32)):
        *parts, whole = wb.activations(model, CASES, names).values()
    close(sum(parts), whole)
    close(whole - wb.activations(model, CASES, names[3])[names[3]], torch.ones_like(whole))


def test_the_trace_finds_the_modules_that_the_table_names(model):
    anatomy = Anatomy(model.hf)
    assert not model.structure.off and not model.structure.missing and "\n" not in repr(model)
    assert (model.n_heads, model.d_mlp, model.d_model) == (anatomy.n_heads, anatomy.d_mlp, anatomy.d_model)
    for layer in range(model.n_layers):
        _, (projection,), _, (down,) = anatomy.linears(layer)
        assert site_module(model, wb.Head(layer, 0).site) is projection
        assert site_module(model, wb.Neuron(layer, 0).site) is down


def test_layers_of_different_widths():
    model = build("deepseek_v3")
    with pytest.raises(wb.WorkbenchError, match=r"from 48 to 144 neurons. model.layers\[layer\].neurons"):
        model.d_mlp  # noqa: B018
    found = wb.attribute(model, CASES[0])
    assert np.isfinite(found.scores).sum(1).tolist() == [48, 144, 144, 144] and wb.Neuron(0, 48) not in found
    close(found.scores, wb.attribute(model, CASES[0], per_token=False).scores)
    with pytest.raises(wb.WorkbenchError, match=r"layer 0 of .* has neurons 0 to 47"):
        wb.ablate(model, wb.Neuron(0, 48))


class Twice(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.one, self.other = mlp, copy.deepcopy(mlp)

    def forward(self, x):
        return self.one(x) + self.other(x)


def test_a_user_can_name_the_parts_of_an_odd_model():
    hf = tiny.stock()
    for block in hf.model.layers:
        block.mlp = Twice(block.mlp)
    lost = wb.load(hf, tiny.tokenizer())
    assert "Off: mlp.hook_post, because it has several MLPs" in repr(lost)
    with pytest.raises(wb.WorkbenchError, match=r"switched off, because it has several MLPs; name one with parts="):
        wb.attribute(lost, CASES)
    model = wb.load(hf, tiny.tokenizer(), parts={"neurons": "mlp.other.down_proj", "mlp_out": "mlp"})
    assert len(model.sites) == N_SITES
    references.check_units(model, "neurons")
    for parts, message in (
        ({"neurons": "mlp.nothing"}, "no block has a module at that path"),
        ({"mlp_out": "mlp.one"}, "not the plain sum"),
        ({"heads": "mlp.one.down_proj"}, "does not read the output of attention"),
        ({"neurons": "mlp"}, "does not have width"),
        ({"blocks": "model.norm"}, "no list of blocks"),
        ({"mlp": "mlp"}, "must be one of 'blocks'"),
        ("mlp", "must give module paths"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.load(hf, tiny.tokenizer(), parts=parts)


def wrapped(module, before=lambda x: x, after=lambda y: y):
    inner = module.forward
    module.forward = lambda x: after(inner(before(x)))


def test_what_fails_its_check_is_switched_off_and_the_rest_stays_right():
    hf = tiny.stock()
    hf.model.layers[0].mlp.down_proj.in_features = 32
    hf.model.layers[1].self_attn.o_proj = nn.Sequential(nn.Identity(), hf.model.layers[1].self_attn.o_proj)
    wrapped(hf.model.layers[1].self_attn.o_proj[0], after=lambda heads: heads.roll(1, -1))
    wrapped(hf.model.layers[2].mlp, after=lambda out: out + out.cumsum(1) / 4)  # it sees earlier rows of a tree
    model = wb.load(hf, tiny.tokenizer())
    for reason in ("does not have width 32", "its heads are mixed", "not simply added", "packed rows differ"):
        assert reason in repr(model)
    assert wb.attribute(model, CASES).layers == [1, 2]
    references.check_scoring(model)


def test_logits_that_we_cannot_compute_apart_come_from_the_model():
    class Odd(LlamaForCausalLM):
        def forward(self, *args, **kwargs):
            output = super().forward(*args, **kwargs)
            output.logits = output.logits.sin()
            return output

    hf = tiny.stock()
    hf.__class__ = Odd
    model = wb.load(hf, tiny.tokenizer())
    assert model.structure.tail is None and structure.PACKING not in model.structure.off
    references.check_scoring(model)
    references.check_units(model, "neurons")


def test_a_window_that_the_model_ignores_is_not_applied():
    model = build("olmo", sliding_window=5)
    references.check_scoring(model)


def test_a_model_that_sees_later_tokens_is_not_scored():
    model = build("bert", is_decoder=False)
    with pytest.raises(wb.WorkbenchError, match=r"not a causal model. Generation works"):
        wb.score(model, CASES)


def test_the_checks_leave_hooks_and_random_numbers_alone():
    hf, seen = tiny.stock("opt").train(), []
    hf.model.decoder.layers[0].register_forward_hook(lambda module, args, output: seen.append(1) or output * 2)
    state = torch.get_rng_state()
    model = wb.load(hf, tiny.tokenizer())
    assert not seen and hf.training and torch.equal(state, torch.get_rng_state()) and not model.structure.missing
    assert wb.score(model, CASES) and seen


def test_multimodal_checkpoints_load_by_name(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = LlavaConfig(text_config=tiny.stock().config.to_dict(), vision_config=vision | {"intermediate_size": 8})
    for name, hf in {
        "llava": AutoModelForImageTextToText.from_config(config),
        "qwen3_5": AutoModelForImageTextToText.from_config(shrinking.config("qwen3_5")),
        "gemma3": shrinking.stock("gemma3"),
    }.items():
        hf.eval().save_pretrained(tmp_path / name)
        model = wb.load(tmp_path / name, tiny.tokenizer())
        close(wb.score(model, CASES).margins, references.margins(model, hf), 1e-3)
        references.check_units(model, "heads")


def test_an_encoder_decoder_and_a_checkpoint_with_its_own_code_are_refused(tmp_path):
    T5Config(architectures=["T5ForConditionalGeneration"]).save_pretrained(tmp_path)
    with pytest.raises(wb.WorkbenchError, match="Any decoder-only model in transformers works"):
        wb.load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(wb.WorkbenchError, match="own code is never run"):
        wb.load(tmp_path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gpt2", {"max_position_embeddings": 6}),
        ("gpt2", {"activation_function": "linear"}),
        ("llama", {"hidden_act": "prelu"}),
    ],
)
def test_unusual_settings_of_a_known_family_keep_every_site(family, changes):
    model, case = tiny.build(family, **changes), wb.Case("the key", " is", " are")
    assert len(model.sites) == N_SITES and model.d_mlp == 48
    close(wb.attribute(model, case).baseline, tiny.margins(model, [case]))


def test_torchs_global_settings_switch_nothing_off():
    hf, before = tiny.stock(), torch.backends.cuda.matmul.fp32_precision
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    torch.set_default_dtype(torch.float16)
    try:
        assert not wb.load(hf, tiny.tokenizer()).structure.off
    finally:
        torch.backends.cuda.matmul.fp32_precision = before
        torch.set_default_dtype(torch.float32)


def test_a_model_whose_rows_affect_each_other_runs_them_one_at_a_time():
    """As under dynamic quantisation, which finds one scale for the batch."""
    hf = tiny.stock()
    wrapped(hf.model.layers[1].mlp, before=lambda x: x * len(x))
    model = wb.load(hf, tiny.tokenizer())
    assert "Off: batching" in repr(model) and len(model.sites) == N_SITES
    references.check_scoring(model)
    references.check_generation(model)


def test_a_users_changes_to_the_logits_count():
    hf = tiny.stock()
    hf.register_forward_hook(lambda module, args, output: type(output)(logits=3 * output.logits))
    references.check_scoring(wb.load(hf, tiny.tokenizer()))
    gemma = tiny.build("gemma2")
    gemma.hf.config.final_logit_softcapping = None
    references.check_scoring(gemma)


def test_a_new_cache_starts_at_position_zero(llama):
    with wb.ablate(llama, wb.Neuron(0, 1), positions=0):
        first, second = (tiny.logits(llama, torch.tensor([[5]]), past_key_values=DynamicCache()) for _ in range(2))
    close(first, second, 0)
