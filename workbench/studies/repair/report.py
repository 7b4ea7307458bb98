"""What `wb.diagnose` returns."""

import textwrap
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from workbench import Evaluation, Perplexity, Split
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults
from workbench.studies.repair.controls import Control
from workbench.studies.repair.evidence import Accuracy, interval_columns, relative_rise
from workbench.studies.repair.held_out import Baseline
from workbench.studies.repair.repair import Repair, count_text, scaled_name
from workbench.studies.repair.search import INTERRUPTED, SearchStep
from workbench.studies.repair.verdicts import Verdict
from workbench.toolkit import Result, Unit, table

_WIDTH = 100  # of a printed paragraph
_MARKS = {True: "passed", False: "FAILED", None: "skipped"}


@dataclass(frozen=True)
class NeuronEffect:
    """What changing this unit alone does to the mean margin of up to 32 held-out cases that the model gets wrong."""

    neuron: Unit
    predicted: float
    measured: float


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """A repair and its evidence. Only `steps` was measured on cases or text that the search saw.

    Attributes:
        verdict, summary: One verdict, such as "repaired", and sentences that explain it.
        repair: The `Repair`, which is empty if nothing was found.
        overall, by_group: Held-out accuracy .before and .after, and its .change, as (value, low, high).
        checks: The four checks. Each has .name, .finding and .passed.
        offset_accuracy: Held-out accuracy with the best constant offsets, and no repair.
        replies_before, replies_after: The `Evaluation` of the held-out replies, or None.
        neuron_effects: Each .neuron's .predicted and .measured effect when changed alone.
        controls: Random units in its place. Each has .neurons, .accuracy and .strength.
        perplexity_before, perplexity_after: On text that the search never saw.
        perplexity_rise: The relative change in it: 0.01 is 1% worse.
        margins_before, margins_after: Those of the held-out cases, in order.
        split: The search, validation and held-out cases.
        steps: Every proposal that the search measured.
        stopped, interrupted: Why the search ended, and whether Ctrl-C ended it.
        first_case: How the first case's prompt and answers were joined.
    """

    _derived = ("perplexity_rise", "interrupted", "offset_accuracy")
    verdict: Verdict
    summary: str
    repair: Repair
    overall: Accuracy
    by_group: dict[str, Accuracy]
    neuron_effects: list[NeuronEffect]
    controls: list[Control]
    perplexity_before: Perplexity
    perplexity_after: Perplexity
    margins_before: np.ndarray
    margins_after: np.ndarray
    split: Split
    steps: list[SearchStep]
    stopped: str
    checks: list[HeldOutCheck]
    first_case: str = field(compare=False)
    # These two let the rivals take the same test.
    baseline: Baseline = field(compare=False)
    repaired: HeldOutResults = field(compare=False)

    @property
    def offset_accuracy(self) -> float:
        return float(self.baseline.offset_success.mean())

    @property
    def replies_before(self) -> Evaluation | None:
        """Pairs of sentences have none."""
        return self.baseline.unedited.replies

    @property
    def replies_after(self) -> Evaluation | None:
        """They are made only if the unedited model's replies could show an improvement."""
        return self.repaired.replies

    @property
    def interrupted(self) -> bool:
        return self.stopped.startswith(INTERRUPTED)

    @property
    def perplexity_rise(self) -> float:
        return relative_rise(self.perplexity_before, self.perplexity_after)

    def to_frame(self) -> pd.DataFrame:
        """Held-out accuracy by group, with the ends of each 95% interval."""
        rows = [
            {
                "group": accuracy.group,
                "cases": accuracy.n_cases,
                **interval_columns("before", accuracy.before),
                **interval_columns("after", accuracy.after),
                **interval_columns("change", accuracy.change),
            }
            for accuracy in [self.overall, *self.by_group.values()]
        ]
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        paragraphs = [textwrap.fill(self.summary, _WIDTH), self._describe_search(), self._describe_accuracy()]
        if self.checks:
            lines = [f"  {_MARKS[check.passed]:>7}  {check.name}: {check.finding}" for check in self.checks]
            paragraphs.append("\n".join(lines))
        if self.neuron_effects:
            paragraphs.append(self._describe_effects())
        if self.controls:
            paragraphs.append(self._describe_controls())
        if self.repair.units:
            paragraphs.append(
                f"Perplexity on {self.perplexity_after.n_tokens.sum():,} tokens of other text: "
                f"{self.perplexity_before:.2f} → {self.perplexity_after:.2f} ({self.perplexity_rise:+.1%})"
            )
        return "\n\n".join(paragraphs)

    def _describe_search(self) -> str:
        split = self.split
        text = (
            f"From {len(split.search)} search, {len(split.validation)} validation and {len(split.held_out)} held-out "
            f"cases. The search stopped because {self.stopped}."
        )
        return f"{textwrap.fill(text, _WIDTH)}\n{self.first_case}"

    def _describe_accuracy(self) -> str:
        rows = []
        for accuracy in [self.overall, *self.by_group.values()]:
            rows.append((accuracy.group, accuracy.n_cases, str(accuracy.before), str(accuracy.after)))
        frame = pd.DataFrame(rows, columns=["group", "cases", "before", "after"])
        if not self.repair.units:
            frame = frame.drop(columns="after")
        return f"Held-out accuracy, with 95% intervals:\n{table(frame)}"

    def _describe_effects(self) -> str:
        scales = {unit: scale for unit, scale, _ in self.repair.edit}
        rows = []
        for effect in self.neuron_effects:
            name = scaled_name(effect.neuron, scales[effect.neuron])
            rows.append((name, f"{effect.predicted:+.2f}", f"{effect.measured:+.2f}"))
        frame = pd.DataFrame(rows, columns=["neuron", "predicted", "measured"])
        units = count_text(self.repair.units)
        return f"The {units}, and how each alone changes the margin of some held-out errors:\n{table(frame)}"

    def _describe_controls(self) -> str:
        strength = np.mean([control.strength for control in self.controls])
        accuracies = ", ".join(f"{control.accuracy:.1%}" for control in self.controls)
        return f"Random neurons of the same layers, at {strength:.0%} of the repair's write strength: {accuracies}"
