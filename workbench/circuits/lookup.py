"""A unit's activation as a table: one entry for each value of a variable, or of a pair of them."""

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from workbench.inputs.variables import MAX_LEVELS, is_continuous

PRIOR = 0.5  # each entry is drawn toward the mean, as if by this many more cases
PAIR_COST = 0.1  # of R², which a pair of variables must gain over the best single one
_PAIRED = 8  # the best single variables, of which every pair is tried
_BINS = 6


class Coded(NamedTuple):
    name: str
    codes: np.ndarray  # [case], an index into `levels`
    levels: list[str]


def coded(name: str, values: Sequence[Any], known: Sequence[int]) -> Coded:
    """A quantity with many values is cut at the quantiles of the `known` rows."""
    if is_continuous(values) and len(set(values)) > MAX_LEVELS:
        edges = np.unique(np.quantile([values[row] for row in known], np.linspace(0, 1, _BINS + 1)[1:-1]))
        levels = [f"below {edges[0]:.3g}", *(f"from {edge:.3g}" for edge in edges)]
        return Coded(name, np.digitize(values, edges), levels)
    distinct = sorted(set(values), key=lambda value: (isinstance(value, str), value))
    numbers = {value: number for number, value in enumerate(distinct)}
    return Coded(name, np.array([numbers[value] for value in values]), list(map(str, distinct)))


def paired(one: Coded, other: Coded) -> Coded:
    both, codes = np.unique(np.stack([one.codes, other.codes], 1), axis=0, return_inverse=True)
    levels = [f"{one.levels[first]} and {other.levels[second]}" for first, second in both]
    return Coded(f"{one.name} with {other.name}", codes.ravel(), levels)


def _sums(codes: np.ndarray, values: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    sums = np.zeros((count, values.shape[1]))
    np.add.at(sums, codes, values)
    return sums, np.bincount(codes, minlength=count)[:, None]


def fit_table(variable: Coded, values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """[level, dimension], from some rows of [case, dimension]. A level that they lack gets their mean."""
    mean = values[rows].mean(0)
    sums, counts = _sums(variable.codes[rows], values[rows] - mean, len(variable.levels))
    return np.asarray(mean + sums / (counts + PRIOR))


def r_squared(predicted: np.ndarray, values: np.ndarray) -> float:
    spread = np.square(values - values.mean(0)).sum()
    return float(1 - np.square(values - predicted).sum() / spread) if spread else 0.0


def best_variable(
    variables: Sequence[Coded], values: np.ndarray, rows: np.ndarray, sets: np.ndarray
) -> tuple[float, Coded]:
    """The one, or the pair, whose table best predicts each related set of the rows from all the other sets."""
    centred = values[rows] - values[rows].mean(0)

    def merit(variable: Coded) -> float:
        codes = variable.codes[rows]
        within = np.unique(sets[rows] * len(variable.levels) + codes, return_inverse=True)[1]
        (sums, counts), (own, sizes) = _sums(codes, centred, len(variable.levels)), _sums(within, centred, len(rows))
        return r_squared((sums[codes] - own[within]) / (counts[codes] - sizes[within] + PRIOR), centred)

    singles = sorted(((merit(each), each) for each in variables), key=lambda entry: -entry[0])
    pairs = [paired(one, other) for (_, one), (_, other) in combinations(singles[:_PAIRED], 2)]
    return max([singles[0], *((merit(each) - PAIR_COST, each) for each in pairs)], key=lambda entry: entry[0])
