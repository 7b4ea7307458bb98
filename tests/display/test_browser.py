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
from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect, sync_playwright

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PICTURES = os.environ.get("WORKBENCH_SCREENSHOTS")
CELL = f"""import workbench as wb
model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
wb.explore(model{"" if PICTURES else ', atlas=wb.atlas(model, wb.topics()["dates"][:4])'})"""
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
def lab(tmp_path):
    """The address of a notebook with one cell, on a server of our own."""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
    nbformat.write(notebook, tmp_path / "app.ipynb")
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

    for theme in ("Dark", "Light"):
        page.evaluate(f"jupyterapp.commands.execute('apputils:change-theme', {{theme: 'JupyterLab {theme}'}})")
        expect(page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {theme}")
        expect(page.locator("#jupyterlab-splash")).to_have_count(0)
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

    markup = "<script>window.ran = 1</script><img src=x onerror='window.ran = 1'> $x$"
    app.get_by_label("Prompt").fill(markup)
    click("Run")
    expect(app.locator(".wb-code")).to_contain_text(markup)
    expect(app.get_by_text("On this prompt")).to_contain_text(markup)
    assert app.locator("script, img").count() == 0 and page.evaluate("window.ran") is None
    app.get_by_label("Wrong").fill("")
    click("Run")
    expect(app.get_by_role("alert")).to_contain_text("The wrong answer is empty")
