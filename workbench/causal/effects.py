"""The exact effect of many ablations, each on its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from workbench.causal.ablation import Ablation, Mode
from workbench.causal.units import Unit, Units, check_units
from workbench.core import runner
from workbench.core.hooks import Hook, hooked_at
from workbench.core.packing import Batch
from workbench.core.positions import Positions, Selection
from workbench.core.sites import site_layer
from workbench.inputs.reading import Cases
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.measure.tasks import Task
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    candidates: list[list[Unit]]  # the units of one candidate were ablated together
    baseline: np.ndarray  # [case], the margin or metric with nothing ablated
    changes: np.ndarray  # [candidate, case], ablated − baseline

    @property
    def mean(self) -> np.ndarray:
        """[candidate]: the mean change. Positive means that the ablation helps."""
        means: np.ndarray = self.changes.mean(1)
        return means

    def to_frame(self) -> pd.DataFrame:
        names = [" + ".join(map(str, units)) for units in self.candidates]
        return pd.DataFrame({"ablated": names, "change": self.mean, "spread": self.changes.std(1)})

    def to_dict(self) -> dict[str, Any]:
        named = [[{"kind": unit.kind, **unit.to_dict()} for unit in units] for units in self.candidates]
        return super().to_dict() | {"candidates": named}

    def __repr__(self) -> str:
        largest = self.to_frame().sort_values("change", key=abs, ascending=False).head(10).round(3)
        return (
            f"Effects of {len(self.candidates)} ablations on {len(self.baseline)} cases; the largest:\n{table(largest)}"
        )


def effects(
    model: Model,
    cases: Cases,
    candidates: Iterable[Units],
    *,
    mode: Mode = "zero",
    value: float | None = None,
    reference: Text | None = None,
    positions: Positions = "all",
    metric: Metric | None = None,
    seed: int = 0,
) -> Effects:
    """Ablate each candidate in turn, and measure the change in every case's margin (or `metric`).

        wb.effects(model, cases, wb.attribute(model, cases).top(20))

    A candidate is a neuron, a head, or a list of them to ablate together. The other arguments are those of `ablate`.
    """
    task = MarginTask(model, cases, metric)
    sets = [check_units(model, units) for units in (candidates if isinstance(candidates, Iterable) else [candidates])]
    if not sets or not all(sets):
        raise WorkbenchError("Give at least one candidate, each with at least one neuron or head.")
    ablation = Ablation(model, [unit for units in sets for unit in units], mode, value, reference, seed)
    baseline, ablated = measure_edits(task, [ablation.hooks(units) for units in sets], positions)
    return Effects(sets, baseline, ablated - baseline)


def measure_edits(
    task: Task, edits: Sequence[Mapping[str, Hook]], positions: Positions = "all"
) -> tuple[np.ndarray, np.ndarray]:
    """The values with no edit, [case], and under each, [edit, case]. Each pass resumes at its first edited layer."""
    model = task.model
    selection = Selection(positions)
    firsts = [min(site_layer(name) or 0 for name in hooks) for hooks in edits]
    baseline, values = np.empty(len(task)), np.empty((len(edits), len(task)))
    share: runner.Sharing = "all" if selection.everything else "none"
    with progress("Ablating", values.size) as bar:

        def work(batch: Batch) -> None:
            with runner.saving_streams(model, firsts) as streams:
                baseline[batch.rows] = task.run(batch)
            for row, (hooks, first) in enumerate(zip(edits, firsts, strict=True)):
                with hooked_at(model, hooks, selection):
                    values[row, batch.rows] = task.run(batch, streams[first])
                bar.update(len(batch.rows))

        for _ in runner.run(model, task.sequences, work, share=share, cache=0):  # an edit changes the prefix too
            pass
    selection.check_seen()
    return baseline, values
