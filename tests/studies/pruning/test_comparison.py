import itertools
import textwrap
import time

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import entropy, gmean
from tiny import CASES

import workbench as wb
from workbench.cases.overlap import hashes
from workbench.model.families import Anatomy
from workbench.studies.pruning.texts import bundled


def test_every_measure_equals_a_plain_reference(model):
    small, text = wb.prune(model, mlp=0.25, importance="magnitude", refit=False), tiny.TEXT[0][:300]
    found = wb.compare({"original": model, "small": small}, [text], cases=CASES, speed_rounds=1)
    ids = model.tokenize(text)
    p, q = (tiny.logits(each, ids)[0, :-1].softmax(1).numpy() for each in (model, small))
    assert found["small"][:4] == pytest.approx(
        (
            np.exp(-np.log(q[np.arange(len(q)), ids[0, 1:]]).mean()),
            entropy(p, q, axis=1).mean(),
            (p.argmax(1) == q.argmax(1)).mean(),
            (tiny.margins(small) > 0).mean(),
        ),
        rel=1e-3,
    )
    assert len(found) == len(list(found)) and "original" in found and "absent" not in found
    assert found["original"][1:3] == (0, 1) and found.n_tokens == len(p)
    assert found["small"].bytes == 4 * found["small"].parameters < found["original"].bytes


def test_the_stopwatch_times_the_model_that_it_names(llama, monkeypatch):
    clock, slow = itertools.count(), tiny.build()
    monkeypatch.setattr(time, "perf_counter", lambda: next(clock))
    slow.hf.register_forward_hook(lambda *_: next(clock) and None)  # each pass takes one more tick
    found = wb.compare({"fast": llama, "slow": slow}, prompts=[], text_tokens=50)
    assert (found["fast"][-2:], found["slow"][-2:]) == ((240, 16), (120, 16 / 17))


def test_another_vocabulary_gets_no_divergence_and_a_warning(llama):
    foreign = tiny.build("gpt2")
    foreign.tokenizer.add_tokens(["never seen"])
    found = wb.compare({"a": llama, "b": foreign}, tiny.TEXT, text_tokens=200, speed_rounds=0)
    assert found["b"].kl is None and "does not compare: b" in repr(found)
    assert found["b"].perplexity == pytest.approx(float(wb.perplexity(foreign, tiny.TEXT, text_tokens=200)))


def test_each_named_text_is_measured_as_it_would_be_alone(llama):
    models = {"a": llama, "b": wb.prune(llama, mlp=0.5, importance="random", refit=False)}
    texts = {"prose": tiny.TEXT, "digits": "3.14159 + 2.71828 = 5.85987; " * 4}
    found = wb.compare(models, texts, text_tokens=600, speed_rounds=0)
    alone = {name: wb.compare(models, text, text_tokens=300, speed_rounds=0) for name, text in texts.items()}
    rises = {name: each["b"].perplexity / each["a"].perplexity for name, each in alone.items()}
    for name, each in alone.items():
        assert found.texts["b"][name][:3] == pytest.approx((each["b"].perplexity, rises[name], each["b"].kl))
    worst = max(rises, key=rises.get)
    assert found.harm["b"] == (pytest.approx(gmean(list(rises.values()))), worst, pytest.approx(rises[worst]))
    assert found["b"].kl == pytest.approx(sum(each["b"].kl * each.n_tokens for each in alone.values()) / found.n_tokens)
    assert f"the worst text, {worst}" in repr(found) and len(found.by_text()) == 4
    assert found.replies["b"] == wb.generate(models["b"], found.prompts, max_new_tokens=24)


def test_only_a_chat_model_is_judged_and_asked_in_a_template(llama):
    base = tiny.build()
    base.tokenizer.chat_template = None
    chatty, plain = (wb.compare({"a": each}, text_tokens=300, speed_rounds=0) for each in (llama, base))
    assert len(plain.texts["a"]) == 6 and list(chatty.texts["a"]) == [*plain.texts["a"], "chat"]
    assert chatty.prompts[0][0]["role"] == "user" and isinstance(plain.prompts[0], str)
    assert not wb.compare({"a": base}, prompts=[], text_tokens=50, speed_rounds=0).replies


def test_text_that_calibrated_is_recognised_after_rewrapping(llama):
    models = {"a": llama, "b": wb.prune(llama, mlp=0.5, calibration=tiny.TEXT, calibration_tokens=300)}
    texts = {"seen": [textwrap.fill(each, 30) for each in tiny.TEXT[5:9]], "new": tiny.OTHER_TEXT}
    with pytest.warns(UserWarning, match="'seen' overlaps what 'b' was calibrated"):
        found = wb.compare(models, texts, text_tokens=100, speed_rounds=0)
    assert found.overlaps == [("b", "seen")] and "overlaps" in repr(found)


def test_the_bundled_text_that_judges_shares_nothing_with_the_text_that_calibrates():
    judged, openings = ([record["text"] for record in bundled(name)] for name in ("domains.jsonl", "openings.jsonl"))
    assert not set(hashes(judged)) & set(hashes(openings))


def test_bad_input(llama):
    for text, message in [([], "'b': The text is empty"), ("A few words.", "'b': It has .* too few"), (None, "None")]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.compare({"a": llama}, {"a": tiny.TEXT, "b": text})
    for models in ({}, [llama], {"a": llama.hf}):
        with pytest.raises(wb.WorkbenchError, match="by name"):
            wb.compare(models)
    broken = tiny.build()
    Anatomy(broken.hf).down[0].weight.data.fill_(torch.nan)
    with pytest.raises(wb.WorkbenchError, match="'b' gave NaN"):
        wb.compare({"a": llama, "b": broken}, text_tokens=50)
