"""Finding an answer as whole words, whatever its case, accents, spaces and punctuation."""

import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from workbench.measure.replies.numerals import find_numerals, spell

FUNCTION_WORDS = frozenset(
    """a an the this that these those it its he she they him her his their them i we us you my our your me there here
    is are was were be been being am do does did has have had can could may might will would shall should must
    of in on at to for by with from as into about and or but not no so if than then also s
    what which who whom whose when where why how many much answer question name""".split()  # noqa: SIM905
)
# In these scripts no space marks the end of a word, so each character stands alone.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(
    rf"[{_UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--[{_UNSPACED}]]+(?:'t\b|(?:[.,:/]\d+)*)|[\p{{S}}#%&@]", regex.V1
)
# The marks of Indian scripts, Thai and kana are parts of their letters, and stay.
_ACCENTS = regex.compile(r"[\u0300-\u036f\u0591-\u05c7\u064b-\u065f]")
_PLAIN_LETTERS = str.maketrans({"ø": "o", "ł": "l", "đ": "d", "\u0131": "i", "æ": "ae", "œ": "oe", "&": "and", "'": ""})
_ORDINAL = ("st", "nd", "rd", "th")
_STEM = 5  # letters


class Word(NamedTuple):
    start: int
    end: int
    folded: str


def without_accents(text: str) -> str:
    if text.isascii():
        return text
    return unicodedata.normalize("NFC", _ACCENTS.sub("", unicodedata.normalize("NFD", text)))


@lru_cache(maxsize=16)  # the rules read one sentence several times
def split_words(text: str) -> list[Word]:
    """Words, symbols and numbers. A number is one word, spelt by its value, so "9.1" is no part of "9.11"."""
    words: list[Word] = []
    done = 0
    for numeral in find_numerals(text):
        words += _words_between(text, done, numeral.start)
        if words and words[-1].folded[-1].isdigit():
            words.append(Word(numeral.start, numeral.start, " "))  # "1 2" is not "12"
        words.append(Word(numeral.start, numeral.end, spell(numeral.value)))
        done = numeral.end
    return words + _words_between(text, done, len(text))


def _words_between(text: str, start: int, end: int) -> list[Word]:
    """Unless `start` is 0, a number ends there. The "rd" of "3rd" is left out."""
    words = []
    for match in _WORD.finditer(text, start, end):
        folded = without_accents(match[0].casefold()).translate(_PLAIN_LETTERS)
        ends_ordinal = start > 0 and match.start() == start and folded in _ORDINAL
        if folded and not ends_ordinal:
            words.append(Word(match.start(), match.end(), folded))
    return words


def fold(text: str) -> str:
    """The form in which two spellings of one answer are equal."""
    return "".join(word.folded for word in split_words(text))


def stem(word: str) -> str:
    """The start of a word, which is the same in "plant" and "plants", or "discover" and "discovery"."""
    return word.removesuffix("s")[:_STEM] or word


def content_stems(text: str) -> set[str]:
    """The stems of the words that carry its meaning."""
    words = split_words(text)
    return {stem(word.folded) for word in words if not is_function_word(text[word.start : word.end])}


def is_function_word(word: str) -> bool:
    return not word or (word.casefold() in FUNCTION_WORDS and word != "May")


class Searchable:
    """A text in which to look for folded answers."""

    def __init__(self, text: str) -> None:
        words = split_words(text)
        self._joined = "".join(word.folded for word in words)
        self._starts: dict[int, int] = {}  # from places in the joined words to places in the text
        self._ends: dict[int, int] = {}
        place = 0
        for word in words:
            self._starts[place] = word.start
            place += len(word.folded)
            self._ends[place] = word.end

    def find(self, folded: str) -> Iterator[tuple[int, int]]:
        """The start and end of each run of whole words that spells it."""
        place = self._joined.find(folded) if folded else -1
        while place >= 0:
            if place in self._starts and place + len(folded) in self._ends:
                yield self._starts[place], self._ends[place + len(folded)]
            place = self._joined.find(folded, place + 1)

    def holds_any(self, forms: Iterable[str]) -> bool:
        return any(next(self.find(folded), None) for folded in forms)
