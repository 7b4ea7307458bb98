from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

import workbench as wb
from workbench.running.decoding import decode

PROMPTS = [list(range(5, 5 + length)) for length in (9, 2, 6)]


def greedy(model, prompts):
    batches = decode(model, prompts, [8] * len(prompts), lambda logits, rows: logits.argmax(1))
    by_row = {row: new for batch in batches for row, new in batch.items()}
    return [by_row[row] for row in range(len(prompts))]


def stock(model, prompt, **options):
    ids = torch.tensor([prompt])
    return model.hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **options)[0, len(prompt) :]


def test_a_batch_equals_stock_generation_one_prompt_at_a_time(model):
    assert greedy(model, PROMPTS) == [stock(model, prompt).tolist() for prompt in PROMPTS]


def test_each_row_ends_at_its_own_end_of_text_and_has_its_own_positions(llama):
    llama.hf.generation_config.eos_token_id = [499, int(stock(llama, PROMPTS[1])[2])]
    with wb.steer(llama, "blocks.0.hook_resid_post", torch.ones(32), positions=-1):
        assert greedy(llama, PROMPTS) == [stock(llama, prompt).tolist() for prompt in PROMPTS]
    assert [len(row) for row in greedy(llama, PROMPTS[:2])] == [8, 3]


def test_a_seed_gives_the_sample_that_stock_transformers_draws_with_it(llama):
    ids = llama.tokenize("The keys")[0].tolist()
    with torch.random.fork_rng():
        torch.manual_seed(7)
        expected = stock(llama, ids, do_sample=True, temperature=0.8, top_k=0)
    found = wb.generate(llama, "The keys", max_new_tokens=8, temperature=0.8, seed=7)
    assert found == tiny.tokenizer().decode(expected, skip_special_tokens=True)


def test_the_seed_also_fixes_the_noise_of_a_hook(llama):
    before = torch.get_rng_state()
    with llama.edit("blocks.0.hook_resid_post", lambda x: x + 3 * torch.randn_like(x)):
        first, again, other = (wb.generate(llama, "The keys", max_new_tokens=8, seed=seed) for seed in (1, 1, 2))
    assert first == again != other and torch.equal(before, torch.get_rng_state())


def test_two_threads_do_not_disturb_each_others_samples():
    def sample(model):
        return [wb.generate(model, "The keys", max_new_tokens=20, temperature=1, seed=seed) for seed in range(3)]

    models = [tiny.build(seed=seed) for seed in (0, 1)]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(sample, models)) == list(map(sample, models))


TEXTS = [wb.chat(text[: 9 + 7 * row], system="Answer in a few plain words.") for row, text in enumerate(tiny.TEXT[:7])]


def one_at_a_time(model, prompts):
    rows = [stock(model, model.tokenize(prompt)[0].tolist()) for prompt in prompts]
    return [model.tokenizer.decode(row, skip_special_tokens=True) for row in rows]


def same_replies(model, prompts):
    """Bar the part of a character at the end of a reply, which we leave out."""
    found, expected = wb.generate(model, prompts, max_new_tokens=8), one_at_a_time(model, prompts)
    assert [each.rstrip("\ufffd") for each in found] == [each.rstrip("\ufffd") for each in expected]


def test_a_list_of_prompts_equals_stock_generation_while_rows_end_and_under_an_edit(model, monkeypatch):
    ends = [int(stock(model, model.tokenize(TEXTS[row])[0].tolist())[step]) for row, step in ((0, 2), (3, 4), (6, 0))]
    monkeypatch.setattr(model.hf.generation_config, "eos_token_id", ends)
    monkeypatch.setattr("workbench.running.runner.CPU_BUDGET", 60)
    same_replies(model, [*TEXTS, "Hi", TEXTS[1]])
    with wb.ablate(model, [wb.Neuron(0, 3), wb.Head(1, 1)]):
        same_replies(model, TEXTS[:4])


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: wb.ablate(m, [wb.Neuron(0, n) for n in range(20)], mode="resample", reference=tiny.TEXT[:2]),
        lambda m: wb.steer(m, "blocks.0.hook_resid_post", torch.ones(32), positions="generated"),
        lambda m: m.edit("blocks.0.hook_resid_post", lambda x: x + x[:, :1]),
    ],
)
def test_a_list_equals_stock_generation_under_edits_that_depend_on_the_layout(llama, edit, monkeypatch):
    monkeypatch.setattr("workbench.running.decoding._ROWS", 3)
    with edit(llama):
        same_replies(llama, [*TEXTS, TEXTS[2]])


def test_samples_differ_by_row_and_do_not_depend_on_the_batches(llama, monkeypatch):
    options = {"max_new_tokens": 8, "temperature": 1, "seed": 3}
    found = wb.generate(llama, ["The keys"] * 4, **options)
    assert len(set(found)) == 4 and found[0] == wb.generate(llama, "The keys", **options)
    monkeypatch.setattr("workbench.running.decoding._ROWS", 3)
    assert wb.generate(llama, ["The keys"] * 4, **options) == found
    with pytest.raises(wb.WorkbenchError, match="Prompt 2: The prompt is empty"):
        wb.generate(llama, ["a", ""])
