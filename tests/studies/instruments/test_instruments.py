"""The lens, attention and direct effects, against stock transformers and TransformerLens."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import references
import shrinking
import tiny
import torch
from tiny import CASES, close
from torch import nn

import workbench as wb
from workbench.model.families import Anatomy


def test_the_lens_equals_a_model_that_was_cut_off_after_each_layer(model):
    found, (ids, good, bad) = wb.lens(model, CASES[0], top=3), tiny.fork(model, CASES[0])
    for layer in range(3):
        short = copy.deepcopy(model.hf)
        for block in Anatomy(short).blocks[layer + 1 :]:
            block.forward = lambda stream, *args, **kwargs: stream
        with torch.no_grad():
            logits = short(ids, use_cache=False).logits[0]
        close(found.token_margins[0][layer], logits[:, good] - logits[:, bad])
        chances, tokens = logits.softmax(1).topk(3)
        close(found.top_probabilities[0][layer], chances)
        assert found.top_tokens[0][layer, -1].tolist() == model.encoder.token_labels(tokens[-1].tolist())
    close(wb.lens(model, CASES).margins[0], found.margins[0])


def test_the_lens_takes_prompts_whole_sentences_and_edits(llama):
    plain = wb.lens(llama, CASES[0].prompt)
    assert np.isnan(plain.margins).all() and plain.top_tokens[0].shape == (3, len(plain.tokens[0]), 5)
    cases = [wb.Case("", "It is here.", "It are here."), wb.Case("A pen", "9.8", ["9.11", "8"])]
    with wb.steer(llama, "blocks.2.hook_resid_post", torch.ones(32)):
        close(wb.lens(llama, cases, per_token=True).margins[:, -1], wb.score(llama, cases).margins)


def test_patterns_equal_stock_eager_attention(model):
    references.check_patterns(model)


def test_a_kernel_that_hides_its_patterns_is_set_aside(llama):
    expected, patched = wb.attention(llama, "a b c").patterns, wb.patch(llama, CASES[0], over="pattern").changes
    llama.hf.config._attn_implementation_internal = "flash_attention_2"  # which cannot even run here
    close(wb.attention(llama, "a b c").patterns, expected)
    close(wb.patch(llama, CASES[0], over="pattern").changes, patched)
    assert llama.hf.config._attn_implementation == "flash_attention_2"


def test_a_planted_duplicate_token_head_scores_as_one_and_as_nothing_else():
    hf = tiny.stock("gpt2", num_attention_heads=1)
    with torch.no_grad():  # queries and keys are the token's embedding, so it attends to its copies alike
        hf.transformer.wpe.weight.zero_()
        hf.transformer.h[0].ln_1.reset_parameters()
        hf.transformer.h[0].attn.c_attn.bias.zero_()
        hf.transformer.h[0].attn.c_attn.weight[:, :64] = 5 * torch.eye(32).repeat(1, 2)
    found = wb.attention(wb.load(hf, tiny.tokenizer()), "a b")
    close([found.scores[kind][0, 0] for kind in ("duplicate token", "induction", "previous token")], [0.5, 0, 0], 1e-3)
    assert found.top("duplicate token", 1) == [wb.Head(0, 0)]


def test_attention_refuses_what_it_cannot_show(llama, monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="one prompt or case"):
        wb.attention(llama, ["a", "b"])
    with pytest.raises(wb.WorkbenchError, match="Index with a wb"):
        wb.attention(llama, "a")[wb.Head(3, 0)]
    with pytest.raises(wb.WorkbenchError, match="hook_z"):
        wb.attention(wb.load(shrinking.stock("mamba"), tiny.tokenizer()), "a")
    monkeypatch.setitem(wb.attention.__globals__, "MAX_ENTRIES", 200)
    with pytest.raises(wb.WorkbenchError, match="Shorten the prompt to 4 tokens"):
        wb.attention(llama, CASES[0])


def test_direct_effects_add_up_or_say_why_not(model, family):
    assert references.check_direct_effects(model) == (family != "gemma2")
    if family == "gemma2":
        assert "caps its logits" in repr(wb.direct_effects(model, CASES))


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_direct_effect_is_the_units_output_through_the_final_norm(family):
    model = tiny.build(family)
    found, (ids, good, bad) = wb.direct_effects(model, CASES[0]), tiny.fork(model, CASES[0])
    with model.record(model.sites) as seen:
        tiny.logits(model, ids)
    final, (norm,) = seen["blocks.2.hook_resid_post"][0, -1], Anatomy(model.hf).norms(None)
    centre = (lambda x: x - x.mean()) if isinstance(norm, nn.LayerNorm) else (lambda x: x)
    direction = centre((model.hf.lm_head.weight[good] - model.hf.lm_head.weight[bad]) * norm.weight).detach()
    direction /= centre(final).square().mean().sqrt()
    for unit in (wb.Head(0, 1), wb.Head(2, 3), wb.Neuron(1, 5)):
        linear = Anatomy(model.hf).linears(unit.layer)[1 if isinstance(unit, wb.Head) else 3][0]
        alone = torch.zeros_like(value := seen[unit.site][0, -1])
        alone[unit.index] = value[unit.index]
        close(found[unit], (linear(alone.flatten()) - linear(0 * alone.flatten())) @ direction)
    close(found.mlps[1], seen["blocks.1.hook_mlp_out"][0, -1] @ direction)
    close(found.embedding, seen["blocks.0.hook_resid_pre"][0, -1] @ direction)
    assert found[found.top(1, sign="negative")[0]] == found.heads.min()


def test_a_bias_of_the_output_head_counts_for_the_real_rival():
    model = wb.load(shrinking.stock("phi"), tiny.tokenizer())
    model.hf.lm_head.bias.data *= 10
    cases = [wb.Case(f"{n} red things", "a", ["the", "in", "of", "b"]) for n in range(9)]
    close(wb.direct_effects(model, cases).remainders, np.zeros(9))


def test_margins_that_are_not_linear_and_edits_of_the_stream_are_named(llama):
    assert "not a difference of two logits" in wb.direct_effects(llama, [("", "It is here.", "It are here.")]).note
    with wb.steer(llama, "blocks.1.hook_resid_post", torch.ones(32)):
        assert "or an edit" in wb.direct_effects(llama, CASES).note
    with pytest.raises(wb.WorkbenchError, match="Index with a head"):
        wb.direct_effects(llama, CASES)[wb.Expert(0, 0)]


def test_the_bridge_refuses_where_its_direct_effects_are_wrong():
    model = tiny.build("gpt2")
    bridge, (ids, good, bad) = model.to_transformer_lens(), tiny.fork(model, CASES[0])

    def theirs():
        _, cache = bridge.run_with_cache(ids)
        return cache.logit_attrs(cache.stack_head_results(pos_slice=-1), good, bad, pos_slice=-1).reshape(3, 4)

    ours = wb.direct_effects(model, CASES[0]).heads
    with pytest.raises(wb.WorkbenchError, match="direct_effects"):
        theirs()
    bridge.enable_compatibility_mode(disable_warnings=True, fold_value_biases=False)
    close(theirs(), ours, 1e-3)


def test_position_means_equal_a_plain_hook(llama):
    reference = [replace(CASES[1], prompt=prompt) for prompt in ("1 2 3", "4 5 6", "7 8")]
    site, case = "blocks.1.attn.hook_z", replace(CASES[1], prompt="9 1 2 5")
    with llama.record(site) as seen:
        wb.score(llama, reference)
    means = torch.cat([seen[site].nanmean(0), seen[site][:, 1:].nanmean((0, 1)).expand(9, -1, -1)])

    def hold(x):
        x[:, :, 2] = means[: x.shape[1], 2]

    with llama.edit(site, hold):
        expected = tiny.margins(llama, [case, *reference])
    with wb.ablate(llama, wb.Head(1, 2), mode="position mean", reference=reference):
        close(wb.score(llama, [case, *reference]).margins, expected)
