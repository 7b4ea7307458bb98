"""A repair: changes to a few neurons, which can be applied, saved, or baked into the weights."""

import copy
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.causal.edits import Edit, Origin
from workbench.causal.units import Neuron, check_units
from workbench.core.positions import Positions
from workbench.loading.model import Model, check_model
from workbench.loading.saving import save_model, to_save
from workbench.loading.weights import record_step
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Format, Schema
from workbench.support.results import Result
from workbench.support.storage import PathLike, as_path, write_json


class _StoredNeuron(Schema):
    layer: int
    index: int
    scale: float
    offset: float


class _StoredRepair(Schema):
    model: Origin
    evidence: str | None
    neurons: list[_StoredNeuron]


FORMAT = Format(
    "workbench.repair", 1, _StoredRepair, "a repair", "Give a whole file that Repair.save or `diagnose --save` wrote."
)


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """Each neuron's activation becomes activation × scale + offset. `wb.diagnose` finds one; `Repair.of` makes one."""

    neurons: list[Neuron]
    scales: list[float]
    offsets: list[float]
    origin: Origin
    evidence: str | None = None  # the summary of its diagnosis; None if it was never tested

    def __post_init__(self) -> None:
        edit = self._edit()  # building an Edit validates the scales and offsets
        vars(self).update(scales=edit.scales, offsets=edit.offsets)

    def _edit(self, positions: Positions = "all") -> Edit:
        return Edit(self.neurons, self.scales, self.offsets, positions)

    @classmethod
    def of(
        cls,
        model: Model,
        neurons: Iterable[Neuron],
        *,
        scale: float | Iterable[float] = 0.0,
        offset: float | Iterable[float] = 0.0,
    ) -> "Repair":
        """A repair from your own neurons. By default it zeroes them."""
        check_model(model)
        listed: list[Any] = check_units(model, neurons)
        if not all(isinstance(unit, Neuron) for unit in listed):
            raise WorkbenchError("A repair holds neurons only. For heads, use wb.ablate.")
        edit = Edit.of(listed, scale, offset)
        return cls(listed, list(edit.scales), list(edit.offsets), Origin.of(model, listed))

    def applied(
        self, model: Model, *, positions: Positions = "all", force: bool = False
    ) -> AbstractContextManager[None]:
        """Apply the repair in a `with` block. `force` allows other weights of the same shape, such as a fine-tune."""
        self._check(model, force)
        return self._edit(positions).applied(model)

    def bake(self, model: Model, folder: PathLike, *, force: bool = False) -> Path:
        """Write a repaired checkpoint that stock transformers loads. The model in memory does not change."""
        self._check(model, force)
        if any(self.offsets):
            raise WorkbenchError(
                "Only a repair that zeroes or scales can be baked, and this one has offsets. Use applied()."
            )
        if any(weight.is_meta for weight in model.hf.parameters()):
            raise WorkbenchError("An offloaded model cannot be baked. Load it whole, for instance with device='cpu'.")
        model = to_save(model, self._edit().hooks())
        anatomy, weights = model.anatomy, {}
        paths = {module: path for path, module in model.hf.named_modules()}
        for layer in {neuron.layer for neuron in self.neurons}:
            rows = anatomy.output_weights(layer).clone()
            for neuron, scale in zip(self.neurons, self.scales, strict=True):
                if neuron.layer == layer:
                    rows[neuron.index] *= scale
            weights[f"{paths[anatomy.down[layer]]}.weight"] = rows.movedim(0, anatomy.neuron_axis(layer)).contiguous()
        summary = f"Repaired by scaling {len(self.neurons)} neurons. {self.evidence or 'No test of it was recorded.'}"
        with save_model(record_step(copy.copy(model), model, "repaired", summary, {}), folder, None, weights) as draft:
            self.save(draft / "baked_repair.json")
        return as_path(folder)

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the repair as JSON."""
        return write_json(path, self.to_dict(), overwrite=overwrite, indent=2)

    @classmethod
    def load(cls, path: PathLike) -> "Repair":
        """Read what `save` wrote."""
        stored = FORMAT.read(path := as_path(path))
        neurons = [Neuron(each.layer, each.index) for each in stored.neurons]
        scales, offsets = [each.scale for each in stored.neurons], [each.offset for each in stored.neurons]
        try:
            return cls(neurons, scales, offsets, stored.model, stored.evidence)
        except WorkbenchError as error:
            raise FORMAT.damaged(path, error) from error

    def to_dict(self) -> dict[str, Any]:
        edits = [unit.to_dict() | {"scale": scale, "offset": offset} for unit, scale, offset in self._edit()]
        return FORMAT.header | {"model": asdict(self.origin), "evidence": self.evidence, "neurons": edits}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.to_dict()["neurons"], columns=["layer", "index", "scale", "offset"])

    def __repr__(self) -> str:
        return (
            f"Repair of {len(self.neurons)} neurons in {self.origin.name}: {' '.join(map(str, self.neurons)) or 'none'}"
        )

    def _check(self, model: Model, force: bool) -> None:
        check_model(model)
        origin = self.origin
        made_for, given = (
            (origin.family, origin.n_layers, origin.d_mlp),
            (model.anatomy.family, model.n_layers, model.d_mlp),
        )
        if made_for != given:
            raise WorkbenchError(
                f"This repair was made for {origin.name} (family, layers, neurons: {made_for}), not for {model.name} "
                f"{given}. Load that model, or diagnose this one."
            )
        check_units(model, self.neurons)
        if not force and Origin.of(model, self.neurons).fingerprint != origin.fingerprint:
            at = f" at revision {origin.revision}" if origin.revision else ""
            raise WorkbenchError(
                f"This repair was made for {origin.name}{at}, and the weights of its neurons differ in {model.name} "
                "(or its list of neurons was edited). Load that model, or pass force=True to apply it anyway."
            )
