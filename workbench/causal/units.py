"""Units, which are the things that can be ablated, such as neurons and attention heads. An index numbers many."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import total_ordering
from itertools import accumulate
from numbers import Integral
from typing import Any, ClassVar, Generic, Self, SupportsInt, TypeVar

import torch
from torch import Tensor

from workbench.core import sites, structure
from workbench.core.dictionary import FEATURES
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError
from workbench.support.results import Serialisable


@total_ordering
@dataclass(frozen=True)
class Unit(Serialisable):
    """Units of all kinds sort together, in the order in which they run."""

    layer: int
    index: int
    kind: ClassVar[str]
    _site_kind: ClassVar[str]
    _derived: ClassVar[tuple[str, ...]] = ("kind",)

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

    def sibling(self, index: int) -> Self:
        """Another unit of the same site."""
        return replace(self, index=index)

    def __lt__(self, other: "Unit") -> bool:
        return self._order < other._order if isinstance(other, Unit) else NotImplemented

    @property
    def _order(self) -> tuple[int, int, int]:
        return self.layer, sites.site_order(self.site), self.index

    def __str__(self) -> str:
        return f"L{self.layer}.{type(self).__name__[0]}{self.index}"


class Neuron(Unit):
    """One coordinate of the input to an MLP's down-projection. A layer of experts numbers them expert by expert."""

    kind, _site_kind = "neuron", structure.NEURONS
    _derived = ()  # in JSON, a unit with no kind is a neuron


class Head(Unit):
    """One query head's slice of the input to the attention's output projection."""

    kind, _site_kind = "head", structure.HEADS


class Expert(Unit):
    """The weight with which one expert's output counts for a token. It is 0 where the router chose other experts."""

    kind, _site_kind = "expert", structure.EXPERTS

    def neurons(self, model: Model) -> list[Neuron]:
        """This expert's own neurons."""
        check_units(model, self)
        each = model.layers[self.layer].neurons // model.layers[self.layer].experts
        return [Neuron(self.layer, self.index * each + own) for own in range(each)]


class RouterScore(Unit):
    """The router's logit for one expert, before the top few are chosen. Changing it can change the choice."""

    kind, _site_kind = "router score", structure.ROUTER


@dataclass(frozen=True)
class Feature(Unit):
    """One feature of the SAE that is attached at a layer's site of the kind `at`."""

    at: str = structure.RESID_POST
    kind = "feature"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at not in structure.PUBLIC:
            raise WorkbenchError(f"A Feature's at is a kind of site, such as 'hook_resid_post', not {self.at!r:.80}.")

    @property
    def site(self) -> str:
        return sites.site_name(self.layer, f"{self.at}.{FEATURES}")

    def __str__(self) -> str:
        return f"L{self.layer}.{self.at.replace('hook_', '')}.F{self.index}"


Units = Unit | Iterable[Unit]
U = TypeVar("U", bound=Unit)
# By the name that a user gives them, the kinds of site that hold units. Features lie wherever an SAE is attached.
KINDS = {"neurons": Neuron, "heads": Head, "experts": Expert, "router scores": RouterScore}


def unit_at(site_kind: str, layer: int, index: int) -> Unit:
    if (under := sites.under_features(site_kind)) != site_kind:
        return Feature(layer, index, under)
    return next(kind for kind in KINDS.values() if kind._site_kind == site_kind)(layer, index)


class UnitIndex(Generic[U]):
    """Gives every unit of some kinds a column, so that their scores can be one vector. A kind may be that of a site.

    index = UnitIndex(model, Neuron, Head)
    best = index.unit(index.join(scores_by_site).argmax())
    """

    def __init__(self, model: Model, *kinds: type[U] | str, layers: Iterable[int] | None = None) -> None:
        chosen = set(range(model.n_layers) if layers is None else layers)
        self._firsts: list[Any] = sorted(
            unit_at(kind, layer, 0)
            for kind in {each if isinstance(each, str) else each._site_kind for each in kinds}
            for layer in chosen.intersection(sites.layers_with(model, kind))
        )
        self._starts = [0, *accumulate(count_units(model, first.site) for first in self._firsts)]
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
        unit: U = self._firsts[at].sibling(int(column) - self._starts[at])
        return unit

    def join(self, by_site: Mapping[str, Tensor]) -> Tensor:
        """[column] on the CPU, from a [unit, ...] tensor at each site. A head's dimensions are added up."""
        return torch.cat([by_site[site].reshape(len(by_site[site]), -1).sum(1).cpu() for site in self.sites])


def count_units(model: Model, site: str) -> int:
    shape = sites.find_site(model, site).shape
    assert shape is not None
    return shape[0]


def check_units(model: Model, units: Any) -> list[Unit]:
    """Check that each unit exists in the model, and return the units as a list."""
    listed = list(units) if isinstance(units, Iterable) and not isinstance(units, str) else [units]
    counts: dict[str, int] = {}
    for unit in listed:
        if not isinstance(unit, Unit):
            raise WorkbenchError(
                f"Give wb.Neuron(layer, index) or wb.Head(layer, index), or another unit, not {unit!r:.80}."
            )
        if not 0 <= unit.layer < model.n_layers:
            raise WorkbenchError(f"{unit!r} is out of range: {model.name} has layers 0 to {model.n_layers - 1}.")
        if unit.site not in counts:
            counts[unit.site] = count_units(model, unit.site)
        if not 0 <= unit.index < counts[unit.site]:
            raise WorkbenchError(
                f"{unit!r} is out of range: layer {unit.layer} of {model.name} has "
                f"{unit.kind}s 0 to {counts[unit.site] - 1}."
            )
    return listed


def check_neurons(model: Model, neurons: Any) -> list[Neuron]:
    """Check that there is at least one neuron and no other unit, and return the neurons as a list."""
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
