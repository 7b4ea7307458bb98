"""The explorer, driven through its widgets. test_browser.py does the same in JupyterLab."""

import html
import json
import re
import sys

import ipywidgets
import numpy as np
import planted
import pytest
import tiny
from planted import CULPRIT

import workbench as wb
from workbench.explorer import panels
from workbench.explorer.exploration import TokenAttribution

CASE = wb.Case("<script>3 old things+", "a", "the")


def parts(widget):
    return [widget, *(part for child in getattr(widget, "children", ()) for part in parts(child))]


def named(app, start):
    return next(part for part in parts(app) if getattr(part, "description", "").startswith(start))


def page(app):
    return "".join(part.value for part in parts(app) if isinstance(part, ipywidgets.HTML))


@pytest.fixture
def faulty():
    model = planted.faulty()
    yield model
    assert not tiny.leftovers(model)


@pytest.fixture
def app(faulty, embedder):
    return wb.explore(faulty, CASE, atlas=wb.atlas(faulty, planted.passages("<b>+")), embedder=embedder)


def margin(model, scale, case=CASE):
    return f"<b>{wb.score(tiny.scaled_weights(model, [CULPRIT], scale), case).margins[0]:+.2f}</b>"


def test_every_family_opens_and_edits(model):
    app = wb.explore(model, tiny.CASES[0], atlas=wb.atlas(model, tiny.TEXT[0]))
    row = next(part for part in parts(app) if ".N" in getattr(part, "description", ""))
    row.click()
    named(app, "Ablate").click()
    expected = tiny.margins(tiny.scaled_weights(model, app.repair.neurons, 0), tiny.CASES[:1])[0]
    assert row.description and f"<b>{expected:+.2f}</b>" in page(app) and "Ready." in page(app)


def test_ablate_scale_and_undo(app, faulty):
    assert named(app, "Ablate").disabled and named(app, "Undo").disabled
    assert named(app, "L1.N7 ") is next(part for part in parts(app) if ".N" in getattr(part, "description", ""))
    named(app, "L1.N7 ").click()
    named(app, "Ablate").click()
    assert margin(faulty, 1) in page(app) and margin(faulty, 0) in page(app)
    named(app, "Factor").value = 0.25
    named(app, "Scale").click()
    assert margin(faulty, 0.25) in page(app) and app.repair.scales == [0.25]
    named(app, "Undo").click()
    assert margin(faulty, 0) in page(app) and app.repair.scales == [0]
    named(app, "Undo").click()
    named(app, "Undo").click()
    assert "alert" not in page(app)
    assert margin(faulty, 0) not in page(app) and not app.repair.neurons and named(app, "Undo").disabled


def test_edits_stay_for_a_new_prompt_and_the_code_reproduces_them(app, faulty, capsys):
    named(app, "L1.N7 ").click()
    named(app, "Ablate").click()
    named(app, "Prompt").value, named(app, "Use the chat").value, named(app, "Reply").value = "It's \"\\\n", True, "1+"
    named(app, "Run").click()
    assert app.case == wb.Case(wb.chat("It's \"\\\n", prefill="1+"), "a", "the")
    assert margin(faulty, 0, app.case) in page(app) and html.escape(app.code) in page(app)
    exec(app.code, {"model": faulty})
    assert f"mean margin {margin(faulty, 0, app.case)[3:-4]}" in capsys.readouterr().out


def test_labels_and_markup(app):
    named(app, "L1.N7 ").click()
    named(app, "Label").click()
    assert "Label: " in page(app) and "&lt;script&gt;" in page(app) and "<script" not in page(app)


def test_errors_show_in_the_widget_and_change_nothing(app, monkeypatch):
    named(app, "Wrong").value = "a"
    named(app, "Run").click()
    assert 'role="alert">The correct and wrong answers are identical' in page(app) and app.case == CASE
    named(app, "Wrong").value = CASE.wrong
    named(app, "L1.N7 ").click()
    assert "alert" not in page(app)
    named(app, "Factor").value = 1e39
    named(app, "Scale").click()
    assert "alert" in page(app) and not app.repair.neurons
    monkeypatch.setattr("workbench.explorer.exploration.attribute", lambda *args, **options: 1 / 0)
    named(app, "Ablate").click()
    assert "ZeroDivisionError" in page(app) and named(app, "Undo").disabled


def test_a_click_that_arrives_after_a_new_ranking_chooses_the_neuron_that_was_clicked(app):
    rows = [part for part in parts(app) if ".N" in getattr(part, "description", "")]
    second = rows[1].description.split()[0]
    rows[0].click()
    named(app, "Ablate").click()
    rows[1].click()
    assert f"Chosen: <b>{second}</b>" in page(app)


def test_every_action_measures_what_the_form_holds_without_a_trailing_space(app, faulty):
    named(app, "L1.N7 ").click()
    named(app, "Prompt").value = "5 more of+ "
    named(app, "Ablate").click()
    case = wb.Case("5 more of+", "a", "the")
    assert app.case == case and margin(faulty, 1, case) in page(app) and margin(faulty, 0, case) in page(app)


def test_one_edit_can_be_removed(app):
    first, second = [part for part in parts(app) if ".N" in getattr(part, "description", "")][:2]
    for row in (first, second):
        row.click()
        named(app, "Ablate").click()
    named(app, "Restore L1.N7").click()
    assert list(map(str, app.repair.neurons)) == second.description.split()[:1]


def test_progress_shows_in_the_widget(faulty, monkeypatch):
    app, shown = wb.explore(faulty, CASE), []
    atlas = wb.atlas(faulty, planted.passages("+"))

    def indexing(model):
        print("\rIndexing: 40%", end="", file=sys.stderr)
        shown.append(page(app))
        return atlas

    monkeypatch.setattr(wb, "atlas", indexing)
    named(app, "L1.N7 ").click()
    named(app, "Exemplars").click()
    assert "Indexing: 40%" in shown[0] and "wb-side" in page(app)


def test_edits_are_tested_on_a_file_of_cases(app, tmp_path):
    named(app, "Test edits").click()
    assert "Type the path of a file" in page(app)
    rows = [f"{case.prompt},{case.correct},{case.wrong},<i>{case.group}" for case in planted.cases()]
    (tmp_path / "c.csv").write_text("\n".join(["prompt,correct,wrong,group", *rows]))
    named(app, "L1.N7 ").click()
    named(app, "Ablate").click()
    named(app, "Cases").value = str(tmp_path / "c.csv")
    named(app, "Test edits").click()
    assert re.search(r"&lt;i&gt;plus</td>.*?>40<.*?>0\.0% .*?>100\.0% ", page(app)) and "<i>" not in page(app)
    named(app, "Undo").click()
    assert "your edits</th>" not in page(app)


def test_it_opens_on_the_deciding_pair_of_several_answers(faulty):
    case = wb.Case("3 old things+", "a", ["of", "the", "to"])
    app = wb.explore(faulty, case, cases=planted.cases())
    assert app.case.wrong == "the" and margin(faulty, 1, case) in page(app)
    named(app, "Test edits").click()
    assert ">50.0% " in page(app)


def test_a_neuron_can_be_ablated_before_there_is_an_atlas(faulty, monkeypatch):
    monkeypatch.setattr(wb, "atlas", None)
    app = wb.explore(faulty, CASE)
    named(app, "L1.N7 ").click()
    named(app, "Ablate").click()
    assert "On this prompt" in page(app) and margin(faulty, 0) in page(app) and "alert" not in page(app)


def test_a_warning_stays_and_a_failed_file_leaves_no_table(app, tmp_path):
    (tmp_path / "a.csv").write_text("prompt,correct,wrong\nLe café et la forêt +,a,the\n", "cp1252")
    named(app, "Cases").value = str(tmp_path / "a.csv")
    named(app, "Test edits").click()
    assert "wb-tested" in page(app) and "not UTF-8" in page(app)
    named(app, "Cases").value = str(tmp_path / "missing.csv")
    named(app, "Test edits").click()
    assert "wb-tested" not in page(app)


def test_a_click_from_the_browser_is_handled_once_with_the_fields_as_they_were(app):
    click_list = next(part for part in parts(app) if "wb-clicks" in part._dom_classes)
    click = {"id": 0.5, "button": named(app, "Run").model_id, "fields": {named(app, "Prompt").model_id: "5 more of+"}}
    click_list.value = json.dumps([click])
    assert app.case.prompt == "5 more of+"
    named(app, "Run").click()
    click_list.value = json.dumps([click, click])
    assert app.case == CASE


def test_the_map_gives_its_largest_cells_shades_of_their_own():
    values = np.full((10, 30), 0.01)
    values[0, :2] = 0.2, 1.9
    shown = panels.attribution_map(TokenAttribution(["a"] * 30, values, {}))
    assert len(set(re.findall(r'<td style="background:(#\w+)', shown))) == 3


@pytest.mark.real
def test_it_measures_at_the_answer_in_the_reply_or_at_a_clicked_word():
    model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    question = "What number comes just before 29?"
    app = wb.explore(model, wb.Case(wb.chat(question), "28", "30"))
    assert app.case == wb.Case(wb.chat(question, prefill="The number that comes just before 29 is"), "28", "30")
    assert "Measuring at the answer in the reply" in page(app)
    assert f"<b>{wb.score(model, app.case).margins[0]:+.2f}</b>" in page(app)

    named(app, "29").click()
    clicked = wb.Case(wb.chat(question, prefill="The number that comes just before"), "28", "29")
    assert app.case == clicked
    next(part for part in parts(app) if ".N" in getattr(part, "description", "")).click()
    named(app, "Ablate").click()
    assert app.case == clicked and app.repair.neurons
    named(app, "Prompt").value = "What number comes just before 12?"
    named(app, "30").click()
    assert "an earlier prompt" in page(app) and app.case == clicked
