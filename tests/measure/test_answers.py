"""Several answers and whole sentences, against stock transformers on one sequence at a time."""

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import close

import workbench as wb
from workbench.causal.attribution import Method, per_case_scores
from workbench.causal.units import UnitIndex
from workbench.measure.margins import MarginTask

START = "In the old town by the river, it costs"
SEVERAL = [
    wb.Case(START, [" 12.5", " 3 or 4"], [" 12.7", " 13", " the", " 3 or 9"]),
    wb.Case(START + " about", " 9.8", [" 9.11", " 9.75", " 8"]),
    wb.Case(START + " a", " to", " of"),
]
SENTENCES = [
    wb.Case("", "The keys to the cabinet are here.", "The keys to the cabinet is here."),
    wb.Case("", "These dogs bark.", "This dogs bark."),
    wb.Case("", "The keys fell", "The keys fell the"),
]
LLAMA = tiny.build()


def pairwise(model, case):
    pairs = [[tiny.margin(model, wb.Case(case.prompt, right, wrong)) for wrong in case.wrongs] for right in case.rights]
    return max(map(min, pairs))


def log_probability(model, text):
    ids = torch.tensor([model.tokenizer(text).input_ids])
    return model.hf(ids).logits[0, :-1].log_softmax(1).gather(1, ids[0, 1:, None]).sum()


def stock_margin(model, case):
    if case.prompt:
        return pairwise(model, case)
    return log_probability(model, case.correct) - log_probability(model, case.wrong)


@torch.no_grad()
def stock_margins(model, cases):
    return [float(stock_margin(model, case)) for case in cases]


def test_margins_when_packed_and_when_padded(model):
    for cases in (SEVERAL, SENTENCES, SEVERAL + SENTENCES, SEVERAL[:1]):
        expected = stock_margins(model, cases)
        close(wb.score(model, cases).margins, expected, 1e-3)
        with model.record("blocks.0.hook_resid_post"):
            close(wb.score(model, cases, top=False).margins, expected, 1e-3)


@given(st.lists(st.text("123", min_size=3, max_size=3), min_size=2, max_size=7, unique=True), st.integers(1, 3))
def test_any_tree_of_answers(answers, rights):
    answers, rights = [" " + each for each in answers], min(rights, len(answers) - 1)
    case = wb.Case(START, answers[:rights], answers[rights:])
    close(wb.score(LLAMA, [case, SEVERAL[2]]).margins[:1], stock_margins(LLAMA, [case]))
    totals = np.array([log_probability(LLAMA, START + each).item() for each in answers])
    close(wb.score(LLAMA, case, whole=True).margins, [totals[:rights].max() - totals[rights:].max()], 1e-3)


def test_an_answer_that_begins_others_is_compared_by_stopping(llama):
    wrongs = [" 9.11", " 9.15", " 9.8"]
    each = wb.score(llama, [wb.Case(START, " 9.1", wrong) for wrong in wrongs]).margins
    close(wb.score(llama, wb.Case(START, " 9.1", wrongs)).margins, [each.min()])


def test_a_sentence_starts_after_a_bos_even_if_the_tokenizer_adds_none(llama):
    bare = wb.load(llama.hf, tiny.tokenizer("$A"))
    close(wb.score(bare, SENTENCES).margins, stock_margins(llama, SENTENCES), 1e-3)


def test_attribution_and_ablation_reach_the_tokens_of_every_answer(llama):
    cases, neuron = SEVERAL + SENTENCES, wb.Neuron(1, 5)
    weight = llama.hf.model.layers[1].mlp.down_proj.weight
    slopes = [torch.autograd.grad(stock_margin(llama, case), weight)[0] for case in cases]
    expected = torch.stack([(slope * weight).sum(0) for slope in slopes]).detach()
    for per_token in (False, True):
        found = wb.attribute(llama, cases, per_token=per_token)
        close(found.scores[1], expected.mean(0), 1e-3)
    assert [len(each) for each in found.tokens] == [each.shape[1] for each in found.token_scores]
    index = UnitIndex(llama, wb.Neuron, layers=[1])
    close(per_case_scores(MarginTask(llama, cases), index, Method("gradient"))[1], expected, 1e-3)
    effects = wb.effects(llama, cases, [neuron])
    close(effects.baseline + effects.changes[0], stock_margins(tiny.scaled_weights(llama, [neuron], 0), cases), 1e-3)


def test_mass_top_token_and_confidence_of_options(llama):
    cases = [wb.Case(f"It is {n}.", "1", ["2", "3", "4"], verbatim=True) for n in range(30)]
    ids = [llama.tokenizer.convert_tokens_to_ids(digit) for digit in "1234"]
    chances = torch.stack([tiny.logits(llama, llama.tokenize(case.prompt))[0, -1].softmax(0) for case in cases])
    found, own = wb.score(llama, cases), chances[:, ids]
    close(found.answer_mass, own.sum(1))
    assert found.top_is_correct.tolist() == (chances.argmax(1) == ids[0]).tolist()
    confidence, right = (own.amax(1) / own.sum(1)).numpy(), (own.argmax(1) == 0).numpy()
    gaps = (right - confidence)[confidence.argsort()].reshape(10, 3).mean(1)
    close(found.calibration.value, np.abs(gaps).mean())


def test_what_needs_a_margin_or_one_fork_says_so(llama):
    alone = [SEVERAL[2], wb.Case(START, " 9")]
    with pytest.raises(wb.WorkbenchError, match=r"Case 2: a margin needs a wrong answer.*wb\.evaluate"):
        wb.score(llama, alone)
    assert len(wb.activations(llama, alone + SEVERAL, "blocks.0.hook_resid_post")["blocks.0.hook_resid_post"]) == 5
    assert wb.attribute(llama, alone, metric=lambda logits, case: logits[5]).scores.any()
    with pytest.raises(wb.WorkbenchError, match="Case 1: Patching needs answers that all part at one token"):
        wb.patch(llama, wb.Case(START, " 9.8", [" 9.11", " 8"], counterfactual=START.replace("old", "new")))


@pytest.mark.real
def test_the_rest_of_a_year_keeps_the_tokens_of_its_start():
    model = wb.load("distilbert/distilgpt2")
    case = wb.Case("The siege lasted from the year 1602 to the year 16", ["03", "04"], ["00", "01"], verbatim=True)
    logits = tiny.logits(model, model.tokenize(case.prompt))[0, -1]
    right, wrong = (logits[model.tokenizer.convert_tokens_to_ids(side)].max() for side in (case.correct, case.wrong))
    close(wb.score(model, case).margins, [right - wrong], 1e-3)
