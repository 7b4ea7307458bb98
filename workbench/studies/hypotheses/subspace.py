"""A few directions of the residual stream that hold a variable, and their file."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import FiniteFloat
from torch import Tensor

from workbench import Model, Neuron, WorkbenchError, project_out, steer
from workbench.toolkit import (
    Format,
    Origin,
    PathLike,
    Positions,
    Schema,
    Serialisable,
    UnitIndex,
    as_path,
    check_model,
    write_json,
)

_SAMPLED_NEURONS = 256


class _StoredSubspace(Schema):
    model: Origin
    variable: str
    site: str
    where: str
    position: int | None
    directions: list[list[FiniteFloat]]
    centres: dict[str, list[FiniteFloat]]


FORMAT = Format(
    name="workbench.subspace",
    version=1,
    schema=_StoredSubspace,
    what="a subspace",
    fix="Give a whole file that Subspace.save wrote.",
)


def origin_of(model: Model) -> Origin:
    """A subspace has no weights of its own, so a sample of the neurons, from every layer, identifies its model."""
    index = UnitIndex(model, Neuron)
    columns = np.linspace(0, len(index) - 1, _SAMPLED_NEURONS).astype(int)
    return Origin.of(model, {index.unit(column) for column in columns.tolist()})


@dataclass(frozen=True, eq=False, repr=False)
class Subspace(Serialisable):
    """Where a variable was found, as `wb.compare_hypotheses` gives it.

    Attributes:
        variable: The name of its hypothesis.
        site, where: The layer's site, and the token in words.
        position: That token counted from the end, as in -1; None if this differs between cases.
        basis: Orthonormal directions, `[d_model, rank]`.
        centres: For each value of the variable, as text, its mean coordinates.
        steered: A `with` block in which the variable has a value of your choice.
        save, load: Write and read it as JSON.
    """

    variable: str
    site: str
    where: str
    position: int | None
    basis: Tensor
    centres: dict[str, list[float]]
    origin: Origin

    def steered(self, model: Model, value: Any, *, positions: Positions | None = None) -> AbstractContextManager[None]:
        """Inside the block, the subspace holds what it does on average when the variable has this value."""
        check_model(model)
        origin = origin_of(model)
        if (origin.shape, origin.fingerprint) != (self.origin.shape, self.origin.fingerprint):
            raise WorkbenchError(f"This subspace was found in {self.origin.name}, which has other weights. Load that.")
        if str(value) not in self.centres:
            raise WorkbenchError(f"{self.variable!r} had no value {value!r}. Choose from {list(self.centres)!r:.200}.")
        if positions is None:
            if self.position is None:
                raise WorkbenchError(f"The cases differ in where {self.where} stands. Choose it with positions=.")
            positions = self.position
        return self._held_at(model, self.basis @ torch.tensor(self.centres[str(value)]), positions)

    @contextmanager
    def _held_at(self, model: Model, vector: Tensor, positions: Positions) -> Iterator[None]:
        with ExitStack() as stack:
            for direction in self.basis.T:
                stack.enter_context(project_out(model, self.site, direction, positions=positions))
            stack.enter_context(steer(model, self.site, vector, positions=positions))
            yield

    def to_dict(self) -> dict[str, Any]:
        """Returns what `save` writes."""
        fields = {name: getattr(self, name) for name in ("variable", "site", "where", "position", "centres")}
        return FORMAT.header | {"model": asdict(self.origin), **fields, "directions": self.basis.T.tolist()}

    def save(self, path: PathLike, *, overwrite: bool = False) -> Path:
        """Write the subspace as JSON, and return the path."""
        return write_json(path, self.to_dict(), overwrite=overwrite)

    @classmethod
    def load(cls, path: PathLike) -> "Subspace":
        """Read a subspace that `save` wrote."""
        path = as_path(path)
        stored = FORMAT.read(path)
        rank = len(stored.directions)
        if len(set(map(len, stored.directions))) != 1 or set(map(len, stored.centres.values())) != {rank}:
            raise FORMAT.damaged(path, "its directions and centres differ in size")
        basis = torch.tensor(stored.directions).T
        if not torch.allclose(basis.T @ basis, torch.eye(rank), atol=1e-3):
            raise FORMAT.damaged(path, "its directions are not orthonormal")
        return cls(stored.variable, stored.site, stored.where, stored.position, basis, stored.centres, stored.model)

    def __repr__(self) -> str:
        return f"Subspace of rank {self.basis.shape[1]} for {self.variable!r}, in {self.site} at {self.where}"
