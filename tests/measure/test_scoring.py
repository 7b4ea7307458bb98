import math

import numpy as np
import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb


@pytest.mark.parametrize("top", [True, False])
def test_margins_equal_stock_transformers_in_any_order(model, top):
    expected = tiny.margins(model)
    close(wb.score(model, CASES, top=top).margins, expected)
    close(wb.score(model, CASES[::-1], top=top).margins, expected[::-1])
    close([wb.score(model, case, top=top).margins[0] for case in CASES], expected)


def test_top_token_and_mass(model):
    scores = wb.score(model, CASES)
    for row, case in enumerate(CASES):
        ids, good, bad = tiny.fork(model, case)
        probabilities = tiny.logits(model, ids)[0, -1].softmax(0)
        close(scores.answer_mass[row] * 100, (probabilities[good] + probabilities[bad]) * 100)
        top = model.tokenizer.decode([probabilities.argmax()])
        assert "\\x" in scores.top_tokens[row] if "\ufffd" in top else scores.top_tokens[row] == top
        assert scores.top_is_correct[row] == (probabilities.argmax() == good)


def test_whole_answers(model):
    def log_probability(text):
        ids = model.tokenize(text)
        return -model.hf(ids, labels=ids).loss.item() * (ids.shape[1] - 1)

    cases = [*CASES, wb.Case("We saw", " 1234", " seventeen")]
    expected = [log_probability(c.prompt + c.correct) - log_probability(c.prompt + c.wrong) for c in cases]
    close(wb.score(model, cases, whole=True).margins, expected, 1e-3)


@pytest.mark.parametrize("top", [True, False])
def test_a_prefix_answer_compares_going_on_with_stopping(llama, top):
    probabilities = tiny.logits(llama, llama.tokenize("It is 9.1"))[0, -1].softmax(0)
    texts = [llama.tokenizer.decode([token]) for token in range(tiny.VOCABULARY)]
    stopping = sum(
        p for p, text in zip(probabilities, texts, strict=True) if not (text[0].isalnum() or text[0] == "\ufffd")
    )
    expected = math.log(probabilities[texts.index("1")] / stopping)
    cases = [wb.Case("It is", "9.11", "9.1"), wb.Case("It is", "9.1", "9.11")]
    close(wb.score(llama, cases, top=top).margins, [expected, -expected])


def test_errors_name_the_row(llama, tmp_path):
    (tmp_path / "c.csv").write_text(f"prompt,correct,wrong\nok,a,b\n{'7' * 300},a,b\n")
    with pytest.raises(wb.WorkbenchError, match=r"c.csv, row 3: The prompt has 30\d tokens.*context holds 256"):
        wb.score(llama, tmp_path / "c.csv")
    with pytest.raises(wb.WorkbenchError, match=r"from wb\.load"):
        wb.score(llama.hf, CASES)
    with pytest.raises(wb.WorkbenchError, match="NaN"), llama.edit("blocks.0.hook_resid_pre", lambda x: x / 0):
        wb.score(llama, CASES)


def test_perplexity_equals_the_stock_loss(model):
    passages = [
        "The river rose in the night and took the bridge.",
        "The river rose in the night and fell again.",
        "Yes",
    ]
    ids = [model.tokenize(passage) for passage in passages]
    losses = [model.hf(row, labels=row).loss.item() for row in ids]
    expected = np.exp(np.average(losses, weights=[row.shape[1] - 1 for row in ids]))
    assert float(wb.perplexity(model, passages)) == pytest.approx(expected, rel=1e-4)


def test_perplexity_of_a_text_longer_than_the_context(llama):
    result = wb.perplexity(llama, "7" * 600)
    assert result.n_tokens.tolist() == [255, 255, 90]  # each window has its BOS
    assert wb.perplexity(llama, "7" * 600, window=50, text_tokens=70).n_tokens.tolist() == [49, 19]


def test_generation_is_stock_greedy_and_sampling_is_seeded(model):
    ids = model.tokenize("The keys")
    for _ in range(5):
        ids = torch.cat([ids, tiny.logits(model, ids)[:, -1:].argmax(-1)], dim=1)
    stock = model.tokenizer.decode(ids[0], skip_special_tokens=True)  # it may stop in the middle of a character
    assert "The keys" + wb.generate(model, "The keys", max_new_tokens=5) in (stock, stock.removesuffix("\ufffd"))
    samples = [wb.generate(model, "The keys", max_new_tokens=8, temperature=1.5, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]


def test_generation_ignores_the_checkpoints_settings(llama):
    expected = wb.generate(llama, "The keys", max_new_tokens=8)
    settings = llama.hf.generation_config
    settings.update(do_sample=True, suppress_tokens=list(range(3, 450)), return_dict_in_generate=True)
    assert wb.generate(llama, "The keys", max_new_tokens=8) == expected
    assert llama.hf.generation_config is settings


def test_bfloat16_margins_do_not_depend_on_top():
    model = wb.load(tiny.stock().bfloat16(), tiny.tokenizer())
    close(wb.score(model, CASES).margins, wb.score(model, CASES, top=False).margins, 0)


def test_generation_must_fit_the_context(llama):
    with pytest.raises(wb.WorkbenchError, match="needs 300 more"):
        wb.generate(llama, "The", max_new_tokens=300)
