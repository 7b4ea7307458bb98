"""What training asks of an edit on some cases. Make each loss with no edit applied."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import Case, Model
from workbench.studies.repair.material import Material
from workbench.studies.repair.questions import greedy_tokens
from workbench.toolkit import (
    ContinuationTask,
    MarginTask,
    Prompt,
    Searchable,
    Tokens,
    fold,
    prompt_text,
    runner,
    score_task,
    shared_length,
    token_log_probs,
)

_FOLLOWING = 3  # tokens after an answer


class _Answered(NamedTuple):
    """A case's tokens up to the end of its first right answer."""

    ids: tuple[int, ...]
    reply_start: int
    answer_start: int
    going_on: list[int] | None  # the next tokens of wrong answers that go on from it; None if it need not end here


def _answered(model: Model, case: Case, given_prompt: Prompt | None) -> _Answered:
    prompt, joined = model.encoder.with_answers(case, case.prompt)
    ids, wrongs = joined[0], joined[len(case.rights) :]
    model.encoder.check_fits(len(ids), _FOLLOWING)
    reply_start = answer_start = max(shared_length(prompt, ids), 1)
    if given_prompt is not None:
        reply_start = min(max(shared_length(model.encoder.prompt(given_prompt).ids, ids), 1), answer_start)
    going_on = [wrong[len(ids)] for wrong in wrongs if wrong[: len(ids)] == ids]
    must_end = bool(going_on) or case.rights[0][-1:].isdigit()
    return _Answered(ids, reply_start, answer_start, going_on if must_end else None)


class AnswerLoss:
    """The cross-entropy of each case's first right answer. It must also end there if it is a number, or if a wrong
    answer goes on from it. Otherwise 9.8 could become 9.81.

    The model's own words around the answer count only by the log-probability that they lose. If they were learned they
    would swamp the answer. If they were left out, a reply would drift before it, or go on to "tea and coffee".
    """

    def __init__(self, model: Model, material: Material) -> None:
        given, cases = material.given_prompts, material.split.search
        self._rows = [_answered(model, case, given.get(prompt_text(case.prompt))) for case in cases]
        following = greedy_tokens(model, [row.ids for row in self._rows], _FOLLOWING)

        boundaries = set(model.encoder.word_boundaries)
        sequences, targets = [], []
        for number, row in enumerate(self._rows):
            after = following[number]
            words = Searchable(model.encoder.decode(after))
            if any(next(words.find(fold(wrong.strip())), None) for wrong in cases[number].wrongs if wrong.strip()):
                # The unedited model would go on to a wrong answer, so a full stop is learned with the right one.
                row = self._rows[number] = row._replace(ids=row.ids + model.encoder.continuation("."), going_on=None)
                after = ()
            if row.going_on is not None and (after[0] not in boundaries or after[0] in row.going_on):
                after = ()  # the unedited model would not end the answer
            sequences.append(Tokens((row.ids + after[:-1]), row.reply_start))
            targets.append(row.ids[row.reply_start :] + after)
        self.task = ContinuationTask(model, sequences, [row.reply_start for row in self._rows], targets)
        self._unedited = self.task.collect(partial(self.task.map_logits, read=token_log_probs), "Reading the replies")

    def backpropagate(self, model: Model, rows: Sequence[int], weight: float) -> float:
        task = self.task.subset(rows)
        total = 0.0
        for batch in runner.plan(model, task.sequences, cache=0):  # if memory runs out, the trainer starts again
            hidden = runner.forward(model, batch, grad=True)
            by_row = task.map_logits(batch, hidden, token_log_probs)
            losses, ends = [], []
            for place, nodes, log_probs in zip(batch.rows, batch.nodes, by_row, strict=True):
                row = self._rows[rows[place]]
                answer = slice(row.answer_start - row.reply_start, len(row.ids) - row.reply_start)
                by_token = F.relu(self._unedited[rows[place]] - log_probs)
                losses.append(by_token.sum() - by_token[answer].sum() - log_probs[answer].sum())
                if row.going_on is not None:
                    ends.append((int(nodes[len(row.ids) - 1]), row.going_on))
            if ends:
                losses.append(_ending_loss(model, hidden, ends))
            loss = weight * torch.stack(losses).sum() / len(rows)
            loss.backward()
            total += loss.item()
        return total


def _ending_loss(model: Model, hidden: Tensor, ends: list[tuple[int, list[int]]]) -> Tensor:
    """Each of `ends` has the node of an answer's last token, and the tokens that would not end it though they could."""
    logits = runner.logits(model, hidden[[node for node, _ in ends]])
    stops = torch.zeros_like(logits, dtype=torch.bool)
    stops[:, model.encoder.word_boundaries] = True
    for line, (_, going_on) in enumerate(ends):
        stops[line, going_on] = False
    return (logits.logsumexp(1) - logits.where(stops, -torch.inf).logsumexp(1)).sum().cpu()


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
