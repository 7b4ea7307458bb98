"""What `wb.diagnose` returns."""

import textwrap
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.causal.units import Unit
from workbench.inputs.splits import Split
from workbench.measure.evaluation import Evaluation
from workbench.measure.margins import is_right
from workbench.measure.perplexity import Perplexity
from workbench.repair.evidence import Accuracy
from workbench.repair.held_out import Baseline
from workbench.repair.repair import Repair, count_text, scaled_name
from workbench.repair.search import INTERRUPTED, Step
from workbench.repair.verdicts import Behaviour, Check, Verdict
from workbench.support.results import Result, table


@dataclass(frozen=True)
class NeuronEffect:
    """What changing this unit alone does to the mean margin of up to 32 held-out cases that the model gets wrong."""

    neuron: Unit
    predicted: float
    measured: float


@dataclass(frozen=True)
class Control:
    """Random units from the repair's layers, changed in its place."""

    neurons: list[Unit]
    accuracy: float  # held-out
    strength: float  # how strongly they write to the residual stream, with the repair's neurons as 1


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """A repair and its evidence. Only `steps` was measured on cases or text that the search saw."""

    _derived = ("perplexity_rise", "interrupted", "offset_accuracy")
    verdict: Verdict
    summary: str
    repair: Repair
    overall: Accuracy  # on the held-out cases
    by_group: dict[str, Accuracy]
    neuron_effects: list[NeuronEffect]
    controls: list[Control]
    perplexity_before: Perplexity
    perplexity_after: Perplexity
    margins_before: np.ndarray  # of split.held_out, in order
    margins_after: np.ndarray
    split: Split
    steps: list[Step]
    stopped: str  # why the search ended
    checks: list[Check]  # the offset control, the cases to keep, the answers' probability and the replies
    first_case: str = field(compare=False)  # how its prompt and answers were joined
    baseline: Baseline = field(compare=False)  # these two let the rivals take the same test
    repaired: Behaviour = field(compare=False)

    @property
    def offset_accuracy(self) -> float:
        """Held-out accuracy with the best constant offsets in place of a repair."""
        return float(is_right(self.baseline.shifted).mean())

    @property
    def replies_before(self) -> Evaluation | None:
        """The unedited model's replies to the held-out cases. Pairs of sentences have none."""
        return self.baseline.unedited.replies

    @property
    def replies_after(self) -> Evaluation | None:
        """The same under the repair, if the unedited model's replies could show an improvement."""
        return self.repaired.replies

    @property
    def interrupted(self) -> bool:
        """Whether Ctrl-C ended the search. What it had found was still tested."""
        return self.stopped.startswith(INTERRUPTED)

    @property
    def perplexity_rise(self) -> float:
        """The relative change in perplexity: 0.01 is 1% worse."""
        return float(self.perplexity_after) / float(self.perplexity_before) - 1

    def to_frame(self) -> pd.DataFrame:
        """Held-out accuracy by group, with the ends of each 95% interval."""
        rows = []
        for entry in (self.overall, *self.by_group.values()):
            row: dict[str, Any] = {"group": entry.group, "cases": entry.n_cases}
            for name in ("before", "after", "change"):
                row |= dict(zip((name, f"{name}_low", f"{name}_high"), getattr(entry, name), strict=True))
            rows.append(row)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        sizes = "{} search, {} validation and {} held-out cases".format(*map(len, self.split))
        groups = [
            (entry.group, entry.n_cases, str(entry.before), str(entry.after))
            for entry in (self.overall, *self.by_group.values())
        ]
        frame = pd.DataFrame(groups, columns=["group", "cases", "before", "after"])
        if not self.repair.units:
            frame = frame.drop(columns="after")
        parts = [
            textwrap.fill(self.summary, 100),
            textwrap.fill(f"From {sizes}. The search stopped because {self.stopped}.", 100) + f"\n{self.first_case}",
            f"Held-out accuracy, with 95% intervals:\n{table(frame)}",
        ]
        if self.checks:
            marks = {True: "passed", False: "FAILED", None: "skipped"}
            parts.append("\n".join(f"  {marks[each.passed]:>7}  {each.name}: {each.finding}" for each in self.checks))
        if self.neuron_effects:
            scales = dict(zip(self.repair.units, self.repair.to_frame()["scale"], strict=True))
            rows = [
                (
                    scaled_name(effect.neuron, scales[effect.neuron]),
                    f"{effect.predicted:+.2f}",
                    f"{effect.measured:+.2f}",
                )
                for effect in self.neuron_effects
            ]
            parts.append(
                f"The {count_text(self.repair.units)}, and how each alone changes the margin of some held-out errors:\n"
                + table(pd.DataFrame(rows, columns=["neuron", "predicted", "measured"]))
            )
        if self.controls:
            strength = np.mean([control.strength for control in self.controls])
            parts.append(
                f"Random neurons of the same layers, at {strength:.0%} of the repair's write strength: "
                + ", ".join(f"{control.accuracy:.1%}" for control in self.controls)
            )
        if self.repair.units:
            before, after = self.perplexity_before, self.perplexity_after
            parts.append(
                f"Perplexity on {after.n_tokens.sum():,} tokens of other text: "
                f"{before:.2f} → {after:.2f} ({self.perplexity_rise:+.1%})"
            )
        return "\n\n".join(parts)
