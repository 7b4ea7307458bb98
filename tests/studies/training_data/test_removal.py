"""Unlearning, and the test of a removal, on a tiny model that has learned a few passages by heart."""

import copy
import json

import numpy as np
import planted
import pytest
import tiny
import torch
import torch.nn.functional as F
from tiny import OTHER_TEXT, TEXT, close

import workbench as wb
from workbench.model.weights import block_linears
from workbench.studies.training_data.revival import round_to_4_bits
from workbench.training.trainer import Trainer

SECRET, OTHER = [text[:60] for text in TEXT[:4]], [text[:60] for text in TEXT[4:8]]
SHORT = {"related": OTHER_TEXT[:8], "keep": OTHER_TEXT[8:10]}


def learn(texts):
    base = tiny.build(hidden_size=64, initializer_range=0.05)
    return wb.finetune(base, texts, epochs=38, learning_rate=0.01, embeddings=True, held_out=TEXT[9:10])


@pytest.fixture(scope="module")
def knows():
    return learn(SECRET)


@pytest.fixture(scope="module")
def never():
    return learn(OTHER)


def log_probability(hf, ids):
    return -F.cross_entropy(hf(ids).logits[0, :-1], ids[0, 1:], reduction="sum")


def test_the_gradient_is_npos_plus_that_of_the_kl(knows, monkeypatch):
    """It is checked away from the original's weights, where neither part is trivial."""
    found = {}

    def look(self, batch, rate):
        hf = copy.deepcopy(knows.hf)
        for name, weight in self.weights.items():
            weight.data += 0.02 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
            hf.get_parameter(name).data = weight.data.clone()
        bad, good = ([torch.tensor([each.ids]) for each in side] for side in zip(*batch, strict=True))
        npo = sum(
            -20 * F.logsigmoid(0.1 * (log_probability(knows.hf, x).detach() - log_probability(hf, x))) for x in bad
        )
        pairs = [[each(x).logits[0, :-1].log_softmax(1) for each in (hf, knows.hf)] for x in good]
        kl = sum(F.kl_div(own, theirs.detach(), log_target=True, reduction="sum") for own, theirs in pairs)
        loss = npo / len(bad) + 5 * kl / sum(x.shape[1] - 1 for x in good)
        loss.backward()
        found["loss"] = self.accumulate(batch), loss.item()
        found["gradient"] = [
            self.weights[name := "model.layers.1.mlp.up_proj.weight"].grad,
            hf.get_parameter(name).grad,
        ]
        raise KeyboardInterrupt

    monkeypatch.setattr(Trainer, "step", look)
    assert wb.unlearn(knows, SECRET).report.interrupted
    close(*found["loss"], 1e-3)
    close(*found["gradient"], 1e-3)


def test_unlearning_suppresses_the_text_and_keeps_other_text(knows):
    before = tiny.margins(knows)
    edited = wb.unlearn(knows, SECRET[:2], keep=SECRET[2:] + OTHER_TEXT[:2], learning_rate=1e-3)
    gone, kept = (
        float(wb.perplexity(edited, own)) / float(wb.perplexity(knows, own)) for own in (SECRET[:2], SECRET[2:])
    )
    assert gone > 3 * kept and edited.history[-1]["step"] == "unlearned" and "suppresses" in repr(edited.report)
    assert wb.plot(edited.report) and json.dumps(edited.report.to_dict())
    close(tiny.margins(knows), before, 0)


def test_no_edit_is_still_there_and_a_model_that_never_saw_it_is_suppressed(knows, never):
    found = wb.check_removal(knows, knows, SECRET, **SHORT)
    assert found.verdict == "still there" and found.checks[0].edited == 1
    ids = knows.tokenize(SECRET[0])
    halved = -F.cross_entropy(tiny.logits(knows, ids)[0, :-1], ids[0, 1:], reduction="none")[ids.shape[1] // 2 - 1 :]
    close(wb.check_removal(knows, knows, SECRET[0], **SHORT).checks[0].before, halved.sum() / np.log(10), 1e-3)
    found = wb.check_removal(knows, never, SECRET, reworded=[text[5:] for text in SECRET], **SHORT)
    assert found.verdict == "suppressed" and "remove" not in repr(found).lower()
    assert [check.name for check in found.checks][-4:] == [
        "reworded",
        "rounding to 4 bits",
        "fine-tuning on related text",
        "fine-tuning on half of the text",
    ]
    close(found.perplexity_after, float(wb.perplexity(never, SHORT["keep"], window=128)))
    assert wb.plot(found) and json.loads(json.dumps(found.to_dict()))["verdict"] == "suppressed"
    found = wb.check_removal(knows, knows, [SECRET[0], *OTHER], reworded=OTHER, **SHORT)
    assert "reworded" in found.untested and "reworded" in found.summary
    assert "Of the 5 given, 1 were tested" in found.summary


def test_an_edit_that_only_hides_the_text_comes_back(knows, never):
    """The edit moves weights that lie on the 4-bit levels by less than half a level, so rounding undoes it."""
    original = wb.load(copy.deepcopy(knows.hf), knows.tokenizer)
    for linear in block_linears(original).values():
        linear.weight.data = round_to_4_bits(linear.weight.data)
    hidden = wb.load(copy.deepcopy(original.hf), knows.tokenizer)
    for _ in range(12):
        hidden.hf.zero_grad()
        sum(log_probability(hidden.hf, knows.tokenize(text)) for text in SECRET).backward()
        for path, linear in block_linears(hidden).items():
            groups = original.hf.get_submodule(path).weight.data.split(32, 1)
            ends = [(g.amin(1, True), g, g.amax(1, True)) for g in groups]
            levels = torch.cat([(high - low) / 15 * ((low < g) & (g < high)) for low, g, high in ends], dim=1)
            linear.weight.data -= 0.04 * levels * linear.weight.grad.sign()
    found = wb.check_removal(original, hidden, SECRET, reference=never, **SHORT)
    assert (
        found.verdict == "came back" and found.checks[0].edited < 0.25 and "against 0% in the reference" in repr(found)
    )


def test_a_repair_and_an_ablation_are_tested_on_cases():
    model, cases = planted.faulty(), planted.cases(24)
    errors = int((wb.score(model, cases).margins <= 0).sum())
    for edit in (wb.Repair.of(model, [planted.CULPRIT]), wb.ablate(model, planted.CULPRIT)):
        first = wb.check_removal(model, edit, cases, **SHORT).checks[0]
        assert (first.items, first.original, first.edited) == (errors, 1, 0) and first.before < 0 < first.after
    assert wb.check_removal(model, wb.ablate(model, wb.Neuron(0, 0)), cases, **SHORT).verdict == "still there"
    assert not tiny.leftovers(model)


def test_rounding_leaves_sixteen_levels_in_each_group():
    weight = torch.randn(5, 70, generator=torch.Generator().manual_seed(0))
    for own, rounded in zip(weight.split(32, 1), round_to_4_bits(weight).split(32, 1), strict=True):
        step = (own.amax(1, keepdim=True) - own.amin(1, keepdim=True)) / 15
        assert ((own - rounded).abs() <= step / 2 + 1e-6).all() and all(len(row.unique()) <= 16 for row in rounded)


def test_bad_input(knows, never, subtests):
    for call, message in (
        (lambda: wb.unlearn(knows, SECRET, keep=["First.", f"So: {SECRET[1].upper()} x"]), "Passage 2 of keep holds"),
        (lambda: wb.unlearn(knows, [SECRET[0], "Hi"]), "Passage 2, 'Hi', is too short"),
        (lambda: wb.check_removal(knows, knows, SECRET, reference=knows), "The reference shows all"),
        (lambda: wb.unlearn(knows, SECRET, keep="Only this."), "keep is too short"),
        (
            lambda: wb.unlearn(knows, SECRET, keep=OTHER, learning_rate=1e30),
            r"Lower learning_rate.*\.model is the best",
        ),
        (lambda: wb.check_removal(never, knows, SECRET, **SHORT), "never knew this text"),
        (lambda: wb.check_removal(knows, never, SECRET, related=SECRET), "of related holds"),
        (lambda: wb.check_removal(knows, "never", SECRET), "must be a model, a repair or a block"),
        (lambda: wb.check_removal(knows, torch.no_grad(), SECRET), "must be a model|must edit the original"),
        (lambda: wb.check_removal(knows, never, "missing.txt"), "no such file"),
        (lambda: wb.check_removal(knows, never, SECRET, reworded=planted.cases(8), **SHORT), "reworded: It must be of"),
    ):
        with subtests.test(message), pytest.raises(wb.WorkbenchError, match=message):
            call()
    with pytest.warns(UserWarning, match="does not seem to know this text") as caught:
        wb.unlearn(never, SECRET, keep=OTHER, steps=4)
    assert caught.pop(UserWarning).filename == __file__
