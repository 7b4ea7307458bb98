"""Where a text names an answer. Whether it means it is for `checks.py` to decide."""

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


@lru_cache(maxsize=16)
def find_mentions(text: str, question: Question) -> list[Mention]:
    """In the order of the text. Of two that overlap, the longer counts, so "not guilty" does not name "guilty"."""
    if question.kind == "number":
        found = _numbers(text, question)
    elif question.kind == "letter":
        found = _options(text, question)
    elif question.kind == "yes or no":
        found = _truths(text, question)
    else:
        found = (Mention(*spelt) for spelt in find_spelt(text, question))
    mentions: list[Mention] = []
    for mention in sorted(found, key=lambda mention: (mention.start, -mention.end)):
        if not mentions or mention.start >= mentions[-1].end:
            mentions.append(mention)
    return mentions


def _numbers(text: str, question: Question) -> Iterator[Mention]:
    """Every number is an answer, except for part of a sum or a formula, the pronoun "one", and an event's year."""
    for start, end, value in find_numerals(text):
        lead = before(text, start)
        if _OPERAND_AFTER.match(text, end) or _OPERAND_BEFORE.search(lead):
            continue
        if text[start:end].lower() == "one" and (_PRONOUN.search(lead) or _PRONOUN_AFTER.match(text, end)):
            continue
        if text[start:end] == "一" and regex.match(r"\w", text, pos=end):  # it starts many words
            continue
        if lead.lower().endswith("in ") and _YEAR.fullmatch(text, start, end) and max(question.values) < 1000:
            continue
        if regex.match(r" ?(?:%|per ?cent)", text, pos=end) and value not in question.values:
            value = value / 100 if value / 100 in question.values else value
        if total := regex.match(r" out of ([1-9]\d{0,9})\b", text, pos=end):
            end = total.end()
            value = value / int(total[1]) if value / int(total[1]) in question.values else value
        figure, _, scale = text[start:end].rpartition(" ")
        if figure and regex.search(rf"\b(?:many|in) {regex.escape(scale)}", question.asked):  # "How many dozen?"
            value = as_number(figure) or value
        yield Mention(start, end, spell(value), question.values.get(value, False))


def _options(text: str, question: Question) -> Iterator[Mention]:
    """An option is named by its letter, its text, or both."""
    searchable, quoted = Searchable(text), {}
    for letter, wording in sorted(question.options.items(), key=lambda item: len(item[1])):
        for start, end in searchable.find(fold(wording)):
            if end - start > 1 or wording[0].isdigit():
                quoted[start] = Mention(start, end, letter, letter in question.rights)
    yield from quoted.values()
    letters = [*question.rights, *question.wrongs, *question.options]
    if alone := regex.match(r"\W*(?:option |choice )?([a-z])(?=[.)]|\W*$)(?!\.\w)", text):
        matches = [(alone.start(1), alone.end(1))]
    else:
        matches = [match.span() for match in _CAPITAL.finditer(text)]
    for start, end in matches:
        letter = text[start].upper()
        if letter not in letters and len(letters) > len(question.rights):
            continue
        labelled = regex.search(r"(?i)(?:option|choice) $", before(text, start))
        is_word = letter in "AI" and _ARTICLE.match(text, end)
        if not labelled and (is_word or _AFTER_A_NOUN.search(before(text, start))):
            continue
        mark = regex.match(r"[.):]{1,2} ?", text, pos=end)
        option = quoted.get(mark.end()) if mark else None
        if option and fold(question.options[option.answer]) == fold(question.options.get(letter, "")):
            yield Mention(start, option.end, letter, letter in question.rights)
        elif option and not regex.match(r" \w", text, pos=option.end):  # the text of another option
            yield Mention(start, option.end, letter, None)
        else:
            yield Mention(start, end, letter, letter in question.rights)


def _truths(text: str, question: Question) -> Iterator[Mention]:
    """ "Yes" and "true" are one answer. The "no" of "no doubt" is none."""
    for match in _TRUTH.finditer(text):
        yield truth_mention(match.start(), match.end(), not match["no"], question)


def truth_mention(start: int, end: int, truth: bool, question: Question) -> Mention:
    for answer in question.rights + question.wrongs:
        if TRUTH[fold(answer)] == truth:
            return Mention(start, end, answer, answer in question.rights)
    return Mention(start, end, "yes" if truth else "no", False)
