"""The tokens of one pass, and what happens when memory runs out."""

import pytest
import tiny
import torch
from tiny import CASES, TEXT, close

import workbench as wb

STUDIES = {
    "score": lambda m: wb.score(m, CASES).margins,
    "attribute": lambda m: wb.attribute(m, CASES).scores,
    "attribute by token": lambda m: wb.attribute(m, CASES, per_token=True).scores,
    "effects": lambda m: wb.effects(m, CASES, [wb.Neuron(1, 2), wb.Head(0, 1)]).changes,
    "activations": lambda m: wb.activations(m, CASES, "blocks.2.hook_resid_post")["blocks.2.hook_resid_post"],
    "perplexity": lambda m: wb.perplexity(m, TEXT[:2], window=16).log_probs,
    "extraction": lambda m: wb.extraction(m, TEXT[:2], prefix=8, suffix=4, top_k=None, control=False).log_probs,
    "generate": lambda m: [len(text) for text in wb.generate(m, [case.prompt for case in CASES], max_new_tokens=2)],
}


def cramped(model, room, after=0):
    """A pass of more tokens than `room` runs out of memory, once `after` passes have run."""
    mlp, sizes = model.hf.model.layers[1].mlp, []
    inner = mlp.forward

    def forward(x):
        sizes.append(x.shape[:2].numel())
        if sizes[-1] > room and len(sizes) > after:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
        return inner(x)

    mlp.forward = forward
    return sizes


def test_the_budget_is_an_option():
    model = wb.load(tiny.stock(), tiny.tokenizer(), pass_tokens=32)
    sizes = cramped(model, 1000)
    wb.perplexity(model, TEXT[:2], window=16)
    assert 16 < max(sizes) <= 32
    with pytest.raises(wb.WorkbenchError, match="pass_tokens must be a whole number"):
        wb.load(tiny.stock(), tiny.tokenizer(), pass_tokens=0)


@pytest.mark.parametrize("name", STUDIES)
def test_a_study_backs_off_and_gives_the_same(llama, name):
    expected = STUDIES[name](llama)
    cramped(llama, 18 if name in ("score", "generate", "activations") else 34)
    with pytest.warns(UserWarning, match="Memory ran out, so model.pass_tokens is now"):
        close(STUDIES[name](llama), expected)
    assert llama.pass_tokens < 64


def test_the_passes_before_it_are_kept(llama):
    expected, llama.pass_tokens = STUDIES["perplexity"](llama), 64
    sizes = cramped(llama, 34, after=2)
    with pytest.warns(UserWarning, match="is now"):
        close(STUDIES["perplexity"](llama), expected)
    assert min(sizes[:3]) > 34 >= max(sizes[3:]) and sum(sizes) - sizes[2] <= 16 * len(expected)


def test_a_recording_is_not_retried_and_one_sequence_cannot_be(llama):
    cramped(llama, 40)
    with pytest.raises(wb.WorkbenchError, match="Run the block again"), llama.record("blocks.0.hook_resid_pre"):
        wb.score(llama, CASES)
    with pytest.raises(wb.WorkbenchError, match="ran out on a single sequence"):
        wb.perplexity(llama, TEXT[0])
