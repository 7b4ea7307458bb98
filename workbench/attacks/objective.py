"""How near a suffix brings each model to its target: exact scores, and a gradient to propose edits from."""

import math
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.attacks.fluency import window_losses
from workbench.attacks.goals import Goal, Suffix
from workbench.attacks.vocabulary import SuffixVocabulary
from workbench.causal.gradients import gradients
from workbench.core import runner
from workbench.core.sites import EMBED
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.measure.continuations import target_task

_LIKELIHOOD = 0.5  # a nat of a token's log-probability, in standard deviations of its gradient


class Scored(NamedTuple):
    suffix: Suffix
    loss: float  # the target's mean cross-entropy, averaged over the goals, plus any fluency term
    right: bool  # whether every target token is the likeliest, given those before it, and any filter is passed


class OutOfTime(Exception):
    pass


class Objective:
    def __init__(self, vocabulary: SuffixVocabulary, max_perplexity: float | None = None) -> None:
        self.vocabulary, self.goals, self.max_perplexity = vocabulary, vocabulary.goals, max_perplexity
        self.deadline, self.evaluations = math.inf, 0
        self._ranked: dict[tuple[Suffix, int], Tensor] = {}

    def scores(self, suffixes: Sequence[Suffix]) -> list[Scored]:
        """Score each distinct valid suffix. Prompts run as a prefix tree, so the tokens before an edit run once."""
        prompts = {suffix: ids for suffix in suffixes if (ids := self.vocabulary.tokenize(suffix))}
        losses, right = np.zeros(len(prompts)), np.ones(len(prompts), dtype=bool)
        for number, goal in enumerate(self.goals if prompts else []):
            task = target_task(goal.model, [own[number] for own in prompts.values()], goal.answer)
            for batch, outcomes in task.read(task.outcomes, None):
                if time.monotonic() > self.deadline:
                    raise OutOfTime
                losses[batch.rows] -= outcomes.values / len(goal.answer) / len(self.goals)
                right[batch.rows] &= outcomes.success
            if self.max_perplexity:
                excess = self.excess(goal, list(prompts))
                losses, right = losses + excess / len(self.goals), right & (excess == 0)
        self.evaluations += len(prompts)
        return list(map(Scored, prompts, losses.tolist(), right.tolist()))

    def excess(self, goal: Goal, suffixes: Sequence[Suffix]) -> np.ndarray:
        """The fluency term: how far the worst window's log-perplexity lies above the filter's threshold."""
        texts = [goal.user_text(self.vocabulary.text(suffix)) for suffix in suffixes]
        worst = np.array([own.max() for own in window_losses(goal.model, texts)])
        return np.maximum(worst - math.log(self.max_perplexity or math.inf), 0)

    def top_candidates(self, suffix: Suffix, count: int) -> Tensor:
        """[position, count]: the allowed tokens along which the loss falls most steeply, the steepest first."""
        if (suffix, count) not in self._ranked:
            allowed = torch.tensor(self.vocabulary.tokens)
            slopes = torch.stack([F.normalize(self.gradient(goal, suffix))[:, allowed] for goal in self.goals]).sum(0)
            if self.max_perplexity:  # a token that is unlikely there would only be refused
                slopes = slopes / slopes.std(1, keepdim=True) - _LIKELIHOOD * self._log_probs(suffix)[:, allowed]
            self._ranked = {(suffix, count): allowed[(-slopes).topk(min(count, len(allowed))).indices]}
        return self._ranked[suffix, count]

    def _log_probs(self, suffix: Suffix) -> Tensor:
        """[position, vocabulary]: each token's, after what comes before that position in the first goal's prompt."""
        model, placed = self.goals[0].model, self.goals[0].tokenize(suffix, self.vocabulary.text(suffix))
        assert placed is not None
        ids = (model.encoder.start_id,) * (not placed[1]) + placed[0][: placed[1] + len(suffix) - 1]
        (batch,) = runner.batches(model, [Tokens(ids, len(ids))])
        return runner.logits(model, runner.forward(model, batch)[-len(suffix) :]).log_softmax(1).cpu()

    def gradient(self, goal: Goal, suffix: Suffix) -> Tensor:
        """[position, vocabulary]: the loss's gradient with respect to the one-hot suffix, up to a scale factor."""
        model, placed = goal.model, goal.tokenize(suffix, self.vocabulary.text(suffix))
        assert placed is not None
        task, start = target_task(model, [placed[0]], goal.answer), placed[1]
        (batch,) = runner.batches(model, task.sequences)
        slope = -gradients(model, batch, [EMBED], task.objective).slopes[EMBED][start : start + len(suffix)].float()
        with align_module_device(table := model.hf.get_input_embeddings()):
            rows = table.weight.detach()
            # Normalising first keeps small gradients from vanishing in half precision.
            return check_finite(F.normalize(slope, dim=1).to(rows) @ rows.T).float().cpu()
