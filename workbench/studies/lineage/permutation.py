"""The permutation test: is one model closer to the other than copies of it with shuffled neurons are?"""

import math

import numpy as np

from workbench import WorkbenchError
from workbench.studies.lineage.matching import distinct_neurons, normalise
from workbench.studies.lineage.report import Finding
from workbench.studies.lineage.sources import ComparedModel, Projection
from workbench.toolkit import cross_products, progress

_FEWEST_COPIES = 1999
_MOST_COPIES = 200_000


def copies_for(level: float) -> int:
    """How many shuffled copies make the smallest possible p-value at most half of `level`."""
    if 2 / level > _MOST_COPIES:
        raise WorkbenchError(
            f"The permutation test cannot reach the corrected level of {level:.2g} with {_MOST_COPIES:,} copies. "
            "Raise alpha, or choose the 'weights' test."
        )
    return max(math.ceil(2 / level) - 1, _FEWEST_COPIES)


def permutation_test(a: ComparedModel, b: ComparedModel, copies: int, rng: np.random.Generator) -> Finding | None:
    """The statistic is the squared distance between the MLPs' weights, in blocks at the same position.

    Shuffling changes only the distance's cross term, a sum over one table of inner products, so no copy is built.
    Only distinct live neurons count. None if there are too few for shuffling to change anything.
    """
    depth = min(a.anatomy.n_layers, b.anatomy.n_layers)
    closeness = 0.0
    closeness_of_copies = np.zeros(copies)
    with progress("Permutation test", depth, "block") as bar:
        for block in range(depth):
            products = _inner_products(a, b, block)
            distinct_in_a = distinct_neurons(rng, normalise(a.neurons(block, "up")))
            distinct_in_b = distinct_neurons(rng, normalise(b.neurons(block, "up")))
            neurons = np.intersect1d(distinct_in_a, distinct_in_b)
            closeness += products[neurons, neurons].sum(dtype=np.float64)
            for copy in range(copies):
                closeness_of_copies[copy] += products[neurons, rng.permutation(neurons)].sum(dtype=np.float64)
            bar.update()

    closer = (closeness_of_copies > closeness).sum()
    tied = (closeness_of_copies == closeness).sum()
    if tied == copies:
        return None
    rank = 1 + closer + rng.integers(tied + 1)  # ties are broken at random
    return Finding(math.log(rank / (1 + copies)) / math.log(10), exact=True)


def _inner_products(a: ComparedModel, b: ComparedModel, block: int) -> np.ndarray:
    """[neuron of a, neuron of b], over all the weights that a neuron has."""
    projections: list[Projection] = ["up", "down"]
    if a.anatomy.spec.gated:
        projections.append("gate")
    products = np.zeros((a.anatomy.d_mlp, b.anatomy.d_mlp), dtype=np.float32)
    for projection in projections:
        products += cross_products(a.neurons(block, projection).T, b.neurons(block, projection).T).numpy()
    return products
