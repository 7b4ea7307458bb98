"""`wb.kinship`: every pair among many models, and the groups that they form."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components

from workbench import WorkbenchError
from workbench.studies.lineage.independence import pair_tester
from workbench.studies.lineage.report import CANNOT_RUN, NO_PROOF, Independence, swapped
from workbench.studies.lineage.sources import ComparedModel
from workbench.toolkit import ListResult, ModelSource, Text, by_name, did_you_mean, progress, table


@dataclass(frozen=True, eq=False, repr=False)
class Kinship(ListResult[Independence]):
    """Which of many models are related. `result[a, b]` is the `Independence` of a pair, and iterating gives every pair.

    Attributes:
        names: Those of the models.
        alpha: The level for all pairs together, which is divided among them.
        pairs: The `Independence` of each pair that was tested.
        log10_p: [model, model], each pair's own. NaN where none was tested.
        groups: Lists of names that a chain of related pairs connects.
        obstacles: Why some pairs had only the weight test.
        interrupted: Whether Ctrl-C left some pairs untested.
    """

    _derived = ("groups", "log10_p", "interrupted")
    _items = "pairs"
    names: list[str]
    alpha: float
    pairs: list[Independence]

    def __contains__(self, key: object) -> bool:
        return any(key in (pair, pair.names, pair.names[::-1]) for pair in self.pairs)

    def __getitem__(self, names: tuple[str, str]) -> Independence:
        for pair in self.pairs:
            if names == pair.names:
                return pair
            if names == pair.names[::-1]:
                return swapped(pair)
        unknown = [name for name in names if name not in self.names]
        hint = did_you_mean(str(unknown[0]), self.names) if unknown else ""
        raise WorkbenchError(f"The pair {names!r} was not tested. Give two of .names.{hint}")

    @property
    def interrupted(self) -> bool:
        return len(self.pairs) < math.comb(len(self.names), 2)

    @property
    def obstacles(self) -> list[str]:
        reasons = []
        for pair in self.pairs:
            reasons += [reason for reason in pair.skipped.values() if reason.startswith(CANNOT_RUN)]
        return list(dict.fromkeys(reasons))

    @property
    def log10_p(self) -> np.ndarray:
        by_pair = np.full((len(self.names), len(self.names)), np.nan)
        for pair in self.pairs:
            a, b = map(self.names.index, pair.names)
            by_pair[a, b] = by_pair[b, a] = pair.log10_p
        return by_pair

    @property
    def groups(self) -> list[list[str]]:
        are_related = self.log10_p <= math.log10(self.pairs[0].alpha)
        count, group_numbers = connected_components(are_related, directed=False)
        groups: list[list[str]] = [[] for _ in range(count)]
        for name, number in zip(self.names, group_numbers, strict=True):
            groups[number].append(name)
        return groups

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for pair in self.pairs:
            rows.append((*pair.names, pair.log10_p, pair.related, pair.test, pair.exact, ", ".join(pair.tests)))
        return pd.DataFrame(rows, columns=["a", "b", "log10_p", "related", "test", "exact", "tests_run"])

    def __repr__(self) -> str:
        frame = self.to_frame()
        related = frame[frame["related"]].drop(columns=["related", "tests_run"]).round(1)
        lines = [f"{len(related)} of {len(frame)} pairs are related, at level {self.alpha:g} for all pairs together"]
        if self.interrupted:
            lines.append("  Interrupted: some pairs were not tested.")
        for reason in self.obstacles:
            lines.append(f"  Some pairs had only the weight test, as {reason}")
        for number, group in enumerate(self.groups, 1):
            lines.append(f"  Group {number}: {', '.join(group)}")
        if len(related):
            lines.append(table(related))
        lines.append(f"  {NO_PROOF}")
        return "\n".join(lines)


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
    """Runs `wb.independence` on every pair in a list or dict of models, hub ids or folders. It returns each pair's
    result, and the groups of related models.

    `alpha` is the chance of any false link, so it is divided among the pairs. Each model runs at most once,
    and only one checkpoint is in memory at a time. Ctrl-C returns the pairs that are done.
    """
    sources = by_name(models, 2)
    results: list[Independence] = []
    with pair_tester(tests, blocks, text, alpha, sampled_neurons, seed) as tester:
        compared = [ComparedModel(source, name) for name, source in sources.items()]
        pairs = list(combinations(compared, 2))
        tester.alpha /= len(pairs)
        for a, b in pairs:
            tester.plan(a, b)  # so that a refusal comes before any work
        with suppress(KeyboardInterrupt), progress("Testing pairs of models", len(pairs), "pair") as bar:
            for a, b in pairs:
                results.append(tester.test_pair(a, b))
                bar.update()
    if not results:
        raise KeyboardInterrupt
    return Kinship(names=list(sources), alpha=float(alpha), pairs=results)
