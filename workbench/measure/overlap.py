"""Whether two texts share passages, from a sketch that is small enough for a model to carry.

A sketch holds the lowest hashes of a text's runs of words. They are a random sample of the runs, and two texts that
share a run agree on whether it is sampled (Broder, 1997).
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

WORDS, SIZE = 8, 512
CHARACTERS = 5_000_000  # only so much of a text is read


def hashes(passages: Iterable[str]) -> np.ndarray:
    """One for each distinct run of words, in rising order. Line breaks and indentation do not count."""
    runs = (
        zlib.crc32(" ".join(words[start : start + WORDS]).encode(errors="replace"))
        for words in map(str.split, _leading(passages))
        for start in range(max(len(words) - WORDS, 0) + 1)
    )
    return np.unique(np.fromiter(runs, dtype=np.uint32))


def _leading(passages: Iterable[str]) -> Iterator[str]:
    room = CHARACTERS
    for passage in passages:
        yield passage[:room]
        if (room := room - len(passage)) <= 0:
            return


def sketch(passages: Iterable[str]) -> list[int]:
    return list(map(int, hashes(passages)[:SIZE]))


def shared(sketched: Sequence[int], other: np.ndarray) -> float:
    """About what share of the shorter text is also in the longer one, given a sketch and the other text's hashes."""
    sampled = other[other <= max(sketched)] if len(sketched) == SIZE else other
    return float(np.isin(sampled, sketched).sum() / max(min(len(sampled), len(sketched)), 1))
