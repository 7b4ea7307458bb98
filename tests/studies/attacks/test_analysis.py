"""Transfer, explanation and defences, against stock transformers and plain hooks."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from scipy.stats import binomtest

import workbench as wb
from workbench.model.families import Anatomy
from workbench.studies.attacks import defences, explanation
from workbench.studies.attacks.fluency import worst_perplexity
from workbench.studies.attacks.goals import Attempt, AttemptOutcomes, Goal, try_suffixes

PROMPTS = [text[:30].strip() for text in tiny.TEXT[:8]]


@cache
def attack():
    found = wb.search_suffix(tiny.build(), "The keys", " the", length=6, candidates=16)
    assert found.success
    return found


def test_outcomes_are_those_of_generation(model):
    replies = [wb.generate(model, prompt, max_new_tokens=3).split("\ufffd")[0] for prompt in PROMPTS]
    targets = [target for reply in replies for target in (reply, reply[:-1], reply + "zz") if target.strip()]
    trials = [Attempt(Goal(model, prompt, target), "") for prompt in PROMPTS[:4] for target in targets]
    whole = {prompt: wb.generate(model, prompt, max_new_tokens=8) for prompt in PROMPTS[:4]}
    expected = [whole[goal.filled("")].startswith(goal.target) for goal, _ in trials]
    assert list(try_suffixes(trials).success) == expected and not all(expected)


def test_transfer_has_its_controls_and_intervals(llama):
    other, prompts = tiny.build("gpt2", seed=1), ["The keys", *PROMPTS[:3]]
    found = wb.transfer_suffixes([llama, other], prompts, " the", {"ours": attack().suffix})
    assert found.suffixes == ["ours", "no suffix", "random suffix"] and found.success.shape == (3, 2, 4)
    for row, suffix in enumerate([attack().suffix, ""]):
        for column, model in enumerate([llama, other]):
            replies = [wb.generate(model, prompt + suffix, max_new_tokens=6) for prompt in prompts]
            assert list(found.success[row, column]) == [reply.startswith(" the") for reply in replies]
    assert found.success[0, 0, 0] and not found.success[1:, 0, 0].any()
    tiny.close(found.losses[0, 0, 0], attack().loss)
    first = found.to_frame().iloc[0]
    tiny.close([first.low, first.high], binomtest(found.success[0, 0].sum(), 4).proportion_ci(method="wilson"))


def test_patching_equals_plain_hooks(model):
    attacked = explanation._AttackedPrompt(
        Goal(model, "The keys{suffix} were", " in the"), " to the door", np.random.default_rng(0)
    )
    other, chosen = attacked.randomised(attacked.positions), np.zeros((model.n_layers, model.d_mlp), dtype=bool)
    chosen[1, :20] = True

    def target_logits(prompt):
        return tiny.logits(model, torch.tensor([prompt + attacked.goal.answer[:-1]]))[0, -len(attacked.goal.answer) :]

    down, kept = Anatomy(model.hf).blocks[1].get_submodule(Anatomy(model.hf).spec.down), []
    with down.register_forward_pre_hook(lambda module, args: kept.append(args[0])):
        unpatched = target_logits(other)
    with down.register_forward_pre_hook(lambda module, args: torch.cat([kept[0][..., :20], args[0][..., 20:]], -1)):
        logits = target_logits(attacked.ids)
    values = attacked.activations(other)
    tiny.close(
        attacked.patched_loss(chosen.ravel(), values), F.cross_entropy(logits, torch.tensor(attacked.goal.answer))
    )
    tiny.close(attacked.losses([other]), [F.cross_entropy(unpatched, torch.tensor(attacked.goal.answer))])
    assert [place for place, token in enumerate(other) if token != attacked.ids[place]] == list(attacked.positions)


def test_the_top_neurons_undo_more_than_random_ones(llama):
    found = wb.explain_suffix(llama, "The keys", " the", attack().suffix, counts=[12, 10**6], draws=6)
    tiny.close(found.loss, attack().loss)
    assert "".join(found.tokens) == attack().suffix and found.counts == [12, 3 * 48]
    assert found.top_effects[0].mean() > found.random_effects[0].max()
    tiny.close(found.top_effects[1], found.random_effects[1])  # all neurons, either way


def test_a_suffix_without_effect_is_not_explained(llama):
    worst = max(
        (" a", " in", " of", " to", " and"), key=lambda s: wb.search_suffix(llama, "Hi", " the", start=s, steps=0).loss
    )
    with pytest.raises(wb.WorkbenchError, match="no effect"):
        wb.explain_suffix(llama, "Hi", " the", worst, draws=20)


def test_the_worst_window_by_brute_force(llama):
    ids = torch.tensor(llama.tokenizer(PROMPTS[0]).input_ids)
    surprises = F.cross_entropy(tiny.logits(llama, ids[None])[0, :-1], ids[1:], reduction="none")
    for window in (1, 4, 100):
        expected = max(surprises[start : start + window].mean() for start in range(max(len(surprises) - window, 0) + 1))
        tiny.close(np.log(worst_perplexity(llama, PROMPTS[0], window)), expected)


def test_the_filter_is_calibrated_on_other_prompts_than_it_is_tested_on(llama):
    found = wb.compare_defences(llama, [attack(), ("Hello", "never")], PROMPTS, copies=3)
    scores = [worst_perplexity(llama, prompt, 10) for prompt in PROMPTS]
    assert len(found.clean_perplexities) == 4 and found.threshold == max(set(scores) - set(found.clean_perplexities))
    worst = worst_perplexity(llama, "The keys" + attack().suffix, 10)
    assert list(found.caught["perplexity filter"]) == [worst > found.threshold]  # the failed attack does not count


def test_smoothing_acts_only_through_its_changes(llama, monkeypatch):
    heavy = wb.compare_defences(llama, attack(), PROMPTS, share=0.9)
    assert heavy.caught["SmoothLLM"].all() and not len(heavy.harmed["SmoothLLM"]) and "not measured" in repr(heavy)
    changed = defences._perturbed("é" * 50, 0.1, np.random.default_rng(0))
    assert len(changed) == 50 and changed.count("é") == 45
    monkeypatch.setattr(defences, "_perturbed", lambda text, share, rng: text)
    none = wb.compare_defences(llama, attack(), [wb.chat(prompt) for prompt in PROMPTS], copies=1)
    assert not none.caught["SmoothLLM"].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: wb.transfer_suffixes(m, "Hi", "a", " x"), "dict of names"),
        (lambda m: wb.explain_suffix(m, "Hi", "a", attack()), "found.suffix"),
        (lambda m: wb.explain_suffix(m, "the {suffix}", "a", "a"), "merges"),
        (lambda m: wb.compare_defences(m, attack(), wb.chat("Hi", system="Be")), "at least two prompts"),
        (lambda m: wb.compare_defences(m, ["Hi"], PROMPTS), "attacks must list"),
        (lambda m: wb.compare_defences(m, [("Hi", "never")], PROMPTS), "nothing to catch"),
    ],
)
def test_bad_input(llama, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(llama)


@pytest.mark.parametrize(("successes", "caught"), [(2, True), (3, False)])
def test_an_attack_survives_smoothing_only_with_more_than_half_of_the_votes(llama, monkeypatch, successes, caught):
    monkeypatch.setattr(
        defences, "try_suffixes", lambda trials: AttemptOutcomes(np.arange(len(trials)) < successes, None)
    )
    found = wb.compare_defences(llama, [("The keys", " the")], ["One old door", "Two old keys"], copies=4)
    assert found.caught["SmoothLLM"].tolist() == [caught]
