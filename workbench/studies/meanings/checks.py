"""Checks of the arguments that this study's functions share."""

from collections.abc import Iterable
from typing import Any

from workbench import Model, Neuron, WorkbenchError
from workbench.toolkit import check_units, hooks_in


def check_neurons(model: Model, neurons: Neuron | Iterable[Neuron]) -> list[Neuron]:
    """The neurons as a list. There must be at least one, and no other kind of unit."""
    units: list[Any] = check_units(model, neurons)
    if not units or not all(isinstance(unit, Neuron) for unit in units):
        raise WorkbenchError(f"Give one or more of wb.Neuron(layer, index), and no heads, not {units!r:.80}.")
    return units


def check_unedited(model: Model) -> None:
    """Fails inside a `with` block of hooks."""
    if hooks_in(model.hf):
        raise WorkbenchError(
            f"{model.name} has hooks, and an atlas describes the model as its weights have it. Leave the `with` block."
        )
