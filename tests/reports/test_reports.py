"""`workbench report`, with real kernels on a tiny model."""

import json
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import planted
import pytest
import tiny
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main
from workbench.reports import comparing, manifest, notebooks, results
from workbench.support import runlog

STUDY = """import tempfile, workbench as wb
model = wb.load("model")
scores = wb.score(model, "cases.csv")
changing = wb.score(wb.load("changing"), "cases.csv")
again = wb.load(model.save(tempfile.mkdtemp()))
timed = wb.compare({"a": model, again.name: again}, "some text", prompts=["a key"], speed_rounds=1)
atlas = wb.atlas(model, "some text")
key_results = {"label": label, "count": count}
print(label)
wb.plot(scores)"""


def write(path, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    cells[0].metadata.tags = ["parameters"]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), path)


def run(*words):
    return CliRunner().invoke(main, words, catch_exceptions=False)


def stored(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


@pytest.fixture(autouse=True)
def _here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_rerun_matches_but_for_the_weight_and_the_input_that_changed():
    model = planted.faulty()
    model.save("model")
    model.save("changing")
    Path("cases.csv").write_text("prompt,correct,wrong\n1+,a,the\n2=,the,a\n")
    write("study.ipynb", "label = 'a'\ncount = 1\nseed = 7", STUDY)
    wb.atlas(wb.load("model"), "some text")  # so that the first run reads the cache, and the rerun does not
    done = run("report", "study.ipynb", "-p", "label=<script>9.10", "-p", "count=3", "--out", "out", "--json")
    assert done.exit_code == 0, done.stderr
    record, found = json.loads(done.stdout), stored("out/results.json")
    assert record == stored("out/manifest.json") and record["packages"]["torch"] and record["seconds"] > 0
    assert (record["parameters"], record["seeds"]) == ({"label": "<script>9.10", "count": 3, "seed": 7}, {"seed": 7})
    assert list(record["models"]) == ["model", "changing"] and "cases.csv" in record["inputs"]
    tiny.close(found["scores"]["margins"], wb.score(model, "cases.csv").margins)
    assert {"texts", "harm", "replies"} <= found["timed"].keys() and "speed" not in json.dumps(found["timed"])
    page = Path("out/report.html").read_text(encoding="utf-8")
    assert len(page) > 1e6 and not re.search(r"<(script|link)[^>]* (src|href)=\"http|<script>9\.10", page)
    assert (
        "collect(" not in page + Path("out/report.ipynb").read_text(encoding="utf-8") and "&lt;script&gt;9.10" in page
    )

    shutil.rmtree("changing")
    tiny.scaled_weights(model, [planted.CULPRIT], 0.5).save("changing")
    Path("cases.csv").write_text("prompt,correct,wrong\n1+,a,the\n2=,the,a\n\n")
    Path("out/manifest.json").write_text(json.dumps(record | {"packages": record["packages"] | {"torch": "0.1"}}))
    changed = run("report", "--verify", "out", "--json")
    found = json.loads(changed.stdout)
    assert changed.exit_code == 1 and list(found["drifted"]) == ["changing"]
    assert found["matched"] == ["scores", "timed", "atlas", "key_results.label", "key_results.count"]
    assert any(place.startswith("margins[0]") for place in found["drifted"]["changing"])
    assert [line.split(":")[0] for line in found["changed"]] == ["models.changing.sha256", "inputs.cases.csv.sha256"]
    assert [line.split(":")[0] for line in found["environment"]] == ["packages.torch"]


@pytest.mark.parametrize(
    ("source", "message"),
    [("1 / 0", "ZeroDivisionError"), ("import os; os._exit(1)", "kernel died"), ("raise SystemExit", "ended the run")],
)
def test_a_failed_run_names_the_cell_and_keeps_the_notebook(source, message):
    write("bad.ipynb", "x = 1", "print('so far', x)", source, "print('never')")
    done = run("report", "bad.ipynb", "-p", "x=2", "--out", "out")
    assert done.exit_code == 1 and f"Code cell 3 ({source!r})" in done.stderr and message in done.stderr
    assert "so far 2" in Path("out/report.ipynb").read_text() and stored("out/manifest.json")["status"] == "failed"
    assert "did not finish" in run("report", "--verify", "out").stderr
    if message == "ZeroDivisionError":
        write("bad.ipynb", "x = 1")
        again = run("report", "bad.ipynb", "--out", "out")
        assert again.exit_code == 0 and "nothing to verify" in again.stderr
        assert "already exists" in run("report", "bad.ipynb", "--out", "out").stderr


def test_a_copy_of_a_project_is_verified_on_its_own_files_and_names_no_folder(tmp_path, monkeypatch):
    kernel = tmp_path / "jupyter" / "kernels" / "python3"
    kernel.mkdir(parents=True)
    (kernel / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "Broken", "language": "python"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    Path("mine").mkdir()
    Path("notes.csv").write_text("prompt,correct,wrong\nIt,is,are\n")
    monkeypatch.chdir("mine")
    Path("cases.csv").write_text("prompt,correct,wrong\nThe key,is,are\n")
    code = "import os, workbench as wb\nwb.read_cases(os.path.abspath('../notes.csv'))\nprint(os.path.abspath(file))\n"
    write("study.ipynb", "file = ''", code + "key_results = {os.path.abspath(file): wb.read_cases(file)[0].correct}")
    assert run("report", "study.ipynb", "-p", f"file={Path('cases.csv').absolute()}", "--out", "out").exit_code == 0
    assert not any(tmp_path.name in path.read_text(encoding="utf-8") for path in Path("out").iterdir())

    monkeypatch.chdir(shutil.copytree(tmp_path / "mine", tmp_path / "copy"))
    Path("cases.csv").write_text("prompt,correct,wrong\nThe keys,are,is\n")
    write("study.ipynb", "file = 'other'")
    found = run("report", "--verify", "out")
    assert found.exit_code == 1 and "'is' → 'are'" in found.stdout and f"in {tmp_path / 'copy'}," in found.stdout
    assert "study.ipynb has changed" in found.stdout
    monkeypatch.chdir(tmp_path)  # which holds none of the inputs
    same = run("report", "--verify", "mine/out")
    assert same.exit_code == 0 and "Verified: 1 of 1" in same.stdout


def test_ctrl_c_keeps_the_notebook_so_far():
    write("slow.ipynb", "print('so', 'far')", "import time; open('started', 'w').close(); time.sleep(60)")
    command = [sys.executable, "-m", "workbench", "report", "slow.ipynb", "--out", "out"]
    with subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        while not Path("started").exists() and process.poll() is None:
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=40)[1] and process.returncode == 130
    assert "so far" in Path("out/report.ipynb").read_text() and stored("out/manifest.json")["status"] == "interrupted"


def test_only_the_manifest_reaches_standard_output():
    write("loud.ipynb", "x = 1", "import os, sys; os.system('echo noise'); print('more', file=sys.__stdout__)")
    command = [sys.executable, "-m", "workbench", "report", "loud.ipynb", "--out", "out", "--json"]
    assert json.loads(subprocess.check_output(command))["status"] == "done"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("report 01", "and --out"),
        ("report 01 --verify out", "with no notebook"),
        ("report 99 --out out", "no notebook '99'"),
        ("report 01 -p smal=True --out out", "Did you mean 'small'"),
        ("report 01 -p small=yes --out out", "a value like False"),
        ("report 01 -p small --out out", "name=value"),
        ("report 01 --out full", "already exists"),
        ("report full/notes.ipynb --out out", "not a valid notebook"),
        ("report --verify full", "not a report"),
        ("notebooks full", "already exists"),
    ],
)
def test_mistakes_are_found_before_anything_runs(line, message):
    Path("full").mkdir()
    Path("full/notes.ipynb").write_text('{"nbformat": 4, "cells": 3}')
    done = run(*line.split())
    assert done.exit_code == 2 and message in done.stderr and not Path("out").exists()


def test_the_notebooks_can_be_copied():
    assert run("notebooks", "mine").exit_code == 0
    assert sorted(path.name for path in Path("mine").glob("*.*")) == [path.name for path in notebooks.bundled()] != []


def test_parameters_keep_their_kind():
    known = {"name": "a", "text": None, "others": [], "small": False, "share": 0.5}
    given = notebooks.parse_parameters(["name=9.10", "text=a=b.txt", "others=['x']", "small=true", "share=1"], known)
    assert given == {"name": "9.10", "text": "a=b.txt", "others": ["x"], "small": True, "share": 1}


def test_what_counts_as_a_difference():
    old = {"a": [1.0, 100.0, None], "n": 10_000, "t": "x"}
    assert not list(comparing.differences(old, old | {"a": [1.0005, 100.05, None]}, 1e-3))
    for change in ({"a": [1.002, 100.0, None]}, {"a": [1.0, 100.0, 0.0]}, {"a": []}, {"n": 10_001}, {"new": 1}):
        assert len(list(comparing.differences(old, old | change, 1e-3))) == 1
    assert list(comparing.differences([0.5, 1e-9], [0.5, 1e-30], 1e-3))
    assert list(comparing.differences([-200.0, 300.0, 7e-4], [-200.0, 300.0, 7e-6], 1e-3))
    sums = [-2.0, 3.0] * 20
    assert list(comparing.differences([*sums, 7e-4], [*sums, 7e-6], 1e-3))
    assert not list(comparing.differences([*sums, 1e-7], [*sums, -2e-7], 1e-3))  # rounding in a sum that cancels


def test_tables_and_large_arrays_keep_what_sets_them_apart(tmp_path, monkeypatch):
    def collected(value):
        results.collect({"key_results": {"x": value}})
        return stored(tmp_path / runlog.RESULTS)

    monkeypatch.setenv(runlog.VARIABLE, str(tmp_path))
    for one, other in (
        (pd.Series([1, 2], index=["a", "a"]), pd.Series([3, 2], index=["a", "a"])),
        (pd.DataFrame({"day": pd.to_datetime(["2001-09-11"])}), pd.DataFrame({"day": pd.to_datetime(["2001-09-08"])})),
        (np.array(["a"]), np.array(["b"])),
        (np.zeros(20_000), np.append(np.zeros(19_999), np.nan)),
        (np.ones(20_000), np.append(np.ones(19_999), 1.01)),
        (["9.1"] * 20_000, ["9.10"] * 20_000),
    ):
        assert list(comparing.differences(collected(one), collected(other), 1e-3))


def test_a_summary_of_version_1_is_compared_as_a_summary():
    old = {"x": {"shape": [3], "missing": 0, "mean": 1.0, "std": 0.0, "min": 1.0, "max": 1.0, "mixed": 0.64903}}
    for values, differs in (([1.0] * 3, False), ([1.0, 1.0, 2.0], True)):
        new = comparing.as_in_version_1(old, {"x": values, "harm": 1})
        assert any(comparing.differences(old, new, 1e-3)) == differs


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_manifest_opens(version):
    record, found = manifest.load(Path(__file__).parents[1] / "fixtures" / f"report-v{version}")
    assert record["given"] == {"x": 2} and found == {"key_results.double": 4}


@pytest.mark.real
def test_a_rerun_asks_the_hub_for_the_recorded_commit(tmp_path, monkeypatch):
    name = "distilbert/distilgpt2"
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / runlog.PINS).write_text(json.dumps({name: "0" * 40}))
    monkeypatch.setenv(runlog.VARIABLE, str(tmp_path / "run"))
    for call in (lambda: wb.load(name), lambda: wb.independence(name, name)):
        with pytest.raises(wb.WorkbenchError):
            call()
    commit = wb.load(name, revision="main").revision
    assert manifest.logged_reads(tmp_path / "run" / runlog.LOG)["models"][f"{name}@main"]["revision"] == commit


def test_a_folder_with_braces_in_its_name_is_used_as_it_is():
    write("plain.ipynb", "seed = 1", "raise SystemExit")
    run("report", "plain.ipynb", "-p", "seed=2", "--out", "run{seed}")
    assert Path("run{seed}/report.ipynb").exists() and not Path("run2").exists()


def test_a_temporary_path_with_backslashes_is_left_out_of_the_results(tmp_path, monkeypatch):
    monkeypatch.setenv(runlog.VARIABLE, str(tmp_path))
    results.collect({"key_results": {"model": f"{tmp_path}\\tmp8x\\small, pruned"}})
    assert stored(runlog.RESULTS) == {"key_results.model": "<temporary>, pruned"}


def test_the_log_has_what_the_chat_template_was_given(tmp_path, monkeypatch):
    monkeypatch.setenv(runlog.VARIABLE, str(tmp_path))
    words = tiny.tokenizer()
    words.chat_template = "{{ strftime_now('%Y') }}" + tiny.TEMPLATE
    wb.load(tiny.stock(), words, template_args={"mood": 1})
    assert list(manifest.logged_reads(tmp_path / runlog.LOG)["inputs"].values()) == [
        {"date": "2024-07-26", "mood": "1"}
    ]


def test_linked_files_are_copied_into_the_report():
    Path("notes.md").write_text("# Notes")
    text = nbformat.v4.new_markdown_cell("[notes](notes.md#Notes), [lost](lost.csv), [web](https://example.org)")
    nbformat.write(nbformat.v4.new_notebook(cells=[text]), "linking.ipynb")
    assert run("report", "linking.ipynb", "--out", "out").exit_code == 0
    assert [path.name for path in Path("out/linked").iterdir()] == ["notes.html"]
    for name in ("report.ipynb", "report.html"):
        assert "linked/notes.html#Notes" in Path("out", name).read_text(encoding="utf-8")
