import itertools
import time

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import entropy
from tiny import CASES

import workbench as wb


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
    found = wb.compare({"fast": llama, "slow": slow}, text_tokens=50)
    assert (found["fast"][-2:], found["slow"][-2:]) == ((240, 16), (120, 16 / 17))


def test_another_vocabulary_gets_no_divergence_and_a_warning(llama):
    foreign = tiny.build("gpt2")
    foreign.tokenizer.add_tokens(["never seen"])
    found = wb.compare({"a": llama, "b": foreign}, text_tokens=200, speed_rounds=0)
    assert found["b"].kl is None and "does not compare: b" in repr(found)
    assert found["b"].perplexity == pytest.approx(float(wb.perplexity(foreign, text_tokens=200)))


def test_bad_input(llama):
    for models in ({}, [llama], {"a": llama.hf}):
        with pytest.raises(wb.WorkbenchError, match="by name"):
            wb.compare(models)
    broken = tiny.build()
    broken.anatomy.down[0].weight.data.fill_(torch.nan)
    with pytest.raises(wb.WorkbenchError, match="'b' gave NaN"):
        wb.compare({"a": llama, "b": broken}, text_tokens=50)
