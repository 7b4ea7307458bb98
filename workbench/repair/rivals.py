"""A repair beside the other ways of fixing the same cases, on the same split and with the same checks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import pandas as pd

from workbench.loading.model import Model, check_model
from workbench.measure.margins import MarginTask
from workbench.measure.scoring import Scores
from workbench.repair.evidence import Accuracy, clearly_better
from workbench.repair.held_out import measure
from workbench.repair.prompting import INSTRUCTION, best_examples, with_instruction
from workbench.repair.report import Diagnosis
from workbench.repair.tuning import steered, with_lora
from workbench.repair.verdicts import Behaviour, Check, Verdict
from workbench.support.errors import WorkbenchError, check_choices, check_count, did_you_mean
from workbench.support.progress import say
from workbench.support.results import ListResult, table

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
    checks: list[Check]


@dataclass(frozen=True, eq=False, repr=False)
class Rivals(ListResult[Rival]):
    """`result["lora"]` is one method's results. The repair comes first."""

    _items, _derived = "methods", ("summary",)
    methods: list[Rival]
    skipped: dict[str, str]  # why each other method was not measured
    first_case: str = field(default="", compare=False)

    def __getitem__(self, name: str) -> Rival:
        if found := [each for each in self.methods if each.name == name]:
            return found[0]
        reason = self.skipped.get(name) or did_you_mean(str(name), [each.name for each in self.methods])
        raise WorkbenchError(f"{name!r} was not measured. {reason.strip()}")

    @property
    def summary(self) -> str:
        sound = [each for each in self.methods[1:] if each.verdict == "repaired"]
        repaired = self.methods[0].verdict == "repaired"
        if winners := [each.name for each in sound if each.against_repair == "better" or not repaired]:
            return f"The repair is beaten, with every check passed, by: {', '.join(winners)}."
        if level := [each.name for each in sound if each.against_repair == "level"]:
            return f"No rival clearly beats the repair. Level with it, with every check passed: {', '.join(level)}."
        return (
            "No rival both passes every check and is as accurate as the repair."
            if repaired
            else "No method passes every check."
        )

    def to_frame(self) -> pd.DataFrame:
        """The gain is the change in held-out accuracy, with the ends of its 95% interval."""
        rows = []
        for each in self.methods:
            row: dict[str, Any] = {"method": each.name, "verdict": each.verdict, "accuracy": each.accuracy.after.value}
            row |= dict(zip(("gain", "gain_low", "gain_high"), each.accuracy.change, strict=True))
            rows.append(
                row | {name: getattr(each, name) for name in ("against_repair", "replies", "kept", "perplexity_rise")}
            )
        return pd.DataFrame(rows).astype({"replies": float, "kept": float})

    def __repr__(self) -> str:
        rows = [
            {
                "method": each.name,
                "accuracy": str(each.accuracy.after),
                "beside the repair": each.against_repair if number else "",
                "replies": None if each.replies is None else f"{each.replies:.1%}",
                "kept": None if each.kept is None else f"{each.kept:+.1%}",
                "perplexity": "no edit" if each.name in _NO_EDIT else f"{each.perplexity_rise:+.1%}",
                "verdict": each.verdict,
            }
            for number, each in enumerate(self.methods)
        ]
        before = self.methods[0].accuracy
        lines = [self.summary, f"On {before.n_cases} held-out cases, of which the unedited model gets {before.before}:"]
        lines.append(table(pd.DataFrame(rows).dropna(axis=1, how="all").fillna("")))
        return "\n".join(
            [*lines, *(f"Not measured: {name}. {why}" for name, why in self.skipped.items()), self.first_case]
        )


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
    diagnosis.baseline.material.witness.applied(model)  # refuses another model
    split, baseline = diagnosis.split, diagnosis.baseline
    material, before = baseline.material, baseline.unedited

    def shifted(scores: Scores) -> Scores:
        return replace(scores, margins=baseline.offsets.margins(MarginTask(model, scores.cases), scores))

    def prompted(name: str, reword: Callable[[], Any]) -> Behaviour:
        if any(case.is_sentences for case in (*split.held_out, *material.keep_test)):
            raise WorkbenchError("Pairs of sentences have no prompt to change.")
        return measure(model, split.held_out, material, name, before, reword())

    runs: dict[str, Callable[[], Behaviour]] = {
        "offset": lambda: Behaviour(
            shifted(before.scores), before.perplexity, before.kept and shifted(before.kept), None
        ),
        "instruction": partial(prompted, "instruction", lambda: partial(with_instruction, instruction)),
        "examples": partial(
            prompted, "examples", partial(best_examples, model, split.search, split.validation, examples, material.seed)
        ),
        "steering": lambda: measure(
            steered(model, split, material, steps), split.held_out, material, "steering", before
        ),
        "lora": lambda: measure(with_lora(model, split, material, steps), split.held_out, material, "LoRA", before),
    }
    methods = [replace(_rival("repair", diagnosis.repaired, diagnosis), verdict=diagnosis.verdict)]
    skipped = dict.fromkeys(names, "The comparison was interrupted.")
    for name in names:
        try:
            methods.append(_rival(name, runs[name](), diagnosis))
            del skipped[name]
        except WorkbenchError as error:  # such as examples that do not fit the context; the others are still of use
            skipped[name] = str(error)
        except KeyboardInterrupt:
            say("Interrupted. Keeping the methods that are finished.")
            break
    return Rivals(methods, skipped, diagnosis.first_case)


def _rival(name: str, found: Behaviour, diagnosis: Diagnosis) -> Rival:
    baseline = diagnosis.baseline
    outcome = baseline.judge(found)
    return Rival(
        name,
        outcome.verdict,
        outcome.accuracies[0],
        baseline.rise(found),
        found.kept.accuracy - baseline.unedited.kept.accuracy if found.kept and baseline.unedited.kept else None,
        found.replies.accuracy if found.replies else None,
        _standing(found, diagnosis.repaired),
        outcome.checks,
    )


def _standing(rival: Behaviour, repair: Behaviour) -> str:
    """What the model says counts first, and the margins decide where the replies do not."""
    for own, theirs in ((rival.replies, repair.replies), (rival.scores, repair.scores)):
        if own is not None and theirs is not None:
            if clearly_better(theirs.cases, theirs.success, own.success):
                return "better"
            if clearly_better(theirs.cases, own.success, theirs.success):
                return "worse"
    return "level"
