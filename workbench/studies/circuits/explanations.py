"""What `wb.explain` returns."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench import WorkbenchError
from workbench.toolkit import ListResult, Serialisable, Unit, table

MIN_SCORE = 0.25  # the least held-out R², which is a correlation of a half
MIN_CARRIED = 0.01  # of the variable's effect on the answer; almost any unit has some
LEVEL = 0.01  # of both tests
_PRINTED = 20  # units


@dataclass(frozen=True, repr=False)
class Explanation(Serialisable):
    """The best guess at what one unit follows, with its two tests.

    Attributes:
        unit: The unit.
        label: The variable and its position if explained, and otherwise its role or the status.
        status: "explained", "unexplained", or "untested" if too few cases are held out.
        holds: Whether the table predicts the activation on held-out cases.
        explained: Whether it holds, and passed interchange too.
        position, where: Where it acts, in the result's `tokens` and in words.
        share: The part of its influence on the margin that lies there.
        variable: The best guess; None if the unit is constant there.
        table: Its activation for each value; for a head, along its main direction.
        score, control: R² on held-out cases, and what 1% of shuffles reach.
        carries: Its part of the variable's effect on the answer; negative opposes it.
        p_value: That the answer moved the predicted way by chance.
        enough_cases: With too few held out, failing the tests says nothing.
        role: Its share in the variable of a hypothesis, in words, if it has one.
    """

    unit: Unit
    position: int
    where: str
    share: float
    variable: str | None
    table: dict[str, float]
    score: float
    control: float
    carries: float | None = None
    p_value: float | None = None
    enough_cases: bool = True
    role: str | None = None
    _derived = ("label", "holds", "explained")

    @property
    def holds(self) -> bool:
        return self.score >= MIN_SCORE and self.score > self.control

    @property
    def explained(self) -> bool:
        return self.holds and abs(self.carries or 0) >= MIN_CARRIED and self._moves_as_predicted

    @property
    def _moves_as_predicted(self) -> bool:
        return self.p_value is not None and self.p_value < LEVEL

    @property
    def label(self) -> str:
        return f"{self.variable}, at {self.where}" if self.explained else self.role or self.status

    @property
    def status(self) -> str:
        if self.explained:
            return "explained"
        return "unexplained" if self.enough_cases else "untested"

    def __repr__(self) -> str:
        if self.role and not self.explained:
            return f"{self.unit} {self.role}, though it follows no variable by itself."
        if self.status == "untested":
            return f"{self.unit}: untested, as too few unrelated cases are held out. The best guess is {self.variable}."
        if self.variable is None:
            return f"{self.unit}: unexplained. It is constant at {self.where}, where it acts."
        fit = f"R² {self.score:.2f} on held-out cases, {self.control:.2f} shuffled"
        if not self.holds:
            return f"{self.unit}: unexplained. The best guess, {self.variable}, does not hold ({fit})."

        carries = self.carries or 0
        if not self.explained:
            if self._moves_as_predicted:
                reason = f"it carries only {abs(carries):.1%} of that effect"
            else:
                reason = "the answer does not move as predicted"
            return (
                f"{self.unit}: unexplained. It follows {self.variable} at {self.where} ({fit}), "
                f"but fails interchange: {reason}."
            )
        levels = sorted(self.table, key=lambda level: self.table[level])
        verb = "carries" if carries > 0 else "opposes"
        return (
            f"{self.unit} follows {self.label}: lowest for {levels[0]} and highest for {levels[-1]} ({fit}). "
            f"By interchange it {verb} {abs(carries):.1%} of that effect."
        )


@dataclass(frozen=True, eq=False, repr=False)
class Explanations(ListResult[Explanation]):
    """What `wb.explain` found: a sequence with an entry for each unit, which also takes `[unit]`.

    Attributes:
        entries: Each has `.unit`, `.label`, `.explained`, `.holds`, `.variable`, `.where`, `.share`, `.table`,
            `.score`, `.control`, `.carries` and `.p_value`.
        tokens: An example of the token at each position.
        n_held_out: How many cases the guesses were scored on.
    """

    _items = "entries"
    entries: list[Explanation]
    tokens: list[str]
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
        rows = []
        for entry in self:
            rows.append({"unit": str(entry.unit)} | {name: getattr(entry, name) for name in names})
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        rows = []
        for entry in self.entries[:_PRINTED]:
            result = entry.status
            if entry.holds and not entry.explained:
                result += ", holds"
            if entry.role and not entry.explained:
                result = entry.role
            variable = "constant" if entry.variable is None else entry.variable
            rows.append((str(entry.unit), result, entry.score, f"{variable}, at {entry.where}"))

        n_holding = sum(entry.holds for entry in self)
        n_explained = sum(entry.explained for entry in self)
        lines = [
            f"Of {len(self)} units, {n_holding} have an explanation that holds on {self.n_held_out} "
            f"held-out cases, and {n_explained} of those pass interchange.",
            table(pd.DataFrame(rows, columns=["unit", "result", "score", "guess"]).round(2)),
        ]
        if len(self) > _PRINTED:
            lines.append(f"  and {len(self) - _PRINTED} more, in to_frame()")
        if any(entry.status == "untested" for entry in self):
            lines.append("Too few unrelated cases are held out to call any unit unexplained. Give more cases.")
        return "\n".join(lines)
