"""What a sentence such as "9.11 is smaller than 9.8" claims about the question "Which is bigger?"."""

from functools import lru_cache
from typing import NamedTuple

import regex

from workbench.measure.replies.mentions import Mention, find_mentions
from workbench.measure.replies.question import Question
from workbench.measure.replies.sentences import NEARBY, before, is_result, is_supposed
from workbench.measure.replies.words import content_stems

ANY_SCALE = "amount"
# The words for more and for less of each scale. Any other word that ends in -er or -est is a scale of its own.
_SCALES = {
    ANY_SCALE: (
        "more most greater greatest higher highest maximum max exceeds above >",
        "less least lesser fewer fewest lower lowest minimum min below <",
    ),
    "size": ("bigger biggest larger largest", "smaller smallest"),
    "length": ("longer longest taller tallest", "shorter shortest"),
    "weight": ("heavier heaviest", "lighter lightest"),
    "speed": ("faster fastest quicker quickest", "slower slowest"),
    "age": ("older oldest", "younger youngest newer newest"),
    "heat": ("hotter hottest warmer warmest", "colder coldest cooler coolest"),
    "price": ("pricier costlier", "cheaper cheapest"),
    "distance": ("farther farthest further furthest", "closer closest nearer nearest"),
    "merit": ("better best", "worse worst"),
    "time": ("later latest after last follows", "earlier earliest before first precedes"),
}
_SCALE_WORDS = " ".join(f"{more} {less}" for more, less in _SCALES.values()).split()
_RELATION = regex.compile(
    r"(?<= )[<>](?= )|(?<=\d)[<>](?=\d)|\\[gl]t\b|\b(?:"
    + "|".join(word for word in _SCALE_WORDS if word.isalpha())
    + r")\b|\b\w{3,20}er(?= than\b)|(?<=\b(?:is|are|was|were) )\w{3,20}er(?=[,:?])",
    regex.IGNORECASE,
)
# From a subject to its relation, as in "9.8 | is not much | larger", and from there to the object.
_LINK = regex.compile(
    r"[\"')]?(?: \w{1,20})?? ?(?:(?:is|are|was|were|comes?|came|weighs?|has|have|costs?|(?:would|must) be)(?P<no>n't)?"
    r"(?: (?:(?P<no>not)|\w{1,20}ly|much|far|indeed|a|bit|lot|little|the|born"
    r"|(?<=the (?:\w{1,9} )?)\w{1,9})){0,4} )?"
)
_TO_OBJECT = regex.compile(
    r"(?: (?:\w{1,20} ){0,4}?(?P<than>than|compared (?:to|with)))? ?(?:(?:that of|the|an?|number) ){0,3}"
)
_ASKS_FOR_OBJECT = regex.compile(r"\b(?:after|before|above|below|than)(?: (?:what|which|whom?)\b|\?)", regex.IGNORECASE)
_EQUAL = regex.compile(r" are (?:equal|the same)\.?$")
_DIRECT = ("exceeds", "above", "below", "after", "before", "follows", "precedes", "<", ">", "\\lt", "\\gt")


class Relation(NamedTuple):
    scale: str
    sign: int  # 1 for more of it, -1 for less


@lru_cache(maxsize=1)
def asked_relation(question: Question) -> Relation | None:
    """What the question asks for. If it does not say, two numbers tell by their values."""
    if _ASKS_FOR_OBJECT.search(question.asked):
        return None
    for text in (question.asked, question.stem):
        relations = [_relation(match[0]) for match in _RELATION.finditer(text)]
        sizes = [relation for relation in relations if relation.scale != "time"]  # "first" has other uses
        if relations:
            return (sizes or relations)[-1]
    if len(question.values) == 2 and question.wrongs:
        bigger_is_right = question.values[max(question.values)]
        return Relation(ANY_SCALE, 1 if bigger_is_right else -1)
    return None


def read_comparison(sentence: str, question: Question) -> Mention | None:
    """The answer for which the sentence's last comparison speaks."""
    asked = asked_relation(question)
    if asked is None:
        return None
    if question.offers_both and _calls_them_equal(sentence, question):
        return Mention.unplaced("equal", right=False)
    if question.kind == "yes or no" or not _RELATION.search(sentence):
        return None
    mentions = find_mentions(sentence, question)
    if question.kind == "number":
        if not question.wrongs:
            return None
        mentions = [mention for mention in mentions if mention.answer in question.listed]
    claim = None
    first = 0  # the first mention after the relation
    for match in _RELATION.finditer(sentence):
        while first < len(mentions) and mentions[first].start < match.start():
            first += 1
        said = _relation(match[0])
        if _share_a_scale(said, asked):
            previous = mentions[first - 1] if first else None
            later = mentions[first : first + 3]
            claim = _claim(sentence, match, previous, later, said.sign == asked.sign, question) or claim
    return claim


def _calls_them_equal(sentence: str, question: Question) -> bool:
    """As in "9.8 and 9.11 are equal", but not in "the whole parts of 9.8 and 9.11 are equal"."""
    equal = _EQUAL.search(sentence)
    if not equal or is_supposed(sentence, equal.start()):
        return False
    sides = {mention.right for mention in find_mentions(sentence[: equal.start()], question)}
    return sides == {True, False} and not regex.search(r"\b(?:of|in|between)\b", sentence)


def _share_a_scale(said: Relation, asked: Relation) -> bool:
    """Words such as "more" fit any scale but time."""
    scales = {said.scale, asked.scale}
    return len(scales) == 1 or (ANY_SCALE in scales and "time" not in scales)


def _relation(word: str) -> Relation:
    word = {"\\gt": ">", "\\lt": "<"}.get(word, word.casefold())
    for scale, (more, less) in _SCALES.items():
        if word in more.split():
            return Relation(scale, 1)
        if word in less.split():
            return Relation(scale, -1)
    return Relation(word, 1)


def _claim(
    sentence: str,
    relation: regex.Match,
    previous: Mention | None,
    later: list[Mention],
    agrees: bool,
    question: Question,
) -> Mention | None:
    """`agrees` says whether the relation points the way that the question does."""
    if is_supposed(sentence, relation.start()):
        return None
    link = _LINK.fullmatch(sentence, previous.end, relation.start()) if previous else None
    subject = previous if link else None
    if link and link["no"]:
        agrees = not agrees
    to_object = _TO_OBJECT.match(sentence, relation.end())
    if to_object["than"] or relation[0].casefold() in _DIRECT:
        object_ = later[0] if later and later[0].start - to_object.end() in (0, 1) else None
        if subject and object_:
            if subject.right == object_.right:
                return None
            return subject if agrees else object_
        # One side is no answer, so it must be what the question is about, as in "April comes before May".
        if subject and _is_on_topic(sentence[to_object.end() :][:NEARBY], question):
            return _for_or_against(subject, agrees, question)
        if object_ and _is_on_topic(before(sentence, relation.start()), question):
            return _for_or_against(object_, not agrees, question)
        if subject or object_ or to_object["than"]:
            return None
    if not question.offers_both and question.kind != "number":
        return None
    if subject:  # "9.8 is larger."
        return _for_or_against(subject, agrees, question)
    for mention in later:  # "The larger of 9.8 and 9.11 is 9.8."
        if mention.start - relation.end() < NEARBY and is_result(sentence, mention.start):
            return _for_or_against(mention, agrees, question)
    return None


def _is_on_topic(words: str, question: Question) -> bool:
    """Whether they repeat a word of the question, or are no more than a pronoun."""
    stems = content_stems(words)
    return not stems or bool(stems & question.stems)


def _for_or_against(mention: Mention, is_for: bool, question: Question) -> Mention | None:
    """To rule out a right answer is wrong. To rule out a wrong one is right only if the question offers no third."""
    if is_for:
        return mention
    if mention.right:
        other = question.wrongs[0] if len(question.wrongs) == 1 else f"not {mention.answer}"
        return mention._replace(answer=other, right=False)
    if len(question.wrongs) == 1 and (question.offers_both or question.kind == "number"):
        return mention._replace(answer=question.rights[0], right=True)
    return None
