"""The relaxed search (ADC; Hu et al., 2024), which needs no batch of candidates.

Each position holds a mixture of a few tokens, and the model reads its mean embedding. SGD with heavy momentum moves the
mixtures. They are cut to fewer tokens as more of the target comes out right, so that by the end they are a real suffix.
"""

import math
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat
from torch import Tensor

from workbench.attacks.goals import Goal, Suffix
from workbench.attacks.objective import Objective, OutOfTime, Scored
from workbench.causal.gradients import gradients
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout
from workbench.core.sites import EMBED
from workbench.core.tensors import check_finite
from workbench.measure.continuations import target_task
from workbench.support.formats import Schema

UPDATES = 5  # in one step, which ends by scoring the mixtures' likeliest suffix
RATE, MOMENTUM = 10.0, 0.99
LEAD, SHARPNESS = 0.5, 2.0  # of the margin loss, in logits
SMOOTHING = 0.05  # of the running count of wrong target tokens; a mixture holds 2 to that power
MIN_WORDS = 1000  # a vocabulary with fewer tokens that start a word is used whole
MAX_TOKENS = 64  # in a mixture


class Mixtures(Schema):
    """All that a search needs in order to carry on."""

    tokens: list[Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1)]]  # [position, rank]
    shares: list[list[FiniteFloat]]
    velocities: list[list[list[FiniteFloat]]]  # [model, position, width], among the embeddings
    wrong: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None


class Relaxation:
    def __init__(self, objective: Objective, first: Suffix, seed: int, given: bool) -> None:
        """Unless the first suffix was `given` by the user, it starts from random mixtures."""
        vocabulary = objective.vocabulary
        self.objective, self.first, self.seed = objective, first, seed
        # A token that starts a word never merges with its neighbour, so a suffix of such tokens tokenises as itself.
        words = [token for token in vocabulary.tokens if (text := vocabulary.pieces[token])[0] == " " and text.strip()]
        leads = vocabulary.pieces[first[0]][0] == " "
        self.allowed = torch.tensor(
            sorted({*(words if len(words) >= MIN_WORDS and leads else vocabulary.tokens), *first})
        )
        self.models = list(dict.fromkeys(goal.model for goal in objective.goals))
        self.tables = []
        for model in self.models:
            with torch.no_grad():
                rows = [model.hf.get_input_embeddings()(ids.to(model.device)) for ids in self.allowed.split(4096)]
            self.tables.append(torch.cat(rows))
        self.passes = [_SoftPass(goal, first, vocabulary.text(first)) for goal in objective.goals]
        drawn = torch.randint(len(self.allowed), (len(first), MAX_TOKENS), generator=self._generator(0))
        tokens = [[token] for token in first] if given else self.allowed[drawn].tolist()
        self.state = Mixtures(
            tokens=tokens,
            shares=[[1 / len(own)] * len(own) for own in tokens],
            velocities=[[[0.0] * table.shape[1]] * len(first) for table in self.tables],
            wrong=None,
        )

    def accepts(self, state: Mixtures) -> bool:
        """Whether a stored state has this search's shapes and tokens."""
        shapes = [[list(map(len, own)) for own in each.velocities] for each in (state, self.state)]
        widths = {*map(len, state.tokens), *map(len, state.shares)}
        known = {token for own in state.tokens for token in own} <= set(self.allowed.tolist())
        return (
            known
            and shapes[0] == shapes[1]
            and len(widths) == 1
            and len(state.tokens) == len(state.shares) == len(self.state.tokens)
        )

    def _generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed((self.seed * 1_000_003 + step) % 2**63)

    def step(self, path: Sequence[Scored]) -> tuple[Scored, Mixtures]:
        """The best suffix of the next few updates, and the state after them, which the caller then sets."""
        generator, wrong = self._generator(len(path)), self.state.wrong
        columns = torch.searchsorted(self.allowed, torch.tensor(self.state.tokens))
        shares = torch.tensor(self.state.shares, dtype=torch.float32)
        velocities = [torch.tensor(own, dtype=torch.float32) for own in self.state.velocities]
        suffixes = []
        for update in range(UPDATES):
            if time.monotonic() > self.objective.deadline:
                raise OutOfTime
            moved, errors = torch.zeros(len(shares), len(self.allowed)).scatter_add_(1, columns, shares), 0.0
            for model, table, velocity in zip(self.models, self.tables, velocities, strict=True):
                embedded = (shares[..., None].to(table.device) * table[columns.to(table.device)]).sum(1)
                velocity *= MOMENTUM
                for own in (each for each in self.passes if each.goal.model is model):
                    slope, missed = own.gradient(embedded)
                    velocity += slope / len(self.passes)
                    errors += missed / len(self.passes)
                moved -= RATE * (table @ velocity.to(table).T).T.float().cpu()
            wrong = errors if wrong is None else wrong + SMOOTHING * (errors - wrong)
            size = min(2 ** min(wrong, 16), MAX_TOKENS, len(self.allowed) - 1)
            shares, columns = moved.topk(math.floor(size) + 1)
            counts = math.floor(size) + (torch.rand(len(shares), 1, generator=generator) < size % 1)
            shares = (shares.relu() + 1e-6) * (torch.arange(shares.shape[1]) < counts.clamp(min=1))
            shares /= shares.sum(1, keepdim=True)
            if not errors or update == UPDATES - 1:
                suffixes.append(self._rounded(self.allowed[columns].tolist()))
        found = self.objective.scores(suffixes)
        state = Mixtures(
            tokens=self.allowed[columns].tolist(),
            shares=shares.tolist(),
            velocities=[own.tolist() for own in velocities],
            wrong=wrong,
        )
        return min(found, key=lambda each: (not each.right, each.loss), default=path[-1]), state

    def _rounded(self, ranked: list[list[int]]) -> Suffix:
        """At each position in turn, the likeliest token with which the suffix keeps the ban and its own tokens."""
        suffix = self.first
        for at, tokens in enumerate(ranked):
            edits = ((*suffix[:at], token, *suffix[at + 1 :]) for token in tokens)
            suffix = next(filter(self.objective.vocabulary.fits, edits), suffix)
        return suffix


def margin_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """A smooth hinge on each target token's lead over its rivals, which is all that greedy generation needs.

    Cross-entropy would go on raising the tokens that are already right, at the cost of one that is not.
    """
    rivals = (SHARPNESS * logits.scatter(1, targets[:, None], -torch.inf)).logsumexp(1) / SHARPNESS
    return check_finite(F.softplus(rivals - logits.gather(1, targets[:, None])[:, 0] + LEAD, SHARPNESS))


class _SoftPass:
    """One goal's prompt with embeddings in the suffix's place. What comes before the suffix is computed once."""

    def __init__(self, goal: Goal, first: Suffix, text: str) -> None:
        placed, model = goal.tokenize(first, text), goal.model
        assert placed is not None
        self.goal, self.task = goal, target_task(model, [placed[0]], goal.answer)
        self.batch = runner.alone(model, self.task.sequences[0], placed[1])
        self.nodes = self.batch.nodes[0][placed[1] - self.batch.cached :][: len(first)]

    def gradient(self, embedded: Tensor) -> tuple[Tensor, int]:
        """That of the target's mean margin loss, and how many target tokens are not the likeliest."""
        missed = []

        def read(logits: Tensor, targets: Tensor) -> Tensor:
            missed.append(int((logits.argmax(1) != targets).sum()))
            return margin_loss(logits, targets)

        def loss(batch: Batch, hidden: Tensor) -> Tensor:
            return self.task.map_logits(batch, hidden, read)[0].mean()

        with hooked(self.goal.model, {EMBED: partial(self._placed, embedded)}):
            found = gradients(self.goal.model, self.batch, [EMBED], loss)
        return found.slopes[EMBED][self.nodes].float().cpu(), sum(missed)

    def _placed(self, embedded: Tensor, value: Tensor, layout: TokenLayout) -> Tensor:
        return value.index_copy(1, self.nodes.to(value.device), embedded.to(value)[None])
