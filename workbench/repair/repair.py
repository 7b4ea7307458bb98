"""A repair: changes to a few neurons and other units, which can be applied, saved, or baked into the weights."""

import copy
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal

import pandas as pd

from workbench.causal.edits import Edit, Origin
from workbench.causal.unit_weights import scaled_weights
from workbench.causal.units import Expert, Head, Neuron, RouterScore, Unit, check_units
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


class _StoredHead(Schema):
    layer: int
    index: int
    scale: float


class _StoredExpert(_StoredHead):
    kind: Literal["expert", "router score"]


class _StoredRepair(Schema):
    model: Origin
    evidence: str | None
    neurons: list[_StoredNeuron]
    heads: list[_StoredHead] = []  # noqa: RUF012 (pydantic copies it); since version 2
    experts: list[_StoredExpert] = []  # noqa: RUF012 (likewise); since version 3


FORMAT = Format(
    "workbench.repair",
    3,
    _StoredRepair,
    "a repair",
    "Give a whole file that Repair.save or `diagnose --save` wrote.",
    older=(1, 2),
)


@dataclass(frozen=True, repr=False)
class Repair(Result):
    """Each neuron's activation becomes activation × scale + offset, and each of the other units is scaled.

    `wb.diagnose` finds one, and `Repair.of` makes one.
    """

    neurons: list[Neuron]
    scales: list[float]
    offsets: list[float]
    origin: Origin
    evidence: str | None = None  # the summary of its diagnosis; None if it was never tested
    heads: list[Head] = field(default_factory=list)
    head_scales: list[float] = field(default_factory=list)
    experts: list[Expert | RouterScore] = field(default_factory=list)
    expert_scales: list[float] = field(default_factory=list)

    def __post_init__(self) -> None:
        neurons = Edit(self.neurons, self.scales, self.offsets)  # building an Edit validates the scales and offsets
        heads, experts = Edit.of(self.heads, self.head_scales), Edit.of(self.experts, self.expert_scales)
        vars(self).update(
            scales=neurons.scales, offsets=neurons.offsets, head_scales=heads.scales, expert_scales=experts.scales
        )

    @property
    def units(self) -> list[Unit]:
        """Its neurons, then its heads, then its experts and router scores."""
        return [*self.neurons, *self.heads, *self.experts]

    def _edit(self, positions: Positions = "all") -> Edit:
        others = self.head_scales + self.expert_scales
        return Edit(self.units, self.scales + others, self.offsets + [0.0] * len(others), positions)

    @classmethod
    def of(
        cls,
        model: Model,
        neurons: Iterable[Unit],
        *,
        scale: float | Iterable[float] = 0.0,
        offset: float | Iterable[float] = 0.0,
    ) -> "Repair":
        """A repair from your own neurons, heads, experts and router scores. By default it zeroes them."""
        check_model(model)
        edit: Any = Edit.of(check_units(model, neurons), scale, offset)
        if any(offset for unit, _, offset in edit if not isinstance(unit, Neuron)):
            raise WorkbenchError("A repair scales a head or an expert, but gives it no offset. Use wb.ablate.")

        def columns(*kinds: type[Unit]) -> list[Any]:
            return [[each[part] for each in edit if isinstance(each[0], kinds)] for part in range(3)]

        (units, scales, offsets), others = columns(Neuron), columns(Head)[:2] + columns(Expert, RouterScore)[:2]
        return cls(units, scales, offsets, Origin.of(model, edit.units), None, *others)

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
        weights = scaled_weights(model, [(unit, scale) for unit, scale, _ in self._edit()])
        baked = record_step(copy.copy(model), model, "repaired", self._summary(), {"units": self._names()})
        with save_model(baked, folder, None, weights) as draft:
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
            heads = [Head(each.layer, each.index) for each in stored.heads], [each.scale for each in stored.heads]
            kinds: dict[str, Any] = {kind.kind: kind for kind in (Expert, RouterScore)}
            experts = [kinds[each.kind](each.layer, each.index) for each in stored.experts]
            expert_scales = [each.scale for each in stored.experts]
            return cls(neurons, scales, offsets, stored.model, stored.evidence, *heads, experts, expert_scales)
        except WorkbenchError as error:
            raise FORMAT.damaged(path, error) from error

    def to_dict(self) -> dict[str, Any]:
        """It has the lowest version that holds its units, so that earlier releases open it if they can."""
        edits = [asdict(unit) | {"scale": scale, "offset": offset} for unit, scale, offset in self._edit()]
        stored = {"model": asdict(self.origin), "evidence": self.evidence, "neurons": edits[: len(self.neurons)]}
        heads = [asdict(head) | {"scale": scale} for head, scale in zip(self.heads, self.head_scales, strict=True)]
        pairs = zip(self.experts, self.expert_scales, strict=True)
        if experts := [unit.to_dict() | {"scale": scale} for unit, scale in pairs]:
            return FORMAT.header | stored | {"heads": heads, "experts": experts}
        return FORMAT.header | stored | ({"heads": heads, "version": 2} if heads else {"version": 1})

    def to_frame(self) -> pd.DataFrame:
        rows = [(unit.layer, unit.index, scale, offset) for unit, scale, offset in self._edit()]
        frame = pd.DataFrame(rows, columns=["layer", "index", "scale", "offset"])
        return frame.assign(kind=[unit.kind for unit in self.units]) if self.heads or self.experts else frame

    def __repr__(self) -> str:
        return f"Repair of {count_text(self.units)} in {self.origin.name}: {self._names() or 'none'}"

    def _names(self) -> str:
        return " ".join(scaled_name(unit, scale) for unit, scale, _ in self._edit())

    def _summary(self) -> str:
        return f"Repaired by scaling {count_text(self.units)}. {self.evidence or 'No test of it was recorded.'}"

    def _is_baked_into(self, model: Model) -> bool:
        """A history that lists no units is known by its summary."""
        return any(
            step["units"] == self._names() if "units" in step else step["summary"] == self._summary()
            for step in model.history
            if step["step"] == "repaired"
        )

    def _check(self, model: Model, force: bool) -> None:
        check_model(model)
        origin = self.origin
        made_for, given = origin.shape, Origin.of(model, []).shape
        if made_for != given:
            raise WorkbenchError(
                f"This repair was made for {origin.name} (family, layers, neurons: {made_for}), not for {model.name} "
                f"{given}. Load that model, or diagnose this one."
            )
        check_units(model, self.units)
        is_scaled = any(scale not in (0, 1) for _, scale, _ in self._edit())
        if is_scaled and not force and self._is_baked_into(model):
            raise WorkbenchError(
                f"This repair is already baked into {model.name}, and would scale its units a second time. Use that "
                f"model as it is, or apply the repair to {origin.name}."
            )
        if not force and Origin.of(model, self.units).fingerprint != origin.fingerprint:
            at = f" at revision {origin.revision}" if origin.revision else ""
            raise WorkbenchError(
                f"This repair was made for {origin.name}{at}, and the weights of its neurons differ in {model.name} "
                "(or its list of neurons was edited). Load that model, or pass force=True to apply it anyway."
            )


def count_text(units: Sequence[Unit]) -> str:
    counts = Counter(unit.kind for unit in units)
    return " and ".join(f"{count} {kind}s" for kind, count in ({"neuron": 0} | counts).items())


def scaled_name(unit: Unit, scale: float) -> str:
    return f"{unit}×{scale:g}" if scale else str(unit)
