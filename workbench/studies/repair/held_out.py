"""The held-out test, which a repair and each of its rivals take alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench import Case, Model
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults, can_show_improvement, run_checks
from workbench.studies.repair.evidence import Accuracies, estimate_accuracies, relative_rise
from workbench.studies.repair.material import Material
from workbench.studies.repair.offsets import Offsets
from workbench.studies.repair.verdicts import Verdict, give_verdict
from workbench.toolkit import MarginTask, evaluate_cases, perplexity_of, score_task


def measure_held_out(
    model: Model,
    material: Material,
    name: str,
    unedited: HeldOutResults | None = None,
    reword: Callable[[Case], Case] | None = None,
) -> HeldOutResults:
    """Measures the model under whatever hooks are active. `reword` changes each case's prompt.

    What the `unedited` model did shows what is not worth measuring again.
    """

    def reworded(cases: list[Case]) -> list[Case]:
        return [reword(case) for case in cases] if reword else cases

    scores = score_task(MarginTask(model, reworded(material.split.held_out)), f"Held-out cases, {name}")
    # Rewording a prompt cannot harm other text.
    perplexity = unedited.perplexity if unedited and reword else perplexity_of(model, material.test_text)
    kept = None
    if material.keep_test:
        kept = score_task(MarginTask(model, reworded(material.keep_test)), f"Cases to keep, {name}", top=False)
    replies = None
    if material.asked and (unedited is None or can_show_improvement(unedited.replies)):
        replies = evaluate_cases(model, reworded(material.asked), label=f"Replies, {name}")
    return HeldOutResults(scores=scores, perplexity=perplexity, kept=kept, replies=replies)


class Assessment(NamedTuple):
    """What the held-out results of an edit show."""

    verdict: Verdict
    summary: str
    checks: list[HeldOutCheck]
    accuracies: Accuracies


@dataclass(frozen=True)
class Baseline:
    """What every edit is compared with: the unedited model, and the best constant offsets."""

    material: Material
    unedited: HeldOutResults
    offsets: Offsets
    offset_success: np.ndarray  # which held-out cases are right with those offsets

    def perplexity_rise(self, edited: HeldOutResults) -> float:
        return relative_rise(self.unedited.perplexity, edited.perplexity)

    def assess(self, edited: HeldOutResults, control_accuracies: Sequence[float] = ()) -> Assessment:
        cases = self.unedited.scores.cases
        was, now = self.unedited.scores.success, edited.scores.success
        accuracies = estimate_accuracies(cases, was, now, self.material.seed)
        checks = run_checks(self.unedited, edited, self.offset_success)
        verdict, summary = give_verdict(
            cases,
            was,
            now,
            overall=accuracies.overall,
            controls=control_accuracies,
            perplexity_rise=self.perplexity_rise(edited),
            allowed_rise=self.material.allowed_rise,
            checks=checks,
        )
        return Assessment(verdict, summary, checks, accuracies)
