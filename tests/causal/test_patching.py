from dataclasses import replace

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb
from workbench.causal.activations import read_sites
from workbench.model.families import Anatomy
from workbench.model.hooking import hooked
from workbench.running import runner

CASE = CASES[0]
SITES = {"residual": "hook_resid_pre", "attention": "hook_attn_out", "mlp": "hook_mlp_out", "heads": "attn.hook_z"}


@pytest.mark.parametrize("over", SITES)
def test_a_sweep_equals_one_patch_at_a_time(model, over):
    result = wb.patch(model, CASE, over=over)
    for layer in range(3):
        site = f"blocks.{layer}.{SITES[over]}"
        with model.record(site) as donor:
            close(result.counterfactual, tiny.margins(model, [replace(CASE, prompt=CASE.counterfactual)]))
        for column in range(len(result.columns))[-8:]:
            where = np.s_[:, :, column] if over == "heads" else np.s_[:, column]

            def copy(x, where=where, source=donor[site]):
                x[where] = source[where]

            with model.edit(site, copy):
                close(result.baseline + result.changes[:, layer, column], tiny.margins(model, [CASE]))


def test_cases_line_up_at_their_ends_and_opposite_gaps_do_not_cancel(llama):
    there = wb.Case("1 2 3", " a", " the", counterfactual="1 7 3")
    back = replace(there, prompt=there.counterfactual, counterfactual=there.prompt)
    longer = replace(there, prompt="551 2 3", counterfactual="551 7 3")
    result = wb.patch(llama, [there, back, longer])
    assert np.isnan(result.changes[:2, :, :2]).all()
    close(result.recovered[0], [float(token == "2") for token in result.columns], 1e-3)


@pytest.mark.parametrize(
    ("counterfactual", "message"),
    [(None, "has none"), ("Short", "reword one"), (CASE.prompt, "identical to the prompt")],
)
def test_bad_counterfactuals_name_the_case(llama, counterfactual, message):
    with pytest.raises(wb.WorkbenchError, match=f"Case 2: .*{message}"):
        wb.patch(llama, [CASE, replace(CASE, counterfactual=counterfactual)])


@pytest.mark.parametrize("over", ["q", "k", "v", "pattern"])
def test_the_parts_of_attention_equal_plain_hooks(model, over):
    result, name = wb.patch(model, CASE, over=over), f"blocks.1.attn.hook_{over}"
    (batch,) = runner.plan(model, [model.encoder.prompt(CASE.counterfactual)])
    donor = read_sites(model, batch, [name])[name]  # q, k and v come from the table of families
    assert len(result.columns) == donor.shape[2]
    for head, at in enumerate(torch.arange(donor.shape[2])[:, None]):
        with hooked(model, {name: lambda x, _, at=at: x.index_copy(2, at, donor[:, :, at])}):
            close(result.baseline + result.changes[:, 1, head], tiny.margins(model, [CASE]))


def test_single_units_in_both_directions(model):
    units, other = [wb.Neuron(2, 7), wb.Head(1, 0), wb.Neuron(2, 3)], replace(CASE, prompt=CASE.counterfactual)
    for direction, (own, source) in (("noise", (CASE, other)), ("denoise", (other, CASE))):
        result = wb.patch(model, CASE, over=units, direction=direction)
        start, goal = tiny.margins(model, [own, source])
        for unit in units:
            with model.record(unit.site) as donor:
                tiny.margins(model, [source])
            at = torch.tensor([unit.index])
            with model.edit(unit.site, lambda x, at=at, z=donor[unit.site]: x.index_copy(2, at, z[:, :, at])):
                (patched,) = tiny.margins(model, [own])
            close(result.to_frame().set_index("unit")["recovered"][str(unit)], (patched - start) / (goal - start), 2e-3)


@pytest.mark.parametrize("to", ["logits", "q", "k", "v", "L2.MLP"])
def test_a_path_equals_a_second_run_of_the_receiver_on_a_changed_stream(model, family, to):
    receiver = {"to": wb.Head(2, 3), "via": to} if to in "qkv" else {"to": to}
    if family == "opt-350m":
        with pytest.raises(wb.WorkbenchError, match="not a plain sum"):
            wb.patch_paths(model, CASE, **receiver)
        return
    result, sent = wb.patch_paths(model, CASE, **receiver), "blocks.0.hook_mlp_out"
    with model.record(sent) as donor:
        tiny.margins(model, [replace(CASE, prompt=CASE.counterfactual)])
    with model.record(sent) as own:
        tiny.margins(model, [CASE])
    stream = {"logits": "post", "L2.MLP": "pre" if Anatomy(model.hf).parallel else "mid"}.get(to, "pre")
    name = "blocks.2." + {"logits": "hook_resid_post", "L2.MLP": "mlp.hook_post"}.get(to, f"attn.hook_{to}")
    (batch,) = runner.plan(model, [model.encoder.prompt(CASE.prompt)])
    with model.edit(f"blocks.2.hook_resid_{stream}", lambda x: x + donor[sent] - own[sent]):
        changed = read_sites(model, batch, [name])[name]
    at = torch.arange(changed.shape[2])[-1 if to in "qkv" else 0 :]
    with hooked(model, {name: lambda x, _: x.index_copy(2, at, changed[:, :, at])}):
        close(result.baseline + result.changes[:, 0, -1], tiny.margins(model, [CASE]))


def test_the_last_heads_reach_the_logits_only_directly_once_their_mlp_is_silent(model, family):
    if family != "opt-350m" and not Anatomy(model.hf).spec.norms_outputs:
        silent = tiny.scaled_weights(model, [wb.Neuron(2, index) for index in range(48)], 0)
        for direction in ("noise", "denoise"):
            paths = wb.patch_paths(silent, [CASE, CASE], direction=direction)
            close(paths.recovered[2, :4], wb.patch(silent, CASE, over="heads", direction=direction).recovered[2], 2e-3)


def test_bad_receivers_and_sweeps(llama):
    for to in ("embedding", wb.Head(3, 0), wb.Neuron(1, 1), []):
        with pytest.raises(wb.WorkbenchError, match="A receiver is"):
            wb.patch_paths(llama, CASE, to)
    with pytest.raises(wb.WorkbenchError, match="List some"):
        wb.patch(llama, CASE, over="neurons")
