"""The verdict of a diagnosis, and the summary that explains it and says what to do next."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from workbench import Case, Evaluation
from workbench.studies.repair.checks import HeldOutCheck
from workbench.studies.repair.evidence import Accuracy, is_clearly_better, share_fixed
from workbench.studies.repair.search import INTERRUPTED, SearchResult
from workbench.toolkit import group_rows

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
    "memorised",
    "not generalised",
    "nothing found",
    "no errors",
]

MEMORISED_SHARE = 0.5
# Gains and losses cancel in a perplexity, so it can hide a large change. The default 2% allows a KL of 0.1.
_KL_PER_RISE = 5
_BALANCE = "Add cases in which the same answers, and the same positions, have the opposite roles."
# For each verdict on an edit, the claim that opens its summary and the advice that ends it.
_WORDING: dict[Verdict, tuple[str, str]] = {
    "flipped": ("The bias has only flipped", _BALANCE),
    "worse": ("The repair makes things worse", "Check that the splits are labelled alike."),
    "memorised": (
        "The repair has memorised cases, and has not learned a rule",
        "If they are separate facts, put each one among the search cases, and hold out other wordings of it, as with "
        "related='{wording}' in wb.template_cases. If there is a rule, add more varied cases.",
    ),
    "not generalised": ("Nothing generalises beyond chance", "Add cases, or raise max_neurons."),
    "unspecific": ("These neurons are not special", "Add cases that noise cannot flip."),
    "harmful": ("The repair harms other text or replies", "Raise text_tokens, or lower max_perplexity_rise."),
    "bias": ("The repair may only favour some answers over others", f"{_BALANCE} If they do, add more varied cases."),
    "partial": (
        "The repair helps overall, but breaks many cases that were right",
        "Add cases like those that it breaks.",
    ),
    "breaks kept cases": (
        "The repair breaks cases that had to stay right",
        "Give keep more cases, or search on them too.",
    ),
    "answers lost": (
        "The margins improve, but the model would now say something else",
        "Lower max_neurons, or list what it now says as wrong answers.",
    ),
    "replies not improved": (
        "The margins improve, but what the model says does not",
        "Read .replies_after, and list what it says as wrong answers.",
    ),
    "repaired": ("The repair generalises", ""),
}
# What a step of the search did, if a guard rejected it.
_GUARDS = {
    "loses answers": "took probability from the answers",
    "breaks kept": "broke cases to keep",
    "harms text": "harmed other text",
}


class Harm(NamedTuple):
    """What an edit does to text that it never saw."""

    perplexity_rise: float
    kl: float
    allowed_rise: float

    @property
    def is_too_large(self) -> bool:
        return self.perplexity_rise > self.allowed_rise or self.kl > _KL_PER_RISE * self.allowed_rise


def give_verdict(
    cases: Sequence[Case],
    was: np.ndarray,
    now: np.ndarray,
    overall: Accuracy,
    controls: Sequence[float],
    harm: Harm,
    checks: Sequence[HeldOutCheck] = (),
    fixed_in_search: float = 0.0,
) -> tuple[Verdict, str]:
    """The first verdict that applies to an edit, and its summary. `controls` are the random controls' accuracies, and
    `fixed_in_search` is the share of the search cases' errors that the edit removes.
    """
    changes = _Changes(cases, was, now)
    failed = {check.name for check in checks if check.passed is False}
    verdict: Verdict
    detail = ""
    if changes.is_flip():
        verdict = "flipped"
    elif is_clearly_better(cases, now, was):
        verdict = "worse"
    elif _is_memorised(overall, share_fixed(was, now), fixed_in_search):
        verdict = "memorised"
        detail = f"It removes {fixed_in_search:.0%} of the errors among the cases that it was fitted to."
    elif overall.change.low <= 0 or not is_clearly_better(cases, was, now):
        verdict = "not generalised"
    elif controls and max(controls) >= now.mean():
        verdict = "unspecific"
        detail = f"Random ones reached {max(controls):.1%}."
    elif harm.is_too_large or "questions" in failed:
        verdict = "harmful"
    elif "offset" in failed:
        verdict = "bias"
    elif changes.breaks_many():
        verdict = "partial"
    elif "keep" in failed:
        verdict = "breaks kept cases"
    elif "probability" in failed:
        verdict = "answers lost"
    elif "replies" in failed:
        verdict = "replies not improved"
    else:
        verdict = "repaired"
    return verdict, _summarise(verdict, changes, detail, checks, harm)


def _is_memorised(overall: Accuracy, fixed_held_out: float, fixed_in_search: float) -> bool:
    """Whether two thirds of the search errors are gone, and clearly fewer held-out ones: under half that share."""
    most_fixed_held_out = overall.change.high / max(1 - overall.before.value, 1e-9)
    is_far_less = fixed_held_out < MEMORISED_SHARE * fixed_in_search
    return fixed_in_search >= 2 / 3 and is_far_less and most_fixed_held_out < fixed_in_search


class _Fall(NamedTuple):
    """A group whose accuracy clearly fell."""

    group: str
    before: float
    after: float


class _Changes:
    """Which cases and groups an edit fixed and broke."""

    def __init__(self, cases: Sequence[Case], was: np.ndarray, now: np.ndarray) -> None:
        self.was = was
        self.now = now
        self.n_fixed = int((~was & now).sum())
        self.n_broken = int((was & ~now).sum())
        self.falls: list[_Fall] = []
        self.some_group_rose = False
        for group, rows in group_rows(cases).items():
            members = [cases[row] for row in rows]
            if is_clearly_better(members, was[rows], now[rows]):
                self.some_group_rose = True
            if is_clearly_better(members, now[rows], was[rows]):
                self.falls.append(_Fall(group, was[rows].mean(), now[rows].mean()))

    def is_flip(self) -> bool:
        """If a bias has flipped, former errors are now right more often than the other cases. Noise does not do so."""
        still_wrong = (~self.was & ~self.now).sum()
        still_right = (self.was & self.now).sum()
        counts = [[self.n_fixed, still_wrong], [still_right, self.n_broken]]
        cases_swapped = stats.fisher_exact(counts, "greater").pvalue <= 0.05
        some_group_sank = any(fall.before > 1 / 2 and fall.after < 1 / 3 for fall in self.falls)
        groups_swapped = self.some_group_rose and some_group_sank
        return (cases_swapped or groups_swapped) and self.n_broken >= self.n_fixed / 2

    def breaks_many(self) -> bool:
        if self.n_broken >= max(self.was.sum() / 4, 5):
            return True
        return any(fall.before - fall.after >= 0.25 for fall in self.falls)

    def describe(self) -> str:
        clauses = [
            f"held-out accuracy went from {self.was.mean():.1%} to {self.now.mean():.1%} "
            f"({self.n_fixed} cases fixed, {self.n_broken} broken)"
        ]
        clauses += [f"{fall.group!r} fell from {fall.before:.0%} to {fall.after:.0%}" for fall in self.falls]
        return "; ".join(clauses)


def _summarise(verdict: Verdict, changes: _Changes, detail: str, checks: Sequence[HeldOutCheck], harm: Harm) -> str:
    claim, advice = _WORDING[verdict]
    skipped = [check for check in checks if check.passed is None]
    if any(check.name == "replies" for check in skipped):
        if verdict == "repaired":
            claim = "Only the margins were repaired, as the replies could not be tested"
        else:
            claim += ", and only the margins were tested"
    sentences = [f"{claim}: {changes.describe()}.", detail]
    findings = "; ".join(check.finding for check in checks if check.passed is not None)
    if findings:
        sentences.append(f"{findings[0].upper()}{findings[1:]}.")
    if harm.kl:
        sentences.append(
            f"On other text, perplexity changed by {harm.perplexity_rise:+.1%}, with a KL of {harm.kl:.3f}."
        )
    sentences += [f"Not checked: {check.finding}." for check in skipped]
    sentences.append(advice)
    return " ".join(sentence for sentence in sentences if sentence)


def explain_no_repair(search: SearchResult, others_right: bool, replies: Evaluation | None) -> tuple[Verdict, str]:
    """The verdict and summary if the search kept no unit. `others_right` is about the search and held-out cases."""
    if search.unedited.success.all():
        if not others_right:
            return "nothing found", "No repair was sought: no validation case is wrong. Add more failing cases."
        if replies is not None and _fails_open_question(replies):
            return "nothing found", (
                "No repair was sought: the right answers beat every other word, yet some replies are not right. "
                "Read replies_before, and give what the model says as wrong answers, with verbatim=True."
            )
        return "no errors", "Nothing to repair: the model gets every case right. Add harder ones."
    if search.stopped.startswith(INTERRUPTED):
        return "nothing found", "No repair was found before the search was interrupted."

    sentences = ["No repair was found: nothing generalised from search to validation cases."]
    outcomes = {step.outcome for step in search.steps}
    harms = [harm for outcome, harm in _GUARDS.items() if outcome in outcomes]
    if harms:
        sentences.append(f"Some steps helped, but {' or '.join(harms)}.")
    sentences.append("Add cases, or widen the search with scales=(0, 2, 3) or heads=True.")
    return "nothing found", " ".join(sentences)


def _fails_open_question(replies: Evaluation) -> bool:
    """Whether a reply is not right in a case that was given no wrong answer."""
    return any(case.wrong is None and not right for case, right in zip(replies.cases, replies.success, strict=True))
