"""The ways in which a reply may spell an answer that is text."""

from collections.abc import Iterator
from difflib import SequenceMatcher
from functools import lru_cache
from typing import NamedTuple

import regex

from workbench.measure.replies.numerals import find_numerals
from workbench.measure.replies.question import TRUTH, Question
from workbench.measure.replies.sentences import before
from workbench.measure.replies.words import (
    FUNCTION_WORDS,
    Searchable,
    content_stems,
    fold,
    is_function_word,
    without_accents,
)

_OTHER_PLACE = regex.compile(r"\b(?:New|(?:North|South|East|West)(?:ern)?) $")  # West Virginia is not Virginia
_OTHER_NAME = regex.compile(r"(?<=[\w,] )\p{Lu}\p{Ll}+ $|^(?!Sir|Lord|King|Queen|President)\p{Lu}\p{Ll}{2,} $")
_GOES_ON = regex.compile(r"-\p{Lu}\p{Ll}|/[hs]\b")  # Guinea-Bissau is not Guinea, nor 5 km/h 5 km
_DATE = regex.compile(r"(\p{Lu}\p{Ll}+) (\d\d?)(?:st|nd|rd|th)?\b|(\d\d?)(?:st|nd|rd|th)? (\p{Lu}\p{Ll}+)")
_ORDERED = regex.compile(r"\b(?:order|sort|sequence|rank|arrange|alphabetical|respectively)", regex.IGNORECASE)
_ARTICLE = regex.compile(r"^(?:the|an?) ", regex.IGNORECASE)
_QUALIFIED = regex.compile(r"(\p{Lu}[^,]{2,}), (?:(?:of|who|which|in|an?|the) .*|\p{Lu}\p{L}+)")  # "Paris, France"
_SEVERAL = regex.compile(r"\b(?:two|both|pair|and|are|were)\b", regex.IGNORECASE)
_LIKE = 0.85  # of difflib's ratio


class Spelling(NamedTuple):
    start: int
    end: int
    answer: str  # as the case lists it
    right: bool | None  # None if it may be a right or a wrong answer


def find_spelt(text: str, question: Question) -> Iterator[Spelling]:
    searchable = Searchable(text)
    for folded, answers in _forms(question).items():
        for start, end in searchable.find(folded):
            said = text[start:end]
            is_alone = len(text) - len(said) < 4
            if said in FUNCTION_WORDS and not is_alone and not any(answer.islower() for answer in answers):
                continue  # "it may be" does not name May
            lead = before(text, start)
            if (said[0].isupper() and _OTHER_PLACE.search(lead)) or _GOES_ON.match(text, end):
                continue
            answer, right = _closest(said, answers, question)
            if folded == _surname(answer, question) and _ends_in_another_name(lead, answer):
                continue
            yield Spelling(start, end, answer, right)
    for answer in question.rights + question.wrongs:
        if not fold(answer):  # such as a bracket
            for match in regex.finditer(regex.escape(answer), text):
                yield Spelling(match.start(), match.end(), answer, answer in question.rights)
        elif span := _all_parts(answer, searchable, question) or _with_middle_name(answer, text):
            yield Spelling(*span, answer, answer in question.rights)


def _ends_in_another_name(lead: str, answer: str) -> bool:
    """Pierre Curie is not Marie Curie."""
    return bool(_OTHER_NAME.search(lead)) and set(answer.split()).isdisjoint(lead.split())


def is_near_miss(said: str, question: Question) -> bool:
    """Whether it is part of a right answer ("Rugby" of "Rugby union"), nearly spells one, or has the same numbers."""
    stems = content_stems(said)
    numbers = {numeral.value for numeral in find_numerals(said)}
    for answer in question.rights:
        if stems and stems < content_stems(answer):
            return True
        if numbers != {numeral.value for numeral in find_numerals(answer)}:
            continue
        if numbers or SequenceMatcher(None, fold(said), fold(answer)).ratio() >= _LIKE:
            return True
    return False


@lru_cache(maxsize=1)
def _forms(question: Question) -> dict[str, list[str]]:
    """Each folded form, with the listed answers that it stands for. A shortened form never displaces a whole one."""
    answers = question.rights + question.wrongs
    if not question.wrongs and not question.stem:  # to repeat the question's own name for a thing is no answer
        asked = Searchable(question.asked)
        answers = [answer for answer in answers if not asked.holds_any([fold(answer)])] or answers
    whole: dict[str, list[str]] = {}
    short: dict[str, list[str]] = {}
    for answer in answers:
        whole.setdefault(fold(answer), []).append(answer)
        for folded in _shortened(answer, question):
            if folded not in FUNCTION_WORDS:
                short.setdefault(folded, []).append(answer)
    return short | whole


def _shortened(answer: str, question: Question) -> set[str]:
    """What a person would also accept. "Lake Victoria" may lose "Lake" if the question asks for a lake, and so on."""
    forms = {answer}
    if regex.search(r"\w \(|\) \w", answer):
        forms.add(regex.sub(r" ?\([^()]*\)", "", answer).strip())
    if not question.wrongs and " or " not in question.asked:
        for form in list(forms):
            forms.update(form.split(" or "))
    qualified = _QUALIFIED.fullmatch(answer)
    if qualified and not _SEVERAL.search(question.asked):
        forms.add(qualified[1])
    if _DATE.match(answer):  # the day before or after its month
        forms.add(_DATE.sub(r"\2\4 \1\3", answer, count=1))
    forms = {_ARTICLE.sub("", form) for form in forms}
    if kind := regex.search(r"(?i)\b(?:which|what) ((?:\w+ ){1,3})", question.asked):
        nouns = "|".join(word for word in kind[1].split() if word.islower() and not is_function_word(word)) or "^$"
        forms |= {regex.sub(rf"(?i)^(?:{nouns}) (?=\w+$)|(?<=^\w+) (?:{nouns})$", "", form) for form in forms}
    folded = {fold(form) for form in forms} | {_surname(answer, question)}
    if fold(answer) in TRUTH:
        folded |= {word for word in TRUTH if TRUTH[word] == TRUTH[fold(answer)]}
    return (folded | _other_numbers(folded, question)) - {""}


def _other_numbers(forms: set[str], question: Question) -> set[str]:
    """The plural of a singular and the reverse, unless the question may be about just that."""
    others = {form[:-1] if form.endswith("s") else f"{form}s" for form in forms if form.isalpha() and len(form) > 3}
    if question.stem:
        return set()
    is_in_prompt = Searchable(question.context).holds_any(others | forms)
    return set() if is_in_prompt and not question.offers_both else others


def _surname(answer: str, question: Question) -> str:
    """Asked "who", a reply may give a person's last name alone."""
    name = regex.fullmatch(r"(?:\p{Lu}[\p{L}.]+ ){1,2}(\p{Lu}\p{L}{3,})", answer)
    if name and regex.search(r"(?i)^who\b|\bwhom?\?|, who\b", question.asked) and name[1] not in question.context:
        return fold(name[1])
    return ""


def _with_middle_name(answer: str, text: str) -> tuple[int, int] | None:
    name = regex.fullmatch(r"(\p{Lu}\p{L}+) (\p{Lu}\p{L}{3,})", answer)
    if not name:
        return None
    middle = r"""(?: ["(]?\p{Lu}\p{L}{0,15}[.")]?){1,2}"""
    match = regex.search(rf"\b(?i:{name[1]}){middle} (?i:{name[2]})\b", text)
    return match.span() if match else None


def _closest(said: str, answers: list[str], question: Question) -> tuple[str, bool | None]:
    """Where a right and a wrong answer differ only in spelling, as "Polish" and "polish" do, the spelling decides."""
    if len({answer in question.rights for answer in answers}) == 1:
        return answers[0], answers[0] in question.rights
    for loosen in (str, str.casefold, without_accents):
        equal = [answer for answer in answers if loosen(answer) == loosen(said)]
        if len(equal) == 1:
            return equal[0], equal[0] in question.rights
    return said, None


def _all_parts(answer: str, text: Searchable, question: Question) -> tuple[int, int] | None:
    """The items of an answer such as "Brazil, Colombia and Ecuador" may come in any order, unless one is asked for."""
    is_list = " and " in answer or answer.count(", ") > 1
    if not is_list or question.wrongs or _ORDERED.search(question.context):
        return None
    spans = []
    for part in regex.split(r",? and |, ", answer):
        span = next(text.find(fold(_ARTICLE.sub("", part))), None)
        if span is None:
            return None
        spans.append(span)
    return min(start for start, _ in spans), max(end for _, end in spans)
