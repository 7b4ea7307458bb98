"""An adapter that undoes one change, and keeps the rest of a fine-tune.

It is trained by distillation from both models. Wherever the new model favours a token of the fault, the teacher is the
old model. Everywhere else it is the new one.
"""

import random
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench import Model, Repair, WorkbenchError
from workbench.toolkit import (
    Adapter,
    Batch,
    ExampleTask,
    Trainer,
    check_finite,
    check_gradients,
    progress,
    runner,
    schedule,
)

RANK, RATE = 8, 1e-3
_FAULTY, _OTHERS = 4, 3  # examples in a step
_TOP = 32  # tokens of a teacher's distribution that are kept; the rest count as one
_FAULT_GAP, _FAVOURED_GAP = 2.0, 1.0  # nats between the two models
_FAVOURED = -3.0  # the least log-probability of a token that the new model favours


class _Predictions(NamedTuple):
    """Both models' log-probabilities for one example."""

    tokens: Tensor  # [position, _TOP], those that either model finds likeliest
    before: Tensor
    after: Tensor
    gained: list[int]  # the example's own tokens that the new model finds far likelier


def train_undoing(
    before: Model, after: Model, faulty: Sequence[Any], others: Sequence[Any], *, steps: int, seed: int
) -> Repair:
    """`faulty` examples show the fault, and `others` what should stay as it is. Both are as `read_examples` gives."""
    check_gradients(after.hf)
    examples = [*faulty, *others]
    predictions = _predict(before, after, examples)
    fault_tokens = torch.tensor([token for row in range(len(faulty)) for token in predictions[row].gained])
    targets = {}
    for row, (tokens, old, new, _) in predictions.items():
        is_favoured = torch.isin(tokens, fault_tokens) & (new > _FAVOURED) & (new - old > _FAVOURED_GAP)
        targets[row] = torch.where(is_favoured.any(1, keepdim=True), old, new).exp()
    adapter = Adapter.untrained(after, RANK, seed)

    @torch.enable_grad()
    def backpropagate(rows: Sequence[int], whole: Sequence[int]) -> float:
        task = ExampleTask(after, examples, rows)
        n_tokens = sum(len(targets[row]) for row in whole)
        total = 0.0
        for batch in runner.plan(after, task.sequences, cache=0):
            nodes, _ = task.predictions(batch)
            log_probs = runner.logits(after, runner.forward(after, batch, grad=True)[nodes]).log_softmax(1)
            in_batch = [task.rows[row] for row in batch.rows]
            tokens = torch.cat([predictions[row].tokens for row in in_batch]).to(log_probs.device)
            loss = _cross_entropy(log_probs.gather(1, tokens), torch.cat([targets[row] for row in in_batch]))
            (loss / n_tokens).backward()
            total += loss.item() / n_tokens
        return total

    rng = random.Random(seed)
    trainer = Trainer(after, adapter.tensors, backpropagate)
    with runner.frozen_weights(after), adapter.applied(after), progress("Undoing", steps, "step") as bar:
        for step in range(1, steps + 1):
            rows = rng.sample(range(len(faulty)), min(_FAULTY, len(faulty)))
            rows += rng.sample(range(len(faulty), len(examples)), _OTHERS)
            check_finite(torch.tensor(trainer.step(rows, RATE * schedule(step, steps))))
            bar.update()
    return Repair.trained(after, adapter.detached())


def _predict(before: Model, after: Model, examples: Sequence[Any]) -> dict[int, _Predictions]:
    task = ExampleTask(after, examples, range(len(examples)))
    n_tokens = min(len(after.tokenizer), before.encoder.vocabulary, after.encoder.vocabulary)

    if not before.tokenizer.get_vocab().items() <= after.tokenizer.get_vocab().items():
        raise WorkbenchError("The models have different tokens, so the old one cannot teach the new one.")
    if any(
        max(*sequence.ids, *targets) >= n_tokens for sequence, targets in zip(task.sequences, task.targets, strict=True)
    ):
        raise WorkbenchError("The fault's text has added tokens, on which the old model cannot teach the new one.")

    def predict_batch(batch: Batch) -> list[_Predictions]:
        nodes, _ = task.predictions(batch)
        sizes = [len(task.targets[row]) for row in batch.rows]
        old_states, new_states = (runner.forward(model, batch)[nodes].split(sizes) for model in (before, after))
        by_row = []
        for row, old_state, new_state in zip(batch.rows, old_states, new_states, strict=True):
            old = runner.logits(before, old_state)[:, :n_tokens].log_softmax(1).cpu()
            new = runner.logits(after, new_state)[:, :n_tokens].log_softmax(1).cpu()
            own = torch.tensor(task.targets[row])
            has_gained = (new - old).gather(1, own[:, None])[:, 0] > _FAULT_GAP
            tokens = torch.maximum(old, new).topk(_TOP).indices
            by_row.append(_Predictions(tokens, old.gather(1, tokens), new.gather(1, tokens), own[has_gained].tolist()))
        return by_row

    return dict(zip(task.rows, runner.collect(after, task.sequences, predict_batch, share="none"), strict=True))


def _cross_entropy(log_probs: Tensor, targets: Tensor) -> Tensor:
    """Summed over positions, from [position, _TOP] log-probabilities and the teacher's probabilities."""
    targets = targets.to(log_probs.device)
    rest = (1 - log_probs.exp().sum(1)).clamp(min=1e-6).log()
    return -(targets * log_probs).sum() - ((1 - targets.sum(1)).clamp(min=0) * rest).sum()
