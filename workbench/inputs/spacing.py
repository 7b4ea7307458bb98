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
    last, before, kind = prompt[-1], prompt[-2:-1] or " ", category(prompt[-1])
    at_word_start = before.isspace() or before in "=:" or category(before) in ("Ps", "Pi")
    if last in '"`':
        return prompt.count(last) % 2 == 1
    if kind == "Pi":  # in German, these close a quotation that „ or » opened
        return at_word_start or not any(opener in prompt for opener in "„‚»")
    if kind == "Pf" or last == "'":
        return (at_word_start and not (last == "»" and "«" in prompt)) or bool(_ELISION.search(prompt[-4:]))
    if kind == "Sc":  # "US$5" and "$HOME", but not "5 € each"
        after_number = prompt[:-1].rstrip()[-1:].isdecimal()
        return (first.isdecimal() and not before.isdecimal()) or not (after_number or before.isalnum())
    if kind == "Pd" or last == "−":
        return (last in "-−" and first.isdecimal()) or before.isalnum() or (last == "—" and not before.isspace())
    if last in "#@":
        return not before.isalnum()
    return kind in ("Ps", "Pc") or last in "/\\¿¡" or (last == "." and before.isdecimal() and first.isdecimal())


def _attaches(prompt: str, answer: str) -> bool:
    """Whether the answer starts with something that clings to what precedes it."""
    first, kind, starts_word = answer[0], category(answer[0]), answer[1:2].isalnum()
    if first == '"':
        return prompt.count('"') % 2 == 1
    if first == ".":  # but ".5" and ".NET" are words
        return not starts_word
    ends_clause = kind == "Po" and _ENDS_CLAUSE.search(name(first, "")) and first not in "¿¡"
    closes = kind == "Pe" or (kind in ("Pi", "Pf") and not starts_word and (kind == "Pf" or "„" in prompt))
    return bool(ends_clause or closes or kind[0] == "M" or _CLITIC.match(answer))


def _in_unspaced_script(prompt: str, first: str) -> bool:
    """Numbers and Latin words within such a script take no spaces either. Nor does a Korean counter after a number."""
    if _is_unspaced(prompt[-1]):
        return True
    if prompt[-1].isdecimal() and (_is_unspaced(first) or name(first, "").startswith("HANGUL")):
        return True
    return _is_unspaced(first) and (category(first)[0] == "P" or any(map(_is_unspaced, prompt.split()[-1])))


def _is_unspaced(character: str) -> bool:
    wide_punctuation = category(character)[0] == "P" and east_asian_width(character) in ("W", "F", "H")
    return wide_punctuation or bool(_UNSPACED_SCRIPT.match(name(character, "")))
