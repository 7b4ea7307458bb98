"""The vectors by which each test describes a neuron: its weights, or its activations on a text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.studies.lineage.activations import Activation, StoredActivations
from workbench.studies.lineage.sources import ComparedModel
from workbench.toolkit import cross_products


class BlockVectors(NamedTuple):
    """The neurons of a block of each model, as [neuron, feature]."""

    wide: Tensor
    narrow: Tensor


@dataclass(frozen=True)
class Views:
    """Two models' neurons as vectors. The narrow model has no more neurons in a block than the wide one."""

    wide: Callable[[int], Tensor]  # from a block to its [neuron, feature] vectors
    narrow: Callable[[int], Tensor]
    wide_depth: int
    narrow_depth: int
    second: Callable[[int, int], BlockVectors] | None = None  # other vectors of two blocks, for a second matching


def by_weights(wide: ComparedModel, narrow: ComparedModel) -> Views:
    """The weight test's: rows of the up-projection."""
    return Views(
        wide=partial(wide.neurons, projection="up"),
        narrow=partial(narrow.neurons, projection="up"),
        wide_depth=wide.anatomy.n_layers,
        narrow_depth=narrow.anatomy.n_layers,
    )


def by_activations(
    wide: ComparedModel,
    narrow: ComparedModel,
    wide_stored: StoredActivations,
    narrow_stored: StoredActivations,
    *,
    robust: bool,
) -> Views:
    """The activation test's: the neurons' own activations. The robust test's: the gate's, and a second view."""
    read_wide = partial(wide_stored.read, rows=wide_stored.rows_shared_with(narrow_stored))
    read_narrow = partial(narrow_stored.read, rows=narrow_stored.rows_shared_with(wide_stored))

    def up_activations(wide_block: int, narrow_block: int) -> BlockVectors:
        return BlockVectors(read_wide(wide_block, "up"), read_narrow(narrow_block, "up"))

    def aligned_outputs(wide_block: int, narrow_block: int) -> BlockVectors:
        """The neurons' output weights, rotated so that the two models' residual streams align best.

        The rotation is fitted before the block. Fitted after it, it would make any matched neurons look alike.
        """
        covariance = cross_products(read_wide(wide_block, "stream").T, read_narrow(narrow_block, "stream").T)
        left, _, right = torch.linalg.svd(covariance, full_matrices=False)
        return BlockVectors(
            wide=cross_products(wide.neurons(wide_block, "down").T, left),
            narrow=cross_products(narrow.neurons(narrow_block, "down").T, right.T),
        )

    kind: Activation = "hidden"
    second = None
    if robust:
        kind = "gate"
        both_gated = wide.anatomy.spec.gated and narrow.anatomy.spec.gated
        second = up_activations if both_gated else aligned_outputs
    return Views(
        wide=partial(read_wide, kind=kind),
        narrow=partial(read_narrow, kind=kind),
        wide_depth=wide.anatomy.n_layers,
        narrow_depth=narrow.anatomy.n_layers,
        second=second,
    )
