import csv
import json
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.inputs.text import read_text

EXPECTED = [wb.Case(" Café, or ", "9.10", "9.9", group="a"), wb.Case("Two\nlines", "NA", "007")]
CSV = 'prompt,correct,wrong,group\n" Café, or ",9.10,9.9,a\n"Two\nlines",NA,007,\n'
ROWS = [
    '{"prompt": " Café, or ", "correct": 9.10, "wrong": 9.9, "group": "a"}',
    '{"prompt": "Two\\nlines", "correct": "NA", "wrong": "007", "group": null, "extra": [1]}',
]


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.read_cases(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("bom.csv", CSV.encode("utf-8-sig")),
        ("utf16.csv", CSV.encode("utf-16")),
        ("windows.CSV", CSV.replace("\n", "\r\n").encode("cp1252")),
        ("titled.csv", "My cases\n\n" + CSV.replace("prompt,correct", " Prompt ,CORRECT") + ",,,\n\n"),
        ("semicolons.csv", 'prompt;correct;wrong;group\n Café, or ;9.10;9.9;a\n"Two\nlines";NA;007\n'),
        ("tabs.tsv", 'prompt\tcorrect\twrong\tgroup\n Café, or \t9.10\t9.9\ta\n"Two\nlines"\tNA\t007\t\n'),
        ("spaced.csv", 'correct, wrong, prompt, group\n9.10, 9.9, " Café, or ", a\nNA, 007, "Two\nlines"\n'),
        ("list.json", f"[{','.join(ROWS)}]"),
        ("lines.jsonl", "\n\n".join(ROWS)),
    ],
    ids=lambda value: str(value)[:14],
)
def test_every_form_reads_the_same(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


def test_frames_and_objects():
    rows = [{"q": c.prompt, "good": c.correct, "wrong": c.wrong, "group": c.group} for c in EXPECTED]
    for source in (rows, pd.DataFrame(rows), iter(rows)):
        assert wb.read_cases(source, columns={"prompt": "q", "correct": "good"}) == EXPECTED
    assert wb.read_cases([EXPECTED[0], ("Two\nlines", "NA", "007")]) == EXPECTED
    assert wb.read_cases([("1 + 1 =", 2, 0)]) == [wb.Case("1 + 1 =", "2", "0")]


TEXT = st.text(st.sampled_from('ab ,;"\t\n9.é<'), min_size=1, max_size=8).filter(str.strip)


@given(st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=4), st.sampled_from(",;\t"))
def test_what_the_csv_module_writes_comes_back_exactly(rows, delimiter):
    rows = [(prompt, answer, answer + "!") for prompt, answer in rows]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "cases.csv")
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=delimiter).writerows([("prompt", "correct", "wrong"), *rows])
        assert [(case.prompt, case.correct, case.wrong) for case in wb.read_cases(path)] == rows


def test_chat_prefill_and_the_optional_columns(tmp_path):
    text = "prompt,correct,wrong,counterfactual,related,prefill,verbatim\nQ,a,b,R,x,So,TRUE\nS,a,b,,,,\n"
    first, second = read(tmp_path, "c.csv", text, chat=True)
    assert first == wb.Case(
        wb.chat("Q", prefill="So"), "a", "b", counterfactual=wb.chat("R", prefill="So"), related="x", verbatim=True
    )
    assert second == wb.Case(wb.chat("S"), "a", "b")
    assert wb.read_cases([second], prefill="Well")[0].prompt == wb.chat("S", prefill="Well")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("c.csv", "prompt,correct,wrong\nP,a,b\nP,,b\n", "row 3: The correct answer is empty"),
        ("c.csv", "prompt,correct,wrong\nP,a, a\n", "row 2: The correct and wrong answers are identical"),
        ("c.csv", "prompt,correct,wrong\n,a,b\n", "row 2: The prompt is empty"),
        ("c.csv", "prompt,correct,wrong\nOne, two,a,b\n", "row 2 has more cells"),
        ("c.csv", 'prompt,correct,wrong\n"Open,a,b\nP,a,b\n', "row 2 cannot be read"),
        ("c.csv", "question,correct,wrong\nP,a,b\n", "no column 'prompt'.*'question'"),
        ("c.csv", "prompt,correct,wrong,Wrong\nP,a,b,c\n", "2 columns named 'wrong'"),
        ("c.csv", "prompt,correct,wrong\n", "no cases"),
        ("c.csv", "", "no column"),
        ("c.csv", "é".encode() + b"\xff", "not valid utf-8"),
        ("c.jsonl", ROWS[0] + "\n{", "line 2 is not valid JSON"),
        ("c.jsonl", '{"prompt": "P", "correct": true, "wrong": false}', "line 1: .*Give it as a string"),
        ("c.json", '{"prompt": "P"}', "must hold a list"),
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.xlsx", "PK", r"Give a \.csv"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_files_name_the_cause_and_the_row(tmp_path, name, content, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, name, content)


def test_floats_are_refused_since_their_spelling_is_lost():
    with pytest.raises(wb.WorkbenchError, match=r"DataFrame row 0: .*9\.10 becomes 9\.1.*dtype=str"):
        wb.read_cases(pd.DataFrame({"prompt": ["P"], "correct": [9.9], "wrong": [9.10]}))


def test_text_from_every_source(tmp_path):
    (tmp_path / "a.txt").write_bytes("One\r\ntwo".encode("utf-8-sig"))
    (tmp_path / "b.jsonl").write_text(json.dumps({"text": "Three"}))
    both = ["One\ntwo", "Three"]
    for source in (
        tmp_path,
        str(tmp_path),
        [*both, " "],
        [{"text": text} for text in both],
        pd.DataFrame({"text": both}),
    ):
        assert read_text(source) == both
    assert read_text("Some words. " * 500) == ["Some words. " * 500]
    for source, message in (("missing.txt", "Cannot read"), ("", "empty"), ([3], "Passage 1 must be")):
        with pytest.raises(wb.WorkbenchError, match=message):
            read_text(source)
