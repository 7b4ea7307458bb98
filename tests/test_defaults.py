"""Default settings give a right result or a clear refusal, and files for sharing give nothing away."""

import copy
import json
import signal
import subprocess
import sys
import tracemalloc
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import peft
import pytest
import tiny
import torch
from tiny import CASES, TEXT, close
from torch.profiler import profile

import workbench as wb
from workbench.cases.overlap import sketch
from workbench.model.families import Anatomy
from workbench.model.tokens import Encoder

IDS = torch.arange(3, 15)[None]
SITE = "blocks.0.mlp.hook_post"


def test_gradients_in_a_users_own_pass_are_those_of_float64():
    """Keys with a large offset in common, as Pythia's have, spoil the gradient of fused attention."""
    model = tiny.build("gpt2")
    for block in model.hf.transformer.h:
        block.attn.c_attn.bias.data[32:64] += 3000
    exact = wb.load(copy.deepcopy(model.hf).double(), model.tokenizer)
    errors = {}
    for name, own in (("exact", exact), ("plain", model), ("recorded", model)):
        weight = own.hf.transformer.h[0].attn.c_attn.weight
        with own.record(SITE, grad=True) if name == "recorded" else torch.enable_grad():
            logits = own.hf(IDS).logits
        errors[name] = torch.autograd.grad(logits[0, -1, 7], weight)[0][:, :32], logits
    plain, recorded = (float((errors[name][0] - errors["exact"][0]).norm()) for name in ("plain", "recorded"))
    assert recorded < plain / 3 and errors["plain"][1].equal(errors["recorded"][1])
    assert not tiny.leftovers(model) and not torch.overrides._get_current_function_mode_stack()


def test_nested_blocks_correct_a_pass_once(llama):
    with ExitStack() as stack, profile() as calls:
        for _ in range(4):
            stack.enter_context(llama.record(SITE))
        llama.hf(IDS)
    assert sum(event.name == "aten::scaled_dot_product_attention" for event in calls.events()) == 2 * llama.n_layers


def test_logits_in_a_users_own_pass_are_not_rounded_and_the_head_keeps_its_gradient():
    model = wb.load(tiny.stock(tie_word_embeddings=False).bfloat16(), tiny.tokenizer())
    with model.record(SITE):
        found = model.hf(IDS, output_hidden_states=True)
    head = model.hf.lm_head.weight
    close(found.logits, found.hidden_states[-1].float() @ head.float().T, 1e-5)
    assert torch.autograd.grad(found.logits[0, -1, 7], head)[0][7].any()


@pytest.mark.parametrize("edit", [wb.steer, wb.project_out])
def test_a_block_follows_a_direction_that_is_being_trained(llama, edit):
    vector, site = torch.linspace(-1, 2, 32, dtype=torch.float64).requires_grad_(), "blocks.0.hook_resid_post"
    with edit(llama, site, vector):
        for _ in range(2):
            vector.data -= torch.autograd.grad(llama.hf(IDS).logits[0, -1, 7], vector)[0]
        live = tiny.logits(llama, IDS)
    with edit(llama, site, vector.detach().clone()):
        close(live, tiny.logits(llama, IDS))


def test_perplexity_is_not_measured_for_an_edit_that_text_never_meets(llama):
    edits = {str(at): wb.ablate(llama, wb.Head(0, 1), positions=at) for at in (-1, "prompt", "all")}
    found = wb.compare_edits(llama, CASES, edits, text=TEXT[:3])
    assert np.isnan(found.perplexities["-1"]) and repr(found).count("not measured") == 1
    assert found.perplexities["prompt"] == pytest.approx(found.perplexities["all"], rel=1e-4)
    assert found.perplexities["all"] != pytest.approx(found.perplexities["unedited"], rel=1e-4)
    with pytest.raises(wb.WorkbenchError, match="would not show"), edits["-1"]:
        wb.perplexity(llama, TEXT[0])


def test_input_is_not_guessed(llama, tmp_path, monkeypatch):
    with pytest.raises(wb.WorkbenchError, match="verbatim"):
        wb.score(llama, wb.Case("Room 2", "04", "17"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old town").mkdir()
    (tmp_path / "old town" / "a.txt").write_text(TEXT[0])
    with pytest.raises(wb.WorkbenchError, match="old town"):
        wb.perplexity(llama, "old town")
    (tmp_path / "cases.csv").write_text("prompt,correct,wronng\nThe key,is,are\n")
    with pytest.raises(wb.WorkbenchError, match="wronng"):
        wb.read_cases("cases.csv")
    assert wb.read_cases("cases.csv", columns={"wrong": None})[0].wrong is None
    (case,) = wb.read_cases([{"prompt": "Which?", "options": ["(A) tea", "(B) milk"], "correct": "(B)"}])
    assert "B. milk" in case.prompt and "(B)" not in case.prompt
    assert np.mean([float(case.correct) > float(case.wrong) for case in wb.decimal_cases()]) == pytest.approx(
        0.5, abs=0.1
    )


def test_input_past_a_limit_is_refused_before_it_is_tokenised(llama, monkeypatch):
    huge = "key " * 300_000
    for name in ("text", "prompt", "with_offsets"):
        monkeypatch.setattr(Encoder, name, None)
    for call in (lambda: wb.score(llama, [(huge, "is", "are")]), lambda: wb.finetune(llama, [huge])):
        with pytest.raises(wb.WorkbenchError, match="1,000,000"):
            call()
    monkeypatch.undo()
    with pytest.raises(wb.WorkbenchError, match="samples"):
        wb.evaluate(llama, CASES, samples=10**10)


def test_word_matching_reads_japanese_and_its_mean_needs_no_table(llama):
    case = wb.Case("日本の首都は", "東京", "大阪")
    assert wb.influence(llama, ["猫が好きです。", "日本の首都は東京です。"], case, method="bm25").helpful(1) == [1]
    examples, cases = [f"key {n}" for n in range(1200)], [(f"key {n}", "is", "are") for n in range(1200)]
    tracemalloc.start()
    wb.influence(llama, examples, cases, method="bm25", mean=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 1200**2


def test_shared_files_hold_no_path_and_no_hash_of_a_part_of_the_text(llama, tmp_path):
    model, out = wb.load(llama.save(tmp_path / "base")), tmp_path / "out"
    wb.prune(model, mlp=0.25, calibration=TEXT, calibration_tokens=600).save(out / "pruned")
    wb.finetune(model, [text[:80] for text in TEXT[:4]], epochs=1).save(out / "tuned")
    wb.Repair.of(model, [wb.Neuron(1, 1)]).save(out / "repair.json")
    wb.atlas(model, TEXT[0]).save(out / "atlas")
    (out / "suffix.json").write_text(json.dumps(wb.search_suffix(model, "Hi", "the", length=2, steps=0).to_dict()))
    wb.extraction(model, TEXT[0], prefix=4, suffix=4, control=False).to_csv(out / "extraction.md")
    (out / "kin.json").write_text(json.dumps(wb.kinship([model, llama], tests="weights").to_dict()))
    stored = "".join(path.read_text() for path in out.rglob("*") if path.suffix in (".json", ".md"))
    assert tmp_path.name not in stored and "base" in stored
    hashes = [value for value in sketch(TEXT) if value > 10**6]
    assert hashes and not any(str(value) in stored for value in hashes)


def test_what_is_saved_is_the_model(llama, tmp_path):
    hook = Anatomy(llama.hf).down[0].register_forward_hook(lambda module, args, output: 2 * output)
    with hook, pytest.raises(wb.WorkbenchError, match="hooks of your own"):
        llama.save(tmp_path / "hooked")
    halved, other = (wb.Repair.of(llama, [wb.Neuron(1, index)], scale=0.5) for index in (3, 4))
    baked = wb.load(halved.bake(llama, tmp_path / "baked"))
    other.applied(baked)
    for _ in range(2):
        with pytest.raises(wb.WorkbenchError, match="already baked"):
            halved.applied(baked)
        baked.history[-1].pop("units", None)  # as earlier releases wrote it


def test_an_adapter_loads_beside_a_copy_of_its_bases_config(llama, tmp_path):
    base = wb.load(llama.save(tmp_path / "base"))
    adapted = peft.get_peft_model(base.hf, peft.LoraConfig(r=2, target_modules=["up_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    llama.hf.config.save_pretrained(tmp_path / "adapter")
    close(tiny.logits(wb.load(tmp_path / "adapter"), IDS), adapted(IDS).logits)


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
def test_the_next_write_clears_what_a_killed_one_left(tmp_path):
    script = (
        "import os, sys; from workbench.support.storage import atomic_write\n"
        "with atomic_write(sys.argv[1]) as draft:\n"
        "    draft.write_text('x')\n"
        "    sys.argv[2:] and os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", script, tmp_path / "out.txt"]
    assert subprocess.run([*command, "kill"], check=False).returncode == -signal.SIGKILL and any(tmp_path.iterdir())
    subprocess.run(command, check=True)
    assert [path.name for path in tmp_path.iterdir()] == ["out.txt"]


def test_labels_stay_apart(llama):
    start = "a group whose name goes on for longer than any axis has room for, "
    cases = [replace(case, group=start + end) for case, end in zip(CASES, ("first", "second"), strict=False)]
    assert len(set(wb.plot(wb.score(llama, cases)).layout.yaxis.ticktext)) == 2
    assert len(set(wb.plot(wb.lens(llama, ["The key is", "The door is", "The town is"])).layout.xaxis.ticktext)) == 3
    long = wb.Case("the old key " * 30 + "there", "is", "are")
    assert 25 <= len(wb.plot(wb.attribute(llama, long)).layout.xaxis.ticktext) <= 50
    assert 12 <= len(wb.plot(wb.attention(llama, long)).layout.xaxis4.ticktext) <= 24
