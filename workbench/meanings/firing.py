"""How strongly chosen neurons fire on text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from workbench.causal.activations import iter_activations
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.meanings.vectors import SignedNeuron


def firing(
    model: Model, windows: Sequence[Tokens], signed_neurons: Sequence[SignedNeuron]
) -> Iterator[tuple[int, Tensor]]:
    """Yield each window's number and its [token, neuron] max(activation × sign, 0), without its first token."""
    columns: dict[str, list[int]] = {}
    for column, signed in enumerate(signed_neurons):
        columns.setdefault(signed.neuron.site, []).append(column)
    indexes, signs = torch.tensor([(signed.neuron.index, signed.sign) for signed in signed_neurons]).T
    for batch, seen in iter_activations(model, windows, list(columns)):
        values = torch.empty(batch.layout.ids.numel(), len(signed_neurons))
        for site, own in columns.items():
            values[:, own] = seen[site][:, indexes[own]].float().cpu()
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            yield row, (check_finite(values[nodes[1:]]) * signs).clamp(min=0)
