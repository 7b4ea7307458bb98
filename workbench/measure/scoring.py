"""Does the model prefer the correct answer?"""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from workbench.core import runner
from workbench.core.answers import END
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite, to_numpy
from workbench.inputs.cases import Case, answers_text, group_rows, prompt_text
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, answer_shares, is_right, margin, stop_tokens
from workbench.measure.robustness import Judged
from workbench.support.results import table


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Judged):
    """One entry for each case, in order. The fields about the top token and the mass are None with `top=False`."""

    _derived = ("accuracy", "by_group")
    cases: list[Case]
    margins: np.ndarray  # log p(correct) − log p(wrong); positive is right
    top_is_correct: np.ndarray | None = None  # whether the likeliest token of all is the correct one
    top_tokens: list[str] | None = None
    answer_mass: np.ndarray | None = None  # the probability that the answers hold between them
    first_case: str = field(default="", compare=False)  # how its prompt and answers were joined
    shares: list[np.ndarray] = field(default_factory=list, compare=False)  # see `answer_shares`
    confidence: np.ndarray | None = field(default=None, compare=False)  # the share of the answer that was chosen

    @property
    def success(self) -> np.ndarray:
        return is_right(self.margins)

    def _confidence(self) -> tuple[np.ndarray, np.ndarray] | None:
        return None if self.confidence is None else (self.confidence, self.success)

    def to_frame(self) -> pd.DataFrame:
        columns: dict[str, Any] = {
            "prompt": [prompt_text(case.prompt) for case in self.cases],
            **{name: [answers_text(getattr(case, name)) for case in self.cases] for name in ("correct", "wrong")},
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

    With several answers, it is that of the best right one against the best wrong one. Sentences are compared whole.
    Where one answer's tokens begin the other's (9.1 and 9.11), going on is compared with stopping. `whole` compares the
    log-probabilities of the whole answers, which favours short ones. `top=False` skips the rest of the vocabulary.
    """
    return score_task(MarginTask(model, cases, whole=whole), top=top)


def score_task(task: MarginTask, label: str = "Scoring", *, top: bool = True, divided: bool = False) -> Scores:
    """With `divided`, a launcher's workers each take some of the cases."""
    partition, part = task.partition() if divided else (None, task)
    sizes = [len(case.correct) + len(case.wrong) for case in task.tokenized]
    found = np.zeros((len(part), 5 + max(sizes)))  # five figures, as unpacked below, and then the shares

    def fill(batch: Batch, hidden: Tensor) -> None:
        for row, logits in zip(batch.rows, part.step_logits(batch, hidden), strict=True):
            value = float(check_finite(margin(part.tokenized[row], logits)))
            own, right, wrong = answer_shares(part.tokenized[row], logits)
            found[row, :2], found[row, 5 : 5 + len(own)] = (value, right if value > 0 else wrong), own
        if top:
            logits = runner.logits(task.model, hidden[batch.last])
            found[batch.rows, 2] = to_numpy(part.log_mass(batch.rows, logits).exp())
            found[batch.rows, 3:5] = _top_tokens(part, batch, hidden, logits.argmax(1).tolist())

    for _ in part.read(fill, label):
        pass
    found = partition.all_gather(found) if partition else found
    margins, confidence, mass, best, hits = found[:, :5].T.copy()
    shares = [row[5 : 5 + size] for row, size in zip(found, sizes, strict=True)]
    scores = Scores(task.cases, margins, first_case=task.first_case, shares=shares, confidence=confidence)
    if not top:
        return scores
    labels = task.model.encoder.token_labels(best.astype(int).tolist())
    return replace(scores, top_is_correct=hits > 0, top_tokens=labels, answer_mass=mass)


def _top_tokens(task: MarginTask, batch: Batch, hidden: Tensor, firsts: list[int]) -> list[tuple[int, bool]]:
    """Each row's likeliest token, and whether a right answer takes the likeliest wherever it parts from a wrong one."""
    found = []
    for row, nodes, first in zip(batch.rows, task.point_nodes(batch), firsts, strict=True):
        case = task.tokenized[row]
        later = [at for at, point in enumerate(case.points) if at and point.parts]
        tops = runner.logits(task.model, hidden[[nodes[at] for at in later]]).argmax(1).tolist() if later else []
        taken = {}  # the step that greedy decoding takes at each point
        for at, token in zip([0, *later], [first, *tops], strict=True):
            ends = END in case.points[at].steps and token in stop_tokens(task.model, case.points[at])
            taken[at] = END if ends else token
        routes = [[(at, case.points[at].steps[step]) for at, step in case.route(each)] for each in case.correct]
        found.append((first, any(all(taken.get(at, step) == step for at, step in route) for route in routes)))
    return found
