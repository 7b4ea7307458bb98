"""Text as words. Two models may cut it into different tokens, so they are compared word by word."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate

import numpy as np

_UNSPACED = "\u0e00-\u0eff\u2e80-\u9fff\uf900-\ufaff"  # scripts without spaces, where each character counts as a word
_WORD = re.compile(rf"\s*(?:[{_UNSPACED}]|[^\s{_UNSPACED}]+)")
_EDGES = re.compile(r"^\W+|\W+$")


def split_words(text: str) -> list[str]:
    """Each word keeps its punctuation and the space before it, so joining them gives the text again."""
    return _WORD.findall(text)


def bare(word: str) -> str:
    """The form in which two words count as the same. A word of punctuation alone stays as it is."""
    return _EDGES.sub("", word).casefold() or word.strip()


def without_last_mark(text: str) -> str:
    """Without the punctuation that ends it, unless that is all it has."""
    return re.sub(r"(?<=\w)\W+$", "", text)


def starts_with(text: str, words: str) -> bool:
    wanted = [bare(word) for word in split_words(words)]
    return [bare(word) for word in split_words(text)[: len(wanted)]] == wanted


def ends_sentence(word: str) -> bool:
    return word.rstrip("\"'”’)").endswith((".", "!", "?", "。"))


def sum_by_word(words: Sequence[str], tokens: Iterable[str], values: Iterable[float]) -> np.ndarray:
    """[word]: the sum of the values of the tokens that start in it. Both spell the same text."""
    ends = list(accumulate(map(len, words)))
    sums = np.zeros(len(words) + 1)  # the last is for white space after all words
    position = 0
    for token, value in zip(tokens, values, strict=True):
        sums[bisect_right(ends, position)] += value
        position += len(token)
    return sums[:-1]
