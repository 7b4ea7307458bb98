"""The checks that an edit must pass on held-out data to be called a repair, and the verdict that they give."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from workbench.inputs.cases import Case, group_rows
from workbench.measure.evaluation import Evaluation
from workbench.measure.perplexity import Perplexity
from workbench.measure.scoring import Scores
from workbench.repair.evidence import Accuracy, clearly_better, keeps_answers, mass_ratio

Verdict = Literal[
    "repaired",
    "replies not improved",
    "answers lost",
    "breaks kept cases",
    "partial",
    "bias",
    "harmful",
    "unspecific",
    "flipped",
    "worse",
    "not generalised",
    "nothing found",
    "no errors",
]
MIN_MASS = 0.75  # of the probability that the answers held
MAX_KEPT_LOSS = 0.05  # in accuracy, even if the loss is not clear
_MIN_ANSWERED, _MIN_WRONG = 0.25, 5  # the share of unedited replies that give an answer, and how many give a wrong one
_BALANCE = "Add cases in which the same answers, and the same positions, have the opposite roles."


class Behaviour(NamedTuple):
    """What a model does on the held-out data."""

    scores: Scores
    perplexity: Perplexity
    kept: Scores | None
    replies: Evaluation | None


@dataclass(frozen=True)
class Check:
    name: str  # "offset", "keep", "probability" or "replies"
    passed: bool | None  # None if it does not apply to these cases
    finding: str


_FAILED: dict[str, tuple[Verdict, str, str]] = {
    "offset": ("bias", "The repair may only favour some answers over others", _BALANCE),
    "keep": (
        "breaks kept cases",
        "The repair breaks cases that had to stay right",
        "Give keep more cases, or search on them too.",
    ),
    "probability": (
        "answers lost",
        "The margins improve, but the model would now say something else",
        "Lower max_neurons, or list what it now says as wrong answers.",
    ),
    "replies": (
        "replies not improved",
        "The margins improve, but what the model says does not",
        "Read .replies_after, and list what it says as wrong answers.",
    ),
}


def gives_answers(replies: Evaluation | None) -> bool:
    """Whether enough of the unedited model's replies give an answer, and a wrong one, to show an improvement."""
    if replies is None:
        return False
    return replies.counts["wrong"] >= _MIN_WRONG and (replies.outcomes != "no answer").mean() >= _MIN_ANSWERED


def run_checks(before: Behaviour, after: Behaviour, shifted: np.ndarray) -> list[Check]:
    """`shifted` says which cases are right with no edit, but with the best constant offsets."""
    was, now = before.scores, after.scores
    beaten, held = clearly_better(was.cases, shifted, now.success), keeps_answers(was, now, MIN_MASS)
    return [
        Check("offset", beaten, f"the best constant offset, with no edit, reached {shifted.mean():.1%}"),
        _keep_check(before.kept, after.kept),
        Check("probability", held, f"the answers are {mass_ratio(was, now):.2f} times as likely as they were"),
        _replies_check(before.replies, after.replies),
    ]


def _keep_check(was: Scores | None, now: Scores | None) -> Check:
    if was is None or now is None:
        return Check("keep", None, "no cases to keep were given")
    worse = clearly_better(was.cases, now.success, was.success) or was.accuracy - now.accuracy > MAX_KEPT_LOSS
    return Check("keep", not worse, f"the cases to keep went from {was.accuracy:.1%} to {now.accuracy:.1%}")


def _replies_check(was: Evaluation | None, now: Evaluation | None) -> Check:
    if was is None:
        return Check("replies", None, "pairs of sentences have no replies")
    if not gives_answers(was):
        counts = "{} are right, {} wrong and {} give no answer".format(*was.counts.values())
        return Check("replies", None, f"the unedited model's replies cannot show a repair, as {counts}")
    if now is None:
        return Check("replies", None, "it writes no replies")
    better = clearly_better(was.cases, was.success, now.success)
    return Check("replies", better, f"right replies went from {was.accuracy:.1%} to {now.accuracy:.1%}")


def judge(
    cases: Sequence[Case],
    was: np.ndarray,
    now: np.ndarray,
    overall: Accuracy,
    controls: Sequence[float],
    perplexity_rise: float,
    allowed_rise: float,
    checks: Sequence[Check] = (),
) -> tuple[Verdict, str]:
    """The verdict on a repair that changes at least one unit, and a summary that explains it and says what to do."""
    fixed, broken = int((~was & now).sum()), int((was & ~now).sum())
    fallen, risen = {}, False
    for name, rows in group_rows(cases).items():
        members = [cases[row] for row in rows]
        risen |= clearly_better(members, was[rows], now[rows])
        if clearly_better(members, now[rows], was[rows]):
            fallen[name] = was[rows].mean(), now[rows].mean()
    facts = (
        f"held-out accuracy went from {was.mean():.1%} to {now.mean():.1%} ({fixed} cases fixed, {broken} broken)"
        + "".join(f"; {name!r} fell from {old:.0%} to {new:.0%}" for name, (old, new) in fallen.items())
    )
    # If the bias has flipped, former errors are now right more often than the other cases. Noise does not do that.
    swapped = stats.fisher_exact([[fixed, (~was & ~now).sum()], [(was & now).sum(), broken]], "greater").pvalue <= 0.05
    sunk = risen and any(old > 1 / 2 and new < 1 / 3 for old, new in fallen.values())
    found = "; ".join(check.finding for check in checks if check.passed is not None)
    skipped = "".join(f" Not checked: {check.finding}." for check in checks if check.passed is None)
    margins_only = any(check.name == "replies" and check.passed is None for check in checks)

    def verdict(name: Verdict, claim: str, advice: str, more: str = "") -> tuple[Verdict, str]:
        checked = f" {found[0].upper()}{found[1:]}." if found else ""
        if margins_only and name == "repaired":
            claim = "Only the margins were repaired, as the replies could not be tested"
        elif margins_only:
            claim += ", and only the margins were tested"
        return name, f"{claim}: {facts}.{more}{checked}{skipped} {advice}".rstrip()

    if (swapped or sunk) and broken >= fixed / 2:
        return verdict("flipped", "The bias has only flipped", _BALANCE)
    if clearly_better(cases, now, was):
        return verdict("worse", "The repair makes things worse", "Check that the splits are labelled alike.")
    if overall.change.low <= 0 or not clearly_better(cases, was, now):
        return verdict("not generalised", "Nothing generalises beyond chance", "Add cases, or raise max_neurons.")
    if controls and max(controls) >= now.mean():
        more = f" Random ones reached {max(controls):.1%}."
        return verdict("unspecific", "These neurons are not special", "Add cases that noise cannot flip.", more)
    if perplexity_rise > allowed_rise:
        more = f" Perplexity rose by {perplexity_rise:.1%}."
        return verdict("harmful", "The repair harms other text", "Raise text_tokens, or lower max_neurons.", more)
    failed = next((check.name for check in checks if check.passed is False), None)
    partial = broken >= max(was.sum() / 4, 5) or any(old - new >= 0.25 for old, new in fallen.values())
    if partial and failed != "offset":
        claim = "The repair helps overall, but breaks many cases that were right"
        return verdict("partial", claim, "Add cases like those that it breaks.")
    return verdict(*_FAILED[failed]) if failed else verdict("repaired", "The repair generalises", "")
