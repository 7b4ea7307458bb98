"""`wb.judge`: are these replies right?"""

from collections.abc import Iterable, Mapping, Set
from typing import Any

from workbench.cases.case import Case, check_characters, check_length, locate
from workbench.cases.reading import Cases, read_cases
from workbench.measure.evaluation import Evaluation
from workbench.measure.replies.checks import Check, Judgement, apply_check, read_reply
from workbench.measure.replies.question import CHECKS, Question
from workbench.support.errors import WorkbenchError, check_choice, naming
from workbench.support.progress import progress
from workbench.support.storage import PathLike

_READ_AS = {
    "exact": "the answer's words",
    "number": "the number's value",
    "letter": "the option's letter",
    "formula": "the formula's value",
    "yes or no": "yes or no",
}


class Judge:
    """Judges replies to some cases. It refuses a case or a reader that will not do before any reply is made."""

    def __init__(self, cases: list[Case], check: Check | None, reader: PathLike | None) -> None:
        if check is not None and not callable(check):
            check_choice("check", check, CHECKS)
        if callable(check) and reader is not None:
            raise WorkbenchError("A reader settles what the built-in check cannot read. Leave out reader or check.")
        self.cases = cases
        self.own_check = check if callable(check) else None
        self.questions = []
        for row, case in enumerate(cases):
            with naming(locate(case, row)):
                self.questions.append(Question(case, None if callable(check) else check))
        self.reader = None
        if reader is not None:
            from workbench.measure.reader import load_reader

            self.reader = load_reader(reader)

    @property
    def description(self) -> str:
        """The words that follow "judged by"."""
        if self.own_check:
            return "your check"
        rules = " or ".join(sorted({_READ_AS[question.kind] for question in self.questions}))
        return f"{rules}, and by a reader model" if self.reader else rules

    def __call__(self, row: int, text: str, cut_off: bool, question: Question | None = None) -> Judgement:
        """The judgement of a reply to one case. `question` replaces the case's own."""
        case = self.cases[row]
        if self.own_check:
            with naming(locate(case, row)):
                return apply_check(text, cut_off, case, self.own_check)
        question = question or self.questions[row]
        judgement = read_reply(text, cut_off, question)
        if judgement.unread and self.reader:
            return self.reader.settle(text, question)
        return judgement


def judge(cases: Cases, replies: Any, check: Check | None = None, *, reader: PathLike | None = None) -> Evaluation:
    """Judge replies that were made anywhere, as `wb.evaluate` judges a model's own, and return the `Evaluation`.

        wb.judge([wb.Case(wb.chat("Which is bigger, 9.8 or 9.11?"), "9.8", "9.11")], ["9.11 is smaller than 9.8."])

    `replies` has one text for each case, in their order, or equally many samples for each. They hold only what the
    model wrote, without the prompt or a prefill. `check` and `reader` are those of `wb.evaluate`.

    A reply counts as cut off only if it stops inside a thought, or after a comma or a word such as "and".
    """
    cases = read_cases(cases)
    texts = _as_samples(replies, cases)
    judge_reply = Judge(cases, check, reader)
    judged = []
    with progress("Judging replies", len(cases)) as bar:
        for row, samples in enumerate(texts):
            judged.append([judge_reply(row, text, cut_off=False) for text in samples])
            bar.update()
    return Evaluation.of(cases, texts, judged, judge_reply.description)


def _as_samples(replies: Any, cases: list[Case]) -> list[list[str]]:
    """A user's replies as [case][sample] texts."""
    if not _is_list(replies):
        raise WorkbenchError(f"replies must be a list with one text for each case, not {replies!r:.80}.")
    replies = list(replies)
    if len(replies) != len(cases):
        raise WorkbenchError(
            f"The number of replies, {len(replies)}, is not the number of cases, {len(cases)}. Give one reply for each "
            "case, in the same order, or a list of samples for each."
        )
    texts: list[list[str]] = []
    for row, reply in enumerate(replies):
        with naming(locate(cases[row], row)):
            samples = [_as_text(sample) for sample in reply] if _is_list(reply) else [_as_text(reply)]
            if not samples:
                raise WorkbenchError('its list of samples is empty. Give "" for a reply that is missing.')
            if texts and len(samples) != len(texts[0]):
                raise WorkbenchError(
                    f"its number of samples is {len(samples)}, and the first case's is {len(texts[0])}. "
                    "Give each case equally many."
                )
        texts.append(samples)
    return texts


def _is_list(value: Any) -> bool:
    """Whether it holds items in an order. A DataFrame would give the names of its columns."""
    return (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes | Mapping | Set)
        and not hasattr(value, "columns")
    )


def _as_text(reply: Any) -> str:
    if not isinstance(reply, str):
        raise WorkbenchError(
            f'its reply is {reply!r:.80}, which is not text. Give the model\'s words as a string, and "" where there '
            "are none. With pandas, read the file with dtype=str and keep_default_na=False."
        )
    check_length(len(reply), "reply")
    return str(check_characters(reply, "reply"))
