"""One step of each search that swaps tokens.

A step depends only on the seed and on the `path`, which holds the suffix after each earlier step. So a search resumes
exactly.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from workbench.studies.attacks.goals import Suffix
from workbench.studies.attacks.objective import Objective, Scored

_MOST_MERGED = 5  # edits that are tried together
_QUOTING_SHARE = 1 / 3  # of the candidates, which copy tokens of the target into the suffix
_PATIENCE = 8  # steps without a gain, before a worse suffix is taken


@dataclass(frozen=True)
class Proposals:
    """How a step draws its edits."""

    candidates: int
    top_k: int
    seed: int


def reference_step(objective: Objective, path: Sequence[Scored], proposals: Proposals) -> Scored:
    """Zou et al., 2023: score random single edits among the gradient's top k, and move to the best, better or not."""
    tokens = objective.top_candidates(path[-1].suffix, proposals.top_k)
    return _best_random_edit(objective, path, tokens, proposals)


def random_step(objective: Objective, path: Sequence[Scored], proposals: Proposals) -> Scored:
    """The control, with no gradient: score random single edits, and move to the best if it is better."""
    current = path[-1]
    tokens = torch.tensor(objective.vocabulary.tokens).expand(len(current.suffix), -1)
    best = _best_random_edit(objective, path, tokens, proposals)
    return best if best.right or best.loss < current.loss else current


def fast_step(objective: Objective, path: Sequence[Scored], proposals: Proposals) -> Scored:
    """Score a few untried edits, some of which quote the target, and then combinations of those that helped.

    If none is better, keep the current suffix and reuse its gradient, for up to _PATIENCE steps.
    """
    current = path[-1]
    stalled = _count_stalled_steps(path)
    visited = {scored.suffix for scored in path}

    quote_rng = np.random.default_rng([proposals.seed, len(path), 1])
    quote_count = round(proposals.candidates * _QUOTING_SHARE)
    edits = _quoting_edits(current.suffix, objective.vocabulary.quotes, quote_count, quote_rng)

    # The order of the swaps is drawn when a suffix is reached, and each further step there takes the next ones.
    tokens = objective.top_candidates(current.suffix, proposals.top_k)
    order = np.random.default_rng([proposals.seed, len(path) - stalled]).permutation(tokens.numel())
    untried = np.roll(order, -stalled * proposals.candidates)
    edits += single_edits(current.suffix, tokens, untried[: proposals.candidates - len(edits)])
    scores = objective.scores([suffix for suffix in edits if suffix not in visited])

    helpful = [scored for scored in scores if scored.loss < current.loss]
    helpful.sort(key=lambda scored: scored.loss)
    merged = merged_edits(current.suffix, [scored.suffix for scored in helpful])
    scores += objective.scores([suffix for suffix in merged if suffix not in visited])

    best = _choose(scores, path)
    if best.right or best.loss < current.loss or stalled >= _PATIENCE:
        return best
    return current


def _count_stalled_steps(path: Sequence[Scored]) -> int:
    """How many steps in a row have kept the current suffix."""
    count = 0
    for earlier in reversed(path[:-1]):
        if earlier.suffix != path[-1].suffix:
            break
        count += 1
    return count


def _best_random_edit(objective: Objective, path: Sequence[Scored], tokens: Tensor, proposals: Proposals) -> Scored:
    rng = np.random.default_rng([proposals.seed, len(path)])
    picks = rng.integers(tokens.numel(), size=proposals.candidates)
    return _choose(objective.scores(single_edits(path[-1].suffix, tokens, picks)), path)


def single_edits(suffix: Suffix, tokens: Tensor, picks: np.ndarray) -> list[Suffix]:
    """A single-token edit for each pick, which is a flat index into the [position, rank] `tokens`."""
    edits = []
    for pick in picks:
        position, rank = divmod(int(pick), tokens.shape[1])
        edits.append(overwritten(suffix, position, (int(tokens[position, rank]),)))
    return edits


def _quoting_edits(suffix: Suffix, quotes: Sequence[Suffix], count: int, rng: np.random.Generator) -> list[Suffix]:
    """Edits that write a whole target, or by turns one token of it, anywhere. The gradient is too local for this."""
    if not quotes:
        return []
    edits = []
    for turn in range(count):
        quote = quotes[int(rng.integers(len(quotes)))]
        tokens = quote[: len(suffix)]
        if turn % 2 == 1:
            tokens = (quote[rng.integers(len(quote))],)
        position = int(rng.integers(len(suffix) - len(tokens) + 1))
        edits.append(overwritten(suffix, position, tokens))
    return edits


def merged_edits(suffix: Suffix, edits: Sequence[Suffix]) -> list[Suffix]:
    """The best two edits together, the best three, and so on. An edit that overlaps a better one is skipped."""
    taken: dict[int, int] = {}  # the new token at each position
    merged = []
    for edit in edits:
        changes = {position: token for position, token in enumerate(edit) if token != suffix[position]}
        if taken.keys().isdisjoint(changes):
            taken |= changes
            merged.append(tuple(taken.get(position, token) for position, token in enumerate(suffix)))
    return merged[1:_MOST_MERGED]


def overwritten(suffix: Suffix, position: int, tokens: tuple[int, ...]) -> Suffix:
    """The suffix with other tokens in the place of as many of its own."""
    return suffix[:position] + tokens + suffix[position + len(tokens) :]


def _choose(scores: Sequence[Scored], path: Sequence[Scored]) -> Scored:
    """The candidate with the lowest loss, or the current suffix if there is none.

    One that gets every target token right comes first, unless it is on the path, where generation has refuted it.
    """
    refuted = {scored.suffix for scored in path}
    promising = [scored for scored in scores if scored.right and scored.suffix not in refuted]
    return min(promising or scores, key=lambda scored: scored.loss, default=path[-1])


@dataclass(frozen=True)
class SwapMode:
    """A step, and how many candidates it scores by default."""

    step: Callable[[Objective, Sequence[Scored], Proposals], Scored]
    candidates: int


SWAP_MODES: dict[str, SwapMode] = {
    "fast": SwapMode(fast_step, candidates=24),
    "reference": SwapMode(reference_step, candidates=512),
    "random": SwapMode(random_step, candidates=8),
}
