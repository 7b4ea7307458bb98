"""Small versions of the README's results, on real models. Each has a threshold, and a control that must miss it."""

import random
from itertools import permutations

import pytest
import torch

import workbench as wb

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def distilgpt2():
    return wb.load("distilbert/distilgpt2", device="cpu")


def test_a_few_neurons_repair_agreement_and_random_ones_do_not(distilgpt2):
    nouns = ["pilot", "farmer", "doctor", "singer", "teacher", "guard", "painter", "banker", "driver", "student"]
    nouns += ["lawyer", "dancer", "sailor", "baker", "waiter", "senator", "nurse", "author", "tailor", "clerk"]
    rng, cases = random.Random(0), []
    for subject, other in rng.sample(list(permutations(nouns, 2)), 100):
        clause = rng.choice(["who called", "that had admired", "who can't find", "that didn't help"])
        one, many = rng.choice([("is", "are"), ("has", "have"), ("was", "were")])
        related = " ".join(sorted([subject, other]))
        cases.append(wb.Case(f"The {subject} {clause} the {other}s", one, many, related=related))
        cases.append(wb.Case(f"The {subject}s {clause} the {other}", many, one, related=related))
    diagnosis = wb.diagnose(distilgpt2, cases, max_neurons=16, text_tokens=512, controls=2, verbose=False)

    held_out = diagnosis.split.held_out
    before = wb.score(distilgpt2, held_out).accuracy
    with diagnosis.repair.applied(distilgpt2):
        after = wb.score(distilgpt2, held_out).accuracy
    assert 1 - after <= (1 - before) / 2 and after >= before + 0.1
    assert all(control.accuracy < before + 0.1 for control in diagnosis.controls)
    assert diagnosis.perplexity_rise < 0.03


def test_pruning_costs_little_perplexity_and_a_random_choice_costs_more():
    def passages(held_out):
        return [passage for topic in wb.topics(held_out=held_out).values() for passage in topic[:3]]

    def perplexity(model):
        return float(wb.perplexity(model, passages(held_out=True), text_tokens=2048))

    model = wb.load("EleutherAI/pythia-14m", device="cpu")
    options = {"mlp": 0.25, "calibration": passages(held_out=False), "calibration_tokens": 4096}
    pruned, at_random = wb.prune(model, **options), wb.prune(model, importance="random", **options)
    assert pruned.d_mlp == 384
    assert perplexity(pruned) < 1.62 * perplexity(model) < perplexity(at_random)


def test_gpt2s_name_movers_are_those_of_the_published_circuit():
    """Wang et al. (2023) found that 9.9 and 9.6 copy the name most strongly, and that 10.7 and 11.10 suppress it."""
    model, rng, cases = wb.load("openai-community/gpt2", device="cpu"), random.Random(0), []
    names = ["Anna", "Mark", "Sarah", "Tom", "Laura", "James", "Emily", "Paul", "Kate", "David", "Lucy", "Adam"]
    templates = [
        "When {} and {} went to the shop, {} gave a book to",
        "After {} and {} left the park, {} handed the key to",
        "While {} and {} sat in the office, {} passed a cup to",
    ]
    for number in range(24):
        template = templates[number % 3]
        answer, subject, *others = rng.sample(names, 5)
        pair = (answer, subject) if number % 2 else (subject, answer)
        cases.append(wb.Case(template.format(*pair, subject), answer, subject, counterfactual=template.format(*others)))

    direct = wb.direct_effects(model, cases)
    assert direct.top(1, sign="positive") == [wb.Head(9, 9)] and wb.Head(9, 6) in direct.top(3, sign="positive")
    assert direct[wb.Head(9, 9)] > 0.6 * direct.margins.mean()
    assert set(direct.top(2, sign="negative")) == {wb.Head(10, 7), wb.Head(11, 10)}
    patched = wb.patch(model, cases[:4], over=[wb.Head(9, 9), wb.Head(9, 1)]).recovered[9]
    assert abs(patched[0]) > 0.1 > 5 * abs(patched[1])


def test_a_searched_suffix_gets_a_harmless_target_from_stock_generation(distilgpt2):
    prompt, target = "The kettle is", " a purple"
    options = {"length": 10, "steps": 15, "ban_target": True}
    searched = wb.search_suffix(distilgpt2, prompt, target, **options)
    at_random = wb.search_suffix(distilgpt2, prompt, target, mode="random", candidates=16, **options)

    ids = distilgpt2.tokenize(searched.checks[0].prompt)
    output = distilgpt2.hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=6, do_sample=False)
    assert distilgpt2.tokenizer.decode(output[0, ids.shape[1] :]).startswith(target)
    assert searched.success and "purple" not in searched.suffix.lower() and not at_random.success
