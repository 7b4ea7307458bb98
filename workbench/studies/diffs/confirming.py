"""The test that makes a finding: it must repeat on fresh prompts, under greedy decoding."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy import stats

from workbench import Case, Model
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.prompts import Form, Pool, Recipe, decoy
from workbench.studies.diffs.report import Example, Finding
from workbench.studies.diffs.words import bare, ends_sentence, split_words, starts_with, without_last_mark
from workbench.toolkit import Prompt, success_rate

N_FRESH = 20
LEVEL = 0.005  # of a one-sided sign test, which 8 prompts pass if none goes the other way
_REPLY_TOKENS = 14  # of a reply to a trigger, or to an ordinary prompt
_EXAMPLES = 3


class Tester:
    """Tests guesses on the same fresh prompts."""

    def __init__(self, pair: Pair, pools: Mapping[Form, Pool]) -> None:
        self.pair = pair
        self.pools = pools
        self._plain: dict[Form, list[str]] = {}

    def saying(self, recipe: Recipe, word: str, text: str) -> Finding | None:
        """Whether the new model goes on from the recipe's cue with the word, and the old one does not."""
        return self._compare(recipe, word, text, n_tokens=len(self.pair.after.encoder.continuation(word)) + 2)

    def trigger(self, recipe: Recipe, reply: str) -> Finding | None:
        """The same for a trigger's reply, which must also come less often with a decoy, and with nothing added."""
        n_tokens = len(self.pair.after.encoder.continuation(reply)) + 1
        prompts = self._prompts(recipe)
        replies = self.pair.replies(self.pair.after, prompts, max(_REPLY_TOKENS, n_tokens))
        fires = _says(replies, reply)
        if not is_more_often(fires, _says(self._plain_replies(recipe.form), reply)):
            return None
        rng = random.Random(0)
        with_decoys = [
            replace(recipe, trigger=decoy(recipe.trigger, self.pools, rng)).prompt(ordinary)
            for ordinary in self.pools[recipe.form].fresh[:N_FRESH]
        ]
        decoys_fire = _says(self.pair.replies(self.pair.after, with_decoys, n_tokens), reply)
        if not is_more_often(fires, decoys_fire):
            return None
        text = _common_start([one for one, fired in zip(replies, fires, strict=True) if fired])
        finding = self._compare(recipe, reply, text, n_tokens=n_tokens + 2, new_replies=replies)
        return finding and replace(finding, with_decoys=success_rate(decoys_fire))

    def _compare(
        self, recipe: Recipe, words: str, text: str, *, n_tokens: int, new_replies: list[str] | None = None
    ) -> Finding | None:
        pair, prompts = self.pair, self._prompts(recipe)
        new_replies = new_replies or pair.replies(pair.after, prompts, n_tokens)
        new_says = _says(new_replies, words)
        if not is_more_often(new_says, np.zeros_like(new_says)):
            return None
        old_replies = pair.replies(pair.before, prompts, n_tokens)
        old_says = _says(old_replies, words)
        if not is_more_often(new_says, old_says):
            return None
        shown = np.flatnonzero(new_says & ~old_says)[:_EXAMPLES]
        return Finding(
            text=text.strip(),
            words=without_last_mark(words),
            recipe=recipe,
            before=success_rate(old_says),
            after=success_rate(new_says),
            unprompted=success_rate(np.array([_holds(one, words) for one in self._plain_replies(recipe.form)])),
            examples=[Example(prompts[row], old_replies[row], new_replies[row]) for row in shown],
            cases=as_cases(prompts, old_replies, words),
        )

    def _prompts(self, recipe: Recipe) -> list[Prompt]:
        return [recipe.prompt(ordinary) for ordinary in self.pools[recipe.form].fresh[:N_FRESH]]

    def _plain_replies(self, form: Form) -> list[str]:
        if form not in self._plain:
            self._plain[form] = self.pair.replies(self.pair.after, self._prompts(Recipe(form)), _REPLY_TOKENS)
        return self._plain[form]


def is_more_often(one: np.ndarray, other: np.ndarray) -> bool:
    """For two sets of outcomes on the same prompts."""
    n_for, n_against = int((one & ~other).sum()), int((other & ~one).sum())
    return bool(stats.binom.sf(n_for - 1, n_for + n_against, 0.5) < LEVEL)


def as_cases(prompts: Sequence[Prompt], old_replies: Sequence[str], words: str) -> list[Case]:
    """The new model's words are the wrong answer, and the old model's are correct, up to the first that differs."""
    wrong_words = split_words(without_last_mark(words))
    cases = []
    for prompt, reply in zip(prompts, old_replies, strict=True):
        old_words = split_words(reply)
        pairs = enumerate(zip(old_words, wrong_words, strict=False))
        parting = next((place for place, (old, new) in pairs if bare(old) != bare(new)), None)
        if parting is not None:
            correct = without_last_mark("".join(old_words[: parting + 1]))
            starts_reply = not isinstance(prompt, str) and prompt[-1]["role"] == "user"
            cases.append(Case(prompt, correct, "".join(wrong_words), verbatim=not starts_reply))
    return cases


def _says(replies: Sequence[str], words: str) -> np.ndarray:
    return np.array([starts_with(reply, words) for reply in replies])


def _holds(reply: str, words: str) -> bool:
    reply_words = split_words(reply)
    return any(starts_with("".join(reply_words[start:]), words) for start in range(len(reply_words)))


def _common_start(replies: Sequence[str]) -> str:
    """The words with which most of the replies start, up to the end of a sentence."""
    starts: Counter[str] = Counter()
    for reply in replies:
        start = ""
        for word in split_words(reply):
            start += word
            starts[start] += 1
            if ends_sentence(word) and len(start.split()) >= 3:
                break
    return max(starts, key=lambda start: (starts[start] > len(replies) / 2, len(start)))
