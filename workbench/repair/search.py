"""The search for units to zero or scale. It never sees the held-out cases.

1. Attribute each search case's margin to every unit, with the edit so far applied.
2. Treating those scores as additive, pick the few units that most reduce the logistic loss of the margins, minus a
   penalty for their predicted harm to text. The scores must be per case: the units with the largest mean score
   shift every margin one way, and soon only flip a bias.
3. Measure that step. Accept it if the validation loss falls and the guards hold: the answers keep their probability,
   the cases to keep stay right, and the text stays within its limit. If not, try its first half; a single unit that
   fails is never proposed again.
4. At the end, keep the units only if validation accuracy rose by a standard error or more. Shrinking all margins
   lowers the loss too, even on random labels.
"""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.causal.attribution import per_case_scores
from workbench.causal.edits import Edit
from workbench.causal.gradients import Method
from workbench.causal.units import Neuron, Unit, UnitIndex
from workbench.core.packing import common_prefix
from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast, synchronised_interrupts
from workbench.inputs.splits import related_sets
from workbench.measure.margins import MarginTask, logistic_loss
from workbench.measure.perplexity import perplexity_of
from workbench.measure.scoring import Scores, score_task
from workbench.repair.evidence import gains, keeps_answers
from workbench.repair.guard import predicted_harm
from workbench.repair.repair import count_text, scaled_name

INTERRUPTED = "it was interrupted"
# Units proposed at once: at first, and then twice as many as the last step had, within these limits.
FIRST_STEP, STEPS = 8, (4, 16)
PATIENCE = 4  # the search stops after this many proposals in a row fail, even when cut down to one unit
MIN_GAIN = 0.0025  # each added unit must lower the validation loss by this fraction of its starting value
SAMPLE_TOKENS, SAMPLE_CASES = 2048, (32, 256)  # bound the time and memory of a round, however many cases there are
MIN_MASS, MAX_KEPT_LOSS = 0.8, 0.02  # stricter than the verdict's limits, since the search overfits its guards

Pick = tuple[int, float]  # a unit's column, and its scale


@dataclass(frozen=True)
class Step:
    """One measured proposal. Loss and accuracy are on the validation cases, with earlier accepted steps applied."""

    neurons: list[Unit]  # and heads, if the search may use them
    loss: float
    accuracy: float
    perplexity_rise: float | None  # on the guard text; not measured if the step had already failed
    outcome: str  # "start", "accepted", "no help", "loses answers", "breaks kept" or "harms text"
    scales: list[float] = field(default_factory=list)

    def __str__(self) -> str:
        text = "" if self.perplexity_rise is None else f", perplexity {self.perplexity_rise:+.1%}"
        names = " ".join(map(scaled_name, self.neurons, self.scales))
        return f"{self.outcome:>13}: validation {self.accuracy:6.1%}, loss {self.loss:.3f}{text}  {names}".rstrip()


@dataclass
class Search:
    cases: MarginTask
    validation: MarginTask
    guard: Sequence[Tokens]
    method: Method
    max_neurons: int
    max_perplexity_rise: float
    seed: int
    report: Callable[[str], None]
    steps: list[Step] = field(default_factory=list)  # pass an unfinished search's steps to resume it
    keep: MarginTask | None = None
    kinds: Sequence[type[Unit]] = (Neuron,)
    scales: Sequence[float] = (0.0,)

    def run(self) -> tuple[Edit, str]:
        """The edit, and why the search ended. Ctrl-C ends it with the steps accepted so far."""
        self.start = self._now = self._validate()
        self._index = UnitIndex(self.cases.model, *self.kinds)
        if not self.steps:
            self._record(Step([], logistic_loss(self.start.margins), self.start.accuracy, None, "start"))
        elif self._edit().units:
            with self._edit().applied(self.cases.model):
                self._now = self._validate()
        try:
            with synchronised_interrupts() as check:
                reason = self._loop(check)
        except KeyboardInterrupt:
            reason = INTERRUPTED
            self.report("Interrupted: testing the neurons found so far. Press Ctrl-C again to stop.")
        if (units := self._edit().units) and not self._accuracy_rose():
            return (
                Edit(),
                f"{reason}; its {count_text(units)} were dropped, as validation accuracy did not clearly rise",
            )
        return self._edit(), reason

    def _edit(self, picks: Sequence[Pick] = ()) -> Edit:
        """The accepted steps, and these picks."""
        accepted = [step for step in self.steps if step.outcome == "accepted"]
        scales = {unit: scale for step in accepted for unit, scale in zip(step.neurons, step.scales, strict=True)}
        scales |= {self._index.unit(column): scale for column, scale in picks}
        return Edit.of(list(scales), scales.values())

    @property
    def _min_gain(self) -> float:
        return MIN_GAIN * logistic_loss(self.start.margins)

    def _validate(self) -> Scores:
        return score_task(self.validation, "Validating", divided=True)

    def _kept(self) -> float:
        return float(self.keep.measure("Cases to keep", divided=True).success.mean()) if self.keep else 1.0

    def _loop(self, check: Callable[[], None]) -> str:
        if self._now.success.all():
            return "no validation case is wrong"
        model, rng = self.cases.model, random.Random(self.seed)
        harm, self._perplexity = predicted_harm(model, self.guard, self._index)
        self._least_kept = self._kept() - MAX_KEPT_LOSS
        # A unit's cost is its predicted fraction of the allowed harm, or infinity once it is chosen or has failed.
        cost = broadcast(harm) / math.log1p(self.max_perplexity_rise)
        failures, scores = self._replay(cost, rng), None
        while (room := self.max_neurons - len(self._edit().units)) > 0:
            check()
            if failures == PATIENCE:
                return f"{PATIENCE} proposals in a row failed when measured"
            if scores is None or not failures:  # after a failure the model has not changed, so neither have the scores
                scores = None  # before the next are made
                margins, scores = self._attribute(rng)
            count = int(np.clip(2 * len(self.steps[-1].neurons), *STEPS)) if len(self.steps) > 1 else FIRST_STEP
            picks = propose(margins, scores, cost, min(count, room), self._min_gain, self.scales)
            if not picks:
                return "no other neuron is predicted to help"
            while not (accepted := self._try(picks)) and len(picks) > 1:
                picks = picks[: len(picks) // 2]
            cost[[column for column, _ in picks]] = torch.inf
            failures = 0 if accepted else failures + 1
            if self._now.success.all():
                return "no validation case is wrong"
        return f"it reached max_neurons={self.max_neurons}"

    def _attribute(self, rng: random.Random) -> tuple[Tensor, Tensor]:
        """The margins and [case, column] scores of a sample. The cases to keep count in the loss like any others."""
        with self._edit().applied(self.cases.model):
            margins, scores = zip(
                *(per_case_scores(task, self._index, self.method) for task in self._samples(rng)), strict=True
            )
        return torch.tensor(np.concatenate(margins)).float(), torch.cat(scores) if self.keep else scores[0]

    def _replay(self, cost: Tensor, rng: random.Random) -> int:
        """Restore `cost` and `rng` to their state after the saved steps. Return the number of failures in a row."""
        while len(self.steps[-1].neurons) > 1 and self.steps[-1].outcome != "accepted":
            self.steps.pop()  # a proposal that was still being cut down is made again
        failures = 0
        for step in self.steps[1:]:
            if step.outcome == "accepted" or len(step.neurons) == 1:
                cost[[self._index.column(unit) for unit in step.neurons]] = torch.inf
                failures = 0 if step.outcome == "accepted" else failures + 1
            if step.outcome == "accepted":
                self._samples(rng)
        return failures

    def _samples(self, rng: random.Random) -> list[MarginTask]:
        """Related cases are drawn together, so that a sample is as balanced as the whole."""
        found = []
        for task in filter(None, (self.cases, self.keep)):
            lengths = [len(each.ids) + sum(map(len, each.branches)) for each in task.sequences]
            size = int(np.clip(SAMPLE_TOKENS / (np.mean(lengths) - common_prefix(task.sequences)), *SAMPLE_CASES))
            sets = related_sets(task.cases)
            small = max(map(len, sets)) <= size / 8
            units = sets if small else [[row] for row in range(len(task))]
            found.append(task.subset(sorted([row for rows in rng.sample(units, len(units)) for row in rows][:size])))
        return found

    def _try(self, picks: list[Pick]) -> bool:
        model, rise = self.cases.model, None
        with self._edit(picks).applied(model):
            found = self._validate()
            if logistic_loss(found.margins) >= logistic_loss(self._now.margins) - self._min_gain * len(picks):
                outcome = "no help"
            elif not keeps_answers(self.start, found, MIN_MASS):
                outcome = "loses answers"
            elif self._kept() < self._least_kept:
                outcome = "breaks kept"
            else:
                rise = broadcast(np.array([float(perplexity_of(model, self.guard)) / self._perplexity - 1])).item()
                outcome = "accepted" if rise <= self.max_perplexity_rise else "harms text"
        if outcome == "accepted":
            self._now = found
        units, scales = [self._index.unit(column) for column, _ in picks], [scale for _, scale in picks]
        self._record(Step(units, logistic_loss(found.margins), found.accuracy, rise, outcome, scales))
        return outcome == "accepted"

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self.report(str(step))

    def _accuracy_rose(self) -> bool:
        """Whether validation accuracy rose by a standard error or more. Each set of related cases counts once."""
        by_set = gains(self.validation.cases, self.start.success, self._now.success)
        return bool(by_set.sum() >= max(np.linalg.norm(by_set), 1))


def propose(
    margins: Tensor, scores: Tensor, cost: Tensor, count: int, min_gain: float, scales: Sequence[float] = (0.0,)
) -> list[Pick]:
    """Up to `count` columns of the [case, unit] scores, chosen greedily, each to lower the loss by `min_gain`.

    `cost` is the fraction of the allowed harm that zeroing takes, and grows with the square of the change in scale. It
    is charged as that fraction of the loss, so a cost of 1 never pays.
    """
    picks: list[Pick] = []
    for _ in range(count):
        loss, by_scale = F.softplus(-margins).mean(), []
        for scale in scales:
            after = [F.softplus((1 - scale) * block - margins[:, None]).mean(0) for block in scores.split(8192, dim=1)]
            by_scale.append(loss - torch.cat(after) - loss * cost * (1 - scale) ** 2)
        gain = torch.stack(by_scale).nan_to_num(nan=-torch.inf)
        gain[:, [column for column, _ in picks]] = -torch.inf
        if gain.max() <= min_gain:
            break
        which, column = divmod(int(gain.argmax()), len(cost))
        picks.append((column, scales[which]))
        margins = margins - (1 - scales[which]) * scores[:, column]
    return picks
