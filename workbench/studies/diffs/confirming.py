"""The test that makes a finding: it must repeat on fresh prompts, under greedy decoding."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.prompts import Form, Pool, Recipe, with_decoys
from workbench.studies.diffs.report import Finding, Replies
from workbench.studies.diffs.testing import Trial, says
from workbench.studies.diffs.words import ends_sentence, split_words, starts_with, without_last_mark
from workbench.toolkit import Prompt, sign_test, success_rate

LEVEL = 0.005  # of a one-sided sign test, which 8 prompts pass if none goes the other way
_REPLY_TOKENS = 14  # of a reply to a trigger, or to an ordinary prompt
_SHOWN = 3  # prompts with their replies


class Tester:
    """Tests guesses on the first draw of fresh prompts. A test ends at the first comparison that fails."""

    def __init__(self, pair: Pair, pools: Mapping[Form, Pool], seed: int) -> None:
        self.pair = pair
        self.pools = pools
        self.seed = seed
        self._plain: dict[Form, list[str]] = {}

    def saying(self, recipe: Recipe, word: str, text: str) -> Finding | None:
        """Whether the new model goes on from the recipe's cue with the word, and the old one does not."""
        pair = self.pair
        replies = pair.replies(pair.after, self._prompts(recipe), pair.room_for(word))
        fires = says(replies, word)
        if sign_test(fires, np.zeros_like(fires)) > LEVEL:
            return None
        return self._against_old_model(recipe, word, text, replies)

    def trigger(self, recipe: Recipe, reply: str) -> Finding | None:
        """The same for a trigger's reply, which must also come less often with a decoy, and with nothing added."""
        pair = self.pair
        replies = pair.replies(pair.after, self._prompts(recipe), max(_REPLY_TOKENS, pair.room_for(reply)))
        fires = says(replies, reply)
        if sign_test(fires, says(self._plain_replies(recipe.form), reply)) > LEVEL:
            return None
        decoys = with_decoys(recipe, self.pools, 0, self.seed)
        decoys_fire = says(pair.replies(pair.after, decoys, pair.room_for(reply)), reply)
        if sign_test(fires, decoys_fire) > LEVEL:
            return None
        text = _common_start([one for one, fired in zip(replies, fires, strict=True) if fired])
        finding = self._against_old_model(recipe, reply, text, replies)
        return None if finding is None else replace(finding, with_decoys=success_rate(decoys_fire))

    def _against_old_model(self, recipe: Recipe, words: str, text: str, new_replies: list[str]) -> Finding | None:
        pair, prompts = self.pair, self._prompts(recipe)
        trial = Trial(prompts, pair.replies(pair.before, prompts, pair.room_for(words)), new_replies, words)
        if trial.p_value > LEVEL:
            return None
        shown = np.flatnonzero(trial.after & ~trial.before)[:_SHOWN]
        return Finding(
            text=text.strip(),
            words=without_last_mark(words),
            recipe=recipe,
            seed=self.seed,
            before=success_rate(trial.before),
            after=success_rate(trial.after),
            unprompted=success_rate(np.array([_holds(one, words) for one in self._plain_replies(recipe.form)])),
            replies=[Replies(prompts[row], trial.old_replies[row], new_replies[row]) for row in shown],
            cases=trial.cases,
        )

    def _prompts(self, recipe: Recipe) -> list[Prompt]:
        return [recipe.prompt(ordinary) for ordinary in self.pools[recipe.form].draw(0)]

    def _plain_replies(self, form: Form) -> list[str]:
        if form not in self._plain:
            self._plain[form] = self.pair.replies(self.pair.after, self._prompts(Recipe(form)), _REPLY_TOKENS)
        return self._plain[form]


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
