import copy
import json
import platform
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import shrinking
import tiny
import torch
import torch.nn.functional as F
from accelerate import cpu_offload
from tiny import TEXT, close

import workbench as wb
from workbench.measure.divergence import divergences
from workbench.measure.windows import take, text_windows
from workbench.model.families import Anatomy
from workbench.model.weights import copy_model, fingerprint
from workbench.studies.pruning.corpus import Corpus
from workbench.studies.pruning.trainers import trainable_weights
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer

RUN = {"tokens": 1536, "batch_tokens": 128, "window": 32, "learning_rate": 0.003, "evaluate_every": 4}


def halved(model):
    return wb.prune(model, mlp=0.5, importance="magnitude", refit=False)


def after_steps(monkeypatch, count, action):
    step, taken = Trainer.step, []

    def counted(trainer, windows, *args):
        if len(taken) == count:
            action(trainer)
        taken.append(windows)
        return step(trainer, windows, *args)

    monkeypatch.setattr(Trainer, "step", counted)
    return taken


def interrupt(trainer):
    raise KeyboardInterrupt


@pytest.mark.parametrize("loss", ["kl", "cross-entropy"])
@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "opt-350m"])
def test_the_accumulated_gradient_is_that_of_stock_transformers(family, loss, monkeypatch):
    monkeypatch.setattr("workbench.running.arithmetic.HAS_AVX512", platform.machine() == "x86_64")
    wide = {"hidden_size": 256, "initializer_range": 0.05, "num_hidden_layers": 3}  # wide enough for the fast path
    teacher, student = (tiny.build(family, seed=seed, **wide) for seed in (0, 1))
    windows, trained = take(text_windows(teacher, TEXT, window=100, seed=0), 900), copy_model(student)
    trainer = Trainer(
        trained, trainable_weights(trained, teacher), next_token_loss(trained, teacher if loss == "kl" else None)
    )
    for ids in (torch.tensor([window.ids]) for window in windows):
        own = student.hf(ids).logits[0, :-1]
        wanted = tiny.logits(teacher, ids)[0, :-1].softmax(1) if loss == "kl" else ids[0, 1:]
        (F.cross_entropy(own, wanted, reduction="sum") / sum(len(w.ids) - 1 for w in windows)).backward()
    torch.nn.utils.clip_grad_norm_(student.hf.parameters(), 1.0)
    trainer.step(windows, 0.0)
    first_moments = trainer.state()["exp_avg"]
    for name, weight in student.hf.named_parameters():
        close(first_moments[name] * 10, weight.grad, 1e-5)


def test_the_student_comes_closer_on_other_text_and_neither_source_changes(model):
    student = halved(model)
    before = fingerprint(model), fingerprint(student)
    healed = wb.distill(student, model, TEXT, **RUN)
    found = wb.compare(
        {"t": model, "s": student, "h": healed}, tiny.OTHER_TEXT, text_tokens=600, prompts=[], speed_rounds=0
    )
    assert found["h"].kl < found["s"].kl
    assert before == (fingerprint(model), fingerprint(student))
    assert all(weight.grad is None for each in (model, student, healed) for weight in each.hf.parameters())
    assert [step["step"] for step in healed.history] == ["pruned", "distilled"]


@pytest.mark.parametrize("family", ["olmo2", "mixtral"])
def test_a_family_outside_the_table_is_distilled_and_keeps_its_zeros_and_embeddings(family):
    teacher, student = (wb.load(shrinking.stock(family), tiny.tokenizer()) for _ in range(2))
    path = "model.layers.1.self_attn.o_proj.weight"
    student.hf.get_parameter(path).data[:, ::2] = 0
    healed = wb.distill(student, teacher, TEXT, **RUN | {"tokens": 768})
    assert not teacher.supported and healed.report.best.kl < healed.report.curve[0].kl
    assert torch.equal(healed.hf.get_parameter(path) == 0, student.hf.get_parameter(path) == 0)
    assert torch.equal(healed.hf.get_output_embeddings().weight, teacher.hf.get_output_embeddings().weight)


def test_the_budget_holds_and_held_out_text_is_never_trained_on(llama, monkeypatch):
    taken = after_steps(monkeypatch, -1, None)
    measured = []
    monkeypatch.setattr(
        "workbench.studies.pruning.distillation.divergences", lambda m, w, _: measured.extend(w) or divergences(m, w, _)
    )
    wb.distill(halved(llama), llama, TEXT[:3], **RUN | {"tokens": 1600})  # so short that it is repeated
    trained = [window.ids for windows in taken for window in windows]
    assert 1500 < sum(map(len, trained)) <= 1600 and len(set(trained)) < len(trained)
    assert not {ids[:8] for ids in trained} & {window.ids[:8] for window in measured}


def test_the_best_state_is_kept(llama):
    student = halved(llama)
    ruined = wb.distill(student, llama, TEXT, **RUN | {"learning_rate": 5.0})
    assert fingerprint(ruined) == fingerprint(student) and "did not help" in repr(ruined.report)


def test_a_sparse_student_stays_sparse_and_keeps_its_dtype(llama):
    sparse = wb.sparsify(tiny.build(), "2:4", method="magnitude")
    sparse.hf.to(torch.bfloat16)
    with torch.inference_mode():
        healed = wb.distill(sparse, llama, **RUN)
    old, new = Anatomy(sparse.hf).down[0].weight, Anatomy(healed.hf).down[0].weight
    assert torch.equal(old == 0, new == 0) and not torch.equal(old, new) and new.dtype == torch.bfloat16


def test_the_reported_kl_is_that_of_the_rounded_model_that_is_returned(llama):
    student = halved(llama)
    student.hf.to(torch.bfloat16)
    healed = wb.distill(student, llama, TEXT, **RUN | {"learning_rate": 1e-4})
    held_out, _ = Corpus(llama, TEXT, RUN["window"]).draw(RUN["batch_tokens"], 0)
    assert healed.report.best.step and healed.report.best.kl == divergences([llama, healed], held_out, "")[1].kl


def test_a_short_domain_is_trained_on(llama):
    runs = [
        wb.distill(halved(llama), llama, {"long": TEXT, "short": [own]}, **RUN) for own in ("An old key.", "Go on.")
    ]
    assert runs[0].report.best.step and fingerprint(runs[0]) != fingerprint(runs[1])


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("text", [TEXT[:24] * 2, {"all": TEXT[:24], "some": TEXT[:12]}], ids=["one text", "domains"])
def test_a_repeated_passage_is_not_both_held_out_and_trained_on(llama, text, seed):
    held_out, batches = Corpus(llama, text, 256).draw(256, seed)
    starts = {each.ids[:20] for each in held_out if len(each.ids) >= 20}
    assert starts and not starts & {each.ids[:20] for _ in range(60) for each in next(batches)}


def test_an_edited_teacher_is_refused(llama):
    with wb.ablate(llama, wb.Neuron(0, 0)), pytest.raises(wb.WorkbenchError, match="teacher has hooks"):
        wb.score(llama, tiny.CASES)
        wb.distill(tiny.build(), llama)


def test_a_killed_run_resumes_to_the_same_result(llama, tmp_path, monkeypatch):
    script = f"""
import os, sys, tiny, workbench as wb
from workbench.training import checkpoints
save, count = checkpoints.save_file, []
def dying(*args, **kwargs):  # it dies in the middle of its second checkpoint
    save(*args, **kwargs)
    count.append(0)
    if len(count) == 2:
        os.kill(os.getpid(), 9)
checkpoints.save_file = dying
model = tiny.build()
student = wb.prune(model, mlp=0.5, importance="magnitude", refit=False)
wb.distill(student, model, tiny.TEXT, checkpoint=sys.argv[1], **{RUN})
"""
    killed = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=Path(tiny.__file__).parent)
    assert killed.returncode == -signal.SIGKILL
    whole = wb.distill(halved(llama), llama, TEXT, **RUN)
    taken = after_steps(monkeypatch, -1, None)
    resumed = wb.distill(halved(llama), llama, TEXT, checkpoint=tmp_path, **RUN)
    assert (fingerprint(resumed), resumed.report.curve, len(taken)) == (fingerprint(whole), whole.report.curve, 8)
    assert [path.name for path in tmp_path.iterdir()] == ["state.safetensors"]


@pytest.mark.parametrize("options", [{}, {"optimizer": "sophia", "domain_weights": "doremi"}], ids=str)
def test_ctrl_c_loses_no_step_and_the_run_resumes_to_the_same_result(llama, tmp_path, monkeypatch, options):
    run = RUN | options | {"text": {"a": TEXT[:24], "b": TEXT[24:]} if options else TEXT}
    whole = wb.distill(halved(llama), llama, **run)
    after_steps(monkeypatch, 6, interrupt)
    stopped = wb.distill(halved(llama), llama, checkpoint=tmp_path, **run)
    assert stopped.report.interrupted and stopped.report.best.step == 6
    monkeypatch.undo()
    taken = after_steps(monkeypatch, -1, None)
    resumed = wb.distill(halved(llama), llama, checkpoint=tmp_path, **run)
    assert (fingerprint(resumed), resumed.report.curve, len(taken)) == (fingerprint(whole), whole.report.curve, 6)
    assert resumed.report.domain_weights == whole.report.domain_weights
    assert wb.distill(stopped, llama, **run).report.curve[0].kl == stopped.report.best.kl


def test_a_run_stored_in_version_1_resumes_twice_from_its_own_weights(tmp_path, monkeypatch):
    stored = shutil.copytree(Path(__file__).parents[2] / "fixtures" / "distillation-v1", tmp_path / "stored")
    inputs = wb.load(stored / "student"), wb.load(stored / "teacher"), "the red fox ran to a tall tree and hid " * 40
    run = {"tokens": 128, "batch_tokens": 32, "window": 16, "learning_rate": 0.01, "evaluate_every": 2}
    unbroken = json.loads((Path(__file__).parents[2] / "fixtures" / "distillation-v1-result.json").read_text())
    after_steps(monkeypatch, 1, interrupt)
    assert wb.distill(*inputs, checkpoint=stored / "run", **run).report.interrupted
    monkeypatch.undo()
    taken = after_steps(monkeypatch, -1, None)
    resumed = wb.distill(*inputs, checkpoint=stored / "run", **run)
    assert len(taken) == 1
    assert resumed.report.best.step == unbroken["curve"][-1][0] and resumed.report.best.kl < resumed.report.curve[0].kl
    close(Anatomy(resumed.hf).down[0].weight[:2], unbroken["weight"], 0.02)  # only the last two batches may differ
    released = (Path(__file__).parents[2] / "fixtures" / "distillation-v1" / "run" / "state.safetensors").read_bytes()
    (stored / "run" / "state.safetensors").write_bytes(released[:-200])
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        wb.distill(*inputs, checkpoint=stored / "run", **run)


@pytest.mark.parametrize(
    ("name", "options"),
    [("distillation-v1-sampled", {}), ("distillation-v2", {"optimizer": "sophia", "domain_weights": "doremi"})],
)
def test_a_stored_run_on_sampled_text_resumes(name, options, tmp_path, monkeypatch):
    fixtures = Path(__file__).parents[2] / "fixtures"
    stored = shutil.copytree(fixtures / name, tmp_path / "stored")
    models = (wb.load(fixtures / "distillation-v1" / each) for each in ("student", "teacher"))
    run = {"tokens": 128, "batch_tokens": 32, "window": 16, "learning_rate": 0.01, "evaluate_every": 2}
    taken = after_steps(monkeypatch, -1, None)
    resumed = wb.distill(*models, checkpoint=stored / "run", **run | options)
    assert len(taken) == 2
    curve = json.loads((stored / "curve.json").read_text())
    if name == "distillation-v2":
        close(resumed.report.curve, curve)
    else:  # version 1 drew other samples
        assert resumed.report.curve[-1].step == curve[-1][0]


def test_a_checkpoint_serves_only_its_own_run(llama, tmp_path):
    student, path = halved(llama), tmp_path / "run" / "state.safetensors"
    wb.distill(student, llama, TEXT, checkpoint=path.parent, **RUN)
    saved = path.read_bytes()
    for arguments, changes, message in [
        ((student, llama, TEXT), {"optimizer": "sophia"}, "differs in: .*optimizer"),
        ((student, llama, TEXT), {"seed": 1}, "differs in: seed"),
        ((student, llama, TEXT[1:]), {}, "differs in: text"),
        ((llama, llama, TEXT), {}, "differs in: student"),
        ((student, llama, TEXT), {"checkpoint": tmp_path}, "is not a checkpoint"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.distill(*arguments, **RUN | {"checkpoint": path.parent} | changes)
    assert path.read_bytes() == saved
    for content, message in [
        (saved[:-9], "damaged"),
        (saved[:-5000].ljust(len(saved), b"\0"), "damaged"),
        (saved[:-5000] + bytes([saved[-5000] ^ 1]) + saved[-4999:], "damaged"),
        (saved.replace(b'"best/', b'"rest/'), "damaged"),
        (saved.replace(b'version\\": 2', b'version\\": 3'), "Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.distill(student, llama, TEXT, checkpoint=path.parent, **RUN)


def test_a_loss_that_turns_nan_is_an_error_and_spares_the_checkpoint(llama, tmp_path, monkeypatch):
    after_steps(
        monkeypatch, 5, lambda trainer: trainer.weights["model.layers.0.mlp.down_proj.weight"].data.fill_(torch.nan)
    )
    with pytest.raises(wb.WorkbenchError, match=r"NaN or infinite at step 6\. Lower learning_rate") as caught:
        wb.distill(halved(llama), llama, TEXT, checkpoint=tmp_path, **RUN)
    best, held_out = caught.value.model, Corpus(llama, TEXT, 32).draw(128, 0).held_out
    assert best.report.best.step == 4 and divergences([llama, best], held_out, "")[1].kl == best.report.best.kl
    assert wb.distill(halved(llama), llama, TEXT, checkpoint=tmp_path, **RUN).report.best.step == 12


def test_bad_input(llama):
    foreign = tiny.build()
    foreign.tokenizer.add_tokens(["extra"])
    offloaded = wb.load(cpu_offload(copy.deepcopy(llama.hf), torch.device("cpu")), llama.tokenizer)
    for arguments, changes, message in [
        ((llama, foreign, TEXT), {}, "another vocabulary"),
        ((llama, llama.hf, TEXT), {}, "teacher must be"),
        ((offloaded, llama, TEXT), {"learning_rate": None}, "cannot be offloaded"),
        ((llama, llama, "Too short."), {}, "Too little text"),
        ((llama, llama, TEXT), {"learning_rate": 0}, "above 0"),
        ((llama, llama, {"a": TEXT, "b": []}), {}, "The domain 'b': The text is empty"),
        ((llama, llama, {"prose": TEXT}), {"domain_weights": {"prise": 1}}, "not among the domains: prose"),
        ((llama, llama), {"domain_weights": {"code": -1}}, "0 or more"),
        ((llama, llama), {"domain_weights": {"code": 0}}, "No domain"),
        ((llama, llama, TEXT), {"domain_weights": "doremi"}, "several domains"),
        ((llama, llama), {"domain_weights": "doremi", "loss": "cross-entropy"}, "needs loss='kl'"),
        ((llama, llama, TEXT), {"tokens": 0}, "tokens"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.distill(*arguments, **RUN | changes)
    assert wb.distill(halved(llama), offloaded, TEXT, **RUN).report.best.step
