"""Packing, caching and resuming must change nothing but the time taken."""

import platform
from unittest import mock

import pytest
import tiny
import torch
from accelerate import cpu_offload
from hypothesis import given
from hypothesis import strategies as st
from tiny import CASES, close

import workbench as wb
from workbench.causal.unit_weights import output_weights
from workbench.model.families import Anatomy
from workbench.running import arithmetic, packing, runner
from workbench.running import arithmetic as tree_attention
from workbench.running.packing import Tokens
from workbench.support.tensors import Intercept

BRANCHES = st.lists(st.lists(st.integers(3, 5), min_size=1, max_size=9), min_size=2, max_size=7)


def sequences_of(branches, trunk=0):
    return [Tokens((*range(10, 10 + trunk), *branch), 1) for branch in branches]


def check_against_stock(model, sequences, **options):
    done = []
    for batch in runner.plan(model, sequences, **options):
        hidden = runner.forward(model, batch)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            expected = tiny.logits(model, torch.tensor([sequences[row].ids]))[0, batch.cached :]
            close(runner.logits(model, hidden[nodes]), expected)
        done += batch.rows
    assert sorted(done) == list(range(len(sequences)))


@given(
    BRANCHES,
    st.sampled_from([0, 3, 9]),
    st.sampled_from(["all", "prefix", "none"]),
    st.sampled_from([None, 0]),
    st.sampled_from([6, 384]),
)
def test_every_layout_gives_stock_logits(_each, branches, trunk, share, cache, budget):
    """The families bring eager attention, sliding windows shorter than the prefix, and soft-capping."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runner, "CPU_BUDGET", budget)
        patch.setattr(tree_attention, "QUERIES", 4)
        check_against_stock(_each, sequences_of(branches, trunk), share=share, cache=cache)


@given(BRANCHES)
def test_a_tree_holds_each_distinct_prefix_once(branches):
    (batch,) = packing.trees(sequences_of(branches), budget=1000)
    assert batch.layout.ids.numel() == len({tuple(b[: n + 1]) for b in branches for n in range(len(b))})


def test_attention_in_runs_skips_keys_and_keeps_the_gradients(model, monkeypatch):
    expected, widths, select = wb.attribute(model, CASES).scores, [], torch.Tensor.index_select
    monkeypatch.setattr(tree_attention, "QUERIES", 4)
    monkeypatch.setattr(torch.Tensor, "index_select", lambda *args: widths.append(len(args[2])) or select(*args))
    close(wb.attribute(model, CASES).scores, expected)
    assert (len(set(widths)) > 1) == (model.hf.config._attn_implementation == "sdpa")


def test_packing_and_the_cache_are_really_used(model):
    (batch,) = runner.plan(model, sequences_of([[3, 4], [3, 5]], trunk=9))
    assert (batch.cached, batch.layout.ids.tolist()) == (10, [[4, 5]])


def test_a_pass_does_not_grow_the_cached_prefix(model):
    (batch,) = runner.plan(model, sequences_of([[3], [4]], trunk=9))
    close(runner.forward(model, batch), runner.forward(model, batch), 0)
    assert batch.past[0][0].shape[-2] == 9


def test_eager_attention_gets_an_additive_mask(family):
    check_against_stock(tiny.build(family, attn_implementation="eager"), sequences_of([[3, 4, 5], [4, 4], [3, 5]], 9))


@pytest.mark.parametrize(
    ("name", "rope", "packs"),
    [
        ("llama", {"rope_type": "linear", "factor": 4.0}, True),
        ("llama", {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 12}, True),
        (
            "llama",
            {
                "rope_type": "llama3",
                "factor": 4.0,
                "original_max_position_embeddings": 12,
                "low_freq_factor": 1.0,
                "high_freq_factor": 4.0,
            },
            True,
        ),
        ("llama", {"rope_type": "dynamic", "factor": 4.0}, False),
        (
            "phi3",
            {
                "rope_type": "longrope",
                "short_factor": [1.0] * 4,
                "long_factor": [5.0] * 4,
                "original_max_position_embeddings": 12,
            },
            False,
        ),
    ],
)
def test_a_long_batch_mate_does_not_change_rope(name, rope, packs):
    sizes = {"max_position_embeddings": 12 if rope["rope_type"] == "dynamic" else 48}
    if name == "phi3":
        sizes["original_max_position_embeddings"] = 12

    def fresh():
        return tiny.build(name, rope_parameters=rope | {"rope_theta": 100.0}, **sizes)

    model, sequences = fresh(), sequences_of([[3] * 30, [4] * 15, [5] * 6])
    batches = list(runner.plan(model, sequences))
    assert len(batches) == (1 if packs else 3)
    for batch in batches:
        found = runner.logits(model, runner.forward(model, batch)[batch.last])
        for row, line in zip(batch.rows, found, strict=True):
            close(line, tiny.logits(fresh(), torch.tensor([sequences[row].ids]))[0, -1])


def test_resuming_at_any_layer_is_exact_and_skips_earlier_ones(model):
    (batch,) = runner.plan(model, sequences_of([[3, 4, 5], [4, 4]], 9))
    with runner.saving_streams(model, range(3)) as streams:
        whole = runner.forward(model, batch)
    close(runner.forward(model, batch, resume=streams[0]), whole, 0)
    with mock.patch.object(Anatomy(model.hf).down[0], "forward", None):  # running the first block would now fail
        for layer in (1, 2):
            close(runner.forward(model, batch, resume=streams[layer]), whole, 0)


def test_a_recording_of_earlier_layers_is_not_skipped(llama):
    with llama.record("blocks.0.hook_resid_post") as resumed:
        wb.effects(llama, CASES, [wb.Neuron(2, 0)])
    with llama.record("blocks.0.hook_resid_post") as plain:
        wb.score(llama, CASES)
    close(resumed["blocks.0.hook_resid_post"], plain["blocks.0.hook_resid_post"])


def test_stopping_skips_later_blocks_unless_they_have_hooks(llama, monkeypatch):
    site = "blocks.0.hook_resid_post"
    with wb.ablate(llama, wb.Neuron(2, 0)):  # it would be an error if this never fired
        expected = wb.activations(llama, ["One", "Two"], site)[site]
    monkeypatch.setattr(Anatomy(llama.hf).blocks[1], "forward", None)
    close(wb.activations(llama, ["One", "Two"], site)[site], expected)


def test_hooks_that_depend_on_layout_get_plain_rows(llama):
    def first_token(x):
        x[:, 0] = 0

    with llama.edit("blocks.0.mlp.hook_post", first_token):
        close(wb.score(llama, CASES).margins, tiny.margins(llama))
    with llama.hf.model.layers[0].register_forward_hook(lambda module, args, x: x - x[:, :1]):
        close(wb.score(llama, CASES).margins, tiny.margins(llama))


def test_an_offloaded_model_gives_the_same_results(model, family):
    offloaded = wb.load(cpu_offload(tiny.stock(family), torch.device("cpu")), tiny.tokenizer())
    assert Anatomy(offloaded.hf).head.weight.is_meta
    units = [wb.Neuron(2, 3), wb.Head(1, 1)]
    close(wb.effects(offloaded, CASES, units).changes, wb.effects(model, CASES, units).changes)
    close(wb.score(offloaded, CASES, top=False).margins, tiny.margins(model))  # accelerate's own forward is back
    close(wb.attribute(offloaded, CASES, method="relp").scores, wb.attribute(model, CASES, method="relp").scores)
    close(*(output_weights(each, "blocks.1.mlp.hook_post") for each in (offloaded, model)))


def test_the_fast_path_is_exact_with_gradients(model, monkeypatch):
    monkeypatch.setattr(arithmetic, "HAS_AVX512", platform.machine() == "x86_64")
    if not isinstance(arithmetic.onednn_matmuls(model.device), Intercept):
        pytest.skip("this CPU has no oneDNN path")
    expected, calls, product = wb.attribute(model, CASES), [], arithmetic._OneDnnProduct.apply
    monkeypatch.setattr(arithmetic, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(arithmetic._OneDnnProduct, "apply", lambda *args: calls.append(1) or product(*args))
    found = wb.attribute(model, CASES)
    assert calls
    close(found.baseline, tiny.margins(model))
    close(found.scores, expected.scores)


def test_batches_keep_to_the_budget_however_many_cases(llama):
    sequences = sequences_of([[3 + n % 400, 3 + n // 400, 5, 6] for n in range(2000)], 9)
    for share in ("all", "prefix", "none"):
        assert max(b.layout.ids.numel() for b in runner.plan(llama, sequences, share=share)) <= runner.CPU_BUDGET


def test_the_callers_state_is_untouched():
    hf = tiny.stock("gpt2").train()  # with dropout
    hf.transformer.wte.requires_grad_(False)
    model = wb.load(hf, tiny.tokenizer())
    flags, random_state = [weight.requires_grad for weight in hf.parameters()], torch.get_rng_state()
    with torch.no_grad():
        found = wb.attribute(model, CASES)
        wb.generate(model, "The", temperature=1)
        assert not torch.is_grad_enabled()
    assert all(module.training for module in hf.modules())
    assert flags == [weight.requires_grad for weight in hf.parameters()]
    assert all(weight.grad is None for weight in hf.parameters())
    assert torch.equal(random_state, torch.get_rng_state())
    hf.eval()
    close(found.baseline, tiny.margins(model))
