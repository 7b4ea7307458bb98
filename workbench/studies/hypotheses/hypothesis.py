"""A hypothesis, and what it predicts for some cases."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from string import ascii_uppercase
from typing import Any

import numpy as np

from workbench import Case, WorkbenchError
from workbench.toolkit import locate

Values = dict[str, Any]


@dataclass(frozen=True)
class Hypothesis:
    """A guess at how a model decides: it computes a variable, and its answer follows from that.

        wb.Hypothesis(
            "the subject's number",
            variable=lambda values: values["noun"].endswith("s"),
            answer=lambda values, plural: "are" if plural else "is",
        )

    Attributes:
        name: What results call it.
        variable: A function of a case's `values`. It may return anything, but the same for cases that are alike.
        answer: A function of a case's `values` and a variable, which may be that of another case. It returns text.
    """

    name: str
    variable: Callable[[Values], Any]
    answer: Callable[[Values, Any], Any]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not callable(self.variable) or not callable(self.answer):
            raise WorkbenchError(
                "A hypothesis has a name and two functions, as in wb.Hypothesis('longer', "
                "variable=lambda values: ..., answer=lambda values, variable: ...)."
            )


class Predictions:
    """One hypothesis on some cases. `rule` takes a case's row and a variable, and gives the answer."""

    def __init__(
        self, name: str, cases: Sequence[Case], variables: Sequence[Any], rule: Callable[[int, Any], str]
    ) -> None:
        self.name = name
        self.cases = cases
        self.variables = [value.item() if isinstance(value, np.generic) else value for value in variables]
        self.rule = rule
        code_of: dict[str, int] = {}
        self.codes = np.array([code_of.setdefault(repr(value), len(code_of)) for value in self.variables])
        self._answers: dict[tuple[int, int], str] = {}

    def answer(self, base: int, source: int) -> str:
        """What the case in row `base` should answer if it had the variable of `source`."""
        key = (base, int(self.codes[source]))
        if key not in self._answers:
            self._answers[key] = as_listed(self.cases[base], self.rule(base, self.variables[source]))
        return self._answers[key]

    def own_answers(self, rows: Sequence[int]) -> list[str]:
        return [self.answer(row, row) for row in rows]


def as_listed(case: Case, answer: str) -> str:
    """The case's own spelling of an answer, if it has one. Its right answers all count as the first."""
    if case.options and answer in case.options:
        answer = ascii_uppercase[case.options.index(answer)]
    for fold in (str.strip, lambda text: text.strip().casefold()):
        for listed in case.rights + case.wrongs:
            if fold(listed) == fold(answer):
                return case.rights[0] if listed in case.rights else listed
    return answer


def predict(hypothesis: Hypothesis, cases: Sequence[Case]) -> Predictions:
    """Fails if the hypothesis could not be tested on these cases."""
    name = hypothesis.name

    def call(function: str, row: int, *variable: Any) -> Any:
        values = cases[row].values or {}
        try:
            return getattr(hypothesis, function)(dict(values), *variable)
        except Exception as error:
            hint = f"The case's values are {values!r:.200}. Those from a CSV or JSON file are text."
            if not values:
                hint = "The case has no values. Use wb.template_cases, or a CSV file with a column for each value."
            raise WorkbenchError(
                f"{locate(cases[row], row)}: the {function} of {name!r} raised {error!r}. {hint}"
            ) from error

    def rule(row: int, variable: Any) -> str:
        answer = call("answer", row, variable)
        if isinstance(answer, bool) or not isinstance(answer, str | Integral) or not str(answer).strip():
            raise WorkbenchError(
                f"{locate(cases[row], row)}: the answer of {name!r} is {answer!r:.80}. It must be the text that the "
                f"model would write, such as {cases[row].rights[0]!r}."
            )
        return str(answer)

    rows = range(len(cases))
    predictions = Predictions(name, cases, [call("variable", row) for row in rows], rule)
    if not predictions.codes.any():
        raise WorkbenchError(
            f"The variable of {name!r} is {predictions.variables[0]!r:.80} in every case, so there is nothing to swap. "
            "Add cases in which it has another value."
        )
    answers = predictions.own_answers(rows)
    if not any(answer in case.rights + case.wrongs for case, answer in zip(cases, answers, strict=True)):
        raise WorkbenchError(
            f"{name!r} never predicts one of a case's own answers. For the first it gives {answers[0]!r:.80}, where "
            f"the case has {cases[0].rights + cases[0].wrongs!r:.200}. Correct its answer, or the cases' wrong answers."
        )
    return predictions
