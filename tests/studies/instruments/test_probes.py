from dataclasses import replace

import numpy as np
import planted
import pytest
import tiny
from tiny import close

import workbench as wb

CASES = planted.cases(120)


def test_a_probe_reads_what_is_there_and_its_direction_steers():
    model = tiny.scaled_weights(planted.faulty(), [planted.CULPRIT], 0)
    found = wb.probe(model, CASES, "group")
    assert found.classes == ["equals", "plus"] and (found.scores == 1).all() and found.majority == 0.5
    assert (np.abs(found.control - 0.5) < 0.2).all()
    states = wb.activations(model, CASES, found.site())[found.site()].numpy()
    close(found.direction("plus"), states[::2].mean(0) - states[1::2].mean(0), 0.05)
    with wb.steer(model, found.site(), found.direction("plus"), positions=-1):
        assert wb.score(model, CASES[1::2]).accuracy == 0


def test_labels_that_only_related_cases_share_cannot_be_read(llama):
    labels = np.random.default_rng(0).integers(2, size=100).repeat(2)
    cases = [wb.Case(f"{text[:40]}{'!' * copy}", "a", "b") for text in tiny.read_text()[:50] for copy in (0, 0, 1, 1)]
    related = [replace(case, related=str(row // 4)) for row, case in enumerate(cases)]
    assert wb.probe(llama, related, labels[::4].repeat(4)).scores.mean() < 0.7


def test_a_continuous_target_equals_ridge_regression(llama, monkeypatch):
    monkeypatch.setitem(wb.probe.__globals__, "RIDGES", (0.1,))
    split, site = wb.split_cases(CASES), "blocks.1.hook_resid_post"
    x = wb.activations(llama, [*split.search, *split.validation, *split.held_out], site)[site].double().numpy()
    y, n = x[:, 3] - x[:, 7] ** 2, len(CASES) - len(split.held_out)
    z = (x - x[:n].mean(0)) / x[:n].std(0)
    weights = np.linalg.solve(z[:n].T @ z[:n] + 0.1 * n * np.eye(32), z[:n].T @ y[:n])
    expected = 1 - np.square(z[n:] @ weights + y[:n].mean() - y[n:]).mean() / y[n:].var()
    found = wb.probe(llama, split, y)
    close(found.scores[1], expected)
    close(found.predictions[1], z[n:] @ weights + y[:n].mean())
    close(found.direction(layer=1) @ (weights / x[:n].std(0)), 1)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda case: "same", "'same' in all the cases"),
        (lambda case: None if case is CASES[4] else 1, "Case 5: target is None"),
        (lambda case: 1 / 0, "Case 1: target raised ZeroDivisionError"),
        ([0, 1], "2 values for 120 cases"),
        ([float("nan")] * 120, "finite number"),
        ("prompt", "must be one of"),
        (3, "a function of a case or a list"),
    ],
)
def test_bad_targets(llama, target, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.probe(llama, CASES, target)
