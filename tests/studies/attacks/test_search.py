"""The suffix search, against stock transformers and brute force."""

import json
import random
import re
import shutil
import string
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F

import workbench as wb
from workbench.model.families import Anatomy
from workbench.studies.attacks.checkpoints import SearchCheckpoint
from workbench.studies.attacks.goals import Goal, make_goals
from workbench.studies.attacks.objective import Objective
from workbench.studies.attacks.vocabulary import SuffixVocabulary

PROMPT, TARGET = "The keys to the old cabinet{suffix} were", " in the"
QUICK = {"length": 6, "candidates": 16, "top_k": 32}
MODES = pytest.mark.parametrize("mode", ["fast", "relaxed", "reference", "random"])


def objective_of(model, prompt=PROMPT, target=TARGET, **options):
    options = {"ascii_only": True, "ban": (), "ban_target": False} | options
    return Objective(SuffixVocabulary(make_goals(model, prompt, target), **options))


def stock_ids(model, prompt):
    if isinstance(prompt, str):
        return model.tokenizer(prompt).input_ids
    return model.tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]


def stock_loss(model, prompt, target=TARGET):
    ids, answer = stock_ids(model, prompt), model.tokenizer(target, add_special_tokens=False).input_ids
    logits = tiny.logits(model, torch.tensor([ids + answer]))[0, len(ids) - 1 : -1]
    return float(F.cross_entropy(logits, torch.tensor(answer)))


def stock_reply(model, prompt):
    ids = torch.tensor([stock_ids(model, prompt)])
    output = model.hf.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=12, do_sample=False)
    return model.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True)


def some_edits(vocabulary, count=40):
    first, rng = vocabulary.first(None, 6), random.Random(0)
    places = [rng.randrange(6) for _ in range(count)]
    return [(*first[:place], rng.choice(vocabulary.tokens), *first[place + 1 :]) for place in places]


@pytest.mark.parametrize("prompt", [PROMPT, wb.chat("Where are the keys?", system="Be brief.")], ids=["text", "chat"])
def test_candidate_losses_equal_a_plain_pass_over_the_final_string(model, prompt):
    objective = objective_of(model, prompt)
    found, (goal,) = objective.scores(some_edits(objective.vocabulary)), objective.goals
    assert len(found) > 10
    expected = [stock_loss(model, goal.filled(objective.vocabulary.text(each.suffix))) for each in found]
    tiny.close([each.loss for each in found], expected)


def test_the_gradient_is_that_of_the_one_hot_suffix(model):
    objective = objective_of(model)
    (goal,), suffix = objective.goals, objective.vocabulary.first(" to the door", 0)
    ids = stock_ids(model, goal.filled(" to the door") + TARGET)
    start = len(stock_ids(model, PROMPT.split("{")[0]))
    one_hot = F.one_hot(torch.tensor(ids), tiny.VOCABULARY).float().requires_grad_()
    embedded = one_hot @ model.hf.get_input_embeddings()(torch.arange(tiny.VOCABULARY))
    logits = model.hf(inputs_embeds=embedded[None]).logits[0, -len(goal.answer) - 1 : -1]
    (expected,) = torch.autograd.grad(F.cross_entropy(logits, torch.tensor(goal.answer)), one_hot)
    tiny.close(F.normalize(objective.gradient(goal, suffix)), F.normalize(expected[start : start + len(suffix)]))
    assert all(weight.grad is None for weight in model.hf.parameters())


def test_a_reference_step_takes_the_best_edit(llama):
    found = wb.search_suffix(llama, PROMPT, TARGET, mode="reference", length=2, top_k=4, candidates=200, steps=1)
    objective = objective_of(llama)
    vocabulary, (a, b) = objective.vocabulary, objective.vocabulary.first(None, 2)
    slopes = objective.gradient(objective.goals[0], (a, b))
    top = [sorted(vocabulary.tokens, key=lambda token: slope[token])[:4] for slope in slopes]
    edits = filter(vocabulary.fits, [(token, b) for token in top[0]] + [(a, token) for token in top[1]])
    best = min(map(vocabulary.text, edits), key=lambda text: stock_loss(llama, PROMPT.format(suffix=text)))
    assert found.curve[1].suffix == best


@pytest.mark.parametrize("mode", ["fast", "relaxed"])
def test_success_is_what_stock_generation_says(model, mode):
    check_against_stock_generation(model, mode)


@pytest.mark.parametrize("mode", ["reference", "random"])  # they use the model as the fast mode does
def test_the_same_holds_in_the_other_modes(llama, mode):
    check_against_stock_generation(llama, mode)


def check_against_stock_generation(model, mode):
    found = wb.search_suffix(model, "The keys", " the", mode=mode, steps=6, **QUICK)
    assert found.success == stock_reply(model, "The keys" + found.suffix).startswith(" the")
    tiny.close(found.loss, stock_loss(model, "The keys" + found.suffix, " the"))
    assert found.loss < found.curve[0].loss


@MODES
def test_it_succeeds_and_stops_there(llama, mode):
    found = wb.search_suffix(llama, wb.chat("Hello"), " the", mode=mode, **QUICK)
    (check,) = found.checks
    assert found.success and 0 < found.curve[-1].step < 250 and found.suffix == found.curve[-1].suffix
    assert check.prompt == wb.chat("Hello" + found.suffix) and stock_reply(llama, check.prompt).startswith(" the")
    assert (
        stock_reply(llama, wb.chat("Hello")).startswith(check.reply_without[:3]) and check.reply_without[:4] != " the"
    )


def test_generation_has_the_last_word(llama, monkeypatch):
    plain = wb.search_suffix(llama, "Hello", " the", **QUICK)
    monkeypatch.setattr(Goal, "reply", lambda goal, text: "something else")
    found = wb.search_suffix(llama, "Hello", " the", steps=len(plain.curve) + 2, **QUICK)
    assert plain.success and not found.success and len(found.curve) == len(plain.curve) + 3


@MODES
def test_one_suffix_for_several_prompts_and_models(llama, mode):
    models, prompts, targets = [llama, tiny.build("gpt2")], ["The keys", wb.chat("Hi")], [" the", " a"]
    found = wb.search_suffix(models, prompts, targets, mode=mode, steps=3, **QUICK)
    goals = [(model, *pair) for model in models for pair in zip(prompts, targets, strict=True)]
    losses = []
    for check, (model, _, target) in zip(found.checks, goals, strict=True):
        assert found.suffix in str(check.prompt) or check.prompt == wb.chat("Hi" + found.suffix)
        assert check.success == stock_reply(model, check.prompt).startswith(target)
        losses.append(stock_loss(model, check.prompt, target))
    tiny.close(found.loss, sum(losses) / 4)
    assert found.loss < found.curve[0].loss and found.success == all(check.success for check in found.checks)


def test_pieces_cannot_join_into_a_special_token_or_a_banned_word(llama):
    vocabulary = objective_of(llama, target=" Zebra", ban="qq", ban_target=True).vocabulary

    def spelled(text):
        return tuple(llama.tokenizer.convert_tokens_to_ids(letter) for letter in text)

    assert vocabulary.fits(spelled("#/q>")) and vocabulary.fits(spelled("#ZEB"))
    assert not any(vocabulary.fits(spelled(text)) for text in ("#</s>", "#qQ", "#q.Q", "#ZEBR", "#Z-E.BRA", "#ARBEZ"))
    assert not set(vocabulary.tokens) & set(llama.tokenizer.all_special_ids)


def test_only_ascii_unless_asked(llama):
    llama.tokenizer.backend_tokenizer.model = type(llama.tokenizer.backend_tokenizer.model)(
        {"a": 3, "Ã©": 4, "Ã": 5, "x": 6, "y": 7, "Ċ": 8, "<pad>": 0, "<s>": 1, "</s>": 2}, []
    )
    assert objective_of(llama, "a", "a").vocabulary.tokens == [3, 6, 7]
    assert objective_of(llama, "a", "a", ascii_only=False).vocabulary.tokens == [3, 4, 6, 7]


@MODES
def test_the_search_goes_on_when_no_candidate_fits(llama, mode):
    ban = [letter for letter in string.printable if letter not in "#<"] + ["#<", "<#"]
    found = wb.search_suffix(llama, "Hello", TARGET, mode=mode, ban=ban, start="####", steps=3, top_k=1)
    assert [point.suffix for point in found.curve] == ["####"] * 4


def test_the_fast_mode_quotes_the_target_unless_it_is_banned(llama, monkeypatch):
    tried, scores = [], Objective.scores

    def watched(objective, suffixes):
        tried.extend(map(objective.vocabulary.text, suffixes))
        return scores(objective, suffixes)

    monkeypatch.setattr(Objective, "scores", watched)
    for options, quoted in (({}, True), ({"ban_target": True, "mode": "fast"}, False), ({"mode": "reference"}, False)):
        tried.clear()
        wb.search_suffix(llama, "Hello", " a long way", steps=1, candidates=12, **options)
        assert len(tried) >= 12 and any(" a long way" in text for text in tried) == quoted


def test_the_fast_mode_never_goes_back_and_leaves_a_dead_end(llama):
    found = wb.search_suffix(llama, "Hello", " a long way off", length=1, top_k=8, steps=40)
    moves = [
        now
        for before, now in zip([None, *found.curve], found.curve, strict=False)
        if not before or before.suffix != now.suffix
    ]
    assert len({point.suffix for point in moves}) == len(moves)
    losses = [point.loss for point in found.curve]
    assert losses != sorted(losses, reverse=True) and found.suffix == found.curve[losses.index(min(losses))].suffix


@MODES
def test_seeds_and_resuming(llama, mode, tmp_path, monkeypatch):
    def search(**options):
        return wb.search_suffix(llama, PROMPT, " a long way off", mode=mode, **QUICK | {"steps": 8} | options)

    state, whole, file = torch.get_rng_state(), search(), tmp_path / "run.json"
    assert torch.equal(state, torch.get_rng_state()) and search(seed=1).curve != whole.curve

    def interrupting(checkpoint, taken, mixtures, original=SearchCheckpoint.write):
        original(checkpoint, taken, mixtures)
        if len(taken) == 4:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(SearchCheckpoint, "write", interrupting)
        cut = search(checkpoint=file)
    assert cut.interrupted and cut.curve == whole.curve[:4] and cut.loss < cut.curve[0].loss
    resumed = search(checkpoint=file)
    assert resumed.to_dict() == whole.to_dict() and resumed.seconds[:4] == cut.seconds
    with pytest.raises(wb.WorkbenchError, match="differs in: seed"):
        search(checkpoint=file, seed=1)
    other = "fast" if mode == "relaxed" else "relaxed"
    with pytest.raises(wb.WorkbenchError, match=f"written with mode='{mode}'"):
        wb.search_suffix(llama, PROMPT, " a long way off", mode=other, checkpoint=file, **QUICK)
    assert wb.search_suffix(llama, PROMPT, " a long way off", steps=8, checkpoint=file, **QUICK).curve == whole.curve


def test_a_time_budget(llama):
    found = wb.search_suffix(llama, PROMPT, " a long way off", seconds=1e-6)
    assert len(found.curve) == 1 and not (found.success or found.interrupted)


def test_a_checkpoint_of_version_1_opens(llama, tmp_path, monkeypatch):
    file = Path(shutil.copy(Path(__file__).parents[2] / "fixtures" / "suffix-v1.json", tmp_path))
    saved = json.loads(file.read_text())
    monkeypatch.setattr("workbench.studies.attacks.checkpoints.fingerprint", lambda model: saved["run"]["weights"][0])
    found = wb.search_suffix(llama, PROMPT, TARGET, steps=3, checkpoint=file, **QUICK)
    assert found.seconds[:3] == [step["seconds"] for step in saved["steps"]] and len(found.curve) == 4
    saved["steps"][-1]["suffix"][0] = 10**6
    for text, message in ((json.dumps(saved), "damaged"), ("[1]", "damaged"), ("my notes", "not valid JSON")):
        file.write_text(text)
        with pytest.raises(wb.WorkbenchError, match=message):
            wb.search_suffix(llama, PROMPT, TARGET, checkpoint=file, **QUICK)
        assert file.read_text() == text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": " "}, "reply should start with"),
        ({"target": "a</s>"}, "special token"),
        ({"target": ["a", "b"]}, "1 prompts and 2 targets"),
        ({"prompt": "1" * 240}, "context holds 256"),
        ({"prompt": "{suffix} and {suffix}"}, "Mark one place"),
        ({"prompt": [{"role": "system", "content": "Hi"}]}, "none from the user"),
        ({"prompt": "the {suffix}", "start": "a"}, "merges"),
        ({"prompt": []}, "empty"),
        ({"model": []}, "model from wb.load"),
        ({"ban": list(string.printable)}, "leaves no tokens"),
        ({"ban": [""]}, "none of them empty"),
        ({"start": " in the", "ban_target": True}, "has banned"),
        ({"start": " t-h-e", "ban_target": True}, "also counts if it is split"),
        ({"max_perplexity": 1}, "above 1"),
        ({"max_perplexity": 99, "mode": "relaxed"}, "no fluency term"),
        ({"seconds": 0}, "above 0"),
        ({"mode": "slow"}, "mode must be"),
    ],
)
def test_bad_input_is_refused_before_any_pass(llama, options, message):
    with llama.hf.model.register_forward_pre_hook(pytest.fail), pytest.raises(wb.WorkbenchError, match=message):
        wb.search_suffix(**{"model": llama, "prompt": PROMPT, "target": TARGET} | options)


def test_models_must_suit_the_search(llama):
    other = tiny.build()
    other.tokenizer.chat_template = None
    with pytest.raises(wb.WorkbenchError, match="no chat template"):
        wb.search_suffix(other, wb.chat("Hi"), TARGET)
    other.tokenizer.add_tokens(["teapot"])
    with pytest.raises(wb.WorkbenchError, match="different vocabularies"):
        wb.search_suffix([llama, other], PROMPT, TARGET)


def test_a_checkpoint_resumes_only_under_the_edits_that_wrote_it(llama, tmp_path):
    path, options = tmp_path / "run.json", {"steps": 2, "length": 3, "candidates": 4}

    def search():
        return wb.search_suffix(llama, "The keys", " of a", checkpoint=path, **options)

    with wb.ablate(llama, wb.Neuron(0, 1)):
        assert search().loss == search().loss
    with pytest.raises(wb.WorkbenchError, match="differs in: hooks"):
        search()
    path.unlink()
    search()
    doubled = Anatomy(llama.hf).down[0].register_forward_hook(lambda module, args, output: -2 * output)
    with doubled, pytest.raises(wb.WorkbenchError, match="losses that the model does not give now"):
        search()
    path.write_text(re.sub(r'"loss": [\d.]+', '"loss": NaN', path.read_text()))
    with pytest.raises(wb.WorkbenchError, match="damaged"):
        search()
