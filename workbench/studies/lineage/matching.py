"""Matching the neurons of two models, block by block (Zhu, Ahmed, Kuditipudi and Liang, 2025).

1. Describe each neuron by a vector: its weights, or its activations on a text (`views.py`).
2. Screen all pairs of blocks with a few neurons, and keep the promising ones.
3. In each of those, match neurons by a linear assignment on |cosine|.
4. If the models are independent, that matching is a random one. Spearman's test says whether it follows the neurons'
   own order instead, or a second matching that was made from other vectors.

The screen cannot see the order of the neurons, so choosing pairs by it does not bias step 4.
"""

import math

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from workbench.studies.lineage.report import Finding
from workbench.studies.lineage.statistics import bonferroni, fisher_log_p, spearman_log_p
from workbench.studies.lineage.views import BlockVectors, Views
from workbench.toolkit import cross_products, progress

FEWEST_NEURONS = 8  # a block with fewer distinct live neurons than this is not tested
_PROBES = 32  # the neurons of each block that the screen uses
# Independent models learn a few of the same neurons (Gurnee et al., 2024), and two matchings agree on those. Up to this
# fraction of the sampled neurons may therefore agree without counting as evidence.
_UNIVERSAL_SHARE = 0.1

BlockPair = tuple[int, int]  # a block of the wide model, and one of the narrow model


def matching_test(
    views: Views, *, all_pairs: bool, sampled_neurons: int | None, rng: np.random.Generator, label: str
) -> Finding | None:
    """Steps 2 to 4, over all pairs of blocks or those at the same position. None if no pair has enough live neurons."""
    if all_pairs:
        similarity = _screen(views, rng)
        disjoint_pairs, other_pairs = _promising_pairs(similarity)
        tries = similarity.size
    else:
        similarity = None
        tries = min(views.wide_depth, views.narrow_depth)
        disjoint_pairs = [(block, block) for block in range(tries)]
        other_pairs = []

    by_pair = np.full((views.wide_depth, views.narrow_depth), np.nan)
    independent_log_ps = []
    with progress(label, len(disjoint_pairs) + len(other_pairs), "pair") as bar:
        for pair in disjoint_pairs + other_pairs:
            log_p = _pair_log_p(views, pair, sampled_neurons, rng)
            if log_p is not None:
                by_pair[pair] = bonferroni(log_p / math.log(10), tries)
                if pair in disjoint_pairs:
                    independent_log_ps.append(log_p)
            bar.update()
    if not independent_log_ps:
        return None
    log10_p = fisher_log_p(independent_log_ps) / math.log(10)
    return Finding(log10_p, exact=views.second is None, blocks=by_pair, similarity=similarity)


def _screen(views: Views, rng: np.random.Generator) -> np.ndarray:
    """[wide block, narrow block]: the mean |cosine| between a few narrow neurons and their nearest wide neurons."""
    similarity = np.zeros((views.wide_depth, views.narrow_depth))
    with progress("Screening blocks", views.wide_depth + views.narrow_depth, "block") as bar:
        probes_by_block = []
        for block in range(views.narrow_depth):
            vectors = normalise(views.narrow(block))
            probes_by_block.append(vectors[distinct_neurons(rng, vectors)[:_PROBES]])
            bar.update()
        probes = torch.cat(probes_by_block)
        probe_counts = [len(block_probes) for block_probes in probes_by_block]
        if len(probes) == 0:
            return similarity

        for block in range(views.wide_depth):
            cosines = cross_products(probes.T, normalise(views.wide(block)).T)  # [probe, wide neuron]
            nearest_by_block = cosines.abs_().amax(1).split(probe_counts)
            similarity[block] = [float(nearest.sum()) / max(len(nearest), 1) for nearest in nearest_by_block]
            bar.update()
    return similarity


def _promising_pairs(similarity: np.ndarray) -> tuple[list[BlockPair], list[BlockPair]]:
    """Pairs that use no block twice, so their p-values are independent; then the other best pairs of each block."""
    wide_blocks, narrow_blocks = linear_sum_assignment(similarity, maximize=True)
    disjoint = list(zip(wide_blocks.tolist(), narrow_blocks.tolist(), strict=True))
    best = set()
    for wide_block, narrow_block in enumerate(similarity.argmax(1).tolist()):
        best.add((wide_block, narrow_block))
    for narrow_block, wide_block in enumerate(similarity.argmax(0).tolist()):
        best.add((wide_block, narrow_block))
    return disjoint, sorted(best - set(disjoint))


def _pair_log_p(views: Views, pair: BlockPair, sampled_neurons: int | None, rng: np.random.Generator) -> float | None:
    """The log p-value of two blocks, from a sample of the narrow one's neurons. None if too few are alive."""
    wide_block, narrow_block = pair
    descriptions = [BlockVectors(views.wide(wide_block), views.narrow(narrow_block))]
    if views.second is not None:
        descriptions.append(views.second(wide_block, narrow_block))
    wide_vectors = [normalise(vectors.wide) for vectors in descriptions]
    narrow_vectors = [normalise(vectors.narrow) for vectors in descriptions]

    candidates = distinct_neurons(rng, *wide_vectors)
    sample = distinct_neurons(rng, *narrow_vectors)[: len(candidates)][:sampled_neurons]
    if len(sample) < FEWEST_NEURONS:
        return None
    matchings = []
    for wide, narrow in zip(wide_vectors, narrow_vectors, strict=True):
        shuffled = rng.permutation(candidates)  # as the solver breaks ties by index
        matchings.append(_assign(narrow[sample], wide, shuffled))

    if views.second is None:
        return spearman_log_p(sample, matchings[0])
    first, second = matchings
    excused = np.flatnonzero(first == second)[: int(_UNIVERSAL_SHARE * len(sample))]
    return spearman_log_p(np.delete(first, excused), np.delete(second, excused))


def trace_neurons(views: Views, pair: BlockPair) -> list[int | None]:
    """For each neuron of the narrow block, the one that it matches in the wide block. None for a dead one."""
    wide_block, narrow_block = pair
    wide = normalise(views.wide(wide_block))
    narrow = normalise(views.narrow(narrow_block))
    alive = narrow.any(1).nonzero()[:, 0]
    matched = _assign(narrow[alive], wide, candidates=np.arange(len(wide)))
    origins = dict(zip(alive.tolist(), matched.tolist(), strict=True))
    return [origins.get(neuron) for neuron in range(len(narrow))]


def _assign(narrow: Tensor, wide: Tensor, candidates: np.ndarray) -> np.ndarray:
    """A different candidate of the wide block for each narrow neuron, so that the sum of |cosine| is greatest."""
    costs = cross_products(narrow.T, wide.T).abs_().neg_().numpy().take(candidates, axis=1)
    _, columns = linear_sum_assignment(costs)
    return candidates.take(columns)


def normalise(vectors: Tensor) -> Tensor:
    """Scales each row to length 1. A row so small that its squares nearly underflow is dead, and becomes zero."""
    lengths = vectors.square().sum(1, keepdim=True).sqrt_()
    return vectors / lengths.where(lengths > 1e-15, torch.inf)


def distinct_neurons(rng: np.random.Generator, *descriptions: Tensor) -> np.ndarray:
    """A block's neurons that are alive and distinct in each description, shuffled. Of duplicates, only one is kept.

    Dead and duplicate neurons tie, so they would be matched by index, which can agree even in independent models.
    """
    neurons = rng.permutation(len(descriptions[0]))
    for vectors in descriptions:
        # A few random projections tell vectors apart, whatever their signs, far quicker than comparing them whole.
        directions = torch.from_numpy(rng.standard_normal((vectors.shape[1], 8), dtype=np.float32))
        signatures = (vectors @ directions).abs().numpy()[neurons]
        _, first_of_each = np.unique(signatures.round(4), axis=0, return_index=True)
        is_alive = signatures[first_of_each].any(1)
        neurons = neurons[np.sort(first_of_each[is_alive])]
    return neurons
