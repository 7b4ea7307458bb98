import json

import pytest
import tiny
from click.testing import CliRunner

import workbench as wb
from workbench.cli.main import main


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, llama):
    monkeypatch.chdir(tmp_path)
    for name, model in {"a": llama, "b": wb.camouflage(llama), "c": tiny.build("gpt2", seed=1)}.items():
        model.save(name)
    (tmp_path / "book.txt").write_text(" ".join(tiny.TEXT[:3]), encoding="utf-8")


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_lineage_of_two_models_and_of_three(tmp_path):
    (found,) = json.loads(run("lineage a b --json --figure f.html --seed 2").stdout)["pairs"]
    assert (found["related"], found["test"], found["matches"]) == (True, "robust", [[0, 0], [1, 1], [2, 2]])
    assert "plotly" in (tmp_path / "f.html").read_text(encoding="utf-8")
    assert "no sign" in run("lineage a b --test weights --blocks same --sampled-neurons 0").stdout
    assert json.loads(run("lineage a b c --json").stdout)["groups"] == [["a", "b"], ["c"]]


def test_memorization_of_one_model_and_of_two(llama):
    found = json.loads(run("memorization a book.txt --top-k 0 --no-control --json").stdout)["models"]["a"]
    tiny.close(found["log_probs"], wb.extraction(llama, "book.txt", top_k=None).log_probs)
    assert found["control"] is None
    assert run("memorization a c book.txt --control book.txt").stdout.count("control") == 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lineage a", "at least two"),
        ("lineage a c --test permutation", "does not apply"),
        ("memorization a missing.txt", "Cannot read"),
        ("memorization a ./missing book.txt", "not a folder"),
        ("memorization a book.txt --control book.txt --no-control", "contradict"),
    ],
)
def test_a_mistake_is_one_message(line, message):
    done = run(line)
    assert done.exit_code == 2 and message in done.stderr and not done.stdout


def test_the_audits_take_a_dtype_and_a_device():
    line = "memorization a book.txt --top-k 0 --no-control --json --device cpu --dtype "
    full, half = (json.loads(run(line + each).stdout)["models"]["a"]["log_probs"] for each in ("float32", "bfloat16"))
    assert full != half and half == pytest.approx(full, rel=0.05)
    assert json.loads(run("lineage a b c --json --device cpu").stdout)["groups"] == [["a", "b"], ["c"]]
    assert "only hub models have revisions" in run("lineage a b --revision main").stderr
