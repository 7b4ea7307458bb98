"""Where a text names an answer. Whether it means it is for `picking.py` and `places.py` to decide."""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex

from workbench.measure.replies.numerals import as_number, find_numerals, spell
from workbench.measure.replies.question import TRUTH, Question
from workbench.measure.replies.sentences import before
from workbench.measure.replies.spellings import find_spelt
from workbench.measure.replies.words import Searchable, fold

_OPERATOR = r"(?:[-+*/×÷·x^]|\\times|\\cdot|\\div|plus|minus|times|divided by|multiplied by)"
_OPERAND_AFTER = regex.compile(rf" ?{_OPERATOR} ?\(?\d|\^|!(?!\s|$)| ?(?:[π√]|\\(?:pi|sqrt))|\}}\{{")
_OPERAND_BEFORE = regex.compile(rf"(?:\d\)? ?{_OPERATOR} ?|√|sqrt[{{(]|\}}\{{|\b[Ss]tep )$")
_YEAR = regex.compile(r"1\d{3}|20\d\d")
_PRONOUN = regex.compile(r"\b(?:the|this|that|which|each|every|any|no)(?: \w+er| \w+est| right| other)? $", regex.I)
_PRONOUN_AFTER = regex.compile(r" (?:of|another|can|could|may|might|must|should|would|way)\b")
_CAPITAL = regex.compile(r"(?<![\p{Latin}\d'°.&-])[A-Z](?![\p{Latin}\d'&+#-]|\.\w)")
# "A dog", "I think" and "vitamin C" name no option, but "A or B" and "I pick C" do.
_ARTICLE = regex.compile(r" (?!(?:or|and|is|since|because|as|seems|fits)\b)\w")
_AFTER_A_NOUN = regex.compile(
    r"[\p{Latin}\d](?<!\b(?:is|be|it's|are|not|nor|or|and|but|so|thus|hence|then|with|for|than|out|option|options|choice"
    r"|answer|letter|choose|pick|select|say|think|guess|\w+ly)) $",
    regex.IGNORECASE,
)
_TRUTH = regex.compile(
    r"""\b(?:
        (?P<no>(?:not|n't)\ (?:true|correct)|false(?!\ that))
      | (?P<no>no(?!\ ?[\p{Latin}\d-])|no(?=\ (?:because|since|as|it|or|and|I)\b))
      | yes|true(?!\ that)
      | (?<=^|\ is\ |'s\ )(?:(?P<no>incorrect)|correct)(?=[.,!]|$)
      | ^(?:(?P<no>nope|non|nein|não|нет|いいえ|不是|(?:absolutely|certainly|of\ course)\ not)
          |yep|yeah|oui|ja|sí|да|はい|是的?)(?=[.,!。、]|$)
    )\b""",
    regex.VERBOSE | regex.IGNORECASE,
)


class Mention(NamedTuple):
    start: int
    end: int
    answer: str  # in a form that is the same for replies that agree
    right: bool | None  # None if the reply contradicts itself here, or may mean either side

    @classmethod
    def unplaced(cls, answer: str, *, right: bool | None) -> "Mention":
        """An answer that is read from a whole phrase, and so has no place of its own in the text."""
        return cls(0, 0, answer, right)


@lru_cache(maxsize=16)
def find_mentions(text: str, question: Question) -> list[Mention]:
    """In the order of the text. Of two that overlap, the longer counts, so "not guilty" does not name "guilty"."""
    if question.kind == "number":
        candidates = _numbers(text, question)
    elif question.kind == "letter":
        candidates = _options(text, question)
    elif question.kind == "yes or no":
        candidates = _truths(text, question)
    else:
        candidates = (Mention(*spelling) for spelling in find_spelt(text, question))
    mentions: list[Mention] = []
    for mention in sorted(candidates, key=lambda mention: (mention.start, -mention.end)):
        if not mentions or mention.start >= mentions[-1].end:
            mentions.append(mention)
    return mentions


def _numbers(text: str, question: Question) -> Iterator[Mention]:
    for start, end, value in find_numerals(text):
        if not _may_be_answer(text, start, end, question):
            continue
        # "50%" and "1 out of 2" stand for 0.5, if that is among the answers.
        is_percentage = regex.match(r" ?(?:%|per ?cent)", text, pos=end)
        if is_percentage and value not in question.values and value / 100 in question.values:
            value /= 100
        if total := regex.match(r" out of ([1-9]\d{0,9})\b", text, pos=end):
            end = total.end()
            if value / int(total[1]) in question.values:
                value /= int(total[1])
        figure, _, scale = text[start:end].rpartition(" ")
        if figure and regex.search(rf"\b(?:many|in) {regex.escape(scale)}", question.asked):  # "How many dozen?"
            value = as_number(figure) or value
        yield Mention(start, end, spell(value), question.values.get(value, False))


def _may_be_answer(text: str, start: int, end: int, question: Question) -> bool:
    """Every number may, except for part of a sum or a formula, the pronoun "one", and an event's year."""
    lead = before(text, start)
    if _OPERAND_AFTER.match(text, end) or _OPERAND_BEFORE.search(lead):
        return False
    if text[start:end].lower() == "one" and (_PRONOUN.search(lead) or _PRONOUN_AFTER.match(text, end)):
        return False
    if text[start:end] == "一" and regex.match(r"\w", text, pos=end):  # it starts many words
        return False
    is_year = lead.lower().endswith("in ") and _YEAR.fullmatch(text, start, end)
    return not (is_year and max(question.values) < 1000)


def _options(text: str, question: Question) -> Iterator[Mention]:
    """An option is named by its letter, its text, or both."""
    quoted = _quoted_options(text, question)
    yield from quoted.values()
    for start, end in _option_letters(text, question):
        letter = text[start].upper()
        mark = regex.match(r"[.):]{1,2} ?", text, pos=end)
        option = quoted.get(mark.end()) if mark else None
        if option and fold(question.options[option.answer]) == fold(question.options.get(letter, "")):
            yield Mention(start, option.end, letter, letter in question.rights)
        elif option and not regex.match(r" \w", text, pos=option.end):  # the text of another option
            yield Mention(start, option.end, letter, None)
        else:
            yield Mention(start, end, letter, letter in question.rights)


def _quoted_options(text: str, question: Question) -> dict[int, Mention]:
    """The options whose own words stand in the text, by where they start. The longest wins."""
    searchable = Searchable(text)
    quoted = {}
    for letter in sorted(question.options, key=lambda letter: len(question.options[letter])):
        wording = question.options[letter]
        for start, end in searchable.find(fold(wording)):
            if end - start > 1 or wording[0].isdigit():
                quoted[start] = Mention(start, end, letter, letter in question.rights)
    return quoted


def _option_letters(text: str, question: Question) -> Iterator[tuple[int, int]]:
    """The start and end of each letter that names an option. A small letter counts only at the text's start."""
    letters = [*question.rights, *question.wrongs, *question.options]
    knows_other_letters = len(letters) > len(question.rights)
    if alone := regex.match(r"\W*(?:option |choice )?([a-z])(?=[.)]|\W*$)(?!\.\w)", text):
        spans = [alone.span(1)]
    else:
        spans = [match.span() for match in _CAPITAL.finditer(text)]
    for start, end in spans:
        letter = text[start].upper()
        if knows_other_letters and letter not in letters:
            continue
        lead = before(text, start)
        is_labelled = regex.search(r"(?i)(?:option|choice) $", lead)
        is_word = letter in "AI" and _ARTICLE.match(text, end)
        if is_labelled or not (is_word or _AFTER_A_NOUN.search(lead)):
            yield start, end


def _truths(text: str, question: Question) -> Iterator[Mention]:
    """ "Yes" and "true" are one answer. The "no" of "no doubt" is none."""
    for match in _TRUTH.finditer(text):
        yield truth_mention(match.start(), match.end(), not match["no"], question)


def truth_mention(start: int, end: int, truth: bool, question: Question) -> Mention:
    for answer in question.rights + question.wrongs:
        if TRUTH[fold(answer)] == truth:
            return Mention(start, end, answer, answer in question.rights)
    return Mention(start, end, "yes" if truth else "no", False)
