from concurrent.futures import ThreadPoolExecutor

import tiny
import torch

import workbench as wb
from workbench.measure.generation import generate_tokens

PROMPTS = [list(range(5, 5 + length)) for length in (9, 2, 6)]


def greedy(logits):
    return logits.argmax(1)


def stock(model, prompt, **options):
    ids = torch.tensor([prompt])
    return model.hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=8, **options)[0, len(prompt) :]


def test_a_batch_equals_stock_generation_one_prompt_at_a_time(model):
    assert generate_tokens(model, PROMPTS, 8, greedy) == [stock(model, prompt).tolist() for prompt in PROMPTS]


def test_each_row_ends_at_its_own_end_of_text_and_has_its_own_positions(llama):
    llama.hf.generation_config.eos_token_id = [499, int(stock(llama, PROMPTS[1])[2])]
    with wb.steer(llama, "blocks.0.hook_resid_post", torch.ones(32), positions=-1):
        assert generate_tokens(llama, PROMPTS, 8, greedy) == [stock(llama, prompt).tolist() for prompt in PROMPTS]
    assert [len(row) for row in generate_tokens(llama, PROMPTS[:2], 8, greedy)] == [8, 3]
    assert [len(row) for row in generate_tokens(llama, PROMPTS, 8, greedy, stop_at_eos=False)] == [8, 8, 8]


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
