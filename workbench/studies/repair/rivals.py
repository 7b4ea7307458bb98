"""A repair beside the other ways of fixing the same cases, on the same split and with the same checks."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import pandas as pd

from workbench import Model, WorkbenchError
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults
from workbench.studies.repair.evidence import Accuracy, interval_columns, is_clearly_better
from workbench.studies.repair.held_out import Baseline, measure_held_out
from workbench.studies.repair.prompting import INSTRUCTION, choose_examples, with_examples, with_instruction
from workbench.studies.repair.report import Diagnosis
from workbench.studies.repair.tuning import train_lora, train_steering
from workbench.studies.repair.verdicts import Verdict
from workbench.toolkit import ListResult, check_choices, check_count, check_model, did_you_mean, divisible, say, table

RIVALS = ("offset", "instruction", "examples", "steering", "lora")
_NO_EDIT = ("offset", "instruction", "examples")  # they leave the model, and so its perplexity, as it is


@dataclass(frozen=True)
class Rival:
    """One method's held-out results."""

    name: str
    verdict: Verdict
    accuracy: Accuracy
    perplexity_rise: float
    kept: float | None  # the change in accuracy on the cases to keep, if there are any
    replies: float | None  # the share of right replies, if they were measured
    against_repair: str  # "better" or "worse" if its replies or margins clearly are, and otherwise "level"
    checks: list[HeldOutCheck]


@dataclass(frozen=True, eq=False, repr=False)
class Rivals(ListResult[Rival]):
    """The held-out results of a repair and of its rivals. `result["lora"]` is one method's.

    Attributes:
        methods: The repair, then each rival. Each has .name, .verdict, .accuracy, .against_repair, .replies, .kept,
            .perplexity_rise and .checks.
        summary: A sentence on whether any rival beats the repair.
        skipped: By name, why each other method was not measured.
        first_case: How the first case's prompt and answers were joined.
    """

    _items = "methods"
    _derived = ("summary",)
    methods: list[Rival]
    skipped: dict[str, str]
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
            }
            for method in self.methods
        ]
        return pd.DataFrame(rows).astype({"replies": float, "kept": float})

    def __repr__(self) -> str:
        rows = [
            {
                "method": method.name,
                "accuracy": str(method.accuracy.after),
                "beside the repair": "" if method.name == "repair" else method.against_repair,
                "replies": None if method.replies is None else f"{method.replies:.1%}",
                "kept": None if method.kept is None else f"{method.kept:+.1%}",
                "perplexity": "no edit" if method.name in _NO_EDIT else f"{method.perplexity_rise:+.1%}",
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
    that suits your cases, as the default is generic. The last two train for `steps` steps of eight cases. The model
    does not change. Ctrl-C returns the methods that are finished.
    """
    check_model(model)
    if not isinstance(diagnosis, Diagnosis):
        raise WorkbenchError(f"Give the result of wb.diagnose(model, cases), not {diagnosis!r:.80}.")
    if not isinstance(instruction, str) or not instruction.strip():
        raise WorkbenchError(f"instruction must be some text to put before each prompt, not {instruction!r:.80}.")
    names = check_choices("rivals", rivals, RIVALS)
    check_count("examples", examples)
    check_count("steps", steps)
    baseline = diagnosis.baseline
    baseline.material.witness.applied(model)  # refuses another model

    repair = _assess("repair", diagnosis.repaired, diagnosis)
    methods = [replace(repair, verdict=diagnosis.verdict)]  # which counts the random controls too
    skipped = dict.fromkeys(names, "The comparison was interrupted.")
    for name in names:
        try:
            results = _fit_and_measure(name, model, baseline, instruction=instruction, examples=examples, steps=steps)
            methods.append(_assess(name, results, diagnosis))
            del skipped[name]
        except WorkbenchError as error:  # such as examples that do not fit the context; the others are still of use
            skipped[name] = str(error)
        except KeyboardInterrupt:
            say("Interrupted. Keeping the methods that are finished.")
            break
    return Rivals(methods, skipped, diagnosis.first_case)


def _fit_and_measure(
    name: str, model: Model, baseline: Baseline, *, instruction: str, examples: int, steps: int
) -> HeldOutResults:
    material, unedited = baseline.material, baseline.unedited
    if name == "offset":
        return HeldOutResults(
            scores=baseline.offsets.added_to(model, unedited.scores),
            perplexity=unedited.perplexity,
            kept=baseline.offsets.added_to(model, unedited.kept) if unedited.kept else None,
            replies=None,
        )
    if name == "steering":
        with train_steering(model, material, steps):
            return measure_held_out(model, material, "steering", unedited)
    if name == "lora":
        return measure_held_out(train_lora(model, material, steps), material, "LoRA", unedited)

    split = material.split
    if any(case.is_sentences for case in split.held_out + material.keep_test):
        raise WorkbenchError("Pairs of sentences have no prompt to change.")
    if name == "instruction":
        return measure_held_out(model, material, name, unedited, partial(with_instruction, instruction))
    chosen = choose_examples(model, split.search, split.validation, examples, material.seed)
    return measure_held_out(model, material, name, unedited, partial(with_examples, chosen))


def _assess(name: str, results: HeldOutResults, diagnosis: Diagnosis) -> Rival:
    baseline = diagnosis.baseline
    assessment = baseline.assess(results)
    kept_change = None
    if results.kept and baseline.unedited.kept:
        kept_change = results.kept.accuracy - baseline.unedited.kept.accuracy
    return Rival(
        name=name,
        verdict=assessment.verdict,
        accuracy=assessment.accuracies.overall,
        perplexity_rise=baseline.perplexity_rise(results),
        kept=kept_change,
        replies=results.replies.accuracy if results.replies else None,
        against_repair=_standing(results, diagnosis.repaired),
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
