import json
import re
import subprocess
import sys

import pandas as pd
import planted
import pytest
import tiny
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = planted.faulty()
    model.hf.save_pretrained("model")
    model.tokenizer.save_pretrained("model")
    rows = [(case.prompt, case.correct, case.wrong, case.group) for case in planted.cases()]
    pd.DataFrame(rows, columns=["prompt", "correct", "wrong", "group"]).to_csv("cases.csv", index=False)


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_score_prints_only_json_on_standard_output():
    output = subprocess.check_output([sys.executable, "-m", "workbench", "score", "model", "cases.csv", "--json"])
    tiny.close(json.loads(output)["margins"], wb.score(planted.faulty(), planted.cases()).margins, 0.05)


def test_diagnose_saves_bakes_and_draws(tmp_path):
    done = run("diagnose model cases.csv --json --save r.json --bake fixed --figure f.html --seed 3")
    assert json.loads(done.stdout)["verdict"] == "repaired"
    assert "accepted" in done.stderr
    assert run("score model cases.csv").stdout.startswith("50.0%")
    assert run("score model cases.csv --repair r.json").stdout.startswith("100.0%")
    assert run("score fixed cases.csv").stdout.startswith("100.0%")
    assert run("score model cases.csv --column correct=wrong --column wrong=correct --repair r.json").stdout.startswith(
        "0.0%"
    )
    saved = (tmp_path / "r.json").read_text()
    assert "no repair" in run("diagnose fixed cases.csv --save r.json --overwrite --bake again").stderr
    assert (tmp_path / "r.json").read_text() == saved and not (tmp_path / "again").exists()
    page = (tmp_path / "f.html").read_text(encoding="utf-8")
    assert len(page) > 1e6 and not re.search(r"<script[^>]* src=", page[:5000])  # plotly is inside it


def test_prune_then_distill(tmp_path):
    (tmp_path / "text.txt").write_text("\n".join(tiny.TEXT[:12]), encoding="utf-8")
    pruned = run(
        "prune model --mlp 0.5 --sparsity 2:4 --calibration text.txt --compare-text text.txt --out small --json"
    )
    sizes = [row["parameters"] for row in json.loads(pruned.stdout)["comparison"]["models"].values()]
    assert sizes[0] > sizes[1] == wb.load("small").n_parameters
    line = "distill small model --text text.txt --tokens 256 --batch-tokens 64 --checkpoint run"
    done = run(f"{line} --out healed --compare-text text.txt --cases cases.csv --figure f.html")
    assert "Distilled from model on 256 tokens" in done.stdout and "accuracy" in done.stdout
    assert [step["step"] for step in wb.load("healed").history] == ["pruned", "sparsified", "distilled"]
    assert "Resuming from step 4" in run(f"{line} --out again --no-compare").stderr
    assert (tmp_path / "f.html").exists()


def test_the_commands_take_several_named_texts(tmp_path):
    for name, passages in (("prose", tiny.TEXT[:12]), ("more", tiny.TEXT[12:24]), ("other", tiny.OTHER_TEXT[:3])):
        (tmp_path / f"{name}.txt").write_text("\n".join(passages), encoding="utf-8")
    done = run(
        "distill model model --text prose.txt --text b=more.txt --domain-weights prose=3,b=1 --optimizer sophia "
        "--tokens 128 --compare-text other.txt --compare-text seen=more.txt --out healed --json"
    )
    found = json.loads(done.stdout)
    assert found["steps"][0]["domain_weights"] == {"prose": 0.75, "b": 0.25}
    assert list(found["comparison"]["texts"]["distilled"]) == ["other", "seen"]
    assert found["comparison"]["overlaps"] == [["distilled", "seen"]]


@pytest.mark.parametrize(("flags", "written"), [("", True), ("--checkpoint run", False)])
def test_ctrl_c_in_distill_saves_the_best_state_unless_the_run_can_resume(tmp_path, monkeypatch, flags, written):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("workbench.training.trainer.Trainer.step", interrupt)
    assert run(f"distill model model --out healed {flags}").exit_code == 130
    assert (tmp_path / "healed").exists() == written


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score model absent.csv", "Cannot read absent.csv"),
        ("score ./absent cases.csv", "not a folder"),
        ("score model cases.csv --column prompt", "FIELD=NAME"),
        ("score model cases.csv --column promt=x", "Did you mean 'prompt'"),
        ("score model cases.csv --figure f.png", "f.html"),
        ("score model cases.csv --repair cases.csv", "not valid JSON"),
        ("diagnose ./absent cases.csv --save cases.csv", "already exists"),  # before the model is touched
        ("diagnose ./absent cases.csv --save cases.csv --overwrite", "is an input"),
        ("diagnose ./absent cases.csv --bake model", "already exists"),
        ("prune ./absent --mlp 0.5 --sparsity-method wanda --out new", "does nothing without --sparsity"),
        ("prune ./absent --sparsity 0.5 --no-refit --out new", "does nothing with --sparsity alone"),
        ("distill a b --compare-text cases.csv --no-compare --out new", "does nothing with --no-compare"),
        ("diagnose ./absent cases.csv --bake new --save new/r.json", "inside the other"),
        ("diagnose ./absent cases.csv --column related=group", "Too few cases"),
        ("prune ./absent --out new --mlp 0.5 --compare-text a=x --compare-text a=y", "Two texts are named 'a'"),
        ("prune ./absent --out new", "Say how much"),
        ("prune ./absent --out new --mlp 25", "give 0.25"),
        ("prune ./absent --out new --sparsity half", "'2:4'"),
        ("prune ./absent --out new --mlp 0.5 --calibration absent.txt", "Cannot read 'absent.txt'"),
        ("prune ./absent --out model --mlp 0.5", "already exists"),
        ("prune model --out ./model/ --mlp 0.5", "source model"),
        ("distill ./absent ./absent --out new --checkpoint new/run", "inside the other"),
    ],
)
def test_a_mistake_is_one_message_and_status_2(line, message):
    done = run(line)
    assert (done.exit_code, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_evaluate_writes_its_replies_and_reads_a_file_with_no_header(tmp_path):
    (tmp_path / "q.csv").write_text("Which?,tin,zinc,B\nAnd now?,lead,gold,A\n")
    columns = "--no-header --column prompt=0 --column options=1 --column options=2 --column correct=3"
    done = run(f"evaluate model q.csv {columns} --samples 3 --seed 1 --replies r.csv --figure f.html --json")
    cases = [wb.Case("Which?", "B", options=["tin", "zinc"]), wb.Case("And now?", "A", options=["lead", "gold"])]
    assert json.loads(done.stdout)["texts"] == wb.evaluate(wb.load("model"), cases, 3, seed=1).replies
    assert len(pd.read_csv(tmp_path / "r.csv")) == 6 and (tmp_path / "f.html").exists()
    assert "already exists" in run(f"evaluate model q.csv {columns} --replies r.csv").stderr


def test_diagnose_with_cases_to_keep_and_rivals(tmp_path, monkeypatch):
    monkeypatch.setitem(wb.compare_rivals.__wrapped__.__kwdefaults__, "steps", 1)
    (tmp_path / "k.csv").write_text("prompt,correct,wrong\n" + "".join(f"Box {n}=,the,a\n" for n in range(12)))
    found = json.loads(
        run("diagnose model cases.csv --keep k.csv --scale 0 --scale 2 --rivals --json --figure f.html").stdout
    )
    assert found["checks"][1]["passed"] and len(found["rivals"]["methods"]) == 6
    assert "The repair and its rivals" in (tmp_path / "f.html").read_text(encoding="utf-8")
