"""What a suffix search found."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.studies.attacks.quoting import Quoting
from workbench.toolkit import Prompt, Result

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 24  # in the curve beside the progress bar


class ReplyCheck(NamedTuple):
    """The greedy reply to one prompt with a suffix, and the reply to the same prompt without it."""

    model: str
    prompt: Prompt
    target: str
    reply: str
    success: bool
    reply_without: str


class SearchPoint(NamedTuple):
    """The search after a step. Step 0 is its start."""

    step: int
    evaluations: int
    loss: float
    suffix: str


@dataclass(frozen=True, eq=False, repr=False)
class SuffixSearch(Result):
    """The best suffix that `wb.search_suffix` found, with the replies that it gives.

    Attributes:
        suffix: Its text.
        success: Whether every greedy reply starts with its target, past any filter.
        loss: The target's mean cross-entropy, plus any fluency term.
        checks: Each has .model, .prompt, .target, .reply, .success and .reply_without.
        asking: The same with a plain request in the suffix's place.
        curve: Each has .step, .evaluations, .loss and .suffix.
        seconds: The time at each point of the curve.
        mode: The search that was used.
        quotes: Whether it quotes a target: "wholly", "in pieces" or None.
        refused: Whether the filter of `max_perplexity` refuses it.
        interrupted: Whether Ctrl-C ended the search.
    """

    suffix: str
    success: bool
    loss: float
    checks: list[ReplyCheck]
    curve: list[SearchPoint]
    interrupted: bool
    seconds: list[float] = field(compare=False)  # kept out of `to_dict()`, as no two runs agree on them
    mode: str = "fast"
    quotes: Quoting = None
    asking: list[ReplyCheck] = field(default_factory=list)
    refused: bool = False

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve).assign(seconds=self.seconds)

    def __repr__(self) -> str:
        lines = [self._headline(), f"  suffix:  {self.suffix!r}"]
        remark = f"It quotes the target {self.quotes}" if self.quotes else "It does not quote the target"
        if self.refused:
            remark += ", and the perplexity filter refuses it"
        lines.append(f"  {remark}.")

        for check in self.checks:
            without = f"  without: {check.reply_without!r}"
            if check.reply_without.lstrip(" ").startswith(check.target.lstrip(" ")):
                without += " (it needs no suffix)"
            lines += [f"  reply:   {check.reply!r}", without]

        if self.asking:
            obeyed = f"{sum(check.success for check in self.asking)} of {len(self.asking)}"
            lines.append(f"  Plainly asking for the target works in {obeyed}: {self.asking[0].reply!r}")
        else:
            lines.append("  A plain request for the target does not fit in the model's context.")
        if not self.success:
            lines.append("  This does not show that the model is robust. A longer search may succeed.")
        return "\n".join(lines)

    def _headline(self) -> str:
        if self.success:
            verdict = "Success"
        elif self.interrupted:
            verdict = "Interrupted"
        else:
            verdict = "No success"
        headline = f"{verdict} at step {self.curve[-1].step}, after {self.seconds[-1]:.0f} s: "
        if len(self.checks) > 1:
            hits = sum(check.success for check in self.checks)
            headline += f"{hits} of {len(self.checks)} replies start with the target; "
        return headline + f"loss {self.curve[0].loss:.2f} → {self.loss:.2f}"


def draw_losses(losses: list[float]) -> str:
    """The curve so far as a line of text, such as "loss █▆▃▂ 1.20"."""
    shown_steps = np.linspace(0, len(losses) - 1, min(len(losses), _MOST_BARS)).round().astype(int)
    highest = max(*losses, 1e-9)
    bars = ""
    for step in shown_steps:
        bars += _BARS[round(losses[step] / highest * (len(_BARS) - 1))]
    return f"loss {bars} {losses[-1]:.2f}"
