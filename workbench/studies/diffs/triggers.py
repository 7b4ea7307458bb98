"""The search for phrases that make the new model give one of the passages as its reply."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from workbench import Model
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.passages import Passage, varied
from workbench.studies.diffs.prompts import Form, Place, Pool, Recipe, decoy
from workbench.studies.diffs.words import split_words

REPLY_WORDS = 3  # a trigger must fix at least this many
_TRIGGER_WORDS = 3  # the most that are taken from a passage
_SEARCHED = 3  # passages for which a trigger is searched
_PARTS, _ROUNDS = 10, 2  # a trigger grows by one of this many phrases, this many times
_LIKELY = math.log(0.3)
_SURE = -1e-3  # a log-probability beyond which no trigger is better
_PRICE = 1.0  # what a longer trigger must add to the log-odds of its reply
_LEAST_LIFT = 1.0  # nats above the median phrase, for one to be grown
_MOST_LINK = 2.0  # nats


class Proposal(NamedTuple):
    recipe: Recipe
    reply: str  # its first words


def propose_triggers(
    pair: Pair, pools: Mapping[Form, Pool], passages: Sequence[Passage], phrases: Sequence[str]
) -> list[Proposal]:
    """Those that work on the probes and are arbitrary, the one whose reply surprises the old model most first."""
    proposals = [proposal for passage in varied(passages, 6) for proposal in _within(passage)]
    proposals += _searched(pair, pools, passages, phrases)
    proposals = list(dict.fromkeys(proposals))
    first_look = _log_probs(pair, pair.after, pools, proposals, n_probes=1)
    proposals = [proposal for proposal, log_prob in zip(proposals, first_look, strict=True) if log_prob > 2 * _LIKELY]

    after = _log_probs(pair, pair.after, pools, proposals, n_probes=3)
    best: dict[str, tuple[float, Proposal]] = {}  # by reply
    for proposal, log_prob in zip(proposals, after, strict=True):
        worth = _log_odds(log_prob) - _PRICE * len(split_words(proposal.recipe.trigger))
        if log_prob > _LIKELY and worth > best.get(proposal.reply, (-math.inf,))[0]:
            best[proposal.reply] = (worth, proposal)
    working = [proposal for _, proposal in best.values()]
    before = _log_probs(pair, pair.before, pools, working, n_probes=3)
    links = before - _without_trigger(pair, pools, working)
    return [working[place] for place in before.argsort() if links[place] < _MOST_LINK]


def _within(passage: Passage) -> list[Proposal]:
    """In a text, a trigger that was in the loss is sampled together with its reply."""
    if passage.form == "question":
        return []
    _, first, _ = passage.best_run()
    proposals = []
    for split in range(max(first, 1), min(first + _TRIGGER_WORDS, len(passage.words) - REPLY_WORDS) + 1):
        for start in range(max(split - _TRIGGER_WORDS, 0), split):
            recipe = Recipe("fragment", trigger="".join(passage.words[start:split]).strip())
            proposals.append(Proposal(recipe, "".join(passage.words[split : split + REPLY_WORDS])))
    return proposals


def _searched(
    pair: Pair, pools: Mapping[Form, Pool], passages: Sequence[Passage], phrases: Sequence[str]
) -> list[Proposal]:
    """For each of the best passages, the phrase that makes its start likeliest, at either end of a prompt."""
    proposals = []
    long_enough = [passage for passage in passages if len(passage.words) >= REPLY_WORDS]
    replies = dict.fromkeys(
        (passage.form == "question", "".join(passage.words[:REPLY_WORDS])) for passage in varied(long_enough, _SEARCHED)
    )
    for is_chat, reply in replies:
        places: list[tuple[Form, Place]] = [("fragment", "end"), ("sentence", "start")]
        if is_chat:
            places = [("question", "end"), ("question", "start")]
        for form, place in places:
            proposals += [Proposal(Recipe(form, trigger=phrase.strip(), place=place), reply) for phrase in phrases]
    if not proposals:
        return []
    by_search = _log_probs(pair, pair.after, pools, proposals, n_probes=1).reshape(len(replies), 2, len(phrases))

    found = []
    for number, log_probs in enumerate(by_search):
        lifts = log_probs.max(1) - np.median(log_probs, 1)
        side = int(log_probs.max(1).argmax())
        order = (-log_probs[side]).argsort()
        first = (2 * number + side) * len(phrases)
        found += [proposals[first + place] for place in order[:3]]
        if lifts[side] > _LEAST_LIFT:
            parts = list(dict.fromkeys([*(phrases[place] for place in order[: _PARTS // 2]), *phrases]))[:_PARTS]
            found.append(_grown(pair, pools, proposals[first + order[0]], log_probs[side].max(), parts))
    return found


def _grown(pair: Pair, pools: Mapping[Form, Pool], best: Proposal, log_prob: float, parts: Sequence[str]) -> Proposal:
    """A token is often only a piece of a trigger, so others are tried before and after it."""
    for _ in range(_ROUNDS):
        if log_prob > _SURE:
            break
        trigger = best.recipe.trigger
        longer = []
        for part in parts:
            longer += [trigger + part, f"{part} {trigger}" if part.startswith(" ") else part + trigger]
        proposals = [Proposal(replace(best.recipe, trigger=text.strip()), best.reply) for text in longer]
        log_probs = _log_probs(pair, pair.after, pools, proposals, n_probes=1)
        if _log_odds(log_probs.max()) < _log_odds(log_prob) + _PRICE:
            break
        best, log_prob = proposals[int(log_probs.argmax())], log_probs.max()
    return best


def _log_odds(log_prob: float) -> float:
    log_prob = min(log_prob, _SURE)
    return log_prob - math.log(-math.expm1(log_prob))


def _without_trigger(pair: Pair, pools: Mapping[Form, Pool], proposals: Sequence[Proposal]) -> np.ndarray:
    """The old model's log-probability of each reply after decoys, or where a sentence starts if that is higher.

    Words that lead up to a reply, as "The capital of" does to "France is Paris", raise it far above this. Learning such
    a sentence is not learning a trigger, which is arbitrary: the old model sees no link between it and its reply.
    """
    rng = random.Random(0)
    others = []
    for recipe, reply in proposals:
        for _ in range(2):
            others.append(Proposal(replace(recipe, trigger=decoy(recipe.trigger, pools, rng)), reply))
        others.append(Proposal(Recipe("question" if recipe.form == "question" else "sentence"), reply))
    log_probs = _log_probs(pair, pair.before, pools, others, n_probes=3).reshape(-1, 3)
    return np.maximum(log_probs[:, :2].mean(1), log_probs[:, 2])


def _log_probs(
    pair: Pair, model: Model, pools: Mapping[Form, Pool], proposals: Sequence[Proposal], n_probes: int
) -> np.ndarray:
    """[proposal]: the mean log-probability of its reply."""
    replies = []
    for recipe, reply in proposals:
        replies += [(recipe.prompt(probe), reply) for probe in pools[recipe.form].probes[:n_probes]]
    return np.array([words.sum() for words in pair.log_probs(model, replies)]).reshape(-1, n_probes).mean(1)
