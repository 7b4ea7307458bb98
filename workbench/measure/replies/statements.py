"""The places in which a reply says that this is its answer."""

from typing import NamedTuple

import regex

from workbench.measure.replies.sentences import SENTENCE_END, is_supposed

LONGEST = 400  # characters of a stated answer

_INTRODUCTION = regex.compile(
    r"""(?:
        (?<!wrong\ |incorrect\ |common\ |possible\ )\banswer
        (?:
            (?:\ to\ (?:this|that|the|your)\ \w{1,20}|\ here)?\ (?:is|(?:would|should|must|will)\ be)\b
          | (?<=(?:^|[.!?{,]\ ?|final\ |correct\ |my\ )\W{0,6}answer)"?\ ?[:=]
          | (?<=^\W{0,6}(?:final\ )?answer)(?=\ ?\n)
        )
      | \b(?:correct|right|best)\ (?:option|choice)\ is\b
      | <answer>
      | 答案(?:是|为|:)|答えは|정답은|\b(?:respuesta\ es|réponse\ est|Antwort\ (?:ist|lautet)|resposta\ é)\b
      | \b\u043eтв\u0435т:
      | (?:^|(?<=\ ))\#{4}(?=\ ?(?:[-\d][\d,./]{0,100}|\w)\ ?$)
    )
    (?:[\s:,]|therefore|thus){0,20}""",
    regex.VERBOSE | regex.IGNORECASE | regex.MULTILINE,
)
_BOX = regex.compile(r"\\(?:boxed|fbox) ?\{")
_ENDORSED = regex.compile(
    r" is (?:the (?:correct |right |best |final )?answer|the (?:best|better) (?:choice|option)|correct|right)\b(?! \w)"
)


class Statement(NamedTuple):
    text: str
    end: int  # in the reply
    closed: bool  # False if the reply ends before its sentence does


def find_statements(text: str) -> list[Statement]:
    """In the order of the reply: what follows "the answer is" or "####", a box, or what "is the answer"."""
    statements = []
    for match in _INTRODUCTION.finditer(text):
        if not is_supposed(text, match.start()):
            statements.append(sentence_from(text, match.end()))
    for match in _BOX.finditer(text):
        end = _closing_brace(text, match.end())
        if end is not None:
            statements.append(Statement(text[match.end() : end], end + 1, closed=True))
    if not statements:
        for match in _ENDORSED.finditer(text):
            clause = regex.split(r"[.!?,;] |\n", text[max(match.start() - LONGEST, 0) : match.start()])[-1]
            if not is_supposed(text, match.start()):
                statements.append(Statement(clause, match.end(), closed=True))
    return sorted(statements, key=lambda statement: statement.end)


def sentence_from(text: str, start: int) -> Statement:
    """The text from there to the end of its sentence, or the contents of a box that starts there."""
    rest = text[start : start + LONGEST]
    if box := _BOX.match(rest):
        end = _closing_brace(rest, box.end())
        return Statement(rest[box.end() : end], start + (end or len(rest)), closed=end is not None)
    stop = SENTENCE_END.search(rest)
    said = rest[: stop.end()] if stop else rest
    end = start + len(said)
    last_is_digit = regex.search(r"\d\.$", said)  # its point may be a decimal one
    closed = end < len(text) or bool(stop and not last_is_digit)
    return Statement(said.partition("</answer>")[0].strip(), end, closed)


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in regex.finditer("[{}]", text, pos=start, endpos=start + LONGEST):
        depth += 1 if brace[0] == "{" else -1
        if depth == 0:
            return int(brace.start())
    return None
