"""What `wb.explain` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.causal.units import Unit
from workbench.support.errors import WorkbenchError
from workbench.support.results import ListResult, Serialisable, table

MIN_SCORE = 0.25  # the least held-out R², which is a correlation of a half
MIN_CARRIED = 0.01  # of the variable's effect on the answer; almost any unit has some
LEVEL = 0.01  # of both tests


@dataclass(frozen=True, repr=False)
class Explanation(Serialisable):
    unit: Unit
    position: int  # in the result's `tokens`
    where: str  # that position in words
    share: float  # the part of the unit's influence on the margin that lies there
    variable: str | None  # the best guess; None if the unit is constant there
    table: dict[str, float]  # its activation for each value; for a head, along its main direction
    score: float  # R² on held-out cases
    control: float  # the R² that 1% of shuffles of those cases reach
    carries: float | None = None  # by interchange, the part of the variable's effect on the answer; negative opposes it
    p_value: float | None = None  # that the answer moved the predicted way by chance
    enough_cases: bool = True  # with too few held out, failing the tests says nothing
    _derived = ("label", "holds", "explained")

    @property
    def holds(self) -> bool:
        """Whether the table predicts the activation on held-out cases."""
        return self.score >= MIN_SCORE and self.score > self.control

    @property
    def explained(self) -> bool:
        """Whether it holds, and passed interchange too."""
        return (
            self.holds and abs(self.carries or 0) >= MIN_CARRIED and self.p_value is not None and self.p_value < LEVEL
        )

    @property
    def label(self) -> str:
        return f"{self.variable}, at {self.where}" if self.explained else self.status

    @property
    def status(self) -> str:
        if self.explained:
            return "explained"
        return "unexplained" if self.enough_cases else "untested"

    def __repr__(self) -> str:
        if self.status == "untested":
            return f"{self.unit}: untested, as too few unrelated cases are held out. The best guess is {self.variable}."
        if self.variable is None:
            return f"{self.unit}: unexplained. It is constant at {self.where}, where it acts."
        fit = f"R² {self.score:.2f} on held-out cases, {self.control:.2f} shuffled"
        if not self.holds:
            return f"{self.unit}: unexplained. The best guess, {self.variable}, does not hold ({fit})."
        if not self.explained or self.carries is None:
            small = f"it carries only {abs(self.carries or 0):.1%} of that effect"
            why = (
                small if self.p_value is not None and self.p_value < LEVEL else "the answer does not move as predicted"
            )
            follows = f"It follows {self.variable} at {self.where} ({fit})"
            return f"{self.unit}: unexplained. {follows}, but fails interchange: {why}."
        values = sorted(self.table, key=self.table.__getitem__)
        return (
            f"{self.unit} follows {self.label}: lowest for {values[0]} and highest for {values[-1]} ({fit}). By "
            f"interchange it {'carries' if self.carries > 0 else 'opposes'} {abs(self.carries):.1%} of that effect."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanations(ListResult[Explanation]):
    _items = "entries"
    entries: list[Explanation]
    tokens: list[str]  # the cases lined up, with an example of each position's token
    n_held_out: int

    def __getitem__(self, unit: Any) -> Any:
        """By unit, or by its place in the list."""
        if isinstance(unit, int | np.integer | slice):
            return self.entries[unit]
        for entry in self.entries:
            if entry.unit == unit:
                return entry
        raise WorkbenchError(f"{unit!r:.80} is not among the explained units. Pass it to wb.explain.")

    def to_frame(self) -> pd.DataFrame:
        names = ("label", "variable", "where", "share", "score", "control", "holds", "carries", "p_value", "explained")
        return pd.DataFrame([{"unit": str(each.unit)} | {name: getattr(each, name) for name in names} for each in self])

    def __repr__(self) -> str:
        frame = self.to_frame()
        shown = frame.assign(guess=frame["variable"].fillna("constant") + ", at " + frame["where"])
        shown["result"] = [each.status + ", holds" * (each.holds and not each.explained) for each in self]
        more = f"\n  and {len(self) - 20} more, in to_frame()" * (len(self) > 20)
        if any(each.status == "untested" for each in self):
            more += "\nToo few unrelated cases are held out to call any unit unexplained. Give more cases."
        return (
            f"Of {len(self)} units, {frame['holds'].sum()} have an explanation that holds on {self.n_held_out} "
            f"held-out cases, and {frame['explained'].sum()} of those pass interchange.\n"
            f"{table(shown[['unit', 'result', 'score', 'guess']].head(20).round(2))}{more}"
        )
