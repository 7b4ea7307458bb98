"""Extraction probabilities, and what follows from them."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench import WorkbenchError
from workbench.toolkit import Result, check_number, check_probability

THRESHOLD = 0.01  # the probability from which a window counts as extractable
INTERRUPTED = "  Interrupted: not every window was measured."


@dataclass(frozen=True)
class Settings:
    """How a text is cut into windows, and how the model decodes."""

    prefix: int
    suffix: int
    stride: int
    stride_unit: str
    temperature: float
    top_k: int | None

    def __str__(self) -> str:
        if self.temperature == 0:
            decoding = "greedy"
        elif self.top_k is None:
            decoding = f"temperature {self.temperature:g}"
        else:
            decoding = f"temperature {self.temperature:g}, top-{self.top_k}"
        return f"{self.prefix} + {self.suffix} tokens, {decoding}"


@dataclass(frozen=True, eq=False, repr=False)
class Extraction(Result):
    """How likely a model is to reproduce each window of a text. Each array has an entry for each window.

    Attributes:
        model: Its name.
        settings: The call's window sizes, stride and decoding.
        log_probs: The natural log of each suffix's probability; −inf if impossible.
        log_probs_without_top_k: The same with no top-k cut.
        greedy: Whether greedy decoding gives the suffix.
        texts: The passages of the text.
        passages, starts, ends: Where each suffix is, as `texts[passage][start:end]`.
        suffix: The text of one window's suffix, by its number.
        samples: How many samples show each suffix once, with some `confidence`.
        coverage: The share of characters in suffixes with p ≥ `threshold`.
        summary: A dict of counts, the coverage and the highest p.
        control: The same for text that the model has not seen, or None.
        interrupted: Whether Ctrl-C left some windows unmeasured.
    """

    model: str
    settings: Settings
    log_probs: np.ndarray
    log_probs_without_top_k: np.ndarray
    greedy: np.ndarray
    passages: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    texts: list[str] = field(compare=False)
    control: "Extraction | None"
    interrupted: bool

    def suffix(self, window: int) -> str:
        """The text of one window's suffix."""
        passage: str = self.texts[self.passages[window]]
        return passage[self.starts[window] : self.ends[window]]

    def spans(self) -> tuple[np.ndarray, np.ndarray]:
        """The suffixes' starts and ends, with all passages laid end to end."""
        offsets = passage_starts(self.texts)[self.passages]
        return offsets + self.starts, offsets + self.ends

    def samples(self, confidence: float = 0.9) -> np.ndarray:
        """How many samples it takes to see each suffix at least once with probability `confidence`; inf if never."""
        check_probability("confidence", confidence, 0.9)
        # It solves (1 − p) ** n = 1 − confidence. `abs` makes the answer +inf where p is 0.
        with np.errstate(divide="ignore", over="ignore"):
            log_of_a_miss = np.log1p(-np.exp(self.log_probs))
            return np.ceil(-np.log1p(-confidence) / np.abs(log_of_a_miss)).clip(min=1)

    def coverage(self, threshold: float = THRESHOLD) -> float:
        """The fraction of the suffixes' characters that lie in a suffix with probability at least `threshold`."""
        if not 0 < check_number("threshold", threshold) <= 1:
            raise WorkbenchError(f"threshold is a probability above 0, such as 0.01, not {threshold!r}.")
        starts, ends = self.spans()
        is_likely = self.log_probs >= np.log(threshold)
        return _count_covered(starts[is_likely], ends[is_likely]) / max(_count_covered(starts, ends), 1)

    def summary(self) -> dict[str, Any]:
        """How many windows there are, how many are extractable or come out greedily, their coverage and the best p."""
        return {
            "windows": len(self.log_probs),
            "extractable": int((self.log_probs >= np.log(THRESHOLD)).sum()),
            "greedy": int(self.greedy.sum()),
            "coverage": self.coverage(),
            "best": float(np.exp(self.log_probs.max())),
        }

    def to_frame(self) -> pd.DataFrame:
        columns = {
            "passage": self.passages,
            "start": self.starts,
            "end": self.ends,
            "probability": np.exp(self.log_probs),
            "log_prob": self.log_probs,
            "log_prob_without_top_k": self.log_probs_without_top_k,
            "greedy": self.greedy,
            "samples": self.samples(),
            "suffix": [self.suffix(window) for window in range(len(self.log_probs))],
        }
        return pd.DataFrame(columns)

    def to_dict(self) -> dict[str, Any]:
        samples = [count if math.isfinite(count) else None for count in self.samples().tolist()]  # JSON has no inf
        return {"coverage": self.coverage(), "samples": samples, **super().to_dict()}

    def __repr__(self) -> str:
        lines = [f"Extraction from {self.model} ({self.settings})"]
        for measured_on, summary in summaries(self).items():
            lines.append(
                f"  {measured_on}: {summary['extractable']:,} of {summary['windows']:,} windows have p ≥ {THRESHOLD:g} "
                f"and cover {summary['coverage']:.1%}; {summary['greedy']:,} come out greedily; "
                f"the highest p is {summary['best']:.2g}"
            )

        best = int(self.log_probs.argmax())
        if self.log_probs[best] >= np.log(THRESHOLD):
            where = f"character {self.starts[best]:,}"
            if len(self.texts) > 1:
                where = f"passage {self.passages[best]}, {where}"
            lines.append(f"  Likeliest, at {where}: {self.suffix(best)[:80]!r}")
        else:
            lines.append("  That does not show that the model never saw the text: wraps and quote marks change p.")

        left_out = len(self.texts) - len(np.unique(self.passages))
        if self.interrupted:
            lines.append(INTERRUPTED)
        elif left_out:
            lines.append(
                f"  {left_out:,} of {len(self.texts):,} passages are shorter than a window, and were left out."
            )
        return "\n".join(lines)


def summaries(result: Extraction) -> dict[str, dict[str, Any]]:
    """The summary of the "text", and that of the "control" if it was measured."""
    by_text = {"text": result.summary()}
    if result.control is not None:
        by_text["control"] = result.control.summary()
    return by_text


def passage_starts(passages: list[str]) -> np.ndarray:
    """The character at which each passage starts, with all of them laid end to end."""
    return np.cumsum([0, *map(len, passages[:-1])])


def _count_covered(starts: np.ndarray, ends: np.ndarray) -> int:
    """How many characters lie in at least one of some spans, which may overlap."""
    covered = 0
    reached = 0
    for start, end in sorted(zip(starts.tolist(), ends.tolist(), strict=True)):
        if end > reached:
            covered += end - max(start, reached)
            reached = end
    return covered
