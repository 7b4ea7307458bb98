"""`wb.train`."""

import pytest
import tiny
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from tiny import CASES, close

import workbench as wb
from workbench.training.loop import schedule

SITE = "blocks.1.hook_resid_post"


def margin_loss(model):
    return lambda cases: F.softplus(-wb.margins(model, cases))


def test_it_equals_a_plain_loop_of_adam_on_stock_transformers(llama):
    direction, expected = torch.zeros(32), torch.zeros(32, requires_grad=True)
    with wb.steer(llama, SITE, direction), torch.no_grad():
        wb.train(llama, direction, margin_loss(llama), CASES, steps=6, learning_rate=0.05)
    optimizer = torch.optim.Adam([expected], betas=(0.9, 0.95))
    with llama.hf.model.layers[1].register_forward_hook(lambda module, args, output: output + expected):
        for step in range(1, 7):
            loss = torch.stack([F.softplus(-tiny.margin(llama, case)) for case in CASES]).mean()
            (expected.grad,) = torch.autograd.grad(loss, expected)
            torch.nn.utils.clip_grad_norm_(expected, 1.0)
            optimizer.param_groups[0]["lr"] = 0.05 * schedule(step, 6)
            optimizer.step()
    close(direction, expected)
    assert not direction.requires_grad and direction.grad is None
    assert all(weight.requires_grad and weight.grad is None for weight in llama.hf.parameters())


@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_the_default_rate_works_from_zero_at_any_scale(llama, scale):
    direction = torch.zeros(32)
    with wb.steer(llama, SITE, direction, strength=scale):
        before = margin_loss(llama)(CASES).mean().item()
        training = wb.train(llama, [direction], margin_loss(llama), CASES, steps=30)
        after = margin_loss(llama)(CASES).mean().item()
    assert after < 0.6 * before
    close([training.curve[0].loss, training.curve[-1].loss], [before, after])
    assert f"{after:.3f}" in repr(training) and len(wb.plot(training).data) == 1


def test_only_the_given_weights_of_the_model_change(llama):
    before = {name: weight.clone() for name, weight in llama.hf.named_parameters()}
    alone = [wb.Case(case.prompt, case.correct) for case in CASES[:3]]
    wb.train(llama, llama.hf.model.layers[2].mlp, lambda cases: -wb.margins(llama, cases), alone, steps=40)
    changed = {name for name, weight in llama.hf.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if name.startswith("model.layers.2.mlp")}
    assert all(wb.generate(llama, case.prompt, max_new_tokens=3).startswith(case.correct) for case in alone)


def test_ctrl_c_keeps_the_steps_so_far_and_divergence_the_best(llama):
    value, steps = torch.zeros(1), []

    def loss(rows, failure):
        if value.requires_grad:
            steps.append(True)
            if len(steps) == 5:  # the fourth step, after the check that a gradient arrives
                return failure()
        return (value - 5).square()

    def press_ctrl_c():
        raise KeyboardInterrupt

    training = wb.train(llama, value, lambda rows: loss(rows, press_ctrl_c), [0], steps=10, learning_rate=0.1)
    assert training.interrupted and training.curve[-1].step == 3 and 0.2 < value < 0.3
    steps.clear()
    with pytest.raises(wb.WorkbenchError, match=r"NaN or infinite at step 4.*after 2 steps"):
        wb.train(llama, value, lambda rows: loss(rows, lambda: value * torch.nan), [0], steps=10, learning_rate=0.1)
    assert 0.4 < value < 0.55


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda used: {"parameters": [used, torch.zeros(3)]}, "No gradient reaches parameter 2"),
        (lambda used: {"loss": lambda rows: used.detach().sum()}, "No gradient reaches parameter 1"),
        (lambda used: {"loss": lambda rows: 0.5}, "must return a tensor"),
        (lambda used: {"loss": lambda rows: (used * used).sum()}, "No step along the gradient"),
        (lambda used: {"parameters": torch.ones(2, requires_grad=True) * 2}, "computed from other tensors"),
        (lambda used: {"parameters": used.bfloat16()}, "rounded away"),
        (lambda used: {"parameters": used.numpy()}, "must be a torch tensor"),
        (lambda used: {"parameters": []}, "parameters is empty"),
        (lambda used: {"data": "cases.csv"}, "wb.read_cases"),
        (lambda used: {"data": []}, "list of rows"),
    ],
)
def test_what_would_train_nothing_is_refused(llama, change, message):
    used = torch.zeros(2)
    arguments = {"parameters": used, "loss": lambda rows: (used - 1).square(), "data": [0]} | change(used)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.train(llama, **arguments, steps=2)
    assert not used.any()


def test_a_slice_of_a_matrix_is_trained_and_its_neighbours_stay(llama):
    matrix = torch.zeros(32, 3)
    column = matrix[:, 1]
    wb.train(llama, column, lambda rows: (column - 1).square(), [0], steps=30)
    close(matrix, torch.tensor([0.0, 1.0, 0.0]).expand(32, 3), 0.1)


def test_a_model_with_adapters_keeps_its_frozen_weights(llama):
    adapted = get_peft_model(llama.hf, LoraConfig(r=2, target_modules=["down_proj"]))
    before = {name: weight.clone() for name, weight in adapted.named_parameters()}
    wb.train(llama, adapted.parameters(), margin_loss(llama), CASES, steps=3)
    changed = {name for name, weight in adapted.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if "lora" in name}


def test_each_row_may_have_its_own_parameter_and_a_penalty_on_activations(llama):
    vectors = [torch.zeros(32) for _ in range(3)]

    def size_of_stream(rows):
        (row,) = rows
        with wb.steer(llama, "blocks.0.hook_resid_post", vectors[row]), llama.record(SITE, grad=True) as seen:
            wb.margins(llama, CASES[row])
        return seen[SITE].square().mean()

    training = wb.train(llama, vectors, size_of_stream, range(3), steps=15, batch_size=1)
    assert all(vector.any() for vector in vectors) and training.curve[-1].loss < 0.95 * training.curve[0].loss


def test_running_out_of_memory_names_the_batch_size_and_leaves_the_budget(llama):
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with llama.hf.model.norm.register_forward_hook(fail), pytest.raises(wb.WorkbenchError, match="batch_size"):
        wb.train(llama, llama.hf.lm_head, margin_loss(llama), CASES)
    assert llama.pass_tokens is None
