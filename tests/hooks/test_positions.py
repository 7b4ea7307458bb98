"""Positions that are given as text, and the sites of embeddings and attention patterns."""

import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb

SITE, PATTERN = "blocks.1.hook_resid_post", "blocks.1.attn.hook_pattern"


def by_offsets(model, prompt, text):
    """The tokens that overlap any occurrence, by the tokenizer's own offsets."""
    offsets = model.tokenizer(prompt, return_offsets_mapping=True).offset_mapping
    starts = [start for start in range(len(prompt)) if prompt.startswith(text, start)]
    return [
        place
        for place, (first, end) in enumerate(offsets)
        if any(first < start + len(text) and end > start for start in starts)
    ]


@pytest.mark.parametrize("text", ["old town", "the", "own b", "é", "東京"])
def test_text_chooses_the_tokens_that_overlap_it(llama, text):
    prompt = "In the old town by the café in 東京, the keys"
    places = by_offsets(llama, prompt, text)
    with llama.record(SITE, positions=text) as by_text, llama.record(SITE, positions=places) as by_number:
        wb.generate(llama, prompt, max_new_tokens=3)
    close(by_text[SITE], by_number[SITE])
    close(wb.activations(llama, prompt, SITE, position=text)[SITE], by_number[SITE][:, -1])


def test_each_case_is_edited_where_its_own_text_is(llama):
    cases = [wb.Case("The old keys to it", " are", " is"), wb.Case("In the town the door of it", " is", " are")]
    with wb.steer(llama, SITE, torch.ones(32), positions=["keys", "door"]):
        together = wb.score(llama, cases).margins
    for case, text, margin in zip(cases, ["keys", "door"], together, strict=True):
        with wb.steer(llama, SITE, torch.ones(32), positions=by_offsets(llama, case.prompt, text)):
            close(tiny.margins(llama, [case])[0], margin)
    tiny.far(together, tiny.margins(llama, cases))


def test_left_padding_does_not_move_the_text(llama):
    inputs = llama.tokenizer(["the keys", "In the old town the keys are"], padding=True, padding_side="left")
    with llama.record(SITE, positions="keys") as seen:
        llama.hf(**inputs.convert_to_tensors("pt"))
    close(seen[SITE][:, -1], wb.activations(llama, ["the keys", "In the old town the keys"], SITE)[SITE])


def test_a_prompt_that_lacks_the_text_is_refused(llama):
    ablated = wb.ablate(llama, wb.Head(0, 1), positions="key")
    with pytest.raises(wb.WorkbenchError, match="a pen costs' does not hold 'key'"), ablated:
        wb.score(llama, CASES)
    with pytest.raises(wb.WorkbenchError, match="or text from the prompt"):
        wb.ablate(llama, wb.Head(0, 1), positions=["key", 3])


def test_the_pattern_is_that_of_eager_attention(model, family):
    ids = model.tokenize(CASES[0].prompt)
    expected = tiny.stock(family, attn_implementation="eager")(ids, output_attentions=True).attentions[1]
    with model.record(PATTERN, "hook_embed") as seen:
        model.hf(ids)
    close(seen[PATTERN], expected.transpose(1, 2))
    close(seen["hook_embed"], model.hf.get_input_embeddings()(ids))
    assert model.sites[0] == "hook_embed" and PATTERN in model.sites


def test_patterns_of_different_lengths_are_filled_with_zeros(llama):
    llama.pass_tokens = 20
    last = wb.activations(llama, CASES, PATTERN)[PATTERN]
    with llama.record(PATTERN, positions=-1) as seen:
        wb.score(llama, CASES)
    close(seen[PATTERN][:, 0], last)
    close(last.sum(-1), torch.ones(len(CASES), 4))
    with llama.record(PATTERN) as seen:
        wb.generate(llama, CASES[0].prompt, max_new_tokens=3)
    close(seen[PATTERN].sum(-1), torch.ones(1, seen[PATTERN].shape[-1], 4))


def test_an_edit_of_a_pattern_or_of_the_embeddings_reaches_the_output(model):
    def silence_a_head(pattern):
        pattern[:, :, 2] = 0

    expected = tiny.margins(tiny.scaled_weights(model, [wb.Head(1, 2)], 0))
    with model.edit(PATTERN, silence_a_head):
        close(wb.score(model, CASES).margins, expected)
    ids, other = model.tokenize("the old town"), model.tokenize("the old town").flip(1)
    embeddings = model.hf.get_input_embeddings()(other)
    with model.edit("hook_embed", lambda _: embeddings):
        edited = tiny.logits(model, ids)
    close(edited, tiny.logits(model, other))


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
def test_patterns_in_generation_with_grouped_heads_padding_and_sliding_windows(name):
    model = tiny.build(name)
    inputs = model.tokenizer(["the keys", "In the old town the keys"], padding=True, padding_side="left")
    options = {**inputs.convert_to_tensors("pt"), "max_new_tokens": 4, "min_new_tokens": 4}
    pattern = "blocks.0.attn.hook_pattern"
    with model.record(pattern) as steps:
        ids = model.hf.generate(**options)
    with model.record(pattern) as whole:
        tiny.logits(model, ids[1:, :-1])
    close(steps[pattern][1], whole[pattern][0])

    options |= {"output_logits": True, "return_dict_in_generate": True}
    with model.edit(pattern, lambda value: value.index_fill(2, torch.tensor([1]), 0)):
        edited = torch.stack(model.hf.generate(**options).logits)
    with wb.ablate(model, wb.Head(0, 1)):
        close(edited, torch.stack(model.hf.generate(**options).logits))
