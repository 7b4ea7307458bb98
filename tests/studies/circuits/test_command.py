import json

import pandas as pd
import planted
from click.testing import CliRunner

import workbench as wb
from workbench.cli import main


def test_from_a_file_to_a_circuit_with_its_graph(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    planted.faulty().save("model")
    pd.DataFrame(map(vars, planted.pairs()))[["prompt", "correct", "wrong", "counterfactual"]].to_csv(
        "c.csv", index=False
    )
    command = ["circuit", "model", "c.csv", "--units", "neurons", "--size", "2", "--steps", "2", "--explain", "--json"]
    files = ["--out", "c.json", "--graph", "graph.html", "--export", "viewer.json", "--figure", "figure.html"]
    found = json.loads(CliRunner().invoke(main, command + files, catch_exceptions=False).stdout)
    assert wb.Circuit.load("c.json").faithfulness == found["faithfulness"] > 0.9
    assert len(found["explanations"]["entries"]) == 2 and "L1.N7" in (tmp_path / "graph.html").read_text("utf-8")
    assert json.loads((tmp_path / "viewer.json").read_text())["links"]
    again = CliRunner().invoke(main, command + files)
    assert again.exit_code == 2 and "exists" in again.stderr
