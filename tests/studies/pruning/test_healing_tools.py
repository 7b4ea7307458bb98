"""Sophia and DoReMi, each against its formula."""

from collections import Counter
from itertools import islice

import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import TEXT, close

from workbench.model.families import Anatomy
from workbench.model.weights import copy_model
from workbench.running.packing import Tokens
from workbench.studies.pruning.corpus import Corpus
from workbench.studies.pruning.texts import read_openings
from workbench.studies.pruning.trainers import DoReMi
from workbench.training.losses import next_token_loss
from workbench.training.sophia import RHO, Sophia


def test_sophia_steps_by_the_published_rule(llama):
    weight, slope, sampled = (
        torch.zeros(3, requires_grad=True),
        torch.tensor([0.1, -0.2, 0.3]),
        torch.tensor([0.0, 1, 2]),
    )
    trainer = Sophia(llama, {"w": weight}, *(lambda *_, g=g: weight.backward(g) or 0.0 for g in (slope, sampled)))
    expected, momentum = torch.zeros(3), 0
    for _ in range(12):
        trainer.step([Tokens((0,) * 51, 51)], 0.5)
        momentum = 0.9 * momentum + 0.1 * slope
        expected -= 0.5 * momentum.sign() * (momentum.abs() / (RHO * 50 * sampled**2)).clamp(max=1)
    close(weight, expected)
    assert trainer.steps == 12 and expected[0] == -6 and abs(expected[2]) < 1  # one is clipped, and one is not


def test_labels_are_drawn_from_the_model_and_not_from_the_text(llama):
    """Then their expected loss is the entropy, and their expected gradient is 0."""
    windows = [Tokens((1, 40 + row % 2, 7), 3) for row in range(4000)]
    log_p = torch.cat([tiny.logits(llama, torch.tensor([each.ids]))[0, :2] for each in windows[:2]]).log_softmax(1)
    entropy = float(-(log_p.exp() * log_p).sum(1).mean())
    assert next_token_loss(llama, None, sampled=True)(windows, windows) == pytest.approx(entropy, abs=0.05)
    assert abs(float(-log_p[[0, 1, 2, 3], [40, 7, 41, 7]].mean()) - entropy) > 0.2


def test_doremi_weighs_each_domain_and_moves_toward_the_one_that_lags(llama):
    student, weights = tiny.build(seed=1), torch.tensor([0.8, 0.2])
    corpus = Corpus(llama, {"a": TEXT[:9], "b": ["1 2 3 4 5 " * 9, *TEXT[9:12]]}, 32)
    batch = next(corpus.draw(200, 0).batches)
    trained = copy_model(student)
    trained.hf.requires_grad_(True)
    trainer = DoReMi(trained, dict(trained.hf.named_parameters()), llama, steps=1, n_domains=2)
    trainer.domain_weights[0] = weights
    trainer.accumulate(batch)
    sums, counts = torch.zeros(2), torch.zeros(2)
    for each in batch:
        ids = torch.tensor([each.ids])
        own, theirs = student.hf(ids).logits[0, :-1].log_softmax(1), tiny.logits(llama, ids)[0, :-1].softmax(1)
        sums[each.domain] += F.kl_div(own, theirs, reduction="sum")
        counts[each.domain] += len(own)
    (2 * weights @ sums / counts.sum()).backward()
    close(Anatomy(trained.hf).down[0].weight.grad, Anatomy(student.hf).down[0].weight.grad)
    moved = weights * (DoReMi.STEP_SIZE * sums / counts).exp()
    close(trainer.extra["doremi"][1, 0], (1 - DoReMi.UNIFORM) * moved / moved.sum() + DoReMi.UNIFORM / 2)


def test_fixed_weights_are_the_shares_of_the_tokens(llama):
    _, batches = Corpus(llama, {"a": TEXT[:9], "b": TEXT[9:18], "c": TEXT[18:]}, 32, {"a": 3, "c": 1}).draw(256, 0)
    drawn = Counter(each.domain for batch in islice(batches, 20) for each in batch for _ in each.ids)
    assert drawn[0] / drawn[2] == pytest.approx(3, rel=0.1) and not drawn[1]


def test_no_opening_of_the_held_out_samples_is_trained_on(llama):
    starts = read_openings(llama, 128)
    held_out, batches = Corpus(llama, None, 128).draw(4096, 0)

    def used(windows):
        return {ids for own in starts.values() for ids in own if any(each.ids[: len(ids)] == ids for each in windows)}

    trained = used([each for batch in islice(batches, 6) for each in batch])
    assert len(used(held_out)) == len(held_out) and len(trained) > 100 and not used(held_out) & trained
