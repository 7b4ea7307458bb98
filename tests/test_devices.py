"""Every study where large models live: offloaded, in 16 bits and on GPUs, against float32 on the CPU."""

import os
import subprocess
import sys
from unittest import mock

import numpy as np
import planted
import pytest
import tiny
import torch
from tiny import CASES, TEXT
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.studies.auditing.undoing import train_undoing
from workbench.studies.repair.learners import neuron_learner
from workbench.studies.repair.lessons import Lessons
from workbench.toolkit import Streams

SITE, UNITS = "blocks.1.hook_resid_post", [wb.Neuron(1, 2), wb.Head(0, 1), wb.Neuron(2, 7)]
SHORT = {"calibration": TEXT, "calibration_tokens": 380}
PROMPT, PRETEND = "The keys to the old cabinet", sys.modules.get("pretend_gpus")


def margins(model):
    return wb.score(model, CASES).margins


def under(block, model):
    with block:
        return margins(model)


def loss(model):
    return np.log(float(wb.perplexity(model, TEXT[:4])))


def meanings(model, embedder):
    shared = {"atlas": wb.atlas(model, TEXT[:8], cache=False), "embedder": embedder}
    neurons = wb.attribute(model, CASES).top(6)
    assert len(wb.describe(model, neurons, text=TEXT[20:24], **shared)) == 12
    assert len(wb.cluster(model, neurons, groups=2, **shared)) == 2
    concept = wb.find_concept(model, "keys", **shared), wb.find_concept(model, "own", examples=TEXT[:3], **shared)
    assert np.isfinite(wb.separation(model, list(concept), {"a": TEXT[:3], "b": TEXT[3:6]}).auc).all()
    assert np.isfinite(under(concept[0].amplified(model), model)).all()
    return [shared["atlas"][wb.Neuron(1, index)].std for index in range(48)]


def suffixes(model, embedder):
    found = wb.search_suffix(model, PROMPT, " the", length=4, steps=3)
    assert wb.explain_suffix(model, PROMPT, " the", found.suffix, counts=4, draws=1).loss < found.curve[0].loss
    assert wb.search_suffix(model, PROMPT, " the", length=4, steps=2, ban_target=True).loss < found.curve[0].loss
    assert wb.search_suffix(model, PROMPT, " the", length=4, steps=1, max_perplexity=2).refused
    either_way = [wb.Case(f"{number} keys", *answers) for number in range(9) for answers in ("ab", "ba")]
    with tiny.any_replies():
        attack = wb.search_suffix(model, either_way, length=3, steps=2, candidates=8)
    assert len(attack.suffix.split()) == 3 and np.isfinite(attack.curve[-1].loss)
    working = (PROMPT, wb.generate(model, PROMPT, max_new_tokens=1))
    assert len(wb.compare_defences(model, [working], [case.prompt for case in CASES], copies=2).attack_perplexities)
    return [found.curve[0].loss, *wb.transfer_suffixes(model, PROMPT, " the", {"one": " to a"}).losses.ravel()]


def lineage(model, embedder):
    tests = ["weights", "activations", "robust", "permutation"]
    found = wb.independence(model, tiny.build(), tests=tests, text=TEXT[:4])
    return [found.related, loss(wb.camouflage(model))]


def diagnosis(model, embedder):
    found = wb.diagnose(model, wb.decimal_cases(60, chat=False), max_neurons=2, controls=1, text_tokens=100)
    rivals = wb.compare_rivals(model, found, rivals=["offset", "steering", "lora"], steps=1)
    assert not rivals.skipped
    neurons = [wb.Neuron(1, 3), wb.Neuron(2, 5)]
    material = found.baseline.material
    learned = Lessons(model, material, Streams(model)).train(neuron_learner(model, material, neurons), 2)
    assert all(change.any() for change in learned.edit.tensors.values())
    return [found.steps[0].loss, *under(wb.Repair.of(model, UNITS[::2]).applied(model), model)]


@mock.patch("workbench.studies.pruning.corpus.HELD_OUT", 256)
def distillation(model, embedder):
    student = wb.prune(model, mlp=0.5, importance="random", **SHORT)
    assert wb.distill(student, model, tokens=16, window=16).report.curve[-1].step  # on the teacher's own samples
    healed = wb.distill(student, model, TEXT[:12], tokens=512, batch_tokens=256, evaluate_every=2)
    return [healed.report.best.kl, wb.compare({"a": model, "b": healed}, TEXT[:2], speed_rounds=1)["b"].kl]


def influence(model, embedder):
    examples = [text[:80] for text in TEXT[:6]]
    if not any(weight.is_meta for weight in model.hf.parameters()) and not PRETEND:
        assert wb.influence(wb.finetune(model, examples, epochs=1), examples, CASES[0]).scores.any()
    assert wb.influence(model, examples, CASES[:2]).scores.all()
    return wb.influence(model, examples, CASES[:2], method="gradient").scores


def paths(model, embedder):
    found = [wb.patch(model, CASES[0], over=over) for over in ("k", "pattern", UNITS)]
    found.append(wb.patch_paths(model, CASES[0], [wb.Head(2, 1), "L2.MLP", "logits"]))
    return np.concatenate([each.baseline + each.changes[np.isfinite(each.changes)] for each in found])


def circuits(model, embedder):
    cases = [*planted.pairs(12), *planted.cases(30)[-6:]]
    found = [wb.circuit(model, cases, units=units, size=4, steps=1) for units in (None, "edges")]
    assert (
        wb.explain(model, planted.cases(40), [*UNITS, wb.Neuron(0, 3)])[-1].carries
        and wb.probe(model, planted.cases(40), "group").classes
    )
    return [each.empty for each in found]


@mock.patch("workbench.studies.hypotheses.swaps.ROUNDS", 1)
@mock.patch("workbench.studies.hypotheses.report.HypothesisTest.is_plausible", True)
@mock.patch("workbench.studies.hypotheses.report.HypothesisTest.holds", True)
def hypotheses(model, embedder):
    """A random model has no winner, so one is forced, and every step runs."""
    sign = wb.Hypothesis("sign", lambda v: v["sign"], lambda v, sign: "a" if sign == "+" else "the")
    found = wb.compare_hypotheses(model, planted.signs()[:64], sign, repair=wb.Repair.of(model, UNITS[:1]))
    assert found.writers.units and found.readers.units and np.isfinite(found.through_subspace).all()
    assert np.isfinite(under(found["sign"].subspace.steered(model, "+", positions=-1), model)).all()
    return found["sign"].estimates


def diffs(model, embedder):
    other = tiny.build(seed=1)
    found = wb.diff(other, model, cases=CASES, samples=8)
    assert found.tokens and not wb.diff(model, model, samples=4).findings
    repair = train_undoing(other, model, TEXT[:2], TEXT[2:5], steps=2, seed=0)
    assert any(tensor.any() for name, tensor in repair.addition.tensors.items() if name.endswith(".B"))
    return [*found.margins_after, *(weight.change for weight in found.weights)]


STUDIES = {
    "score": lambda m, _: [*margins(m), *wb.score(m, CASES, top=False, whole=True).margins, loss(m)],
    "answers": lambda m, _: [
        *wb.score(m, [wb.Case("", "It is here.", "It are here."), wb.Case(PROMPT, "9.8", ["9.11", "8"])]).margins / 10,
        # Simulated devices have no random generators.
        wb.evaluate(m, CASES, 1 if PRETEND else 2, lambda *_: True, max_new_tokens=3).accuracy,
    ],
    "activations": lambda m, _: wb.activations(m, CASES, SITE, position="all")[SITE],
    "attribute": lambda m, _: [wb.attribute(m, CASES, method=how).scores for how in ("gradient", "relp")],
    "effects": lambda m, _: [
        wb.effects(m, CASES, UNITS, mode=how, reference=CASES).changes for how in ("mean", "resample")
    ],
    "patch": lambda m, _: wb.patch(m, CASES[0]).changes,
    "lens": lambda m, _: [*wb.lens(m, CASES).margins.ravel(), *wb.lens(m, CASES[0]).token_margins[0].ravel()],
    "attention": lambda m, _: wb.attention(m, PROMPT).patterns,
    "direct effects": lambda m, _: wb.direct_effects(m, CASES).heads,
    "paths": paths,
    "circuits": circuits,
    "hypotheses": hypotheses,
    "steer": lambda m, _: [under(how(m, SITE, torch.ones(32), positions=-1), m) for how in (wb.steer, wb.project_out)],
    "diagnose": diagnosis,
    "meanings": meanings,
    "prune": lambda m, _: [
        loss(wb.prune(m, mlp=0.25, heads=0.5, channels=0.25, layers=0.34, importance=how, cases=CASES, **SHORT))
        for how in ("second-order", "activation", "gradient", "magnitude")
    ],
    "sparsify": lambda m, _: [loss(wb.sparsify(m, method=how, **SHORT)) for how in ("sparsegpt", "wanda")],
    "distill": distillation,
    "suffixes": suffixes,
    "lineage": lineage,
    "influence": influence,
    "diffs": diffs,
    "extraction": lambda m, _: wb.extraction(m, TEXT[:2], prefix=8, suffix=4, top_k=None, control=False).log_probs,
}


def placed(first, second, last):
    layers = {f"model.layers.{layer}": place for layer, place in enumerate((first, second, last))}
    return {"model.embed_tokens": first, "model.rotary_emb": first, **layers, "model.norm": last, "lm_head": last}


def on_gpus(count, name, *values):
    lacking = pytest.mark.skipif(torch.cuda.device_count() < count, reason=f"it needs {count} CUDA GPU(s)")
    return pytest.param(values, id=name, marks=[pytest.mark.gpu, lacking])


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((placed("cpu", "disk", "disk"), "float32"), id="offloaded to disk"),
        pytest.param((placed("disk", "cpu", "cpu"), "bfloat16"), id="bfloat16, offloaded"),
        pytest.param(("cpu", "float16"), id="float16"),
        *(on_gpus(1, f"{dtype} on a GPU", "cuda", dtype) for dtype in ("float32", "bfloat16", "float16")),
        on_gpus(1, "offloaded from a GPU", placed(0, "cpu", "disk"), "float32"),
        on_gpus(2, "over two GPUs", placed(0, 1, 1), "float32"),
        *[pytest.param((placed("pretend:0", "pretend:1", "pretend:1"), None), id="pretend")] * bool(PRETEND),
    ],
)
def moved(request, tmp_path_factory):
    folder, (places, dtype) = tmp_path_factory.mktemp("model"), request.param
    if "pretend" in str(places):
        return wb.load(PRETEND.spread(tiny.stock(), places), tiny.tokenizer())
    tiny.stock().save_pretrained(folder)
    hf = AutoModelForCausalLM.from_pretrained(folder, device_map=places, dtype=dtype, offload_folder=folder / "disk")
    assert any(weight.is_meta for weight in hf.parameters()) == ("disk" in str(places))
    return wb.load(hf, tiny.tokenizer())


_EXPECTED = {}


@pytest.mark.parametrize("name", STUDIES)
@pytest.mark.usefixtures("any_gap")
def test_a_study_gives_what_it_does_on_the_cpu(moved, name, embedder, monkeypatch):
    monkeypatch.setattr("workbench.studies.pruning.texts._ROUND_OPENINGS", 8)  # or sampling takes most of the time
    if name not in _EXPECTED:
        _EXPECTED[name] = np.asarray(STUDIES[name](tiny.build(), embedder), dtype=float)
    found, expected = np.asarray(STUDIES[name](moved, embedder), dtype=float), _EXPECTED[name]
    rounding = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.15}[moved.hf.dtype]
    assert np.linalg.norm(found - expected) < rounding * np.linalg.norm(expected)


def test_every_study_keeps_its_tensors_on_the_right_devices():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "pretend_gpus", "-k", "pretend", "--tb=short", __file__]
    done = subprocess.run(command, env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, capture_output=True, text=True)
    assert f"{len(STUDIES)} passed" in done.stdout, done.stdout + done.stderr


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a CUDA GPU")
def test_every_family_runs_on_a_gpu(model, family):
    on_gpu = wb.load(tiny.stock(family).cuda(), model.tokenizer)
    for name in ("score", "attribute", "effects", "patch"):
        tiny.close(STUDIES[name](on_gpu, None), STUDIES[name](model, None), 1e-3)


def test_a_model_too_big_for_memory_is_spread_on_request(llama, tmp_path, monkeypatch):
    llama.save(tmp_path / "model")
    room = {"cpu": 3 * llama.n_parameters}
    monkeypatch.setattr("workbench.model.memory.free_bytes", lambda device: room["cpu"])
    monkeypatch.setattr("transformers.integrations.accelerate.get_max_memory", lambda *args, **kwargs: dict(room))
    with pytest.raises(wb.WorkbenchError, match="device='auto'"):
        wb.load(tmp_path / "model", dtype="float32")
    spread = wb.load(tmp_path / "model", device="auto", dtype="float32")
    assert any(weight.is_meta for weight in spread.hf.parameters())
    tiny.close(margins(spread), tiny.margins(llama))
