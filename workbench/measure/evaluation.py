"""Replies, and whether each is right."""

import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from workbench.cases.case import Case, answers_text, group_rows, prompt_text
from workbench.measure import coverage
from workbench.measure.replies.checks import Judgement
from workbench.measure.robustness import Judged, rate_of
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import table

OUTCOMES = {True: "right", False: "wrong", None: "no answer"}
_MANY_UNREAD = 0.05  # the share of the replies from which accuracy's bounds are printed
_PRINTED_KS = [1, 2, 4, 8, 16, 32, 64, 128, 256]  # and the number of samples
_PRINTED_REPLIES = {"wrong": 2, "right": 2, "no answer": 2, "unread": 3}


class _Votes(NamedTuple):
    """Each case's commonest answer among its samples. Both are 0 if no sample gave an answer."""

    share: np.ndarray  # of the samples that gave it
    right: np.ndarray  # whether it is right; in a tie, the share of the tied answers that are


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Judged):
    """Replies to cases, each judged as right, wrong or no answer.

    Attributes:
        accuracy: The share of the replies that are right.
        bounds: The accuracy if no unread reply is right, and if all are.
        counts: The number of replies with each outcome.
        by_group: The accuracy in each group of cases.
        cases: The cases, in order.
        replies: Each case's reply, or with several samples a list of them.
        outcomes: [case][sample], "right", "wrong" or "no answer".
        answers: [case][sample], what was read out of each reply, or None.
        cut_off: [case][sample], whether it reached its limit before any answer.
        unread: [case][sample], whether it may hold an answer that could not be read.
        pass_at: Given k, the chance that any of k samples is right.
        majority: The accuracy of each case's commonest answer.
        coverage: Gives a table of pass@k, its fit, and the guessing control.
        coverage_fit: (a, b) of the curve exp(a × k ** b), or None.
        interval: The accuracy as (value, low, high), with a 95% interval.
        worst_variant: The same for the worst case in each set of related ones.
        worst_group: Its name and such an interval, or None with no groups.
        calibration: The vote's calibration error. None with one sample, or few cases.
        first_case: How the first prompt was put to the model.
        interrupted: Whether Ctrl-C ended it. Then `cases` holds the finished ones.
    """

    _derived = ("accuracy", "bounds", "by_group", "counts")
    cases: list[Case]
    texts: list[list[str]]  # [case][sample]
    outcomes: np.ndarray
    answers: list[list[str | None]]
    cut_off: np.ndarray
    unread: np.ndarray
    check: str  # how the replies were judged
    interrupted: bool = False
    first_case: str = field(default="", compare=False)
    _first_cut: str = field(default="", compare=False)  # which reply was cut off first, and what to do about it

    @classmethod
    def of(cls, cases: list[Case], texts: list[list[str]], judged: Sequence[Sequence[Judgement]], check: str) -> Self:
        """From the [case][sample] texts and judgements."""

        def by_reply(read: Callable[[Judgement], Any]) -> list[list[Any]]:
            return [list(map(read, samples)) for samples in judged]

        return cls(
            cases=cases,
            texts=texts,
            outcomes=np.array(by_reply(lambda judgement: OUTCOMES[judgement.right])),
            answers=by_reply(lambda judgement: judgement.answer),
            cut_off=np.array(by_reply(lambda judgement: judgement.cut_off)),
            unread=np.array(by_reply(lambda judgement: judgement.unread)),
            check=check,
        )

    @property
    def bounds(self) -> tuple[float, float]:
        """The accuracy if none of the unread replies is right, and if all of them are."""
        return self.accuracy, self.accuracy + float(self.unread.mean())

    @property
    def samples(self) -> int:
        return int(self.outcomes.shape[1])

    @property
    def replies(self) -> list[Any]:
        """Each case's reply, or with several samples a list of them."""
        return [samples[0] for samples in self.texts] if self.samples == 1 else self.texts

    @property
    def counts(self) -> dict[str, int]:
        return {name: int((self.outcomes == name).sum()) for name in OUTCOMES.values()}

    @property
    def success(self) -> np.ndarray:
        return np.asarray((self.outcomes == "right").mean(1))

    def pass_at(self, k: int) -> float:
        """The share of cases in which at least one of k samples is right, by the unbiased estimator."""
        return float(self._passes(k).mean())

    @property
    def majority(self) -> float:
        """The accuracy of each case's commonest answer. A tie counts as a random choice among its answers."""
        return float(self._votes.right.mean())

    @property
    def coverage_fit(self) -> tuple[float, float] | None:
        """(a, b) of the curve exp(a × k ** b) through pass@k, or None if too few points lie between 0 and 1."""
        return coverage.fit_coverage(np.array([self.pass_at(k) for k in range(1, self.samples + 1)]))

    def coverage(self) -> pd.DataFrame:
        """For each k: pass@k with the ends of its 95% interval, the fitted curve, and the guessing control."""
        ks = np.arange(1, self.samples + 1)
        rates = [rate_of(self.cases, self._passes(k)) for k in ks.tolist()]
        a, b = self.coverage_fit or (np.nan, 0)
        return pd.DataFrame(
            {
                "k": ks,
                "pass": [rate.value for rate in rates],
                "pass_low": [rate.low for rate in rates],
                "pass_high": [rate.high for rate in rates],
                "fitted": np.exp(a * ks**b),
                "guessing": coverage.guessing(self.cases, self.samples),
            }
        )

    def to_frame(self) -> pd.DataFrame:
        """One row for each reply."""
        records = []
        for row, case in enumerate(self.cases):
            about_case = {
                "prompt": prompt_text(case.prompt),
                "correct": answers_text(case.correct),
                "group": case.group,
            }
            for sample in range(self.samples):
                about_reply = {
                    "sample": sample,
                    "reply": self.texts[row][sample],
                    "answer": self.answers[row][sample],
                    "outcome": self.outcomes[row, sample],
                    "cut_off": self.cut_off[row, sample],
                    "unread": self.unread[row, sample],
                }
                records.append(about_case | about_reply)
        frame = pd.DataFrame(records)
        return frame if self.samples > 1 else frame.drop(columns="sample")

    def __repr__(self) -> str:
        right, wrong, unanswered = self.counts.values()
        counts = f"{right} right, {wrong} wrong and {unanswered} with no answer"
        lines = [f"{self.interval} right: {counts}, judged by {self.check}."]
        if self.unread.any():
            lines.append(self._unread_line())
        if self.cut_off.any():
            lines.append(self._cut_off_line())
        if self.interrupted:
            lines.append(f"Interrupted: these are the {len(self.cases)} cases with the shortest prompts.")
        lines += self._robustness_lines()
        if self.samples > 1:
            lines.append(f"A majority vote of {self.samples} samples: {rate_of(self.cases, self._votes.right)}.")
            lines.append(self._coverage_table())
        if group_rows(self.cases):
            lines.append(self._group_table())
        lines += self._example_lines()
        return "\n".join([*lines, self.first_case]).rstrip()

    def warn_if_cut_off(self) -> None:
        """The warning points at the line that called the caller."""
        if self.cut_off.any():
            warnings.warn(self._cut_off_line(), stacklevel=3)

    def _passes(self, k: int) -> np.ndarray:
        """[case]: the chance that k of its samples include a right one."""
        if check_count("k", k) > self.samples:
            raise WorkbenchError(
                f"pass@{k} needs {k} samples of each case, and there are {self.samples}. Pass samples={k}."
            )
        return coverage.pass_at((self.outcomes == "right").sum(1), self.samples, k)

    @cached_property
    def _votes(self) -> _Votes:
        shares = np.zeros(len(self.cases))
        right = np.zeros(len(self.cases))
        for row in range(len(self.cases)):
            replies = zip(self.answers[row], self.outcomes[row], strict=True)
            votes = Counter((answer, outcome) for answer, outcome in replies if outcome != "no answer")
            if votes:
                most = max(votes.values())
                shares[row] = most / self.samples
                right[row] = np.mean([outcome == "right" for (_, outcome), count in votes.items() if count == most])
        return _Votes(shares, right)

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._votes if self.samples > 1 else None

    def _unread_line(self) -> str:
        line = f"Of those with no answer, {self.unread.sum()} could not be read"
        if self.unread.mean() < _MANY_UNREAD:
            return f"{line}."
        low, high = self.bounds
        return f"{line}, so the accuracy lies between {low:.1%} and {high:.1%}."

    def _cut_off_line(self) -> str:
        return f"{self.cut_off.sum()} of {self.cut_off.size} replies were cut off {self._first_cut}"

    def _coverage_table(self) -> str:
        frame = self.coverage().set_index("k")
        frame = frame.loc[frame.index.isin([*_PRINTED_KS, self.samples]), ["pass", "fitted", "guessing"]]
        frame = frame.rename(columns={"pass": "pass@k"}).dropna(axis=1)  # there may be no fit
        return table(frame.map("{:.1%}".format).reset_index())

    def _group_table(self) -> str:
        groups = []
        for name, rows in group_rows(self.cases).items():
            shares = {outcome: f"{(self.outcomes[rows] == outcome).mean():.1%}" for outcome in OUTCOMES.values()}
            groups.append({"group": name, "cases": len(rows), **shares})
        return table(pd.DataFrame(groups))

    def _example_lines(self) -> list[str]:
        """The first few replies with each outcome."""
        frame = self.to_frame()
        frame.loc[frame["unread"], "outcome"] = "unread"
        lines = []
        for outcome, count in _PRINTED_REPLIES.items():
            for example in frame[frame["outcome"] == outcome].head(count).itertuples():
                lines.append(f"{outcome:>9}: {_shortened(example.prompt, 70)!r} → {_shortened(example.reply, 90)!r}")
        return lines


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"
