"""The held-out test, which a repair, its rivals and a user's own edits take alike."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench import Case, Model, Scores
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults, can_show_improvement, run_checks
from workbench.studies.repair.evidence import Accuracies, estimate_accuracies, relative_rise, sample_cases, share_fixed
from workbench.studies.repair.material import Material
from workbench.studies.repair.offsets import Offsets, fit_offsets
from workbench.studies.repair.questions import OtherQuestions
from workbench.studies.repair.reference import Reference
from workbench.studies.repair.verdicts import MEMORISED_SHARE, Harm, Verdict, give_verdict
from workbench.toolkit import MarginTask, evaluate_cases, score_task, text_task

OFFSET_CASES = 512  # the most search cases that the offset control is fitted on
_SEARCHED_CASES = 128  # the most of them that show what an edit has memorised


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
    searched: Scores  # of a sample of the search cases
    text: Reference
    questions: OtherQuestions
    offsets: Offsets
    offset_success: np.ndarray  # which held-out cases are right with those offsets

    @classmethod
    def of(cls, model: Model, material: Material, validation: Scores) -> "Baseline":
        """Measures the unedited model. `validation` has its scores on the validation cases."""
        scores = score_task(MarginTask(model, material.split.held_out), "Held-out cases, unedited")
        text = Reference(text_task(model, material.test_text), "Perplexity")
        kept = _score_kept(model, material.keep_test, "unedited")
        sample = sample_cases(material.split.search, OFFSET_CASES, random.Random(material.seed))
        searched = score_task(MarginTask(model, sample), "Fitting offsets", top=False)
        offsets = fit_offsets(model, searched, validation)
        return cls(
            material=material,
            unedited=HeldOutResults(scores, text.perplexity, kept, material.held_out_replies),
            searched=searched,
            text=text,
            questions=OtherQuestions(model),
            offsets=offsets,
            offset_success=offsets.added_to(model, scores).success,
        )

    def measure(self, model: Model, name: str) -> HeldOutResults:
        """The model under whatever hooks are active."""
        results = self.measure_cases(model, name)
        drift = self.text.measure(model, f"Perplexity, {name}")
        questions = self.questions.measure(model, f"Other questions, {name}") if len(self.questions) else None
        searched = None
        if share_fixed(self.unedited.scores.success, results.scores.success) < MEMORISED_SHARE:
            task = MarginTask(model, self.searched.cases[:_SEARCHED_CASES])
            searched = task.measure(f"Search cases, {name}").success
        return results._replace(perplexity=drift.perplexity, kl=drift.kl, questions=questions, searched=searched)

    def measure_cases(
        self, model: Model, name: str, reword: Callable[[Case], Case] = lambda case: case
    ) -> HeldOutResults:
        """The same without the other text and questions, which a change of the cases' prompts cannot harm."""
        held_out = list(map(reword, self.material.split.held_out))
        scores = score_task(MarginTask(model, held_out), f"Held-out cases, {name}")
        kept = _score_kept(model, list(map(reword, self.material.keep_test)), name)
        replies = None
        if self.unedited.replies and can_show_improvement(self.unedited.replies):
            replies = evaluate_cases(model, list(map(reword, self.unedited.replies.cases)), label=f"Replies, {name}")
        return HeldOutResults(scores, self.unedited.perplexity, kept, replies)

    def perplexity_rise(self, edited: HeldOutResults) -> float:
        return relative_rise(self.unedited.perplexity, edited.perplexity)

    def assess(self, edited: HeldOutResults, control_accuracies: Sequence[float] = ()) -> Assessment:
        cases = self.unedited.scores.cases
        was, now = self.unedited.scores.success, edited.scores.success
        accuracies = estimate_accuracies(cases, was, now, self.material.seed)
        checks = run_checks(self.unedited, edited, self.offset_success)
        fixed_in_search = 0.0
        if edited.searched is not None:
            fixed_in_search = share_fixed(self.searched.success[:_SEARCHED_CASES], edited.searched)
        verdict, summary = give_verdict(
            cases,
            was,
            now,
            overall=accuracies.overall,
            controls=control_accuracies,
            harm=Harm(self.perplexity_rise(edited), edited.kl, self.material.allowed_rise),
            checks=checks,
            fixed_in_search=fixed_in_search,
        )
        return Assessment(verdict, summary, checks, accuracies)


def _score_kept(model: Model, cases: list[Case], name: str) -> Scores | None:
    return score_task(MarginTask(model, cases), f"Cases to keep, {name}", top=False) if cases else None
