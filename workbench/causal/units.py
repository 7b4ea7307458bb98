"""Units, which are the things that can be ablated: neurons and attention heads. An index numbers many of them."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import total_ordering
from itertools import accumulate
from numbers import Integral
from typing import Any, ClassVar, Generic, SupportsInt, TypeVar

import torch
from torch import Tensor

from workbench.core import sites
from workbench.core.anatomy import by_input
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError
from workbench.support.results import Serialisable


@total_ordering
@dataclass(frozen=True)
class Unit(Serialisable):
    """Units of all kinds sort together, in the order in which they run."""

    layer: int
    index: int
    _site_kind: ClassVar[str]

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
        return sites.site_name(self.layer, self._site_kind)

    @property
    def kind(self) -> str:
        return type(self).__name__.lower()

    def __lt__(self, other: "Unit") -> bool:
        return self._order < other._order if isinstance(other, Unit) else NotImplemented

    @property
    def _order(self) -> tuple[int, int, int]:
        return self.layer, sites.PUBLIC.index(self._site_kind), self.index

    def __str__(self) -> str:
        return f"L{self.layer}.{type(self).__name__[0]}{self.index}"


class Neuron(Unit):
    """One coordinate of the input to an MLP's down-projection."""

    _site_kind = sites.NEURONS


class Head(Unit):
    """One query head's slice of the input to the attention's output projection."""

    _site_kind = sites.HEADS
    _derived = ("kind",)  # in JSON, a unit with no kind is a neuron


Units = Unit | Iterable[Unit]
U = TypeVar("U", bound=Unit)


class UnitIndex(Generic[U]):
    """Gives every unit of some kinds and layers a column, so that their scores can be one vector.

    index = UnitIndex(model, Neuron, Head)
    best = index.unit(index.join(scores_by_site).argmax())
    """

    def __init__(self, model: Model, *kinds: type[U], layers: Iterable[int] | None = None) -> None:
        chosen = range(model.n_layers) if layers is None else layers
        self._firsts = sorted({kind(layer, 0) for layer in chosen for kind in kinds})
        self._starts = [0, *accumulate(count_units(model, type(first), first.layer) for first in self._firsts)]
        self.columns = {first.site: slice(*self._starts[at : at + 2]) for at, first in enumerate(self._firsts)}
        self.sites = list(self.columns)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[U]:
        return map(self.unit, range(len(self)))

    def column(self, unit: U) -> int:
        return int(self.columns[unit.site].start + unit.index)

    def unit(self, column: SupportsInt) -> U:
        at = bisect_right(self._starts, int(column)) - 1
        return type(self._firsts[at])(self._firsts[at].layer, int(column) - self._starts[at])

    def join(self, by_site: Mapping[str, Tensor]) -> Tensor:
        """[column] on the CPU, from a [unit, ...] tensor at each site. A head's dimensions are added up."""
        return torch.cat([by_site[site].reshape(len(by_site[site]), -1).sum(1).cpu() for site in self.sites])


def count_units(model: Model, kind: type[Unit], layer: int) -> int:
    shape = sites.find_site(model, kind(layer, 0).site).shape
    assert shape is not None
    return shape[0]


def output_weights(model: Model, site: str) -> Tensor:
    """[unit, dimension, d_model]: what the units of a site write. A neuron has one dimension."""
    found = sites.find_site(model, site)
    assert found.shape is not None
    return by_input(found.module).unflatten(0, (found.shape[0], -1))


def check_units(model: Model, units: Any) -> list[Unit]:
    """Check that each unit exists in the model, and return the units as a list."""
    listed = list(units) if isinstance(units, Iterable) and not isinstance(units, str) else [units]
    counts: dict[str, int] = {}
    for unit in listed:
        if not isinstance(unit, Neuron | Head):
            raise WorkbenchError(f"Give wb.Neuron(layer, index) or wb.Head(layer, index), not {unit!r:.80}.")
        if unit.site not in counts:
            counts[unit.site] = count_units(model, type(unit), unit.layer % model.n_layers)
        if not (0 <= unit.layer < model.n_layers and 0 <= unit.index < counts[unit.site]):
            raise WorkbenchError(
                f"{unit!r} is out of range: {model.name} has layers 0 to {model.n_layers - 1}, "
                f"each with {unit.kind}s 0 to {counts[unit.site] - 1}."
            )
    return listed


def check_neurons(model: Model, neurons: Any) -> list[Neuron]:
    """Check that there is at least one neuron and no head, and return the neurons as a list."""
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
