"""Influence, against finite differences of real runs, and against EK-FAC written out with autograd."""

import json
from functools import partial

import numpy as np
import pytest
import shrinking
import tiny
import torch
import torch.nn.functional as F
from tiny import CASES, TEXT, close

import workbench as wb
from workbench.model.weights import block_linears
from workbench.studies.training_data import curvature, trajectory, unrolling
from workbench.studies.training_data.matching import bm25
from workbench.studies.training_data.records import find_record
from workbench.training.losses import backpropagate

EXAMPLES = [text[:30] for text in TEXT[:11]]
RUN = {"epochs": 2, "batch_size": 4, "learning_rate": 1e-3, "held_out": 0.05}
unrolled = partial(wb.influence, method="unrolled")


def margins_with(tuned, examples, row, weight):
    """After the same run with one example's weight changed."""
    record = find_record(tuned, examples, None)
    run = record.start()

    def loss(rows, whole):
        task = run.task(rows)
        return backpropagate(task, [(weight if own == row else 1) / task.n_targets.sum() for own in task.rows])

    run.trainer.loss = loss
    list(run.replay(record.steps, ""))
    return wb.score(run.model, CASES[:2]).margins


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {}), ("gpt2", {"lora": 2}), ("gpt_neox", {"embeddings": True}), ("granitemoe", {})],
    ids=str,
)
def test_unrolled_scores_equal_finite_differences_of_the_run(family, settings, monkeypatch):
    monkeypatch.setattr(unrolling, "MAX_CHANGE", np.inf)
    hf = shrinking.stock(family, num_experts_per_tok=6) if family == "granitemoe" else tiny.stock(family)
    tuned = wb.finetune(wb.load(hf, tiny.tokenizer()), EXAMPLES, **RUN | settings)
    found = unrolled(tuned, EXAMPLES, CASES[:2])
    assert found.method == "unrolled" and found.scores.shape == (2, 11)
    assert not found.scores[:, tuned.report.held_out].any()
    rows = np.argsort(-np.abs(found.mean))[:2]
    slopes = [
        (margins_with(tuned, EXAMPLES, row, 1.004) - margins_with(tuned, EXAMPLES, row, 0.996)) / 0.008 for row in rows
    ]
    assert np.linalg.norm(found.scores[:, rows].T - slopes) < 0.03 * np.linalg.norm(slopes)


def test_a_rough_run_is_damped_and_says_so(llama, monkeypatch):
    rough = wb.finetune(llama, EXAMPLES, **RUN | {"learning_rate": 0.02, "epochs": 8})
    found = unrolled(rough, EXAMPLES, CASES[1])
    assert found.damped > 0.3 and "was damped" in repr(found)
    assert not unrolled(wb.finetune(llama, EXAMPLES, **RUN | {"learning_rate": 1e-5}), EXAMPLES, CASES[1]).damped
    monkeypatch.setattr(unrolling, "MAX_CHANGE", np.inf)
    assert np.abs(unrolled(rough, EXAMPLES, CASES[1]).scores).max() > 2 * np.abs(found.scores).max()


def test_stretches_groups_and_passes_change_nothing(llama, monkeypatch):
    tuned = wb.finetune(llama, EXAMPLES, **RUN)
    expected = unrolled(tuned, EXAMPLES, CASES[:3]).scores
    close(unrolled(tuned, EXAMPLES, CASES[:3], mean=True).scores, expected.mean(0, keepdims=True))
    monkeypatch.setattr(trajectory, "_STRETCH", 4)
    monkeypatch.setattr(trajectory, "_DISK_BYTES", 0)
    monkeypatch.setattr("workbench.studies.training_data.influence._QUERY_BYTES", 0)
    llama.pass_tokens = 20
    close(unrolled(tuned, EXAMPLES, CASES[:3]).scores, expected)


def by_map(model, value):
    """The gradient for each linear map as [output, input], with that of its bias as one more input."""
    found = {}
    for path, linear in block_linears(model).items():
        weight, *bias = torch.autograd.grad(value, list(linear.parameters()), retain_graph=True)
        weight = weight if isinstance(linear, torch.nn.Linear) else weight.T
        found[path] = torch.cat([weight, *(each[:, None] for each in bias)], dim=1)
    return found


def log_probability(model, text, labels=None):
    ids = model.tokenize(text)
    logits = model.hf(ids[:, :-1]).logits[0]
    return -F.cross_entropy(logits, ids[0, 1:] if labels is None else labels(logits), reduction="sum")


def test_gradient_products_equal_autograd(model):
    before = tiny.margins(model)
    query, examples = by_map(model, tiny.margin(model, CASES[0])), EXAMPLES[:4]
    gradients = [by_map(model, log_probability(model, text)) for text in examples]
    expected = [sum(float((own[path] * query[path]).sum()) for path in query) / 4 for own in gradients]
    close(wb.influence(model, examples, CASES[:2], method="gradient").scores[0], expected, 2e-3)
    close(tiny.margins(model), before, 0)
    assert all(weight.grad is None for weight in model.hf.parameters())


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_ekfac_equals_its_definition(family, monkeypatch):
    """Every draw is the median token, so that the reference can sample the same."""
    monkeypatch.setattr(curvature, "mix_bits", lambda values: torch.full_like(values, 2**22))
    model, examples = tiny.build(family), [text[:150] for text in TEXT[:6]]
    linears, sides, fitted = block_linears(model), {}, []

    def keep(path, module, args, output):
        inputs, outputs = sides.setdefault(path, ([], []))
        inputs.append(args[0][0].detach() if module.bias is None else F.pad(args[0][0].detach(), (0, 1), value=1.0))
        output.retain_grad()
        outputs.append(output)

    handles = [each.register_forward_hook(lambda *a, path=path: keep(path, *a)) for path, each in linears.items()]
    for text in examples:
        value = log_probability(model, text, lambda logits: (logits.softmax(1).cumsum(1) < 0.5).sum(1))
        value.backward(retain_graph=True)
        for _, outputs in sides.values():
            outputs[-1] = outputs[-1].grad[0].clone()
        fitted.append(by_map(model, value))
    [handle.remove() for handle in handles]
    query, solved = by_map(model, tiny.margin(model, CASES[0])), {}
    for path, pair in sides.items():
        a, b = (torch.linalg.eigh((torch.cat(each).T @ torch.cat(each)).double())[1].float() for each in pair)
        eigenvalues = torch.stack([(b.T @ own[path] @ a).square() for own in fitted]).mean(0)
        solved[path] = b @ (b.T @ query[path] @ a / (eigenvalues + 0.1 * eigenvalues.mean())) @ a.T
    gradients = [by_map(model, log_probability(model, text)) for text in examples]
    expected = [sum(float((own[path] * solved[path]).sum()) for path in solved) / 6 for own in gradients]
    found = wb.influence(model, examples, CASES[0])
    assert found.method == "ekfac" and np.linalg.norm(found.scores[0] - expected) < 0.01 * np.linalg.norm(expected)


def test_bm25_follows_its_formula():
    scores = np.stack(list(bm25(["The cat sat.", "A dog, a DOG!", "the bird"], ["dog", "the fish"])), 1)
    close(scores[0], [0, np.log(1 + 2.5 / 1.5) * 2 * 2.5 / (2 + 1.5 * (0.25 + 0.75 * 4 / 3)), 0])
    assert scores[1, 2] > scores[1, 0] > scores[1, 1] == 0


@pytest.fixture(scope="module")
def taught():
    examples = [*EXAMPLES, CASES[1].prompt + CASES[1].wrong]
    return wb.finetune(
        tiny.build(), examples, **RUN | {"held_out": TEXT[20:21], "learning_rate": 3e-4, "epochs": 4}
    ), examples


@pytest.mark.parametrize("method", ["unrolled", "ekfac", "gradient", "bm25"])
def test_the_example_that_teaches_the_wrong_answer_is_the_most_harmful(taught, method):
    found = wb.influence(*taught, CASES[1], method=method)
    assert found.harmful(1) == [11] == found.to_frame()["row"][:1].tolist() and 11 not in found.helpful(12)
    assert "the key are" in repr(found)


def test_retraining_shows_the_real_change_beside_the_predicted_one(taught):
    found = unrolled(*taught, CASES[1:2])
    tested = found.retrain(1, controls=2)
    assert [trial.chosen_by for trial in tested.trials] == ["unrolled", "gradient", "bm25", "random", "random"]
    own = tested.trials[0]
    assert own.rows == [11] and own.predicted == -found.scores[0, 11] and 0.5 < own.change / own.predicted < 2.5
    close(tiny.margins(tested.model, CASES[1:2]), found.margins + own.change)
    close(tiny.margins(tested.model, CASES[:2]), margins_with(*taught, 11, 0))
    assert json.dumps(tested.to_dict()) and wb.plot(tested) and "Without as many random ones" in repr(tested)


def test_a_saved_model_needs_its_base(taught, tmp_path):
    tuned, examples = taught
    saved, base = wb.load(tuned.save(tmp_path / "tuned")), tuned.report.base.save(tmp_path / "base")
    with pytest.raises(wb.WorkbenchError, match="Give it as base"):
        unrolled(saved, examples, CASES[1])
    with pytest.raises(wb.WorkbenchError, match="did not start from these weights"):
        unrolled(saved, examples, CASES[1], base=tiny.build(seed=1))
    close(unrolled(saved, examples, CASES[1], base=base).scores, unrolled(*taught, CASES[1]).scores)
    saved.hf.model.norm.weight.data += 1
    with pytest.raises(wb.WorkbenchError, match="missed the weights"):
        unrolled(saved, examples, CASES[1], base=base)


def test_bad_input(taught, llama, monkeypatch):
    tuned, examples = taught
    for call, message in (
        (lambda: unrolled(tuned, examples[::-1], CASES), "not the 12 that .* method='ekfac' scores any"),
        (lambda: wb.influence(llama, examples, CASES, method="unrolled"), "not the last step"),
        (lambda: wb.influence(llama, examples, CASES, method="tracin"), "method must be one of"),
        (lambda: wb.influence(llama, [TEXT[0] * 9], CASES), "Example 1: It has .* context holds 256"),
        (lambda: wb.influence(llama, examples, CASES, method="bm25").retrain(1), "repeats a run of wb.finetune"),
        (lambda: wb.influence(tuned, examples, CASES, method="bm25").retrain(12), "k must be below the 12"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            call()
    monkeypatch.setattr("workbench.studies.training_data.influence.free_bytes", lambda device: 1000)
    for method in ("unrolled", "ekfac"):
        with pytest.raises(wb.WorkbenchError, match="GB is free"):
            wb.influence(tuned, examples, CASES, method=method)
