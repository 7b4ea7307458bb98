"""Promises about the package as a whole: its imports, its manual and its notebooks."""

import inspect
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import shrinking
import tiny

import workbench as wb
from workbench.meanings.embedder import Embedder
from workbench.reports.notebooks import copy_notebooks

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = [ROOT / "docs" / f"{name}.md" for name in ("hooks", "attribution", "diagnosis")]


def test_the_package_and_its_command_start_without_torch():
    script = "import sys, workbench.cli.main; print({'torch', 'pandas', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_every_public_name_loads_and_is_in_the_manual():
    manual = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    for name in wb.__all__:
        assert getattr(wb, name).__doc__
        assert re.search(rf"`(wb\.)?{name}\b", manual), name


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_committed_notebook_is_executed_and_clean(path):
    text = path.read_text(encoding="utf-8")
    notebook = json.loads(text)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert len(text) < 1.5e6 and "jupyter.widget" not in text
    assert not re.search(r"site-packages|/(home|root|Users|tmp)/|it/s|Warning", re.sub(r'"image/png": ".*"', "", text))
    for cell in cells:
        assert all(output["output_type"] != "error" for output in cell["outputs"])
        if "wb.plot" in "".join(cell["source"]):
            assert any("image/png" in output.get("data", {}) for output in cell["outputs"])


@pytest.mark.real
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_at_its_small_setting(path, tmp_path):
    command = [sys.executable, "-m", "workbench", "report", path.stem, "-p", "small=True", "--out", "out", "--json"]
    manifest = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert any(len(model["revision"] or "") == 40 for model in manifest["models"].values())
    assert json.loads((tmp_path / "out" / "results.json").read_text(encoding="utf-8"))
    assert 'id="figure-1"' in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.real
def test_the_wheel_holds_all_that_it_needs(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, ROOT], check=True)
    script = "import workbench as wb, workbench.cli.main as m; print(wb.data_path('')); m.main(['notebooks', 'mine'])"
    environment = os.environ | {"PYTHONPATH": str(site)}
    data = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert Path(data.splitlines()[0]) == site / "workbench" / "data" and (site / "workbench" / "py.typed").exists()
    for own, source in ((site / "workbench" / "data", ROOT / "data"), (tmp_path / "mine" / "docs", ROOT / "docs")):
        assert {path.name for path in own.rglob("*.*")} == {path.name for path in source.rglob("*.*")}
    assert {path.name for path in tmp_path.glob("mine/*.*")} == {path.name for path in NOTEBOOKS}
    check_links(*tmp_path.glob("mine/*.ipynb"), *tmp_path.glob("mine/*/*.md"), within=tmp_path / "mine")


def examples(page):
    return "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


@pytest.mark.real
@pytest.mark.parametrize("page", QUICK_PAGES, ids=lambda page: page.stem)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page) and page not in QUICK_PAGES], ids=lambda page: page.stem
)
def test_the_slow_examples_run_on_tiny_models(page, tmp_path, monkeypatch, capsys, embedder):
    """A folder takes the place of a hub model of the same name, and the default budgets are smaller."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(inspect.unwrap(wb.distill).__kwdefaults__, "tokens", 2048)
    monkeypatch.setitem(wb.search_suffix.__kwdefaults__, "steps", 5)
    monkeypatch.setattr("workbench.pruning.calibration.TOKENS", 2048)
    monkeypatch.setattr("workbench.meanings.embedder._loaded", lambda name: Embedder(str(embedder)))
    code, names = examples(page), {}
    for name in {*re.findall(r'"([\w-]+/[\w.-]+)"', code), "ours", "theirs"}:
        wb.load(shrinking.stock("granitemoe") if "granite" in name else tiny.stock(), tiny.tokenizer()).save(name)
    for name in set(re.findall(r'"([\w-]+\.txt)"', code)):
        Path(name).write_text("\n".join(tiny.OTHER_TEXT if "other" in name else tiny.TEXT), encoding="utf-8")
    exec(code, names)
    assert capsys.readouterr().out or "explorer" in names


def check_links(*pages, within):
    """Every relative link leads to a file inside the folder that Jupyter serves, and to a heading that it has."""
    for page in pages:
        text = page.read_text(encoding="utf-8")
        if page.suffix == ".ipynb":
            cells = json.loads(text)["cells"]
            text = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "markdown")
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
            path = (page.parent / target if target else page).resolve()
            assert path.exists() and path.is_relative_to(within.resolve()), f"{page.name}: {target}"
            if anchor:
                titles = re.findall(r"(?m)^#+ (.*)", path.read_text(encoding="utf-8"))
                # JupyterLab keeps a heading's capitals and punctuation. GitHub ignores the first, and drops the second.
                assert anchor in [title.replace(" ", "-") for title in titles] and re.fullmatch(r"[\w-]+", anchor)


@pytest.mark.parametrize("page", [*PAGES, *NOTEBOOKS], ids=lambda page: str(page.relative_to(ROOT)))
def test_the_links_lead_somewhere(page):
    check_links(page, within=ROOT)


def test_the_links_of_copied_notebooks_and_their_manual_lead_somewhere(tmp_path):
    copied = copy_notebooks(tmp_path / "mine")
    assert "](docs/README.md)" in copied[0].read_text(encoding="utf-8")
    check_links(*copied, *tmp_path.glob("mine/*/*.md"), within=tmp_path / "mine")


@pytest.mark.real
def test_the_tour_takes_a_plain_file_of_cases(tmp_path):
    rows = [
        f"Room {n} has {word},{right},{wrong}"
        for n in range(15)
        for word, right, wrong in (("one", "bed", "beds"), ("two", "beds", "bed"))
    ]
    (tmp_path / "mine.csv").write_text("\n".join(["prompt,correct,wrong", *rows]))
    command = [sys.executable, "-m", "workbench", "report", "01", "-p", "small=True", "-p", "cases_file=mine.csv"]
    subprocess.run([*command, "--out", "out"], cwd=tmp_path, check=True)
    assert "Room 1" in (tmp_path / "out" / "results.json").read_text(encoding="utf-8")
