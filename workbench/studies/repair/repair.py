"""A repair: an edit of one model, which can be applied, saved, or baked into the weights."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd

from workbench import Expert, Head, Model, Neuron, RouterScore, WorkbenchError
from workbench.studies.repair.repair_file import read_repair, repair_fields, tensor_fields
from workbench.toolkit import (
    Addition,
    Edit,
    Hook,
    Kind,
    NewWeights,
    Origin,
    PathLike,
    Positions,
    Result,
    Unit,
    are_active,
    as_path,
    check_model,
    check_units,
    layers_with,
    record_step,
    save_model,
    scaled_weights,
    to_save,
    write_json,
)

_WITHOUT_UNITS = {"vector": "a steering vector", "adapter": "a LoRA adapter"}


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """An edit of one model. Either it scales a few units, where a neuron's activation becomes activation × scale +
    offset, or it was trained: new output weights for a few neurons, a steering vector, or a LoRA adapter.

    `wb.diagnose` finds one, `wb.compare_rivals` gives the trained rivals as such, and `Repair.of` makes one.

    Attributes:
        kind: "scales", "weights", "vector" or "adapter".
        units: Its neurons, then its heads, then its experts and router scores.
        neurons, scales, offsets: Its neurons, with the scale and offset of each.
        heads, head_scales: Its attention heads, with the scale of each.
        experts, expert_scales: Its experts and router scores, with the scale of each.
        origin: The model that it was made for.
        evidence: The summary of its diagnosis, or None if untested.
        of, trained: Make a repair from your own units, or from an `Addition` of the toolkit.
        applied: A `with` block in which the model is repaired.
        save, load: Write and read it as JSON.
        bake: Writes a repaired checkpoint.
    """

    edit: Edit  # in the order of `units`
    origin: Origin
    evidence: str | None = None
    addition: Addition | None = None  # what was trained. The `edit` then only lists any neurons, with scales of 1

    @property
    def kind(self) -> str:
        return self.addition.kind if self.addition else "scales"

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

    @classmethod
    def trained(cls, model: Model, addition: Addition) -> "Repair":
        """Make a repair from one of the toolkit's trained edits: `NewWeights`, a `Vector` or an `Adapter`."""
        addition.check_fits(model)
        edit = Edit.of(addition.neurons if isinstance(addition, NewWeights) else [], scale=1.0)
        return cls(edit, Origin.of(model, _witnesses(model, edit, addition)), addition=addition)

    def applied(
        self, model: Model, *, positions: Positions = "all", force: bool = False
    ) -> AbstractContextManager[None]:
        """Apply the repair in a `with` block. `force` allows other weights of the same shape, such as a fine-tune."""
        self._check_fits(model, force)
        if self._compounds and are_active(model, self._hooks(model)):
            raise WorkbenchError(
                f"This repair is already applied to {model.name}, and a second time would change it further. Leave "
                "the outer `with` block first."
            )
        if self.addition:
            return self.addition.applied(model, positions)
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
        model = to_save(model, self._hooks(model))
        details = {"units": self._names()}
        if self.addition:
            weights = self.addition.baked_weights(model)
            details["trained"] = self.addition.digest
        else:
            weights = scaled_weights(model, [(unit, scale) for unit, scale, _ in self.edit])
        baked = record_step(copy.copy(model), model, "repaired", self._history_summary(), details)
        with save_model(baked, folder, None, weights) as draft:
            self.save(draft / "baked_repair.json")
        return as_path(folder)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the repair as JSON, and return the path."""
        return write_json(path, self.to_dict() | tensor_fields(self.addition), overwrite=overwrite, indent=2)

    @classmethod
    def load(cls, path: PathLike) -> "Repair":
        """Read a repair that `save` wrote."""
        return cls(*read_repair(as_path(path)))

    def to_dict(self) -> dict[str, Any]:
        """Returns what `save` writes, but for the tensors of a trained repair."""
        return repair_fields(self.edit, self.origin, self.evidence, self.kind)

    def to_frame(self) -> pd.DataFrame:
        rows = [(unit.layer, unit.index, scale, offset) for unit, scale, offset in self.edit]
        frame = pd.DataFrame(rows, columns=["layer", "index", "scale", "offset"])
        if self.heads or self.experts:
            frame["kind"] = [unit.kind for unit in self.units]
        return frame

    def __repr__(self) -> str:
        if self.kind in _WITHOUT_UNITS:
            return f"Repair of {self.origin.name} by {self._what}"
        return f"Repair of {self._what} in {self.origin.name}: {self._names() or 'none'}"

    @property
    def _what(self) -> str:
        if self.kind == NewWeights.kind:
            return "1 retrained neuron" if len(self.units) == 1 else f"{len(self.units)} retrained neurons"
        return _WITHOUT_UNITS.get(self.kind) or count_text(self.units)

    @property
    def _compounds(self) -> bool:
        """Whether making the edit twice differs from making it once."""
        return bool(self.addition) or any(scale and (scale != 1 or offset) for _, scale, offset in self.edit)

    def _hooks(self, model: Model) -> dict[str, Hook]:
        return self.addition.hooks(model) if self.addition else self.edit.hooks()

    def _names(self) -> str:
        if self.addition:
            return " ".join(map(str, self.units))
        return " ".join(scaled_name(unit, scale) for unit, scale, _ in self.edit)

    def _history_summary(self) -> str:
        how = self._what if self.addition else f"scaling {self._what}"
        return f"Repaired by {how}. {self.evidence or 'No test of it was recorded.'}"

    def _is_baked_into(self, model: Model) -> bool:
        digest = self.addition.digest if self.addition else None
        for step in model.history:
            if step["step"] != "repaired" or step.get("trained") != digest:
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
        if self.addition:
            self.addition.check_fits(model)
        if force:
            return
        if self._compounds and self._is_baked_into(model):
            raise WorkbenchError(
                f"This repair is already baked into {model.name}, and would change it a second time. Use that "
                f"model as it is, or apply the repair to {origin.name}."
            )
        if Origin.of(model, _witnesses(model, self.edit, self.addition)).fingerprint != origin.fingerprint:
            revision = f" at revision {origin.revision}" if origin.revision else ""
            raise WorkbenchError(
                f"This repair was made for {origin.name}{revision}, and the weights of its neurons differ in "
                f"{model.name} (or its list of neurons was edited). Load that model, or pass force=True to apply it "
                "anyway."
            )


def _witnesses(model: Model, edit: Edit, addition: Addition | None) -> Sequence[Unit]:
    """The units whose weights identify the model. A vector or an adapter has none, so each layer lends a neuron."""
    if addition is None or edit.units:
        return edit.units
    return [Neuron(layer, 0) for layer in layers_with(model, Kind.NEURONS)]


def _sort_by_kind(edit: Edit) -> Edit:
    """Neurons, then heads, then the rest, as a saved repair lists them."""
    ranks = {Neuron.kind: 0, Head.kind: 1}
    order = sorted(range(len(edit.units)), key=lambda place: ranks.get(edit.units[place].kind, 2))
    return Edit(
        units=[edit.units[place] for place in order],
        scales=[edit.scales[place] for place in order],
        offsets=[edit.offsets[place] for place in order],
    )


def count_text(units: Sequence[Unit]) -> str:
    """Such as "3 neurons and 2 heads". The neurons are counted even if there are none."""
    counts = Counter({Neuron.kind: 0})
    counts.update(unit.kind for unit in units)
    return " and ".join(f"{count} {kind}s" for kind, count in counts.items())


def scaled_name(unit: Unit, scale: float) -> str:
    """Such as "L3.N7×2". A unit that is zeroed has only its name."""
    return f"{unit}×{scale:g}" if scale else str(unit)
