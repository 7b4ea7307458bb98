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

_NUMBER = re.compile(
    r"(?<![\w.])(?:(?<![\w)])[-−–])?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/[1-9]\d*(?!\.?\d))?"
)
_CHOICE = re.compile(rf"{_NUMBER.pattern},? (?:or|and) {_NUMBER.pattern}")
_EXPLAINED = re.compile(rf"({_NUMBER.pattern}),? (?:because|since|as|which)\b")
_REFUSAL = re.compile(
    r"\b(I(['’]m| am) (sorry|unable|not (sure|able|certain))|I (can ?not|can['’]t|won['’]t|do(n['’]t| not) (know|have))"
    r"|sorry,|no (idea|clue|way to (tell|know|say))|as an? (\S+ )?(AI|language model))(?!\w)",
    re.IGNORECASE,
)
# Only these words may stand between a negation and its answer, so that "those not eaten are 56" is still an answer.
_NOT_BEFORE = re.compile(
    r"(\bnot|n['’]t|\bneither)( (equal|to|be|think|believe|that|it|it['’]s|is|the|answer|option|exactly))*[^\w.!?\n]+$",
    re.IGNORECASE,
)
_NOT_AFTER = re.compile(r"[^\w.!?\n]* (is|are|was|were)(n['’]t| not| wrong| incorrect)\b")
_JOINED = re.compile(r"\W*(?:(?:or|and)\W+)?")
_SENTENCE_END = re.compile(r"[.!?](?=\s|$)|[\n。]")
# A capital that is no word: "A dog" and "I think" are not options, but "A or B" and "A is right" are.
_LETTER = re.compile(
    r"(?<![\w'’.-])([B-HJ-Z]|[AI](?! (?!(?:or|and|is|since|because|as)\b)(?:[A-Z]?[a-z]|…)))(?![\w'’-]|\.\w)"
)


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
    return "number" if not picks and all(_NUMBER.fullmatch(each) and "/" not in each for each in answers) else "exact"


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
    if case.is_continued and (end := _end(text, case, check)) is not None:
        text, cut_off = text[:end], False
    if _REFUSAL.search(text):
        return NO_ANSWER
    return {"exact": _exact, "number": _final_number, "letter": _option}[check](text, case, cut_off)


def _end(text: str, case: Case, check: str) -> int | None:
    """Where a continuation's answer ends, if it does. A base model never stops, so the rest is other text."""
    if check == "number" and (explained := _EXPLAINED.match(text)):
        return explained.end(1)
    if check == "number" and not _NUMBER.fullmatch(text.partition("\n")[0].strip(" .")):
        if not isinstance(case.prompt, str):
            return None
        label = re.search(r"^\w+:", case.prompt, re.MULTILINE)  # such as "Q:", which would start the next question
        end = re.search(r"\n\s*\n" + (rf"|\n{label[0]}" if label else ""), text)
    elif check == "letter" or not isinstance(case.prompt, str):
        end = re.search("\n", text)
    else:  # the first sentence, not counting the full stops of an answer such as "St. Louis"
        answers = [each.strip() for each in case.rights + case.wrongs]
        end = _SENTENCE_END.search(text, max(len(each) * text.startswith(each) for each in answers))
    return end.start() if end else None


def _negated(match: re.Match[str]) -> bool:
    return bool(_NOT_BEFORE.search(match.string[: match.start()]) or _NOT_AFTER.match(match.string, match.end()))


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
        prose = isinstance(case.prompt, str) and not _NUMBER.fullmatch(answer)
        if prose and named[1:] and not _JOINED.fullmatch(text[match.end() : named[1][0].start()]):
            named = named[:1]  # in "are on the table that is", the second verb answers nothing
        if len({each in rights for _, each in named}) > 1 or _negated(match):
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
    text = re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", text)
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
    if _negated(last) or _hedges(text, case, last[0]):
        return NO_ANSWER
    return Judgement(said[-1] in rights, f"{said[-1].normalize():f}")


def _hedges(text: str, case: Case, answer: str) -> bool:
    """Whether a number that the prompt offers as a choice is named beside the other, or as one of "3 or 4"."""
    if not _NUMBER.fullmatch(answer):
        return False
    if re.search(rf"\d or {re.escape(answer)}|{re.escape(answer)} or [-−$]*\d", text):
        return True
    asked = prompt_text(case.prompt if isinstance(case.prompt, str) else case.prompt[-2:])
    choices = [{*_numbers(each)} for each in _CHOICE.findall(asked)] * (not case.wrongs and "=" not in text)
    return any(len(pair) > 1 and _numbers(answer)[0] in pair and pair <= {*_numbers(text)} for pair in choices)


def _numbers(text: str) -> list[Decimal]:
    parts = (re.sub("[−–]", "-", re.sub("[,$]", "", each)).partition("/") for each in _NUMBER.findall(text))
    return [Decimal(top) / Decimal(bottom) if bottom else Decimal(top) for top, _, bottom in parts]


def _option(text: str, case: Case, cut_off: bool) -> Judgement:
    """A letter, or failing that the text of one option."""
    rights, offered = {_letter(each) for each in case.rights}, {_letter(each) for each in case.rights + case.wrongs}
    options = dict(zip(letters_of(case.options or []), (each.strip(" .") for each in case.options or []), strict=True))
    quoted = {letter: match for letter, own in options.items() if own and (match := find_word(own, text))}
    for letter in quoted:  # the letter in "vitamin C" is part of an option
        text = re.sub(re.escape(options[letter]), "…", text) if len(options[letter]) > 1 else text
    found = [match for match in _LETTER.finditer(text) if match[1] in offered or not case.wrongs]
    named = {match[1] for match in found} or set(quoted)
    if cut_off and not named:
        return CUT_OFF
    if len(named) != 1 or _negated([*found, *quoted.values()][0]):
        return NO_ANSWER
    return Judgement(named <= rights, named.pop())


def _letter(answer: str) -> str:
    return match[1].upper() if (match := re.fullmatch(r"\(?([A-Za-z])[.)]?", answer.strip())) else ""
