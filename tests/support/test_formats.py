"""Whatever is saved comes back whole. Each format's tests open its fixtures."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path

import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.reports import manifest
from workbench.studies.attacks.checkpoints import SearchCheckpoint, Step
from workbench.studies.attacks.objective import Scored
from workbench.studies.pruning import distillation
from workbench.training.checkpoints import Checkpoint

MODEL = tiny.build()
NUMBERS = st.floats(allow_nan=False, allow_infinity=False)
NEURONS = st.builds(wb.Neuron, st.integers(0, MODEL.n_layers - 1), st.integers(0, MODEL.d_mlp - 1))
RECORDS = st.dictionaries(
    st.text(), st.recursive(st.none() | st.booleans() | st.integers() | NUMBERS | st.text(), st.lists, max_leaves=4)
)
quick = settings(max_examples=10)


def same(one, other):
    torch.testing.assert_close(dict(one), dict(other), rtol=0, atol=0, equal_nan=True)


@given(st.dictionaries(NEURONS, st.tuples(NUMBERS, NUMBERS)), st.none() | st.text())
def test_a_repair(edits, evidence):
    scales, offsets = ([pair[place] for pair in edits.values()] for place in (0, 1))
    repair = replace(wb.Repair.of(MODEL, edits, scale=scales, offset=offsets), evidence=evidence)
    with tempfile.TemporaryDirectory() as folder:
        assert wb.Repair.load(repair.save(Path(folder, "repair.json"))) == repair


@quick
@given(st.lists(st.text(max_size=20), min_size=1), st.lists(NEURONS, min_size=1), st.integers(1, 4))
def test_an_atlas(texts, neurons, exemplars):
    atlas = wb.atlas(MODEL, [f"a {text} b" for text in texts], neurons=neurons, exemplars=exemplars, cache=False)
    with tempfile.TemporaryDirectory() as folder:
        again = wb.Atlas.load(atlas.save(folder))
        same(again.tensors, atlas.tensors)
    assert (again.source, again.pieces) == (atlas.source, atlas.pieces)


@quick
@given(st.lists(st.tuples(RECORDS, st.text(), st.text()), max_size=3))
def test_a_model_with_its_history(steps):
    model = tiny.build()
    model.history = [{"details": details, "source": source, "summary": summary} for details, source, summary in steps]
    with tempfile.TemporaryDirectory() as folder:
        again = wb.load(model.save(folder))
        same(again.hf.state_dict(), model.hf.state_dict())
    assert again.history == model.history


@given(RECORDS, st.lists(RECORDS, max_size=3), st.dictionaries(st.text(), st.lists(st.floats(width=32)), min_size=1))
def test_a_distillation_checkpoint(run, curve, values):
    tensors = {name: torch.tensor(numbers) for name, numbers in values.items()}
    with tempfile.TemporaryDirectory() as folder:
        Checkpoint(distillation.FORMAT, folder, run, 0).write(curve, {"weights": tensors})
        again, state, _ = Checkpoint(distillation.FORMAT, folder, run, 0).read()
    assert again == curve and list(state) == ["weights"]
    same(state["weights"], tensors)


SCORED = st.builds(Scored, st.lists(st.integers(0)).map(tuple), NUMBERS, st.booleans())


@given(RECORDS, st.lists(st.builds(Step, SCORED, st.integers(0), NUMBERS)))
def test_a_suffix_checkpoint(run, steps):
    with tempfile.TemporaryDirectory() as folder:
        new = SearchCheckpoint(Path(folder, "run.json"))
        assert new.read(run) == []
        new.write(steps, None)
        assert SearchCheckpoint(Path(folder, "run.json")).read(run) == steps


@given(RECORDS, RECORDS)
def test_a_manifest_and_its_results(parameters, results):
    record = json.loads((Path(__file__).parents[1] / "fixtures" / "report-v1" / manifest.MANIFEST).read_text())
    record["given"] = parameters
    with tempfile.TemporaryDirectory() as folder:
        manifest.write(Path(folder, manifest.MANIFEST), record)
        manifest.write(Path(folder, manifest.RESULTS), results)
        assert manifest.load(Path(folder)) == (record, results)
