"""The pairs of cases on which a hypothesis is tested.

The *base* case is run with a variable from the *source* case. In half of the pairs the hypothesis then predicts that
the model's answer changes, and in the other half that it stays. So a swap that does nothing scores 50%.
"""

from collections.abc import Sequence
from itertools import combinations, permutations
from typing import NamedTuple

import numpy as np

from workbench import Case, WorkbenchError
from workbench.studies.hypotheses.hypothesis import Predictions, as_listed

MIN_PAIRS = 8
_CONTESTED = 4.0  # how much likelier a pair is drawn if a rival, or copying the source's answer, predicts otherwise
_COMPARED_CASES = 64


class Pair(NamedTuple):
    """Two rows of the cases, and the answer that is predicted."""

    base: int
    source: int
    target: str
    changes: bool  # whether the target differs from what the model says to the base


def draw_pairs(
    predictions: Predictions,
    rivals: Sequence[Predictions],
    said: list[str],
    rows: Sequence[int],
    count: int,
    rng: np.random.Generator,
) -> list[Pair]:
    """Up to `count` pairs of the rows. Those that change and those that stay take turns."""
    by_kind: dict[bool, dict[Pair, float]] = {True: {}, False: {}}  # each pair with its weight
    for base, source in permutations(rows, 2):
        target = predictions.answer(base, source)
        others = [rival.answer(base, source) for rival in rivals]
        others.append(as_listed(predictions.cases[base], said[source]))
        pair = Pair(base, source, target, changes=target != said[base])
        by_kind[pair.changes][pair] = _CONTESTED if set(others) != {target} else 1.0

    half = min(count // 2, *map(len, by_kind.values()))
    if not half:
        return []
    drawn = []
    for weighted in by_kind.values():
        pairs, weights = list(weighted), np.array(list(weighted.values()))
        drawn.append([pairs[place] for place in rng.choice(len(pairs), half, replace=False, p=weights / weights.sum())])
    return [pair for two in zip(*drawn, strict=True) for pair in two]


def as_case(base: Case, target: str) -> Case:
    """The base case with the target as its right answer, so that its margin says whether the model gives that."""
    if target == base.rights[0]:
        return base
    others = [answer for answer in base.rights + base.wrongs if answer != target]
    return Case(base.prompt, target, others, verbatim=base.verbatim, source=base.source)


def check_distinct(all_predictions: Sequence[Predictions], rows: Sequence[int]) -> None:
    """Each hypothesis must make use of its variable, and no two may predict the same for every swap."""
    tables = {}
    for predictions in all_predictions:
        sources = rows[:: max(len(rows) // _COMPARED_CASES, 1)]
        table = [[predictions.answer(base, source) for source in [base, *sources]] for base in rows]
        if all(len(set(answers)) == 1 for answers in table):
            raise WorkbenchError(
                f"{predictions.name!r} gives the same answer whatever its variable is. Make its answer depend on its "
                "second argument, or add cases in which the variable has a value that changes the answer."
            )
        tables[predictions.name] = table
    for one, other in combinations(all_predictions, 2):
        if tables[one.name] == tables[other.name]:
            raise WorkbenchError(
                f"These cases cannot tell {one.name!r} from {other.name!r}, as the two predict the same for every case "
                f"and every swap. Add cases in which the first variable is {one.variables[0]!r:.40} and the second is "
                f"not {other.variables[0]!r:.40}, or leave one of the two out."
            )
