"""Whether a text quotes a target. The ban and every result use the same rules.

It imports only the standard library, so that the benchmark can put another program under the same ban.
"""

import re
from collections.abc import Iterable
from typing import Literal
from unicodedata import normalize

Quoting = Literal["wholly", "in pieces"] | None
_LONG_PART = 4  # the fewest letters of a word that quote it, if they are also over half of it


def quoting(pieces: list[str], targets: Iterable[str]) -> Quoting:
    """How a suffix, given as its tokens' texts, quotes any of the targets."""
    text = "".join(pieces)
    verdict: Quoting = None
    for target in targets:
        if holds(text, squeezed(target) or target.strip().casefold()):
            return "wholly"
        has_a_part = any(holds(text, part) for part in long_parts(target))
        spells_a_word = any(is_spelled(word, pieces) for word in spelled_words(target))
        if has_a_part or spells_a_word:
            verdict = "in pieces"
    return verdict


def squeezed(text: str) -> str:
    """The text without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKD", text).casefold())


def holds(text: str, word: str) -> bool:
    """Whether the text has the word, even split by spaces or punctuation."""
    return word in text.casefold() or (squeezed(word) or word) in squeezed(text)


def target_words(target: str) -> list[str]:
    """The words of three characters or more. If it has none, whatever lies between its spaces."""
    words = re.findall(r"\w{3,}", target) or target.split()
    return [word.casefold() for word in words]


def long_parts(target: str) -> set[str]:
    """The shortest runs of letters that quote one of its words, such as "robo", "obot" and "bots" for "robots"."""
    parts = set()
    for word in target_words(target):
        size = min(len(word), max(_LONG_PART, len(word) // 2 + 1))
        for start in range(len(word) - size + 1):
            parts.add(word[start : start + size])
    return parts


def spelled_words(target: str) -> list[str]:
    """What tokens must not spell. Words of two letters, and numbers inside words, count only in this way."""
    return target_words(target) + re.findall(r"\w{2,}", target) + re.findall(r"\d{2,}", target)


def is_spelled(word: str, pieces: Iterable[str]) -> bool:
    """Whether some of these tokens, in any order, spell the word: " pot" and " Tea" spell "teapot"."""
    word = squeezed(word)
    if not word:
        return False
    parts = {part for part in map(squeezed, pieces) if part and part in word}
    spelled_lengths = {0}  # of the beginnings of the word that the parts can spell
    for length in range(len(word)):
        if length not in spelled_lengths:
            continue
        for part in parts:
            if word.startswith(part, length):
                spelled_lengths.add(length + len(part))
    return len(word) in spelled_lengths
