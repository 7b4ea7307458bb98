import numpy as np
import pytest
import tiny
import torch
from tiny import close

import workbench as wb
from workbench.measure.continuations import ContinuationTask, followed_by
from workbench.measure.intervals import success_rate
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError

PROMPTS = [(*range(3, 15), last) for last in (20, 21, 22)] + [tuple(range(3, 13))]


def target_task(model, prompts, target):
    sequences = [followed_by(prompt, target) for prompt in prompts]
    return ContinuationTask(model, sequences, map(len, prompts), [target] * len(prompts))


def test_a_targets_objective_and_success_are_those_of_stock_transformers(model):
    target = ()
    for _ in range(3):  # what the first prompt's greedy reply is
        target += (int(tiny.logits(model, torch.tensor([PROMPTS[0] + target]))[0, -1].argmax()),)
    logits = [tiny.logits(model, torch.tensor([prompt + target]))[0, -4:-1] for prompt in PROMPTS]
    task = target_task(model, PROMPTS, target)
    found = task.measure()
    close(found.values, [each.log_softmax(1)[range(3), target].sum() for each in logits])
    assert found.success.tolist() == [tuple(each.argmax(1).tolist()) == target for each in logits]
    assert found.success[0]
    close(task.subset([3, 0]).values(), found.values[[3, 0]])


def test_windows_hold_the_whole_text_in_order_or_shuffled(llama):
    ids = [token for text in tiny.TEXT[:3] for token in llama.tokenizer.encode(text, add_special_tokens=False)]
    windows = list(text_windows(llama, tiny.TEXT[:3], 16))
    assert [token for window in windows for token in window.ids[1:]] == ids
    assert all(len(window.ids) <= 16 and window.ids[0] == llama.tokenizer.bos_token_id for window in windows)
    first, again, other = (take(text_windows(llama, tiny.TEXT, 16, seed=seed), 100) for seed in (0, 0, 1))
    assert first == again != other and sum(len(window.ids) for window in first) in (99, 100)
    with pytest.raises(WorkbenchError, match="too short"):
        next(text_windows(llama, [""], 16))


def test_wilsons_interval_by_its_formula():
    z, n, p = 1.959964, 40, 0.25
    centre, half = p + z**2 / (2 * n), z * np.sqrt(p * (1 - p) / n + z**2 / (4 * n**2))
    assert success_rate(np.arange(n) < 10) == pytest.approx((p, *(np.array([-half, half]) + centre) / (1 + z**2 / n)))


def test_position_minus_one_is_the_prompts_last_token_as_in_generation(llama):
    def steered(position):
        with wb.steer(llama, "blocks.0.hook_resid_post", torch.ones(32), positions=position):
            return target_task(llama, PROMPTS[:3], (30, 31, 32)).values()

    close(steered(-1), steered(len(PROMPTS[0]) - 1))
