import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny

import workbench as wb

CASES = [
    wb.Case(wb.chat(f"What is the capital of {land}?"), city, group=land)
    for land, city in (("Peru", "Lima"), ("Mali", "Bamako"))
]


def test_replies_from_anywhere_get_an_evaluation():
    found = wb.judge(CASES * 2, pd.Series(["Lima.", "Timbuktu.", "I don't know.", "That depends on the year."]))
    assert found.outcomes[:, 0].tolist() == ["right", "wrong", "no answer", "no answer"]
    assert found.unread[:, 0].tolist() == [False, False, False, True] == found.to_frame()["unread"].tolist()
    assert (found.accuracy, found.bounds, found.by_group) == (0.25, (0.25, 0.5), {"Mali": 0, "Peru": 0.5})
    assert "1 could not be read, so the accuracy lies between 25.0% and 50.0%" in repr(found)
    assert "unread: 'What is the capital of Mali?' → 'That depends on the year.'" in repr(found)
    assert [bar.x[0] for bar in wb.plot(found).data] == [0.25] * 4


def test_bounds_are_printed_only_when_many_replies_are_unread():
    text = repr(wb.judge(CASES[:1] * 40, ["Lima"] * 39 + ["That depends."]))
    assert "1 could not be read." in text and "between" not in text


def test_samples_vote():
    found = wb.judge(CASES, np.array([["Lima", "It is LIMA.", "Cusco"], ["Gao", "Gao", "Bamako"]]))
    assert (found.majority, found.pass_at(3), found.accuracy) == (0.5, 1, 0.5)


def test_it_agrees_with_evaluate(llama):
    made = wb.evaluate(llama, tiny.CASES, 4, max_new_tokens=12)
    assert wb.judge(tiny.CASES, made.replies).outcomes.tolist() == made.outcomes.tolist()


def test_it_needs_no_torch():
    script = "import sys, workbench as wb; print(wb.judge([('2+2=', '4')], ['four']).accuracy, 'torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "1.0 False"


@pytest.mark.parametrize(
    ("replies", "options", "message"),
    [
        (["Lima"], {}, "number of replies, 1, is not the number of cases, 2"),
        (["a", "b", "c"], {}, "number of replies, 3, is not"),
        ("ab", {}, "must be a list"),
        (pd.DataFrame({"a": [1, 2], "b": [3, 4]}), {}, "must be a list"),
        (["Lima", None], {}, "Case 2: its reply is None, which is not text"),
        (["Lima", float("nan")], {}, "Case 2: .* keep_default_na"),
        (["Lima", {"role": "assistant", "content": "Gao"}], {}, "Case 2: .* not text"),
        ([["a", "b"], ["c"]], {}, "Case 2: its number of samples is 1"),
        ([[], []], {}, "Case 1: its list of samples is empty"),
        (["a", "b" * 1_000_001], {}, "Case 2: .* the limit is 1,000,000"),
        (["a", "b"], {"reader": True}, "reader must be the hub id or folder"),
        (["a", "b"], {"reader": "./nowhere"}, "The reader cannot be loaded.* not a folder"),
        (["a", "b"], {"reader": "x", "check": lambda reply, case: True}, "Leave out reader or check"),
    ],
)
def test_bad_input(replies, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.judge(CASES, replies, **options)


def test_a_reader_that_cannot_be_downloaded_or_is_of_another_kind(llama, tmp_path, monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="not an encoder-decoder model"):
        wb.judge(CASES, ["a", "b"], reader=llama.save(tmp_path / "causal"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(wb.WorkbenchError, match=r"The reader cannot be loaded.*nobody/reader"):
        wb.judge(CASES, ["a", "b"], reader="nobody/reader")


@pytest.mark.real
def test_a_reader_settles_only_what_the_rules_cannot_read():
    case = wb.Case(wb.chat("What do you call a doctor for animals?"), "veterinarian")
    replies = [
        "Most people simply call such a person a vet.",
        "That is a hard one to say.",
        "Dentist.",
        "Veterinarian.",
    ]
    assert wb.judge([case] * 4, replies).unread[:, 0].tolist() == [True, True, False, False]
    found = wb.judge([case] * 4, replies, reader="google/flan-t5-base")
    assert found.outcomes[:, 0].tolist() == ["right", "no answer", "wrong", "right"]
