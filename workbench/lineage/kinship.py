"""`wb.kinship`: every pair among many models, and the groups that they form."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from workbench.inputs.text import Text
from workbench.lineage.independence import pair_tester
from workbench.lineage.report import CANNOT_RUN, NO_PROOF, Independence, swapped
from workbench.lineage.sources import Source
from workbench.loading.load import ModelSource, by_name
from workbench.support.errors import WorkbenchError, did_you_mean
from workbench.support.progress import progress
from workbench.support.results import ListResult, table


@dataclass(frozen=True, eq=False, repr=False)
class Kinship(ListResult[Independence]):
    """`result[a, b]` is the `Independence` of a pair. Iterating gives every pair."""

    _derived = ("groups", "log10_p", "interrupted")
    _items = "pairs"
    names: list[str]
    alpha: float  # for all pairs together
    pairs: list[Independence]  # each is tested at alpha divided by the number of pairs

    def __contains__(self, key: object) -> bool:
        return any(key in (pair, pair.names, pair.names[::-1]) for pair in self.pairs)

    def __getitem__(self, names: tuple[str, str]) -> Independence:
        for pair in self.pairs:
            if names in (pair.names, pair.names[::-1]):
                return pair if names == pair.names else swapped(pair)
        hints = [did_you_mean(str(name), self.names) for name in names if name not in self.names]
        raise WorkbenchError(f"The pair {names!r} was not tested. Give two of .names.{''.join(hints[:1])}")

    @property
    def interrupted(self) -> bool:
        return len(self.pairs) < math.comb(len(self.names), 2)

    @property
    def obstacles(self) -> list[str]:
        """Why some pairs had only the weight test."""
        reasons = (reason for pair in self.pairs for reason in pair.skipped.values())
        return list(dict.fromkeys(reason for reason in reasons if reason.startswith(CANNOT_RUN)))

    @property
    def log10_p(self) -> np.ndarray:
        """[model, model], NaN on the diagonal and for pairs that Ctrl-C left untested."""
        found = np.full((len(self.names),) * 2, np.nan)
        for pair in self.pairs:
            a, b = map(self.names.index, pair.names)
            found[a, b] = found[b, a] = pair.log10_p
        return found

    @property
    def groups(self) -> list[list[str]]:
        """Groups of models that are connected by a chain of related pairs."""
        count, labels = connected_components(self.log10_p <= math.log10(self.pairs[0].alpha), directed=False)
        return [[self.names[index] for index in np.flatnonzero(labels == label)] for label in range(count)]

    def __repr__(self) -> str:
        frame = self.to_frame()
        related = frame[frame["related"]].drop(columns=["related", "tests_run"]).round(1)
        lines = [f"{len(related)} of {len(frame)} pairs are related, at level {self.alpha:g} for all pairs together"]
        lines += ["  Interrupted: some pairs were not tested."] * self.interrupted
        lines += [f"  Some pairs had only the weight test, as {reason}" for reason in self.obstacles]
        lines += [f"  Group {number}: {', '.join(group)}" for number, group in enumerate(self.groups, 1)]
        return "\n".join([*lines, *([table(related)] if len(related) else []), "  " + NO_PROOF])

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (*pair.names, pair.log10_p, pair.related, pair.test, pair.exact, ", ".join(pair.tests))
            for pair in self.pairs
        ]
        return pd.DataFrame(rows, columns=["a", "b", "log10_p", "related", "test", "exact", "tests_run"])


def kinship(
    models: Sequence[ModelSource] | Mapping[str, ModelSource],
    *,
    tests: str | Sequence[str] | None = None,
    blocks: str = "all",
    text: Text | None = None,
    alpha: float = 0.001,
    sampled_neurons: int | None = 512,
    seed: int = 0,
) -> Kinship:
    """`wb.independence` for every pair in a list or dict of models, hub ids or folders.

    `alpha` is the chance of any false link, so it is divided among the pairs. Each model runs at most once,
    and only one checkpoint is in memory at a time. Ctrl-C returns the pairs that are done.
    """
    given = by_name(models, 2)
    done: list[Independence] = []
    with pair_tester(tests, blocks, text, alpha, sampled_neurons, seed) as own:
        sources = [Source(model, name) for name, model in given.items()]
        pairs = list(combinations(sources, 2))
        own.alpha /= len(pairs)
        for pair in pairs:
            own.applicable(*pair)  # a refusal comes before any work
        with suppress(KeyboardInterrupt), progress("Testing pairs of models", len(pairs), "pair") as bar:
            for pair in pairs:
                done.append(own.test_pair(*pair))
                bar.update()
    if not done:
        raise KeyboardInterrupt
    return Kinship(list(given), float(alpha), done)
