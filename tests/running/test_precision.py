"""Logits far from zero survive half precision, and a NaN is an error in every study."""

import copy

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, TEXT, close

import workbench as wb
from workbench.model.families import Anatomy
from workbench.running import arithmetic as precision
from workbench.running import runner

PROMPT, SITE = "The keys to the old cabinet", "blocks.2.hook_resid_post"


def far_from_zero():
    """One constant channel adds 2,048 to every logit, where bfloat16 moves in steps of 16."""
    hf = tiny.stock("gpt2", tie_word_embeddings=False)
    with torch.no_grad():
        hf.lm_head.weight[:, 5], hf.transformer.ln_f.weight[5], hf.transformer.ln_f.bias[5] = 2, 0, 1024
    return hf.bfloat16()


ON_LOGITS = {
    "perplexity": lambda m: wb.perplexity(m, TEXT[:2]).log_probs,
    "whole answers": lambda m: wb.score(m, CASES, whole=True).margins,
    "answer mass": lambda m: np.log(wb.score(m, CASES).answer_mass),
    "extraction": lambda m: wb.extraction(m, TEXT[0], prefix=8, suffix=8, top_k=None, control=False).log_probs,
    "KL": lambda m: [wb.compare({"a": tiny.build(), "b": m}, TEXT[:2], speed_rounds=0)["b"].kl],
    "suffix loss": lambda m: [wb.search_suffix(m, PROMPT, " the old", steps=0, length=3).loss],
    "generation": lambda m: list(wb.generate(m, PROMPT, max_new_tokens=1).encode()),
}


@pytest.mark.parametrize("name", ON_LOGITS)
def test_large_logits_keep_their_differences_in_bfloat16(name):
    half = far_from_zero()
    exact, found = (ON_LOGITS[name](wb.load(hf, tiny.tokenizer())) for hf in (copy.deepcopy(half).float(), half))
    close(found, exact, 0.06)


def test_the_head_and_its_gradient_equal_float32s_across_slices_and_under_autocast(monkeypatch):
    monkeypatch.setattr(precision, "_ENTRIES", 32 * 70)
    model = wb.load(far_from_zero(), tiny.tokenizer())
    hidden, weight = torch.linspace(-1, 1, 96).view(3, 32).requires_grad_(), model.hf.lm_head.weight.detach().float()
    with torch.autocast("cpu", torch.bfloat16):
        logits = runner.logits(model, hidden)
    close(logits, hidden @ weight.T, 1e-5)
    close(torch.autograd.grad(logits.square().sum(), hidden)[0], 2 * hidden @ weight.T @ weight, 1e-3)


def test_lineage_is_the_same_under_autocast(llama):
    other = wb.camouflage(llama, "permute")
    with torch.autocast("cpu", torch.bfloat16):
        found = wb.independence(llama, other, tests=["weights", "robust"], text=TEXT[:4])
    assert found.log10_p == wb.independence(llama, other, tests=["weights", "robust"], text=TEXT[:4]).log10_p


STUDIES = ON_LOGITS | {
    "sampling": lambda m: wb.generate(m, PROMPT, temperature=1),
    "activations": lambda m: wb.activations(m, PROMPT, SITE),
    "mean ablation": lambda m: wb.ablate(m, wb.Neuron(2, 0), mode="mean", reference=TEXT[0]),
    "attribution": lambda m: wb.attribute(m, CASES),
    "effects": lambda m: wb.effects(m, CASES, wb.Neuron(0, 0)),
    "patching": lambda m: wb.patch(m, CASES[0]),
    "atlas": lambda m: wb.atlas(m, TEXT[0], cache=False),
    "camouflage": wb.camouflage,
    "pruning": lambda m: wb.prune(m, mlp=0.5, importance="magnitude", refit=False),
    "sparsity": lambda m: wb.sparsify(m, method="magnitude"),
    "distillation": lambda m: wb.distill(tiny.build(), m, TEXT),
    "lineage": lambda m: wb.independence(m, tiny.build()),
}


@pytest.mark.parametrize("name", STUDIES)
def test_a_nan_is_an_error(llama, name):
    Anatomy(llama.hf).down[1].weight.data[0, 1] = torch.nan
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        STUDIES[name](llama)


def test_a_nan_in_the_gradient_alone_is_an_error(llama):
    with pytest.raises(wb.WorkbenchError, match="NaN"):
        wb.attribute(llama, CASES, metric=lambda logits, case: (0 * logits[0]).sqrt())


def test_models_that_cannot_give_gradients_say_why(llama, tmp_path):
    llama.save(tmp_path / "model")
    with torch.inference_mode():
        built, by_name = tiny.build(), wb.load(tmp_path / "model")
    close(wb.attribute(by_name, CASES).scores, wb.attribute(llama, CASES).scores)
    with pytest.raises(wb.WorkbenchError, match="built under torch"):
        wb.attribute(built, CASES)
    llama.hf.train().gradient_checkpointing_enable()
    with pytest.raises(wb.WorkbenchError, match="Gradient checkpointing"), llama.record(SITE, grad=True):
        pass


def test_keys_with_a_large_offset_do_not_spoil_gradients():
    """The offset changes no probability. Pythia-14m has one."""
    model = tiny.build("gpt2")
    expected = wb.attribute(model, CASES).scores
    for block in model.hf.transformer.h:
        block.attn.c_attn.bias.data[32:64] += 3000
    assert np.linalg.norm(wb.attribute(model, CASES).scores - expected) < 0.005 * np.linalg.norm(expected)
