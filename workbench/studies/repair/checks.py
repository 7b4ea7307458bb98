"""The checks that an edit must pass on held-out data to be called a repair."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench import Evaluation, Perplexity, Scores
from workbench.studies.repair.evidence import is_clearly_better, keeps_answers, mass_ratio
from workbench.studies.repair.questions import QuestionResults

MIN_MASS = 0.75  # of the probability that the answers held
MAX_KEPT_LOSS = 0.05  # in accuracy, even if the loss is not clear
MAX_LOST_ANSWERS = 1  # to unrelated questions, beyond those that are gained; any small edit can tip one
_MIN_ANSWERED, _MIN_WRONG = 0.25, 5  # the share of unedited replies that give an answer, and how many give a wrong one


class HeldOutResults(NamedTuple):
    """What a model does on the held-out data."""

    scores: Scores
    perplexity: Perplexity
    kept: Scores | None  # of the cases to keep
    replies: Evaluation | None
    kl: float = 0.0  # from the unedited model, on the test text
    questions: QuestionResults | None = None  # None if the model is as it was
    searched: np.ndarray | None = None  # which of some search cases are right; measured if the held-out gain is small


@dataclass(frozen=True)
class HeldOutCheck:
    name: str  # "offset", "keep", "probability", "replies" or "questions"
    passed: bool | None  # None if it does not apply to these cases
    finding: str


def run_checks(before: HeldOutResults, after: HeldOutResults, offset_success: np.ndarray) -> list[HeldOutCheck]:
    """`offset_success` says which cases are right with no edit, but with the best constant offsets."""
    return [
        _check_offset(offset_success, after.scores),
        _check_keep(before.kept, after.kept),
        _check_probability(before.scores, after.scores),
        _check_replies(before.replies, after.replies),
        _check_questions(after.questions),
    ]


def can_show_improvement(replies: Evaluation | None) -> bool:
    """Whether enough of the unedited model's replies give an answer, and enough a wrong one."""
    if replies is None:
        return False
    answered = float((replies.outcomes != "no answer").mean())
    return replies.counts["wrong"] >= _MIN_WRONG and answered >= _MIN_ANSWERED


def _check_offset(offset_success: np.ndarray, after: Scores) -> HeldOutCheck:
    finding = f"the best constant offset, with no edit, reached {offset_success.mean():.1%}"
    return HeldOutCheck("offset", is_clearly_better(after.cases, offset_success, after.success), finding)


def _check_keep(before: Scores | None, after: Scores | None) -> HeldOutCheck:
    if before is None or after is None:
        return HeldOutCheck("keep", None, "no cases to keep were given")
    clearly_fell = is_clearly_better(before.cases, after.success, before.success)
    fell_far = before.accuracy - after.accuracy > MAX_KEPT_LOSS
    finding = f"the cases to keep went from {before.accuracy:.1%} to {after.accuracy:.1%}"
    return HeldOutCheck("keep", not (clearly_fell or fell_far), finding)


def _check_probability(before: Scores, after: Scores) -> HeldOutCheck:
    finding = f"the answers are {mass_ratio(before, after):.2f} times as likely as they were"
    return HeldOutCheck("probability", keeps_answers(before, after, MIN_MASS), finding)


def _check_replies(before: Evaluation | None, after: Evaluation | None) -> HeldOutCheck:
    if before is None:
        return HeldOutCheck("replies", None, "pairs of sentences have no replies")
    if not can_show_improvement(before):
        counts = before.counts
        why = f"{counts['right']} are right, {counts['wrong']} wrong and {counts['no answer']} give no answer"
        return HeldOutCheck("replies", None, f"the unedited model's replies cannot show a repair, as {why}")
    if after is None:
        return HeldOutCheck("replies", None, "it writes no replies")
    finding = f"right replies went from {before.accuracy:.1%} to {after.accuracy:.1%}"
    return HeldOutCheck("replies", is_clearly_better(before.cases, before.success, after.success), finding)


def _check_questions(results: QuestionResults | None) -> HeldOutCheck:
    if results is None:
        return HeldOutCheck("questions", None, "replies to unrelated questions")
    finding = f"{results.n_changed} of {results.n_questions} replies to unrelated questions changed"
    if results.lost:
        finding += f", and {len(results.lost)} lost the right answer, as to {results.lost[0].question!r}"
    elif results.n_changed:
        finding += ", and none lost the right answer"
    return HeldOutCheck("questions", len(results.lost) - results.n_gained <= MAX_LOST_ANSWERS, finding)
