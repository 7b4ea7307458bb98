"""Does the model prefer the correct answer?"""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.cases.case import Case, answers_text, group_rows, prompt_text
from workbench.cases.reading import Cases
from workbench.measure.answers import END, Rest, Shares, TokenizedCase
from workbench.measure.margins import MarginTask, is_right
from workbench.measure.robustness import Judged
from workbench.model.model import Model
from workbench.running import runner
from workbench.running.packing import Batch
from workbench.support.results import table
from workbench.support.tensors import check_finite


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Judged):
    """What `wb.score` returns. Arrays have an entry for each case.

    Attributes:
        cases, margins: A positive margin is right.
        accuracy, by_group: The share that is right, overall and in each group.
        interval, worst_variant, worst_group, calibration: Estimates with 95% intervals.
        top_tokens, top_is_correct: The likeliest token of all; None with `top=False`.
        answer_mass: The probability that the answers hold together; None with `top=False`.
        first_case: How its prompt and answers were joined.
    """

    _derived = ("accuracy", "by_group")
    cases: list[Case]
    margins: np.ndarray
    top_is_correct: np.ndarray | None = None
    top_tokens: list[str] | None = None
    answer_mass: np.ndarray | None = None
    first_case: str = field(default="", compare=False)
    shares: list[np.ndarray] = field(default_factory=list, compare=False)  # see `Shares.log_by_answer`
    confidence: np.ndarray | None = field(default=None, compare=False)  # the share of the answer that was chosen

    @property
    def success(self) -> np.ndarray:
        return is_right(self.margins)

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self.confidence is None else (self.confidence, self.success)

    def to_frame(self) -> pd.DataFrame:
        columns: dict[str, Any] = {
            "prompt": [prompt_text(case.prompt) for case in self.cases],
            "correct": [answers_text(case.correct) for case in self.cases],
            "wrong": [answers_text(case.wrong) for case in self.cases],
            "group": [case.group for case in self.cases],
            "margin": self.margins,
            "top_token": self.top_tokens,
            "top_is_correct": self.top_is_correct,
            "answer_mass": self.answer_mass,
        }
        return pd.DataFrame({name: column for name, column in columns.items() if column is not None})

    def __repr__(self) -> str:
        right = int(self.success.sum())
        lines = [f"{self.accuracy:.1%} right ({right} of {len(self.cases)}), mean margin {self.margins.mean():+.2f}"]
        if self.top_is_correct is not None and self.answer_mass is not None and not self.cases[0].is_sentences:
            lines.append(
                f"The correct token is the top one in {self.top_is_correct.mean():.1%}; "
                f"the answers hold {self.answer_mass.mean():.1%} of the probability."
            )
        lines += self._robustness_lines()
        groups = []
        for name, rows in group_rows(self.cases).items():
            groups.append((name, len(rows), f"{self.success[rows].mean():.1%}", f"{self.margins[rows].mean():+.2f}"))
        if groups:
            lines.append(table(pd.DataFrame(groups, columns=["group", "cases", "right", "margin"])))
        return "\n".join([*lines, self.first_case])


class _Top(NamedTuple):
    """What the whole vocabulary shows about one case."""

    token: int  # the likeliest one
    is_correct: bool
    answer_mass: float


class _ScoredCase(NamedTuple):
    margin: float
    shares: Shares
    top: _Top | None


def score(model: Model, cases: Cases, *, top: bool = True, whole: bool = False) -> Scores:
    """Each case's margin: log p(correct) − log p(wrong) at the first token where the answers differ.

        wb.score(model, [wb.Case("The keys to the cabinet", "are", "is")]).margins

    With several answers, it is that of the best right one against the best wrong one. Sentences are compared whole.
    Where one answer's tokens begin the other's (9.1 and 9.11), going on is compared with stopping. `whole` compares the
    log-probabilities of the whole answers, which favours short ones. `top=False` skips the rest of the vocabulary.

    The calibration error uses ten bins of equal count, and needs 20 cases. The worst of several noisy groups is biased
    low.
    """
    return score_task(MarginTask(model, cases, whole=whole), top=top)


def score_task(task: MarginTask, label: str = "Scoring", *, top: bool = True) -> Scores:
    """The same for cases that are already tokenised."""
    model = task.model

    def score_batch(batch: Batch) -> list[_ScoredCase]:
        hidden = runner.forward(model, batch)
        tops = _read_top_tokens(task, batch, hidden) if top else [None] * len(batch.rows)
        scored = []
        for row, logits, top_token in zip(batch.rows, task.step_logits(batch, hidden), tops, strict=True):
            case = task.tokenized[row]
            scored.append(_ScoredCase(float(check_finite(case.margin(logits))), case.shares(logits), top_token))
        return scored

    rows = runner.collect(model, task.sequences, score_batch, label=label)
    scores = Scores(
        task.cases,
        margins=np.array([row.margin for row in rows]),
        first_case=task.first_case,
        shares=[row.shares.log_by_answer for row in rows],
        confidence=np.array([row.shares.right if row.margin > 0 else row.shares.best_wrong for row in rows]),
    )
    if not top:
        return scores
    tops = [row.top for row in rows if row.top]
    return replace(
        scores,
        top_is_correct=np.array([top_token.is_correct for top_token in tops]),
        top_tokens=model.encoder.token_labels([top_token.token for top_token in tops]),
        answer_mass=np.array([top_token.answer_mass for top_token in tops]),
    )


def _read_top_tokens(task: MarginTask, batch: Batch, hidden: Tensor) -> list[_Top]:
    logits = runner.logits(task.model, hidden[batch.last])
    tokens = logits.argmax(1).tolist()
    masses = task.log_mass(batch.rows, logits).exp().tolist()
    tops = []
    for row, nodes, token, mass in zip(batch.rows, task.fork_nodes(batch), tokens, masses, strict=True):
        case = task.tokenized[row]
        greedy = {0: token}  # the likeliest token at the first fork, and at each later one that decides
        later = [place for place, fork in enumerate(case.forks) if place > 0 and fork.decides]
        if later:
            later_logits = runner.logits(task.model, hidden[[nodes[place] for place in later]])
            greedy.update(zip(later, later_logits.argmax(1).tolist(), strict=True))
        is_correct = any(_follows(task, case, answer, greedy) for answer in case.correct)
        tops.append(_Top(token, is_correct, mass))
    return tops


def _follows(task: MarginTask, case: TokenizedCase, answer: Rest, greedy: dict[int, int]) -> bool:
    """Whether an answer takes the likeliest token at each of those forks that it passes through."""
    for place, step in case.route(answer):
        if place not in greedy:
            continue
        fork = case.forks[place]
        allowed = task.stop_tokens(fork) if fork.steps[step] == END else [fork.steps[step]]
        if greedy[place] not in allowed:
            return False
    return True
