"""What training asks of an edit on some cases. Make each loss with no edit applied."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F

from workbench import Case, Model
from workbench.studies.repair.material import Material
from workbench.toolkit import (
    ContinuationTask,
    MarginTask,
    Tokens,
    prompt_text,
    runner,
    score_task,
    shared_length,
    token_log_probs,
)


class AnswerLoss:
    """The cross-entropy of each case's first right answer. It must also end there if it is a number, or if a
    wrong answer goes on from it. Otherwise 9.8 could become 9.81.

    The words with which the model leads up to a moved case's answer count only by the log-probability that they lose.
    If they were learned they would swamp the answer, and if they were left out the reply would drift on its way there.
    """

    def __init__(self, model: Model, material: Material) -> None:
        sequences, starts, targets = [], [], []
        self._n_leading = []
        self._going_on: list[list[int] | None] = []  # the next tokens of such wrong answers; None if it need not end
        for case in material.split.search:
            prompt, joined = model.encoder.with_answers(case, case.prompt)
            answered, wrongs = joined[0], joined[len(case.rights) :]
            model.encoder.check_fits(len(answered), 0)
            given = material.given_prompts.get(prompt_text(case.prompt))
            answer_start = max(shared_length(prompt, answered), 1)
            start = answer_start if given is None else max(shared_length(model.encoder.prompt(given).ids, answered), 1)
            going_on = [wrong[len(answered)] for wrong in wrongs if wrong[: len(answered)] == answered]
            must_end = bool(going_on) or case.rights[0][-1:].isdigit()
            sequences.append(Tokens(answered if must_end else answered[:-1], start))
            starts.append(start)
            targets.append(answered[start:])
            self._going_on.append(going_on if must_end else None)
            self._n_leading.append(max(answer_start - start, 0))
        self.task = ContinuationTask(model, sequences, starts, targets)
        self._unedited = [torch.empty(0)] * len(sequences)
        if any(self._n_leading):
            self._unedited = self.task.collect(
                partial(self.task.map_logits, read=token_log_probs), "Reading the replies"
            )

    def backpropagate(self, model: Model, rows: Sequence[int], weight: float) -> float:
        task = self.task.subset(rows)
        total = 0.0
        for batch in runner.plan(model, task.sequences, cache=0):  # if memory runs out, the trainer starts again
            hidden = runner.forward(model, batch, grad=True)
            batch_rows = [rows[place] for place in batch.rows]
            losses = []
            for row, log_probs in zip(batch_rows, task.map_logits(batch, hidden, token_log_probs), strict=True):
                n_leading = self._n_leading[row]
                lost = F.relu(self._unedited[row][:n_leading] - log_probs[:n_leading])
                losses.append(lost.sum() - log_probs[n_leading:].sum())
            going_on = [self._going_on[row] for row in batch_rows]
            ending = [place for place, tokens in enumerate(going_on) if tokens is not None]
            if ending:
                logits = runner.logits(model, hidden[batch.last[ending]])
                stops = torch.zeros_like(logits, dtype=torch.bool)
                stops[:, model.encoder.word_boundaries] = True
                for line, place in enumerate(ending):
                    stops[line, going_on[place]] = False
                losses.append((logits.logsumexp(1) - logits.where(stops, -torch.inf).logsumexp(1)).sum().cpu())
            loss = weight * torch.stack(losses).sum() / len(rows)
            loss.backward()
            total += loss.item()
        return total


class MarginLoss:
    """The logistic loss of each margin, plus the log-probability that the case's answers have lost together."""

    def __init__(self, model: Model, cases: list[Case]) -> None:
        self.task = MarginTask(model, cases)
        masses = score_task(self.task, "Reading the answers' probability").answer_mass
        assert masses is not None
        self._unedited_log_mass = torch.tensor(masses).clamp(min=1e-30).log().float()

    def backpropagate(self, model: Model, rows: Sequence[int], weight: float) -> float:
        task = self.task.subset(rows)
        total = 0.0
        for batch in runner.plan(model, task.sequences, cache=0):
            hidden = runner.forward(model, batch, grad=True)
            log_mass = task.log_mass(batch.rows, runner.logits(model, hidden[batch.last]))
            lost_mass = F.relu(self._unedited_log_mass[[rows[place] for place in batch.rows]] - log_mass)
            loss = weight * (F.softplus(-task.objective(batch, hidden)) + lost_mass).sum() / len(rows)
            loss.backward()
            total += loss.item()
        return total
