"""BM25: the rival that needs no model, because it looks only for shared words."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from workbench.inputs.cases import Case
from workbench.inputs.examples import Example, example_text

K1, B = 1.5, 0.75


def _words(text: str) -> list[str]:
    return re.findall(r"\w+", text.casefold())


def bm25(examples: Sequence[Example], queries: Sequence[str]) -> np.ndarray:
    """[query, example], with Lucene's weights for rare words."""
    asked = [Counter(_words(query)) for query in queries]
    known = set().union(*asked)
    holding: Counter[str] = Counter()
    total = 0
    for words in (_words(example_text(example)) for example in examples):
        holding.update(known.intersection(words))
        total += len(words)
    rarity = {word: np.log1p((len(examples) - count + 0.5) / (count + 0.5)) for word, count in holding.items()}
    scores = np.zeros((len(queries), len(examples)))
    for row, words in enumerate(_words(example_text(example)) for example in examples):
        damping = K1 * (1 - B + B * len(words) * len(examples) / max(total, 1))
        own = {word: rarity[word] * n * (K1 + 1) / (n + damping) for word, n in Counter(words).items() if word in known}
        scores[:, row] = [sum(query[word] * value for word, value in own.items()) for query in asked]
    return scores


def matching_scores(examples: Sequence[Example], cases: Sequence[Case], margins: np.ndarray) -> np.ndarray:
    """[case, example]: the match with the prompt and its nearer answer, negative if that is a wrong one.

    An example that is as near to both is counted toward the answer that the model gives.
    """
    right, wrong = (
        bm25(examples, [" ".join([example_text(case.prompt), *getattr(case, side)]) for case in cases])
        for side in ("rights", "wrongs")
    )
    return np.where((right > wrong) | ((right == wrong) & (margins[:, None] > 0)), right, -wrong)
