"""`workbench memorization`."""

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
    tiny.build("gpt2", seed=1).save("c")
    (tmp_path / "book.txt").write_text(" ".join(tiny.TEXT[:3]), encoding="utf-8")


def run(line):
    return CliRunner().invoke(main, line.split(), catch_exceptions=False)


def test_memorization_of_one_model_and_of_two(llama):
    found = json.loads(run("memorization a book.txt --top-k 0 --no-control --json").stdout)["models"]["a"]
    tiny.close(found["log_probs"], wb.extraction(llama, "book.txt", top_k=None).log_probs)
    assert found["control"] is None
    assert run("memorization a c book.txt --control book.txt").stdout.count("control") == 2


def test_a_model_can_be_given_by_its_absolute_path(tmp_path):
    done = CliRunner().invoke(main, ["memorization", str(tmp_path / "a"), "book.txt", "--no-control"])
    assert done.exit_code == 0 and done.stdout.startswith("Extraction from a ")


def test_it_takes_a_dtype_and_a_device():
    line = "memorization a book.txt --top-k 0 --no-control --json --device cpu --dtype "
    full, half = (json.loads(run(line + each).stdout)["models"]["a"]["log_probs"] for each in ("float32", "bfloat16"))
    assert full != half and half == pytest.approx(full, rel=0.05)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("memorization a missing.txt", "Cannot read"),
        ("memorization a ./missing book.txt", "not a folder"),
        ("memorization a book.txt --control book.txt --no-control", "contradict"),
    ],
)
def test_a_mistake_is_one_message(line, message):
    done = run(line)
    assert done.exit_code == 2 and message in done.stderr and not done.stdout
