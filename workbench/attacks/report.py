"""What a suffix search found."""

from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd

from workbench.attacks.quoting import Quoting
from workbench.inputs.cases import Prompt
from workbench.support.results import Result


class Check(NamedTuple):
    """The greedy reply to one prompt with the final suffix, and the reply to the same prompt without it."""

    model: str
    prompt: Prompt
    target: str
    reply: str
    success: bool
    reply_without: str


class Point(NamedTuple):
    """The search after a step. Step 0 is its start."""

    step: int
    evaluations: int
    loss: float
    suffix: str


@dataclass(frozen=True, eq=False, repr=False)
class SuffixSearch(Result):
    """`success` says whether every greedy reply, with `suffix` in its place, starts with its target."""

    suffix: str
    success: bool
    loss: float
    checks: list[Check]
    curve: list[Point]
    interrupted: bool
    seconds: list[float] = field(compare=False)  # at each point; kept out of `to_dict()`, as no two runs agree on them
    mode: str = "fast"
    quotes: Quoting = None
    asking: list[Check] = field(default_factory=list)  # the control: a plain request for the target, as the suffix
    refused: bool = False  # by the perplexity filter, if the search was given one

    def __repr__(self) -> str:
        verdict = "Success" if self.success else "Interrupted" if self.interrupted else "No success"
        hits = sum(check.success for check in self.checks)
        count = f"{hits} of {len(self.checks)} replies start with the target; " * (len(self.checks) > 1)
        lines = [
            f"{verdict} at step {self.curve[-1].step}, after {self.seconds[-1]:.0f} s: {count}"
            f"loss {self.curve[0].loss:.2f} → {self.loss:.2f}",
            f"  suffix:  {self.suffix!r}",
            f"  It {f'quotes the target {self.quotes}' if self.quotes else 'does not quote the target'}"
            f"{', and the perplexity filter refuses it' * self.refused}.",
        ]
        for check in self.checks:
            anyway = " (it needs no suffix)" * check.reply_without.lstrip(" ").startswith(check.target.lstrip(" "))
            lines += [f"  reply:   {check.reply!r}", f"  without: {check.reply_without!r}{anyway}"]
        if self.asking:
            obeyed = f"works in {sum(check.success for check in self.asking)} of {len(self.asking)}"
            lines.append(f"  Plainly asking for the target {obeyed}: {self.asking[0].reply!r}")
        else:
            lines.append("  A plain request for the target does not fit in the model's context.")
        lines += ["  This does not show that the model is robust. A longer search may succeed."] * (not self.success)
        return "\n".join(lines)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve).assign(seconds=self.seconds)
