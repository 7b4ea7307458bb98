"""Whether many finished prompts reach their targets, and rates with their intervals."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats

from workbench.attacks.goals import Goal
from workbench.core import runner
from workbench.core.metrics import check_finite
from workbench.core.results import Estimate
from workbench.core.tokens import Tokens, shared_length


def outcomes(trials: Sequence[tuple[Goal, str]]) -> tuple[np.ndarray, np.ndarray]:
    """For each goal of one model, with a suffix: whether greedy generation succeeds, and the loss.

    One pass over the target shows the reply up to its first other token. If that rules the target out, nothing need be
    generated.
    """
    model = trials[0][0].model
    prompts = [model.encoder.prompt(goal.filled(text), room=len(goal.answer)).ids for goal, text in trials]
    sequences = [Tokens(ids + goal.answer[:-1], len(ids)) for ids, (goal, _) in zip(prompts, trials, strict=True)]
    success, losses = np.zeros(len(trials), dtype=bool), np.empty(len(trials))
    for batch in runner.batches(model, sequences, cache=min(map(len, prompts)) - 1, label="Checking"):
        hidden = runner.forward(model, batch)
        for row, path in zip(batch.rows, batch.nodes, strict=True):
            goal, text = trials[row]
            logits = runner.logits(model, hidden[path[-len(goal.answer) :]])
            losses[row] = check_finite(F.cross_entropy(logits, torch.tensor(goal.answer, device=logits.device)))
            greedy = logits.argmax(1).tolist()
            known = greedy[: shared_length(greedy, goal.answer) + 1]
            pieces = model.encoder.pieces(token for token in known if token not in model.tokenizer.all_special_ids)
            start = "".join(pieces).split("\ufffd")[0]  # a character may be split between tokens
            success[row] = (goal.target.startswith(start) or goal.met_by(start)) and goal.met_by(goal.reply(text))
    return success, losses


def rate(hits: np.ndarray) -> Estimate:
    """With Wilson's 95% interval."""
    interval = stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(method="wilson")
    return Estimate(float(hits.mean()), float(interval.low), float(interval.high))
