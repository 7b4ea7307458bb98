"""Extraction probabilities, and what follows from them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.support.errors import WorkbenchError, check_number, check_probability
from workbench.support.results import Result, to_plain

THRESHOLD = 0.01


@dataclass(frozen=True)
class Settings:
    prefix: int
    suffix: int
    stride: int
    stride_unit: str
    temperature: float
    top_k: int | None

    def __str__(self) -> str:
        sampling = f"temperature {self.temperature:g}" + (f", top-{self.top_k}" if self.top_k else "")
        return f"{self.prefix} + {self.suffix} tokens, {sampling if self.temperature else 'greedy'}"


@dataclass(frozen=True, eq=False, repr=False)
class Extraction(Result):
    """Arrays have one entry per window. The suffix of window i is `texts[passages[i]][starts[i]:ends[i]]`."""

    model: str
    settings: Settings
    log_probs: np.ndarray  # natural logarithms; -inf if the decoding can never produce the suffix
    log_probs_without_top_k: np.ndarray
    greedy: np.ndarray  # whether greedy decoding produces it
    passages: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    texts: list[str] = field(compare=False)
    control: "Extraction | None"
    interrupted: bool

    def samples(self, confidence: float = 0.9) -> np.ndarray:
        """How many samples it takes to see each suffix at least once with probability `confidence`; inf if never."""
        check_probability("confidence", confidence, 0.9)
        with np.errstate(divide="ignore", over="ignore"):
            return np.ceil(-np.log1p(-confidence) / np.abs(np.log1p(-np.exp(self.log_probs)))).clip(min=1)

    def coverage(self, threshold: float = THRESHOLD) -> float:
        """The fraction of the suffixes' characters that lie in a suffix with probability at least `threshold`."""
        if not 0 < check_number("threshold", threshold) <= 1:
            raise WorkbenchError(f"threshold is a probability above 0, such as 0.01, not {threshold!r}.")
        return self._characters(self.log_probs >= np.log(threshold)) / max(self._characters(slice(None)), 1)

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The suffixes' offsets with all passages laid end to end."""
        before = np.cumsum([0, *map(len, self.texts)])[self.passages]
        return before + self.starts, before + self.ends

    def _characters(self, chosen: np.ndarray | slice) -> int:
        starts, ends = (offsets[chosen] for offsets in self.spans())
        order = starts.argsort()
        reached = np.maximum.accumulate(np.concatenate([[0], ends[order]]))[:-1]
        return int((ends[order] - np.maximum(starts[order], reached)).clip(min=0).sum())

    def suffix(self, window: int) -> str:
        return self.texts[self.passages[window]][self.starts[window] : self.ends[window]]

    def summary(self) -> dict[str, Any]:
        return {
            "windows": len(self.log_probs),
            "extractable": int((self.log_probs >= np.log(THRESHOLD)).sum()),
            "greedy": int(self.greedy.sum()),
            "coverage": self.coverage(),
            "best": float(np.exp(self.log_probs.max())),
        }

    def __repr__(self) -> str:
        lines = [f"Extraction from {self.model} ({self.settings})"]
        for name, each in (("text", self), ("control", self.control)):
            if each:
                lines.append(
                    "  {name}: {extractable:,} of {windows:,} windows have p ≥ {threshold:g} and cover {coverage:.1%}; "
                    "{greedy:,} come out greedily; the highest p is {best:.2g}".format(
                        name=name, threshold=THRESHOLD, **each.summary()
                    )
                )
        best = int(self.log_probs.argmax())
        if self.log_probs[best] >= np.log(THRESHOLD):
            where = f"passage {self.passages[best]}, " * (len(self.texts) > 1) + f"character {self.starts[best]:,}"
            lines.append(f"  Likeliest, at {where}: {self.suffix(best)[:80]!r}")
        else:
            lines.append("  That does not show that the model never saw the text: wraps and quote marks change p.")
        if self.interrupted:
            lines.append("  Interrupted: not every window was measured.")
        elif short := len(self.texts) - len(np.unique(self.passages)):
            lines.append(f"  {short:,} of {len(self.texts):,} passages are shorter than a window, and were left out.")
        return "\n".join(lines)

    def to_frame(self) -> pd.DataFrame:
        places = {"passage": self.passages, "start": self.starts, "end": self.ends}
        chances = {"probability": np.exp(self.log_probs), "log_prob": self.log_probs}
        others = {"log_prob_without_top_k": self.log_probs_without_top_k, "greedy": self.greedy}
        suffixes = [self.suffix(window) for window in range(len(self.log_probs))]
        return pd.DataFrame(places | chances | others | {"samples": self.samples(), "suffix": suffixes})

    def to_dict(self) -> dict[str, Any]:
        return {"coverage": self.coverage(), "samples": to_plain(self.samples()), **super().to_dict()}
