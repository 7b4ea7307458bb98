"""Matching the neurons of two models, block by block (Zhu, Ahmed, Kuditipudi and Liang, 2025).

1. Describe each neuron by a vector: its weights, or its activations on a text.
2. Screen all pairs of blocks with a few neurons, and keep the promising ones.
3. In each of those, match neurons by a linear assignment on |cosine|.
4. If the models are independent, that matching is a random one. Spearman's test says whether it follows the neurons'
   own order instead, or a second matching that was made from other vectors.

The screen cannot see the order of the neurons, so choosing pairs by it does not bias step 4.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from workbench.core.onednn import cross_products
from workbench.lineage.statistics import spearman_log_p
from workbench.support.progress import progress

FEWEST = 8  # a block with fewer distinct live neurons than this is not tested
_PROBES = 32  # the neurons of each block that the screen uses
# Independent models learn a few of the same neurons (Gurnee et al., 2024), and two matchings agree on those. Up to this
# fraction of the sampled neurons may therefore agree without counting as evidence.
_UNIVERSAL = 0.1

Pair = tuple[int, int]
View = Callable[[int], Tensor]  # from a block to its [neuron, feature] vectors


@dataclass(frozen=True)
class Views:
    """Two models' neurons as vectors. The second model has no more neurons in a block than the first."""

    wide: View
    narrow: View
    depths: Pair
    again: Callable[[int, int], tuple[Tensor, Tensor]] | None = None  # vectors for a second matching of two blocks


def normalise(vectors: Tensor) -> Tensor:
    """Scale each row to length 1. A row so small that its squares nearly underflow is dead, and becomes zero."""
    sizes = vectors.square().sum(1, keepdim=True).sqrt_()
    return vectors / sizes.where(sizes > 1e-15, torch.inf)


def distinct(rng: np.random.Generator, *views: Tensor) -> np.ndarray:
    """The indexes of a block's distinct live neurons, shuffled. Of several duplicates, only one is kept.

    Dead and duplicate neurons tie, so they would be matched by index, which can agree even in independent models.
    """
    order = rng.permutation(len(views[0]))
    for vectors in views:
        directions = torch.from_numpy(rng.standard_normal((vectors.shape[1], 8), dtype=np.float32))
        marks = (vectors @ directions).abs().numpy()[order]
        _, first = np.unique(marks.round(4), axis=0, return_index=True)
        order = order[np.sort(first[marks[first].any(1)])]
    return order


def _assigned(narrow: Tensor, wide: Tensor, candidates: np.ndarray) -> np.ndarray:
    """Assign a different candidate to each neuron of the narrow block, so that the sum of |cosine| is greatest."""
    costs = cross_products(narrow.T, wide.T).abs_().neg_().numpy().take(candidates, axis=1)
    chosen: np.ndarray = candidates[linear_sum_assignment(costs)[1]]
    return chosen


def screen(views: Views, rng: np.random.Generator) -> np.ndarray:
    """[wide block, narrow block]: the mean |cosine| between a few narrow neurons and their nearest wide neurons."""
    probes, found = [], np.zeros(views.depths)
    with progress("Screening blocks", sum(views.depths), "block") as bar:
        for block in range(views.depths[1]):
            vectors = normalise(views.narrow(block))
            probes.append(vectors[distinct(rng, vectors)[:_PROBES]])
            bar.update()
        stacked, sizes = torch.cat(probes), [len(part) for part in probes]
        for block in range(views.depths[0] if len(stacked) else 0):
            nearest = cross_products(stacked.T, normalise(views.wide(block)).T).abs_().amax(1)
            found[block] = [float(part.sum()) / max(len(part), 1) for part in nearest.split(sizes)]
            bar.update()
    return found


def candidate_pairs(similarity: np.ndarray) -> tuple[list[Pair], list[Pair]]:
    """Pairs that use no block twice, so their p-values are independent; then the other best pairs of each block."""
    rows, columns = linear_sum_assignment(similarity, maximize=True)
    disjoint = list(zip(rows.tolist(), columns.tolist(), strict=True))
    best = {*enumerate(similarity.argmax(1).tolist())}
    best |= {(row, column) for column, row in enumerate(similarity.argmax(0).tolist())}
    return disjoint, sorted(best - set(disjoint))


def pair_log_p(views: Views, pair: Pair, most: int | None, rng: np.random.Generator) -> float | None:
    """The log p-value of two blocks, from up to `most` neurons of the narrow one. None if too few are alive."""
    both = [(views.wide(pair[0]), views.narrow(pair[1])), *([views.again(*pair)] if views.again else [])]
    wides, narrows = ([normalise(vectors) for vectors in side] for side in zip(*both, strict=True))
    candidates = distinct(rng, *wides)
    sample = distinct(rng, *narrows)[: len(candidates)][:most]
    if len(sample) < FEWEST:
        return None
    orders = [sample]
    for wide, narrow in zip(wides, narrows, strict=True):
        orders.append(_assigned(narrow[sample], wide, rng.permutation(candidates)))  # the solver breaks ties by index
    one, other = orders[-2:]
    excused = np.flatnonzero(one == other)[: int(_UNIVERSAL * len(sample)) if views.again else 0]
    return spearman_log_p(np.delete(one, excused), np.delete(other, excused))


def match_neurons(views: Views, pair: Pair) -> list[int | None]:
    """For each neuron of the narrow block, the one that it matches in the wide block. None for a dead one."""
    wide, narrow = normalise(views.wide(pair[0])), normalise(views.narrow(pair[1]))
    alive = narrow.any(1).nonzero()[:, 0]
    found = dict(zip(alive.tolist(), _assigned(narrow[alive], wide, np.arange(len(wide))).tolist(), strict=True))
    return [found.get(neuron) for neuron in range(len(narrow))]
