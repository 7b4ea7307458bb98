"""An edit: what a repair, a concept, the explorer and most ablations do to their units."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import NamedTuple

from pydantic import ConfigDict, with_config
from torch import Tensor

from workbench.causal.unit_weights import output_weights
from workbench.causal.units import Unit, by_site
from workbench.hooks.hooks import Hook
from workbench.hooks.layout import TokenLayout
from workbench.hooks.positions import Positions
from workbench.model.hooking import editing
from workbench.model.model import Model
from workbench.model.saving import source_name
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import hash_tensors


@dataclass(frozen=True)
class Edit:
    """On the chosen `positions`, each unit's activation becomes activation × scale + offset."""

    units: Sequence[Unit] = ()
    scales: Sequence[float] = ()
    offsets: Sequence[float] = ()
    positions: Positions = "all"

    def __post_init__(self) -> None:
        if len(set(self.units)) < len(self.units):
            raise WorkbenchError(f"A {self.units[0].kind} is listed twice. List each once.")
        object.__setattr__(self, "units", list(self.units))
        object.__setattr__(self, "scales", _check_numbers("scale", self.scales, len(self.units)))
        object.__setattr__(self, "offsets", _check_numbers("offset", self.offsets, len(self.units)))

    @classmethod
    def of(
        cls,
        units: Sequence[Unit],
        scale: float | Iterable[float] = 0.0,
        offset: float | Iterable[float] = 0.0,
        positions: Positions = "all",
    ) -> "Edit":
        """Make an edit, where a single scale or offset applies to all the units. By default they are zeroed."""
        scales = list(scale) if isinstance(scale, Iterable) else [scale] * len(units)
        offsets = list(offset) if isinstance(offset, Iterable) else [offset] * len(units)
        return cls(units, scales, offsets, positions)

    def __iter__(self) -> Iterator[tuple[Unit, float, float]]:
        return zip(self.units, self.scales, self.offsets, strict=True)

    def with_scale(self, unit: Unit, scale: float) -> "Edit":
        """A copy in which `unit` has this scale and no offset. A scale of 1 removes the unit from the edit."""
        scales = dict(zip(self.units, self.scales, strict=True)) | {unit: scale}
        offsets = dict(zip(self.units, self.offsets, strict=True)) | {unit: 0.0}
        changed = [other for other in scales if scales[other] != 1 or offsets[other] != 0]
        return Edit(
            units=changed,
            scales=[scales[other] for other in changed],
            offsets=[offsets[other] for other in changed],
            positions=self.positions,
        )

    def hooks(self) -> dict[str, Hook]:
        """By site, the hooks that make the edit at every position."""
        changes: dict[str, list[_Change]] = {}
        for unit, scale, offset in self:
            changes.setdefault(unit.site, []).append(_Change(unit.index, scale, offset))
        # Partial functions, as saving recognises an edit by their arguments.
        return {site: partial(_apply_changes, at_site) for site, at_site in changes.items()}

    def applied(self, model: Model) -> AbstractContextManager[None]:
        """A `with` block inside which the model has this edit."""
        return editing(model, self.hooks(), self.positions)


def _check_numbers(name: str, numbers: Sequence[float], n_units: int) -> list[float]:
    are_real = all(isinstance(number, Real) and not isinstance(number, bool) for number in numbers)
    if len(numbers) != n_units or not are_real or not all(map(math.isfinite, numbers)):
        raise WorkbenchError(f"Each neuron needs one finite number as its {name}.")
    return [float(number) for number in numbers]


class _Change(NamedTuple):
    unit_index: int
    scale: float
    offset: float


def _apply_changes(changes: list[_Change], value: Tensor, layout: TokenLayout) -> Tensor:
    """`value` is [batch, position, unit, ...]. All of a head's dimensions get its scale and offset."""
    indexes = [change.unit_index for change in changes]
    shape = (len(changes),) + (1,) * (value.ndim - 3)
    scales = value.new_tensor([change.scale for change in changes]).view(shape)
    offsets = value.new_tensor([change.offset for change in changes]).view(shape)
    changed = value.clone()
    changed[:, :, indexes] = value[:, :, indexes] * scales + offsets
    return changed


@with_config(ConfigDict(strict=False))  # so that it can be read from a stored repair's JSON
@dataclass(frozen=True)
class Origin:
    """The model in which a repair's or a concept's neurons were found."""

    name: str
    revision: str | None
    family: str
    n_layers: int
    d_mlp: int  # of the widest layer
    fingerprint: str

    @classmethod
    def of(cls, model: Model, units: Iterable[Unit]) -> "Origin":
        # Hash the weights' signs, which survive a change of dtype but not fine-tuning, which flips some small ones.
        signs = (output_weights(model, site)[indexes].signbit() for site, indexes in by_site(sorted(units)).items())
        return cls(
            name=source_name(model),
            revision=model.revision,
            family=model.hf.config.model_type,
            n_layers=model.n_layers,
            d_mlp=max(layer.neurons for layer in model.layers),
            fingerprint=hash_tensors(signs),
        )

    @property
    def shape(self) -> tuple[str, int, int]:
        return self.family, self.n_layers, self.d_mlp
