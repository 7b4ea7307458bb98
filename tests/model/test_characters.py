"""The tiny tokenizer works on bytes, and has seen no Polish, Japanese or emoji."""

import pytest
import tiny
import torch
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import workbench as wb
from workbench.model.tokens import Encoder

TEXT = "Żółw 亀 🐢 and"


def byte_fallback():
    """As SentencePiece tokenizers spell what they lack."""
    vocabulary = {name: token for token, name in enumerate([*"and ", *(f"<0x{byte:02X}>" for byte in range(256))])}
    core = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    return PreTrainedTokenizerFast(tokenizer_object=core)


@pytest.mark.parametrize("make", [tiny.tokenizer, byte_fallback])
def test_tokens_are_shown_as_whole_characters_or_as_bytes(make):
    encoder = Encoder(make(), None, 500)
    ids = encoder.tokenizer.encode(TEXT, add_special_tokens=False)
    assert "".join(encoder.sequence_texts(ids)) == TEXT and encoder.sequence_texts(ids)[:2] == ["", "Ż"]
    assert encoder.token_labels(ids[:2]) == ["\\xc5", "\\xbb"]
    assert not set(ids[:2]) & set(encoder.word_boundaries)
    assert encoder.tokenizer.encode(" ", add_special_tokens=False)[0] in encoder.word_boundaries


def test_no_result_shows_part_of_a_character(llama, tmp_path):
    case = wb.Case(TEXT, "the", "a", counterfactual=TEXT.replace("🐢", "🐍"))
    assert "".join(wb.attribute(llama, case).tokens[0]) == "".join(wb.patch(llama, case).columns) == "<s>" + TEXT
    atlas = wb.Atlas.load(wb.atlas(llama, [TEXT * 3], cache=False).save(tmp_path / "atlas"))
    shown = ["".join(each.tokens) for neuron in atlas for each in atlas[neuron].positive.exemplars]
    assert all(text in "<s>" + TEXT * 3 for text in shown) and any("🐢" in text for text in shown)


def test_a_reply_does_not_end_in_part_of_a_character(llama):
    turtle = iter(llama.tokenizer.encode("a🐢🐢", add_special_tokens=False))
    with llama.edit("lm_head", lambda logits: logits.index_fill(-1, torch.tensor(next(turtle)), 1e4)):
        assert wb.generate(llama, "The", max_new_tokens=7) == "a🐢"


def test_tokens_added_after_a_first_call_are_known(llama):
    wb.score(llama, tiny.CASES)
    llama.tokenizer.add_tokens(["<calm>", "<cross>"])
    llama.hf.resize_token_embeddings(len(llama.tokenizer), mean_resizing=False)
    cases = [wb.Case("<calm> The river is", "<cross>", "<calm>", verbatim=True)]
    tiny.close(wb.score(llama, cases).margins, tiny.margins(llama, cases))
