"""Variables: one value for each case, which a probe reads or a unit may respond to."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from workbench.cases.case import Case, answers_text, locate
from workbench.support.errors import WorkbenchError, check_choice

Variable = str | Callable[[Case], Any] | Iterable[Any]
FIELDS = ("group", "correct", "wrong")
MAX_LEVELS = 12  # whole numbers with more distinct values than this are a quantity, not classes


def read_variable(name: str, variable: Variable, cases: Sequence[Case]) -> list[Any]:
    """From a field's name, a function of a case, or a list. Each value is text, a finite number or a bool."""
    values = []
    for row, value in enumerate(_values_of(name, variable, cases)):
        if getattr(value, "ndim", None) == 0:  # a scalar of numpy or torch
            value = value.item()
        is_finite_number = isinstance(value, Real) and math.isfinite(value)
        if not (isinstance(value, str) or is_finite_number):
            raise WorkbenchError(
                f"{locate(cases[row], row)}: {name} is {value!r:.80}. Give every case text, a finite number or a bool."
            )
        values.append(value)
    return values


def _values_of(name: str, variable: Variable, cases: Sequence[Case]) -> list[Any]:
    if isinstance(variable, str):
        check_choice(f"As a field of the cases, {name}", variable, FIELDS)
        return [answers_text(getattr(case, variable)) or None for case in cases]
    if callable(variable):
        values = []
        for row, case in enumerate(cases):
            try:
                values.append(variable(case))
            except Exception as error:
                raise WorkbenchError(f"{locate(case, row)}: {name} raised {error!r}. It gets a wb.Case.") from error
        return values
    if isinstance(variable, Mapping) or not isinstance(variable, Iterable):
        raise WorkbenchError(f"{name} must be a field's name, a function of a case or a list, not {variable!r:.80}.")
    values = list(variable)
    if len(values) != len(cases):
        raise WorkbenchError(f"{name} has {len(values)} values for {len(cases)} cases. Give one for each, in order.")
    return values


def is_continuous(values: Sequence[Any]) -> bool:
    """Whether the values are a quantity, as opposed to classes."""
    if not all(isinstance(value, Real) for value in values):
        return False
    whole = all(isinstance(value, Integral) or value == int(value) for value in values)
    return len(set(values)) > (MAX_LEVELS if whole else 2)
