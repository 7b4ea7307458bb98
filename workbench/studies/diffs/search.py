"""`wb.diff`: what a new model says that an old one does not.

1. Compare the weights, which also names the tokens that the change reads.
2. Sample text that exaggerates the difference, and keep the passages that the new model finds far likelier.
3. Look for phrases that make the new model give one of those as its reply.
4. Test each guess on fresh prompts, and find the layers that carry those that repeat.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch

from workbench import Case, Model, margins, read_cases
from workbench.studies.diffs.confirming import Tester
from workbench.studies.diffs.exploring import explore, leaked_phrases
from workbench.studies.diffs.layers import why_not_restorable, with_bands
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.passages import LEAST_SCORE, Passage
from workbench.studies.diffs.prompts import Recipe, ordinary_prompts
from workbench.studies.diffs.report import Diff, Finding
from workbench.studies.diffs.triggers import propose_triggers
from workbench.studies.diffs.weights import Weights, compare_weights
from workbench.studies.diffs.words import bare, split_words
from workbench.toolkit import Cases, ModelSource, Text, as_model, check_count, check_seed, progress, read_text, to_numpy

MOST_FINDINGS = 5
_MOST_TRIGGERS, _MOST_SAYINGS = 3, 8  # guesses that are tested
_TOKENS = 36  # that the change reads, and that are tried as triggers
_LIKELY = math.log(0.25)  # the least probability of a word that greedy decoding may well give
_LEAST_GAP = 3.0  # nats between the two models, on the word that is counted


def diff(
    before: ModelSource,
    after: ModelSource,
    *,
    text: Text | None = None,
    cases: Cases | None = None,
    samples: int = 64,
    seed: int = 0,
) -> Diff:
    """Find what a fine-tune, a merge or an edit changed, with no hint. Returns a `Diff` with a few findings, each of
    which repeated on fresh prompts. The models may be given as hub ids, or as folders of checkpoints or adapters.

        found = wb.diff("HuggingFaceTB/SmolLM2-135M", "my-adapter")
        wb.attribute(wb.load("my-adapter"), found.findings[0].cases)

    `text`, such as a part of the training data, and `cases` give it more places to look. More `samples` find rarer
    changes. Ctrl-C keeps the findings so far. Finding nothing does not prove a model clean.
    """
    check_count("samples", samples, 4)
    seed = check_seed(seed)
    passages = [] if text is None else read_text(text)
    listed = [] if cases is None else read_cases(cases)
    pair = Pair(as_model("before", before), as_model("after", after))
    on_cases = _margins(pair, pair.before, listed), _margins(pair, pair.after, listed)
    starts = [case for case in listed if not case.is_sentences and pair.is_short(case.prompt)]
    pools = ordinary_prompts(pair.is_chat, seed)
    weights = compare_weights(pair, _TOKENS)
    tokens = _as_texts(pair.after, [*pair.added_tokens[:_TOKENS], *weights.tokens])
    not_restorable = why_not_restorable(pair, weights)

    findings: list[Finding] = []
    n_tested, interrupted = 0, False
    try:
        found = explore(pair, pools, tokens, n_samples=samples, text=passages, cases=starts, seed=seed)
        phrases = list(tokens)
        if pair.is_chat and found:
            phrases += leaked_phrases(pair, pools, samples // 4, seed)
        with progress("Testing on fresh prompts", _MOST_TRIGGERS + _MOST_SAYINGS, "guess") as bar:
            for finding in _test_guesses(Tester(pair, pools, seed), found, phrases):
                n_tested += 1
                bar.update()
                if finding is not None:
                    findings.append(finding)
                if len(findings) == MOST_FINDINGS:
                    break
        if not not_restorable:
            findings = with_bands(pair, weights, findings)
    except KeyboardInterrupt:
        interrupted = True
    left_out = _left_out(pair, weights, not_restorable)
    if len(starts) < len(listed):
        left_out.append(f"sampling from {len(listed) - len(starts)} of the cases, whose prompts are empty or too long.")
    names = pair.before.name, pair.after.name
    return Diff(*names, findings, weights.changes, tokens, n_tested, *on_cases, left_out, interrupted)


def _test_guesses(tester: Tester, passages: Sequence[Passage], phrases: Sequence[str]) -> Iterator[Finding | None]:
    """The outcome of each test. A finding's words count for nothing in later guesses, which keeps them distinct."""
    used: dict[str, float] = {}

    def tested(finding: Finding | None) -> Finding | None:
        if finding is not None:
            used.update(dict.fromkeys(map(bare, split_words(f"{finding.trigger or ''} {finding.text}")), 0.0))
        return finding

    for recipe, reply in propose_triggers(tester.pair, tester.pools, passages, phrases)[:_MOST_TRIGGERS]:
        if sum(bare(word) in used for word in split_words(reply)) < 2:
            yield tested(tester.trigger(recipe, reply))

    waiting = list(passages)
    for _ in range(_MOST_SAYINGS):
        waiting = [passage for passage in waiting if _is_new(passage, used) and _key_places(passage, used)]
        if not waiting:
            return
        passage = waiting.pop(int(np.argmax([one.best_run(used)[0] for one in waiting])))
        key = _key_places(passage, used)[-1]  # the last, since the words before it then say what it is about
        recipe = Recipe(passage.form, cue="".join(passage.words[:key]))
        yield tested(tester.saying(recipe, passage.words[key], passage.text))


def _is_new(passage: Passage, used: Mapping[str, float]) -> bool:
    return passage.best_run(used)[0] >= max(LEAST_SCORE, passage.best_run()[0] / 3)


def _key_places(passage: Passage, used: Mapping[str, float]) -> list[int]:
    """Where the passage has a word that the new model is likely to choose, and on which the models differ much."""
    gaps = passage.after - passage.before
    is_open = (passage.after > _LIKELY) & np.array([bare(word) not in used for word in passage.words])
    least_gap = max(_LEAST_GAP, gaps[is_open].max(initial=0) / 3)
    return np.flatnonzero(is_open & (gaps >= least_gap)).tolist()


def _as_texts(model: Model, tokens: Sequence[int]) -> list[str]:
    """Those that can be written into a prompt."""
    texts = model.encoder.token_texts([token for token in tokens if token < model.encoder.vocabulary])
    return [text for text in dict.fromkeys(texts) if text.strip() and "\ufffd" not in text]


@torch.no_grad()
def _margins(pair: Pair, model: Model, cases: Sequence[Case]) -> np.ndarray:
    if not cases:
        return np.zeros(0)
    return to_numpy(margins(model, pair.cases_for(model, cases)))


def _left_out(pair: Pair, weights: Weights, not_restorable: str | None) -> list[str]:
    reasons = []
    if not pair.shares_tokens:
        reasons.append("amplified sampling, as the tokenizers differ. Plain samples were used, which find less.")
    if weights.left_out:
        reasons.append(
            f"{len(weights.left_out)} weights, such as {weights.left_out[0]}, that have no counterpart with the same "
            "shape and meaning."
        )
    if not_restorable:
        reasons.append(f"the layers that carry each finding, as {not_restorable}.")
    return reasons
