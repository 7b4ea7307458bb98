"""The sites that only the library names, against the weights and against stock attention patterns."""

import copy

import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb
from workbench.hooks.layout import takes_any_layout
from workbench.measure.margins import MarginTask
from workbench.model import sites
from workbench.model.families import Anatomy
from workbench.model.hooking import hooked
from workbench.model.structure import Kind
from workbench.running import runner

IDS = torch.arange(3, 15)[None]


def read(model, *kinds):
    seen = {}
    hooks = {sites.site_name(1, kind): lambda value, _, kind=kind: seen.update({kind: value}) for kind in kinds}
    with hooked(model, hooks, reads=True):
        tiny.logits(model, IDS)
    return [seen[kind] for kind in kinds]


def test_the_pattern_is_that_of_eager_attention_and_mixes_the_values(model):
    eager = copy.deepcopy(model.hf)
    eager.set_attn_implementation("eager")
    with torch.no_grad():
        expected = eager(IDS, output_attentions=True).attentions[1]
    pattern, values, heads = read(model, Kind.PATTERN, Kind.QKV[2], Kind.HEADS)
    close(pattern.transpose(1, 2), expected)
    values = values.repeat_interleave(model.n_heads // values.shape[2], dim=2)
    close(torch.einsum("bqhk,bkhd->bqhd", pattern, values), heads)


def test_zero_queries_or_keys_make_a_head_attend_evenly(model):
    for kind in Kind.QKV[:2]:
        with hooked(model, {sites.site_name(1, kind): lambda value, _: value.index_fill(2, torch.tensor([0]), 0)}):
            (pattern,) = read(model, Kind.PATTERN)
        close(pattern[0, 3, 0, :4], torch.full((4,), 0.25))
        tiny.far(pattern[0, 3, -1, :4], torch.full((4,), 0.25))


def test_zeroing_a_heads_pattern_ablates_it_and_blocks_may_end_in_any_order(model):
    name = sites.site_name(1, Kind.PATTERN)
    first = hooked(model, {name: lambda value, _: None})
    first.__enter__()
    with hooked(model, {name: lambda value, _: value.index_fill(2, torch.tensor([1]), 0)}):
        tiny.logits(model, IDS)
        first.__exit__(None, None, None)
        margins = wb.score(model, CASES).margins
    close(margins, tiny.margins(tiny.scaled_weights(model, [wb.Head(1, 1)], 0)))
    assert not any("hook_pattern" in path for path, _ in model.hf.named_modules())


def test_the_mlps_sites_compose(model):
    anatomy = Anatomy(model.hf)
    source, neurons, *ups = read(model, Kind.MLP_IN, Kind.NEURONS, *Kind.UP[: 1 + anatomy.spec.gated])
    close(torch.cat(ups, -1), torch.cat([linear(source) for linear in anatomy.linears(1)[2]], -1))
    close(anatomy.acts[1](ups[0]) * (ups[1] if anatomy.spec.gated else 1), neurons)


def test_embeddings_and_norms(model):
    embedded, stream, normed, source = read(model, Kind.EMBED, Kind.RESID_PRE, "ln1.hook_out", Kind.ATTN_IN)
    close(embedded, model.hf.get_input_embeddings()(IDS))
    close(source, normed if Anatomy(model.hf).norms_first else stream)
    if Anatomy(model.hf).norms_first:
        close(normed, Anatomy(model.hf).norms(1)[0](stream))
        close(runner.logits(model, read(model, Kind.FINAL_NORM)[0][0]), tiny.logits(model, IDS)[0])


def test_users_can_name_only_the_public_sites(llama):
    assert len(llama.sites) == 1 + 8 * llama.n_layers
    assert llama.sites[:3] == ["hook_embed", "blocks.0.hook_resid_pre", "blocks.0.attn.hook_pattern"]
    with pytest.raises(wb.WorkbenchError, match="There is no site"):
        llama.record(sites.site_name(0, Kind.ATTN_IN))


def test_an_ablation_keeps_prefix_sharing_unless_it_chooses_positions(llama):
    for positions, packed in (("all", True), (-1, False)):
        with wb.ablate(llama, wb.Neuron(0, 1), positions=positions):
            task = MarginTask(llama, CASES)
            assert takes_any_layout(llama.hf) == (next(runner.plan(llama, task.sequences)).sees is not None) == packed
            task.values()
