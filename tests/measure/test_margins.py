"""`wb.margins` and `wb.gradients`, against stock transformers, one case at a time."""

import pytest
import tiny
import torch
from tiny import CASES, close

import workbench as wb
from workbench.running import arithmetic

SITE = "blocks.1.hook_resid_post"


def stock_gradients(model, tensors, cases=CASES):
    return torch.autograd.grad(sum(tiny.margin(model, case) for case in cases), tensors)


def test_margins_are_those_of_stock_transformers_with_or_without_gradients(model):
    close(wb.margins(model, CASES), tiny.margins(model))
    with torch.no_grad():
        plain = wb.margins(model, CASES)
    assert not plain.requires_grad
    close(plain, tiny.margins(model))


def test_every_weight_gets_its_gradient(model):
    weights = list(model.hf.parameters())
    ours = torch.autograd.grad(wb.margins(model, CASES).sum(), weights)
    for found, expected in zip(ours, stock_gradients(model, weights), strict=True):
        close(found, expected, 1e-3)


@pytest.mark.parametrize("family", ["llama", "gpt2"], scope="function")
def test_the_fast_products_lose_no_gradient_of_any_order(family, monkeypatch):
    monkeypatch.setattr(arithmetic, "HAS_AVX512", True)
    monkeypatch.setattr(arithmetic, "_MIN_WEIGHTS", 1)
    model = tiny.build(family, attn_implementation="eager")
    weights = list(model.hf.parameters())

    def derivatives(total):
        first = torch.autograd.grad(total, weights, create_graph=True)
        return *first, *torch.autograd.grad(
            sum(slope.square().sum() for slope in first), weights, materialize_grads=True
        )

    expected = derivatives(sum(tiny.margin(model, case) for case in CASES))
    for found, wanted in zip(derivatives(wb.margins(model, CASES).sum()), expected, strict=True):
        assert (found - wanted).norm() <= 1e-3 * wanted.norm() + 1e-3


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("cases", [CASES, [wb.Case("The keys", " are on the table")]], ids=["pairs", "alone"])
def test_the_head_alone_can_be_trained(dtype, cases):
    reference, model = tiny.build(), wb.load(tiny.stock().to(dtype), tiny.tokenizer())
    model.hf.requires_grad_(False).lm_head.requires_grad_(True)
    wb.margins(model, cases).sum().backward()
    wb.margins(reference, cases).sum().backward()
    found, expected = model.hf.lm_head.weight.grad.float(), reference.hf.lm_head.weight.grad
    assert (found - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize("positions", ["all", -1, 2, "town"])
def test_an_edit_gets_its_gradient_on_the_tokens_that_all_cases_share_too(llama, positions):
    direction = torch.zeros(32, requires_grad=True)
    cases = [case for case in CASES if "9" not in case.correct]
    with wb.steer(llama, SITE, direction, positions=positions):
        (found,) = torch.autograd.grad(wb.margins(llama, cases).sum(), direction)
        (expected,) = stock_gradients(llama, direction, cases)
    assert expected.norm() > 0.01
    close(found, expected)


def test_a_right_answer_alone_has_its_log_probability(llama):
    def log_prob(prompt, answer):
        ids, start = llama.tokenizer(prompt + answer).input_ids, len(llama.tokenizer(prompt).input_ids)
        log_probs = tiny.logits(llama, torch.tensor([ids]))[0].log_softmax(1)
        return sum(float(log_probs[place - 1, ids[place]]) for place in range(start, len(ids)))

    cases = [wb.Case("The keys", " are on the table"), CASES[1], wb.Case("The key", [" is", " was lost"])]
    expected = [
        log_prob("The keys", " are on the table"),
        tiny.margins(llama)[1],
        max(log_prob("The key", " is"), log_prob("The key", " was lost")),
    ]
    close(wb.margins(llama, cases), expected)


def test_gradients_at_sites_are_each_cases_own(model):
    sites = ["hook_embed", "blocks.1.attn.hook_pattern", "blocks.1.mlp.hook_post"]
    found = wb.gradients(model, CASES, sites)
    close(found.margins, tiny.margins(model))
    for row, case in enumerate(CASES):
        with model.record(sites, grad=True) as seen:
            margin = tiny.margin(model, case)
        slopes, length = seen.gradients(margin), len(found.tokens[row])
        for site in sites:
            width = seen[site].shape[-1]
            close(found.activations[site][row, :length, ..., :width], seen[site][0])
            close(found.gradients[site][row, :length, ..., :width], slopes[site][0], 1e-3)
            assert not found.gradients[site][row, length:].any()
    assert all(weight.grad is None and weight.requires_grad for weight in model.hf.parameters())


def test_the_gradient_of_the_embeddings_is_that_of_inputs_embeds(llama):
    ids, right, wrong = tiny.fork(llama, CASES[0])
    embeddings = llama.hf.get_input_embeddings()(ids).detach().requires_grad_()
    logits = llama.hf(inputs_embeds=embeddings).logits[0, -1]
    (expected,) = torch.autograd.grad(logits[right] - logits[wrong], embeddings)
    close(wb.gradients(llama, CASES[0], "hook_embed").gradients["hook_embed"], expected)


def test_a_recording_differentiates_margins_and_refuses_those_of_an_earlier_call(llama):
    with llama.record(SITE, grad=True) as seen:
        earlier = wb.margins(llama, CASES).sum()
        margins = wb.margins(llama, CASES)
    close(seen.gradients(margins.sum())[SITE], wb.gradients(llama, CASES, SITE).gradients[SITE])
    with pytest.raises(wb.WorkbenchError, match="latest call"):
        seen.gradients(earlier)
