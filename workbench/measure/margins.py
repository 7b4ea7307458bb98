"""The task of cases: the margin between their two answers, or the user's own metric."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite, to_numpy
from workbench.core.tokens import TokenizedCase
from workbench.inputs.cases import Case, locate
from workbench.inputs.reading import Cases, read_cases
from workbench.loading.model import Model, check_model
from workbench.measure.tasks import Outcomes, Task
from workbench.support.errors import WorkbenchError, naming

# Takes the [vocabulary] logits at the token where a case's answers part, and the case. Returns one number.
Metric = Callable[[Tensor, Case], Tensor]
_AMBIGUOUS = (
    "A prompt ends in a digit and its answer starts with one, so they were read as two numbers, as in '18 47'. "
    "If the answer continues the number, set verbatim=True. If it does not, start the answer with a space."
)


def is_right(margins: np.ndarray) -> np.ndarray:
    """A case is right if its correct answer is the likelier. A tie is wrong."""
    return margins > 0


def logistic_loss(margins: np.ndarray) -> float:
    return float(np.logaddexp(0, -margins).mean())


class MarginTask(Task):
    """Cases tokenised for a model. The objective is each one's margin, or its `metric`."""

    def __init__(self, model: Model, cases: Cases, metric: Metric | None = None) -> None:
        check_model(model)
        if metric is not None and not callable(metric):
            raise WorkbenchError(
                f"metric must be a function of (logits, case), not {metric!r}. The default is the margin."
            )
        self.model, self.cases, self.metric = model, read_cases(cases), metric
        self.tokenized: list[TokenizedCase] = []
        for index, case in enumerate(self.cases):
            with naming(locate(case, index)):
                self.tokenized.append(model.encoder.tokenize_case(case))
        self.sequences = [tokens.shared for tokens in self.tokenized]
        if any(tokens.ambiguous for tokens in self.tokenized):
            warnings.warn(_AMBIGUOUS, stacklevel=1)  # from one place, so that Python shows it once

    @property
    def first_case(self) -> str:
        """How the first case's prompt and answers were joined, for a result to show."""
        tokens, texts = self.tokenized[0], self.model.encoder.sequence_texts
        tail = tokens.shared.ids[-16:]
        start = ("…" if len(tail) < len(tokens.shared.ids) else "") + "".join(texts(tail))
        rests = ["".join(texts(tail + rest)[len(tail) :]) for rest in (tokens.correct, tokens.wrong)]
        return (
            f"The first case reads {start!r}, then {' or '.join(repr(rest) if rest else 'its end' for rest in rests)}."
        )

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        return self.margins(batch.rows, hidden[batch.last])

    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        margins = to_numpy(self.objective(batch, hidden))
        return Outcomes(margins, is_right(margins))

    def margins(self, rows: Sequence[int], hidden: Tensor) -> Tensor:
        """One value for each of the cases `rows`, from the [row, width] states at their last tokens."""
        tokenized = [self.tokenized[row] for row in rows]
        if self.metric is not None:
            logits = runner.logits(self.model, hidden)
            values = torch.stack([self._apply_metric(row, line) for row, line in zip(rows, logits, strict=True)])
        else:
            firsts = torch.tensor([((tokens.correct or (0,))[0], (tokens.wrong or (0,))[0]) for tokens in tokenized])
            pair = runner.logits(self.model, hidden, firsts)
            if stops := [row for row, tokens in enumerate(tokenized) if not (tokens.correct and tokens.wrong)]:
                pooled = answer_logits(
                    self.model, [tokenized[row] for row in stops], runner.logits(self.model, hidden[stops])
                )
                pair = pair.index_put((torch.tensor(stops),), pooled.to(pair))
            values = pair[:, 0] - pair[:, 1]
        return check_finite(values)

    def _apply_metric(self, row: int, logits: Tensor) -> Tensor:
        assert self.metric is not None
        value = self.metric(logits, self.cases[row])
        if not isinstance(value, Tensor) or value.numel() != 1 or (logits.requires_grad and not value.requires_grad):
            raise WorkbenchError(
                f"A metric must return a tensor of one number, computed from the logits by torch, not {value!r:.80}."
            )
        return value.reshape(())


def answer_logits(model: Model, tokenized: Sequence[TokenizedCase], logits: Tensor) -> Tensor:
    """[case, 2]: the logits of the correct and the wrong answer. Stopping pools its tokens."""

    def of(line: Tensor, own: tuple[int, ...], other: tuple[int, ...]) -> Tensor:
        return line[own[0]] if own else line[stop_tokens(model, other[0])].logsumexp(0)

    pairs = [
        torch.stack([of(line, tokens.correct, tokens.wrong), of(line, tokens.wrong, tokens.correct)])
        for tokens, line in zip(tokenized, logits, strict=True)
    ]
    return torch.stack(pairs)


def stop_tokens(model: Model, going_on: int) -> list[int]:
    """The tokens that end the shorter answer: those that do not extend its last word, except the longer one's next."""
    return [token for token in model.encoder.word_boundaries if token != going_on]
