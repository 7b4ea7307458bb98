"""The held-out test, which a repair and each of its rivals take alike."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case
from workbench.loading.model import Model
from workbench.measure.asking import evaluate_cases
from workbench.measure.margins import MarginTask, is_right
from workbench.measure.perplexity import perplexity_of
from workbench.measure.scoring import score_task
from workbench.repair.evidence import Accuracy, accuracies
from workbench.repair.offsets import Offsets
from workbench.repair.repair import Repair
from workbench.repair.verdicts import Behaviour, Check, Verdict, gives_answers, judge, run_checks


@dataclass(frozen=True)
class Material:
    """What a diagnosis is given, apart from its split."""

    asked: list[Case]  # the held-out cases that have a prompt, before any wrong answer was filled in
    keep_guard: list[Case]
    keep_test: list[Case]
    guard_text: Sequence[Tokens]
    test_text: Sequence[Tokens]
    allowed_rise: float
    seed: int
    witness: Repair  # of any one neuron. Its fingerprint identifies the model even if the search finds nothing


def measure(
    model: Model,
    held_out: list[Case],
    material: Material,
    name: str,
    unedited: Behaviour | None = None,
    reword: Callable[[Case], Case] | None = None,
) -> Behaviour:
    """Under whatever hooks are active. `reword` changes each prompt, and so leaves the perplexity alone."""
    cases, kept, asked = (
        [reword(case) if reword else case for case in each] for each in (held_out, material.keep_test, material.asked)
    )
    replying = gives_answers(unedited.replies) if unedited else bool(asked)
    return Behaviour(
        score_task(MarginTask(model, cases), f"Held-out cases, {name}", divided=True),
        unedited.perplexity if unedited and reword else perplexity_of(model, material.test_text),
        score_task(MarginTask(model, kept), f"Cases to keep, {name}", top=False, divided=True) if kept else None,
        evaluate_cases(model, asked, label=f"Replies, {name}") if replying else None,
    )


class Outcome(NamedTuple):
    verdict: Verdict
    summary: str
    checks: list[Check]
    accuracies: list[Accuracy]  # of all cases, then of each group


@dataclass(frozen=True)
class Baseline:
    """What every edit is compared with: the unedited model, and the best constant offsets."""

    material: Material
    unedited: Behaviour
    offsets: Offsets
    shifted: np.ndarray  # the held-out margins with those offsets

    def rise(self, edited: Behaviour) -> float:
        return float(edited.perplexity) / float(self.unedited.perplexity) - 1

    def judge(self, edited: Behaviour, controls: Sequence[float] = ()) -> Outcome:
        cases, was, now = self.unedited.scores.cases, self.unedited.scores.success, edited.scores.success
        found = accuracies(cases, was, now, self.material.seed)
        checks = run_checks(self.unedited, edited, is_right(self.shifted))
        limits = self.rise(edited), self.material.allowed_rise
        return Outcome(*judge(cases, was, now, found[0], controls, *limits, checks), checks, found)
