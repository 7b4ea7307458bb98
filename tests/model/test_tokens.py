import pytest
import tiny
from tiny import close

import workbench as wb
from workbench.measure.answers import tokenize_case


@pytest.mark.parametrize("wrap", ["$A", "<s> $A"])
def test_ids_are_the_tokenizers_and_the_templates_own(wrap):
    words = tiny.tokenizer(wrap)
    model = wb.load(tiny.stock(), words)
    assert model.tokenize("Hello there")[0].tolist() == words("Hello there").input_ids
    for messages, options in (
        (wb.chat("Hi", system="Be brief"), {"add_generation_prompt": True}),
        (wb.chat("Hi", prefill="Well"), {"continue_final_message": True}),
    ):
        ids = model.tokenize(messages)[0].tolist()
        assert ids == words.apply_chat_template(messages, **options)["input_ids"]
        assert ids.count(words.bos_token_id) == 1
        assert model.tokenize(words.apply_chat_template(messages, tokenize=False, **options))[0].tolist() == ids


def test_an_appended_eos_does_not_end_the_prompt():
    model = wb.load(tiny.stock(), tiny.tokenizer("<s> $A </s>"))
    assert model.tokenize("Hello")[0].tolist() == model.tokenizer("Hello").input_ids[:-1]


def test_spaces_in_scoring(llama):
    written = [wb.Case("The cat", " is", " are"), wb.Case("The cat", "is", "are"), wb.Case("The cat ", "is", "are")]
    close(wb.score(llama, written).margins, tiny.margins(llama, written[:1] * 3))
    verbatim = wb.Case("The cat", "s", " is", verbatim=True)
    close(wb.score(llama, verbatim).margins, tiny.margins(llama, [verbatim]))


@pytest.mark.parametrize(("prefill", "ending"), [("", "<|assistant|>\nyes"), ("I say", "<|assistant|>\nI say yes")])
def test_chat_answers_follow_the_template(llama, prefill, ending):
    fork = tokenize_case(llama.encoder, wb.Case(wb.chat("Well?", prefill=prefill), "yes", "no"))
    assert llama.tokenizer.decode(fork.shared.ids + fork.correct[0]).endswith(ending)


def test_messages_need_a_template(llama):
    llama.tokenizer.chat_template = None
    with pytest.raises(wb.WorkbenchError, match="Case 1: This model has no chat template"):
        wb.score(llama, [wb.Case(wb.chat("Hi"), "a", "b")])
