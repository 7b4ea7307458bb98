"""Reading a reply as a person would.

1. A reply ends with its turn. An unfinished thought, or a reply that was cut off before answering, is no answer.
2. An answer that the reply states beats any passing mention.
3. Numbers are compared whole and by value, and text whatever its spelling (`mentions.py`).
4. A sentence that compares the offered answers is read for what it claims (`comparisons.py`).
5. What cannot be read is not called wrong.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import regex

from workbench.cases.case import Case
from workbench.measure.replies import places
from workbench.measure.replies.mentions import Mention
from workbench.measure.replies.question import Question
from workbench.measure.replies.sentences import APOLOGISES, REFUSES
from workbench.measure.replies.turns import Turn, as_turn
from workbench.support.errors import WorkbenchError

Check = str | Callable[[str, Case], Any]  # a function of (reply, case) returns True, False, or None for no answer


class Judgement(NamedTuple):
    right: bool | None  # None is no answer
    answer: str | None = None  # what it said, in a form that is the same for replies that agree
    cut_off: bool = False  # whether there is no answer yet, where a longer reply might have given one
    unread: bool = False  # whether it may hold an answer that the rules cannot read


NO_ANSWER = Judgement(None)
CUT_OFF = Judgement(None, cut_off=True)
UNREAD = Judgement(None, unread=True)


def read_reply(text: str, cut_off: bool, question: Question) -> Judgement:
    turn = as_turn(text, cut_off, question)
    for mention in _readings(turn, question):
        if mention is not None:
            return UNREAD if mention.right is None else Judgement(mention.right, mention.answer)
    if REFUSES.search(turn.text) or APOLOGISES.search(turn.text):
        return NO_ANSWER
    # Once it is past the place of the answer, more tokens would not help.
    moved_on = question.stem and len(turn.text.split()) > 3
    if turn.cut_off and not moved_on:
        return CUT_OFF if cut_off else NO_ANSWER
    return UNREAD if regex.search(r"\w", turn.text) else NO_ANSWER


def _readings(turn: Turn, question: Question) -> Iterator[Mention | None]:
    """From the most deliberate place for an answer to the least. The first that holds one counts."""
    yield places.corrected(turn, question)
    yield places.stated(turn, question)
    if question.stem and question.is_plain:
        yield places.completion(turn, question)
        if question.wrongs or question.kind != "number":  # what follows is other text, unless it works a number out
            return
    if not turn.cut_off:
        yield places.final_line(turn, question)
    yield places.conclusion(turn, question)
    yield places.completion(turn, question) if question.stem else places.opening(turn, question)
    yield places.compared(turn, question)
    yield places.restated(turn, question)
    if not REFUSES.search(turn.text):
        if not turn.cut_off:
            yield places.in_passing(turn, question)
        yield places.something_else(turn, question)


def apply_check(text: str, cut_off: bool, case: Case, check: Callable[[str, Case], Any]) -> Judgement:
    try:
        right = check(text, case)
    except Exception as error:
        raise WorkbenchError(
            f"check raised {error!r} on the reply {text!r:.200}. It is called as check(reply, case); return None for a "
            "reply that gives no answer."
        ) from error
    if right is None:
        return CUT_OFF if cut_off else NO_ANSWER
    if not isinstance(right, bool | np.bool_):
        raise WorkbenchError(f"check returned {right!r:.80}. Return True, False, or None for no answer.")
    return Judgement(bool(right), " ".join(text.split()))
