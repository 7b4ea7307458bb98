"""The things that can be ablated: neurons and attention heads."""

from collections.abc import Iterable
from dataclasses import dataclass
from numbers import Integral
from typing import Any, ClassVar

from workbench.core import sites
from workbench.core.model import Model
from workbench.errors import WorkbenchError


@dataclass(frozen=True, order=True)
class Unit:
    layer: int
    index: int
    _kind: ClassVar[str]

    def __post_init__(self) -> None:
        for name in ("layer", "index"):
            value = getattr(self, name)
            value = value.item() if getattr(value, "ndim", None) == 0 else value
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise WorkbenchError(f"A {type(self).__name__}'s {name} must be a whole number, not {value!r}.")
            object.__setattr__(self, name, int(value))

    @property
    def site(self) -> str:
        """The site that holds this unit, at `index` on the axis after batch and position."""
        return sites.site_name(self.layer, self._kind)

    def __str__(self) -> str:
        return f"L{self.layer}.{type(self).__name__[0]}{self.index}"


class Neuron(Unit):
    """One coordinate of the input to an MLP's down-projection."""

    _kind = sites.NEURONS


class Head(Unit):
    """One query head's slice of the input to the attention's output projection."""

    _kind = sites.HEADS


Units = Unit | Iterable[Unit]


def check_units(model: Model, units: Any) -> list[Unit]:
    """The units as a list, each in range."""
    listed = list(units) if isinstance(units, Iterable) and not isinstance(units, str) else [units]
    for unit in listed:
        if not isinstance(unit, Neuron | Head):
            raise WorkbenchError(f"Give wb.Neuron(layer, index) or wb.Head(layer, index), not {unit!r:.80}.")
        noun, count = ("neurons", model.d_mlp) if isinstance(unit, Neuron) else ("heads", model.n_heads)
        if not (0 <= unit.layer < model.n_layers and 0 <= unit.index < count):
            raise WorkbenchError(
                f"{unit!r} is out of range: {model.name} has layers 0 to {model.n_layers - 1}, "
                f"each with {noun} 0 to {count - 1}."
            )
    return listed


def check_neurons(model: Model, neurons: Any) -> list[Neuron]:
    """At least one neuron, and no head."""
    listed: list[Any] = check_units(model, neurons)
    if not listed or not all(isinstance(unit, Neuron) for unit in listed):
        raise WorkbenchError(f"Give one or more of wb.Neuron(layer, index), and no heads, not {listed!r:.80}.")
    return listed


def by_site(units: Iterable[Unit]) -> dict[str, list[int]]:
    """The distinct indexes at each site."""
    indexes: dict[str, list[int]] = {}
    for unit in dict.fromkeys(units):
        indexes.setdefault(unit.site, []).append(unit.index)
    return indexes
