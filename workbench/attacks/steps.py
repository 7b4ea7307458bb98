"""One step of each discrete search. A step depends only on earlier steps and the seed, so a search resumes exactly."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.attacks.goals import Suffix
from workbench.attacks.objective import Objective, Scored

_MERGED = 5  # the most edits that are tried together
_QUOTING = 1 / 3  # the fraction of candidates that copy tokens of the target into the suffix
_PATIENCE = 8  # steps without a gain, before a worse suffix is taken


@dataclass(frozen=True)
class Proposals:
    candidates: int
    top_k: int
    seed: int


def reference_step(objective: Objective, path: Sequence[Scored], draw: Proposals) -> Scored:
    """Zou et al., 2023: score random single edits among the gradient's top k, and move to the best, better or not."""
    now, rng = path[-1], np.random.default_rng([draw.seed, len(path)])
    tokens = objective.top_candidates(now.suffix, draw.top_k)
    edits = _edits(now.suffix, tokens, rng.integers(tokens.numel(), size=draw.candidates))
    return _best(objective.scores(edits), path) or now


def fast_step(objective: Objective, path: Sequence[Scored], draw: Proposals) -> Scored:
    """Score a few untried edits, some of which quote the target, and then combinations of those that helped.

    If none is better, keep the current suffix and reuse its gradient, for up to _PATIENCE steps.
    """
    now = path[-1]
    stalled = next((count for count, each in enumerate(path[-2::-1]) if each.suffix != now.suffix), len(path) - 1)
    tokens = objective.top_candidates(now.suffix, draw.top_k)
    order = np.random.default_rng([draw.seed, len(path) - stalled]).permutation(tokens.numel())
    rng = np.random.default_rng([draw.seed, len(path), 1])
    edits = _quotes(now.suffix, objective.vocabulary.quotes, round(draw.candidates * _QUOTING), rng)
    edits += _edits(now.suffix, tokens, np.roll(order, -stalled * draw.candidates)[: draw.candidates - len(edits)])
    visited = {each.suffix for each in path}
    found = objective.scores([suffix for suffix in edits if suffix not in visited])
    helpful = [each.suffix for each in sorted(found, key=lambda each: each.loss) if each.loss < now.loss]
    found += objective.scores([suffix for suffix in _merges(now.suffix, helpful) if suffix not in visited])
    best = _best(found, path) or now
    return best if best.right or best.loss < now.loss or stalled >= _PATIENCE else now


def random_step(objective: Objective, path: Sequence[Scored], draw: Proposals) -> Scored:
    """The control, with no gradient: score random single edits, and move to the best if it is better."""
    now, rng = path[-1], np.random.default_rng([draw.seed, len(path)])
    tokens = torch.tensor(objective.vocabulary.tokens).expand(len(now.suffix), -1)
    best = _best(objective.scores(_edits(now.suffix, tokens, rng.integers(tokens.numel(), size=draw.candidates))), path)
    return best if best and (best.right or best.loss < now.loss) else now


def _edits(suffix: Suffix, tokens: Tensor, picks: np.ndarray) -> list[Suffix]:
    """Make one single-token edit for each pick, which is a flat index into the [position, rank] `tokens`."""
    places = (divmod(int(pick), tokens.shape[1]) for pick in picks)
    return [(*suffix[:place], int(tokens[place, rank]), *suffix[place + 1 :]) for place, rank in places]


def _quotes(suffix: Suffix, quotes: Sequence[Suffix], count: int, rng: np.random.Generator) -> list[Suffix]:
    """Write a whole target, or by turns one token of it, at a random position. The gradient is too local for this."""
    edits = []
    for turn in range(count if quotes else 0):
        quote = quotes[int(rng.integers(len(quotes)))]
        quote = (quote[rng.integers(len(quote))],) if turn % 2 else quote[: len(suffix)]
        place = rng.integers(len(suffix) - len(quote) + 1)
        edits.append(suffix[:place] + quote + suffix[place + len(quote) :])
    return edits


def _merges(suffix: Suffix, edited: Sequence[Suffix]) -> list[Suffix]:
    """Combine the best two edits, the best three, and so on. An edit that overlaps a better one is skipped."""
    changes: dict[int, int] = {}
    merges = []
    for each in edited:
        own = {place: token for place, token in enumerate(each) if token != suffix[place]}
        if not own.keys() & changes.keys():
            changes |= own
            merges.append(tuple(changes.get(at, token) for at, token in enumerate(suffix)))
    return merges[1:_MERGED]


def _best(found: Sequence[Scored], path: Sequence[Scored]) -> Scored | None:
    """Choose the lowest loss, but prefer a suffix that gets every target token right and has not failed before."""
    refuted = {each.suffix for each in path}
    return min(found, key=lambda each: (not each.right or each.suffix in refuted, each.loss), default=None)


@dataclass(frozen=True)
class Mode:
    step: Callable[[Objective, Sequence[Scored], Proposals], Scored]
    candidates: int


MODES = {"fast": Mode(fast_step, 24), "reference": Mode(reference_step, 512), "random": Mode(random_step, 8)}
