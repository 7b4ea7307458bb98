"""A repair: changes to a few neurons, which can be applied, saved, or baked into the weights."""

import copy
import hashlib
import json
import math
from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import pandas as pd

from workbench.causal.ablation import affine
from workbench.causal.units import Neuron, by_site, check_units
from workbench.core.hooks import edited
from workbench.core.metrics import check_model
from workbench.core.model import Model
from workbench.core.positions import Positions
from workbench.core.results import Result
from workbench.core.saving import saving
from workbench.core.storage import PathLike, writing
from workbench.core.weights import noted
from workbench.errors import WorkbenchError, check_version
from workbench.inputs.files import parse_json, read_file

FORMAT, VERSION = "workbench.repair", 1


@dataclass(frozen=True)
class Origin:
    """The model that a repair was made for."""

    name: str
    revision: str | None
    family: str
    n_layers: int
    d_mlp: int
    fingerprint: str

    @classmethod
    def of(cls, model: Model, neurons: list[Neuron]) -> "Origin":
        # Signs survive a change of dtype, but not fine-tuning, which flips some of the smallest weights.
        digest = hashlib.sha256()
        for neuron in sorted(neurons):
            digest.update(model.anatomy.output_weights(neuron.layer)[neuron.index].signbit().cpu().numpy().tobytes())
        return cls(model.name, model.revision, model.anatomy.family, model.n_layers, model.d_mlp, digest.hexdigest())


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """Each neuron's activation becomes activation × scale + offset. `wb.diagnose` finds one; `Repair.of` makes one."""

    neurons: list[Neuron]
    scales: list[float]
    offsets: list[float]
    origin: Origin
    evidence: str | None = None  # the summary of its diagnosis; None if it was never tested

    def __post_init__(self) -> None:
        if len(set(self.neurons)) < len(self.neurons):
            raise WorkbenchError("A neuron is listed twice. List each once.")
        for name, numbers in (("scale", self.scales), ("offset", self.offsets)):
            finite = all(isinstance(x, Real) and not isinstance(x, bool) and math.isfinite(x) for x in numbers)
            if len(numbers) != len(self.neurons) or not finite:
                raise WorkbenchError(f"Each neuron needs one finite number as its {name}.")
            object.__setattr__(self, f"{name}s", [float(number) for number in numbers])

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
        scales, offsets = (list(x) if isinstance(x, Iterable) else [x] * len(listed) for x in (scale, offset))
        return cls(listed, scales, offsets, Origin.of(model, listed))

    def applied(
        self, model: Model, *, positions: Positions = "all", force: bool = False
    ) -> AbstractContextManager[None]:
        """The repair holds for one block. `force` allows other weights of the same shape, such as a fine-tune."""
        self._check(model, force)
        taps = {}
        for site, indexes in by_site(self.neurons).items():
            rows = [row for row, neuron in enumerate(self.neurons) if neuron.site == site]
            taps[site] = affine(indexes, [self.scales[row] for row in rows], [self.offsets[row] for row in rows])
        return edited(model, taps, positions)

    def bake(self, model: Model, folder: PathLike, *, force: bool = False) -> Path:
        """Write a repaired checkpoint that stock transformers loads. The model in memory does not change."""
        self._check(model, force)
        if any(self.offsets):
            raise WorkbenchError(
                "Only a repair that zeroes or scales can be baked, and this one has offsets. Use applied()."
            )
        if any(weight.is_meta for weight in model.hf.parameters()):
            raise WorkbenchError("An offloaded model cannot be baked. Load it whole, for instance with device='cpu'.")
        anatomy, weights = model.anatomy, {}
        paths = {module: path for path, module in model.hf.named_modules()}
        for layer in {neuron.layer for neuron in self.neurons}:
            rows = anatomy.output_weights(layer).clone()
            for neuron, scale in zip(self.neurons, self.scales, strict=True):
                if neuron.layer == layer:
                    rows[neuron.index] *= scale
            weights[f"{paths[anatomy.down[layer]]}.weight"] = rows.movedim(0, anatomy.neuron_axis(layer)).contiguous()
        summary = f"Repaired by scaling {len(self.neurons)} neurons. {self.evidence or 'No test of it was recorded.'}"
        with saving(noted(copy.copy(model), model, "repaired", summary, {}), folder, None, weights) as draft:
            self.save(draft / "baked_repair.json")
        return Path(folder).expanduser()

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the repair as JSON."""
        with writing(path, overwrite=overwrite) as draft:
            draft.write_text(json.dumps(self.to_dict(), indent=2) + "\n", encoding="utf-8")
        return Path(path).expanduser()

    @classmethod
    def load(cls, path: PathLike) -> "Repair":
        """Read what `save` wrote."""
        stored = parse_json(read_file(Path(path).expanduser()), str(path))
        if not isinstance(stored, dict) or stored.get("format") != FORMAT:
            raise WorkbenchError(f"{path} is not a repair. Give a file that Repair.save or `diagnose --save` wrote.")
        check_version(path, stored.get("version"), VERSION)
        try:
            edits = stored["neurons"]
            if not isinstance(edits, list):
                raise TypeError("'neurons' is not a list")
            neurons = [Neuron(edit["layer"], edit["index"]) for edit in edits]
            return cls(
                neurons,
                [e["scale"] for e in edits],
                [e["offset"] for e in edits],
                Origin(**stored["model"]),
                stored["evidence"],
            )
        except (KeyError, TypeError, OverflowError, WorkbenchError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise WorkbenchError(f"{path} is damaged ({problem}). Restore it, or save the repair again.") from error

    def to_dict(self) -> dict[str, Any]:
        edits = [
            {"layer": neuron.layer, "index": neuron.index, "scale": scale, "offset": offset}
            for neuron, scale, offset in zip(self.neurons, self.scales, self.offsets, strict=True)
        ]
        return {
            "format": FORMAT,
            "version": VERSION,
            "model": asdict(self.origin),
            "evidence": self.evidence,
            "neurons": edits,
        }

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
