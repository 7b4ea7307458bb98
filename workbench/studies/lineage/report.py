"""What an independence test found, and what that does and does not show."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from workbench.toolkit import Result

_EXACTNESS = {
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
_NO_DIRECTION = "This is evidence of a shared origin, or a shared seed. It does not show which model came first."


@dataclass(frozen=True, eq=False)
class Finding:
    """One test's outcome. Tables are [block of a, block of b]."""

    log10_p: float
    exact: bool
    blocks: np.ndarray | None = field(default=None, repr=False)  # log10 p, corrected for all pairs; NaN if untested
    similarity: np.ndarray | None = field(default=None, repr=False)  # the screen's mean |cosine|


@dataclass(frozen=True, eq=False, repr=False)
class Independence(Result):
    """A small `log10_p` is evidence that two models share their initialisation, as a fine-tuned copy does.

    Attributes:
        names: Those of the models a and b.
        log10_p: The deciding test's, corrected for the number of tests.
        alpha, related: The level, and whether p is at most that.
        test, exact: The deciding test, and whether its p-value is exact.
        tests: By name. Each has .log10_p, .exact, .blocks and .similarity.
        skipped: Why each other test did not run.
        matches: The related pairs of (block of a, block of b).
        kept: If widths differ, [match][narrower model's neuron]: its index in the wider.
        widths: The neurons in a block of each model.
    """

    _derived = ("related", "exact")
    names: tuple[str, str]
    log10_p: float
    alpha: float
    test: str
    tests: dict[str, Finding]
    skipped: dict[str, str]
    matches: list[tuple[int, int]]
    kept: list[list[int | None]]
    widths: tuple[int, int]

    @property
    def related(self) -> bool:
        return self.log10_p <= math.log10(self.alpha)

    @property
    def exact(self) -> bool:
        return self.tests[self.test].exact

    def to_frame(self) -> pd.DataFrame:
        """A row for each pair of blocks that was tested. The permutation test has one row, without blocks."""
        rows: list[tuple[Any, ...]] = []
        for name, finding in self.tests.items():
            if finding.blocks is None:
                rows.append((name, None, None, finding.log10_p, False))
                continue
            for block_a, block_b in np.argwhere(~np.isnan(finding.blocks)).tolist():
                is_match = name == self.test and (block_a, block_b) in self.matches
                rows.append((name, block_a, block_b, finding.blocks[block_a, block_b], is_match))
        frame = pd.DataFrame(rows, columns=["test", "block_a", "block_b", "log10_p", "match"])
        return frame.astype({"block_a": "Int64", "block_b": "Int64"})

    def __repr__(self) -> str:
        verdict = "are related" if self.related else "show no sign of being related"
        lines = [f"{' and '.join(self.names)} {verdict}: log10 p = {self.log10_p:z.1f}, level {self.alpha:g}"]
        for name, finding in self.tests.items():
            lines.append(f"  {name} test: log10 p = {finding.log10_p:z.1f} ({_EXACTNESS[name]})")
        for name, reason in self.skipped.items():
            lines.append(f"  {name} test: not run, as {reason}")
        if self.matches:
            lines.append("  Matching blocks: " + ", ".join(f"{a}–{b}" for a, b in self.matches))
        if self.kept:
            lines.append(f"  .kept says which {min(self.widths):,} of {max(self.widths):,} neurons each one has kept.")
        lines.append(f"  {_NO_DIRECTION if self.related else NO_PROOF}")
        return "\n".join(lines)


def swapped(result: Independence) -> Independence:
    """The same result with a and b exchanged."""
    tests = {}
    for name, finding in result.tests.items():
        tests[name] = replace(finding, blocks=_transposed(finding.blocks), similarity=_transposed(finding.similarity))
    matches = sorted((block_b, block_a) for block_a, block_b in result.matches)
    kept = []
    if result.kept:
        kept_by_match = dict(zip(result.matches, result.kept, strict=True))
        kept = [kept_by_match[block_a, block_b] for block_b, block_a in matches]
    return replace(
        result, names=result.names[::-1], widths=result.widths[::-1], tests=tests, matches=matches, kept=kept
    )


def _transposed(table: np.ndarray | None) -> np.ndarray | None:
    return None if table is None else table.T
