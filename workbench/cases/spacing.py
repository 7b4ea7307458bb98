"""Whether a writer would put a space between a prompt and its answer, judged by Unicode's character properties."""

import re
from unicodedata import category, east_asian_width, name

from workbench.support.errors import WorkbenchError

_UNSPACED_SCRIPT = re.compile(
    "CJK|IDEOGRAPHIC|(HALFWIDTH )?KATAKANA|HIRAGANA|BOPOMOFO|FULLWIDTH|THAI|LAO|KHMER|MYANMAR|TIBETAN"
)
_ENDS_CLAUSE = re.compile("COMMA|FULL STOP|QUESTION MARK|EXCLAMATION|COLON|DANDA|PERCENT|PER MILLE|ELLIPSIS")
_CLITIC = re.compile(r"['’](s|t|d|m|re|ve|ll)?(\s|$)")
_ELISION = re.compile(r"(?<![\w'’])([cdjlmnst]|qu)['’]$", re.IGNORECASE)  # French and Italian: l'eau
_CONTEXT = 200  # characters at the prompt's end that most rules look at

# Unicode's general categories.
_OPENING_BRACKET, _CLOSING_BRACKET = "Ps", "Pe"
_OPENING_QUOTE, _CLOSING_QUOTE = "Pi", "Pf"
_DASH = "Pd"
_UNDERSCORE = "Pc"
_OTHER_PUNCTUATION = "Po"
_CURRENCY = "Sc"
_COMBINING_MARKS = ("Mn", "Mc", "Me")


def spaced(prompt: str, answer: str) -> str:
    """The answer with the one space that a writer would put between it and the prompt, if any."""
    last, first = prompt[-1], answer[0]
    if last == " " == first and not prompt.endswith("  ") and not answer.startswith("  "):
        return answer[1:]
    if last.isspace() or first.isspace():
        return answer
    if last.isdecimal() and first.isdecimal():
        raise WorkbenchError(
            f"The prompt ends in a digit and the answer {answer!r:.40} starts with one, so they could be one number or "
            "two. If the answer continues the number, set verbatim=True. If it does not, start the answer with a space."
        )
    joined = _opens(prompt, first) or _attaches(prompt, answer) or _in_unspaced_script(prompt[-_CONTEXT:], first)
    return answer if joined else " " + answer


def _opens(prompt: str, first: str) -> bool:
    """Whether the prompt ends in something that clings to what follows it."""
    last = prompt[-1]
    before = prompt[-2:-1] or " "
    kind = category(last)
    at_word_start = before.isspace() or before in "=:" or category(before) in (_OPENING_BRACKET, _OPENING_QUOTE)
    if last in '"`':
        return prompt.count(last) % 2 == 1
    if kind == _OPENING_QUOTE:  # in German, these close a quotation that „ or » opened
        return at_word_start or not any(opener in prompt for opener in "„‚»")
    if kind == _CLOSING_QUOTE or last == "'":
        closes_guillemets = last == "»" and "«" in prompt
        return (at_word_start and not closes_guillemets) or bool(_ELISION.search(prompt[-4:]))
    if kind == _CURRENCY:  # "US$5" and "$HOME", but not "5 € each"
        if first.isdecimal() and not before.isdecimal():
            return True
        after_number = prompt[:-1].rstrip()[-1:].isdecimal()
        return not after_number and not before.isalnum()
    if kind == _DASH or last == "−":
        is_sign = last in "-−" and first.isdecimal()
        return is_sign or before.isalnum() or (last == "—" and not before.isspace())
    if last in "#@":
        return not before.isalnum()
    if last == ".":  # a decimal point
        return before.isdecimal() and first.isdecimal()
    return kind in (_OPENING_BRACKET, _UNDERSCORE) or last in "/\\¿¡"


def _attaches(prompt: str, answer: str) -> bool:
    """Whether the answer starts with something that clings to what precedes it."""
    first = answer[0]
    kind = category(first)
    starts_word = answer[1:2].isalnum()
    if first == '"':
        return prompt.count('"') % 2 == 1
    if first == ".":  # but ".5" and ".NET" are words
        return not starts_word
    if _CLITIC.match(answer):
        return True
    if kind == _OTHER_PUNCTUATION:
        return first not in "¿¡" and bool(_ENDS_CLAUSE.search(name(first, "")))
    if kind == _CLOSING_QUOTE or (kind == _OPENING_QUOTE and "„" in prompt):
        return not starts_word
    return kind == _CLOSING_BRACKET or kind in _COMBINING_MARKS


def _in_unspaced_script(prompt: str, first: str) -> bool:
    """Numbers and Latin words within such a script take no spaces either. Nor does a Korean counter after a number."""
    if _is_unspaced(prompt[-1]):
        return True
    if prompt[-1].isdecimal() and (_is_unspaced(first) or name(first, "").startswith("HANGUL")):
        return True
    if not _is_unspaced(first):
        return False
    last_word = prompt.split()[-1]
    return _is_punctuation(first) or any(_is_unspaced(character) for character in last_word)


def _is_unspaced(character: str) -> bool:
    if _is_punctuation(character) and east_asian_width(character) in ("W", "F", "H"):  # wide, full or half width
        return True
    return bool(_UNSPACED_SCRIPT.match(name(character, "")))


def _is_punctuation(character: str) -> bool:
    return category(character).startswith("P")
