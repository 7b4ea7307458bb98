"""The task of cases: the margin between their right and wrong answers, or the user's own metric."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from workbench.core import runner
from workbench.core.answers import END, Point, Rest, TokenizedCase, tokenize_case
from workbench.core.packing import Batch
from workbench.core.tensors import check_finite, to_numpy
from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case, locate
from workbench.inputs.reading import Cases, read_cases
from workbench.loading.model import Model, check_model
from workbench.measure.continuations import ContinuationTask
from workbench.measure.tasks import Outcomes, Task
from workbench.support.errors import WorkbenchError, naming

# Takes the [vocabulary] logits at the token where a case's answers part, and the case. Returns one number.
Metric = Callable[[Tensor, Case], Tensor]
_SHOWN = 4  # answers, in the sentence about the first case


def is_right(margins: np.ndarray) -> np.ndarray:
    """A case is right if a correct answer is the likeliest of its answers. A tie is wrong."""
    return margins > 0


def logistic_loss(margins: np.ndarray) -> float:
    return float(np.logaddexp(0, -margins).mean())


def tokenize_cases(model: Model, cases: Sequence[Case], whole: bool = False) -> list[TokenizedCase]:
    tokenized = []
    for index, case in enumerate(cases):
        with naming(locate(case, index)):
            tokenized.append(tokenize_case(model.encoder, case, whole=whole))
    return tokenized


def case_sequences(model: Model, cases: Cases) -> list[Tokens]:
    """Each case up to the token at which its answers part, or its prompt if it has no wrong answer."""
    return [replace(tokens.shared, branches=()) for tokens in tokenize_cases(model, read_cases(cases))]


class MarginTask(Task):
    """Cases tokenised for a model. The objective is each one's margin, or its `metric`."""

    train = False  # whether a margin's gradient reaches the weights of the output head

    def __init__(self, model: Model, cases: Cases, metric: Metric | None = None, *, whole: bool = False) -> None:
        check_model(model)
        if metric is not None and not callable(metric):
            raise WorkbenchError(
                f"metric must be a function of (logits, case), not {metric!r}. The default is the margin."
            )
        self.model, self.cases, self.metric = model, read_cases(cases), metric
        for index, case in enumerate(self.cases):
            if metric is None and case.wrong is None:
                raise WorkbenchError(
                    f"{locate(case, index)}: a margin needs a wrong answer, and this case has none. Give it one "
                    "(columns={'wrong': ...} names its column), or use wb.evaluate, which judges the model's reply."
                )
        self.tokenized = tokenize_cases(model, self.cases, whole)
        self.sequences = [
            each.shared if metric is None else replace(each.shared, branches=()) for each in self.tokenized
        ]

    @property
    def first_case(self) -> str:
        """How the first case's prompt and answers were joined, for a result to show."""
        tokens, texts = self.tokenized[0], self.model.encoder.sequence_texts
        tail = tokens.shared.ids[-(80 if self.cases[0].options else 16) :]
        start = ("…" if len(tail) < len(tokens.shared.ids) else "") + "".join(texts(tail))
        answers = tokens.correct[: _SHOWN // 2]
        answers += tokens.wrong[: _SHOWN - len(answers)]
        rests = ["".join(texts(tail + rest)[len(tail) :]) for rest in answers]
        listed = " or ".join(repr(rest) if rest else "its end" for rest in rests)
        more = f" or {count} more" if (count := len(tokens.correct) + len(tokens.wrong) - len(answers)) else ""
        return f"The first case reads {start!r}, then {listed}{more}{', each scored whole' * tokens.whole}."

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        if self.metric is not None:
            logits = runner.logits(self.model, hidden[batch.last])
            return check_finite(torch.stack(list(map(self._apply_metric, batch.rows, logits))))
        lines = self.step_logits(batch, hidden)
        return check_finite(
            torch.stack([margin(self.tokenized[r], own) for r, own in zip(batch.rows, lines, strict=True)])
        )

    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        margins = to_numpy(self.objective(batch, hidden))
        return Outcomes(margins, is_right(margins))

    def point_nodes(self, batch: Batch) -> list[list[int]]:
        """For each of the batch's rows, the node of each of its points."""
        return [
            [int(paths[point.branch][len(trunk) - 1 + len(point.prefix)]) for point in self.tokenized[row].points]
            for row, trunk, paths in zip(batch.rows, batch.nodes, batch.paths, strict=True)
        ]

    def step_logits(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, ...]:
        """For each row, the [point, step] logits on the CPU. For whole answers they are log-probabilities."""
        cases = [self.tokenized[row] for row in batch.rows]
        points = [(point, case.whole) for case in cases for point in case.points]
        states = hidden[[node for nodes in self.point_nodes(batch) for node in nodes]]
        width = max(len(point.steps) for point, _ in points)
        tokens = torch.tensor([point.steps + (0,) * (width - len(point.steps)) for point, _ in points]).clamp(min=0)
        found = runner.logits(self.model, states, tokens, train=self.train).cpu()
        full = [at for at, (point, whole) in enumerate(points) if whole or END in point.steps]
        for start in range(0, len(full), ContinuationTask.logit_rows):  # only these need the whole vocabulary
            part = full[start : start + ContinuationTask.logit_rows]
            logits = runner.logits(self.model, states[part], train=self.train)
            lines = logits.gather(1, tokens[part].to(logits.device))
            for line, at in enumerate(part):
                if END in points[at][0].steps:  # which sorts first
                    lines[line, 0] = logits[line, stop_tokens(self.model, points[at][0])].logsumexp(0)
            wholes = torch.tensor([points[at][1] for at in part], device=logits.device)
            found = found.index_put((torch.tensor(part),), (lines - (logits.logsumexp(1) * wholes)[:, None]).cpu())
        return found.split([len(case.points) for case in cases])

    def log_mass(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        """For each row, the log of the probability that its answers hold together, from its last token's logits."""
        found = []
        for row, line in zip(rows, logits, strict=True):
            point = self.tokenized[row].points[0]
            tokens = [step for step in point.steps if step != END]
            tokens += stop_tokens(self.model, point) if END in point.steps else []
            found.append(line[tokens].logsumexp(0) - line.logsumexp(0))
        return check_finite(torch.stack(found)).cpu()

    def _apply_metric(self, row: int, logits: Tensor) -> Tensor:
        assert self.metric is not None
        value = self.metric(logits, self.cases[row])
        if not isinstance(value, Tensor) or value.numel() != 1 or (logits.requires_grad and not value.requires_grad):
            raise WorkbenchError(
                f"A metric must return a tensor of one number, computed from the logits by torch, not {value!r:.80}."
            )
        return value.reshape(())


def margin(case: TokenizedCase, logits: Tensor) -> Tensor:
    """The best right answer against the best wrong one, from a case's [point, step] logits.

    Two answers are compared at the token where they part. Each right answer has the smallest of its leads over the
    wrong ones, and the margin is the largest of those.
    """
    values = logits.tolist()
    if case.whole:
        routes = (
            max(map(case.route, side), key=lambda own: _total(own, values)) for side in (case.correct, case.wrong)
        )
        good, bad = (logits[[at for at, _ in own], [step for _, step in own]].double().sum() for own in routes)
        return (good - bad).float()
    ranked = [
        sorted(point.wrong, key=lambda step: -line[step])[:2] for point, line in zip(case.points, values, strict=True)
    ]

    def closest(answer: Rest) -> tuple[float, int, int, int]:
        return min(
            (values[at][own] - values[at][rival], at, own, rival)
            for at, own in case.route(answer)
            for rival in ranked[at]
            if rival != own
        )

    _, at, own, rival = max(map(closest, case.correct))
    return logits[at, own] - logits[at, rival]


def answer_shares(case: TokenizedCase, logits: Tensor) -> tuple[np.ndarray, float, float]:
    """Given that the model gives one of the answers: the log-probability of each, right ones first; the probability of
    the right ones together; and that of the likeliest wrong one.

    Answers of one side that start alike are not told apart, so each has the probability of all of them.
    """
    values = logits.tolist()
    if not case.whole:
        values = [line[: len(own.steps)].log_softmax(0).tolist() for line, own in zip(logits, case.points, strict=True)]
    right, wrong = ([tuple(case.route(answer)) for answer in side] for side in (case.correct, case.wrong))
    routes = list(dict.fromkeys(right + wrong))
    shares = dict(zip(routes, special.log_softmax([_total(route, values) for route in routes]), strict=True))
    pooled, best = sum(np.exp(shares[route]) for route in set(right)), np.exp(max(shares[route] for route in wrong))
    return np.array([shares[route] for route in right + wrong]), pooled, best


def _total(route: Sequence[tuple[int, int]], values: list[list[float]]) -> float:
    return sum(values[at][step] for at, step in route)


def stop_tokens(model: Model, point: Point) -> list[int]:
    """The tokens that end a shorter answer: those that do not extend its last word, except a longer one's next."""
    return [token for token in model.encoder.word_boundaries if token not in point.steps]
