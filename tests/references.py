"""What must hold on a model of any family. Each check compares with stock transformers, one sequence at a time."""

import copy

import numpy as np
import tiny
import torch
from tiny import CASES, close

import workbench as wb

PROMPTS = [case.prompt for case in CASES[:3]]
KINDS = {"neurons": "mlp.hook_post", "heads": "attn.hook_z", "experts": "mlp.hook_expert_weights"}
KINDS["router scores"] = "mlp.hook_router"


def margins(model, hf=None):
    """The cache stays off, as some hybrid models cannot build one for a single pass."""
    found = []
    for ids, good, bad in (tiny.fork(model, case) for case in CASES):
        with torch.no_grad():
            logits = (hf or model.hf)(input_ids=ids, use_cache=False).logits[0, -1]
        found.append(float(logits[good] - logits[bad]))
    return np.array(found)


def check_scoring(model):
    close(wb.score(model, CASES).margins, margins(model), 1e-3)
    ids = model.tokenize(text := tiny.TEXT[0][:120])
    losses = -tiny.logits(model, ids, use_cache=False)[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None])
    close(np.log(float(wb.perplexity(model, text))), losses.mean(), 1e-3)


def stock_replies(model):
    rows = [model.tokenize(prompt) for prompt in PROMPTS]
    options = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1, "forced_eos_token_id": None}
    return [model.hf.generate(ids, attention_mask=torch.ones_like(ids), **options)[0] for ids in rows]


def check_generation(model):
    texts = [model.tokenizer.decode(ids, skip_special_tokens=True) for ids in stock_replies(model)]
    for prompt, reply, text in zip(PROMPTS, wb.generate(model, PROMPTS, max_new_tokens=4), texts, strict=True):
        assert (prompt + reply).rstrip("�") == text.rstrip("�")


def check_positions(model):
    """In generation, a hook knows where each token stands."""
    site = next(site for site in model.sites if site.startswith("blocks.") and not site.endswith("hook_pattern"))
    ids = model.tokenize(PROMPTS[0])
    with model.record(site, positions=ids.shape[1] + 1) as one, model.record(site) as every:
        model.hf.generate(ids, max_new_tokens=4, min_new_tokens=4, do_sample=False)
    close(one[site][:, 0], every[site][:, -2], 0)


def scaled(model, unit, scale):
    """A copy of the stock model in which the unit's weights are scaled."""
    hf = copy.deepcopy(model.hf)
    module = hf.get_submodule(model.structure.sites[unit.layer][unit.site.split(".", 2)[2]].path)
    for name, weight in list(module.named_parameters(recurse=False)):  # Zamba ties its layers' weights
        setattr(module, name, torch.nn.Parameter(weight.detach().clone()))
    weights, sizes = {name: each.data for name, each in module.named_parameters()}, model.layers[unit.layer]
    if isinstance(unit, wb.Expert | wb.RouterScore):
        for name in weights.keys() & {"down_proj", "down_proj_bias", "weight", "bias"}:
            weights[name][unit.index] *= scale
    elif sizes.experts and isinstance(unit, wb.Neuron):
        expert, neuron = divmod(unit.index, sizes.neurons // sizes.experts)
        (weights["down_proj"] if module.is_transposed else weights["down_proj"].mT)[expert, neuron] *= scale
    else:
        inputs = weights["weight"].T if isinstance(module, torch.nn.Linear) else weights["weight"]
        inputs.unflatten(0, (sizes.heads if isinstance(unit, wb.Head) else sizes.neurons, -1))[unit.index] *= scale
    return hf


def unit_kinds(model):
    return [name for name, kind in KINDS.items() if any(site.endswith(f".{kind}") for site in model.sites)]


def check_units(model, units):
    """Ablation equals editing the weights, and attribution equals finite differences."""
    attribution, before = wb.attribute(model, CASES, units=units), margins(model)
    (unit,) = attribution.top(1)
    after = margins(model, scaled(model, unit, 0))
    assert np.abs(after - before).max() > 1e-6
    with wb.ablate(model, unit):
        close(wb.score(model, CASES).margins, after, 1e-3)
        close(margins(model), after, 1e-3)
    close(wb.effects(model, CASES, [unit]).changes[0], after - before, 1e-3)

    # A step across a change of routing, or a kink, says nothing about the slope, so several are tried.
    steps = [(3e-2, -3e-2), (3e-3, -3e-3), (3e-3, 0), (0, -3e-3), (3e-4, -3e-4), (1e-4, 0), (0, -1e-4)]
    ends = ([margins(model, scaled(model, unit, 1 + each)).mean() for each in step] for step in steps)
    slopes = ((high - low) / (up - down) for (high, low), (up, down) in zip(ends, steps, strict=True))
    assert any(np.isclose(attribution[unit], slope, 0.02, 2e-5) for slope in slopes)
    return unit


def check_outputs(model):
    """Ablating all of a layer's heads or neurons leaves an output that is the same for every token."""
    layer = len(model.layers) - 1
    for inner, outer in (("attn.hook_z", "hook_attn_out"), ("mlp.hook_post", "hook_mlp_out")):
        inner, outer = f"blocks.{layer}.{inner}", f"blocks.{layer}.{outer}"
        if {inner, outer} <= set(model.sites) and not model.layers[layer].experts:
            with model.edit(inner, torch.zeros_like), model.record(outer) as seen:
                tiny.logits(model, model.tokenize(PROMPTS[0]), use_cache=False)
            close(seen[outer], seen[outer][:, :1].expand_as(seen[outer]))


PAIR = wb.Case("1 2 3 4 is", " a", " the", counterfactual="1 7 3 4 is")


def check_lens(model):
    """The last layer's reading is the model's own."""
    close(wb.lens(model, CASES).margins[:, -1], margins(model), 1e-3)


def check_patterns(model):
    """They equal those that stock eager attention returns, if it does."""
    found, hf = wb.attention(model, PROMPTS[0]), copy.deepcopy(model.hf)
    hf.config._attn_implementation = "eager"
    with torch.no_grad():
        stock = hf(model.tokenize(PROMPTS[0]), use_cache=False, output_attentions=True).attentions
    stock = [each[0] for each in stock if each is not None and each.shape[-2:] == found.patterns.shape[-2:]]
    close(np.stack([found[head] for head in found.heads]), torch.cat(stock), 1e-3)


def check_direct_effects(model):
    """Whether the parts add up to the stock margin. If they do not, the result must say so."""
    found = wb.direct_effects(model, CASES)
    total = np.nansum(found.heads) + found.mlps.sum() + found.embedding + found.biases
    close(total + found.remainders.mean(), margins(model).mean(), 1e-3)
    assert found.note or np.abs(found.remainders).max() < 0.02
    return not found.note


def check_projections(model):
    """Where only one token differs, patching its last layer's queries, keys and values in turn must all matter."""
    changes = np.stack([np.nan_to_num(wb.patch(model, PAIR, over=kind).changes).any((0, 2)) for kind in "qkv"])
    assert changes[1:, [bool(layer.heads) for layer in model.layers]].all()


def check_edges(model):
    """`wb.patch_paths` refuses a model whose edges do not rebuild the counterfactual's run."""
    found = wb.patch_paths(model, PAIR)
    assert np.nanmax(np.abs(found.changes)) > 1e-5
