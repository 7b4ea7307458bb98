"""A repair: changes to a few neurons and other units, which can be applied, saved, or baked into the weights."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from workbench import Expert, Head, Model, Neuron, RouterScore, WorkbenchError
from workbench.toolkit import (
    Edit,
    Format,
    Origin,
    PathLike,
    Positions,
    Result,
    Schema,
    Unit,
    as_path,
    check_model,
    check_units,
    record_step,
    save_model,
    scaled_weights,
    to_save,
    write_json,
)


class _StoredUnit(Schema):
    layer: int
    index: int
    scale: float


class _StoredNeuron(_StoredUnit):
    offset: float


class _StoredExpert(_StoredUnit):
    kind: Literal["expert", "router score"]


class _StoredRepair(Schema):
    model: Origin
    evidence: str | None
    neurons: list[_StoredNeuron]
    heads: list[_StoredUnit] = []  # noqa: RUF012 (pydantic copies it); version 1 lacks it
    experts: list[_StoredExpert] = []  # noqa: RUF012 (likewise); versions 1 and 2 lack it


FORMAT = Format(
    name="workbench.repair",
    version=3,
    schema=_StoredRepair,
    what="a repair",
    fix="Give a whole file that Repair.save or `diagnose --save` wrote.",
    older=(1, 2),
)


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """Changes to a few units: a neuron's activation becomes activation × scale + offset, and other units are scaled.

    `wb.diagnose` finds one, and `Repair.of` makes one.

    Attributes:
        units: Its neurons, then its heads, then its experts and router scores.
        neurons, scales, offsets: Its neurons, with the scale and offset of each.
        heads, head_scales: Its attention heads, with the scale of each.
        experts, expert_scales: Its experts and router scores, with the scale of each.
        origin: The model that it was made for.
        evidence: The summary of its diagnosis, or None if untested.
        of: Makes a repair from your own units.
        applied: A `with` block in which the model is repaired.
        save, load: Write and read it as JSON.
        bake: Writes a repaired checkpoint.
    """

    edit: Edit  # in the order of `units`
    origin: Origin
    evidence: str | None = None

    @property
    def units(self) -> list[Unit]:
        return list(self.edit.units)

    @property
    def neurons(self) -> list[Neuron]:
        return [unit for unit in self.edit.units if isinstance(unit, Neuron)]

    @property
    def scales(self) -> list[float]:
        return [scale for unit, scale, _ in self.edit if isinstance(unit, Neuron)]

    @property
    def offsets(self) -> list[float]:
        return [offset for unit, _, offset in self.edit if isinstance(unit, Neuron)]

    @property
    def heads(self) -> list[Head]:
        return [unit for unit in self.edit.units if isinstance(unit, Head)]

    @property
    def head_scales(self) -> list[float]:
        return [scale for unit, scale, _ in self.edit if isinstance(unit, Head)]

    @property
    def experts(self) -> list[Expert | RouterScore]:
        return [unit for unit in self.edit.units if isinstance(unit, Expert | RouterScore)]

    @property
    def expert_scales(self) -> list[float]:
        return [scale for unit, scale, _ in self.edit if isinstance(unit, Expert | RouterScore)]

    @classmethod
    def of(
        cls,
        model: Model,
        neurons: Iterable[Unit],
        *,
        scale: float | Iterable[float] = 0.0,
        offset: float | Iterable[float] = 0.0,
    ) -> "Repair":
        """Make a repair from your own neurons, heads, experts and router scores. By default it zeroes them."""
        check_model(model)
        edit = Edit.of(check_units(model, neurons), scale, offset)
        for unit, _, unit_offset in edit:
            if unit_offset and not isinstance(unit, Neuron):
                raise WorkbenchError("A repair scales a head or an expert, but gives it no offset. Use wb.ablate.")
        return cls(_sort_by_kind(edit), Origin.of(model, edit.units))

    def applied(
        self, model: Model, *, positions: Positions = "all", force: bool = False
    ) -> AbstractContextManager[None]:
        """Apply the repair in a `with` block. `force` allows other weights of the same shape, such as a fine-tune."""
        self._check_fits(model, force)
        return replace(self.edit, positions=positions).applied(model)

    def bake(self, model: Model, folder: PathLike, *, force: bool = False) -> Path:
        """Write a repaired checkpoint that stock transformers loads, and return its path. The model does not change."""
        self._check_fits(model, force)
        if any(self.offsets):
            raise WorkbenchError(
                "Only a repair that zeroes or scales can be baked, and this one has offsets. Use applied()."
            )
        if any(weight.is_meta for weight in model.hf.parameters()):
            raise WorkbenchError("An offloaded model cannot be baked. Load it whole, for instance with device='cpu'.")
        model = to_save(model, self.edit.hooks())
        weights = scaled_weights(model, [(unit, scale) for unit, scale, _ in self.edit])
        baked = record_step(copy.copy(model), model, "repaired", self._history_summary(), {"units": self._names()})
        with save_model(baked, folder, None, weights) as draft:
            self.save(draft / "baked_repair.json")
        return as_path(folder)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the repair as JSON, and return the path."""
        return write_json(path, self.to_dict(), overwrite=overwrite, indent=2)

    @classmethod
    def load(cls, path: PathLike) -> "Repair":
        """Read a repair that `save` wrote."""
        path = as_path(path)
        stored = FORMAT.read(path)
        try:
            return cls(_read_edit(stored), stored.model, stored.evidence)
        except WorkbenchError as error:
            raise FORMAT.damaged(path, error) from error

    def to_dict(self) -> dict[str, Any]:
        neurons, heads, experts = [], [], []
        for unit, scale, offset in self.edit:
            entry = {"layer": unit.layer, "index": unit.index, "scale": scale}
            if isinstance(unit, Neuron):
                neurons.append({**entry, "offset": offset})
            elif isinstance(unit, Head):
                heads.append(entry)
            else:
                experts.append({"kind": unit.kind, **entry})
        return FORMAT.header | {
            "model": asdict(self.origin),
            "evidence": self.evidence,
            "neurons": neurons,
            "heads": heads,
            "experts": experts,
        }

    def to_frame(self) -> pd.DataFrame:
        rows = [(unit.layer, unit.index, scale, offset) for unit, scale, offset in self.edit]
        frame = pd.DataFrame(rows, columns=["layer", "index", "scale", "offset"])
        if self.heads or self.experts:
            frame["kind"] = [unit.kind for unit in self.units]
        return frame

    def __repr__(self) -> str:
        return f"Repair of {count_text(self.units)} in {self.origin.name}: {self._names() or 'none'}"

    def _names(self) -> str:
        return " ".join(scaled_name(unit, scale) for unit, scale, _ in self.edit)

    def _history_summary(self) -> str:
        return f"Repaired by scaling {count_text(self.units)}. {self.evidence or 'No test of it was recorded.'}"

    def _is_baked_into(self, model: Model) -> bool:
        for step in model.history:
            if step["step"] != "repaired":
                continue
            if step.get("units") == self._names():
                return True
            if "units" not in step and step["summary"] == self._history_summary():  # not every history lists them
                return True
        return False

    def _check_fits(self, model: Model, force: bool) -> None:
        """The model must have the origin's shape and, unless forced, its weights."""
        check_model(model)
        origin = self.origin
        shape = Origin.of(model, []).shape
        if shape != origin.shape:
            raise WorkbenchError(
                f"This repair was made for {origin.name} (family, layers, neurons: {origin.shape}), not for "
                f"{model.name} {shape}. Load that model, or diagnose this one."
            )
        check_units(model, self.units)
        if force:
            return
        compounds = any(scale not in (0, 1) for scale in self.edit.scales)
        if compounds and self._is_baked_into(model):
            raise WorkbenchError(
                f"This repair is already baked into {model.name}, and would scale its units a second time. Use that "
                f"model as it is, or apply the repair to {origin.name}."
            )
        if Origin.of(model, self.units).fingerprint != origin.fingerprint:
            revision = f" at revision {origin.revision}" if origin.revision else ""
            raise WorkbenchError(
                f"This repair was made for {origin.name}{revision}, and the weights of its neurons differ in "
                f"{model.name} (or its list of neurons was edited). Load that model, or pass force=True to apply it "
                "anyway."
            )


def _sort_by_kind(edit: Edit) -> Edit:
    """Neurons, then heads, then the rest, as a saved repair lists them."""
    ranks = {Neuron.kind: 0, Head.kind: 1}
    order = sorted(range(len(edit.units)), key=lambda place: ranks.get(edit.units[place].kind, 2))
    return Edit(
        units=[edit.units[place] for place in order],
        scales=[edit.scales[place] for place in order],
        offsets=[edit.offsets[place] for place in order],
    )


def _read_edit(stored: _StoredRepair) -> Edit:
    units: list[Unit] = [Neuron(entry.layer, entry.index) for entry in stored.neurons]
    units += [Head(entry.layer, entry.index) for entry in stored.heads]
    for entry in stored.experts:
        kind = Expert if entry.kind == Expert.kind else RouterScore
        units.append(kind(entry.layer, entry.index))
    others = [*stored.heads, *stored.experts]
    scales = [entry.scale for entry in [*stored.neurons, *others]]
    offsets = [entry.offset for entry in stored.neurons] + [0.0] * len(others)
    return Edit(units, scales, offsets)


def count_text(units: Sequence[Unit]) -> str:
    """Such as "3 neurons and 2 heads". The neurons are counted even if there are none."""
    counts = Counter({Neuron.kind: 0})
    counts.update(unit.kind for unit in units)
    return " and ".join(f"{count} {kind}s" for kind, count in counts.items())


def scaled_name(unit: Unit, scale: float) -> str:
    """Such as "L3.N7×2". A unit that is zeroed has only its name."""
    return f"{unit}×{scale:g}" if scale else str(unit)
