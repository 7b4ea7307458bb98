"""One sign of a neuron: which of the two matters, and how strongly it fires on text."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench import Model, Neuron
from workbench.studies.meanings.atlas import Atlas
from workbench.studies.meanings.statistics import SIGNS
from workbench.toolkit import (
    Batch,
    MarginTask,
    Tokens,
    UnitIndex,
    batch_gradients,
    check_finite,
    iter_activations,
    runner,
)


class SignedNeuron(NamedTuple):
    """One sign of one neuron. Its positive and negative activations often mean unrelated things."""

    neuron: Neuron
    sign: int


def both_signs(neurons: Sequence[Neuron]) -> list[SignedNeuron]:
    """Each neuron twice, its positive sign first."""
    signed_neurons = []
    for neuron in neurons:
        signed_neurons += [SignedNeuron(neuron, sign) for sign in SIGNS]
    return signed_neurons


def stronger_signs(atlas: Atlas, neurons: Sequence[Neuron]) -> list[SignedNeuron]:
    """The sign of each neuron's most extreme activation in the atlas."""
    signed_neurons = []
    for neuron in neurons:
        highest = atlas.tensors["peaks"][atlas.row(neuron), :, 0]  # [sign]
        signed_neurons.append(SignedNeuron(neuron, SIGNS[int(highest.argmax())]))
    return signed_neurons


def signs_on_cases(task: MarginTask, neurons: Sequence[Neuron]) -> list[SignedNeuron]:
    """The sign that each neuron has on the tokens where it moves the cases' margins most."""
    model = task.model
    index = UnitIndex(model, Neuron, layers={neuron.layer for neuron in neurons})

    def vote(batch: Batch) -> Tensor:
        """Each token votes for the sign of its activation, with the size of its contribution to the margin."""
        gradients = batch_gradients(model, batch, index.sites, task.objective)
        site_votes = {}
        for site, contributions in gradients.contributions().items():
            site_votes[site] = (contributions.abs() * gradients.activations[site].sign()).sum(0)
        return index.join(site_votes)

    votes = runner.total(model, task.sequences, vote, cache=0, label="Choosing signs")
    return [SignedNeuron(neuron, 1 if votes[index.column(neuron)] >= 0 else -1) for neuron in neurons]


def iter_firing(
    model: Model, windows: Sequence[Tokens], signed_neurons: Sequence[SignedNeuron]
) -> Iterator[tuple[int, Tensor]]:
    """Each window's number, and its [token, neuron] max(activation × sign, 0) without its first token. In any order."""
    site_columns: dict[str, list[int]] = {}
    for column, signed in enumerate(signed_neurons):
        site_columns.setdefault(signed.neuron.site, []).append(column)
    indexes = torch.tensor([signed.neuron.index for signed in signed_neurons])
    signs = torch.tensor([signed.sign for signed in signed_neurons])

    for batch, activations in iter_activations(model, windows, list(site_columns)):
        values = torch.empty(batch.layout.ids.numel(), len(signed_neurons))
        for site, columns in site_columns.items():
            values[:, columns] = activations[site][:, indexes[columns]].float().cpu()
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            yield row, (check_finite(values[nodes[1:]]) * signs).clamp(min=0)
