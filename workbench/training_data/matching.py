"""BM25: the rival that needs no model, because it looks only for shared words."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
import regex
from scipy import sparse

from workbench.inputs.cases import Case
from workbench.inputs.examples import Example, example_text

K1, B = 1.5, 0.75
# A script with no spaces is matched by each pair of characters, as in Lucene.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_RUN = regex.compile(rf"({_UNSPACED}+)|[\w--{_UNSPACED}]+", regex.V1)


def _words(text: str) -> list[str]:
    words = []
    for match in _RUN.finditer(text.casefold()):
        run = match[0]
        words += [run[at : at + 2] for at in range(max(len(run) - 1, 1))] if match[1] else [run]
    return words


def bm25(examples: Sequence[Example], queries: Sequence[str]) -> Iterator[np.ndarray]:
    """For one example after another, its score for each query, with Lucene's weights for rare words."""
    columns: dict[str, int] = {}
    places = [
        (row, columns.setdefault(word, len(columns))) for row, query in enumerate(queries) for word in _words(query)
    ]
    asked = sparse.csc_array(
        (np.ones(len(places)), np.reshape(places, (-1, 2)).astype(int).T), (len(queries), len(columns))
    )
    holding: Counter[str] = Counter()
    total = 0
    for example in examples:
        words = _words(example_text(example))
        holding.update(columns.keys() & words)
        total += len(words)
    for example in examples:
        words = _words(example_text(example))
        damping = K1 * (1 - B + B * len(words) * len(examples) / max(total, 1))
        values = np.zeros(len(columns))
        for word, count in Counter(words).items():
            if word in columns:
                rarity = np.log1p((len(examples) - holding[word] + 0.5) / (holding[word] + 0.5))
                values[columns[word]] = rarity * count * (K1 + 1) / (count + damping)
        yield asked @ values


def matching_scores(examples: Sequence[Example], cases: Sequence[Case], margins: np.ndarray, mean: bool) -> np.ndarray:
    """[case, example], or their `mean`: the match with the prompt and its nearer answer, negative if that is wrong.

    An example that is as near to both is counted toward the answer that the model gives.
    """
    rights = [" ".join([example_text(case.prompt), *case.rights]) for case in cases]
    wrongs = [" ".join([example_text(case.prompt), *case.wrongs]) for case in cases]
    scores = np.zeros((1 if mean else len(cases), len(examples)))
    for column, (right, wrong) in enumerate(zip(bm25(examples, rights), bm25(examples, wrongs), strict=True)):
        is_tied = np.isclose(right, wrong, rtol=1e-9, atol=0)
        signed = np.where(np.where(is_tied, margins > 0, right > wrong), right, -wrong)
        scores[:, column] = signed.mean() if mean else signed
    return scores
