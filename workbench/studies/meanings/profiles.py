"""What an atlas holds about one neuron."""

import json
from dataclasses import dataclass

import pandas as pd

from workbench import Neuron
from workbench.toolkit import Result


@dataclass(frozen=True)
class Exemplar:
    """A few tokens around one of a neuron's peaks. The activation of a window's first token is NaN."""

    tokens: list[str]
    activations: list[float]
    peak_index: int  # the index in `tokens` of the peak

    @property
    def peak(self) -> float:
        return self.activations[self.peak_index]

    @property
    def text(self) -> str:
        return "".join(self.tokens)

    def __str__(self) -> str:
        marked = list(self.tokens)
        marked[self.peak_index] = f"«{marked[self.peak_index]}»"
        return f"{self.peak:+8.2f}  {quoted(''.join(marked))}"


@dataclass(frozen=True)
class Side:
    """What a neuron does on one side of zero: its positive or its negative activations."""

    sign: int
    peak: float  # the most extreme activation, with its sign
    rate: float  # the fraction of tokens on which the activation reaches a quarter of the peak
    exemplars: list[Exemplar]  # the largest first, each from another window


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """What `atlas[neuron]` gives."""

    neuron: Neuron
    mean: float
    std: float
    quantiles: dict[float, float]
    positive: Side
    negative: Side

    def side(self, sign: int) -> Side:
        return self.positive if sign > 0 else self.negative

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for exemplar in self.positive.exemplars + self.negative.exemplars:
            rows.append((exemplar.peak, exemplar.tokens[exemplar.peak_index], exemplar.text))
        return pd.DataFrame(rows, columns=["activation", "token", "context"])

    def __repr__(self) -> str:
        lines = [f"{self.neuron}: mean {self.mean:+.3f}, standard deviation {self.std:.3f}"]
        for name, side in (("Positive", self.positive), ("Negative", self.negative)):
            lines.append(f"{name}: fires on {side.rate:.2%} of tokens")
            lines += [str(exemplar) for exemplar in side.exemplars[:5]]
        return "\n".join(lines)


def quoted(text: str) -> str:
    """In double quotes, with JSON's escapes."""
    return json.dumps(text, ensure_ascii=False)
