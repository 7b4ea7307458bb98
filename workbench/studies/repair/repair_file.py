"""The JSON file of a repair. Trained tensors stand in it as one safetensors file, in base64."""

import base64
from dataclasses import asdict
from pathlib import Path
from typing import Any, Literal

import safetensors.torch
import torch
from safetensors import SafetensorError

from workbench import Expert, Head, Neuron, RouterScore, WorkbenchError
from workbench.toolkit import Adapter, Addition, Edit, Format, NewWeights, Origin, Schema, Unit, Vector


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
    kind: Literal["scales", "weights", "vector", "adapter"] = "scales"  # versions 1 to 3 lack it
    tensors: str = ""


FORMAT = Format(
    name="workbench.repair",
    version=4,
    schema=_StoredRepair,
    what="a repair",
    fix="Give a whole file that Repair.save or `diagnose --save` wrote.",
    older=(1, 2, 3),
)


def repair_fields(edit: Edit, origin: Origin, evidence: str | None, kind: str) -> dict[str, Any]:
    neurons, heads, experts = [], [], []
    for unit, scale, offset in edit:
        entry = {"layer": unit.layer, "index": unit.index, "scale": scale}
        if isinstance(unit, Neuron):
            neurons.append({**entry, "offset": offset})
        elif isinstance(unit, Head):
            heads.append(entry)
        else:
            experts.append({"kind": unit.kind, **entry})
    return FORMAT.header | {
        "model": asdict(origin),
        "evidence": evidence,
        "kind": kind,
        "neurons": neurons,
        "heads": heads,
        "experts": experts,
    }


def tensor_fields(addition: Addition | None) -> dict[str, str]:
    if addition is None:
        return {}
    return {"tensors": base64.b64encode(safetensors.torch.save(addition.tensors)).decode()}


def read_repair(path: Path) -> tuple[Edit, Origin, str | None, Addition | None]:
    """The fields of a `Repair`."""
    stored = FORMAT.read(path)
    try:
        edit = _read_edit(stored)
        return edit, stored.model, stored.evidence, _read_addition(stored, edit)
    except (WorkbenchError, SafetensorError, ValueError) as error:
        raise FORMAT.damaged(path, error) from error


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


def _read_addition(stored: _StoredRepair, edit: Edit) -> Addition | None:
    if stored.kind == "scales":
        if stored.tensors:
            raise ValueError("it has tensors, but its kind is 'scales'")
        return None
    tensors = safetensors.torch.load(base64.b64decode(stored.tensors, validate=True))
    if not tensors or not all(x.dtype == torch.float32 and x.isfinite().all() for x in tensors.values()):
        raise ValueError("its tensors must be finite, and in float32")
    listed = set(map(str, edit.units))
    retrained = set(tensors) if stored.kind == NewWeights.kind else set()
    if listed != retrained or edit != Edit.of(edit.units, scale=1.0):
        raise ValueError("its list of units was edited, and no longer matches its tensors")
    if stored.kind == NewWeights.kind:
        return NewWeights({str(unit): tensors[str(unit)] for unit in edit.units})
    return Vector(tensors) if stored.kind == Vector.kind else Adapter(tensors)
