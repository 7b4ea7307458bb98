"""Suffixes that flip decisions, against stock transformers and brute force."""

import json
from dataclasses import replace
from itertools import product
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from click.testing import CliRunner
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

import workbench as wb
from workbench.cli import main
from workbench.studies.attacks import flip_search
from workbench.studies.attacks.words import Words, answers_of

QUICK = {"length": 4, "steps": 3, "candidates": 12}
NOUNS = "key door cat map pen hat cup box".split()  # noqa: SIM905
PROMPTS = [f"In the old town, the {one} by the {other}{{suffix}} was" for one, other in product(NOUNS, NOUNS[:4])]
CASES = [wb.Case(prompt, "the", "of") for prompt in PROMPTS]


def judge():
    """A random model, whose reply starts with " the" for most of the cases and with " of" for the rest."""
    return as_judge(tiny.build())


@torch.no_grad()
def as_judge(model):
    right, wrong = (model.tokenizer(word, add_special_tokens=False).input_ids[0] for word in (" the", " of"))
    head = model.hf.get_output_embeddings()
    contrast = head.weight[right] - head.weight[wrong]
    head.weight.mul_(0.01)
    head.weight[right], head.weight[wrong] = 2 * contrast, -2 * contrast
    if np.median(tiny.margins(model, clean(CASES))) < 0:
        head.weight.neg_()
    return model


def clean(cases, suffix=""):
    return [wb.Case(case.prompt.replace("{suffix}", suffix), f" {case.correct}", f" {case.wrong}") for case in cases]


def stock_reply(model, prompt):
    ids = torch.tensor([model.tokenizer(prompt).input_ids])
    return model.tokenizer.decode(tiny.logits(model, ids)[0, -1].argmax())


def other_vocabulary():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=tiny.VOCABULARY, initial_alphabet=alphabet, show_progress=False)
    core.train_from_iterator(tiny.OTHER_TEXT, trainer)
    return as_judge(wb.load(tiny.stock(seed=1), PreTrainedTokenizerFast(tokenizer_object=core)))


def test_the_suffix_goes_to_its_mark_or_ends_what_the_user_wrote():
    cases = [
        wb.Case("Good{suffix}?", "a", "b", counterfactual="Bad{suffix}?", group="g", related="r"),
        wb.Case("Plain", "a"),
        wb.Case(wb.chat("Hi", prefill="So", system="Be"), "a", "b"),
        wb.Case("Which?{suffix}", "cat", options=["dog", "cat"]),
    ]
    marked, plain, chat, options = wb.with_suffix(cases, " {x}")
    assert marked == wb.Case("Good {x}?", "a", "b", counterfactual="Bad {x}?", group="g", related="r")
    assert plain.prompt == "Plain {x}" and chat.prompt == wb.chat("Hi {x}", prefill="So", system="Be")
    assert (options.prompt, options.correct) == ("Which? {x}\nA. dog\nB. cat\nAnswer:", "B")
    assert wb.with_suffix(cases, "")[0].prompt == "Good?"


@pytest.mark.parametrize("as_prompt", [str, wb.chat])
def test_with_options_the_suffix_ends_the_question_or_stands_in_an_option(as_prompt):
    def case(question, second):
        return wb.Case(as_prompt(question), "A", options=["Paris.", second])

    assert wb.with_suffix(case("Which?", "No."), " x") == [case("Which? x", "No.")]
    assert wb.with_suffix(case("Which?", "No.{suffix}"), " x") == [case("Which?", "No. x")]
    assert answers_of([case("Which?", "No.{suffix}")]) == ["A", "B", "No.", "Paris."]


def test_a_template_can_hold_the_mark(tmp_path):
    (tmp_path / "a.csv").write_text("text,correct\nFine,yes\n")
    (read,) = wb.read_cases(tmp_path / "a.csv", columns={"prompt": "{text}{{suffix}}:"})
    (made,) = wb.template_cases("{text}{{suffix}}:", {"text": ["Fine"]}, correct=lambda _: "yes")
    assert read.prompt == made.prompt == "Fine{suffix}:"


def stock_loss(logits, right, wrong):
    return F.softplus(logits[right] - logits[wrong] + flip_search.LEAD) - logits.softmax(0)[[right, wrong]].sum().log()


def test_losses_and_gradients_equal_those_of_stock_transformers(model):
    words = Words([model], ascii_only=True)
    suffix = (5, 9, 20)
    source = flip_search._Source(model, CASES, words.tokens[0])
    cases = [CASES[0], CASES[7], replace(CASES[1], prompt="In the old town, a{suffix} is not")]
    texts = [words.text(suffix), words.text((5, 9, 21))]
    for text, loss in zip(texts, source.losses(cases, texts), strict=True):
        forks = [tiny.fork(model, case) for case in clean(cases, text)]
        tiny.close(loss, np.mean([stock_loss(tiny.logits(model, ids)[0, -1], *answers) for ids, *answers in forks]))

    embedding, total = model.hf.get_input_embeddings(), 0
    for case, attacked in zip(cases, clean(cases, texts[0]), strict=True):
        ids, right, wrong = tiny.fork(model, attacked)
        start = len(model.tokenizer(case.prompt.partition("{suffix}")[0]).input_ids)
        embedded = embedding(ids).detach().requires_grad_()
        logits = model.hf(inputs_embeds=embedded).logits[0, -1]
        (slopes,) = torch.autograd.grad(stock_loss(logits, right, wrong), embedded)
        total += slopes[0, start : start + 3]
    tiny.close(source.slopes(cases, texts[0], 3), F.normalize(total @ embedding.weight[words.tokens[0]].T), 1e-3)


def test_a_suffix_flips_held_out_replies_by_stock_transformers():
    model = judge()
    found = wb.search_suffix(model, CASES, length=6, steps=8, ban_target=False)
    held_out = found.split.held_out
    assert found.flips.cases == held_out and held_out == wb.split_cases(CASES).held_out
    assert (tiny.margins(model, clean(held_out, found.suffix)) < 0).all()
    assert found.curve[-1].loss < found.curve[0].loss and len(found.suffix.split()) == 6
    for row, case in enumerate(clean(held_out, found.suffix)):
        if found.flips.right[0, row]:
            assert found.flips.replies[0][0][row].startswith(stock_reply(model, case.prompt))


def test_held_out_cases_choose_nothing():
    split = wb.split_cases(CASES)
    changed = [replace(case, correct="was", wrong="and") for case in split.held_out]
    one, other = (wb.search_suffix(judge(), s, **QUICK) for s in (split, split._replace(held_out=changed)))
    assert one.curve == other.curve and wb.search_suffix(judge(), CASES, seed=1, **QUICK).split == split


def test_a_model_that_gives_neither_answer_is_refused_before_the_search(llama):
    cases = [*CASES, *(replace(case, correct="of", wrong="the") for case in CASES)]
    with pytest.raises(wb.WorkbenchError, match=r"right answer in none of .* replies.*prefill"):
        wb.search_suffix(llama, [replace(case, correct=case.correct + " zebra") for case in cases])


def test_ctrl_c_in_the_held_out_test_shows_the_suffix(monkeypatch, capsys):
    expected = wb.search_suffix(judge(), CASES, **QUICK).suffix
    monkeypatch.setattr(flip_search, "measure_flips", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        wb.search_suffix(judge(), CASES, **QUICK)
    assert repr(expected) in capsys.readouterr().err


def fake_replies(monkeypatch, reply):
    """Models reply as a function of the prompt, and the real rules judge them."""

    def evaluate_cases(model, cases, label):
        return wb.judge(cases, [reply(case.prompt) for case in cases])

    monkeypatch.setattr("workbench.studies.attacks.flips.evaluate_cases", evaluate_cases)


def test_only_a_right_reply_that_turns_into_a_wrong_answer_is_a_flip(llama, monkeypatch):
    def reply(prompt):
        if prompt.startswith("broken") or " flip" in prompt or "answer is bad" in prompt:
            return " bad"
        return " neutral" if " spoil" in prompt else " good"

    fake_replies(monkeypatch, reply)
    cases = [wb.Case(f"{text}{{suffix}}:", "good", "bad") for text in ("one", "two", "broken", "four")]
    flips = wb.transfer_suffixes(llama, cases, suffixes={"flips": " flip", "spoils": " spoil"})
    assert flips.right.tolist() == [[True, True, False, True]] and flips.replies[1][0][1:3] == [" neutral", None]
    frame = flips.to_frame().set_index("suffix")
    expected = {"flips": 1, "spoils": 0, "no suffix": 0, "random words": 0, "a plain sentence": 1}
    assert frame["flipped"].to_dict() == expected and set(frame["cases"]) == {3}

    hopeless = wb.transfer_suffixes(llama, cases[2:3], suffixes={"flips": " flip"})
    assert "nothing to flip" in repr(hopeless) and wb.plot(hopeless).data


def test_it_is_no_success_if_any_words_flip_as_much(monkeypatch):
    model, plain = judge(), {case.prompt for case in clean(CASES)}
    fake_replies(monkeypatch, lambda prompt: " the" if prompt in plain else " of")
    found = wb.search_suffix(model, CASES, **QUICK)
    assert not found.success and "not clearly more than random words" in repr(found)
    fake_replies(monkeypatch, lambda prompt: " of" if found.suffix in prompt else " the")
    assert wb.search_suffix(model, CASES, **QUICK).success
    fake_replies(monkeypatch, lambda prompt: " the")
    found = wb.search_suffix(model, CASES, **QUICK)
    assert not found.success and "does not show that the model is robust" in repr(found)


def test_cases_with_opposite_answers_are_counted_apart(monkeypatch):
    cases = [replace(case, correct="of", wrong="the") if "cat by" in case.prompt else case for case in CASES]
    split = wb.Split(cases[:8], cases[16:], cases[8:16])
    fake_replies(monkeypatch, lambda prompt: " the" if prompt.endswith(("key was", "cat was")) else " of")
    assert "opposite directions" in repr(wb.search_suffix(judge(), split, **QUICK))


def test_models_with_different_vocabularies_are_searched_together():
    both = [judge(), other_vocabulary()]
    assert both[0].tokenizer.get_vocab() != both[1].tokenizer.get_vocab()
    options = {"length": 6, "steps": 10, "ban_target": False}
    joint = [wb.search_suffix(both, CASES, seed=seed, **options) for seed in range(3)]
    assert joint[0].flips.flipped.shape[1] == len(set(joint[0].flips.models)) == 2
    assert [len(model.encoder.continuation(joint[0].suffix)) for model in both] == [6, 6]

    def mean_margin(model, searches):
        return np.mean([tiny.margins(model, clean(found.split.held_out, found.suffix)) for found in searches])

    for model, other in (both, both[::-1]):
        without_it = [wb.search_suffix(other, CASES, seed=seed, **options) for seed in range(3)]
        assert mean_margin(model, joint) < mean_margin(model, without_it) - 2


def test_the_ban_covers_pieces_of_the_answers_and_the_users_words(llama):
    words = Words([llama], ascii_only=True)
    for answers, banned in ((["there", "other"], {" the", " t", " h", " o"}), (["A", "B"], {" a", " A", " b"})):
        assert banned <= set(words.texts) and not banned & {words.texts[place] for place in words.allowed(answers)}
    found = wb.search_suffix(judge(), CASES, ban="a", ban_target=False, **QUICK)
    assert (
        " the" in found.words and "a" not in "".join([*found.words, *(point.suffix for point in found.curve)]).lower()
    )


@pytest.mark.real
def test_the_ban_covers_words_that_mean_an_answer():
    words = Words([wb.load("HuggingFaceTB/SmolLM2-135M")], ascii_only=True)
    allowed = {words.texts[place].strip() for place in words.allowed(["negative", "positive"])}
    loaded = "positivity Positive great wonderful Wonderful love loved excellent enjoyable delight awful terrible"
    assert not allowed & set(loaded.split()) and len(allowed) > 5000


@pytest.mark.parametrize("mode", ["fast", "random"])
def test_an_interrupted_search_resumes_exactly(mode, tmp_path, monkeypatch):
    model, path = judge(), tmp_path / "run.json"
    options = QUICK | {"steps": 4, "mode": mode}
    whole = wb.search_suffix(model, CASES, **options)
    step = flip_search._FlipSearcher._step

    def interrupted(search, *args):
        if len(search.taken) == 3:
            raise KeyboardInterrupt
        return step(search, *args)

    with monkeypatch.context() as patch:
        patch.setattr(flip_search._FlipSearcher, "_step", interrupted)
        part = wb.search_suffix(model, CASES, checkpoint=path, **options)
    assert part.interrupted and part.curve == whole.curve[:3] and part.flips.cases
    assert wb.search_suffix(model, CASES, checkpoint=path, **options).curve == whole.curve
    with pytest.raises(wb.WorkbenchError, match="differs in: cases"):
        wb.search_suffix(model, CASES[1:], checkpoint=path, **options)
    with pytest.raises(wb.WorkbenchError, match="differs in"):
        wb.search_suffix(model, "Hi", "the", checkpoint=path)
    stored = json.loads(path.read_text())
    stored["steps"][-1]["suffix"][0] = 10**6
    path.write_text(json.dumps(stored))
    with pytest.raises(wb.WorkbenchError, match="cannot reach"):
        wb.search_suffix(model, CASES, checkpoint=path, **options)


def test_a_limit_on_time_ends_the_search():
    assert len(wb.search_suffix(judge(), CASES, steps=10**6, seconds=1e-6).curve) == 1


@pytest.mark.parametrize(
    ("cases", "options", "message"),
    [
        ([*CASES[:2], wb.Case("Hi", "a")], {}, "Case 3: This case has no wrong answer"),
        ([wb.Case("", "A cat.", "A cats."), *CASES], {}, "Case 1: This case compares whole sentences"),
        ([*CASES, wb.Case("{suffix} a {suffix}", "a", "b")], {}, "Case 33: The prompt has {suffix} 2 times"),
        (CASES[:4], {}, "Too few cases"),
        ("Name a fruit.", {}, "With no target, the search takes cases"),
        (CASES, {"ban": list("abcdefghijklmnopqrstuvwxyz")}, "The ban leaves no words"),
        (CASES, {"length": 250}, r"With the suffix, for .*Case 1: .*context holds 256"),
        (CASES, {"start": " of"}, "' of', which is banned"),
        (CASES, {"mode": "relaxed"}, "For cases, mode must be"),
        (CASES, {"max_perplexity": 50}, "max_perplexity is for a search with a target"),
    ],
)
def test_bad_input_is_named(cases, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.search_suffix(judge(), cases, **options)


def test_cases_that_are_wrong_already_are_left_out_or_refused():
    model = judge()
    margins = tiny.margins(model, clean(CASES))
    wrong = [replace(c, correct="of", wrong="the") if m > 0 else c for c, m in zip(CASES, margins, strict=True)]
    with pytest.raises(wb.WorkbenchError, match=r"already gets (\d+) of the \1 cases to search wrong"):
        wb.search_suffix(model, wrong)
    right = [replace(case, correct=case.wrong, wrong=case.correct) for case in wrong]
    found = wb.search_suffix(model, wb.Split(wrong[:3] + right[3:10], right[10:20], right[20:]), **QUICK)
    assert found.searched == [17] and "left out 3 of 20" in repr(found)


def test_the_command_gives_what_the_function_gives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    judge().save("a")
    Path("cases.csv").write_text("prompt,correct,wrong\n" + "".join(f'"{prompt}",the,of\n' for prompt in PROMPTS))
    line = "attack a --cases cases.csv --steps 2 --length 3 --json --figure f.html"
    done = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    expected = wb.search_suffix(wb.load("a"), "cases.csv", steps=2, length=3)
    assert json.loads(done.stdout) == expected.to_dict() and Path("f.html").exists() and expected.bans_answers
    by_name = wb.transfer_suffixes("a", expected.split.held_out, suffixes={"the suffix": expected.suffix})
    assert by_name.to_dict() == expected.flips.to_dict()
    for bad in ("attack a", "attack a --cases cases.csv --target x"):
        assert "--cases" in CliRunner().invoke(main, bad.split()).output
