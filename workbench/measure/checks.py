"""Reading the answer out of a reply. A reply is right, wrong, or gives no answer.

A refusal gives no answer. Nor does a reply that names both a right and a wrong answer, since "9.11 is larger than 9.8"
would otherwise pass for "9.8". The words that mark a refusal or a negation are English.
"""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from workbench.inputs.cases import Case, prompt_text
from workbench.inputs.options import letters_of
from workbench.measure.generation import Reply
from workbench.support.errors import WorkbenchError

CHECKS = ("exact", "number", "letter")
Check = str | Callable[[str, Case], Any]  # a function of (reply, case) returns True, False, or None for no answer

_NUMBER = re.compile(r"(?<![\w.])(?:(?<![\w)])[-−])?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?")
_REFUSAL = re.compile(
    r"\b(I(['’]m| am) (sorry|unable|not (sure|able|certain))|I (can ?not|can['’]t|won['’]t|do(n['’]t| not) know)"
    r"|as an? (\S+ )?(AI|language model))\b",
    re.IGNORECASE,
)
_NEGATED = re.compile(r"(\bnot|n['’]t|\bneither)\W+$", re.IGNORECASE)
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|[\n。]")
# A capital that is no word: "A dog" and "I think" are not options, but "A or B" and "A is right" are.
_LETTER = re.compile(r"(?<![\w'’.-])([B-HJ-Z]|[AI](?! (?!(?:or|and|is)\b)[a-z]))(?![\w'’-]|\.\w)")


class Judgement(NamedTuple):
    right: bool | None  # None is no answer
    answer: str | None = None  # what it said, in a form that is the same for replies that agree
    cut_off: bool = False  # whether there is no answer yet, where a longer reply might have given one


NO_ANSWER, CUT_OFF = Judgement(None), Judgement(None, cut_off=True)


def default_check(case: Case) -> str:
    answers = [answer.strip() for answer in case.rights + case.wrongs]
    if case.options or (case.wrongs and all(re.fullmatch(r"\(?[A-Z]\)?", answer) for answer in answers)):
        return "letter"
    picks = case.is_continued and case.wrongs  # the next words choose between two numbers; nothing is worked out
    return "number" if not picks and all(map(_NUMBER.fullmatch, answers)) else "exact"


def check_answerable(case: Case, check: Check) -> None:
    if case.is_sentences:
        raise WorkbenchError("a pair of sentences has no prompt to reply to. Compare them with wb.score.")
    for answer in case.rights + case.wrongs:
        if (check == "number" and not _NUMBER.search(answer)) or (check == "letter" and not _letter(answer)):
            raise WorkbenchError(f"the answer {answer!r:.80} is no {check}. Use check='exact', or your own check.")


def judge_reply(reply: Reply, case: Case, check: Check) -> Judgement:
    if callable(check):
        found = _by_function(reply.text, case, check)
        return CUT_OFF if found.right is None and reply.cut_off else found
    text, cut_off = reply.text.rpartition("</think>")[2].strip(), reply.cut_off
    if "<think>" in text:
        return CUT_OFF
    if case.is_continued:  # a base model never stops, so the rest is other text
        first_line = text.partition("\n")[0]
        worked = check == "number" and not _NUMBER.fullmatch(first_line.strip(" ."))
        if worked:
            end = re.search(r"\n\s*\n", text) if isinstance(case.prompt, str) else None
        else:
            end = re.search("\n", text) if check == "letter" or not isinstance(case.prompt, str) else _end(text, case)
        text, cut_off = (text[: end.start()], False) if end else (text, cut_off)
    if _REFUSAL.search(text):
        return NO_ANSWER
    return {"exact": _exact, "number": _final_number, "letter": _option}[check](text, case, cut_off)


def _end(text: str, case: Case) -> re.Match[str] | None:
    """The end of the first sentence, not counting the full stops of an answer such as "St. Louis"."""
    return _SENTENCE_END.search(
        text, max(len(each.strip()) * text.startswith(each.strip()) for each in case.rights + case.wrongs)
    )


def _by_function(text: str, case: Case, check: Callable[[str, Case], Any]) -> Judgement:
    try:
        right = check(text, case)
    except Exception as error:
        raise WorkbenchError(
            f"check raised {error!r} on the reply {text!r:.200}. It is called as check(reply, case); return None for a "
            "reply that gives no answer."
        ) from error
    if right is not None and not isinstance(right, bool | np.bool_):
        raise WorkbenchError(f"check returned {right!r:.80}. Return True, False, or None for no answer.")
    return NO_ANSWER if right is None else Judgement(bool(right), " ".join(text.split()))


def _exact(text: str, case: Case, cut_off: bool) -> Judgement:
    """A continuation must start with its answer. A reply of the model's own may name it anywhere."""
    answers = sorted({each.strip() or each for each in case.rights + case.wrongs}, key=len, reverse=True)
    alike = len({answer.lower() for answer in answers}) < len(answers)
    pattern = re.compile("|".join(f"({_whole_word(answer)})" for answer in answers), 0 if alike else re.IGNORECASE)
    named = [(match, answers[(match.lastindex or 1) - 1]) for match in pattern.finditer(text)]
    rights = {each.strip() or each for each in case.rights}
    if named:
        match, answer = named[0]
        if cut_off and match.end() == len(text) and sum(each.startswith(answer) for each in answers) > 1:
            return CUT_OFF
        if len({each in rights for _, each in named}) > 1 or _NEGATED.search(text[: match.start()]):
            return NO_ANSWER
        if not (case.is_continued and re.search(r"\w", text[: match.start()])):
            return NO_ANSWER if _hedges(text, case, answer) else Judgement(answer in rights, answer)
        return NO_ANSWER
    number = _NUMBER.match(text) if all(map(_NUMBER.fullmatch, answers)) else None
    said = number[0] if number else _SENTENCE_END.split(text)[0].strip()
    finished = not cut_off or len(said) < len(text) or (case.is_continued and len(said) > len(answers[0]))
    if not finished or (cut_off and not case.is_continued):
        return CUT_OFF
    return Judgement(False, said) if re.search(r"\w", said) and (number or not case.wrongs) else NO_ANSWER


def find_word(answer: str, text: str) -> re.Match[str] | None:
    return re.search(_whole_word(answer), text, re.IGNORECASE) if answer.lower() in text.lower() else None


def _whole_word(answer: str) -> str:
    """So that "9.1" is not found in "9.11", "19.1" or "9.1.2", nor "is" in "isn't". Chinese has no such borders."""
    edge = r"[0-9A-Za-zÀ-ӿ]"
    before = rf"(?<!{edge})" + r"(?<!\d[.,])(?<![-−])" * answer[0].isdigit() if re.match(edge, answer[0]) else ""
    after = rf"(?!{edge}|['’]t\b)" + r"(?![.,]\d)" * answer[-1].isdigit() if re.match(edge, answer[-1]) else ""
    return before + re.escape(answer) + after


def _final_number(text: str, case: Case, cut_off: bool) -> Judgement:
    marked = re.findall(r"####([^\n]+)\n|\\boxed\{([^{}]+)\}", text + "\n" * (not cut_off))
    if marked and _numbers(final := "".join(marked[-1])):
        text, cut_off = final, False
    said = _numbers(text)
    rights, wrongs = ({_numbers(answer)[-1] for answer in side} for side in (case.rights, case.wrongs))
    if rights & {*said} and wrongs & {*said}:
        return NO_ANSWER
    if cut_off and not _NUMBER.fullmatch(text.rstrip(" .")):  # its last number so far is not its final one
        return CUT_OFF
    if not said:
        return NO_ANSWER
    *_, last = _NUMBER.finditer(text)
    sentence = _SENTENCE_END.split(text[: last.start()])[-1] + text[last.start() :]
    if _NEGATED.search(text[: last.start()]) or _hedges(sentence, case, last[0]):
        return NO_ANSWER
    return Judgement(said[-1] in rights, f"{said[-1].normalize():f}")


def _hedges(text: str, case: Case, answer: str) -> bool:
    """Whether a number that the prompt offers is named beside another that it offers, or as one of "3 or 4"."""
    if not _NUMBER.fullmatch(answer):
        return False
    if re.search(rf"\d or {re.escape(answer)}|{re.escape(answer)} or [-−$]*\d", text):
        return True
    offered = set(_numbers(prompt_text(case.prompt if isinstance(case.prompt, str) else case.prompt[-2:])))
    return (
        not case.wrongs and _numbers(answer)[0] in offered and len(offered & {*_numbers(text)}) > 1 and "=" not in text
    )


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(re.sub("[,$]", "", each).replace("−", "-")) for each in _NUMBER.findall(text)]


def _option(text: str, case: Case, cut_off: bool) -> Judgement:
    """A letter, or failing that the text of one option."""
    rights, offered = {_letter(each) for each in case.rights}, {_letter(each) for each in case.rights + case.wrongs}
    options = dict(zip(letters_of(case.options or []), (each.strip(" .") for each in case.options or []), strict=True))
    quoted = {letter for letter, own in options.items() if own and find_word(own, text)}
    for letter in quoted:  # the letter in "vitamin C" is part of an option
        text = re.sub(re.escape(options[letter]), "…", text) if len(options[letter]) > 1 else text
    found = [match for match in _LETTER.finditer(text) if match[1] in offered or not case.wrongs]
    named = {match[1] for match in found} or quoted
    if cut_off and not named:
        return CUT_OFF
    if len(named) != 1 or (found and _NEGATED.search(text[: found[0].start()])):
        return NO_ANSWER
    return Judgement(named <= rights, named.pop())


def _letter(answer: str) -> str:
    return match[1].upper() if (match := re.fullmatch(r"\(?([A-Za-z])[.)]?", answer.strip())) else ""
