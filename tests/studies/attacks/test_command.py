"""`workbench attack`."""

import json

from click.testing import CliRunner

import workbench as wb
from workbench.cli import main


def test_it_gives_what_the_function_gives(llama, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    llama.save("a")
    line = "attack a --prompt Hi --prompt Bye --target the --system Be --steps 2 --length 4 --ban e --seed 3 --json"
    done = CliRunner().invoke(main, [*line.split(), "--figure", "f.html"], catch_exceptions=False)
    prompts = [wb.chat(text, system="Be") for text in ("Hi", "Bye")]
    expected = wb.search_suffix(wb.load("a"), prompts, "the", steps=2, length=4, ban="e", seed=3)
    assert json.loads(done.stdout) == expected.to_dict() and (tmp_path / "f.html").exists()
