"""The permutation test: is one model closer to the other than copies of it with shuffled neurons are?"""

import math

import numpy as np

from workbench.core.onednn import cross_products
from workbench.lineage.matching import distinct, normalise
from workbench.lineage.sources import Part, Source
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress

_FEWEST, _MOST = 1999, 200_000  # copies


def copies_for(level: float) -> int:
    """How many shuffled copies make the smallest possible p-value at most half of `level`."""
    if 2 / level > _MOST:
        raise WorkbenchError(
            f"The permutation test cannot reach the corrected level of {level:.2g} with {_MOST:,} copies. "
            "Raise alpha, or choose the 'weights' test."
        )
    return max(math.ceil(2 / level) - 1, _FEWEST)


def permutation_log_p(a: Source, b: Source, copies: int, rng: np.random.Generator) -> float | None:
    """The statistic is the squared distance between the MLPs' weights, in blocks at the same position.

    Shuffling changes only the distance's cross term, a sum over one table of inner products, so no copy is built.
    Only distinct live neurons count. None if there are too few for shuffling to change anything.
    """
    others: list[Part] = ["down", "gate"] if a.anatomy.spec.gated else ["down"]
    depth = min(a.anatomy.n_layers, b.anatomy.n_layers)
    closeness = np.zeros(1 + copies)  # the model itself, then its copies
    with progress("Permutation test", depth, "block") as bar:
        for block in range(depth):
            ups = a.neurons(block, "up"), b.neurons(block, "up")
            table = cross_products(ups[0].T, ups[1].T).numpy()
            for part in others:
                table += cross_products(a.neurons(block, part).T, b.neurons(block, part).T).numpy()
            ours, theirs = (distinct(rng, normalise(up)) for up in ups)
            neurons = np.intersect1d(ours, theirs)
            for copy in range(1 + copies):
                order = rng.permutation(neurons) if copy else neurons
                closeness[copy] += table[neurons, order].sum(dtype=np.float64)
            bar.update()
    closer, tied = (closeness[1:] > closeness[0]).sum(), (closeness[1:] == closeness[0]).sum()
    return None if tied == copies else math.log((1 + closer + rng.integers(tied + 1)) / (1 + copies))
