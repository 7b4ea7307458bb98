"""The search for neurons to zero. It never sees the held-out cases.

1. Attribute each search case's margin to every neuron, with the neurons chosen so far zeroed.
2. Treating those scores as additive, pick the few neurons that most reduce the logistic loss of the margins, minus a
   penalty for their predicted harm to text. The scores must be per case: the neurons with the largest mean score
   shift every margin one way, and soon only flip a bias.
3. Measure that step. Accept it if the validation loss falls and the guard text stays within its limit. If not, try its
   first half; a single neuron that fails is never proposed again.
4. At the end, keep the neurons only if validation accuracy rose by a standard error or more. Shrinking all margins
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

from workbench.causal.ablation import ablate
from workbench.causal.attribution import per_case_scores
from workbench.causal.gradients import Method
from workbench.causal.units import Neuron, UnitIndex
from workbench.core.packing import common_prefix
from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast, synchronised_interrupts
from workbench.measure.margins import MarginTask, logistic_loss
from workbench.measure.perplexity import perplexity_of
from workbench.measure.tasks import Outcomes
from workbench.repair.evidence import gains
from workbench.repair.guard import predicted_harm

INTERRUPTED = "it was interrupted"
STEP = 4  # neurons proposed at once
PATIENCE = 4  # the search stops after this many proposals in a row fail, even when cut down to one neuron
MIN_GAIN = 0.0025  # each added neuron must lower the validation loss by this fraction of its starting value
SAMPLE_TOKENS, SAMPLE_CASES = 4096, (32, 512)  # bound the time and memory of a round, however many cases there are


@dataclass(frozen=True)
class Step:
    """One measured proposal. Loss and accuracy are on the validation cases, with earlier accepted steps applied."""

    neurons: list[Neuron]
    loss: float
    accuracy: float
    perplexity_rise: float | None  # on the guard text; not measured if the step did not help
    outcome: str  # "start", "accepted", "no help" or "harms text"

    def __str__(self) -> str:
        text = "" if self.perplexity_rise is None else f", perplexity {self.perplexity_rise:+.1%}"
        names = " ".join(map(str, self.neurons))
        return f"{self.outcome:>10}: validation {self.accuracy:6.1%}, loss {self.loss:.3f}{text}  {names}".rstrip()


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

    def run(self) -> tuple[list[Neuron], str]:
        """The neurons to zero, and why the search ended. Ctrl-C ends it with the steps accepted so far."""
        self._start = self._now = self._validate()
        self._index = UnitIndex(self.cases.model, Neuron)
        if not self.steps:
            self._record(Step([], logistic_loss(self._start.values), float(self._start.success.mean()), None, "start"))
        elif self.chosen:
            with ablate(self.cases.model, self.chosen):
                self._now = self._validate()
        try:
            with synchronised_interrupts() as check:
                reason = self._loop(check)
        except KeyboardInterrupt:
            reason = INTERRUPTED
            self.report("Interrupted: testing the neurons found so far. Press Ctrl-C again to stop.")
        if self.chosen and not self._accuracy_rose():
            return (
                [],
                f"{reason}; its {len(self.chosen)} neurons were dropped, as validation accuracy did not clearly rise",
            )
        return self.chosen, reason

    @property
    def chosen(self) -> list[Neuron]:
        return [neuron for step in self.steps if step.outcome == "accepted" for neuron in step.neurons]

    @property
    def _min_gain(self) -> float:
        return MIN_GAIN * logistic_loss(self._start.values)

    def _validate(self) -> Outcomes:
        return self.validation.measure("Validating", divided=True)

    def _loop(self, check: Callable[[], None]) -> str:
        if self._now.success.all():
            return "no validation case is wrong"
        model, rng = self.cases.model, random.Random(self.seed)
        self._perplexity = float(perplexity_of(model, self.guard))
        # A neuron's cost is its predicted fraction of the allowed harm, or infinity once it is chosen or has failed.
        cost = broadcast(predicted_harm(model, self.guard, self._index)) / math.log1p(self.max_perplexity_rise)
        failures, scores = self._replay(cost, rng), None
        while len(self.chosen) < self.max_neurons:
            check()
            if failures == PATIENCE:
                return f"{PATIENCE} proposals in a row failed when measured"
            if scores is None or not failures:  # after a failure the model has not changed, so neither have the scores
                with ablate(model, self.chosen):
                    margins, scores = per_case_scores(self._sample(rng), self._index, self.method)
            count = min(STEP, self.max_neurons - len(self.chosen))
            picks = propose(torch.tensor(margins).float(), scores, cost, count, self._min_gain)
            if not picks:
                return "no other neuron is predicted to help"
            while not (accepted := self._try(picks)) and len(picks) > 1:
                picks = picks[: len(picks) // 2]
            cost[picks] = torch.inf
            failures = 0 if accepted else failures + 1
            if self._now.success.all():
                return "no validation case is wrong"
        return f"it reached max_neurons={self.max_neurons}"

    def _replay(self, cost: Tensor, rng: random.Random) -> int:
        """Restore `cost` and `rng` to their state after the saved steps. Return the number of failures in a row."""
        while len(self.steps[-1].neurons) > 1 and self.steps[-1].outcome != "accepted":
            self.steps.pop()  # a proposal that was still being cut down is made again
        failures = 0
        for step in self.steps[1:]:
            if step.outcome == "accepted" or len(step.neurons) == 1:
                cost[[self._index.column(neuron) for neuron in step.neurons]] = torch.inf
                failures = 0 if step.outcome == "accepted" else failures + 1
            if step.outcome == "accepted":
                self._sample(rng)
        return failures

    def _sample(self, rng: random.Random) -> MarginTask:
        sequences = self.cases.sequences
        length = np.mean([len(sequence.ids) for sequence in sequences]) - common_prefix(sequences)
        size = int(np.clip(SAMPLE_TOKENS / length, *SAMPLE_CASES))
        if size >= len(sequences):
            return self.cases
        return self.cases.subset(rng.sample(range(len(sequences)), size))

    def _try(self, picks: list[int]) -> bool:
        model = self.cases.model
        neurons = [self._index.unit(pick) for pick in picks]
        needed = logistic_loss(self._now.values) - self._min_gain * len(neurons)
        outcome, rise = "no help", None
        with ablate(model, self.chosen + neurons):
            found = self._validate()
            if logistic_loss(found.values) < needed:
                rise = broadcast(np.array([float(perplexity_of(model, self.guard)) / self._perplexity - 1])).item()
                outcome = "accepted" if rise <= self.max_perplexity_rise else "harms text"
        if outcome == "accepted":
            self._now = found
        self._record(Step(neurons, logistic_loss(found.values), float(found.success.mean()), rise, outcome))
        return outcome == "accepted"

    def _record(self, step: Step) -> None:
        self.steps.append(step)
        self.report(str(step))

    def _accuracy_rose(self) -> bool:
        """Whether validation accuracy rose by a standard error or more. Each set of related cases counts once."""
        by_set = gains(self.validation.cases, self._start.success, self._now.success)
        return bool(by_set.sum() >= max(np.linalg.norm(by_set), 1))


def propose(margins: Tensor, scores: Tensor, cost: Tensor, count: int, min_gain: float) -> list[int]:
    """Up to `count` columns of the [case, neuron] scores, chosen greedily, each to lower the loss by `min_gain`.

    `cost` is a fraction of the allowed harm. It is charged as that fraction of the loss, so a cost of 1 never pays.
    """
    picks: list[int] = []
    for _ in range(count):
        loss = F.softplus(-margins).mean()
        after = torch.cat([F.softplus(block - margins[:, None]).mean(0) for block in scores.split(8192, dim=1)])
        gain = (loss - after - loss * cost).nan_to_num(nan=-torch.inf)
        gain[picks] = -torch.inf
        best = int(gain.argmax())
        if gain[best] <= min_gain:
            break
        picks.append(best)
        margins = margins - scores[:, best]
    return picks
