"""Does the model prefer the correct answer?"""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.core import runner
from workbench.core.tensors import check_finite, to_numpy
from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case, group_rows, locate, prompt_text
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.continuations import ContinuationTask
from workbench.measure.margins import MarginTask, answer_logits, is_right, stop_tokens
from workbench.support.errors import naming
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Result):
    """One entry for each case, in order. The fields about the top token and the mass are None with `top=False`."""

    _derived = ("accuracy", "by_group")
    cases: list[Case]
    margins: np.ndarray  # log p(correct) − log p(wrong); positive is right
    top_is_correct: np.ndarray | None = None  # whether the likeliest token of all is the correct one
    top_tokens: list[str] | None = None
    answer_mass: np.ndarray | None = None  # the probability that the two answers hold between them
    first_case: str = field(default="", compare=False)  # how its prompt and answers were joined

    @property
    def success(self) -> np.ndarray:
        return is_right(self.margins)

    @property
    def accuracy(self) -> float:
        """The share of positive margins."""
        return float(self.success.mean())

    @property
    def by_group(self) -> dict[str, float]:
        """Accuracy in each group."""
        return {name: float(self.success[rows].mean()) for name, rows in group_rows(self.cases).items()}

    def to_frame(self) -> pd.DataFrame:
        columns: dict[str, Any] = {
            "prompt": [prompt_text(case.prompt) for case in self.cases],
            **{name: [getattr(case, name) for case in self.cases] for name in ("correct", "wrong", "group")},
            "margin": self.margins,
            "top_token": self.top_tokens,
            "top_is_correct": self.top_is_correct,
            "answer_mass": self.answer_mass,
        }
        return pd.DataFrame({name: column for name, column in columns.items() if column is not None})

    def __repr__(self) -> str:
        right = int(self.success.sum())
        lines = [f"{self.accuracy:.1%} right ({right} of {len(self.cases)}), mean margin {self.margins.mean():+.2f}"]
        if self.top_is_correct is not None and self.answer_mass is not None:
            lines.append(
                f"The correct token is the top one in {self.top_is_correct.mean():.1%}; "
                f"the two answers hold {self.answer_mass.mean():.1%} of the probability."
            )
        groups = [
            (name, len(rows), f"{self.success[rows].mean():.1%}", f"{self.margins[rows].mean():+.2f}")
            for name, rows in group_rows(self.cases).items()
        ]
        if groups:
            lines.append(table(pd.DataFrame(groups, columns=["group", "cases", "right", "margin"])))
        return "\n".join([*lines, self.first_case])


def score(model: Model, cases: Cases, *, top: bool = True, whole: bool = False) -> Scores:
    """Each case's margin: log p(correct) − log p(wrong) at the first token where the answers differ.

        wb.score(model, [wb.Case("The keys to the cabinet", "are", "is")]).margins

    Where one answer's tokens begin the other's (9.1 and 9.11), going on is compared with stopping. `whole` compares the
    log-probabilities of the whole answers, which favours short ones. `top=False` skips the rest of the vocabulary.
    """
    task = MarginTask(model, cases)
    rest = _rest_of_answers(task) if whole else 0.0
    if not top:
        return Scores(task.cases, task.values() + rest, first_case=task.first_case)
    count = len(task.cases)
    margins, mass, best = np.empty(count), np.empty(count), np.empty(count, dtype=int)
    for batch in task.batches("Scoring"):
        hidden = runner.forward(model, batch)[batch.last]
        margins[batch.rows] = to_numpy(task.margins(batch.rows, hidden))
        logits = runner.logits(model, hidden)
        pair = answer_logits(model, [task.tokenized[row] for row in batch.rows], logits)
        mass[batch.rows] = to_numpy(check_finite(pair.logsumexp(1) - logits.logsumexp(1)).exp())
        best[batch.rows] = logits.argmax(1).tolist()
    hits = [
        token == tokens.correct[0] if tokens.correct else token in stop_tokens(model, tokens.wrong[0])
        for tokens, token in zip(task.tokenized, best.tolist(), strict=True)
    ]
    return Scores(
        task.cases, margins + rest, np.array(hits), model.encoder.token_labels(best.tolist()), mass, task.first_case
    )


def _rest_of_answers(task: MarginTask) -> np.ndarray:
    """What the answers' tokens after the first differing one add to each margin."""
    sequences, starts, targets, rows, signs = [], [], [], [], []
    for row, tokens in enumerate(task.tokenized):
        for sign, answer in ((1, tokens.correct), (-1, tokens.wrong)):
            if len(answer) > 1:
                with naming(locate(task.cases[row], row)):
                    task.model.encoder.check_fits(len(tokens.shared.ids), len(answer))
                sequences.append(Tokens(tokens.shared.ids + answer, tokens.shared.prompt_length, len(answer)))
                starts.append(len(tokens.shared.ids) + 1)
                targets.append(answer[1:])
                rows.append(row)
                signs.append(sign)
    rest = np.zeros(len(task.tokenized))
    if sequences:
        found = ContinuationTask(task.model, sequences, starts, targets).values("Scoring whole answers")
        np.add.at(rest, rows, found * signs)
    return rest
