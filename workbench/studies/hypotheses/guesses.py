"""Simple hypotheses, for a user who gives none.

Each candidate is a variable that is read off the cases. Its answer is the one that the model gives most often, among
the search cases with that value. Where prompts name their own answers, "the one named first" counts as one answer.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

from workbench import Case, WorkbenchError
from workbench.studies.hypotheses.hypothesis import Predictions, as_listed
from workbench.toolkit import prompt_text

MAX_GUESSES = 3
_MAX_COLUMNS = 12  # of the cases' values; pairs of them are tried too
_MIN_CASES_PER_VALUE = 2  # on average; a table of values that never come again predicts nothing


def guess_hypotheses(cases: list[Case], said: list[str], search: Sequence[int]) -> list[Predictions]:
    """The few that best predict what the model says to the search cases. No two of them predict the same."""
    in_order = [_answers_in_order(case) for case in cases]
    are_named = all(in_order) and len(set(map(len, in_order))) == 1

    def to_role(row: int, answer: str) -> Any:
        return in_order[row].index(answer) + 1 if are_named else answer

    def to_answer(row: int, role: Any) -> str:
        return in_order[row][role - 1] if are_named else str(role)

    name = "the right answer's position" if are_named else "the right answer"
    guesses = [Predictions(name, cases, [to_role(row, case.rights[0]) for row, case in enumerate(cases)], to_answer)]
    roles = {row: to_role(row, said[row]) for row in search}
    for name, variables in _candidates(cases):
        table = _commonest_roles(variables, roles)
        if len(set(table.values())) > 1 and len(table) * _MIN_CASES_PER_VALUE <= len(search):
            guesses.append(Predictions(name, cases, variables, _Lookup(table, to_answer)))

    distinct: dict[tuple[str, ...], Predictions] = {}
    for guess in guesses:
        if guess.codes.any():
            distinct.setdefault(tuple(guess.own_answers(search)), guess)
    if not distinct:
        raise WorkbenchError("No simple variable of these cases bears on their answers. Add cases with other answers.")

    def count_hits(answers: tuple[str, ...]) -> int:
        return sum(answer == said[row] for answer, row in zip(answers, search, strict=True))

    return [distinct[answers] for answers in sorted(distinct, key=count_hits, reverse=True)[:MAX_GUESSES]]


class _Lookup:
    """A rule that reads a table. A value that the table lacks gets its commonest entry."""

    def __init__(self, table: dict[str, Any], to_answer: Any) -> None:
        self._table = table
        self._usual = Counter(table.values()).most_common(1)[0][0]
        self._to_answer = to_answer

    def __call__(self, row: int, variable: Any) -> str:
        return str(self._to_answer(row, self._table.get(repr(variable), self._usual)))


def _commonest_roles(variables: list[Any], roles: dict[int, Any]) -> dict[str, Any]:
    counts: dict[str, Counter[Any]] = defaultdict(Counter)
    for row, role in roles.items():
        counts[repr(variables[row])][role] += 1
    return {value: by_role.most_common(1)[0][0] for value, by_role in counts.items()}


def _answers_in_order(case: Case) -> list[str]:
    """As the prompt first names them. It is empty unless the prompt names them all."""
    text = prompt_text(case.prompt)
    starts = {}
    for answer in [case.rights[0], *case.wrongs]:
        match = re.search(rf"(?<!\w){re.escape(answer.strip())}(?!\w)", text)
        if match is None:
            return []
        starts[as_listed(case, answer)] = match.start()
    return sorted(starts, key=starts.__getitem__)


def _candidates(cases: list[Case]) -> Iterator[tuple[str, list[Any]]]:
    """Each value that all the cases have, and comparisons of two."""
    all_values = [case.values or {} for case in cases]
    names = [name for name in all_values[0] if all(name in values for values in all_values)][:_MAX_COLUMNS]
    columns = {name: [str(values[name]) for values in all_values] for name in names}
    for name, column in columns.items():
        yield f"the value of {name}", column
    for one, other in combinations(names, 2):
        both = list(zip(columns[one], columns[other], strict=True))
        yield f"whether {one} equals {other}", [a == b for a, b in both]
        if all(re.fullmatch(r"-?\d+(\.\d+)?", text) for pair in both for text in pair):
            yield f"whether {one} is greater than {other}", [float(a) > float(b) for a, b in both]
        yield f"whether {one} is longer than {other}", [len(a) > len(b) for a, b in both]
