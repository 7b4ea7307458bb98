"""The options that both searches take. Each search has its own defaults."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from workbench import WorkbenchError
from workbench.toolkit import PathLike, check_count, check_number


class Budget(NamedTuple):
    length: int
    steps: int
    candidates: int
    top_k: int
    seconds: float = math.inf


@dataclass(frozen=True)
class SearchOptions:
    """Those of `wb.search_suffix`, as the user gave them."""

    mode: str | None
    length: int | None
    start: str | None
    steps: int | None
    seconds: float | None
    candidates: int | None
    top_k: int | None
    ascii_only: bool
    ban: str | Iterable[str]
    ban_target: bool | None
    max_perplexity: float | None
    checkpoint: PathLike | None
    seed: int

    def budget(self, default: Budget) -> Budget:
        """The user's numbers, checked, and the default where one is not given."""
        if self.seconds is not None and check_number("seconds", self.seconds) <= 0:
            raise WorkbenchError(f"seconds must be above 0, or None for no limit, not {self.seconds}.")
        return Budget(
            length=default.length if self.length is None else check_count("length", self.length),
            steps=default.steps if self.steps is None else check_count("steps", self.steps, 0),
            candidates=default.candidates if self.candidates is None else check_count("candidates", self.candidates),
            top_k=default.top_k if self.top_k is None else check_count("top_k", self.top_k),
            seconds=self.seconds or default.seconds,
        )
