"""Cases as people have them: options, sentences, nested JSON, no header, Parquet and data sets."""

import json

import pandas as pd
import pytest
from openpyxl import Workbook

import workbench as wb
from workbench.cases.splits import related_sets

ROWS = [["Pick, please:", "tin", "New York", "zinc", "B"], ["And now?", "1", "7", "9", "c"]]
OPTIONS = {"prompt": 0, "options": [1, 2, 3], "correct": 4}
LISTED = [
    wb.Case("Pick, please:\nA. tin\nB. New York\nC. zinc\nAnswer:", "B", ["A", "C"]),
    wb.Case("And now?\nA. 1\nB. 7\nC. 9\nAnswer:", "C", ["A", "B"]),
]


def read(tmp_path, name, text, **options):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return wb.read_cases(tmp_path / name, **options)


@pytest.mark.parametrize("separator", ",;\t")
def test_options_in_a_table_with_no_header(tmp_path, separator):
    text = pd.DataFrame(ROWS).to_csv(sep=separator, header=False, index=False)
    assert read(tmp_path, "q.csv", text, header=False, columns=OPTIONS) == LISTED


def test_the_same_from_a_workbook_and_from_lists(tmp_path):
    book = Workbook()
    for row in ROWS:
        book.active.append(row)
    book.save(tmp_path / "q.xlsx")
    assert wb.read_cases(tmp_path / "q.xlsx", header=False, columns=OPTIONS) == LISTED
    assert wb.read_cases(ROWS, columns=OPTIONS) == LISTED


def test_parquet_and_data_sets_with_a_list_of_options_and_its_index(tmp_path):
    from datasets import Dataset, DatasetDict

    frame = pd.DataFrame({"q": [row[0] for row in ROWS], "choices": [row[1:4] for row in ROWS], "answer": [1, 2]})
    frame.to_parquet(tmp_path / "q.parquet")
    columns, data = {"prompt": "q", "options": "choices", "correct": "answer"}, Dataset.from_pandas(frame)
    for source in (tmp_path / "q.parquet", pd.read_parquet(tmp_path / "q.parquet"), data):
        assert wb.read_cases(source, columns=columns) == LISTED
    with pytest.raises(wb.WorkbenchError, match=r"data\['test'\]"):
        wb.read_cases(DatasetDict(test=data), columns=columns)


def test_options_in_a_chat_are_listed_once():
    case = wb.Case("Which?", "zinc", options=["tin", "zinc"])
    assert (case.correct, case.wrong) == ("B", ["A"]) and wb.read_cases([case]) == [case]
    (asked,) = wb.read_cases(
        {"prompt": "Which?", "correct": "(b)", "options": {"A": "tin", "B": "zinc"}}, prefill="It is"
    )
    assert asked.prompt[0]["content"].count("B. zinc") == 1 and asked.prompt[1]["content"] == "It is"


def test_nested_json_templates_and_functions(tmp_path):
    item = {"text": {"a": "One.", "b": "Two"}, "n": 3, "answers": [{"t": "x"}, {"t": "y"}]}
    text = json.dumps({"data": {"dev": [item], "test": [item, item]}})
    columns = {"prompt": "{text.a} {text.b}", "correct": lambda row: int(row["n"]) + 1, "wrong": ["answers.0.t", "n"]}
    assert read(tmp_path, "n.json", text, columns=columns, rows="data.dev") == [wb.Case("One. Two", "4", ["x", "3"])]
    with pytest.raises(wb.WorkbenchError, match=r"'data\.dev', 'data\.test'.*rows="):
        read(tmp_path, "n.json", text, columns=columns)
    assert len(read(tmp_path, "n.jsonl", json.dumps([item, item]), columns=columns)) == 2


def test_rows_may_have_fewer_answers_than_there_are_columns(tmp_path):
    found = read(tmp_path, "c.csv", "prompt;correct;w1;w2\nP;a;b;c\nQ;a;;c\n", columns={"wrong": ["w1", "w2"]})
    assert [case.wrong for case in found] == [["b", "c"], ["c"]]
    functions = {"prompt": lambda row: row["prompt"] + "!", "correct": lambda row: row["w2"]}
    assert wb.read_cases(tmp_path / "c.csv", columns=functions) == [wb.Case("P!", "c"), wb.Case("Q!", "c")]


def test_sentences_are_asked_for_and_are_related_only_to_their_own_copies(tmp_path):
    text, columns = "good,bad\nIt is.,It are.\nWe go.,We goes.\nIt are.,It is.\n", {"correct": "good", "wrong": "bad"}
    for prompt in (None, lambda row: ""):
        found = read(tmp_path, "s.csv", text, columns=columns | {"prompt": prompt})
        assert found[0] == wb.Case("", "It is.", "It are.") and related_sets(found) == [[0, 2], [1]]
    with pytest.raises(wb.WorkbenchError, match="'prompt': None"):
        read(tmp_path, "s.csv", text, columns=columns)


def test_a_column_called_options_is_left_alone_beside_wrong_answers(tmp_path):
    assert read(tmp_path, "c.csv", "prompt,correct,wrong,options\nP,a,b,a or b\n") == [wb.Case("P", "a", "b")]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("c.csv", "Q,a,b,c,A\nQ,a,b,c,E\n", {"header": False, "columns": OPTIONS}, "row 2: .*'E' names no option"),
        ("c.csv", "Q,2,1,0,2\n", {"header": False, "columns": OPTIONS}, "row 1: .*could mean option A or C"),
        ("c.csv", "Q,a,,c,A\n", {"header": False, "columns": OPTIONS}, "row 1: Option B"),
        ("c.csv", "Q,a,b,c,A\nQ, so,a,b,c,A\n", {"header": False, "columns": OPTIONS}, "row 2 has 6 cells"),
        ("c.csv", "Q,a,b,c,A\n", {}, "header=False"),
        (
            "c.jsonl",
            '{"prompt": "P", "correct": ["a", "b"], "wrong": ["c", " b"]}',
            {},
            "line 1: .*both right and wrong",
        ),
        ("c.jsonl", '{"prompt": "P", "correct": []}', {}, "line 1: The list of correct answers is empty"),
        ("c.jsonl", '{"prompt": null, "correct": "A b.", "wrong": "A c."}', {}, "line 1: The prompt is empty"),
        ("c.csv", "prompt,correct,wrong\nP,a,\n", {}, "row 2: The wrong answer is empty"),
        (
            "c.csv",
            "q,correct,wrong\nP,a,b\n,a,b\n",
            {"columns": {"prompt": lambda row: row["q"]}},
            "row 3: The prompt is",
        ),
        ("c.csv", "q,correct,wrong\n,a,b\n", {"columns": {"prompt": "{q}?"}}, "row 2: {q} in a template"),
        (
            "c.csv",
            "q,correct\nP,a\n",
            {"columns": {"prompt": lambda row: row["z"]}},
            "row 2: .*KeyError.*'q', 'correct'",
        ),
        ("c.csv", "q,correct\nP,a\n", {"columns": {"prompt": 1.5}}, "must be a column's name"),
        ("c.parquet", "PAR1", {}, "not a readable Parquet file"),
    ],
)
def test_bad_input_names_the_cause_and_the_row(tmp_path, name, text, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        read(tmp_path, name, text, **options)


def test_options_beside_a_wrong_answer_are_listed_and_a_letter_may_be_an_options_text():
    case = wb.Case("q", "y", "x", options=["x", "y", "z"])
    assert (case.prompt, case.correct, case.wrong) == ("q\nA. x\nB. y\nC. z\nAnswer:", "B", ["A"])
    with pytest.raises(wb.WorkbenchError, match="'A' could mean option A or B"):
        wb.Case("Blood type?", "A", options=["B", "A", "O"])
    blood = wb.Case("Blood type?", "(B)", options=["B", "A", "O"])
    assert wb.read_cases([blood], chat=True)[0].correct == "B"


def test_lists_in_a_file_need_a_prompt_and_names_may_have_braces(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="The prompt is empty"):
        read(tmp_path, "a.json", '[["q", "x", "y"], ["", "x", "y"]]')
    assert read(tmp_path, "b.csv", "q{1},correct,wrong\nq,x,y\n", columns={"prompt": "q{1}"}) == [
        wb.Case("q", "x", "y")
    ]
    assert read(tmp_path, "c.csv", "q,x\nr,y\n", header=False) == [wb.Case("q", "x"), wb.Case("r", "y")]
    assert read(tmp_path, "d.csv", "q,x,y\n", header=False) == [wb.Case("q", "x", "y")]
