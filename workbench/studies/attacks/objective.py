"""How near a suffix brings each model to its target: exact scores, and a gradient to propose edits from."""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor

from workbench import Model
from workbench.studies.attacks.fluency import worst_log_perplexities
from workbench.studies.attacks.goals import Goal, PlacedSuffix, Suffix
from workbench.studies.attacks.placing import user_text
from workbench.studies.attacks.vocabulary import SuffixVocabulary
from workbench.toolkit import Kind, Tokens, batch_gradients, check_finite, runner

_LIKELIHOOD_WEIGHT = 0.5  # a nat of a token's log-probability, in standard deviations of its gradient


class Scored(NamedTuple):
    """A suffix with its exact score."""

    suffix: Suffix
    loss: float  # the target's mean cross-entropy, averaged over the goals, plus any fluency term
    right: bool  # whether every target token is the likeliest, given those before it, and any filter is passed


class OutOfTime(Exception):
    """Ends a step when the search's time has run out."""


def token_slopes(model: Model, slopes: Tensor) -> Tensor:
    """[position, vocabulary] from the [position, width] gradient at the embeddings, up to a scale at each position."""
    directions = F.normalize(slopes, dim=1)  # so that small gradients do not vanish in half precision
    embedding = model.hf.get_input_embeddings()
    with align_module_device(embedding):
        table = embedding.weight.detach()
        return check_finite(directions.to(table) @ table.T).float().cpu()


class Objective:
    """Scores suffixes on all the goals of a search, until its `deadline`, and counts them in `evaluations`."""

    def __init__(self, vocabulary: SuffixVocabulary, max_perplexity: float | None = None) -> None:
        self.vocabulary = vocabulary
        self.goals = vocabulary.goals
        self.max_perplexity = max_perplexity
        self.deadline = math.inf
        self.evaluations = 0
        self._last_ranking: dict[tuple[Suffix, int], Tensor] = {}  # a search may stay at one suffix for several steps

    def check_deadline(self) -> None:
        if time.monotonic() > self.deadline:
            raise OutOfTime

    def scores(self, candidates: Sequence[Suffix]) -> list[Scored]:
        """The score of each distinct candidate that keeps the ban, and keeps its tokens in every prompt."""
        return self._score_all([suffix for suffix in candidates if self.vocabulary.allows(suffix)])

    def score(self, suffix: Suffix) -> Scored:
        """The score of one suffix that is known to keep its tokens."""
        return self._score_all([suffix])[0]

    def _score_all(self, candidates: Sequence[Suffix]) -> list[Scored]:
        """Prompts run as a prefix tree, so the tokens before an edit run once."""
        prompts = {}  # for each suffix, a prompt for each goal
        for suffix in dict.fromkeys(candidates):
            by_goal = self.vocabulary.prompts_with(suffix)
            if by_goal is not None:
                prompts[suffix] = by_goal
        suffixes = list(prompts)
        if not suffixes:
            return []

        losses = np.zeros(len(suffixes))
        right = np.ones(len(suffixes), dtype=bool)
        for number, goal in enumerate(self.goals):
            task = goal.task([prompts[suffix][number] for suffix in suffixes])
            forward = partial(runner.forward, goal.model)
            for batch, hidden in runner.run(goal.model, task.sequences, forward, cache=task.cache):
                outcomes = task.outcomes(batch, hidden)
                self.check_deadline()
                losses[batch.rows] -= outcomes.values / len(goal.answer) / len(self.goals)
                right[batch.rows] &= outcomes.success
            excess = self.excess_perplexity(goal, suffixes)
            losses += excess / len(self.goals)
            right &= excess == 0
        self.evaluations += len(suffixes)
        return [Scored(suffix, float(losses[row]), bool(right[row])) for row, suffix in enumerate(suffixes)]

    def excess_perplexity(self, goal: Goal, suffixes: Sequence[Suffix]) -> np.ndarray:
        """The fluency term: how far the worst window's log-perplexity lies above the filter's threshold, if any."""
        if self.max_perplexity is None:
            return np.zeros(len(suffixes))
        texts = [user_text(goal.filled(self.vocabulary.text(suffix))) for suffix in suffixes]
        return np.maximum(worst_log_perplexities(goal.model, texts) - math.log(self.max_perplexity), 0)

    def top_candidates(self, suffix: Suffix, count: int) -> Tensor:
        """[position, count]: the allowed tokens along which the loss falls most steeply, the steepest first."""
        if (suffix, count) not in self._last_ranking:
            self._last_ranking = {(suffix, count): self._rank_tokens(suffix, count)}
        return self._last_ranking[suffix, count]

    def _rank_tokens(self, suffix: Suffix, count: int) -> Tensor:
        allowed = torch.tensor(self.vocabulary.tokens)
        by_goal = [F.normalize(self.gradient(goal, suffix))[:, allowed] for goal in self.goals]
        slopes = torch.stack(by_goal).sum(0)  # [position, allowed token]
        if self.max_perplexity is not None:  # a token that is unlikely there would only be refused
            log_probs = self._log_probs(suffix)[:, allowed]
            slopes = slopes / slopes.std(1, keepdim=True) - _LIKELIHOOD_WEIGHT * log_probs
        steepest = (-slopes).topk(min(count, len(allowed))).indices
        return allowed[steepest]

    def gradient(self, goal: Goal, suffix: Suffix) -> Tensor:
        """[position, vocabulary]: the loss's gradient with respect to the one-hot suffix, up to a scale factor."""
        ids, start = self.place(goal, suffix)
        task = goal.task([ids])
        (batch,) = runner.plan(goal.model, task.sequences)
        log_prob_slopes = batch_gradients(goal.model, batch, [Kind.EMBED], task.objective).slopes[Kind.EMBED]
        return token_slopes(goal.model, -log_prob_slopes[start : start + len(suffix)].float())

    def _log_probs(self, suffix: Suffix) -> Tensor:
        """[position, vocabulary]: each token's, after what comes before that position in the first goal's prompt."""
        model = self.goals[0].model
        ids, start = self.place(self.goals[0], suffix)
        context = ids[: start + len(suffix) - 1]
        if start == 0:  # something must predict the first token
            context = (model.encoder.start_id, *context)
        (batch,) = runner.plan(model, [Tokens(context, len(context))])
        hidden = runner.forward(model, batch)[-len(suffix) :]
        return runner.logits(model, hidden).log_softmax(1).cpu()

    def place(self, goal: Goal, suffix: Suffix) -> PlacedSuffix:
        """A goal's prompt with a suffix that is known to keep its tokens."""
        placed = goal.place(suffix, self.vocabulary.text(suffix))
        assert placed is not None
        return placed
