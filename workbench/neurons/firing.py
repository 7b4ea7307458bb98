"""How strongly chosen neurons fire on text."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from workbench.causal.activations import sweep
from workbench.core.metrics import check_finite
from workbench.core.model import Model
from workbench.core.tokens import Tokens
from workbench.neurons.meanings import Pole


def firing(model: Model, windows: Sequence[Tokens], poles: Sequence[Pole]) -> Iterator[tuple[int, Tensor]]:
    """Each window's number, with its [token, pole] activations × signs, or 0 if less. First tokens are left out."""
    columns: dict[str, list[int]] = {}
    for column, pole in enumerate(poles):
        columns.setdefault(pole.neuron.site, []).append(column)
    indexes, signs = torch.tensor([(pole.neuron.index, pole.sign) for pole in poles]).T
    for batch, seen in sweep(model, windows, list(columns)):
        values = torch.empty(batch.frame.ids.numel(), len(poles))
        for site, own in columns.items():
            values[:, own] = seen[site][:, indexes[own]].float().cpu()
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            yield row, (check_finite(values[nodes[1:]]) * signs).clamp(min=0)
