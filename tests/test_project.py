"""Promises about the package as a whole: its imports, its manual and its notebooks."""

import ast
import inspect
import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import shrinking
import tiny

import workbench as wb
from workbench import commands, toolkit
from workbench.reports.notebooks import copy_notebooks
from workbench.studies.meanings.embedder import Embedder

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PAGES = [ROOT / "README.md", ROOT / "data" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
QUICK_PAGES = [ROOT / "docs" / f"{name}.md" for name in ("hooks", "repair")]


def test_the_package_and_its_command_start_without_torch():
    script = "import sys, workbench.cli; print({'torch', 'pandas', 'transformers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_the_api_page_is_that_of_the_docstrings():
    page = runpy.run_path(ROOT / "scripts" / "api_page.py")["make_page"]()
    assert (ROOT / "docs" / "api.md").read_text(encoding="utf-8") == page, "Run `make docs`."
    assert all(f"`wb.{name}" in page for name in wb.__all__)


@pytest.mark.parametrize("name", [name for name in wb.__all__ if name[0].isupper()])
def test_the_documented_attributes_exist(name):
    kind = getattr(wb, name)
    section = inspect.getdoc(kind).partition("Attributes:\n")[2]
    documented = {word for names in re.findall(r"(?m)^    (\S[^:]*):", section) for word in names.split(", ")}
    assigned = re.findall(r"self\.(\w+)[^=\n]*=", inspect.getsource(kind))
    assert {word for word in documented if word.isidentifier()} <= {*dir(kind), *assigned, *get_fields(kind)}


def get_fields(kind):
    return getattr(kind, "__dataclass_fields__", ())


def test_the_toolkit_is_documented_and_holds_only_what_studies_use():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    documented = set(re.findall(r"`(\w+)", page.partition("## The toolkit")[2].partition("\n## ")[0]))
    assert not {*toolkit.__all__, *commands.__all__} - documented
    used = set()
    for path in [*ROOT.glob("workbench/studies/*/*.py"), *ROOT.glob("workbench/explorer/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module == "workbench.toolkit":
                used.update(alias.name for alias in node.names)
    assert used == set(toolkit.__all__)


def test_the_hooks_need_nothing_of_models_cases_or_transformers():
    script = "import sys, workbench.hooks.hooks; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    packages = {name.split(".")[1] for name in loaded if name.startswith("workbench.")}
    assert packages == {"hooks", "support"} and "transformers" not in loaded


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
    if "from_scratch" not in path.stem:
        assert any(len(model["revision"] or "") == 40 for model in manifest["models"].values())
    assert json.loads((tmp_path / "out" / "results.json").read_text(encoding="utf-8"))
    assert 'id="figure-1"' in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")


@pytest.mark.real
def test_too_little_text_to_train_on_is_refused(tmp_path):
    (tmp_path / "few.txt").write_text("Just a few words.")
    command = [sys.executable, "-m", "workbench", "report", "10", "-p", "small=True", "-p", "text_file=few.txt"]
    result = subprocess.run([*command, "--out", "out"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode and re.search(r"few.txt has only \d+ tokens.*Give more text", result.stderr)


@pytest.mark.real
def test_the_wheel_holds_all_that_it_needs(tmp_path):
    site = tmp_path / "site"
    subprocess.run([sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target", site, ROOT], check=True)
    script = "import workbench as wb, workbench.cli as m; print(wb.data_path('')); m.main(['notebooks', 'mine'])"
    environment = os.environ | {"PYTHONPATH": str(site)}
    data = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert Path(data.splitlines()[0]) == site / "workbench" / "data" and (site / "workbench" / "py.typed").exists()
    for own, source in ((site / "workbench" / "data", ROOT / "data"), (tmp_path / "mine" / "docs", ROOT / "docs")):
        assert {path.name for path in own.rglob("*.*")} == {path.name for path in source.rglob("*.*")}
    assert {path.name for path in tmp_path.glob("mine/*.*")} == {path.name for path in NOTEBOOKS}
    assert (tmp_path / "mine" / "skills" / "workbench" / "SKILL.md").exists()
    check_links(*tmp_path.glob("mine/*.ipynb"), *tmp_path.glob("mine/*/*.md"), within=tmp_path / "mine")


@pytest.mark.real
def test_the_experiments_show_what_their_page_says():
    names = {}
    exec(examples(ROOT / "docs" / "experiments.md"), names)
    traced, plural = names["traced"], names["plural"]
    early, late = "blocks.2.hook_resid_post", "blocks.10.hook_resid_post"
    assert min(traced["Woods", early], traced["of", late]) > 0.4
    assert max(traced["Woods", late], traced["of", early], traced["the", early], traced["the", late]) < 0.2
    assert plural["trained"] >= 0.9 and max(plural["nothing"], plural["shuffled"]) <= 0.2


@pytest.mark.real
def test_the_model_follows_the_subject_as_the_page_on_hypotheses_says(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(examples(ROOT / "docs" / "hypotheses.md"), names)
    found = names["found"]
    assert found.best == "the subject" and found["the subject"].interchange > 0.8
    assert not found["the nearest noun"].predicts_answers


def examples(page):
    return "\n".join(re.findall(r"```py(?:thon)?\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL))


CHECKED_PAGES = ("experiments", "hypotheses")  # each has a test of what it shows
SLOW_PAGES = [page for page in PAGES if examples(page) and page not in QUICK_PAGES and page.stem not in CHECKED_PAGES]


@pytest.mark.real
@pytest.mark.parametrize("page", QUICK_PAGES, ids=lambda page: page.stem)
def test_the_manuals_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(examples(page), {})
    assert capsys.readouterr().out


@pytest.mark.parametrize(
    "page",
    SLOW_PAGES,
    ids=lambda page: page.stem,
)
def test_the_slow_examples_run_on_tiny_models(page, tmp_path, monkeypatch, capsys, embedder):
    """A folder takes the place of a hub model of the same name, and the default budgets are smaller."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(inspect.unwrap(wb.distill).__kwdefaults__, "tokens", 2048)
    monkeypatch.setitem(wb.search_suffix.__kwdefaults__, "steps", 5)
    monkeypatch.setattr("workbench.studies.pruning.calibration.TOKENS", 2048)
    monkeypatch.setattr("workbench.studies.meanings.embedder._loaded", lambda name: Embedder(str(embedder)))
    code, names = examples(page), {}
    for name in {*re.findall(r'"([\w-]+/[\w.-]+)"', code), "ours", "theirs"}:
        wb.load(shrinking.stock("granitemoe") if "granite" in name else tiny.stock(), tiny.tokenizer()).save(name)
    for name in set(re.findall(r'"([\w-]+\.txt)"', code)):
        Path(name).write_text("\n".join(tiny.OTHER_TEXT if "other" in name else tiny.TEXT), encoding="utf-8")
    with tiny.any_replies():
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
