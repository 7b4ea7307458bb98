import copy
import gc

import pytest
import tiny
import torch
from tiny import CASES, close, far, logits

import workbench as wb

IDS = torch.tensor([[1, 40, 41, 42, 43, 44, 45, 46]])
POST, STREAM = "blocks.1.mlp.hook_post", "blocks.1.hook_resid_post"


def test_sites_hold_the_stock_models_values(model):
    with model.record(model.sites) as seen:
        output = model.hf(IDS, output_hidden_states=True)
    close(output.logits, logits(model, IDS))  # recording a pattern takes attention out of its fused kernel
    with model.record(site for site in model.sites if "pattern" not in site):
        untouched = logits(model, IDS)
    close(untouched, logits(model, IDS), 0)
    for layer in range(3):
        close(seen[f"blocks.{layer}.hook_resid_pre"], output.hidden_states[layer], 0)
    assert seen[POST].shape == (1, 8, 48)
    assert seen["blocks.1.attn.hook_z"].shape[:3] == (1, 8, 4)
    assert not seen[POST].requires_grad
    if getattr(model.hf.config, "do_layer_norm_before", True):
        middle = seen["blocks.1.hook_resid_pre"] + seen["blocks.1.hook_attn_out"]
        close(seen.get("blocks.1.hook_resid_mid", middle), middle)
        close(seen[STREAM], middle + seen["blocks.1.hook_mlp_out"])


def test_an_edit_at_any_site_changes_only_later_positions(model):
    plain = logits(model, IDS)
    for site in (site for site in model.sites if site.startswith("blocks.1.")):
        with model.edit(site, lambda x: x.flip(-1), positions=[4]):
            edited = logits(model, IDS)
        close(edited[:, :4], plain[:, :4], 1e-4 if "pattern" in site else 0)
        far(edited[:, 4], plain[:, 4])


def test_editing_the_middle_stream_reaches_the_skip_connection(model):
    if "blocks.1.hook_resid_mid" not in model.sites:
        with pytest.raises(wb.WorkbenchError, match="side by side"), model.record("blocks.1.hook_resid_mid"):
            pass
        return
    with model.edit("blocks.1.hook_resid_mid", torch.zeros_like), model.record(STREAM) as seen:
        model.hf(IDS)
    close(seen[STREAM][0, 0], seen[STREAM][0, 5])  # nothing of the tokens is left


def test_gradients_match_finite_differences(family):
    model = wb.load(tiny.stock(family).double().requires_grad_(False), tiny.tokenizer())
    sites = [site for site in model.sites if site.startswith("blocks.1.")]
    with model.record(sites, grad=True) as seen:
        metric = model.hf(IDS).logits[0, -1, 7]
    gradients = seen.gradients(metric)
    for site in sites:
        nudge = 1e-3 * torch.randn(seen[site].shape, generator=torch.Generator().manual_seed(0), dtype=torch.double)
        ends = []
        for step in (nudge, -nudge):
            with model.edit(site, step.add):
                ends.append(logits(model, IDS)[0, -1, 7])
        close((gradients[site] * nudge).sum() * 100, (ends[0] - ends[1]) / 2 * 100, 2e-2)


def test_backward_fills_grad_and_positions_select_from_it(llama):
    with llama.record(POST, grad=True) as whole, llama.record(POST, grad=True, positions=[-1, 2]) as some:
        metric = llama.hf(IDS).logits[0, -1, 7]
    chosen = some.gradients(metric)[POST]
    assert all(weight.grad is None for weight in llama.hf.parameters())
    whole[POST].grad = None
    metric.backward()
    close(chosen, whole[POST].grad[:, [7, 2]])
    close(some[POST], whole[POST][:, [7, 2]])


def test_blocks_compose_and_a_recording_sees_every_edit(llama):
    with llama.record(POST) as plain:
        llama.hf(IDS)
    with (
        llama.record(POST) as outer,
        llama.edit(POST, lambda x: x + 1),
        llama.record(POST) as between,
        llama.edit(POST, lambda x: x.mul_(2)),
    ):
        inside = logits(llama, IDS)
    close(outer[POST], (plain[POST] + 1) * 2)
    close(between[POST], outer[POST])
    with llama.edit(POST, lambda x: (x + 1) * 2):
        close(inside, logits(llama, IDS))


@pytest.mark.parametrize("problem", [RuntimeError, KeyboardInterrupt])
def test_no_hook_outlives_an_exception(llama, problem):
    def fail(x):
        raise problem

    for work in (
        lambda: llama.hf(IDS),
        lambda: wb.effects(llama, CASES, [wb.Neuron(2, 0)]),
        lambda: wb.attribute(llama, CASES, method="relp"),
    ):
        with pytest.raises(problem), llama.record(STREAM), llama.edit(POST, fail):
            work()
        assert not tiny.leftovers(llama)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("blocks.1.mlp.hook_pots", "Did you mean 'blocks.1.mlp.hook_post'"),
        ("block.1.hook_resid_pre", "Did you mean 'blocks.1.hook_resid_pre'"),
        ("blocks.3.mlp.hook_post", "layers are 0 to 2"),
        (7, "A site is a name"),
    ],
)
def test_a_bad_second_name_is_explained_and_leaks_nothing(llama, name, message):
    with pytest.raises(wb.WorkbenchError, match=message), llama.record(POST, name):
        pass
    assert not tiny.leftovers(llama)


def test_a_hook_that_never_fires_is_an_error(llama):
    for block in (
        llama.record("model.layers"),  # a list of modules, which is never called
        llama.record(POST, positions=[2, 50]),
        llama.edit(POST, torch.zeros_like, positions="generated"),
    ):
        with pytest.raises(wb.WorkbenchError, match="never fired"), block:
            llama.hf(IDS)


def test_misuse_is_explained(llama):
    for block, message in (
        (llama.edit(POST, lambda x: x[0]), "must return a tensor of shape"),
        (llama.record(POST, positions=-9), "before the start"),
        (llama.record(POST, positions="last"), "positions must be"),
        (llama.record(POST, grad=True), "gradients on"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message), block:
            logits(llama, IDS)


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize(
    ("positions", "touched"),
    [("all", range(11)), ("prompt", range(8)), ("generated", [8, 9, 10]), (-1, [7]), ([2, 9], [2, 9])],
)
def test_generation_edits_exactly_the_chosen_tokens(model, positions, touched, use_cache):
    with model.edit(POST, lambda x: torch.full_like(x, 0.5), positions=positions), model.record(POST, STREAM) as seen:
        text = model.hf.generate(IDS, max_new_tokens=4, min_new_tokens=4, do_sample=False, use_cache=use_cache)
    assert (seen[POST][0] == 0.5).all(-1).nonzero().flatten().tolist() == list(touched)
    with model.edit(POST, lambda x: x.index_fill(1, torch.tensor(touched), 0.5)), model.record(STREAM) as at_once:
        model.hf(text[:, :-1])
    close(seen[STREAM], at_once[STREAM])


@pytest.mark.parametrize("side", ["left", "right"])
def test_positions_ignore_padding(llama, side):
    prompts = ["The keys to the cabinet", "One"]
    batch = llama.tokenizer(prompts, padding=True, padding_side=side, return_tensors="pt")
    with llama.record(POST, positions=[-1, 0]) as together:
        llama.hf(**batch)
    for row, prompt in enumerate(prompts):
        with llama.record(POST) as alone:
            llama.hf(llama.tokenize(prompt))
        close(together[POST][row], alone[POST][0, [-1, 0]])


@pytest.mark.parametrize(
    "options", [{"cache_implementation": "static"}, {"prefill_chunk_size": 3}, {"use_cache": False}]
)
@pytest.mark.parametrize("positions", [0, -1, "prompt", "generated"])
def test_positions_hold_in_other_ways_of_generating_a_padded_batch(llama, options, positions):
    batch = llama.tokenizer(["The keys to the cabinet", "One"], padding=True, padding_side="left", return_tensors="pt")
    found = []
    for extra in ({}, options):
        with (
            llama.edit(POST, lambda x: x + 1, positions=positions),
            llama.record(STREAM, positions="generated") as seen,
        ):
            llama.hf.generate(**batch, max_new_tokens=3, min_new_tokens=3, **extra)
        found.append(seen[STREAM])
    close(*found)


def test_two_suffixes_on_one_cached_prefix_are_two_prompts(llama):
    with torch.no_grad():
        cache, found = llama.hf(IDS[:, :3], use_cache=True).past_key_values, []
    with torch.no_grad(), llama.edit(POST, lambda x: x + 1, positions=-1):
        for end in (5, 8):
            found.append(logits(llama, IDS[:, 3:end], past_key_values=copy.deepcopy(cache)))
        close(found[1], logits(llama, IDS)[:, 3:])


def test_drafted_generation_is_refused_and_blocks_may_end_in_any_order(llama):
    first, second = llama.record(POST), llama.record("lm_head")
    first.__enter__()
    seen = second.__enter__()
    with pytest.raises(wb.WorkbenchError, match="drafted"):
        llama.hf.generate(IDS, prompt_lookup_num_tokens=2, max_new_tokens=3)
    llama.hf.generate(IDS, max_new_tokens=3)
    assert seen["lm_head"].shape[-1] == tiny.VOCABULARY
    first.__exit__(None, None, None)
    second.__exit__(None, None, None)
    assert not tiny.leftovers(llama)


def test_each_generation_in_a_block_has_its_own_prompt(llama):
    with llama.record(POST, positions="generated") as seen:
        for ids, new in ((IDS, 3), (IDS[:, :3], 5)):
            llama.hf.generate(ids, max_new_tokens=new, min_new_tokens=new, do_sample=False)
            assert seen[POST].shape == (1, new - 1, 48)


def test_recording_around_score_gives_a_row_for_each_case(llama):
    cases = CASES * 12  # several batches
    with llama.record(POST, positions=-1) as seen, llama.record(POST) as everything:
        wb.score(llama, cases)
    lengths = [tiny.fork(llama, case)[0].shape[1] for case in cases]
    assert everything[POST].isfinite().all(-1).sum(1).tolist() == lengths
    close(seen[POST][:, 0], wb.activations(llama, cases, POST, position=-1)[POST])


def test_any_module_can_be_hooked_by_its_path():
    model = tiny.build("olmo", intermediate_size=48)
    with (
        model.edit("model.layers.0.self_attn", torch.zeros_like, positions=3),
        model.record("model.layers.0.mlp") as seen,
    ):
        edited = logits(model, IDS)
    assert seen["model.layers.0.mlp"].shape == (1, 8, 32)
    far(edited, logits(model, IDS))


def test_no_tensor_is_kept_over_100_calls(llama):
    def live():
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    def work():
        with llama.record(POST, grad=True) as seen:
            seen.gradients(llama.hf(IDS).logits.sum())
        with wb.ablate(llama, wb.Neuron(0, 1)):
            wb.attribute(llama, CASES[:2])

    work()
    before = live()
    for _ in range(100):
        work()
    assert live() <= before


def test_checkpointing_gives_the_true_gradient_inside_the_block_and_is_refused_after_it(llama):
    direction = torch.zeros(48, requires_grad=True)
    steered = wb.steer(llama, POST, direction)
    with steered:
        (expected,) = torch.autograd.grad(llama.hf(IDS, labels=IDS).loss, direction)
    llama.hf.train().gradient_checkpointing_enable()
    with steered:
        close(torch.autograd.grad(llama.hf(IDS, labels=IDS).loss, direction)[0], expected)
        loss = llama.hf(IDS, labels=IDS).loss
    with pytest.raises(wb.WorkbenchError, match="without its edits"):
        loss.backward()
