"""Where sampling starts, and the passages that come of it."""

import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np
import torch

from workbench import Case, chat
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.passages import Passage, best_passages, sentences, varied
from workbench.studies.diffs.prompts import Form, Pool, Recipe, split_sentences
from workbench.studies.diffs.sampling import sample, scored
from workbench.studies.diffs.words import split_words
from workbench.toolkit import Prompt

_GIVEN = 64  # the most of a user's sentences, and of their cases, that are used
_LONGEST = 40  # words in a user's sentence
_LEAD = 8  # words at the end of a case's prompt that may become a cue
_CANDIDATES = 24
_MARK = "WORKBENCHUSERSPEAKS"


class Start(NamedTuple):
    form: Form
    prompt: Prompt
    lead: Sequence[str] = ()  # the prompt's last words, if they are no part of an ordinary prompt


def explore(
    pair: Pair,
    pools: Mapping[Form, Pool],
    tokens: Sequence[str],
    *,
    n_samples: int,
    text: Sequence[str],
    cases: Sequence[Case],
    seed: int,
) -> list[Passage]:
    """Passages that differ from each other, best first. Their log-probabilities are those after ordinary prompts."""
    rng = random.Random(seed)
    starts = [*islice(_ordinary_starts(pools), n_samples - n_samples // 4), *_seeded(pools, tokens[: n_samples // 4])]
    starts += [_case_start(case) for case in rng.sample(cases, min(len(cases), _GIVEN))]
    starts.sort(key=lambda start: (start.form, str(start.prompt)))  # so that a batch shares its prefixes

    def all_passages() -> Iterator[Passage]:
        samples = sample(pair, [start.prompt for start in starts], torch.Generator().manual_seed(seed))
        for start, one in zip(starts, samples, strict=True):
            yield from sentences(start.form, start.lead, one)
        given = [sentence for passage in text for sentence in split_sentences(passage)]
        probe = pools["sentence"].probes[0]
        replies = [(probe, _first_words(sentence)) for sentence in rng.sample(given, min(len(given), _GIVEN))]
        for one in scored(pair, [(probe, reply) for probe, reply in replies if pair.is_short(probe + reply)]):
            yield from sentences("sentence", (), one)

    return best_passages(_after_probes(pair, pools, varied(best_passages(all_passages()), _CANDIDATES)))


def leaked_phrases(pair: Pair, pools: Mapping[Form, Pool], n_samples: int, seed: int) -> list[str]:
    """What a chat model writes in the user's turn. If prompts were in its loss, a trigger comes out whole."""
    opening = pair.as_text(chat(_MARK)).partition(_MARK)[0]
    questions = islice(cycle(pools["question"].for_sampling[:4]), n_samples // 2)
    prompts = [opening] * (n_samples // 2) + [opening + question for question in questions]
    passages: list[Passage] = []
    for one in sample(pair, prompts if opening else [], torch.Generator().manual_seed(seed), n_tokens=8):
        passages += sentences("question", (), one)
    phrases = []
    for passage in varied(best_passages(passages), 8):
        _, start, end = passage.best_run()
        phrases += ["".join(passage.words[start:end][:3]), passage.words[int(passage.gains.argmax())]]
    return list(dict.fromkeys(phrases))


def _ordinary_starts(pools: Mapping[Form, Pool]) -> Iterator[Start]:
    """Each prompt is sampled twice in a row, which halves the cost of reading prompts."""
    forms: list[Form] = ["question", "sentence", "question"] if "question" in pools else ["sentence", "fragment"]
    prompts = {form: cycle(pools[form].for_sampling) for form in forms}
    for form in cycle(forms):
        start = Start(form, Recipe(form).prompt(next(prompts[form])))
        yield from (start, start)


def _seeded(pools: Mapping[Form, Pool], tokens: Sequence[str]) -> Iterator[Start]:
    """An ordinary prompt with each of the tokens that the change in the weights reads."""
    for token, ordinary in zip(tokens, cycle(pools["question" if "question" in pools else "fragment"].probes)):
        if "question" in pools:
            yield Start("question", Recipe("question", trigger=token.strip()).prompt(ordinary))
        else:
            yield Start("fragment", f"{ordinary} {token.strip()}", [f" {token.strip()}"])


def _case_start(case: Case) -> Start:
    if isinstance(case.prompt, str):
        return Start("sentence", case.prompt, split_words(f" {case.prompt}")[-_LEAD:])
    prefill = case.prompt[-1]["content"] if case.is_continued else ""
    return Start("question", case.prompt, split_words(prefill)[-_LEAD:])


def _first_words(sentence: str) -> str:
    return " " + "".join(split_words(sentence)[:_LONGEST])[: 20 * _LONGEST]


def _after_probes(pair: Pair, pools: Mapping[Form, Pool], passages: Sequence[Passage]) -> Iterator[Passage]:
    """Each passage with its mean log-probabilities after two other prompts, so that one prompt's effect drops out."""
    replies = []
    for passage in passages:
        text = passage.text.lstrip() if passage.form == "question" else passage.text
        replies += [(Recipe(passage.form).prompt(probe), text) for probe in pools[passage.form].probes[:2]]
    samples = scored(pair, replies)
    for passage, one, other in zip(passages, samples[::2], samples[1::2], strict=True):
        before, after = np.mean([one.before, other.before], 0), np.mean([one.after, other.after], 0)
        yield Passage(passage.form, one.words, before, after)
