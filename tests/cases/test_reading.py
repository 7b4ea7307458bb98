import csv
import datetime
import json
import re
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import workbench as wb
from workbench.cases.text import read_text
from workbench.support import files

EXPECTED = [wb.Case(" Café, or ", "9.10", "9.9", group="a"), wb.Case("Two\nlines", "NA", "007")]
CSV = 'prompt,correct,wrong,group\n" Café, or ",9.10,9.9,a\n"Two\nlines",NA,007,\n'
ROWS = [
    '{"prompt": " Café, or ", "correct": 9.10, "wrong": 9.9, "group": "a"}',
    '{"prompt": "Two\\nlines", "correct": "NA", "wrong": "007", "group": null, "extra": [1]}',
]
GUESSED = pytest.mark.filterwarnings("ignore:.*which is a guess")


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return wb.read_cases(tmp_path / name, **options)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.csv", CSV),
        ("bom.csv", CSV.encode("utf-8-sig")),
        ("utf16.csv", CSV.encode("utf-16")),
        ("unmarked.csv", CSV.encode("utf-16-le")),
        pytest.param("windows.CSV", CSV.replace("\n", "\r\n").encode("cp1252"), marks=GUESSED),
        ("titled.csv", "My cases\n\n" + CSV.replace("prompt,correct", " Prompt ,CORRECT") + ",,,\n\n"),
        ("semicolons.csv", 'prompt;correct;wrong;group\n Café, or ;9.10;9.9;a\n"Two\nlines";NA;007\n'),
        ("tabs.tsv", 'prompt\tcorrect\twrong\tgroup\n Café, or \t9.10\t9.9\ta\n"Two\nlines"\tNA\t007\t\n'),
        ("spaced.csv", 'correct, wrong, prompt, group\n9.10, 9.9, " Café, or ", a\nNA, 007, "Two\nlines"\n'),
        ("list.json", f"[{','.join(ROWS)}]"),
        ("lines.jsonl", "\n\n".join(ROWS)),
        ("lines.json", "\n".join(ROWS)),
        ("joined.jsonl", "".join(f"\ufeff{row}\n" for row in ROWS)),
        ("joined.csv", CSV.replace(",a\n", ",a\n\ufeffPrompt,correct,wrong,group\n")),
        ("ended.csv", 'group,prompt,correct,wrong\na," Café, or ",9.10,9.9,\n,"Two\nlines",NA,007,\n'),
    ],
    ids=lambda value: str(value)[:14],
)
def test_every_form_reads_the_same(tmp_path, name, content):
    assert read(tmp_path, name, content) == EXPECTED


@pytest.mark.parametrize(
    ("row", "encoding"),
    [
        (("Самая длинная река", "Нил", "Волга"), "cp1251"),
        (("Nejdelší řeka v Čechách je", "Vltava", "Morava"), "cp1250"),
        (("The sign said “CRÊPES” and", "was", "were"), "cp1252"),
        (("いちばん長い川は", "信濃川", "利根川"), "shift_jis"),
        (("最长的河流是", "长江", "黄河"), "gbk"),
    ],
)
def test_a_code_page_is_detected_and_the_guess_is_announced(tmp_path, row, encoding):
    with pytest.warns(UserWarning, match="which is a guess.*encoding="):
        assert read(tmp_path, "c.csv", f"prompt,correct,wrong\n{','.join(row)}".encode(encoding)) == [wb.Case(*row)]


@pytest.mark.parametrize("prompt", ["Tromsø is in", "città di", "½ of a naïve"])
def test_a_few_accents_may_be_misread_but_never_in_silence(tmp_path, prompt):
    content = f"prompt,correct,wrong\n{prompt},a,b".encode("cp1252")
    with pytest.warns(UserWarning, match="was read as .*which is a guess.*encoding="):
        read(tmp_path, "c.csv", content)
    assert read(tmp_path, "c.csv", content, encoding="cp1252") == [wb.Case(prompt, "a", "b")]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["c.csv", "c.jsonl"])
def test_a_named_encoding_is_used(tmp_path, name):
    text = "prompt,correct,wrong\n½ of 4,2,1" if name == "c.csv" else '{"prompt": "½ of 4", "correct": 2, "wrong": 1}'
    for encoding, saved in (("cp850", "cp850"), ("utf-8", "utf-8-sig")):
        assert read(tmp_path, name, text.encode(saved), encoding=encoding) == [wb.Case("½ of 4", "2", "1")]
    for encoding, message in (("ascii", "not valid ascii"), ("klingon", "not a text encoding"), (5, "not a text enc")):
        with pytest.raises(wb.WorkbenchError, match=message):
            read(tmp_path, name, text, encoding=encoding)


def test_ascii_that_looks_like_an_escape_sequence_stays_as_it_is(tmp_path):
    for text in ("a ~{<:Ky~} b", "x+AOkA6Q-", "%PDF- starts such a file", "\x01\x02 and \x1b$B"):
        (tmp_path / "a.txt").write_text(text)
        assert read_text(tmp_path / "a.txt") == [text]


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
        ("c.csv", "prompt,correct,wrong,group\nP,a,b,\nWell,the dogs,run,runs,\n", "row 3 has more cells"),
        ("c.csv", "prompt;correct;wrong;note\nOne; two;a;b;\nSix; ten;a;b;\n", "row 2 has more cells"),
        ("c.csv", "prompt,correct,wrong\nP,a,b\nWrong,Prompt,Correct\nb,P,a\n", "row 3 is a second header"),
        ("c.csv", "prompt,correct,wrong\nIt ends in,ed,#WERT!\n", "row 2: '#WERT!' is a spreadsheet's error"),
        ("c.csv", "prompt,correct,wrong\n#¿NOMBRE?,a,b\n", "spreadsheet's error"),
        ("c.tsv", 'prompt\tcorrect\twrong\n"Go on\ta\tb\nA nail of 2"\tc\td\n', "row 2 looks like 2 rows"),
        ("c.txt", "| prompt | correct | wrong |\n|:--|---|--:|\n| P | a | b |\n", "row 2 is the rule of a Markdown"),
        ("c.jsonl", '{"prompt": "P", "correct": "\\udc22", "wrong": "b"}', "line 1: .*half of a surrogate pair"),
        ("c.json", '[{"a": 1, "b": 2, "b": 3}]', "the key 'b' is repeated"),
        ("~$c.xlsx", "Ann", "lock file"),
        ("c.csv", "café crème".encode() + b"\xff", "not valid utf-8"),
        ("c.jsonl", ROWS[0] + "\n{", "line 2 is not valid JSON"),
        ("c.jsonl", '{"prompt": "P", "correct": true, "wrong": false}', "line 1: .*Give it as a string"),
        ("c.json", '{"prompt": "P"}', "must hold a list"),
        ("c.json", "[" * 100_000, "nested too deeply"),
        ("c.xls", "PK", r"Give a \.csv"),
        ("c.xlsx", "PK", "not a readable workbook"),
        ("c.csv", "prompt,correct,wrong\n9.8 or 9.10?,9.8,9.1\n", "row 2: .*9.10 after a spreadsheet made it a number"),
        ("c.csv", "prompt,correct,wrong\n9.80 or 9.11?,9.80,09-Nov\n", "9.11 after a spreadsheet made it a date"),
        ("c.csv", "prompt,correct,wrong\n9.0 or 9.11?,9.11,9\n", "9.0 after a spreadsheet made it a number"),
        ("c.csv", "prompt;correct;wrong\n9.80 or 9.10?;9,8;9,1\n", "made it a number"),
        ("c.csv", "prompt,correct,wrong\n9.8 or 9.11?,9.8,2024-11-09 00:00:00\n", "made it a date"),
        ("c.csv", "prompt;correct;wrong\n9.80 or 9.11?;9.80;09.11.2026\n", "made it a date"),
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


@pytest.mark.parametrize(
    "source",
    [
        "texts/novels",
        "C:\\texts\\novels",
        "train.arrow",
        "my notes.txt",
        "/my texts/novels",
        ["a.txt", "b txt"],
        ["b.txt"],
    ],
)
def test_a_missing_path_is_an_error_unless_it_is_called_text(tmp_path, monkeypatch, source):
    monkeypatch.chdir(tmp_path)
    Path("a.txt").write_text("b.txt")
    with pytest.raises(wb.WorkbenchError, match=r"no such file.*'text'"):
        read_text(source)
    assert read_text({"text": source}) == (source if isinstance(source, list) else [source])
    assert read_text(["a.txt"]) == read_text(read_text("a.txt")) == ["b.txt"]


@pytest.mark.parametrize(
    "text", ["Either one and/or the other.", "3/4", "9.11", "/* a comment */", ["km/h", "A speed."]]
)
def test_text_with_a_slash_or_a_dot_stays_text(text):
    assert read_text(text) == (text if isinstance(text, list) else [text])


def test_messages_in_an_array_and_a_name_with_a_tilde(tmp_path, monkeypatch):
    messages = wb.chat("Well?")
    frame = pd.DataFrame({"prompt": [np.array(messages)], "correct": "a", "wrong": "b"})
    assert wb.read_cases(frame, prefill="So") == [wb.Case(wb.chat("Well?", prefill="So"), "a", "b")]
    assert wb.Case(np.array(messages), "a", "b").prompt == messages
    monkeypatch.chdir(tmp_path)
    Path("~draft.csv").write_text(CSV, encoding="utf-8")
    assert wb.read_cases("~draft.csv") == EXPECTED


CELLS = st.text(st.sampled_from("abé水9."), min_size=1, max_size=4).map("x{}".format)


@given(st.lists(st.tuples(CELLS, CELLS, st.sampled_from(["", "g"])), min_size=2, max_size=4), st.data())
def test_a_stray_separator_never_shifts_a_row_in_silence(rows, data):
    lines = [f"{prompt},{answer},{answer}!,{group}" for prompt, answer, group in rows]
    damaged = data.draw(st.integers(0, len(lines) - 1))
    lines[damaged] = data.draw(st.sampled_from(["So,", "So, "])) + lines[damaged]
    with tempfile.TemporaryDirectory() as folder, pytest.raises(wb.WorkbenchError, match=f"row {damaged + 2} has more"):
        read(Path(folder), "c.csv", "\n".join(["prompt,correct,wrong,group", *lines]))


@given(
    st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=3),
    st.permutations(range(3)),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_every_kind_of_table_gives_the_same_cases(pairs, order, encoding):
    rows = [("prompt", "correct", "wrong"), *((prompt, answer, answer + "!") for prompt, answer in pairs)]
    expected, rows = [wb.Case(*row) for row in rows[1:]], [[row[column] for column in order] for row in rows]
    lines = "\r\n".join(json.dumps(dict(zip(rows[0], row, strict=True)), ensure_ascii=False) for row in rows[1:])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        assert read(folder, "c.csv", "\r\n".join(map(";".join, rows)).encode(encoding)) == expected
        assert read(folder, "c.jsonl", lines.encode(encoding)) == expected
        assert wb.read_cases(workbook(folder / "c.xlsx", rows)) == expected


def test_a_list_of_files_and_a_loose_frame(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(f"Text {name}")
    frame = pd.DataFrame({" Text": ["Text a", None, "Text b"]})
    assert read_text([str(tmp_path / "a.txt"), tmp_path / "b.txt"]) == read_text(frame) == ["Text a", "Text b"]


def workbook(path, *sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_reads_as_the_clean_file(tmp_path):
    rows = [["My cases"], [], [None, " Prompt ", "CORRECT", "wrong", "group", "checked"]]
    rows += [[None, " Café, or ", "9.10", "9.9", "a", datetime.date(2001, 9, 11)], [], [1.5, "Two\nlines", "NA", "007"]]
    assert wb.read_cases(workbook(tmp_path / "c.xlsx", [["notes"]], rows)) == EXPECTED
    with pytest.raises(wb.WorkbenchError, match="Keep one"):
        wb.read_cases(workbook(tmp_path / "c.xlsx", rows, rows))


@pytest.mark.parametrize(
    ("cell", "message"),
    [(9.1, "holds the number 9.1,"), (datetime.date(2026, 11, 9), "holds the date"), ("#NAME?", "error #NAME")],
)
def test_a_cell_that_the_spreadsheet_converted_is_refused(tmp_path, cell, message):
    rows = [["prompt", "correct", "wrong"], ["1 + 1 =", 2, 3], ["P", "a", cell]]
    assert wb.read_cases(workbook(tmp_path / "c.xlsx", rows[:2])) == [wb.Case("1 + 1 =", "2", "3")]
    with pytest.raises(wb.WorkbenchError, match=f"row 3, column 'wrong'.*{message}"):
        wb.read_cases(workbook(tmp_path / "c.xlsx", rows))


def test_answers_that_only_resemble_a_conversion_pass(tmp_path):
    text = "prompt,correct,wrong,verbatim\n9.10 or 9.1?,9.10,9.1,\n2.50 + 1 =,3.5,2.6,\nRound 9.10:, 9.1, 9.2,true\n"
    text += "2.50 + 0.00 =,2.5,2.6,\nThe day after 13.03.2020:,14.03.2020,13.04.2020,\nAfter 1.2.3:,1.2.4,1.2.2,\n"
    assert len(read(tmp_path, "c.csv", text)) == 6


def test_cells_that_only_seem_blank_are_refused(tmp_path):
    rows = [["Title"], ["prompt", "correct", "wrong", "group", "note"], ["P", "a", "b", "g"], ["Q", "a", "b"]]
    book = openpyxl.load_workbook(path := workbook(tmp_path / "c.xlsx", rows))
    sheet = book.worksheets[1]
    for harmless in ("A1:D1", "E3:E4"):
        sheet.merge_cells(harmless)
    book.save(path)
    assert [case.prompt for case in wb.read_cases(path)] == ["P", "Q"]
    for change, message in (
        (lambda: sheet.cell(4, 4, "=D3"), "D4 is a formula"),
        (lambda: sheet.merge_cells("D3:D4"), "D3:D4 are merged"),
    ):
        change()
        book.save(path)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.read_cases(path)


@pytest.mark.parametrize("table", ["kind;body\ntext;Hello", "Text\ntopic;text\na;Hello", "body\nHello\ntext\nMore"])
def test_a_title_or_a_value_is_not_taken_for_a_corpus_header(tmp_path, table):
    (tmp_path / "c.csv").write_text(table)
    for path in (tmp_path / "c.csv", workbook(tmp_path / "c.xlsx", [row.split(";") for row in table.split("\n")])):
        with pytest.raises(wb.WorkbenchError, match="may be a title or data"):
            read_text(path)
    (tmp_path / "c.csv").write_text("My corpus\nid;text\n1;a, text, b")
    assert read_text(tmp_path / "c.csv") == ["a, text, b"]


@given(st.lists(TEXT, min_size=1, max_size=4), st.sampled_from([".csv", ".tsv", ".xlsx"]), st.booleans())
def test_a_corpus_in_a_table_comes_back_exactly(texts, suffix, labelled):
    rows = [["topic", " Text"][-1 - labelled :] if suffix == ".xlsx" else ["topic", "Text"][-1 - labelled :]]
    rows += [["a", text][-1 - labelled :] for text in texts]
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "corpus" + suffix)
        with path.open("w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",").writerows(rows)
        assert read_text(workbook(path, rows) if suffix == ".xlsx" else path) == texts


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(files.MAX_BYTES + 1)
    with pytest.raises(wb.WorkbenchError, match="over 2 GB"):
        read_text(tmp_path / "huge.txt")


def test_a_workbooks_escapes_are_read_as_excel_shows_them(tmp_path):
    rows = [["prompt", "correct"], ["_x005F_x0041_", "a"], ["One_x000D_\ntwo", "a"]]
    assert [case.prompt for case in wb.read_cases(workbook(tmp_path / "c.xlsx", rows))] == ["_x0041_", "One\ntwo"]


@pytest.mark.parametrize(("number", "shown_as"), [(1, "0%"), (9, "0.00"), (7, "000"), (10**17 + 1, "General")])
def test_a_whole_number_that_was_typed_otherwise_is_refused(tmp_path, number, shown_as):
    book = openpyxl.load_workbook(path := workbook(tmp_path / "c.xlsx", [["prompt", "correct"], ["P", number]]))
    book.worksheets[1]["B2"].number_format = shown_as
    book.save(path)
    with pytest.raises(wb.WorkbenchError, match="row 2, column 'correct' holds the number"):
        wb.read_cases(path)


def test_formulas_give_their_saved_values_and_a_last_row_of_unsaved_ones_is_not_dropped(tmp_path):
    path = workbook(tmp_path / "c.xlsx", [["prompt", "correct", "group"], ["P", "a"], ["=A2", "=B2", "=C2"]])
    with pytest.raises(wb.WorkbenchError, match="A3 is a formula"):
        wb.read_cases(path)
    with zipfile.ZipFile(path) as unsaved, zipfile.ZipFile(tmp_path / "saved.xlsx", "w") as saved:
        for name in unsaved.namelist():
            part = unsaved.read(name).decode()
            for column, value in (("A", "Q"), ("B", "b"), ("C", "")):
                part = re.sub(f"><f>{column}2</f>.*?</c>", f' t="str"><f>{column}2</f><v>{value}</v></c>', part)
            saved.writestr(name, part)
    assert wb.read_cases(tmp_path / "saved.xlsx") == [wb.Case("P", "a"), wb.Case("Q", "b")]


@pytest.mark.parametrize("separator", ";\t|")
def test_a_comma_in_every_row_is_not_taken_for_the_separator(tmp_path, separator):
    rows = [("Which is bigger, 9.8 or 9.10?", "9.8", "9.10"), ("Which is bigger, 2.7 or 2.11?", "2.7", "2.11")]
    text = "\n".join(separator.join(row) for row in rows)
    assert read(tmp_path, "c.csv", text, header=False) == [wb.Case(*row) for row in rows]


def test_a_tsv_file_is_split_at_its_tabs_however_many_commas_it_has(tmp_path):
    assert read(tmp_path, "c.tsv", "One, two, three\tfour", header=False) == [wb.Case("One, two, three", "four")]


def test_ready_cases_pass_through_two_files():
    files_run = set()
    read_cases, previous = wb.read_cases, sys.getprofile()
    sys.setprofile(lambda frame, *_: files_run.add(Path(frame.f_code.co_filename)))
    try:
        read_cases(EXPECTED)
    finally:
        sys.setprofile(previous)
    package = Path(wb.__file__).parent
    assert {path.name for path in files_run if path.is_relative_to(package)} == {"reading.py", "case.py"}
