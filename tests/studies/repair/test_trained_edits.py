"""New output weights, steering vectors and adapters: as hooks, as files and as stock checkpoints."""

import copy
import json
from pathlib import Path

import pytest
import shrinking
import tiny
import torch
from tiny import close, far
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.model.families import Anatomy, matrix
from workbench.toolkit import Adapter, NewWeights, Streams, Vector, block_linears, output_weights, replaced

NEURONS = [wb.Neuron(2, 1), wb.Neuron(1, 40), wb.Neuron(2, 9)]
IDS = torch.arange(3, 23)[None]
FIXTURES = Path(__file__).parents[2] / "fixtures"


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def trained(model, kind):
    if kind == "weights":
        addition = NewWeights.of(NEURONS, 3 * noise(3, model.d_model))
    elif kind == "vector":
        addition = Vector({NEURONS[1].site: noise(model.d_model)})
    else:
        tensors = {}
        for path, linear in list(block_linears(model).items())[:4]:
            n_outputs, n_inputs = matrix(linear).shape
            tensors |= {f"{path}.A": noise(2, n_inputs) / 4, f"{path}.B": noise(n_outputs, 2) / 4}
        addition = Adapter(tensors)
    return wb.Repair.trained(model, addition)


def check_against_stock(model, kind, folder):
    repair, unedited = trained(model, kind), tiny.logits(model, IDS)
    loaded = wb.Repair.load(repair.save(folder / "repair.json"))
    assert loaded == repair and loaded.kind == kind
    with loaded.applied(model):
        hooked, margins = tiny.logits(model, IDS), wb.score(model, tiny.CASES).margins
    far(hooked, unedited)
    attention = model.hf.config._attn_implementation
    stock = AutoModelForCausalLM.from_pretrained(loaded.bake(model, folder / "baked"), attn_implementation=attention)
    close(stock(IDS).logits.detach(), hooked)
    close(tiny.margins(wb.load(stock, model.tokenizer)), margins)
    close(tiny.logits(model, IDS), unedited, 0)
    assert not tiny.leftovers(model)


@pytest.mark.parametrize("kind", ["weights", "adapter"])
def test_the_hooks_compute_what_the_baked_stock_model_does(model, kind, tmp_path):
    check_against_stock(model, kind, tmp_path)


def test_so_do_new_weights_in_a_mixture_of_experts(tmp_path):
    check_against_stock(wb.load(shrinking.stock("mixtral"), tiny.tokenizer()), "weights", tmp_path)


def test_a_vector_bakes_only_into_a_bias(llama, tmp_path):
    check_against_stock(tiny.build("gpt2"), "vector", tmp_path)
    with pytest.raises(wb.WorkbenchError, match="have none"):
        trained(llama, "vector").bake(llama, tmp_path / "llama")


def test_baking_changes_the_neurons_output_weights_and_nothing_else(llama, tmp_path):
    baked = wb.load(trained(llama, "weights").bake(llama, tmp_path / "baked"))
    n_changed = sum(int((a != b).sum()) for a, b in zip(llama.hf.parameters(), baked.hf.parameters(), strict=True))
    assert n_changed == 3 * llama.d_model
    change = output_weights(baked, NEURONS[1].site) - output_weights(llama, NEURONS[1].site)
    close(change[40, 0], 3 * noise(3, llama.d_model)[1])


def test_other_studies_see_the_new_weights(llama, tmp_path):
    repair = trained(llama, "weights")
    baked = wb.load(repair.bake(llama, tmp_path / "baked"))
    with repair.applied(llama):
        close(wb.attribute(llama, tiny.CASES).scores, wb.attribute(baked, tiny.CASES).scores)
        with wb.ablate(llama, NEURONS[1]), wb.ablate(baked, NEURONS[1]):
            close(tiny.margins(llama), tiny.margins(baked))
        repair.bake(llama, tmp_path / "inside its own block")
        with pytest.raises(wb.WorkbenchError, match="hooks that edit it"):
            wb.Repair.of(llama, NEURONS).bake(llama, tmp_path / "other")


def test_new_weights_at_some_positions(llama):
    repair, unedited = trained(llama, "weights"), tiny.logits(llama, IDS)
    with repair.applied(llama, positions=[5]):
        logits = tiny.logits(llama, IDS)
    close(logits[:, :5], unedited[:, :5])
    far(logits[:, 5], unedited[:, 5])


@pytest.mark.parametrize("kind", ["weights", "vector", "adapter"])
def test_twice_or_on_other_weights_is_refused(kind, tmp_path):
    model = tiny.build("gpt2")
    repair = trained(model, kind)
    with pytest.raises(wb.WorkbenchError, match="already applied"), repair.applied(model):
        copy.deepcopy(repair).applied(model)
    with pytest.raises(wb.WorkbenchError, match="already baked"):
        repair.applied(wb.load(repair.bake(model, tmp_path / "baked")))
    with pytest.raises(wb.WorkbenchError, match="weights of its neurons differ"):
        repair.applied(tiny.build("gpt2", seed=1))


@pytest.mark.parametrize(
    "change",
    [{"tensors": "AAAA"}, {"tensors": "é"}, {"tensors": ""}, {"neurons": []}, {"kind": "scales"}, {"kind": "vector"}],
)
def test_a_damaged_file_is_explained(tmp_path, change):
    stored = json.loads((FIXTURES / "repair-v4.json").read_text())
    (tmp_path / "r.json").write_text(json.dumps(stored | change))
    with pytest.raises(wb.WorkbenchError, match="is damaged"):
        wb.Repair.load(tmp_path / "r.json")


def test_format_version_4_opens():
    repair = wb.Repair.load(FIXTURES / "repair-v4.json")
    assert repair.neurons == NEURONS
    close(torch.stack(list(repair.addition.tensors.values())), torch.arange(96.0).view(3, 32) / 100, 0)
    assert (
        wb.Repair.load(FIXTURES / "repair-v4-adapter.json").addition.tensors["model.layers.0.mlp.up_proj.B"].sum() == 48
    )


def test_the_layers_below_an_edit_run_once_and_give_the_same_result(model):
    streams, calls, ran = Streams(model), [], []
    first_mlp = model.hf.get_submodule(Anatomy(model.hf).weight_sites(0)["mlp.out.hook_out"].path)
    stock_forward = first_mlp.forward
    for layer in (2, 2, 1, 2):
        with wb.ablate(model, wb.Neuron(layer, 3)):
            expected = tiny.margins(model)
            counting = replaced(first_mlp, "forward", lambda x: calls.append(1) or stock_forward(x))
            with streams.below(layer), counting:
                close(wb.score(model, tiny.CASES).margins, expected)
        ran.append(len(calls))
        calls.clear()
    assert ran[1] == ran[3] < ran[0] == ran[2]  # a prefix that is cached still runs whole
