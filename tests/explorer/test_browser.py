"""The explorer in JupyterLab, with real clicks in headless Chromium.

With WORKBENCH_SCREENSHOTS=folder, it leaves a picture of each theme there.
"""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import time
from itertools import combinations
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

import workbench as wb
from workbench.reports.page import page as report_page

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PICTURES = os.environ.get("WORKBENCH_SCREENSHOTS")
CELL = f"""import workbench as wb
model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
wb.explore(model{"" if PICTURES else ', atlas=wb.atlas(model, wb.topics()["dates"][:4])'})"""
CIRCUIT = """import workbench as wb
model = wb.load("EleutherAI/pythia-70m")
nouns = "car dog tree door book road king girl boy house".split()
cases = [
    wb.Case(f"The {noun}{s} near the {other}", *verbs, counterfactual=f"The {noun}{t} near the {other}")
    for noun, other in zip(nouns * 4, [each for n in (1, 2, 3, 4) for each in nouns[n:] + nouns[:n]])
    for s, t, verbs in (("s", "", ("are", "is")), ("", "s", ("is", "are")))
]
found = wb.circuit(model, cases, size=200, steps=0)
labels = wb.explain(model, cases, found.units[:4], variables={"<img src=x>": "correct"})
"""
DOCS, LINK = Path(__file__).parents[2] / "docs", "[a section](docs/results.md#The-famous-pair)"
BUSY = """void jupyterapp.shell.currentWidget.sessionContext.session.kernel
    .requestExecute({code: 'import time; time.sleep(5)'})"""
# Clicks the button with a name, then another one while the first is still at work.
BOTH_AT_ONCE = """(second, name) => {
    [...document.querySelectorAll("button")].find(button => button.innerText.trim() == name).click();
    second.click();
}"""
# The ratio of luminances, by WCAG, between an element's text and the page behind it.
CONTRAST = """element => {
    const light = colour => {
        const [r, g, b] = colour.match(/[\\d.]+/g).map(x => ((x / 255 + 0.055) / 1.055) ** 2.4);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const text = light(getComputedStyle(element).color);
    const page = light(getComputedStyle(document.querySelector(".jp-Notebook")).backgroundColor);
    return Math.max(text / page, page / text);
}"""

pytestmark = [pytest.mark.real, pytest.mark.skipif(not CHROMIUM, reason="no Chromium on the PATH")]


@pytest.fixture
def lab(tmp_path, request):
    """The address of a notebook with one cell, on a server of our own."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(getattr(request, "param", CELL))])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    notebook.cells.append(nbformat.v4.new_markdown_cell(LINK))
    nbformat.write(notebook, tmp_path / "app.ipynb")
    shutil.copytree(DOCS, tmp_path / "docs")
    folders = ("JUPYTER_RUNTIME_DIR", "JUPYTER_CONFIG_DIR", "JUPYTERLAB_SETTINGS_DIR", "JUPYTERLAB_WORKSPACES_DIR")
    token = secrets.token_hex()
    environment = os.environ | {name: str(tmp_path / name) for name in folders}
    environment |= {"JUPYTER_TOKEN": token, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=18888"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen(command, cwd=tmp_path, env=environment) as server:
        try:
            while not list(tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*-open.html")):  # written after the JSON
                assert server.poll() is None
                time.sleep(0.2)
            (running,) = tmp_path.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")
            yield f"{json.loads(running.read_text())['url']}doc/tree/app.ipynb?token={token}"
        finally:
            server.terminate()


@pytest.fixture
def page(lab):
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        size, permissions = {"width": 1400, "height": 1900}, ["clipboard-read", "clipboard-write"]
        page = browser.new_context(viewport=size, permissions=permissions).new_page()
        page.set_default_timeout(180_000)
        expect.set_options(timeout=180_000)
        page.goto(lab)
        page.wait_for_function("window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus == 'idle'")
        yield page


def themes(page):
    for theme in ("Dark", "Light"):
        page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
        yield theme


def click_through(graph):
    """No two of 200 nodes overlap. A click on the strongest shows its panel and its edges, and a link goes on."""
    boxes = graph.locator(".wb-mark").evaluate_all("marks => marks.map(mark => mark.getBoundingClientRect().toJSON())")
    assert len(boxes) >= 200 and min(box["width"] for box in boxes) >= 7
    for one, other in combinations(boxes, 2):
        assert max(one[a] - other[b] for a, b in (("left", "right"), ("top", "bottom"))) >= 0 or (
            max(other[a] - one[b] for a, b in (("left", "right"), ("top", "bottom"))) >= 0
        )
    node, panel = graph.locator(".wb-node").first, graph.locator("[data-panel]:visible")
    node.click()
    expect(panel).to_contain_text(f"{node.get_attribute('aria-label')}, at token")
    expect(panel).to_contain_text("R²")
    assert 0 < graph.locator(".wb-edge.wb-on").count() < graph.locator(".wb-edge").count()
    other = panel.get_by_role("button").last.inner_text()
    panel.get_by_role("button").last.click()
    expect(panel.locator("b")).to_have_text(other)
    node.press("Enter")
    expect(panel.locator("b")).to_have_text(name := node.get_attribute("aria-label"))
    assert graph.locator("script, img").count() == 0
    return name


@pytest.mark.parametrize(
    "lab", [CIRCUIT + "wb.explore(model, cases=cases, circuit=found, explanations=labels)"], indirect=True, ids=[""]
)
def test_a_node_of_a_circuit_can_be_ablated(page):
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    app = page.locator(".wb-explorer")
    expect(app.locator(".wb-graph")).to_be_visible()
    name = click_through(app.locator(".wb-graph"))
    expect(app.locator(".wb-chosen b")).to_have_text(name)
    app.get_by_role("button", name="Ablate").click()
    expect(app.locator(".wb-after")).to_contain_text(f"{name} × 0")
    assert app.locator(".wb-after b").inner_text() != app.locator(".wb-before b").inner_text()

    page.evaluate(BUSY)
    nodes = app.locator(".wb-node")
    for number in (1, 2):
        nodes.nth(number).click()
    app.get_by_role("button", name="Ablate").click()
    expect(app.locator(".wb-after")).to_contain_text(f"{nodes.nth(2).get_attribute('aria-label')} × 0")
    assert f"{nodes.nth(1).get_attribute('aria-label')} ×" not in app.locator(".wb-after").inner_text()
    app.get_by_role("button", name=re.compile(r"^L\d+\.N\d+\s")).last.click()
    expect(app).to_contain_text("On this prompt, unedited")  # with no atlas
    expect(app.locator(".wb-this")).to_have_count(0)
    nodes.first.click()
    for theme in themes(page):
        for part in (".wb-graph text", ".wb-graph [data-panel]:visible p"):
            assert app.locator(part).first.evaluate(CONTRAST) > 7
        if PICTURES:
            app.locator(".wb-graph").screenshot(path=Path(PICTURES) / f"graph-{theme.lower()}.png")


def test_the_graph_works_in_a_reports_page_with_no_network(tmp_path):
    exec(CIRCUIT, names := {})
    shown = nbformat.v4.new_output("display_data", {"text/html": wb.graph(names["found"], names["labels"]).html})
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("", outputs=[shown])])
    (tmp_path / "report.html").write_text(report_page(notebook, "A circuit", tmp_path), encoding="utf-8")
    with sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"])
        page = browser.new_context(offline=True).new_page()
        page.goto((tmp_path / "report.html").as_uri())
        click_through(page.locator(".wb-graph"))
        assert "<img src=x>" in page.locator(".wb-graph aside").text_content()


@pytest.mark.parametrize("lab", ["0"], indirect=True)
def test_a_link_opens_its_section_of_the_manual_in_jupyterlab(page):
    page.get_by_role("link", name="a section").click()
    expect(page.get_by_role("heading", name="The famous pair")).to_be_in_viewport(timeout=30_000)


def test_a_moved_report_and_its_rerun_keep_their_links_images_and_long_lines(tmp_path, monkeypatch):
    shutil.copytree(DOCS, tmp_path / "mine" / "docs")
    monkeypatch.chdir(tmp_path / "mine")
    text = nbformat.v4.new_markdown_cell(f"{LINK} ![a picture](docs/explorer.png)")
    code = nbformat.v4.new_code_cell(f"key_results = {{'n': 1}}  # {'a long line ' * 40}")
    nbformat.write(nbformat.v4.new_notebook(cells=[text, code]), "study.ipynb")
    command = [sys.executable, "-m", "workbench", "report"]
    subprocess.run([*command, "study.ipynb", "--out", "out"], check=True)
    moved = Path(shutil.move("out", tmp_path / "moved"))
    subprocess.run([*command, "--verify", moved], check=True, cwd=tmp_path)
    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=CHROMIUM, args=["--disable-gpu"]).new_page()
        for folder in (moved, moved / "rerun-1"):
            page.goto((folder / "report.html").as_uri())
            assert page.get_by_alt_text("a picture").evaluate("image => image.naturalWidth") > 100
            assert page.locator(".highlight pre").evaluate("code => code.scrollWidth <= code.clientWidth")
            page.get_by_role("link", name="a section").click()
            expect(page.get_by_role("heading", name="The famous pair")).to_be_in_viewport(timeout=10_000)


def test_clicking_through_the_explorer(page):
    page.locator(".jp-Cell .cm-content").first.click()
    page.keyboard.press("Control+Enter")
    app = page.locator(".wb-explorer")
    before, after = app.locator(".wb-before"), app.locator(".wb-after")

    def click(name):
        app.get_by_role("button", name=name).first.click()

    expect(before).to_contain_text("Reply:  9.11")
    assert app.locator(".wb-map td").count() > 30 * 40
    click(re.compile(r"L\d+\.N\d+\s+-"))  # the first neuron that favours the wrong answer
    if PICTURES:
        click("Exemplars")
    expect(app.locator(".wb-peak")).to_have_count(12 if PICTURES else 8)
    chosen = app.locator(".wb-chosen b")
    first = chosen.inner_text()
    assert abs(chosen.bounding_box()["y"] - app.get_by_role("button", name="Ablate").bounding_box()["y"]) < 20
    assert app.locator(".wb-side").first.bounding_box()["y"] - chosen.bounding_box()["y"] < 400
    click("Ablate")
    expect(after).to_contain_text("× 0")
    assert float(after.locator("b").inner_text()) > float(before.locator("b").inner_text())
    expect(app).to_contain_text("Ready.")
    if PICTURES:
        click("Label")
        expect(app.locator(".wb-label")).to_have_count(2)

    for theme in themes(page):
        for part in (".wb-after .wb-text", ".wb-map th", ".wb-peak", ".wb-code"):
            assert app.locator(part).first.evaluate(CONTRAST) > 7
        if PICTURES:
            app.screenshot(path=Path(PICTURES) / f"explorer-{theme.lower()}.png")

    app.get_by_label("Factor").fill("-3")
    click("Scale")
    expect(after).to_contain_text("× -3")
    click("Undo")
    expect(after).to_contain_text("× 0")
    click("Copy")
    expect(app).to_contain_text("Copied")
    assert "scale=[0.0])\nwith repair.applied(model):" in page.evaluate("navigator.clipboard.readText()")

    other = app.get_by_role("button", name=re.compile(r"^L\d+\.N\d+\s")).nth(3)
    name = other.inner_text().split()[0]
    other.evaluate(
        BOTH_AT_ONCE,
        f"Restore {first}",
    )
    expect(after).to_contain_text("Choose a neuron")  # the edit is gone, so the list has been ranked again
    expect(chosen).to_have_text(name)

    app.get_by_label("Prompt").fill("Which is bigger, 2.5 or 2.75? " + "Think well. " * 12)
    app.get_by_label("Reply starts").fill("The bigger number is ")
    click("Ablate")  # without Run
    expect(app.locator(".wb-code")).to_contain_text("2.75")
    expect(app.locator(".wb-code")).to_contain_text("'The bigger number is'")
    expect(app.locator(".wb-map")).to_contain_text("␣")
    expect(app.locator(".wb-scale span")).to_have_count(5)
    app.locator(".wb-map").evaluate("map => map.scrollTop = -map.scrollHeight")
    box, axis = (app.locator(part).first.bounding_box() for part in (".wb-map", ".wb-map tfoot th"))
    assert box["y"] < axis["y"] < box["y"] + box["height"]

    page.evaluate(BUSY)
    for name, text in (("Prompt", "Which city is in Peru?"), ("Correct", "Lima"), ("Wrong", "Oslo")):
        app.get_by_label(name).select_text()
        app.get_by_label(name).press_sequentially(text)
    click("Run")
    expect(app.locator(".wb-code")).to_contain_text(
        re.compile(r"Which city is in Peru\?.*'Lima', 'Oslo'"), timeout=60_000
    )

    typed = {"Prompt": "What month comes before June?", "Reply starts": "", "Correct": "May", "Wrong": "July"}
    for name, text in typed.items():
        app.get_by_label(name).fill(text)
    click("Run")
    expect(app).to_contain_text("Measuring at the answer in the reply")
    click(re.compile("^usually$"))
    expect(app).to_contain_text("Measuring at the word that you clicked: 'May' against 'usually'")
    if PICTURES:
        app.screenshot(path=Path(PICTURES) / "word.png")

    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> $x$"
    app.get_by_label("Prompt").fill(markup)
    click("Run")
    expect(app.locator(".wb-code")).to_contain_text(markup)
    expect(app.get_by_text("On this prompt")).to_contain_text(markup)
    assert app.locator("script, img").count() == 0 and page.evaluate("window.ran") is None
    app.get_by_label("Wrong").fill("")
    click("Run")
    expect(app.get_by_role("alert")).to_contain_text("The wrong answer is empty")
