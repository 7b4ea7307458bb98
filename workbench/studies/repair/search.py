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
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Model, Neuron, Scores
from workbench.studies.repair.evidence import gains_by_set, keeps_answers, logistic_loss, relative_rise
from workbench.studies.repair.guard import predict_harm
from workbench.studies.repair.repair import count_text, scaled_name
from workbench.toolkit import (
    Edit,
    MarginTask,
    Method,
    NewWeights,
    Streams,
    Tokens,
    Unit,
    UnitIndex,
    common_prefix,
    per_case_scores,
    perplexity_of,
    related_sets,
    score_task,
)

INTERRUPTED = "it was interrupted"
ALL_RIGHT = "no validation case is wrong"
FIRST_STEP, MIN_STEP, MAX_STEP = 8, 4, 16  # units proposed at once
PATIENCE = 4  # the search stops after this many proposals in a row fail, even when cut down to one unit
MIN_GAIN = 0.0025  # each added unit must lower the validation loss by this fraction of its starting value
SAMPLE_TOKENS, MIN_SAMPLE, MAX_SAMPLE = 2048, 32, 256  # bound a round's time and memory, however many cases there are
MIN_MASS, MAX_KEPT_LOSS = 0.8, 0.02  # stricter than the verdict's limits, since the search overfits its guards
_BLOCK = 8192  # columns of scores that are worked on at once, to bound the memory


class Pick(NamedTuple):
    column: int  # of a unit
    scale: float


@dataclass(frozen=True)
class SearchStep:
    """One measured proposal. Loss and accuracy are on the validation cases, with earlier accepted steps applied."""

    neurons: list[Unit]  # and heads or experts, if the search may use them
    loss: float
    accuracy: float
    perplexity_rise: float | None  # on the guard text; not measured if the step had already failed
    outcome: str  # "start", "accepted", "no help", "loses answers", "breaks kept" or "harms text"
    scales: list[float] = field(default_factory=list)
    retrained: bool = False  # if so, its neurons have new output weights, and no earlier step is applied
    replies: float | None = None  # the share of right validation replies, where they were read

    def __str__(self) -> str:
        text = f"{self.outcome:>13}: validation {self.accuracy:6.1%}, loss {self.loss:.3f}"
        if self.perplexity_rise is not None:
            text += f", perplexity {self.perplexity_rise:+.1%}"
        if self.replies is not None:
            text += f", right replies {self.replies:.1%}"
        names = " ".join(map(scaled_name, self.neurons, self.scales))
        if self.retrained:
            names = f"{len(self.neurons)} neurons retrained"
        return f"{text}  {names}".rstrip()


class SearchResult(NamedTuple):
    edit: Edit  # its units are in the order in which they were found
    stopped: str  # why it ended
    steps: list[SearchStep]
    unedited: Scores  # of the validation cases


@dataclass(kw_only=True)
class Search:
    """One search, which `run` carries out."""

    model: Model
    cases: MarginTask
    validation: MarginTask
    keep: MarginTask | None
    guard_text: Sequence[Tokens]
    index: UnitIndex[Any]  # the units that it may change
    scales: Sequence[float]
    method: Method
    max_neurons: int
    max_perplexity_rise: float
    streams: Streams
    rng: random.Random
    report: Callable[[str], None]

    def run(self) -> SearchResult:
        """Ctrl-C ends it with the steps accepted so far."""
        self._steps: list[SearchStep] = []
        self._first_round: tuple[Tensor, Tensor, Tensor] | None = None  # margins, scores and costs, with no edit
        with self.streams.below():
            self._unedited = self._current = score_task(self.validation, "Validating")
        self._min_gain = MIN_GAIN * logistic_loss(self._unedited.margins)
        self._record([], self._unedited, "start", rise=None)
        try:
            stopped = ALL_RIGHT if self._unedited.success.all() else self._add_units()
        except KeyboardInterrupt:
            stopped = INTERRUPTED
            self.report("Interrupted: testing the neurons found so far. Press Ctrl-C again to stop.")
        edit = self._edit()
        if edit.units and not self._accuracy_rose():
            stopped += f"; its {count_text(edit.units)} were dropped, as validation accuracy did not clearly rise"
            edit = Edit()
        return SearchResult(edit, stopped, self._steps, self._unedited)

    def _add_units(self) -> str:
        """Steps 1 to 3, round after round. Returns why it stopped."""
        cost = self._start_guards()
        failures = 0
        while len(self._edit().units) < self.max_neurons:
            if failures == PATIENCE:
                return f"{PATIENCE} proposals in a row failed when measured"
            if failures == 0:  # after a failure the model has not changed, so neither have the scores
                margins, scores = self._attribute()
                self._first_round = self._first_round or (margins, scores, cost.clone())
            picks = propose(margins, scores, cost, self._step_size(), self._min_gain, self.scales)
            if not picks:
                return "no other neuron is predicted to help"
            accepted = self._try(picks)
            while not accepted and len(picks) > 1:
                picks = picks[: len(picks) // 2]
                accepted = self._try(picks)
            cost[[pick.column for pick in picks]] = torch.inf  # chosen or failed, they are not proposed again
            if accepted:
                failures = 0
                del scores  # they are large, so they go before the next ones are made
            else:
                failures += 1
            if self._current.success.all():
                return ALL_RIGHT
        return f"it reached its limit of {self.max_neurons}"

    def _start_guards(self) -> Tensor:
        """Measures the guards with no edit. Returns each unit's cost: its predicted fraction of the allowed harm."""
        harm, self._unedited_perplexity = predict_harm(self.model, self.guard_text, self.index)
        self._least_kept_accuracy = self._kept_accuracy() - MAX_KEPT_LOSS
        return harm / math.log1p(self.max_perplexity_rise)

    def _edit(self, picks: Sequence[Pick] = ()) -> Edit:
        """The accepted steps, and these picks."""
        units, scales = [], []
        for step in self._steps:
            if step.outcome == "accepted":
                units += step.neurons
                scales += step.scales
        for pick in picks:
            units.append(self.index.unit(pick.column))
            scales.append(pick.scale)
        return Edit.of(units, scales)

    def _attribute(self) -> tuple[Tensor, Tensor]:
        """The margins and [case, column] scores of a sample. The cases to keep count in the loss like any others."""
        with self._edit().applied(self.model):
            margins, scores = per_case_scores(_draw_sample(self.cases, self.rng), self.index, self.method)
            if self.keep:
                kept_margins, kept_scores = per_case_scores(_draw_sample(self.keep, self.rng), self.index, self.method)
                margins = np.concatenate([margins, kept_margins])
                scores = torch.cat([scores, kept_scores])
        return torch.tensor(margins).float(), scores

    def _step_size(self) -> int:
        """After the first step, twice as many units as the last one had, within limits."""
        last = self._steps[-1]
        size = FIRST_STEP if last.outcome == "start" else int(np.clip(2 * len(last.neurons), MIN_STEP, MAX_STEP))
        return min(size, self.max_neurons - len(self._edit().units))

    def _try(self, picks: list[Pick]) -> bool:
        """Measures and records a step, and returns whether it is accepted. The cheapest tests come first."""
        loss_to_beat = logistic_loss(self._current.margins) - self._min_gain * len(picks)
        rise = None
        edit = self._edit(picks)
        with edit.applied(self.model), self.streams.below(first_layer(edit.units)):
            edited = score_task(self.validation, "Validating")
            if logistic_loss(edited.margins) >= loss_to_beat:
                outcome = "no help"
            elif not keeps_answers(self._unedited, edited, MIN_MASS):
                outcome = "loses answers"
            elif self.breaks_kept():
                outcome = "breaks kept"
            else:
                rise = relative_rise(self._unedited_perplexity, perplexity_of(self.model, self.guard_text))
                outcome = "accepted" if rise <= self.max_perplexity_rise else "harms text"
        if outcome == "accepted":
            self._current = edited
        self._record(picks, edited, outcome, rise)
        return outcome == "accepted"

    def breaks_kept(self) -> bool:
        """Under whatever hooks are active."""
        return self._kept_accuracy() < self._least_kept_accuracy

    def neurons_to_retrain(self, count: int) -> list[Neuron]:
        """After `run`: the neurons that it accepted, then those that would help most if they were zeroed or doubled.

        The latter come from the upper half of the layers, so that training can leave the rest out.
        """
        assert self._first_round is not None
        margins, scores, cost = self._first_round
        accepted = [unit for unit in self._edit().units if isinstance(unit, Neuron)]
        cost = cost.clone()
        for columns in self.index.columns.values():
            first = self.index.unit(columns.start)
            if not isinstance(first, Neuron) or first.layer < self.model.n_layers // 2:
                cost[columns] = torch.inf
        others = [self.index.unit(pick.column) for pick in propose(margins, scores, cost, count, -math.inf, (0, 2))]
        neurons = [neuron for neuron in dict.fromkeys(accepted + others) if NewWeights.can_change(self.model, neuron)]
        return neurons[:count]

    def _kept_accuracy(self) -> float:
        if not self.keep:
            return 1.0
        return float(self.keep.measure("Cases to keep").success.mean())

    def _record(self, picks: list[Pick], validated: Scores, outcome: str, rise: float | None) -> None:
        step = SearchStep(
            neurons=[self.index.unit(pick.column) for pick in picks],
            loss=logistic_loss(validated.margins),
            accuracy=validated.accuracy,
            perplexity_rise=rise,
            outcome=outcome,
            scales=[pick.scale for pick in picks],
        )
        self._steps.append(step)
        self.report(str(step))

    def _accuracy_rose(self) -> bool:
        """Whether validation accuracy rose by a standard error or more. Each set of related cases counts once."""
        gains = gains_by_set(self.validation.cases, self._unedited.success, self._current.success)
        standard_error = np.linalg.norm(gains)
        return bool(gains.sum() >= max(standard_error, 1))


def propose(
    margins: Tensor, scores: Tensor, cost: Tensor, count: int, min_gain: float, scales: Sequence[float] = (0.0,)
) -> list[Pick]:
    """Up to `count` columns of the [case, column] scores, chosen greedily, each to lower the loss by `min_gain`.

    `cost` is the fraction of the allowed harm that zeroing takes, and grows with the square of the change in scale. It
    is charged as that fraction of the loss, so a cost of 1 never pays.
    """
    picks: list[Pick] = []
    for _ in range(count):
        gains = torch.stack([_predict_gains(margins, scores, cost, scale) for scale in scales])  # [scale, column]
        gains = gains.nan_to_num(nan=-torch.inf)
        gains[:, [pick.column for pick in picks]] = -torch.inf
        if gains.max() <= min_gain:
            break
        scale_number, column = divmod(int(gains.argmax()), len(cost))
        scale = scales[scale_number]
        picks.append(Pick(column, scale))
        margins = margins - (1 - scale) * scores[:, column]
    return picks


def _predict_gains(margins: Tensor, scores: Tensor, cost: Tensor, scale: float) -> Tensor:
    """[column]: how far the loss would fall if that unit alone had this scale, less the charge for its harm."""
    loss = F.softplus(-margins).mean()
    losses = [F.softplus((1 - scale) * block - margins[:, None]).mean(0) for block in scores.split(_BLOCK, dim=1)]
    return loss - torch.cat(losses) - loss * cost * (1 - scale) ** 2


def first_layer(units: Sequence[Unit]) -> int:
    return min(unit.layer for unit in units)


def _draw_sample(task: MarginTask, rng: random.Random) -> MarginTask:
    """The cases for one round. Related cases are drawn together, so that a sample is as balanced as the whole."""
    lengths = [len(sequence.ids) + sum(map(len, sequence.branches)) for sequence in task.sequences]
    tokens_per_case = np.mean(lengths) - common_prefix(task.sequences)
    size = int(np.clip(SAMPLE_TOKENS / tokens_per_case, MIN_SAMPLE, MAX_SAMPLE))
    sets = related_sets(task.cases)
    if max(map(len, sets)) > size / 8:  # a few such sets would fill the sample
        sets = [[row] for row in range(len(task))]
    shuffled_rows = []
    for rows in rng.sample(sets, len(sets)):
        shuffled_rows += rows
    return task.subset(sorted(shuffled_rows[:size]))
