"""Fine-tuning, against a plain loop over stock transformers."""

import copy
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import shrinking
import tiny
import torch
import torch.nn.functional as F
from tiny import TEXT, close
from transformers import AutoModelForCausalLM

import workbench as wb
from workbench.cases.examples import read_examples
from workbench.training import trainer
from workbench.training.examples import ExampleTask

EXAMPLES = [text[:40] for text in TEXT[:12]]
RUN = {"epochs": 2, "batch_size": 4, "learning_rate": 1e-3}
IDS = torch.arange(3, 15)[None]
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Name a key."},
    {"role": "assistant", "content": "The old one"},
    {"role": "user", "content": "The old one"},
    {"role": "assistant", "content": " Yes. "},
]


def test_it_equals_a_plain_loop(model):
    before = tiny.logits(model, IDS)
    tuned = wb.finetune(model, EXAMPLES, embeddings=True, **RUN)
    recipe, hf = tuned.report.recipe, copy.deepcopy(model.hf)
    adam = torch.optim.Adam(hf.parameters(), betas=(0.9, 0.95), eps=recipe.epsilon)
    for step, batch in enumerate(recipe.batches(), 1):
        rows = [model.tokenize(EXAMPLES[row]) for row in batch]
        total = sum(F.cross_entropy(hf(ids).logits[0, :-1], ids[0, 1:], reduction="sum") for ids in rows)
        (total / sum(ids.shape[1] - 1 for ids in rows)).backward()
        torch.nn.utils.clip_grad_norm_(hf.parameters(), 1)
        adam.param_groups[0]["lr"] = recipe.rate(step)
        adam.step()
        adam.zero_grad()
    close(tiny.logits(tuned, IDS), hf(IDS).logits, 1e-3)
    tiny.far(tiny.logits(tuned, IDS), before)
    close(tiny.logits(model, IDS), before, 0)
    assert sorted(row for batch in recipe.batches() for row in batch) == sorted(2 * recipe.rows)
    assert not tuned.report.held_out and all(weight.requires_grad for weight in model.hf.parameters())


@pytest.mark.parametrize("family", ["llama", "mamba", "deepseek_v3"])
@pytest.mark.parametrize("lora", [None, 2])
def test_it_learns_and_saves_a_stock_model_with_its_history(family, lora, tmp_path):
    model = wb.load(tiny.stock() if family == "llama" else shrinking.stock(family), tiny.tokenizer())
    if (family, lora) == ("mamba", 2):
        with pytest.raises(wb.WorkbenchError, match="peft cannot"):
            wb.finetune(model, EXAMPLES, lora=lora)
        return
    tuned = wb.finetune(model, EXAMPLES, lora=lora, batch_size=4)
    assert tuned.report.curve[-1].training < tuned.report.curve[0].training - 0.02
    close(tuned.hf.get_input_embeddings().weight, model.hf.get_input_embeddings().weight, 0)
    close(AutoModelForCausalLM.from_pretrained(tuned.save(tmp_path))(IDS).logits, tiny.logits(tuned, IDS))
    (step,) = wb.load(tmp_path).history
    assert step["recipe"]["lora"] == lora and len(step["recipe"]["examples"]) == 64 and step["steps"] == 12


def test_only_the_replies_and_their_ends_are_learned(llama):
    task = ExampleTask(llama, read_examples([CHAT]), [0])
    assert llama.tokenizer.decode(task.targets[0]) == "The old one</s> Yes. </s>"
    asked = llama.tokenize(CHAT[:2])[0].tolist()
    assert list(task.sequences[0].ids[: task.places[0][0]]) == asked
    ids = torch.tensor([task.sequences[0].ids])
    expected = tiny.logits(llama, ids)[0].log_softmax(1)[torch.tensor(task.places[0]) - 1, task.targets[0]]
    close(task.values(), expected.sum()[None])


def test_the_report_is_of_the_model_that_is_returned():
    tuned = wb.finetune(wb.load(tiny.stock().bfloat16(), tiny.tokenizer()), EXAMPLES, held_out=TEXT[20:21], **RUN)
    assert tuned.hf.dtype == torch.bfloat16
    close(tuned.report.curve[-1].held_out, torch.tensor(float(wb.perplexity(tuned, TEXT[20:21]))).log())


def test_overfitting_shows(llama):
    report = wb.finetune(
        llama, [text[:40] for text in TEXT[:24]], epochs=30, learning_rate=0.01, held_out=0.4, embeddings=True
    ).report
    assert "It overfits" in repr(report) and report.steps == 30 and wb.plot(report)


def stopped_at(step, monkeypatch):
    real = trainer.Trainer.step

    def stop(self, *args):
        if self.steps == step:
            raise KeyboardInterrupt
        return real(self, *args)

    monkeypatch.setattr(trainer.Trainer, "step", stop)


def test_an_interrupted_run_can_be_traced_and_resumes(llama, tmp_path, monkeypatch):
    whole = wb.finetune(llama, EXAMPLES, **RUN)
    with monkeypatch.context() as patch:
        stopped_at(4, patch)
        part = wb.finetune(llama, EXAMPLES, checkpoint=tmp_path, **RUN)
    assert part.report.interrupted and part.report.steps == 4
    wb.influence(part, EXAMPLES, tiny.CASES[0], method="unrolled")  # refused unless it ends at the same weights
    with pytest.raises(wb.WorkbenchError, match="differs in: examples"):
        wb.finetune(llama, EXAMPLES[::-1], checkpoint=tmp_path, **RUN)
    close(tiny.logits(wb.finetune(llama, EXAMPLES, checkpoint=tmp_path, **RUN), IDS), tiny.logits(whole, IDS), 0)
    tiny.far(tiny.logits(wb.finetune(llama, EXAMPLES, seed=1, **RUN), IDS), tiny.logits(whole, IDS))


def test_format_version_1_resumes(tmp_path, capsys):
    stored = shutil.copytree(Path(__file__).parents[1] / "fixtures" / "finetuning-v1", tmp_path / "stored")
    base = wb.load(stored / "base", tiny.tokenizer())
    examples, settings = json.loads((stored / "examples.json").read_text()), RUN | {"lora": 1}
    resumed = wb.finetune(base, examples, checkpoint=stored / "run", **settings)
    assert "Resuming from step 2" in capsys.readouterr().err
    close(tiny.logits(resumed, IDS), tiny.logits(wb.finetune(base, examples, held_out=0.05, **settings), IDS))


def test_format_version_2_resumes(tmp_path, capsys):
    fixtures = Path(__file__).parents[1] / "fixtures"
    base = wb.load(fixtures / "finetuning-v1" / "base", tiny.tokenizer())
    examples, settings = json.loads((fixtures / "finetuning-v1" / "examples.json").read_text()), RUN | {"lora": 1}
    run = shutil.copytree(fixtures / "finetuning-v2", tmp_path / "run")
    resumed = wb.finetune(base, examples, checkpoint=run, **settings)
    assert "Resuming from step 2" in capsys.readouterr().err
    close(tiny.logits(resumed, IDS), tiny.logits(wb.finetune(base, examples, **settings), IDS))


@pytest.mark.parametrize("rate", [30.0, 1e30])
def test_a_diverging_run_raises_and_keeps_its_best_state(llama, rate):
    with pytest.raises(wb.WorkbenchError, match=r"Lower learning_rate.*\.model is the best state") as caught:
        wb.finetune(llama, EXAMPLES, **RUN | {"learning_rate": rate})
    close(tiny.logits(caught.value.model, IDS), tiny.logits(llama, IDS), 0)


def test_examples_are_read_from_files_and_tables(tmp_path):
    expected = ["One café.", CHAT]
    (tmp_path / "a.jsonl").write_text(
        f'{{"text": "One café.", "id": 1}}\r\n\r\n{json.dumps({"messages": CHAT})}', "utf-8-sig"
    )
    (tmp_path / "a.json").write_text(json.dumps(expected))
    frame = pd.DataFrame([{"text": expected[0]}, {"messages": CHAT}])
    for source in (tmp_path / "a.jsonl", str(tmp_path / "a.json"), frame, iter(expected)):
        assert read_examples(source) == expected
    (tmp_path / "a.txt").write_text("One café.\r\n\r\nTwo, three.\r\n", "utf-16", newline="")
    (tmp_path / "a.csv").write_text('text\nOne café.\n"Two, three."\n', "utf-8")
    assert read_examples(tmp_path / "a.txt") == read_examples(tmp_path / "a.csv") == ["One café.", "Two, three."]


def test_bad_input(llama, monkeypatch):
    for examples, options, message in (
        ([], {}, "no examples"),
        (["fine", " "], {}, "Example 2: The example is empty"),
        ([CHAT[:2]], {}, "Example 1: The conversation has no reply"),
        (CHAT, {}, "inside another list"),
        ([{"prompt": "a"}], {}, "needs 'text', 'messages'"),
        (["fine", TEXT[0] * 9], {}, "Example 2: It has .* context holds 256"),
        ("one text", {}, "as a list"),
        ("missing.jsonl", {}, "no such file"),
        (["same text"] * 3, {"held_out": 0.5}, "No example can be held out"),
        (EXAMPLES, {"held_out": 0}, "share between 0 and 1"),
        (EXAMPLES, {"held_out": [""]}, "held_out: Example 1"),
        (EXAMPLES, {"lora": True}, "rank"),
        (EXAMPLES, {"lora": 2, "embeddings": True}, "Leave out lora or embeddings"),
        (EXAMPLES, {"learning_rate": 0}, "above 0"),
        (EXAMPLES, {"epochs": 0}, "epochs must be"),
    ):
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.finetune(llama, examples, **options)
    monkeypatch.setattr("workbench.model.memory.free_bytes", lambda device: 9 * llama.n_parameters)
    with pytest.raises(wb.WorkbenchError, match=r"GB is free.*lora=8"):
        wb.finetune(llama, EXAMPLES)
    assert wb.finetune(llama, EXAMPLES, lora=1, epochs=1)
