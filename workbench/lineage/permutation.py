"""The permutation test: is one model closer to the other than copies of it with shuffled neurons are?"""

import math

import numpy as np

from workbench.core.fastpath import moments
from workbench.core.progress import progress
from workbench.lineage.sources import Part, Source

COPIES = 1999


def permutation_log_p(a: Source, b: Source, rng: np.random.Generator) -> float | None:
    """The statistic is the squared distance between the MLPs' weights, in blocks at the same position.

    Shuffling changes only its cross term, which is a sum over one table of inner products. So no copy is built.
    None if shuffling changes nothing, as when all neurons are dead.
    """
    parts: list[Part] = ["up", "down", "gate"] if a.anatomy.layout.gated else ["up", "down"]
    neurons, depth = np.arange(a.anatomy.d_mlp), min(a.anatomy.n_layers, b.anatomy.n_layers)
    closeness = np.zeros(1 + COPIES)  # the model itself, then its copies
    with progress("Permutation test", depth, "block") as bar:
        for block in range(depth):
            table = sum(moments(a.neurons(block, part).T, b.neurons(block, part).T).numpy() for part in parts)
            for copy in range(1 + COPIES):
                order = rng.permutation(neurons) if copy else neurons
                closeness[copy] += np.asarray(table)[neurons, order].sum(dtype=np.float64)
            bar.update()
    closer, tied = (closeness[1:] > closeness[0]).sum(), (closeness[1:] == closeness[0]).sum()
    return None if tied == COPIES else math.log((1 + closer + rng.integers(tied + 1)) / (1 + COPIES))
