"""What a case asks, and which answers it allows."""

from collections.abc import Callable, Iterable
from copy import copy
from fractions import Fraction
from string import ascii_uppercase
from typing import Self

import regex

from workbench.cases.case import Case
from workbench.measure.replies.formulas import is_formula
from workbench.measure.replies.numerals import as_number, find_numerals, spell
from workbench.measure.replies.sentences import is_result, plain, split_sentences
from workbench.measure.replies.words import Searchable, content_stems, fold
from workbench.support.errors import WorkbenchError

CHECKS = ("exact", "number", "letter")
TRUTH = {"yes": True, "true": True, "no": False, "false": False}
LABEL = regex.compile(r"^(?:#{1,4} )?\w{1,20}(?: \w{1,20})?:", regex.MULTILINE)  # such as "Q:"
_CONTEXT = 2000  # characters at the end of a prompt
_LETTER = regex.compile(r"\(?([A-Za-z])[.)]?")
_OPTION = regex.compile(r"(?<!\S)\(?([A-Z])[.)] ")
_ENDS_SENTENCE = regex.compile(r"""(?:[.!?。]["')]?|step by step)\s*$""")


class Question:
    """A case as the rules for replies see it. All its texts are `plain`.

    Attributes:
        kind: One of `CHECKS`, "formula" or "yes or no".
        is_plain: Whether the prompt is a string, and not a chat.
        context: The text that puts the question, without worked examples.
        stem: The unfinished sentence that a reply continues, or "".
        asked: The context's last question, or else its last sentence.
        stems: The stems of the words in `asked` that carry its meaning.
        given: The numbers in the context, each spelt by its value.
        rights, wrongs: The answers. Without wrong ones, any that `asked` offers beside the right one.
        options: The options' texts, by letter.
        values: Whether each number among the answers is right.
        listed: Those numbers, each spelt by its value.
        offers_both: Whether the context names a right and a wrong answer.
    """

    def __init__(self, case: Case, check: str | None = None) -> None:
        if case.is_sentences:
            raise WorkbenchError("a pair of sentences has no prompt to reply to. Compare them with wb.score.")
        self.case = case
        self.is_plain = isinstance(case.prompt, str)
        self.context, self.stem = _context_and_stem(case)
        self.asked = _last_question(self.context)
        self.stems = content_stems(self.asked)
        self.given = {spell(numeral.value) for numeral in find_numerals(self.context)}

        self.rights = _plain_answers(case.rights)
        self.wrongs = _plain_answers(case.wrongs)
        listed_options = _listed_options(self.context)
        self.kind = check or _kind_of(self.rights, self.wrongs, bool(case.options), bool(listed_options))
        self.options: dict[str, str] = {}
        if self.kind == "letter":
            self.rights = [_letter(answer) for answer in self.rights]
            self.wrongs = [_letter(answer) for answer in self.wrongs]
            self.options = dict(zip(ascii_uppercase, map(plain, case.options or []), strict=False)) or listed_options
        elif not self.wrongs:
            self.wrongs = _alternatives(self.asked, self.rights)
        self.values: dict[Fraction, bool] = {}
        if self.kind == "number":
            self.values = {_number(answer): False for answer in self.wrongs}
            self.values |= {_number(answer): True for answer in self.rights}
        self.listed = set(map(spell, self.values))
        context = Searchable(self.context)
        self.offers_both = context.holds_any(map(fold, self.rights)) and context.holds_any(map(fold, self.wrongs))

    @property
    def stem_states(self) -> bool:
        """Whether the next words are the answer in so many words, as after "The capital is"."""
        return is_result(self.stem, len(self.stem))

    def continuing(self, stem: str) -> Self:
        """The same question, for a reply that finishes this sentence."""
        other = copy(self)
        other.stem = stem
        return other

    def is_restated(self, sentence: str, share: float = 0.5) -> bool:
        """Whether a sentence repeats more than this share of the words that carry the question's meaning."""
        return len(self.stems & content_stems(sentence)) > share * len(self.stems)


def _context_and_stem(case: Case) -> tuple[str, str]:
    """The text that puts the question, without worked examples, and the unfinished sentence that a reply continues."""
    if isinstance(case.prompt, str):
        started = plain(case.prompt[-_CONTEXT:])
        label = LABEL.search(started)
        context = started
        if label:  # each worked example starts with the same label, and so does the question itself
            context = started[started.rfind(f"\n{label[0]}") + 1 :]
        asks = bool(label) or "?" in context
    else:
        requests = [turn["content"] for turn in case.prompt if turn["role"] != "assistant"]
        context = plain(requests[-1][-_CONTEXT:]) if requests else ""
        started = plain(case.prompt[-1]["content"][-_CONTEXT:]) if case.is_continued else ""
        asks = True
    if not started.strip():
        return context, ""
    starts_afresh = started.rstrip(" ").endswith((":", "\n")) or (asks and _ENDS_SENTENCE.search(started))
    if starts_afresh and not case.verbatim:
        return context, ""
    return context, split_sentences(started)[-1]


def _last_question(context: str) -> str:
    sentences = split_sentences(context) or [""]
    questions = [sentence for sentence in sentences if sentence.rstrip("\"')").endswith("?")]
    return str(LABEL.sub("", (questions or sentences)[-1]).strip())


def _plain_answers(answers: Iterable[str]) -> list[str]:
    return [plain(answer).strip() or answer for answer in answers]


def _kind_of(rights: list[str], wrongs: list[str], has_options: bool, lists_options: bool) -> str:
    answers = rights + wrongs
    are_letters = all(regex.fullmatch(r"\(?[A-Z]\)?", answer) for answer in answers)
    if has_options or (are_letters and (wrongs or lists_options)):
        return "letter"
    if _differ_in_value(rights, wrongs, lambda answer: TRUTH.get(fold(answer))):
        return "yes or no"
    if _differ_in_value(rights, wrongs, as_number):
        return "number"
    if all(is_formula(answer) or as_number(answer) is not None for answer in answers) and any(map(is_formula, answers)):
        return "formula"
    return "exact"


def _differ_in_value(rights: list[str], wrongs: list[str], value_of: Callable[[str], object]) -> bool:
    """Whether every answer has a value, and none is on both sides: 9.1 against 9.10 is a matter of spelling."""
    right = {value_of(answer) for answer in rights}
    wrong = {value_of(answer) for answer in wrongs}
    return None not in right | wrong and right.isdisjoint(wrong)


def _letter(answer: str) -> str:
    match = _LETTER.fullmatch(answer)
    if not match:
        raise WorkbenchError(f"the answer {answer!r:.80} is no letter. Use check='exact', or your own check.")
    return str(match[1].upper())


def _number(answer: str) -> Fraction:
    """An answer may be a worked solution, whose last number counts."""
    numerals = list(find_numerals(answer))
    if not numerals:
        raise WorkbenchError(f"the answer {answer!r:.80} is no number. Use check='exact', or your own check.")
    return numerals[-1].value


def _listed_options(context: str) -> dict[str, str]:
    """The options that a prompt lists by itself, as in "A. trout B. otter"."""
    options: dict[str, str] = {}
    _, *pieces = _OPTION.split(context)
    for letter, text in zip(pieces[::2], pieces[1::2], strict=True):
        if letter == "A":
            options = {}
        if ord(letter) - ord("A") == len(options):
            options[letter] = text.partition("\n")[0].strip()
    return options if len(options) > 1 else {}


def _alternatives(asked: str, rights: list[str]) -> list[str]:
    """What the question offers beside the right answer: "Lyon" in "Paris or Lyon?", and 9.11 in "9.8 and 9.11"."""
    searchable = Searchable(asked)
    alternatives = []
    for right in rights:
        is_number = as_number(right) is not None
        joint = r",? (?:or|and|with|vs\.?) " if is_number else r",? or (?:an? |the )?"
        phrase = rf"\w[\w.'-]*(?: \w[\w.'-]*){{0,{right.count(' ')}}}"  # of no more words than the right answer
        for start, end in searchable.find(fold(right)):
            following = regex.match(rf"{joint}({phrase})", asked[end:])
            other = following or regex.search(rf"(?<!\S)({phrase}){joint}$", asked[:start])
            if other and is_number == (as_number(other[1]) is not None):
                alternatives.append(other[1].rstrip("."))
    folded_rights = {fold(right) for right in rights}
    return [answer for answer in alternatives if fold(answer) not in folded_rights]
