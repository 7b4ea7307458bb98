"""The number that a case yields: its margin, or the user's own metric."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from workbench.core import runner
from workbench.core.model import Model
from workbench.core.packing import Batch
from workbench.core.tokens import Fork
from workbench.errors import WorkbenchError
from workbench.inputs.cases import Case, locate
from workbench.inputs.reading import Cases, read_cases

# Takes the [vocabulary] logits at the token where a case's answers part, and the case. Returns one number.
Metric = Callable[[Tensor, Case], Tensor]


@contextmanager
def about(case: Case, index: int) -> Iterator[None]:
    """Errors in the block name the case."""
    try:
        yield
    except WorkbenchError as error:
        raise WorkbenchError(f"{locate(case, index)}: {error}") from None


class Task:
    """Cases tokenised for a model, with the way to read a value for each from a forward pass."""

    def __init__(self, model: Model, cases: Cases, metric: Metric | None = None) -> None:
        check_model(model)
        if metric is not None and not callable(metric):
            raise WorkbenchError(
                f"metric must be a function of (logits, case), not {metric!r}. The default is the margin."
            )
        self.model, self.cases, self.metric = model, read_cases(cases), metric
        self.forks: list[Fork] = []
        for index, case in enumerate(self.cases):
            with about(case, index):
                self.forks.append(model.encoder.fork(case))
        self.sequences = [fork.stem for fork in self.forks]

    def only(self, rows: Sequence[int]) -> "Task":
        part = copy.copy(self)
        part.cases, part.forks = [self.cases[row] for row in rows], [self.forks[row] for row in rows]
        part.sequences = [fork.stem for fork in part.forks]
        return part

    def values(self, rows: Sequence[int], hidden: Tensor) -> Tensor:
        """One value for each of the cases `rows`, from the [row, width] states at their last tokens."""
        forks = [self.forks[row] for row in rows]
        if self.metric is not None:
            logits = runner.logits(self.model, hidden)
            values = torch.stack([self._own(row, line) for row, line in zip(rows, logits, strict=True)])
        else:
            firsts = torch.tensor([((fork.correct or (0,))[0], (fork.wrong or (0,))[0]) for fork in forks])
            pair = runner.logits(self.model, hidden, firsts)
            if stops := [row for row, fork in enumerate(forks) if not (fork.correct and fork.wrong)]:
                pooled = answer_logits(
                    self.model, [forks[row] for row in stops], runner.logits(self.model, hidden[stops])
                )
                pair = pair.index_put((torch.tensor(stops),), pooled.to(pair))
            values = pair[:, 0] - pair[:, 1]
        return check_finite(values)

    def run(self, batch: Batch, *, grad: bool = False, resume: runner.Resume | None = None) -> Tensor:
        return self.values(batch.rows, runner.forward(self.model, batch, grad=grad, resume=resume)[batch.last])

    def measure(self, label: str = "Scoring") -> np.ndarray:
        """Every case's value, under whatever hooks are active."""
        values = np.empty(len(self.cases))
        for batch in runner.batches(self.model, self.sequences, label=label):
            values[batch.rows] = array(self.run(batch))
        return values

    def _own(self, row: int, logits: Tensor) -> Tensor:
        assert self.metric is not None
        value = self.metric(logits, self.cases[row])
        if not isinstance(value, Tensor) or value.numel() != 1 or (logits.requires_grad and not value.requires_grad):
            raise WorkbenchError(
                f"A metric must return a tensor of one number, computed from the logits by torch, not {value!r:.80}."
            )
        return value.reshape(())


def answer_logits(model: Model, forks: Sequence[Fork], logits: Tensor) -> Tensor:
    """[case, 2]: the logits of the correct and the wrong answer. Stopping pools its tokens."""

    def of(line: Tensor, own: tuple[int, ...], other: tuple[int, ...]) -> Tensor:
        return line[own[0]] if own else line[stop_tokens(model, other[0])].logsumexp(0)

    pairs = [
        torch.stack([of(line, fork.correct, fork.wrong), of(line, fork.wrong, fork.correct)])
        for fork, line in zip(forks, logits, strict=True)
    ]
    return torch.stack(pairs)


def stop_tokens(model: Model, going_on: int) -> list[int]:
    """The tokens that end the shorter answer: those that do not extend its last word, except the longer one's next."""
    return [token for token in model.encoder.word_ends if token != going_on]


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise WorkbenchError(
            f"The first argument must be a model from wb.load, not a {type(model).__name__}. "
            "Call wb.load(name) or wb.load(hf_model, tokenizer)."
        )


def check_gradients(what: str) -> None:
    if torch.is_inference_mode_enabled():
        raise WorkbenchError(f"{what} needs gradients. Call it outside torch.inference_mode(); no_grad is fine.")


def check_finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise WorkbenchError(
            "The model gave NaN or infinity. Check its weights, use a gentler edit, or load it in bfloat16 or float32."
        )
    return values


def array(values: Tensor) -> np.ndarray:
    return values.detach().float().cpu().numpy()
