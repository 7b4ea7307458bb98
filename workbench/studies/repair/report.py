"""What `wb.diagnose` returns."""

import textwrap
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from workbench import Evaluation, Perplexity, Split
from workbench.studies.repair.checks import HeldOutCheck, HeldOutResults
from workbench.studies.repair.controls import Control, Location
from workbench.studies.repair.evidence import Accuracy, interval_columns, relative_rise
from workbench.studies.repair.held_out import Baseline
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.search import INTERRUPTED, SearchStep
from workbench.studies.repair.verdicts import Verdict
from workbench.toolkit import Result, Unit, prompt_text, table

_WIDTH = 100  # of a printed paragraph
_SHOWN = 76  # characters of a prompt or a reply
_GROUPS = 4  # that are printed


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
        location: For a repair that holds, "where the error lives" or "a place where it can be fixed".
        repair: The `Repair`, which is empty if nothing was found.
        overall, by_group: Held-out accuracy .before and .after, and its .change, as (value, low, high).
        checks: The five checks. Each has .name, .finding and .passed.
        offset_accuracy: Held-out accuracy with the best constant offsets, and no repair.
        replies_before, replies_after: The `Evaluation` of the held-out replies, or None.
        neuron_effects: Each .neuron's .predicted and .measured effect when changed alone. Empty if retrained.
        controls: Random units in its place. Each has .neurons, .accuracy, .strength, .kl and .does_as_well.
        perplexity_before, perplexity_after: On text that the search never saw.
        perplexity_rise: The relative change in it: 0.01 is 1% worse.
        kl: The KL from the unedited model on that text, in nats for each token.
        margins_before, margins_after: Those of the held-out cases, in order.
        split: The search, validation and held-out cases, moved to their answers if they were.
        steps: Every proposal that the search measured.
        stopped, interrupted: Why the search ended, and whether Ctrl-C ended it.
        first_case: How the first case's prompt and answers were joined.
    """

    _derived = ("perplexity_rise", "kl", "interrupted", "offset_accuracy")
    verdict: Verdict
    summary: str
    location: Location | None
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

    @property
    def kl(self) -> float:
        return self.repaired.kl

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
        heading = f"Verdict: {self.verdict}"
        if self.repair.units:
            heading += f", with {self.repair._what}"
        paragraphs = [
            "\n".join([heading, *self._example_lines()]),
            textwrap.fill(self.summary, _WIDTH),
            self._describe_accuracy(),
            self._describe_search(),
        ]
        return "\n\n".join(paragraphs)

    def _example_lines(self) -> list[str]:
        """The first held-out reply that was wrong, whatever became of it."""
        before, after = self.replies_before, self.replies_after
        if before is None or after is None or not self.repair.units or not before.counts["wrong"]:
            return []
        row = before.outcomes[:, 0].tolist().index("wrong")
        prompt = prompt_text(before.cases[row].prompt)
        if len(prompt) > _SHOWN:
            prompt = f"…{prompt[-_SHOWN:]}"
        lines = [f"  prompt: {prompt!r}"]
        for name, replies in (("before:", before), ("after: ", after)):
            reply = replies.replies[row]
            if len(reply) > _SHOWN:
                reply = f"{reply[:_SHOWN]}…"
            lines.append(f"  {name} {reply!r} ({replies.outcomes[row, 0]})")
        return lines

    def _describe_accuracy(self) -> str:
        groups = list(self.by_group.values())
        title = "Held-out accuracy by the margin, with 95% intervals"
        if len(groups) > _GROUPS:
            groups = sorted(groups, key=lambda group: (group.after.value, group.before.value))[:_GROUPS]
            title += f", and the worst {_GROUPS} of {len(self.by_group)} groups"
        rows = []
        for accuracy in [self.overall, *groups]:
            rows.append((accuracy.group, accuracy.n_cases, str(accuracy.before), str(accuracy.after)))
        frame = pd.DataFrame(rows, columns=["group", "cases", "before", "after"])
        if not self.repair.units:
            frame = frame.drop(columns="after")
        return f"{title}:\n{table(frame)}"

    def _describe_search(self) -> str:
        split = self.split
        sentences = [
            f"From {len(split.search)} search, {len(split.validation)} validation and {len(split.held_out)} held-out "
            f"cases. The search stopped because {self.stopped}.",
            self.baseline.material.moved,
        ]
        if self.repair.units:
            sentences.append(f"The repair changes {self.repair._names()}.")
        return f"{textwrap.fill(' '.join(filter(None, sentences)), _WIDTH)}\n{self.first_case}"
