"""The same promises on pretrained models, whose tokenizers and activations are less tame."""

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.mark.real
@pytest.mark.parametrize("name", ["openai-community/gpt2", "EleutherAI/pythia-70m", SMOL])
def test_scores_and_effects_equal_stock_transformers(name):
    model = wb.load(name, revision="main", device="cpu")
    assert (model.hf.dtype, len(model.revision)) == (torch.float32, 40)
    rounding = 0.02 if "pythia" in name else 1e-3  # its logits are near 1,000, and its attention scores larger still
    close(wb.score(model, CASES).margins, tiny.margins(model), rounding)
    attribution = wb.attribute(model, CASES)
    neurons = attribution.top(12)
    found = wb.effects(model, CASES, neurons)
    close(found.baseline + found.changes[0], tiny.margins(tiny.scaled_weights(model, neurons[:1], 0)), rounding)
    assert np.mean(np.sign(found.mean) == [-np.sign(attribution[neuron]) for neuron in neurons]) >= 0.75


@pytest.mark.real
def test_a_real_chat_template_with_a_prefilled_answer():
    model = wb.load(SMOL, device="cpu")
    messages = wb.chat("What is the capital of France?", prefill="The capital of France is")
    assert (
        model.tokenize(messages)[0].tolist()
        == model.tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    )
    assert wb.generate(model, messages, max_new_tokens=1) == " Paris"
    assert wb.score(model, wb.Case(messages, "Paris", "Rome")).top_is_correct.all()
