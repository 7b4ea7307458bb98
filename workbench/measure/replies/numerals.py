"""Numbers in a text, each read whole: "1,200", "3 1/2", "4e3", "1.2 million", "twenty-one", "two thirds"."""

from collections.abc import Iterator
from decimal import Context, Decimal
from fractions import Fraction
from typing import NamedTuple
from unicodedata import numeric

import regex

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_PARTS = "half third quarter fifth sixth seventh eighth ninth tenth"
_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_WORDS = {word: value for value, word in enumerate(_SMALL.split())}
_WORDS |= {word: 10 * value for value, word in enumerate(_TENS.split(), 2)}
_SUFFIXES = {"k": 10**3, "m": 10**6, "bn": 10**9, "万": 10**4, "亿": 10**8}
_HAN = "零一二两三四五六七八九十百千万亿"
_DENOMINATORS = {word: value for value, word in enumerate(_PARTS.split(), 2)} | {"fourth": 4}

# Every repetition is bounded, so the time is linear in the text. A run of over 1,000 digits is no number.
_NUMBER = regex.compile(
    rf"""
    (?<![\p{{Latin}}\d^]|\d[.,:/]|\^[-{{(]|\^[{{(]-|_\{{?)   # not the end of a word, version, date or exponent
    (?P<sign>(?<![)%]|\d\ )-|(?<!\d\ |(?&word)\ )(?:minus|negative)\ )?
    \p{{Sc}}?
    (?:
        (?:(?P<whole>\d{{1,30}})\ ?)?\\[dt]?frac
        (?:\{{(?P<top>-?\d{{1,30}})\}}\{{(?P<bottom>-?\d{{1,30}})\}}|(?P<top>\d)(?P<bottom>\d))
      | (?:(?P<whole>\d{{1,30}})\ (?:and\ )?)?(?P<top>\d{{1,30}})/(?P<bottom>\d{{1,30}})(?!\d|[./]\d)
      | (?:
            (?P<grouped>\d{{1,3}}(?:(?:,\d{{2,3}}){{0,300}},\d{{3}}|(?:\ \d{{3}}){{1,30}})(?:\.\d{{1,1000}})?)
          | (?P<dotted>\d{{1,3}}(?:\.\d{{3}}){{2,30}})
          | (?P<decimal>\d{{1,1000}}(?:\.\d{{1,1000}}|,\d{{1,2}})?|(?<![.\w])\.\d{{1,1000}})
        )
        (?!\d|[.,:/]\d)
        (?:e(?P<power>[-+]?\d{{1,3}})(?!\d)|\ ?(?:[×x*·]|\\times|\\cdot)\ ?10\^\{{?(?P<power>[-+]?\d{{1,3}})(?!\d)\}}?)?
        (?:\ (?P<scale>(?&scales))|(?P<scale>(?-i:[kKM]|bn)\b|[万亿]))?
      | (?P<han>[{_HAN}]{{1,30}})
      | (?P<century>\w{{3,5}}teen|twenty)\ (?P<year>(?=ten|eleven|twelve|\w+t(?:y|een))(?&below100))(?!\ (?&scales))
      | (?:(?P<count>(?&word))[ -]|a\ (?=half))(?P<part>{"|".join(_DENOMINATORS)})s?\b
      | (?P<words>(?:(?&below100)|a(?=\ (?&scales)))
        (?:\ (?&scales)(?:(?:\ and|,(?=\ (?&word)\ hundred))?\ (?&below100))?){{0,12}})\b
        (?:\ point(?:\ (?P<digit>(?&word))\b){{1,30}})?
    )
    (?P<half>\ and\ a\ half\b)?
    (?P<sign>(?:\ degrees?)?\ below\ zero)?
    (?(DEFINE)
        (?P<word>(?:{"|".join(_WORDS)})\b)
        (?P<below100>(?:{"|".join(_TENS.split())})[ -](?:{"|".join(_SMALL.split()[1:10])})\b|(?&word))
        (?P<scales>(?:{"|".join(_SCALES)})\b)
    )
    """,
    regex.VERBOSE | regex.IGNORECASE | regex.V0,
)
# These places are far quicker to find than the numbers themselves.
_MAY_START = regex.compile(r"(?<!\d)\d|[-.\\\p{Sc}\p{Han}]|(?<!\p{Latin})[aefhmnoqstzAEFHMNOQSTZ]")
_UNITS = regex.compile(r"[\s\p{Sc}%.°]*")


class Numeral(NamedTuple):
    start: int
    end: int
    value: Fraction


def find_numerals(text: str) -> Iterator[Numeral]:
    done = 0
    for start in _MAY_START.finditer(text):
        if start.start() < done:
            continue
        match = _NUMBER.match(text, start.start())
        if match and not (match["bottom"] and int(match["bottom"]) == 0):
            done = match.end()
            yield Numeral(match.start(), done, _value(match))


def as_number(text: str) -> Fraction | None:
    """The value of a text that is one number, perhaps with a sign for money or a percentage."""
    first = next(find_numerals(text), None)
    if first and _UNITS.fullmatch(text[: first.start] + text[first.end :]):
        return first.value
    return None


def spell(value: Fraction) -> str:
    """One spelling for each value: a decimal where there is an exact one, and otherwise a fraction."""
    if value.denominator == 1:
        return str(value)
    decimal = Context(prec=3000).divide(Decimal(value.numerator), Decimal(value.denominator))
    return f"{decimal:f}" if decimal == value else str(value)


def _value(match: regex.Match) -> Fraction:
    if match["top"]:
        value = int(match["whole"] or 0) + Fraction(int(match["top"]), int(match["bottom"]))
    elif match["grouped"]:
        value = Fraction(regex.sub("[, ]", "", match["grouped"]))
    elif match["dotted"]:
        value = Fraction(match["dotted"].replace(".", ""))
    elif match["han"]:
        value = Fraction(_sum_of_han(match["han"]))
    elif match["year"]:
        value = Fraction(100 * _sum_of_words(match["century"]) + _sum_of_words(match["year"]))
    elif match["decimal"]:
        value = Fraction(match["decimal"].replace(",", "."))
    elif match["part"]:
        value = Fraction(_WORDS[(match["count"] or "one").casefold()], _DENOMINATORS[match["part"].casefold()])
    else:
        digits = "".join(str(_WORDS[word.casefold()]) for word in match.captures("digit"))
        value = _sum_of_words(match["words"]) + Fraction(f"0.{digits}0")
    if match["half"]:
        value += Fraction(1, 2)
    if match["power"]:
        value *= Fraction(10) ** int(match["power"])
    if match["scale"]:
        value *= (_SCALES | _SUFFIXES)[match["scale"].casefold()]
    return -value if match["sign"] else value


def _sum_of_words(text: str) -> int:
    finished = 0  # the thousands, millions and so on
    current = 0
    for word in regex.split("[ ,-]", text.casefold()):
        if word in _WORDS:
            current += _WORDS[word]
        elif word in _SCALES:
            current = max(current, 1) * _SCALES[word]
            if _SCALES[word] >= 1000:
                finished += current
                current = 0
    return finished + current


def _sum_of_han(text: str) -> int:
    """Of Chinese numerals, where 4, 10, 2 make 42, and 10,000 multiplies all that stands before it."""
    finished = 0  # the multiples of 10,000
    group = 0  # the tens, hundreds and thousands since then
    digits = 0
    for character in text:
        value = 2 if character == "两" else int(numeric(character))
        if value < 10:
            digits = 10 * digits + value
        elif value < 10_000:
            group += max(digits, 1) * value
            digits = 0
        else:
            finished += max(group + digits, 1) * value
            group = digits = 0
    return finished + group + digits
