from typing import NamedTuple

import tiny
import torch
import torch.nn.functional as F

from workbench.measure.windows import take, text_windows
from workbench.model.families import Anatomy
from workbench.training.loop import Validation, fit
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer


class Point(NamedTuple):
    step: int
    loss: float


def test_training_some_weights_with_no_teacher_equals_a_plain_adam_loop():
    model, plain = tiny.build(), tiny.stock()
    batches = [take(text_windows(model, [text], 32), 64) for text in tiny.TEXT[:4]]
    name, untouched = "model.layers.1.mlp.down_proj.weight", Anatomy(model.hf).down[0].weight.clone()
    optimizer = torch.optim.Adam([plain.get_parameter(name)], betas=(0.9, 0.95))
    for windows, share in zip(batches, (1, 0.75, 0.5, 0.25), strict=True):
        rows = [torch.tensor(window.ids) for window in windows]
        logits = torch.cat([plain(ids[None]).logits[0, :-1] for ids in rows])
        optimizer.zero_grad()
        F.cross_entropy(logits, torch.cat([ids[1:] for ids in rows])).backward()
        torch.nn.utils.clip_grad_norm_(plain.get_parameter(name), 1.0)
        optimizer.param_groups[0]["lr"] = 0.01 * share
        optimizer.step()
    latest_is_best = Validation(lambda step: Point(step, -step), Point, "loss", every=3)
    weights, loss = {name: model.hf.get_parameter(name)}, next_token_loss(model, None)
    run = fit(Trainer(model, weights, loss), batches, steps=4, rate=0.01, validation=latest_is_best)
    assert [point.step for point in run.curve] == [0, 3, 4] and run.best.step == 4
    tiny.close(weights[name], plain.get_parameter(name))
    assert torch.equal(Anatomy(model.hf).down[0].weight, untouched)
