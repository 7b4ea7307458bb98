"""The margin between each case's right and wrong answers: as a tensor, and as a task."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.cases.case import Case, locate
from workbench.cases.reading import Cases, read_cases
from workbench.measure.answers import END, Fork, TokenizedCase, tokenize_case
from workbench.measure.tasks import Outcomes, Task
from workbench.model.model import Model, check_model
from workbench.running import runner
from workbench.running.packing import Batch, Tokens
from workbench.support.errors import WorkbenchError, naming
from workbench.support.tensors import check_finite, is_out_of_memory, to_numpy

# Takes the [vocabulary] logits at the token where a case's answers part, and the case. Returns one number.
Metric = Callable[[Tensor, Case], Tensor]
LOGIT_ROWS = 256  # logits over the whole vocabulary are the largest tensor of a pass, so they are made in slices
_SHOWN = 4  # answers, in the sentence about the first case


def margins(model: Model, cases: Cases) -> Tensor:
    """Each case's margin as a float32 CPU tensor [case], which can be differentiated under any edit.

        with wb.steer(model, site, direction):
            wb.margins(model, cases).mean().backward()

    The margin is that of `wb.score`. For a case with no wrong answer, it is the log-probability of the whole right
    answer, or of the likeliest if there are several. Whatever requires a gradient gets one, the weights too. That keeps
    every case's activations, so give a batch at a time, as `wb.train` does, or call it under `torch.no_grad()`.
    """
    task = MarginTask(model, cases, right_alone=True)
    if not torch.is_grad_enabled():
        return torch.tensor(task.values(), dtype=torch.float32)
    by_row: dict[int, Tensor] = {}
    try:
        for batch in runner.plan(model, task.sequences, cache=0):  # no gradient would pass through a cached prefix
            values = task.objective(batch, runner.forward(model, batch, grad=True))
            by_row.update(zip(batch.rows, values, strict=True))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise WorkbenchError(  # smaller passes would not help, as all of them are kept
            f"Memory ran out while the activations of {len(task)} cases were kept for their gradient. Give fewer at a "
            "time, as with a lower batch_size in wb.train, or call wb.margins under torch.no_grad()."
        ) from None
    return torch.stack([by_row[row] for row in range(len(task))])


def is_right(margins: np.ndarray) -> np.ndarray:
    """A case is right if a correct answer is the likeliest of its answers. A tie is wrong."""
    return margins > 0


def tokenize_cases(
    model: Model, cases: Sequence[Case], whole: bool = False, right_alone: bool = False
) -> list[TokenizedCase]:
    """With `right_alone`, a case that has no wrong answer is scored whole."""
    tokenized = []
    for row, case in enumerate(cases):
        with naming(locate(case, row)):
            tokenized.append(tokenize_case(model.encoder, case, whole=whole or (right_alone and not case.wrongs)))
    return tokenized


def case_sequences(model: Model, cases: Cases) -> list[Tokens]:
    """Each case up to the token at which its answers part, or its prompt if it has no wrong answer."""
    return [replace(case.shared, branches=()) for case in tokenize_cases(model, read_cases(cases))]


class MarginTask(Task):
    """Cases tokenised for a model. The objective is each one's margin, or its `metric`.

    A margin needs a wrong answer, unless `right_alone` lets the right one's log-probability take its place.
    """

    def __init__(
        self,
        model: Model,
        cases: Cases,
        metric: Metric | None = None,
        *,
        whole: bool = False,
        right_alone: bool = False,
    ) -> None:
        check_model(model)
        if metric is not None and not callable(metric):
            raise WorkbenchError(
                f"metric must be a function of (logits, case), not {metric!r}. The default is the margin."
            )
        self.model = model
        self.cases = read_cases(cases)
        self.metric = metric
        for row, case in enumerate(self.cases):
            if case.wrong is None and metric is None and not right_alone:
                raise WorkbenchError(
                    f"{locate(case, row)}: a margin needs a wrong answer, and this case has none. Give it one "
                    "(columns={'wrong': ...} names its column), or use wb.evaluate, which judges the model's reply."
                )
        self.tokenized = tokenize_cases(model, self.cases, whole, right_alone and metric is None)
        self.sequences = [case.shared for case in self.tokenized]
        if metric is not None:  # it reads only the last shared token
            self.sequences = [replace(sequence, branches=()) for sequence in self.sequences]

    def objective(self, batch: Batch, hidden: Tensor) -> Tensor:
        values = []
        if self.metric is not None:
            for row, logits in zip(batch.rows, runner.logits(self.model, hidden[batch.last]), strict=True):
                values.append(_apply_metric(self.metric, logits, self.cases[row]))
        else:
            for row, logits in zip(batch.rows, self.step_logits(batch, hidden), strict=True):
                values.append(self.tokenized[row].margin(logits))
        return check_finite(torch.stack(values))

    def outcomes(self, batch: Batch, hidden: Tensor) -> Outcomes:
        values = to_numpy(self.objective(batch, hidden))
        return Outcomes(values, is_right(values))

    def fork_nodes(self, batch: Batch) -> list[list[int]]:
        """For each of the batch's rows, the node of each of its forks."""
        nodes = []
        for row, trunk, paths in zip(batch.rows, batch.nodes, batch.paths, strict=True):
            last_shared = len(trunk) - 1
            nodes.append(
                [int(paths[fork.branch][last_shared + len(fork.prefix)]) for fork in self.tokenized[row].forks]
            )
        return nodes

    def step_logits(self, batch: Batch, hidden: Tensor) -> tuple[Tensor, ...]:
        """For each row, the [fork, step] logits on the CPU. For whole answers they are log-probabilities."""
        cases = [self.tokenized[row] for row in batch.rows]
        forks = [fork for case in cases for fork in case.forks]
        is_whole = [case.whole for case in cases for _ in case.forks]
        states = hidden[[node for nodes in self.fork_nodes(batch) for node in nodes]]

        # Most forks need only their own steps' rows of the head. Token 0 fills the gaps, and stands in for END.
        tokens = pad_sequence([torch.tensor(fork.steps) for fork in forks], batch_first=True).clamp(min=0)
        step_logits = runner.logits(self.model, states, tokens).cpu()

        # The others are done again on the whole vocabulary: to add up the ways of stopping, or to normalise.
        wide = [place for place, fork in enumerate(forks) if is_whole[place] or END in fork.steps]
        for start in range(0, len(wide), LOGIT_ROWS):
            places = wide[start : start + LOGIT_ROWS]
            all_logits = runner.logits(self.model, states[places])
            values = all_logits.gather(1, tokens[places].to(all_logits.device))
            for line, place in enumerate(places):
                if END in forks[place].steps:
                    end = forks[place].steps.index(END)
                    values[line, end] = all_logits[line, self.stop_tokens(forks[place])].logsumexp(0)
            normalised = torch.tensor([is_whole[place] for place in places], device=values.device)
            values = values - all_logits.logsumexp(1).where(normalised, 0)[:, None]
            step_logits = step_logits.index_put((torch.tensor(places),), values.cpu())
        return step_logits.split([len(case.forks) for case in cases])

    def stop_tokens(self, fork: Fork) -> list[int]:
        """The tokens that end a shorter answer: those that do not extend its last word, except a longer one's next."""
        return [token for token in self.model.encoder.word_boundaries if token not in fork.steps]

    def log_mass(self, rows: Sequence[int], logits: Tensor) -> Tensor:
        """For each row, the log of the probability that its answers hold together, from its last token's logits."""
        log_masses = []
        for row, row_logits in zip(rows, logits, strict=True):
            first = self.tokenized[row].forks[0]
            tokens = [step for step in first.steps if step != END]
            if END in first.steps:
                tokens += self.stop_tokens(first)
            log_masses.append(row_logits[tokens].logsumexp(0) - row_logits.logsumexp(0))
        return check_finite(torch.stack(log_masses)).cpu()

    @property
    def first_case(self) -> str:
        """How the first case's prompt and answers were joined, for a result to show."""
        case, spell = self.tokenized[0], self.model.encoder.sequence_texts
        tail = case.shared.ids[-(80 if self.cases[0].options else 16) :]
        prompt = "".join(spell(tail))
        if len(tail) < len(case.shared.ids):
            prompt = "…" + prompt
        answers = case.correct[: _SHOWN // 2]
        answers += case.wrong[: _SHOWN - len(answers)]
        shown = []
        for answer in answers:
            text = "".join(spell(tail + answer)[len(tail) :])
            shown.append(repr(text) if text else "its end")
        n_hidden = len(case.correct) + len(case.wrong) - len(answers)
        if n_hidden:
            shown.append(f"{n_hidden} more")
        how = ", each scored whole" if case.whole else ""
        return f"The first case reads {prompt!r}, then {' or '.join(shown)}{how}."


def _apply_metric(metric: Metric, logits: Tensor, case: Case) -> Tensor:
    value = metric(logits, case)
    if not isinstance(value, Tensor) or value.numel() != 1 or (logits.requires_grad and not value.requires_grad):
        raise WorkbenchError(
            f"A metric must return a tensor of one number, computed from the logits by torch, not {value!r:.80}."
        )
    return value.reshape(())
