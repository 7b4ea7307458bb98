import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb
from workbench.causal.edits import Edit
from workbench.causal.gradients import batch_gradients
from workbench.causal.units import UnitIndex
from workbench.measure.margins import MarginTask
from workbench.model.hooking import hooked
from workbench.running import runner
from workbench.support.results import to_plain


def test_an_index_numbers_heads_and_neurons_in_running_order(llama):
    index = UnitIndex(llama, wb.Neuron, wb.Head, layers=[2, 0])
    expected = [
        kind(layer, n) for layer in (0, 2) for kind, count in ((wb.Head, 4), (wb.Neuron, 48)) for n in range(count)
    ]
    assert list(index) == expected == sorted(set(expected))
    assert [index.column(unit) for unit in expected] == list(range(len(index)))


def test_a_head_and_a_neuron_serialise_differently():
    assert to_plain([wb.Neuron(1, 2), wb.Head(1, 2)]) == [
        {"layer": 1, "index": 2},
        {"layer": 1, "index": 2, "kind": "head"},
    ]


def test_an_edit_of_heads_and_neurons_equals_scaling_their_weights(model):
    units, scales = [wb.Head(1, 3), wb.Neuron(1, 5), wb.Head(1, 0)], [2.0, -1.0, 0.5]
    expected = model
    for unit, scale in zip(units, scales, strict=True):
        expected = tiny.scaled_weights(expected, [unit], scale)
    with Edit.of(units, scales).applied(model):
        close(wb.score(model, CASES).margins, tiny.margins(expected))
    assert Edit.of(units, scales).with_scale(units[1], 1) == Edit.of(units[::2], scales[::2])


def test_one_pass_predicts_a_small_change_of_any_unit(model):
    task, index = MarginTask(model, CASES), UnitIndex(model, wb.Neuron, wb.Head)
    (batch,) = runner.plan(model, task.sequences, cache=0)
    found = batch_gradients(model, batch, index.sites, task.objective).contributions()
    scores = index.join({site: each.sum(0) for site, each in found.items()})
    for unit in (wb.Head(0, 1), wb.Head(2, 3), wb.Neuron(1, 7)):
        above, below = (tiny.margins(tiny.scaled_weights(model, [unit], scale)).sum() for scale in (1.002, 0.998))
        assert float(scores[index.column(unit)]) == pytest.approx((above - below) / 0.004, rel=0.02, abs=5e-3)


def test_contributions_from_a_near_baseline_add_up_to_the_real_change(llama):
    task, site = MarginTask(llama, CASES[0]), "blocks.1.mlp.hook_post"
    (batch,) = runner.plan(llama, task.sequences)
    real = batch_gradients(llama, batch, [site], task.objective).activations[site]
    baseline = {site: real + 0.003 * torch.randn(real.shape, generator=torch.Generator().manual_seed(0))}
    found = batch_gradients(llama, batch, [site], task.objective, baseline)
    with hooked(llama, {site: lambda value, _: baseline[site]}):
        patched = task.values()
    close([float(found.contributions()[site].sum()) / (task.values() - patched)[0]], [1], 0.05)
