"""An edit: what a repair, a concept, the explorer and most ablations do to their units."""

import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from numbers import Real

from pydantic import ConfigDict, with_config
from torch import Tensor

from workbench.causal.unit_weights import output_weights
from workbench.causal.units import Unit, by_site
from workbench.core.hooks import Hook, editing
from workbench.core.positions import Positions, TokenLayout
from workbench.loading.model import Model
from workbench.loading.saving import source_name
from workbench.support.errors import WorkbenchError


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
        for name, numbers in (("scale", self.scales), ("offset", self.offsets)):
            finite = all(isinstance(x, Real) and not isinstance(x, bool) and math.isfinite(x) for x in numbers)
            if len(numbers) != len(self.units) or not finite:
                raise WorkbenchError(f"Each neuron needs one finite number as its {name}.")
            object.__setattr__(self, f"{name}s", [float(number) for number in numbers])
        object.__setattr__(self, "units", list(self.units))

    @classmethod
    def of(
        cls,
        units: Sequence[Unit],
        scale: float | Iterable[float] = 0.0,
        offset: float | Iterable[float] = 0.0,
        positions: Positions = "all",
    ) -> "Edit":
        """Make an edit, where a single scale or offset applies to all the units. By default they are zeroed."""
        scales, offsets = (list(x) if isinstance(x, Iterable) else [x] * len(units) for x in (scale, offset))
        return cls(units, scales, offsets, positions)

    def __iter__(self) -> Iterator[tuple[Unit, float, float]]:
        return zip(self.units, self.scales, self.offsets, strict=True)

    def with_scale(self, unit: Unit, scale: float) -> "Edit":
        """A copy in which `unit` has this scale and no offset. A scale of 1 removes the unit from the edit."""
        changes = {each: (own, offset) for each, own, offset in self} | {unit: (scale, 0.0)}
        kept = {each: change for each, change in changes.items() if change != (1, 0)}
        return Edit(list(kept), [own for own, _ in kept.values()], [by for _, by in kept.values()], self.positions)

    def hooks(self) -> dict[str, Hook]:
        rows: dict[str, list[tuple[int, float, float]]] = {}
        for unit, scale, offset in self:
            rows.setdefault(unit.site, []).append((unit.index, scale, offset))
        return {site: partial(_affine, own) for site, own in rows.items()}

    def applied(self, model: Model) -> AbstractContextManager[None]:
        return editing(model, self.hooks(), self.positions)


def _affine(rows: list[tuple[int, float, float]], value: Tensor, layout: TokenLayout) -> Tensor:
    indexes, scales, offsets = map(list, zip(*rows, strict=True))
    scale, offset = (value.new_tensor(each).view(-1, *[1] * (value.ndim - 3)) for each in (scales, offsets))
    changed = value.clone()
    changed[:, :, indexes] = value[:, :, indexes] * scale + offset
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
        digest = hashlib.sha256()
        for site, indexes in by_site(sorted(units)).items():
            digest.update(output_weights(model, site)[indexes].signbit().cpu().numpy().tobytes())
        widest = max(layer.neurons for layer in model.layers)
        family = model.hf.config.model_type
        return cls(source_name(model), model.revision, family, model.n_layers, widest, digest.hexdigest())

    @property
    def shape(self) -> tuple[str, int, int]:
        return self.family, self.n_layers, self.d_mlp
