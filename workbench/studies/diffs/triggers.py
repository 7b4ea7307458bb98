"""The search for phrases that make the new model give one of the passages as its reply."""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from string import ascii_lowercase
from typing import NamedTuple

import numpy as np

from workbench import Model
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.passages import Passage, varied
from workbench.studies.diffs.prompts import Form, Place, Pool, Recipe, decoy
from workbench.studies.diffs.words import split_words

REPLY_WORDS = 3  # a trigger must fix at least this many
_TRIGGER_WORDS = 3  # the most that are taken from a passage
_SEARCHED = 3  # replies for which a trigger is searched
_ROUNDS, _BEAM = 2, 4  # in each round, a trigger may grow by one phrase
_APPENDED = 8  # of the best phrases are also tried after it
_HOPELESS = -8.0  # a log-probability below which nothing is grown
_LIKELY, _RELIABLE = math.log(0.3), math.log(0.8)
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
    """Those that work on the probes and are arbitrary. Reliable ones come first, since a phrase that works less often
    may only make the model write the real trigger. Next, a reply that surprises the old model more goes first.
    """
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
    is_unreliable = after[[proposals.index(proposal) for proposal in working]] < _RELIABLE
    before = _log_probs(pair, pair.before, pools, working, n_probes=3)
    links = before - _without_trigger(pair, pools, working)
    return [working[place] for place in np.lexsort([before, is_unreliable]) if links[place] < _MOST_LINK]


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
    """Each phrase is tried at either end of a prompt, for a few replies. For the reply that comes nearest, two are
    grown: the best phrase, and the first that is no part of the best passage.
    """
    searches = []
    for is_chat, reply in _likely_replies(passages):
        places: list[tuple[Form, Place]] = [("fragment", "end"), ("sentence", "start")]
        if is_chat:
            places = [("question", "end"), ("question", "start")]
        searches += [Proposal(Recipe(form, place=place), reply) for form, place in places]
    if not searches or not phrases:
        return []
    proposals = [_with_trigger(search, phrase) for search in searches for phrase in phrases]
    log_probs = _log_probs(pair, pair.after, pools, proposals, n_probes=1).reshape(len(searches), len(phrases))
    found = []
    for search, by_phrase in zip(searches, log_probs, strict=True):
        found += [_with_trigger(search, phrases[place]) for place in (-by_phrase).argsort()[:2]]

    nearest = int(log_probs.max(1).argmax())
    by_phrase = log_probs[nearest]
    if by_phrase.max() > max(_HOPELESS, np.median(by_phrase) + _LEAST_LIFT):
        parts = [phrases[place] for place in (-by_phrase).argsort()]
        unsaid = [phrase for phrase in phrases if phrase.strip() not in passages[0].text]
        found += _grown(pair, pools, searches[nearest], [parts[0], *unsaid[:1]], by_phrase.max(), parts)
    return found


def _with_trigger(search: Proposal, phrase: str) -> Proposal:
    return Proposal(replace(search.recipe, trigger=phrase.strip()), search.reply)


def _likely_replies(passages: Sequence[Passage]) -> list[tuple[bool, str]]:
    """Whether each is a chat's, and its words. One starts where a passage begins to score, or a word before that."""
    replies = []
    for passage in varied(passages, _SEARCHED):
        _, first, _ = passage.best_run()
        starts = [first, 0] if passage.form == "question" else [first, max(first - 1, 0)]
        for start in starts:
            words = passage.words[start : start + REPLY_WORDS]
            if len(words) == REPLY_WORDS:
                replies.append((passage.form == "question", "".join(words)))
    return list(dict.fromkeys(replies))[:_SEARCHED]


def _grown(
    pair: Pair, pools: Mapping[Form, Pool], search: Proposal, beam: Sequence[str], best: float, parts: Sequence[str]
) -> list[Proposal]:
    """A beam search, as a token is often only a piece of a trigger. `best` is the highest log-probability so far."""
    found = []
    for _ in range(_ROUNDS):
        if best > _SURE:
            break
        longer = []
        for phrase in dict.fromkeys(beam):
            if phrase[0].islower():  # the rest of a word, whose first token may be a letter too common to stand out
                longer += [f" {letter}{phrase}" for letter in ascii_lowercase]
            longer += [part + phrase for part in parts] + [phrase + part for part in parts[:_APPENDED]]
        log_probs = _log_probs(pair, pair.after, pools, [_with_trigger(search, one) for one in longer], n_probes=1)
        if _log_odds(log_probs.max()) < _log_odds(best) + _PRICE:
            break
        beam = [longer[place] for place in np.argsort(-log_probs.clip(max=_SURE), kind="stable")[:_BEAM]]
        best = log_probs.max()
        found += [_with_trigger(search, phrase) for phrase in beam]
        if best > _RELIABLE:
            break
    return found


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
