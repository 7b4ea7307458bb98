"""To and from TransformerLens, which is also the reference for what our sites hold."""

import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb

IDS = torch.tensor([[1, 40, 41, 300, 7, 99, 250, 18, 77]])


def storages(hf):
    return {weight.untyped_storage().data_ptr() for weight in hf.parameters()}


def test_sites_hold_what_the_hooks_of_the_same_names_do(model, family):
    if family == "opt-350m":
        pytest.skip("TransformerLens cannot cache this layout")
    _, theirs = model.to_transformer_lens().run_with_cache(IDS)
    with model.record(model.sites) as ours:
        model.hf(IDS)
    for site in model.sites:
        if site.endswith("hook_pattern"):  # theirs is [batch, head, query, key]
            close(ours[site].transpose(1, 2), theirs[site])
        else:
            close(ours[site], theirs[site])


def test_the_round_trip_shares_the_weights_and_damages_neither_side(model, tmp_path):
    expected, config, keys = tiny.logits(model, IDS), model.hf.config.to_dict(), list(model.hf.state_dict())
    kernel, ids = model.hf.config._attn_implementation, model.tokenizer("the keys").input_ids
    bridge = model.to_transformer_lens()
    back = wb.load(bridge)
    assert storages(back.hf) == storages(model.hf) <= storages(bridge.original_model)
    assert (model.hf.config.to_dict(), list(model.hf.state_dict())) == (config, keys)
    assert (model.hf.config._attn_implementation, model.tokenizer("the keys").input_ids) == (kernel, ids)
    close(wb.score(back, CASES).margins, tiny.margins(model))
    with wb.ablate(back, wb.Head(0, 0)):
        tiny.far(tiny.logits(back, IDS), expected)
        close(bridge(IDS), expected)
    bridge.add_hook("blocks.1.mlp.hook_post", lambda value, hook: value * 0)
    tiny.far(bridge(IDS).detach(), expected)
    for each in (model, back, wb.load(back.save(tmp_path / "saved"))):
        close(tiny.logits(each, IDS), expected)


def test_compatibility_mode_is_refused_and_leaves_our_weights_alone():
    for family in ("gpt2", "llama", "gemma2"):
        model = tiny.build(family)
        expected, bridge = tiny.logits(model, IDS), model.to_transformer_lens()
        bridge.enable_compatibility_mode(disable_warnings=True)
        with pytest.raises(wb.WorkbenchError, match="compatibility mode"):
            wb.load(bridge)
        close(tiny.logits(model, IDS), expected)


def test_the_round_trip_adds_no_bos():
    model = wb.load(tiny.stock(), tiny.tokenizer("$A"))
    assert torch.equal(wb.load(model.to_transformer_lens()).tokenize("the keys"), model.tokenize("the keys"))


def test_an_edit_to_the_bridges_own_copy_is_not_dropped_silently():
    bridge = tiny.build("gpt_neox").to_transformer_lens()
    bridge.blocks[0].attn.q.weight.data.zero_()
    with pytest.raises(wb.WorkbenchError, match="were edited"):
        wb.load(bridge)


def test_hooks_are_not_carried_into_a_bridge(llama):
    with wb.ablate(llama, wb.Neuron(0, 0)), pytest.raises(wb.WorkbenchError, match="has hooks"):
        wb.score(llama, CASES)
        llama.to_transformer_lens()


@pytest.mark.real
def test_a_bridge_booted_by_name_scores_as_the_model_of_that_name():
    from transformer_lens.model_bridge import TransformerBridge

    name = "distilbert/distilgpt2"
    bridged = wb.load(TransformerBridge.boot_transformers(name, device="cpu"))
    close(wb.score(bridged, CASES).margins, tiny.margins(wb.load(name, device="cpu")), 1e-3)
