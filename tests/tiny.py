"""Tiny random models of every family, and plain references to test against. Nothing here downloads."""

import copy
from functools import cache
from unittest.mock import patch

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, PreTrainedTokenizerFast

import workbench as wb
from workbench.cases.text import read_text
from workbench.model.families import Anatomy

VOCABULARY = 500
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content }}</s>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)

# Grouped queries, a head size that is not width / heads, and windows shorter than the prompts.
_GATED = {"intermediate_size": 48, "num_key_value_heads": 2}
_MIXED = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "sliding_window": 5}
CONFIGS = {
    "gpt2": ("gpt2", {"n_inner": 48}),
    "gpt_neox": ("gpt_neox", {"intermediate_size": 48}),
    "llama": ("llama", _GATED),
    "mistral": ("mistral", _GATED | {"sliding_window": 5, "head_dim": 12}),
    "qwen2": ("qwen2", _GATED | _MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", _GATED | _MIXED | {"use_sliding_window": True, "head_dim": 12}),
    "gemma2": (
        "gemma2",
        _GATED | _MIXED | {"head_dim": 12, "final_logit_softcapping": 2.0, "attn_implementation": "eager"},
    ),
    "gemma3": ("gemma3_text", _GATED | _MIXED | {"head_dim": 12}),
    "phi3": ("phi3", _GATED | {"sliding_window": 5}),
    "opt": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 32, "init_std": 0.2}),
    "opt-350m": ("opt", {"ffn_dim": 48, "word_embed_proj_dim": 16, "do_layer_norm_before": False, "init_std": 0.2}),
    "gpt_neox-serial": ("gpt_neox", {"intermediate_size": 48, "use_parallel_residual": False}),
}

TEXT, OTHER_TEXT = read_text()[::2], read_text()[1::2]
_START = "In the old town by the river, "
CASES = [
    wb.Case(_START + "the keys to the cabinet", " are", " is", counterfactual=_START + "the keys in the cabinet"),
    wb.Case(_START + "the key", " is", " are"),
    wb.Case(_START + "the keys to the door of the house", " were", " has"),
    wb.Case(_START + "a pen costs", " 9.8", " 9.11"),
    wb.Case(_START + "the key", " to", " of"),
]


@cache
def _trained():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    )
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=["<pad>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(read_text(), trainer)
    return core


def tokenizer(wrap="<s> $A"):
    core = copy.deepcopy(_trained())
    core.post_processor = processors.TemplateProcessing(single=wrap, special_tokens=[("<s>", 1), ("</s>", 2)])
    return PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=TEMPLATE
    )


def stock(family="llama", seed=0, **changes):
    kind, settings = CONFIGS.get(family, (family, {}))
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "max_position_embeddings": 256,
        "initializer_range": 0.2,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        **copy.deepcopy(settings),
        **changes,
    }
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        hf = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **settings))
        for weight in hf.parameters():
            if weight.ndim == 1:  # gains of exactly 1 and biases of 0 would hide mistakes
                weight += 0.1 * torch.randn_like(weight)
    return hf.eval()


def encoder():
    sizes = {"hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return AutoModel.from_config(AutoConfig.for_model("bert", vocab_size=VOCABULARY, **sizes))


def build(family="llama", **changes):
    return wb.load(stock(family, **changes), tokenizer())


def fork(model, case):
    """By the tokenizer alone: the ids that both answers share, and the next token of each."""
    good, bad = (model.tokenizer(case.prompt + answer).input_ids for answer in (case.correct, case.wrong))
    at = next(i for i in range(len(good)) if good[i] != bad[i])
    return torch.tensor([good[:at]]), good[at], bad[at]


def margin(model, case):
    """By stock transformers alone, one case at a time."""
    ids, good, bad = fork(model, case)
    logits = model.hf(ids).logits[0, -1]
    return logits[good] - logits[bad]


@torch.no_grad()
def margins(model, cases=CASES):
    return np.array([float(margin(model, case)) for case in cases])


@torch.no_grad()
def logits(model, ids, **options):
    return model.hf(ids, **options).logits


def close(actual, expected, tolerance=1e-4):
    as_array = [x.detach().numpy() if isinstance(x, torch.Tensor) else np.asarray(x) for x in (actual, expected)]
    assert as_array[0].shape == as_array[1].shape
    np.testing.assert_allclose(*as_array, atol=tolerance, rtol=tolerance)


def far(one, other):
    assert np.abs(np.asarray(one) - np.asarray(other)).max() > 1e-3


def leftovers(model):
    """Hooks and replaced methods, other than those that transformers itself leaves."""
    found = []
    for module in model.hf.modules():
        hooks = [*module._forward_hooks.values(), *module._forward_pre_hooks.values()]
        found += [hook for hook in hooks if not hook.__module__.startswith("transformers")]
        found += [name for name in ("forward", "generate") if name in vars(module)]
    return found


def scaled_weights(model, units, scale):
    """A copy of the model in which the units' output weights are scaled: an ablation that uses no hook."""
    twin = wb.load(copy.deepcopy(model.hf), model.tokenizer)
    anatomy = Anatomy(twin.hf)
    for unit in units:
        is_head = isinstance(unit, wb.Head)
        module = anatomy.blocks[unit.layer].get_submodule(anatomy.spec.attn_proj if is_head else anatomy.spec.down)
        inputs = module.weight.data.T if isinstance(module, torch.nn.Linear) else module.weight.data
        inputs.unflatten(0, (anatomy.n_heads if is_head else anatomy.d_mlp, -1))[unit.index] *= scale
    return twin


def any_gap():
    """A random model's gap is within chance, so its circuits get no faithfulness. This tests the arithmetic."""
    return patch("workbench.studies.circuits.search.doubts", lambda *_: [])


def any_replies():
    """A random model gives no right reply, and a suffix search on cases would refuse it."""
    return patch("workbench.studies.attacks.flip_search._check_replies")
