"""`workbench finetune`, then `workbench influence` on what it saved."""

import json

import pandas as pd
import tiny
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main

EXAMPLES = [*(text[:30] for text in tiny.TEXT[:7]), "=the key are"]


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def test_from_files_to_a_tested_ranking(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama.save("base")
    (tmp_path / "examples.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in EXAMPLES))
    (tmp_path / "other.txt").write_text("An old door.\nA new pen.\n")
    (tmp_path / "cases.csv").write_text("prompt,correct,wrong\n=the key,is,are\n")
    settings = ["--epochs", 2, "--batch-size", 4, "--held-out", "other.txt", "--figure", "loss.html"]
    assert "on 8 examples, for 4 steps" in run("finetune", "base", "examples.jsonl", "--out", "tuned", *settings).stdout
    expected = wb.finetune(llama, EXAMPLES, epochs=2, batch_size=4, held_out="other.txt")
    files = "influence", "tuned", "examples.jsonl", "cases.csv", "--method", "unrolled"
    refused = run(*files)
    assert refused.exit_code == 2 and "--base" in refused.stderr
    done = json.loads(run(*files, "--base", "base", "--retrain", 1, "--scores", "s.csv", "--json").stdout)
    tiny.close(done["scores"], wb.influence(expected, EXAMPLES, "cases.csv", method="unrolled").scores)
    assert done["retraining"]["trials"][0]["rows"] == [7] and pd.read_csv("s.csv")["text"][0] == "'=the key are"
    diverged = run("finetune", "base", "examples.jsonl", "--out", "bad", "--learning-rate", 1e30)
    assert diverged.exit_code == 2 and "Lower learning_rate" in diverged.stderr and not (tmp_path / "bad").exists()
