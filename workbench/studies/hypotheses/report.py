"""What `wb.compare_hypotheses` returns, and the rule by which a hypothesis wins."""

import textwrap
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench import WorkbenchError
from workbench.studies.hypotheses.pairs import Pair
from workbench.studies.hypotheses.shares import Group
from workbench.studies.hypotheses.subspace import Subspace
from workbench.toolkit import ListResult, Result, Unit, did_you_mean, table

PASSING = 0.75  # for agreement and for interchange accuracy: halfway from doing nothing to no miss
RANDOM, ARBITRARY = "random subspace", "arbitrary variable"  # the controls that must be beaten
_LOW_MASS = 0.1
_NAMED_UNITS = 4


class Point(NamedTuple):
    """A held-out case in a subspace."""

    prompt: str
    variable: str
    said: str
    is_error: bool
    coordinates: list[float]


class Mediation(NamedTuple):
    """The part of a repair's effect on the margins that is lost when a subspace is held at its mean."""

    share: float
    control: float  # for a random subspace


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisTest(Result):
    """One hypothesis, on held-out cases. `wb.plot` shows the cases in its subspace.

    Attributes:
        name, holds: Whether it passed every test.
        agreement, agreement_on_errors: How often it predicts the model's answer. The latter is None with no errors.
        interchange, interval: How often a swap gives the predicted answer, and the 95% interval. No swap scores 0.5.
        interchange_on_errors: The same on pairs with a case that the model gets wrong.
        controls: By name, the interchange accuracy of each. They are run only if both figures reach 0.75.
        subspace: The `Subspace` that was swapped.
        pairs: Each has the rows of its `base` and `source` among the cases, and the predicted answer as its `target`.
        estimates: By layer and token, a rough estimate of interchange accuracy, from gradients.
    """

    _derived = ("holds",)
    name: str
    agreement: float
    agreement_on_errors: float | None
    beats_chance: bool
    interchange: float
    interval: tuple[float, float]
    interchange_on_errors: float | None
    pairs: list[Pair]
    subspace: Subspace
    estimates: np.ndarray
    place: tuple[int, int]  # of the subspace, among the estimates
    points: list[Point]
    controls: dict[str, float] = field(default_factory=dict)

    @property
    def predicts_answers(self) -> bool:
        return self.beats_chance and self.agreement >= PASSING

    @property
    def is_plausible(self) -> bool:
        return self.predicts_answers and self.interchange >= PASSING

    @property
    def holds(self) -> bool:
        return self.outcome == "holds"

    @property
    def outcome(self) -> str:
        if not self.predicts_answers:
            return "does not predict the answers"
        if self.interchange < PASSING:
            return "fails interchange"
        if max(self.controls[RANDOM], self.controls.get(ARBITRARY, 0)) >= self.interval[0]:
            return "a control does as well"
        return "holds"

    def to_frame(self) -> pd.DataFrame:
        frame = pd.DataFrame(self.points)
        coordinates = pd.DataFrame(frame.pop("coordinates").tolist()).rename(columns=lambda n: f"direction {n + 1}")
        return pd.concat([frame, coordinates], axis=1)

    def describe(self) -> str:
        """Its evidence in a few sentences."""
        subspace, (low, high) = self.subspace, self.interval
        text = f"It predicts {self.agreement:.0%} of the model's answers"
        if self.agreement_on_errors is not None:
            text += f", and {self.agreement_on_errors:.0%} of its errors"
        text += (
            f". Swapping a subspace of rank {subspace.basis.shape[1]} in {subspace.site}, at {subspace.where}, gives "
            f"the predicted answer in {self.interchange:.0%} [{low:.0%}, {high:.0%}] of {len(self.pairs)} pairs, where "
            "no swap gives 50%."
        )
        if self.controls:
            text += f" The controls: {', '.join(f'{name} {value:.0%}' for name, value in self.controls.items())}."
        return text

    def __repr__(self) -> str:
        return textwrap.fill(f"{self.name!r}: {self.outcome}. {self.describe()}", 100)


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisComparison(ListResult[str]):
    """What `wb.compare_hypotheses` found. `result[name]` is a `HypothesisTest`, and `wb.plot` shows where each lives.

    Attributes:
        best: The name of the hypothesis that holds with the highest interchange accuracy, or None.
        writers, readers: For the winner. Each has the `units` that were tested together, their `measured` share and
            that of a random `control`, and the estimated `shares` of single units, by name.
        through_subspace: With a repair, the `share` of its effect that needs the winner's subspace, and a `control`.
        share_of: A unit's share in the winner's variable, in words, or None.
    """

    _items = "tests"
    _derived = ("best",)
    tests: dict[str, HypothesisTest]
    n_held_out: int
    n_errors: int
    answer_mass: float
    layers: list[int]  # of the estimates
    tokens: list[str]
    writers: Group | None = None
    readers: Group | None = None
    through_subspace: Mediation | None = None

    def __getitem__(self, name: str) -> HypothesisTest:
        if name not in self.tests:
            raise WorkbenchError(f"No hypothesis named {name!r} was compared.{did_you_mean(str(name), self.tests)}")
        return self.tests[name]

    @property
    def best(self) -> str | None:
        holding = [test for test in self.tests.values() if test.holds]
        return max(holding, key=lambda test: test.interchange).name if holding else None

    def share_of(self, unit: Unit) -> str | None:
        for verb, group in (("writes", self.writers), ("reads", self.readers)):
            if group and str(unit) in group.shares:
                share = group.shares[str(unit)]
                return f"{verb if share > 0 else 'opposes'} about {abs(share):.0%} of {self.best!r}"
        return None

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for test in self.tests.values():
            figures = ("agreement", "agreement_on_errors", "interchange", "interchange_on_errors")
            row = {"hypothesis": test.name, "outcome": test.outcome} | {name: getattr(test, name) for name in figures}
            place = {"site": test.subspace.site, "where": test.subspace.where, "rank": test.subspace.basis.shape[1]}
            rows.append(row | {"low": test.interval[0], "high": test.interval[1]} | place | test.controls)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        rows = []
        for test in self.tests.values():
            on_errors = "" if test.agreement_on_errors is None else f"{test.agreement_on_errors:.0%}"
            rows.append((test.name, f"{test.agreement:.0%}", on_errors, f"{test.interchange:.0%}", test.outcome))
        frame = pd.DataFrame(rows, columns=["hypothesis", "answers", "errors", "interchange", "outcome"])
        cases = f"On {self.n_held_out} held-out cases, of which the model gets {self.n_errors} wrong:"
        paragraphs = [textwrap.fill(" ".join(sentences), 100) for sentences in (self._verdict(), self._units())]
        return "\n\n".join([*filter(None, paragraphs), f"{cases}\n{table(frame)}"])

    def _verdict(self) -> list[str]:
        if self.best is None:
            nearest = max(self.tests.values(), key=lambda test: (test.predicts_answers, test.interchange))
            sentences = [f"No hypothesis holds. The nearest is {nearest.name!r}.", nearest.describe()]
        else:
            winner = self[self.best]
            sentences = [f"The model follows {winner.name!r}.", winner.describe()]
            for test in self.tests.values():
                if test.holds and test is not winner and test.interval[1] >= winner.interchange:
                    sentences.append(f"{test.name!r} holds too, and is not clearly behind.")
        if self.answer_mass < _LOW_MASS:
            sentences.append(
                f"The cases' answers hold only {self.answer_mass:.0%} of the probability, so this is about which of "
                "them the model prefers. If its replies give them later, use wb.at_answer."
            )
        return sentences

    def _units(self) -> list[str]:
        sentences = []
        if self.writers and self.writers.units:
            sentences.append(
                f"Patching {_name_units(self.writers)} moves the subspace {self.writers.measured:z.0%} of the way to "
                f"the other case's (random units: {self.writers.control:z.0%})."
            )
        if self.readers and self.readers.units:
            sentences.append(
                f"Freezing {_name_units(self.readers)} removes {self.readers.measured:z.0%} of the swap's effect "
                f"(random units: {self.readers.control:z.0%})."
            )
        if self.through_subspace:
            share, control = self.through_subspace
            sentences.append(
                f"With the subspace held at its mean, the repair loses {share:z.0%} of its effect (with a random "
                f"subspace: {control:z.0%})."
            )
        return sentences


def _name_units(group: Group) -> str:
    names = ", ".join(map(str, group.units[:_NAMED_UNITS]))
    n_more = len(group.units) - _NAMED_UNITS
    return f"{names} and {n_more} more" if n_more > 0 else names
