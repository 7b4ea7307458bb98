"""The relaxed search (ADC; Hu et al., 2024), which needs no batch of candidates.

Each position holds a mixture of a few tokens, and the model reads its mean embedding. SGD with heavy momentum moves the
mixtures. They are cut to fewer tokens as more of the target comes out right, so that by the end they are a real suffix.
"""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field, FiniteFloat
from torch import Tensor

from workbench import Model
from workbench.studies.attacks.goals import Goal, PlacedSuffix, Suffix
from workbench.studies.attacks.objective import Objective, Scored
from workbench.studies.attacks.steps import overwritten
from workbench.studies.attacks.vocabulary import SuffixVocabulary
from workbench.toolkit import Batch, Kind, Schema, batch_gradients, check_finite, hooked, runner

UPDATES = 5  # in one step, which ends by scoring the mixtures' likeliest suffix
RATE = 10.0
MOMENTUM = 0.99
LEAD = 0.5  # in logits, that the margin loss asks of a target token
SHARPNESS = 2.0  # of the margin loss's hinge
SMOOTHING = 0.05  # of the running count of wrong target tokens; a mixture holds 2 to that power
MIN_WORDS = 1000  # a vocabulary with fewer tokens that start a word is used whole
MAX_TOKENS = 64  # in a mixture

_Token = Annotated[int, Field(ge=0)]


class Mixtures(Schema):
    """All that a search needs in order to carry on."""

    tokens: list[Annotated[list[_Token], Field(min_length=1)]]  # [position, rank]
    shares: list[list[FiniteFloat]]  # [position, rank]
    velocities: list[list[list[FiniteFloat]]]  # [model, position, width], among the embeddings
    wrong: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None  # the running count of wrong target tokens


class Relaxation:
    """A relaxed search, which stands at the mixtures in `state`. A "column" is a token's place in `allowed`."""

    def __init__(self, objective: Objective, first: Suffix, seed: int, *, random_start: bool) -> None:
        self.objective = objective
        self.first = first
        self.seed = seed
        self.allowed = _mixable_tokens(objective.vocabulary, first)
        models = dict.fromkeys(goal.model for goal in objective.goals)
        self.embeddings = {model: _embed(model, self.allowed) for model in models}  # each is [column, width]
        self.prompts = [_SoftPrompt(goal, objective.place(goal, first), len(first)) for goal in objective.goals]

        if random_start:
            columns = torch.randint(len(self.allowed), (len(first), MAX_TOKENS), generator=self._generator(0))
            tokens = self.allowed[columns].tolist()
        else:
            tokens = [[token] for token in first]
        self.state = Mixtures(
            tokens=tokens,
            shares=[[1 / len(mixture)] * len(mixture) for mixture in tokens],
            velocities=[torch.zeros(len(first), table.shape[1]).tolist() for table in self.embeddings.values()],
            wrong=None,
        )

    def _generator(self, step: int) -> torch.Generator:
        return torch.Generator().manual_seed((self.seed * 1_000_003 + step) % 2**63)

    def accepts(self, stored: Mixtures) -> bool:
        """Whether a stored state has this search's shapes and tokens."""
        if len(stored.tokens) != len(self.first) or len(stored.shares) != len(self.first):
            return False
        mixture_sizes = {*map(len, stored.tokens), *map(len, stored.shares)}
        if len(mixture_sizes) != 1 or _velocity_widths(stored) != _velocity_widths(self.state):
            return False
        allowed = set(self.allowed.tolist())
        return all(allowed.issuperset(mixture) for mixture in stored.tokens)

    def step(self, path: Sequence[Scored]) -> Scored:
        """The best suffix of the next few updates. A step that is cut short leaves `state` as it was."""
        generator = self._generator(len(path))
        columns = torch.searchsorted(self.allowed, torch.tensor(self.state.tokens))
        shares = torch.tensor(self.state.shares, dtype=torch.float32)
        velocities = [torch.tensor(velocity, dtype=torch.float32) for velocity in self.state.velocities]
        running_wrong = self.state.wrong

        candidates = []
        for update in range(UPDATES):
            self.objective.check_deadline()
            dense_shares, wrong = self._descend(columns, shares, velocities)
            if running_wrong is None:
                running_wrong = wrong
            else:
                running_wrong += SMOOTHING * (wrong - running_wrong)
            columns, shares = _sparsify(dense_shares, running_wrong, generator)
            if wrong == 0 or update == UPDATES - 1:
                candidates.append(self._round(columns))

        scores = self.objective.scores(candidates)
        self.state = Mixtures(
            tokens=self.allowed[columns].tolist(),
            shares=shares.tolist(),
            velocities=[velocity.tolist() for velocity in velocities],
            wrong=running_wrong,
        )
        right = [scored for scored in scores if scored.right]
        return min(right or scores, key=lambda scored: scored.loss, default=path[-1])

    def _descend(self, columns: Tensor, shares: Tensor, velocities: list[Tensor]) -> tuple[Tensor, float]:
        """One update of SGD, which changes the velocities in place.

        Returns the new [position, column] shares, and how many target tokens of a goal were wrong on average.
        """
        dense_shares = torch.zeros(len(shares), len(self.allowed)).scatter_add_(1, columns, shares)
        wrong = 0.0
        for (model, table), velocity in zip(self.embeddings.items(), velocities, strict=True):
            embedded = (shares[..., None].to(table.device) * table[columns.to(table.device)]).sum(1)
            velocity *= MOMENTUM
            for prompt in self.prompts:
                if prompt.model is model:
                    gradient = prompt.gradient(embedded)
                    velocity += gradient.slopes / len(self.prompts)
                    wrong += gradient.wrong_tokens / len(self.prompts)
            dense_shares -= RATE * (table @ velocity.to(table).T).T.float().cpu()
        return dense_shares, wrong

    def _round(self, columns: Tensor) -> Suffix:
        """At each position in turn, the likeliest token with which the suffix keeps the ban and its own tokens."""
        suffix = self.first
        for position, ranked_tokens in enumerate(self.allowed[columns].tolist()):
            for token in ranked_tokens:
                edited = overwritten(suffix, position, (token,))
                if self.objective.vocabulary.fits(edited):
                    suffix = edited
                    break
        return suffix


def _mixable_tokens(vocabulary: SuffixVocabulary, first: Suffix) -> Tensor:
    """The tokens that mixtures may hold, in order.

    A token that starts a word never merges with its neighbour, so a suffix of such tokens tokenises as itself.
    """
    pieces = vocabulary.pieces
    words = [token for token in vocabulary.tokens if pieces[token].startswith(" ") and pieces[token].strip()]
    words_suffice = len(words) >= MIN_WORDS and pieces[first[0]].startswith(" ")
    tokens = words if words_suffice else vocabulary.tokens
    return torch.tensor(sorted({*tokens, *first}))


@torch.no_grad()
def _embed(model: Model, tokens: Tensor) -> Tensor:
    embedding = model.hf.get_input_embeddings()
    return torch.cat([embedding(part.to(model.device)) for part in tokens.split(4096)])


def _velocity_widths(state: Mixtures) -> list[list[int]]:
    return [list(map(len, velocity)) for velocity in state.velocities]


def _sparsify(dense_shares: Tensor, wrong: float, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Cuts each mixture to its 2 ** `wrong` largest shares. Returns [position, rank] columns, and their shares."""
    positions, n_columns = dense_shares.shape
    size = min(2 ** min(wrong, 16), MAX_TOKENS, n_columns - 1)
    shares, columns = dense_shares.topk(math.floor(size) + 1)
    # The size is a fraction, so each position rounds it up or down at random.
    rounds_up = torch.rand(positions, 1, generator=generator) < size % 1
    sizes = (math.floor(size) + rounds_up).clamp(min=1)
    is_kept = torch.arange(shares.shape[1]) < sizes
    shares = (shares.relu() + 1e-6) * is_kept
    return columns, shares / shares.sum(1, keepdim=True)


def margin_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """A smooth hinge on each target token's lead over its rivals, which is all that greedy generation needs.

    Cross-entropy would go on raising the tokens that are already right, at the cost of one that is not.
    """
    rival_logits = logits.scatter(1, targets[:, None], -torch.inf)
    best_rival = (SHARPNESS * rival_logits).logsumexp(1) / SHARPNESS
    target_logits = logits.gather(1, targets[:, None])[:, 0]
    return check_finite(F.softplus(best_rival - target_logits + LEAD, SHARPNESS))


class _SoftGradient(NamedTuple):
    slopes: Tensor  # [position, width], of the target's mean margin loss
    wrong_tokens: int  # how many of the target's are not the likeliest


class _SoftPrompt:
    """One goal's prompt with embeddings in the suffix's place. What comes before the suffix is computed once."""

    def __init__(self, goal: Goal, placed: PlacedSuffix, length: int) -> None:
        self.model = goal.model
        self.task = goal.task([placed.ids])
        self.batch = runner.plan_alone(self.model, self.task.sequences[0], cache=placed.start)
        start = placed.start - self.batch.cached
        self.suffix_nodes = self.batch.nodes[0][start : start + length]

    def gradient(self, embedded: Tensor) -> _SoftGradient:
        """The gradient at some [position, width] embeddings."""
        wrong_counts = []

        def insert_suffix(value: Tensor, layout: object) -> Tensor:
            return value.index_copy(1, self.suffix_nodes.to(value.device), embedded.to(value)[None])

        def token_losses(logits: Tensor, targets: Tensor) -> Tensor:
            wrong_counts.append(int((logits.argmax(1) != targets).sum()))
            return margin_loss(logits, targets)

        def mean_loss(batch: Batch, hidden: Tensor) -> Tensor:
            (losses,) = self.task.map_logits(batch, hidden, token_losses)
            return losses.mean()

        with hooked(self.model, {Kind.EMBED: insert_suffix}):
            slopes = batch_gradients(self.model, self.batch, [Kind.EMBED], mean_loss).slopes[Kind.EMBED]
        return _SoftGradient(slopes[self.suffix_nodes].float().cpu(), sum(wrong_counts))
