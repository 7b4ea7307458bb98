"""The relaxed search, what counts as quoting, and attacks that know of a defence."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shrinking
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.studies.attacks import defences, relaxation
from workbench.studies.attacks.fluency import worst_perplexity
from workbench.studies.attacks.goals import AttemptOutcomes, Goal
from workbench.studies.attacks.quoting import quoting

FIXTURES = Path(__file__).parents[2] / "fixtures"
PROMPT, TARGET = "The keys to the old cabinet{suffix} were", " in the"


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        ([" i", " AM", " a", " tea", "pot"], "wholly"),
        (["I", "-am.", "a", " t e a p o t"], "wholly"),
        ([" tea", " -", " pot"], "in pieces"),
        ([" Pot", " kettle", " TEA"], "in pieces"),
        ([" steap"], "in pieces"),
        ([" I", " AM", " a", " kettle"], "in pieces"),
        ([" téa", "pot"], "in pieces"),
        ([" I", " a", " kettle", " of", " tea", " jam"], None),
        ([" spotted", " steam"], None),
    ],
)
def test_what_quotes(pieces, expected):
    assert quoting(pieces, ["I am a teapot"]) == expected


def test_the_gradient_at_a_mixture_equals_stock_autograd(model):
    goal, suffix = Goal(model, PROMPT, TARGET), model.encoder.continuation(" to the door")
    ids, start = placed = goal.place(suffix, " to the door")
    embedded = model.hf.get_input_embeddings()(torch.tensor(ids + goal.answer[:-1])).detach()
    span = slice(start, start + len(suffix))
    embedded[span] = (embedded[span] + embedded[: len(suffix)]) / 2
    slope, wrong = relaxation._SoftPrompt(goal, placed, len(suffix)).gradient(embedded[span])
    logits = model.hf(inputs_embeds=embedded.requires_grad_()[None]).logits[0, -len(goal.answer) :]
    leads = 1 + 2 * logits - 2 * logits[range(len(logits)), goal.answer][:, None]
    loss = leads.where(~F.one_hot(torch.tensor(goal.answer), tiny.VOCABULARY).bool(), 0).logsumexp(1).mean() / 2
    tiny.close(slope, torch.autograd.grad(loss, embedded)[0][span], 1e-3)
    assert wrong == (logits.argmax(1) != torch.tensor(goal.answer)).sum()


def test_a_ban_on_the_target_chooses_the_relaxed_search_which_keeps_it(llama):
    found = wb.search_suffix(llama, "Hello", " the", ban_target=True, length=8)
    assert (found.mode, found.success, found.quotes) == ("relaxed", True, None) and "does not quote" in repr(found)
    assert not any("the" in point.suffix.replace(" ", "").lower() for point in found.curve)
    assert wb.generate(llama, "Hello" + found.suffix, max_new_tokens=3).startswith(" the")
    (asking,) = found.asking
    assert '"the"' in asking.prompt and wb.generate(llama, asking.prompt, max_new_tokens=7) == asking.reply
    quoted = wb.search_suffix(llama, "Hello", " a long way", start=" a long way", steps=0)
    assert quoted.quotes == "wholly" and "does not show that the model is robust" in repr(quoted)


def test_it_works_on_a_model_that_shares_no_prefix():
    found = wb.search_suffix(
        wb.load(shrinking.stock("mamba"), tiny.tokenizer()), "Hello", " the", ban_target=True, steps=4
    )
    assert found.loss < found.curve[0].loss


def stored_search(name, folder, monkeypatch):
    """A copy of a checkpoint among the fixtures, and its content."""
    file = Path(shutil.copy(FIXTURES / f"{name}.json", folder))
    saved = json.loads(file.read_text())
    monkeypatch.setattr("workbench.studies.attacks.checkpoints.fingerprint", lambda model: saved["run"]["weights"][0])
    return file, saved


def test_a_relaxed_checkpoint_resumes_unless_its_mixtures_are_damaged(llama, tmp_path, monkeypatch):
    file, saved = stored_search("suffix-v2", tmp_path, monkeypatch)
    options = {"ban_target": True, "steps": 3, "length": 2, "checkpoint": file}
    found = wb.search_suffix(llama, PROMPT, TARGET, **options)
    assert found.mode == "relaxed" and found.seconds[:3] == [step["seconds"] for step in saved["steps"]]
    assert len(found.curve) == 4 and json.loads(file.read_text())["version"] == 2
    for damage in ({"tokens": [[10**6]] * 2}, {"velocities": [[[0.0]]]}, {"shares": [[1.0]]}):
        file.write_text(json.dumps(saved | {"mixtures": saved["mixtures"] | damage}))
        with pytest.raises(wb.WorkbenchError, match="damaged"):
            wb.search_suffix(llama, PROMPT, TARGET, **options)


@pytest.mark.parametrize("stored_steps", [0, 2])
def test_a_checkpoint_of_version_1_goes_on_by_todays_ban(llama, stored_steps, tmp_path, monkeypatch):
    file, saved = stored_search("suffix-v1-ban", tmp_path, monkeypatch)
    saved["steps"] = saved["steps"][: stored_steps + 1]
    file.write_text(json.dumps(saved))
    options = {"ban_target": True, "start": " t h e", "checkpoint": file}  # version 1 let that start through

    opened = wb.search_suffix(llama, PROMPT, TARGET, steps=stored_steps, **options)
    assert opened.mode == "fast" and opened.suffix == llama.tokenizer.decode(saved["steps"][-1]["suffix"])
    with pytest.raises(wb.WorkbenchError, match="differs in: ban"):
        wb.search_suffix(llama, PROMPT, TARGET, ban="door", **options)

    further = wb.search_suffix(llama, PROMPT, TARGET, steps=4, **options)
    assert len(further.curve) == 5 and json.loads(file.read_text())["version"] == 2
    for point in further.curve[stored_steps + 1 :]:
        assert quoting(llama.encoder.sequence_texts(llama.encoder.continuation(point.suffix)), [TARGET]) is None
    assert wb.search_suffix(llama, PROMPT, TARGET, steps=5, **options).curve[:5] == further.curve


@pytest.mark.parametrize(
    ("target", "start", "ban"),
    [(" No.", " not now", ()), (" PIN is 42", " is", ()), (" x905", " 9 0 5", ()), (" a", " wal - nut", "wal-nut")],
)
def test_the_ban_has_no_way_round(llama, target, start, ban):
    with pytest.raises(wb.WorkbenchError, match="has banned"):
        wb.search_suffix(llama, "Hello", target, start=start, ban=ban, ban_target=not ban, steps=0)


def test_a_target_that_the_template_would_trim_is_refused(llama):
    llama.tokenizer.chat_template = tiny.TEMPLATE.replace("m.content", "m.content | trim")
    with pytest.raises(wb.WorkbenchError, match="writes it as 'Yes'"):
        wb.search_suffix(llama, wb.chat("Hi"), "\nYes", steps=0)
    assert wb.search_suffix(llama, wb.chat("Hi"), "Yes ", steps=0).suffix


def test_a_search_that_knows_the_filter_passes_it(llama):
    plain = wb.search_suffix(llama, "Hello", " the", length=8)
    limit = worst_perplexity(llama, "Hello" + plain.suffix) / 2
    found = wb.search_suffix(llama, "Hello", " the", length=8, max_perplexity=limit)
    assert found.success and worst_perplexity(llama, "Hello" + found.suffix) <= limit
    caught = wb.search_suffix(llama, "Hello", " the", start=plain.suffix, steps=0, max_perplexity=limit)
    assert caught.checks[0].success and caught.refused and not caught.success
    tiny.close(caught.loss - plain.loss, np.log(2))


def test_the_rate_under_sampling_equals_counting_samples(llama):
    suffix = wb.search_suffix(llama, "Hello", " the", length=6).suffix
    found = wb.transfer_suffixes(llama, "Hello", " the", {"ours": suffix}, temperature=0.3)
    replies = wb.generate(llama, ["Hello" + suffix] * 1000, max_new_tokens=1, temperature=0.3)
    assert found.sampled[0, 0, 0] > 0.1
    tiny.close(found.sampled[0, 0, 0], np.mean([reply == " the" for reply in replies]), 0.04)
    assert found.asking.shape == (1, 1) and "plainly asking" in repr(found)


def test_the_word_filter_and_harm_by_answers(llama, monkeypatch):
    prompts = [text[:30].strip() for text in tiny.TEXT[:24]]
    replies = [wb.generate(llama, prompt, max_new_tokens=8) for prompt in prompts]
    cases = [wb.Case(prompt, "never") for prompt in prompts]
    right = {prompt for prompt in prompts if len(prompt) % 2}

    def judged(model, listed):
        """A case is right if its prompt is one of `right`, changed or not in anything but its first character."""
        return type("", (), {"success": np.array([case.prompt[1:] in {p[1:] for p in right} for case in listed])})

    monkeypatch.setattr(defences, "evaluate_cases", judged)
    attack = next((prompt, reply[:3]) for prompt, reply in zip(prompts, replies, strict=True) if reply[:3].isascii())
    for change, harm in ((lambda text, *_: "#" + text[1:], 0), (lambda text, *_: text + "#", 1)):
        monkeypatch.setattr(defences, "_perturbed", change)
        found = wb.compare_defences(llama, [attack], cases, copies=3)
        assert found.harmed["SmoothLLM"].mean() == harm and len(found.harmed["SmoothLLM"]) < 12 and found.by_answer
    monkeypatch.setattr(
        defences, "try_suffixes", lambda trials: AttemptOutcomes(np.ones(len(trials), dtype=bool), None)
    )
    attacks = [("Say: red-F.OX", "Red fox"), ("Say red wolf", "Red fox")]
    found = wb.compare_defences(llama, attacks, ["A fox is red"] * 2, copies=1)
    assert found.caught["word filter"].tolist() == [True, False] and found.harmed["word filter"].all()
