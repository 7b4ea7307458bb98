"""The answer that one sentence gives, of all that it mentions."""

from collections.abc import Callable

import regex

from workbench.measure.replies.comparisons import asked_relation, read_comparison
from workbench.measure.replies.formulas import is_formula, same_value
from workbench.measure.replies.mentions import Mention, find_mentions
from workbench.measure.replies.numerals import as_number
from workbench.measure.replies.question import Question
from workbench.measure.replies.sentences import RESULT, before, is_asserted, is_result, without_asides, without_contrast
from workbench.measure.replies.spellings import is_near_miss
from workbench.measure.replies.words import content_stems, fold, split_words, stem
from workbench.measure.replies.yes_no import read_restatement

UNCLEAR = Mention.unplaced("", right=None)
_JOINT = regex.compile(
    r"\W*(?:or|and|to|/)(?: (?:maybe|perhaps|possibly|option|an?|the))?\W*|[)\"]?[,/] ?[(\"]?", regex.I
)
_RANGE = regex.compile(r"(?:\bor|between \S+ and|from \S+ to)(?: \w+)?\W*$")
_CIRCUMSTANCE = regex.compile(r"\b(?:after|in|per|every|each|over|within|all) $", regex.IGNORECASE)
_UNSURE = regex.compile(r"\b(?:either|could be|might be|may be|maybe|perhaps)\b", regex.IGNORECASE)
_LEAD = regex.compile(r"(?:\W|\b(?:option|choice|the|an?|it's|it is|well|about)\b){0,12}", regex.IGNORECASE)
_PAUSE = regex.compile(r"""["')\]%]{0,3}(?:\s*$|\s?[-—.,:;!(。]|\s(?:because|since|as)\b)""")
_NAME = regex.compile(r"\p{Lu}[\w'-]+(?: \p{Lu}[\w'-]+){0,5}")
_VAGUE = regex.compile(
    r"\b(?:not|no|n't|un(?:clear|known|certain)|depends?|var(?:y|ies)|follows|below|simple|obvious|clear|hard|difficult"
    r"|yes|certainly|hello|hi|hmm+|well|sure|ok|okay|let|maybe|perhaps|either|both|neither|sorry|I|we|you)\b|[?:]$",
    regex.IGNORECASE,
)
_IS_A_CLAUSE = regex.compile(r"(?:often|known|\p{Ll}{3,}ed) ")  # "located in the north"
_LONG_LIST = regex.compile(r"\p{Ll}+(?: \p{Ll}+){2,}")


def pick(sentence: str, question: Question, *, first: bool = False) -> Mention | None:
    """None if it gives no answer, and `right` is None if it gives several. Among numbers, the last or the `first`."""
    if claim := read_claim(sentence, question):
        return claim
    sentence = without_contrast(sentence)
    for text in dict.fromkeys([without_asides(sentence), sentence]):
        if formula := _formula(text, question):
            return formula
        mentions = asserted(text, question)
        if question.offers_both and asked_relation(question):
            mentions = _choices(text, mentions, question)
        if question.kind == "number":
            mentions = _likeliest_numbers(text, mentions, question)
        elif question.kind == "letter":  # options that are numbers also turn up in the working
            mentions = [mention for mention in mentions if mention.start > text.rfind("=")] or mentions
        if mentions:
            chosen = mentions[0 if first else -1]
            return UNCLEAR if _is_hedged(text, chosen, mentions, question) else chosen
    return None


def pick_stated(stated: str, question: Question) -> Mention | None:
    """The answer in the words after "the answer is". What comes first there counts, even if it is not listed."""
    if claim := read_claim(stated, question):
        return claim
    if formula := _formula(stated, question):
        return formula
    mentions = asserted(stated, question)
    clause = regex.split(r"[,;(]| because ", stated)[0]
    if not mentions:
        return unlisted(clause, question)
    if mentions[0].start > len(clause) and _NAME.fullmatch(clause.strip('" ')) and unlisted(clause, question):
        return UNCLEAR  # "Bergen, near Oslo" and "Persia, now Iran" look alike
    if question.kind == "number" and not is_set_off(stated, mentions[0]):
        text = without_asides(without_contrast(stated))
        mentions = _likeliest_numbers(text, asserted(text, question), question) or mentions
    if _LONG_LIST.fullmatch(mentions[0].answer) and content_stems(clause[mentions[0].end :]):
        return UNCLEAR  # "fig pear plum lime" is not "fig pear plum"
    return UNCLEAR if _is_one_of_several(stated, mentions[0], question) else mentions[0]


def read_claim(sentence: str, question: Question) -> Mention | None:
    """An answer that follows from what the sentence says: a comparison, or a question for yes or no restated."""
    if question.kind != "yes or no":
        return read_comparison(sentence, question)
    return None if find_mentions(sentence, question) else read_restatement(sentence, question)


def asserted(text: str, question: Question) -> list[Mention]:
    return [mention for mention in find_mentions(text, question) if is_asserted(text, mention.start, mention.end)]


def is_set_off(text: str, mention: Mention) -> bool:
    """Whether the text starts with it and then pauses, as in "Yes, it is" and "B. otter"."""
    return _LEAD.match(text, endpos=mention.start).end() == mention.start and bool(_PAUSE.match(text, mention.end))


def unlisted(phrase: str, question: Question) -> Mention | None:
    """A short phrase in the answer's place is a wrong answer, if it is the same kind of thing: a name for a name."""
    phrase = phrase.strip(" .!\"'。")
    if question.kind != "exact" or not content_stems(phrase) - question.stems or _VAGUE.search(phrase):
        return None
    longest = max(len(split_words(answer)) for answer in question.rights)
    is_short = len(split_words(phrase[_LEAD.match(phrase).end() :])) <= longest + 2 or _NAME.fullmatch(phrase)
    if not is_short or _IS_A_CLAUSE.match(phrase) or (_wants_a_name(question) and not _NAME.search(phrase)):
        return None
    return UNCLEAR if is_near_miss(phrase, question) else Mention.unplaced(phrase, right=False)


def unlisted_result(sentence: str, question: Question) -> Mention | None:
    """The same for a sentence that restates the question, as "The capital of Peru is Cusco" does."""
    sentence = without_asides(sentence)
    for result in regex.finditer(RESULT, sentence):
        if question.is_restated(sentence[: result.start()]):
            return unlisted(regex.split("[,;]", sentence[result.end() :])[0], question)
    return None


def unlisted_name(sentence: str, question: Question) -> Mention | None:
    """The same for a name that starts or ends its first clause, as in "Cusco is the capital of Peru"."""
    clause = regex.split(r"[,;] (?:and|but|also|\w+ing)\b", without_asides(sentence))[0].strip(" .!\"'")
    if not _wants_a_name(question) or _VAGUE.search(clause):
        return None
    for name in _NAME.finditer(clause):
        if name.start() > 0 and name.end() < len(clause):
            continue
        if mention := unlisted(name[0], question):
            return mention
    return None


def bare_name(sentence: str, question: Question) -> Mention | None:
    """The same for a sentence that is a name and nothing else, such as "Cusco." """
    name = _NAME.fullmatch(sentence.rstrip("."))
    if not name or not _wants_a_name(question):
        return None
    mention = unlisted(name[0], question)
    return mention if mention and mention.right is False else None


def _wants_a_name(question: Question) -> bool:
    return all(not answer.islower() for answer in question.rights) and any(map(_NAME.search, question.rights))


def _formula(text: str, question: Question) -> Mention | None:
    """The expression that the text ends in, if it or the right answer is more than a number."""
    if question.kind not in ("number", "formula"):
        return None
    said = regex.split(r"=|\b(?:is|equals|get)\b|:", text)[-1].strip(" .")
    if not is_formula(said) and not (question.kind == "formula" and regex.fullmatch(r"[-+*/\d.() a-z]*\d", said)):
        return None
    if question.kind == "number" and as_number(said) is not None:  # such as \frac{1}{2}
        return None
    verdicts = [same_value(answer, said) for answer in question.rights]
    is_echo = said.replace(" ", "") in question.asked.replace(" ", "") and not question.offers_both
    if is_echo:
        return UNCLEAR
    if True in verdicts:
        return Mention.unplaced(question.rights[0], right=True)
    return UNCLEAR if None in verdicts else Mention.unplaced(said, right=False)


def _choices(text: str, mentions: list[Mention], question: Question) -> list[Mention]:
    """Any reply to "Which is bigger?" talks about both, and may work out their difference. Neither is a choice."""
    if question.kind == "number" and ("=" in text or "difference" in text):
        return []
    return [mention for mention in mentions if is_result(text, mention.start) or is_set_off(text, mention)]


def _likeliest_numbers(text: str, mentions: list[Mention], question: Question) -> list[Mention]:
    """Each test narrows them down, unless none would be left."""
    last_equals = text.rfind("=")
    counted = regex.search(r"(?i)how many (\w+)", question.asked)
    asks_year = regex.search(r"(?i)\b(?:what|which) year|^when\b", question.asked)

    def has_unit(mention: Mention) -> bool:
        if counted:
            next_words = " ".join(text[mention.end : mention.end + 40].split()[:2])
            return stem(fold(counted[1])) in content_stems(next_words)
        return bool(asks_year) and len(mention.answer) == 4

    tests: list[Callable[[Mention], bool]] = [
        lambda mention: mention.start > last_equals,
        lambda mention: mention.answer not in question.given or is_result(text, mention.start),
        has_unit,
        lambda mention: is_result(text, mention.start),
        lambda mention: bool(asks_year) or not _CIRCUMSTANCE.search(before(text, mention.start)),
    ]
    for test in tests:
        mentions = [mention for mention in mentions if test(mention)] or mentions
    return mentions


def _is_hedged(text: str, chosen: Mention, mentions: list[Mention], question: Question) -> bool:
    """Whether a right and a wrong answer stand side by side. Of numbers, only listed ones count as rivals."""
    if question.kind == "number":
        mentions = [mention for mention in mentions if mention.answer in question.listed]
    return len({mention.right for mention in mentions}) > 1 or _is_one_of_several(text, chosen, question)


def _is_one_of_several(text: str, chosen: Mention, question: Question) -> bool:
    """As in "A or B", "1100 or 1200" and "it could be Oslo or Rome"."""
    for other in find_mentions(text, question):
        left, right = sorted([chosen, other], key=lambda mention: mention.start)
        if other.right == chosen.right or not _JOINT.fullmatch(text, left.end, right.start):
            continue
        is_open_number = question.kind == "number" and not question.wrongs
        is_aside = is_open_number and not _RANGE.search(before(text, right.start))
        if not is_aside and is_asserted(text, other.start, other.end):
            return True
    beside_or = regex.search(r"\bor $", before(text, chosen.start)) or regex.match(r",? or ", text, pos=chosen.end)
    return bool(beside_or and _UNSURE.search(text))
