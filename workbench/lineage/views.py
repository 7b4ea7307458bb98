"""Which tests apply to two models, and the vectors by which each one describes a neuron."""

from functools import partial

import torch
from torch import Tensor

from workbench.core.onednn import cross_products
from workbench.lineage.activations import StoredActivations
from workbench.lineage.matching import Views
from workbench.lineage.sources import Source

TESTS = ("weights", "activations", "robust", "permutation")


def why_not_applicable(test: str, a: Source, b: Source) -> str | None:
    """Why a test does not apply, if it does not."""
    one, other = a.anatomy, b.anatomy
    if test in ("weights", "permutation") and one.d_model != other.d_model:
        return f"the models have {one.d_model} and {other.d_model} channels"
    if test == "permutation" and (one.d_mlp, one.spec.gated) != (other.d_mlp, other.spec.gated):
        return "the models' MLPs differ in shape"
    return None


def by_weights(wide: Source, narrow: Source) -> Views:
    depths = wide.anatomy.n_layers, narrow.anatomy.n_layers
    return Views(partial(wide.neurons, part="up"), partial(narrow.neurons, part="up"), depths)


def by_activations(
    wide: Source, narrow: Source, seen: tuple[StoredActivations, StoredActivations], robust: bool
) -> Views:
    depths = wide.anatomy.n_layers, narrow.anatomy.n_layers
    first, second = (partial(own.read, tokens=own.shared(other)) for own, other in (seen, seen[::-1]))

    def ups(one: int, other: int) -> tuple[Tensor, Tensor]:
        return first(one, "up"), second(other, "up")

    def outputs(one: int, other: int) -> tuple[Tensor, Tensor]:
        """The neurons' output weights, rotated so that the two models' residual streams align best.

        The rotation is fitted before the block. Fitted after it, it would make any matched neurons look alike.
        """
        covariance = cross_products(first(one, "stream").T, second(other, "stream").T)
        left, _, right = torch.linalg.svd(covariance, full_matrices=False)
        return cross_products(wide.neurons(one, "down").T, left), cross_products(
            narrow.neurons(other, "down").T, right.T
        )

    if not robust:
        return Views(partial(first, kind="hidden"), partial(second, kind="hidden"), depths)
    again = ups if seen[0].gated and seen[1].gated else outputs
    return Views(partial(first, kind="gate"), partial(second, kind="gate"), depths, again)
