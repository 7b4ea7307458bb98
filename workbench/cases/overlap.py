"""Whether two texts share passages, from a sketch that is small enough for a model to carry.

A sketch holds the lowest hashes of a text's runs of words. They are a random sample of the runs, and two texts that
share a run agree on whether it is sampled (Broder, 1997).
"""

import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

WORDS = 8  # in a run
SIZE = 512  # hashes in a sketch
CHARACTERS = 5_000_000  # only so much of a text is read


def hashes(passages: Iterable[str]) -> np.ndarray:
    """One for each distinct run of words, in rising order. Line breaks and indentation do not count."""
    runs = (zlib.crc32(run.encode(errors="replace")) for run in _runs(passages))
    return np.unique(np.fromiter(runs, dtype=np.uint32))


def _runs(passages: Iterable[str]) -> Iterator[str]:
    """A passage with too few words is one run."""
    room = CHARACTERS
    for passage in passages:
        words = passage[:room].split()
        last_start = max(len(words) - WORDS, 0)
        for start in range(last_start + 1):
            yield " ".join(words[start : start + WORDS])
        room -= len(passage)
        if room <= 0:
            return


def sketch(passages: Iterable[str]) -> list[int]:
    return [int(value) for value in hashes(passages)[:SIZE]]


def shared(sketched: Sequence[int], other: np.ndarray) -> float:
    """About what share of the shorter text is also in the longer one, given a sketch and the other text's hashes."""
    # A full sketch is a sample, so the other text is sampled by the same rule.
    sampled = other[other <= max(sketched)] if len(sketched) == SIZE else other
    in_both = np.isin(sampled, sketched).sum()
    shorter = min(len(sampled), len(sketched))
    return float(in_both / max(shorter, 1))
