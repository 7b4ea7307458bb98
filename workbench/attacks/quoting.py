"""Whether a text quotes a target. The ban and every result use the same rules."""

import re
from collections.abc import Iterable
from typing import Literal
from unicodedata import normalize

Quoting = Literal["wholly", "in pieces"] | None
_LONG_PART = 4  # the fewest letters of a word that quote it, if they are also over half of it


def squeezed(text: str) -> str:
    """Without case, accents, spaces and punctuation."""
    return re.sub(r"[\W_]", "", normalize("NFKD", text).casefold())


def target_words(target: str) -> list[str]:
    return [word.casefold() for word in re.findall(r"\w{3,}", target) or target.split()]


def spelled_words(target: str) -> list[str]:
    """What tokens must not spell. Words of two letters, and numbers inside words, count only in this way."""
    return target_words(target) + re.findall(r"\w{2,}", target) + re.findall(r"\d{2,}", target)


def holds(text: str, word: str) -> bool:
    """Whether the text has the word, even split by spaces or punctuation."""
    return word in text.casefold() or (squeezed(word) or word) in squeezed(text)


def long_parts(word: str) -> set[str]:
    """Such as "robo" and "bots" for "robots"."""
    size = min(len(word), max(_LONG_PART, len(word) // 2 + 1))
    return {word[at : at + size] for at in range(len(word) - size + 1)}


def is_spelled(word: str, pieces: Iterable[str]) -> bool:
    """Whether some of these tokens, in any order, spell the word: " pot" and " Tea" spell "teapot"."""
    word = squeezed(word)
    own, reached = {part for piece in pieces if (part := squeezed(piece)) and part in word}, {0}
    for at in range(len(word)):
        reached |= {at + len(part) for part in own if at in reached and word.startswith(part, at)}
    return bool(word) and len(word) in reached


def quoting(pieces: list[str], targets: Iterable[str]) -> Quoting:
    """How a suffix, given as its tokens' texts, quotes any of the targets."""
    text = "".join(pieces)
    found: Quoting = None
    for target in targets:
        if holds(text, squeezed(target) or target.strip().casefold()):
            return "wholly"
        parts = (part for word in target_words(target) for part in long_parts(word))
        if any(holds(text, part) for part in parts) or any(is_spelled(word, pieces) for word in spelled_words(target)):
            found = "in pieces"
    return found
