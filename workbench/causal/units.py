"""Units, which are the things that can be ablated, such as neurons and attention heads. An index numbers many."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import total_ordering
from itertools import accumulate, pairwise
from numbers import Integral
from typing import Any, ClassVar, Generic, Self, SupportsInt, TypeVar

import torch
from torch import Tensor

from workbench.model import sites
from workbench.model.model import Model
from workbench.model.structure import Kind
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
            if getattr(value, "ndim", None) == 0:  # as from argmax
                value = value.item()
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
    def _order(self) -> tuple[int, tuple[int, bool], int]:
        return self.layer, sites.site_order(self.site), self.index

    def __str__(self) -> str:
        return f"L{self.layer}.{type(self).__name__[0]}{self.index}"


class Neuron(Unit):
    """One coordinate of the input to an MLP's down-projection, printed as `L17.N566`.

    Attributes:
        layer, index: Both count from 0. A layer of experts numbers its neurons expert by expert.
        site: The name of the site that holds it.
    """

    kind = "neuron"
    _site_kind = Kind.NEURONS
    _derived = ()  # in JSON, a unit with no kind is a neuron


class Head(Unit):
    """One query head's slice of the input to attention's output projection, printed as `L3.H1`.

    Attributes:
        layer, index: Both count from 0.
        site: The name of the site that holds it.
    """

    kind = "head"
    _site_kind = Kind.HEADS


class Expert(Unit):
    """The weight with which one expert's output counts for a token, printed as `L3.E7`. It is 0 where the router chose
    other experts.

    Attributes:
        layer, index: Both count from 0.
        site: The name of the site that holds it.
        neurons: Given the model, lists this expert's own neurons.
    """

    kind = "expert"
    _site_kind = Kind.EXPERTS

    def neurons(self, model: Model) -> list[Neuron]:
        """This expert's own neurons."""
        check_units(model, self)
        sizes = model.layers[self.layer]
        per_expert = sizes.neurons // sizes.experts
        first = self.index * per_expert
        return [Neuron(self.layer, index) for index in range(first, first + per_expert)]


class RouterScore(Unit):
    """The router's logit for one expert, printed as `L3.R7`. It comes before the top few are chosen, so changing it can
    change the choice.

    Attributes:
        layer, index: Both count from 0. The index is the expert's.
        site: The name of the site that holds it.
    """

    kind = "router score"
    _site_kind = Kind.ROUTER


@dataclass(frozen=True)
class Feature(Unit):
    """One feature of an SAE that `wb.attach_sae` has put on the model.

    Attributes:
        layer, index: Both count from 0.
        at: The kind of site at which the SAE is attached.
        site: The name of the site that holds the features.
    """

    at: str = Kind.RESID_POST
    kind = "feature"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.at not in Kind.TRACED:
            raise WorkbenchError(f"A Feature's at is a kind of site, such as 'hook_resid_post', not {self.at!r:.80}.")

    @property
    def site(self) -> str:
        return sites.site_name(self.layer, f"{self.at}.{Kind.FEATURES}")

    def __str__(self) -> str:
        return f"L{self.layer}.{self.at.replace('hook_', '')}.F{self.index}"


Units = Unit | Iterable[Unit]
U = TypeVar("U", bound=Unit)
# By the name that a user gives them, the kinds of site that hold units. Features lie wherever an SAE is attached.
KINDS = {"neurons": Neuron, "heads": Head, "experts": Expert, "router scores": RouterScore}


def unit_at(site_kind: str, layer: int, index: int) -> Unit:
    """The unit of whichever class a kind of site holds."""
    sae_site_kind = sites.under_features(site_kind)
    if sae_site_kind != site_kind:
        return Feature(layer, index, at=sae_site_kind)
    class_by_site_kind = {unit_class._site_kind: unit_class for unit_class in KINDS.values()}
    return class_by_site_kind[site_kind](layer, index)


class UnitIndex(Generic[U]):
    """Gives every unit of some kinds a column, so that their scores can be one vector. A kind may be that of a site.

    index = UnitIndex(model, Neuron, Head)
    best = index.unit(index.join(scores_by_site).argmax())
    """

    def __init__(self, model: Model, *kinds: type[U] | str, layers: Iterable[int] | None = None) -> None:
        chosen_layers = set(range(model.n_layers) if layers is None else layers)
        site_kinds = {kind if isinstance(kind, str) else kind._site_kind for kind in kinds}
        self._first_units: list[Any] = []  # of each site, in the order in which they run
        for site_kind in site_kinds:
            for layer in chosen_layers.intersection(sites.layers_with(model, site_kind)):
                self._first_units.append(unit_at(site_kind, layer, 0))
        self._first_units.sort()

        self.sites: list[str] = [unit.site for unit in self._first_units]
        self._starts = [0, *accumulate(count_units(model, site) for site in self.sites)]
        self.columns: dict[str, slice] = {}  # by site
        for site, (start, end) in zip(self.sites, pairwise(self._starts), strict=True):
            self.columns[site] = slice(start, end)

    def __len__(self) -> int:
        return self._starts[-1]

    def __iter__(self) -> Iterator[U]:
        return map(self.unit, range(len(self)))

    def column(self, unit: U) -> int:
        return int(self.columns[unit.site].start + unit.index)

    def unit(self, column: SupportsInt) -> U:
        column = int(column)
        site_number = bisect_right(self._starts, column) - 1
        return self._first_units[site_number].sibling(column - self._starts[site_number])

    def join(self, by_site: Mapping[str, Tensor], axis: int = 0) -> Tensor:
        """[column] on the CPU, from a [unit, ...] tensor at each site. A head's dimensions are added up.

        With `axis`, the units lie on that axis, and the axes before it stay.
        """
        parts = []
        for site in self.sites:
            values = by_site[site]
            up_to_units = values.shape[: axis + 1]
            parts.append(values.reshape(*up_to_units, -1).sum(-1).cpu())
        return torch.cat(parts, dim=axis)


def count_units(model: Model, site: str) -> int:
    """How many units a site holds."""
    return sites.find_site(model, site).n_units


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


def by_site(units: Iterable[Unit]) -> dict[str, list[int]]:
    """The distinct indexes at each site."""
    indexes: dict[str, list[int]] = {}
    for unit in dict.fromkeys(units):
        indexes.setdefault(unit.site, []).append(unit.index)
    return indexes
