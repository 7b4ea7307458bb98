"""`workbench lineage`."""

import json

import pytest
import tiny
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch, llama):
    monkeypatch.chdir(tmp_path)
    llama.save("a")
    wb.camouflage(llama).save("b")
    tiny.build("gpt2", seed=1).save("c")


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_lineage_of_two_models_and_of_three(tmp_path):
    (found,) = json.loads(run("lineage a b --json --figure f.html --seed 2").stdout)["pairs"]
    assert (found["related"], found["test"], found["matches"]) == (True, "robust", [[0, 0], [1, 1], [2, 2]])
    assert "plotly" in (tmp_path / "f.html").read_text(encoding="utf-8")
    assert "no sign" in run("lineage a b --test weights --blocks same --sampled-neurons 0").stdout
    assert json.loads(run("lineage a b c --json").stdout)["groups"] == [["a", "b"], ["c"]]


def test_it_takes_a_models_options():
    assert json.loads(run("lineage a b c --json --device cpu").stdout)["groups"] == [["a", "b"], ["c"]]
    assert "only hub models have revisions" in run("lineage a b --revision main").stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lineage a", "at least two"),
        ("lineage a c --test permutation", "does not apply"),
    ],
)
def test_a_mistake_is_one_message(line, message):
    done = run(line)
    assert done.exit_code == 2 and message in done.stderr and not done.stdout
