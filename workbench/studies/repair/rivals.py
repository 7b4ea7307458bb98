"""A repair beside the other ways of fixing the same cases, on the same split and with the same checks."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import pandas as pd

from workbench import Model, WorkbenchError
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults
from workbench.studies.repair.controls import Control
from workbench.studies.repair.evidence import Accuracy, interval_columns, is_clearly_better
from workbench.studies.repair.held_out import Baseline
from workbench.studies.repair.learners import lora_learner, vector_learner
from workbench.studies.repair.lessons import Lessons
from workbench.studies.repair.prompting import INSTRUCTION, choose_examples, with_examples, with_instruction
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.report import Diagnosis
from workbench.studies.repair.verdicts import Verdict
from workbench.toolkit import (
    ListResult,
    Streams,
    check_choices,
    check_count,
    check_model,
    did_you_mean,
    divisible,
    edits_reach_text,
    say,
    table,
)

RIVALS = ("offset", "instruction", "examples", "steering", "lora")
_LEARNERS = {"steering": vector_learner, "lora": lora_learner}


@dataclass(frozen=True)
class Rival:
    """One method's held-out results."""

    name: str
    verdict: Verdict
    summary: str
    accuracy: Accuracy
    perplexity_rise: float
    kl: float  # on the same text
    changed_replies: float | None  # the share of the replies to unrelated questions; None if the model is as it was
    kept: float | None  # the change in accuracy on the cases to keep, if there are any
    replies: float | None  # the share of right replies, if they were measured
    against_repair: str | None  # "better" or "worse" if its replies or margins clearly are, and otherwise "level"
    checks: list[HeldOutCheck]
    edit: Repair | None = field(default=None, compare=False)  # for the repair, the steering vector and LoRA


@dataclass(frozen=True, eq=False, repr=False)
class Rivals(ListResult[Rival]):
    """The held-out results of a repair and of its rivals. `result["lora"]` is one method's.

    Attributes:
        methods: The repair, then each rival. Each has .name, .verdict, .summary, .accuracy, .against_repair,
            .replies, .checks and its harm: .kept, .perplexity_rise, .kl and .changed_replies. The .edit of
            "steering" and "lora" is a `Repair`, to apply, save or bake.
        controls: The diagnosis's random controls.
        summary: A sentence on whether any rival beats the repair.
        skipped: By name, why each other method was not measured.
        first_case: How the first case's prompt and answers were joined.
    """

    _items = "methods"
    _derived = ("summary",)
    methods: list[Rival]
    skipped: dict[str, str]
    controls: list[Control] = field(default_factory=list)
    first_case: str = field(default="", compare=False)

    def __getitem__(self, name: str) -> Rival:
        for method in self.methods:
            if method.name == name:
                return method
        reason = self.skipped.get(name) or did_you_mean(str(name), [method.name for method in self.methods])
        raise WorkbenchError(f"{name!r} was not measured. {reason.strip()}")

    @property
    def summary(self) -> str:
        repair, *rivals = self.methods
        if repair.against_repair is None:  # a user's edits, with no diagnosis
            passed = [method.name for method in self.methods if method.verdict == "repaired"]
            return f"Every check is passed by: {', '.join(passed)}." if passed else "No method passes every check."
        repair_passes = repair.verdict == "repaired"
        passing = [rival for rival in rivals if rival.verdict == "repaired"]
        winners = [rival.name for rival in passing if rival.against_repair == "better" or not repair_passes]
        level = [rival.name for rival in passing if rival.against_repair == "level"]
        if winners:
            return f"The repair is beaten, with every check passed, by: {', '.join(winners)}."
        if level:
            return f"No rival clearly beats the repair. Level with it, with every check passed: {', '.join(level)}."
        if repair_passes:
            return "No rival both passes every check and is as accurate as the repair."
        return "No method passes every check."

    def to_frame(self) -> pd.DataFrame:
        """The gain is the change in held-out accuracy, with the ends of its 95% interval."""
        rows = [
            {
                "method": method.name,
                "verdict": method.verdict,
                "accuracy": method.accuracy.after.value,
                **interval_columns("gain", method.accuracy.change),
                "against_repair": method.against_repair,
                "replies": method.replies,
                "kept": method.kept,
                "perplexity_rise": method.perplexity_rise,
                "kl": method.kl,
                "changed_replies": method.changed_replies,
            }
            for method in self.methods
        ]
        return pd.DataFrame(rows).astype({"replies": float, "kept": float, "changed_replies": float})

    def __repr__(self) -> str:
        rows = [
            {
                "method": method.name,
                "accuracy": str(method.accuracy.after),
                "beside the repair": None if method.name == "repair" else method.against_repair,
                "replies": None if method.replies is None else f"{method.replies:.1%}",
                "kept": None if method.kept is None else f"{method.kept:+.1%}",
                "perplexity": f"{method.perplexity_rise:+.1%}" if method.kl else "no edit",
                "KL": f"{method.kl:.3f}" if method.kl else None,
                "other replies changed": None if method.changed_replies is None else f"{method.changed_replies:.0%}",
                "verdict": method.verdict,
            }
            for method in self.methods
        ]
        accuracy = self.methods[0].accuracy
        lines = [
            self.summary,
            f"On {accuracy.n_cases} held-out cases, of which the unedited model gets {accuracy.before}:",
            table(pd.DataFrame(rows).dropna(axis=1, how="all").fillna("")),
        ]
        lines += [f"Not measured: {name}. {reason}" for name, reason in self.skipped.items()]
        return "\n".join([*lines, self.first_case])


@divisible
def compare_rivals(
    model: Model,
    diagnosis: Diagnosis,
    *,
    rivals: str | Sequence[str] = RIVALS,
    instruction: str = INSTRUCTION,
    examples: int = 4,
    steps: int = 36,
) -> Rivals:
    """Put a diagnosis's repair beside a constant offset, an instruction, worked examples, a steering vector and LoRA.
    Returns `Rivals`, with each one's held-out results and verdict.

        wb.plot(wb.compare_rivals(model, diagnosis, instruction="Compare the digits one place at a time."))

    Each is fitted on the diagnosis's search and validation cases, and takes its held-out test. Write an `instruction`
    that suits your cases, as the default is generic. The last two are trained as the repair is, for `steps`
    steps, and `result["lora"].edit` keeps one. The model does not change. Ctrl-C returns the methods that are finished.
    """
    check_model(model)
    if not isinstance(diagnosis, Diagnosis):
        raise WorkbenchError(f"Give the result of wb.diagnose(model, cases), not {diagnosis!r:.80}.")
    if not isinstance(instruction, str) or not instruction.strip():
        raise WorkbenchError(f"instruction must be some text to put before each prompt, not {instruction!r:.80}.")
    names = check_choices("rivals", rivals, RIVALS)
    check_count("examples", examples)
    check_count("steps", steps)
    baseline, material = diagnosis.baseline, diagnosis.baseline.material
    material.witness.applied(model)  # refuses another model
    lessons = cache(lambda: Lessons(model, material, Streams(model)))

    def fit_and_assess(name: str) -> Rival:
        if name not in _LEARNERS:
            results = _measure_untrained(name, model, baseline, instruction=instruction, examples=examples)
            return _assess(name, results, baseline, diagnosis)
        edit = Repair.trained(model, lessons().train_whole(_LEARNERS[name](model, material), steps))
        with edit.applied(model):
            rival = _assess(name, baseline.measure(model, name), baseline, diagnosis)
        return replace(rival, edit=replace(edit, evidence=rival.summary))

    methods = [_as_rival(diagnosis)]
    skipped = dict.fromkeys(names, "The comparison was interrupted.")
    for name in names:
        try:
            methods.append(fit_and_assess(name))
            del skipped[name]
        except WorkbenchError as error:  # such as examples that do not fit the context; the others are still of use
            skipped[name] = str(error)
        except KeyboardInterrupt:
            say("Interrupted. Keeping the methods that are finished.")
            break
    return Rivals(methods, skipped, diagnosis.controls, diagnosis.first_case)


def judge_edits(
    model: Model, baseline: Baseline, diagnosis: Diagnosis | None, edits: Mapping[str, AbstractContextManager[Any]]
) -> Rivals:
    """A user's own edits take the held-out test, beside the repair if there is a diagnosis."""
    baseline.material.witness.applied(model)  # refuses another model
    methods = [_as_rival(diagnosis)] if diagnosis else []
    for name, block in edits.items():
        with block:
            if not edits_reach_text(model.hf):
                raise WorkbenchError(
                    f"The edit {name!r} acts only at some tokens, so its harm to other text cannot be measured, and it "
                    "gets no verdict. Apply it at all positions, or give a list of cases to measure accuracy alone."
                )
            methods.append(_assess(name, baseline.measure(model, name), baseline, diagnosis))
    first_case = baseline.unedited.scores.first_case
    return Rivals(methods, {}, diagnosis.controls if diagnosis else [], first_case)


def _as_rival(diagnosis: Diagnosis) -> Rival:
    """Its own verdict counts the random controls too."""
    rival = _assess("repair", diagnosis.repaired, diagnosis.baseline, diagnosis)
    return replace(rival, verdict=diagnosis.verdict, summary=diagnosis.summary, edit=diagnosis.repair)


def _measure_untrained(
    name: str, model: Model, baseline: Baseline, *, instruction: str, examples: int
) -> HeldOutResults:
    material, unedited = baseline.material, baseline.unedited
    if name == "offset":
        return HeldOutResults(
            scores=baseline.offsets.added_to(model, unedited.scores),
            perplexity=unedited.perplexity,
            kept=baseline.offsets.added_to(model, unedited.kept) if unedited.kept else None,
            replies=None,
        )
    split = material.split
    if any(case.is_sentences for case in split.held_out + material.keep_test):
        raise WorkbenchError("Pairs of sentences have no prompt to change.")
    if name == "instruction":
        return baseline.measure_cases(model, name, partial(with_instruction, instruction))
    chosen = choose_examples(model, split.search, split.validation, examples, material.seed)
    return baseline.measure_cases(model, name, partial(with_examples, chosen))


def _assess(name: str, results: HeldOutResults, baseline: Baseline, diagnosis: Diagnosis | None) -> Rival:
    assessment = baseline.assess(results)
    kept_change = None
    if results.kept and baseline.unedited.kept:
        kept_change = results.kept.accuracy - baseline.unedited.kept.accuracy
    questions = results.questions
    return Rival(
        name=name,
        verdict=assessment.verdict,
        summary=assessment.summary,
        accuracy=assessment.accuracies.overall,
        perplexity_rise=baseline.perplexity_rise(results),
        kl=results.kl,
        changed_replies=questions.n_changed / questions.n_questions if questions else None,
        kept=kept_change,
        replies=results.replies.accuracy if results.replies else None,
        against_repair=_standing(results, diagnosis.repaired) if diagnosis else None,
        checks=assessment.checks,
    )


def _standing(rival: HeldOutResults, repair: HeldOutResults) -> str:
    """What the model says counts first, and the margins decide where the replies do not."""
    for of_rival, of_repair in ((rival.replies, repair.replies), (rival.scores, repair.scores)):
        if of_rival is None or of_repair is None:
            continue
        if is_clearly_better(of_repair.cases, of_repair.success, of_rival.success):
            return "better"
        if is_clearly_better(of_repair.cases, of_rival.success, of_repair.success):
            return "worse"
    return "level"
