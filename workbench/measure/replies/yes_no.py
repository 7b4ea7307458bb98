"""Yes or no without the word: asked "Is a whale a fish?", the reply "A whale is not a fish" says no."""

from itertools import pairwise

import regex

from workbench.measure.replies.mentions import Mention, truth_mention
from workbench.measure.replies.question import Question
from workbench.measure.replies.sentences import before, is_supposed
from workbench.measure.replies.words import split_words, stem

_AUXILIARIES = set("is are was were do does did can could will would has have should".split())  # noqa: SIM905
_NEGATIONS = {"not", "never", "cannot", "no", "cant", "wont"} | {f"{verb}nt" for verb in _AUXILIARIES}
_FILLERS = "a an the indeed also really actually certainly definitely located considered classified as"
_IGNORED = _AUXILIARIES | set(_FILLERS.split())
_KINDS = regex.compile(r"\b(?:type|kind|sort) of\b")
_STARTS_CLAUSE = regex.compile(r"(?:^|[,;:] |\b(?:conclude that|so|but|therefore|thus) )(?:an? |the )?$", regex.I)
_LONGEST = 500  # characters of a sentence


def read_restatement(sentence: str, question: Question) -> Mention | None:
    """A clause must put the question's own words in their order, with nothing among them but a negation."""
    verb, *asked = [word.folded for word in split_words(question.asked)] or [""]
    if verb not in _AUXILIARIES or _NEGATIONS.intersection(asked) or len(sentence) > _LONGEST or "?" in sentence:
        return None
    wanted = [stem(word) for word in asked if word not in _IGNORED]
    if len(wanted) < 2:
        return None
    sentence = _KINDS.sub("", sentence)
    words = [word for word in split_words(sentence) if word.folded not in _IGNORED]
    stems = ["not" if word.folded in _NEGATIONS else stem(word.folded) for word in words]
    for first, word in enumerate(words):
        is_subject = _STARTS_CLAUSE.search(before(sentence, word.start)) and not is_supposed(sentence, word.start)
        if stems[first] != wanted[0] or not is_subject:
            continue
        rest = stems[first:]
        if rest[: len(wanted)] == wanted:
            return truth_mention(word.start, word.end, True, question)
        is_denied = [said for said in rest[: len(wanted) + 1] if said != "not"] == wanted
        is_contrasted = ("not", wanted[-1]) in pairwise(rest) and set(wanted) <= set(rest)  # "a mammal, not a fish"
        if is_denied or is_contrasted:
            return truth_mention(word.start, word.end, False, question)
    return None
