"""What an independence test found, and what that does and does not show."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.lineage.statistics import bonferroni
from workbench.support.results import Result

_KINDS = {
    "weights": "exact, up to Student's t for the tail",
    "activations": "exact, up to Student's t for the tail",
    "robust": "not exact: it is only empirically a p-value",
    "permutation": "exact",
}
CANNOT_RUN = "a model cannot run."
NO_PROOF = (
    "A large p-value does not prove independence. These tests miss distillation into a fresh model, a copy whose "
    "MLPs were retrained, and shared training data."
)


@dataclass(frozen=True, eq=False)
class Finding:
    """One test's outcome. Tables are [block of a, block of b]."""

    log10_p: float
    exact: bool
    blocks: np.ndarray | None = field(default=None, repr=False)  # log10 p, corrected for all pairs; NaN if untested
    similarity: np.ndarray | None = field(default=None, repr=False)  # the mean |cosine| from `matching.screen`


def deciding_test(tests: dict[str, Finding], tries: int, alpha: float) -> str:
    """The test to report: the strongest exact one that is significant, or else the strongest."""
    significant = [name for name, found in tests.items() if bonferroni(found.log10_p, tries) <= math.log10(alpha)]
    return min([name for name in significant if tests[name].exact] or tests, key=lambda name: tests[name].log10_p)


@dataclass(frozen=True, eq=False, repr=False)
class Independence(Result):
    """A small `log10_p` is evidence that two models share their initialisation, as a fine-tuned copy does."""

    _derived = ("related", "exact")
    names: tuple[str, str]
    log10_p: float  # the deciding test's, corrected for the number of tests
    alpha: float
    test: str  # the name of the deciding test
    tests: dict[str, Finding]
    skipped: dict[str, str]  # maps each skipped test to the reason
    matches: list[tuple[int, int]]  # (block of a, block of b)
    kept: list[list[int | None]]  # if widths differ: [match][narrower model's neuron], its index in the wider model
    widths: tuple[int, int]  # neurons in a block

    @property
    def related(self) -> bool:
        return self.log10_p <= math.log10(self.alpha)

    @property
    def exact(self) -> bool:
        return self.tests[self.test].exact

    def __repr__(self) -> str:
        verdict = "are related" if self.related else "show no sign of being related"
        lines = [f"{self.names[0]} and {self.names[1]} {verdict}: log10 p = {self.log10_p:z.1f}, level {self.alpha:g}"]
        lines += [
            f"  {name} test: log10 p = {found.log10_p:z.1f} ({_KINDS[name]})" for name, found in self.tests.items()
        ]
        lines += [f"  {name} test: not run, as {reason}" for name, reason in self.skipped.items()]
        if self.matches:
            lines.append("  Matching blocks: " + ", ".join(f"{a}–{b}" for a, b in self.matches))
        if self.kept:
            lines.append(f"  .kept says which {min(self.widths):,} of {max(self.widths):,} neurons each one has kept.")
        shown = "This is evidence of a shared origin, or a shared seed. It does not show which model came first."
        return "\n".join([*lines, "  " + (shown if self.related else NO_PROOF)])

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair of blocks that was tested. The permutation test has one row, without blocks."""
        rows: list[tuple[Any, ...]] = []
        for name, found in self.tests.items():
            if found.blocks is None:
                rows.append((name, None, None, found.log10_p, False))
            else:
                for a, b in np.argwhere(~np.isnan(found.blocks)).tolist():
                    rows.append((name, a, b, found.blocks[a, b], name == self.test and (a, b) in self.matches))
        frame = pd.DataFrame(rows, columns=["test", "block_a", "block_b", "log10_p", "match"])
        return frame.astype({"block_a": "Int64", "block_b": "Int64"})


def swapped(result: Independence) -> Independence:
    """The same result with a and b exchanged."""
    tests = {}
    for name, found in result.tests.items():
        blocks, similarity = (None if table is None else table.T for table in (found.blocks, found.similarity))
        tests[name] = replace(found, blocks=blocks, similarity=similarity)
    order = sorted(range(len(result.matches)), key=lambda index: result.matches[index][::-1])
    matches, kept = [result.matches[i][::-1] for i in order], [result.kept[i] for i in order if result.kept]
    return replace(
        result, names=result.names[::-1], widths=result.widths[::-1], tests=tests, matches=matches, kept=kept
    )
