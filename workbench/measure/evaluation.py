"""Replies, and whether each is right."""

import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from workbench.inputs.cases import Case, answers_text, group_rows, prompt_text
from workbench.measure import coverage
from workbench.measure.replies.checks import Judgement
from workbench.measure.robustness import Judged, rate_of
from workbench.support.errors import WorkbenchError, check_count
from workbench.support.results import table

OUTCOMES = {True: "right", False: "wrong", None: "no answer"}
_MANY_UNREAD = 0.05  # the share of the replies from which accuracy's bounds are printed


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation(Judged):
    """Replies, each of them right, wrong or no answer. Arrays are [case, sample]."""

    _derived = ("accuracy", "bounds", "by_group", "counts")
    cases: list[Case]
    texts: list[list[str]]
    outcomes: np.ndarray  # "right", "wrong" or "no answer"
    answers: list[list[str | None]]  # what was read out of each reply
    cut_off: np.ndarray  # whether a reply reached the limit on its tokens before it gave an answer
    unread: np.ndarray  # whether it has "no answer" only because none could be read
    check: str  # how the replies were judged
    interrupted: bool = False  # by Ctrl-C, so `cases` holds only those that were finished
    first_case: str = field(default="", compare=False)  # how its prompt was put to the model
    _first_cut: str = field(default="", compare=False)  # which reply was cut off first, and what to do about it

    @classmethod
    def of(cls, cases: list[Case], texts: list[list[str]], judged: Sequence[Sequence[Judgement]], check: str) -> Self:
        return cls(
            cases,
            texts,
            np.array([[OUTCOMES[each.right] for each in samples] for samples in judged]),
            [[each.answer for each in samples] for samples in judged],
            np.array([[each.cut_off for each in samples] for samples in judged]),
            np.array([[each.unread for each in samples] for samples in judged]),
            check,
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
        return [own[0] for own in self.texts] if self.samples == 1 else self.texts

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
        return float(self._votes[1].mean())

    @property
    def coverage_fit(self) -> tuple[float, float] | None:
        """(a, b) of the curve exp(a × k ** b) through pass@k, or None if too few points lie between 0 and 1."""
        return coverage.fit_coverage(np.array([self.pass_at(k + 1) for k in range(self.samples)]))

    def coverage(self) -> pd.DataFrame:
        """For each k: pass@k with the ends of its 95% interval, the fitted curve, and the guessing control."""
        ks, (a, b) = np.arange(1, self.samples + 1), self.coverage_fit or (np.nan, 0)
        frame = pd.DataFrame(
            [rate_of(self.cases, self._passes(k)) for k in ks.tolist()], columns=["pass", "pass_low", "pass_high"]
        )
        frame.insert(0, "k", ks)
        return frame.assign(fitted=np.exp(a * ks**b), guessing=coverage.guessing(self.cases, self.samples))

    def to_frame(self) -> pd.DataFrame:
        """One row for each reply."""
        rows = [
            (prompt_text(case.prompt), answers_text(case.correct), case.group, sample, *each)
            for case, *own in zip(
                self.cases, self.texts, self.answers, self.outcomes, self.cut_off, self.unread, strict=True
            )
            for sample, each in enumerate(zip(*own, strict=True))
        ]
        frame = pd.DataFrame(
            rows, columns=["prompt", "correct", "group", "sample", "reply", "answer", "outcome", "cut_off", "unread"]
        )
        return frame if self.samples > 1 else frame.drop(columns="sample")

    def __repr__(self) -> str:
        counts = "{} right, {} wrong and {} with no answer".format(*self.counts.values())
        lines = [f"{self.interval} right: {counts}, judged by {self.check}."]
        lines += self._unread_lines() + self._cut_off_advice()
        if self.interrupted:
            lines.append(f"Interrupted: these are the {len(self.cases)} cases with the shortest prompts.")
        lines += self._robustness_lines()
        if self.samples > 1:
            shown = self.coverage().query("k == k.max() or k in [1, 2, 4, 8, 16, 32, 64, 128, 256]")
            shown = shown[["k", "pass", "fitted", "guessing"]].rename(columns={"pass": "pass@k"}).dropna(axis=1)
            lines.append(f"A majority vote of {self.samples} samples: {rate_of(self.cases, self._votes[1])}.")
            lines.append(table(shown.set_index("k").map("{:.1%}".format).reset_index()))
        groups = [
            (name, len(rows), *(f"{(self.outcomes[rows] == each).mean():.1%}" for each in OUTCOMES.values()))
            for name, rows in group_rows(self.cases).items()
        ]
        if groups:
            lines.append(table(pd.DataFrame(groups, columns=["group", "cases", *OUTCOMES.values()])))
        frame = self.to_frame()
        frame.loc[frame["unread"], "outcome"] = "unread"
        for outcome in ("wrong", "right", "no answer", "unread"):
            for each in frame[frame["outcome"] == outcome].head(3 if outcome == "unread" else 2).itertuples():
                lines.append(f"{outcome:>9}: {_shortened(each.prompt, 70)!r} → {_shortened(each.reply, 90)!r}")
        return "\n".join([*lines, self.first_case]).rstrip()

    def warn_if_cut_off(self) -> None:
        for advice in self._cut_off_advice():
            warnings.warn(advice, stacklevel=3)

    def _passes(self, k: int) -> np.ndarray:
        if check_count("k", k) > self.samples:
            raise WorkbenchError(
                f"pass@{k} needs {k} samples of each case, and there are {self.samples}. Pass samples={k}."
            )
        return coverage.pass_at((self.outcomes == "right").sum(1), self.samples, k)

    @cached_property
    def _votes(self) -> tuple[np.ndarray, np.ndarray]:
        """For each case, the share of its samples that give the commonest answer, and whether that one is right."""
        found = np.zeros((2, len(self.cases)))
        for row, (answers, outcomes) in enumerate(zip(self.answers, self.outcomes, strict=True)):
            if votes := Counter(pair for pair in zip(answers, outcomes, strict=True) if pair[1] != OUTCOMES[None]):
                most = max(votes.values())
                found[:, row] = (
                    most / self.samples,
                    np.mean([each[1] == "right" for each in votes if votes[each] == most]),
                )
        return found[0], found[1]

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        return self._votes if self.samples > 1 else None

    def _unread_lines(self) -> list[str]:
        if not self.unread.any():
            return []
        line = f"Of those with no answer, {self.unread.sum()} could not be read"
        if self.unread.mean() >= _MANY_UNREAD:
            line += ", so the accuracy lies between {:.1%} and {:.1%}".format(*self.bounds)
        return [f"{line}."]

    def _cut_off_advice(self) -> list[str]:
        if not self.cut_off.any():
            return []
        return [f"{self.cut_off.sum()} of {self.cut_off.size} replies were cut off {self._first_cut}"]


def _shortened(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit // 2]}…{text[-limit // 2 :]}"
