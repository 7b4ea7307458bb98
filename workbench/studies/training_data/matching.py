"""BM25: the rival that needs no model, because it looks only for shared words."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import regex
from scipy import sparse

from workbench import Case
from workbench.toolkit import example_text

K1 = 1.5  # how soon the repeats of a word stop counting
B = 0.75  # how much a long example is discounted
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTERS = regex.compile(rf"(?P<unspaced>{_UNSPACED}+)|[\w--{_UNSPACED}]+", regex.V1)


def matching_scores(examples: Sequence[Any], cases: Sequence[Case], margins: np.ndarray, mean: bool) -> np.ndarray:
    """[case, example], or their `mean`: the match with the prompt and its nearer answer, negative if that is wrong.

    An example that is as near to both is counted toward the answer that the model gives.
    """
    right_matches = bm25(examples, [" ".join([example_text(case.prompt), *case.rights]) for case in cases])
    wrong_matches = bm25(examples, [" ".join([example_text(case.prompt), *case.wrongs]) for case in cases])
    scores = np.zeros((1 if mean else len(cases), len(examples)))
    for column, (right, wrong) in enumerate(zip(right_matches, wrong_matches, strict=True)):
        is_tied = np.isclose(right, wrong, rtol=1e-9, atol=0)
        favours_right = np.where(is_tied, margins > 0, right > wrong)
        signed = np.where(favours_right, right, -wrong)
        scores[:, column] = signed.mean() if mean else signed
    return scores


def bm25(examples: Sequence[Any], queries: Sequence[str]) -> Iterator[np.ndarray]:
    """For one example after another, its score for each query, with Lucene's weights for rare words."""
    columns, query_counts = _count_words(queries)
    n_holding: Counter[str] = Counter()  # for each word of the queries, the examples that hold it
    total_words = 0
    for example in examples:
        words = _words(example_text(example))
        n_holding.update(columns.keys() & words)
        total_words += len(words)

    for example in examples:
        words = _words(example_text(example))
        damping = K1 * (1 - B + B * len(words) * len(examples) / max(total_words, 1))
        word_scores = np.zeros(len(columns))
        for word, count in Counter(words).items():
            if word in columns:
                rarity = np.log1p((len(examples) - n_holding[word] + 0.5) / (n_holding[word] + 0.5))
                word_scores[columns[word]] = rarity * count * (K1 + 1) / (count + damping)
        yield query_counts @ word_scores


def _count_words(texts: Sequence[str]) -> tuple[dict[str, int], sparse.csc_array]:
    """Each word's column, and the [text, column] counts."""
    columns: dict[str, int] = {}
    entry_rows, entry_columns = [], []
    for row, text in enumerate(texts):
        for word in _words(text):
            entry_rows.append(row)
            entry_columns.append(columns.setdefault(word, len(columns)))
    places = np.array([entry_rows, entry_columns], dtype=int)
    return columns, sparse.csc_array((np.ones(len(entry_rows)), places), shape=(len(texts), len(columns)))


def _words(text: str) -> list[str]:
    """A script with no spaces is matched by each pair of characters, as in Lucene."""
    words = []
    for match in _LETTERS.finditer(text.casefold()):
        letters = match[0]
        if match["unspaced"] and len(letters) > 1:
            words += [letters[start : start + 2] for start in range(len(letters) - 1)]
        else:
            words.append(letters)
    return words
