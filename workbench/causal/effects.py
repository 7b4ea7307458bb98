"""The exact effect of many ablations, each on its own."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from workbench.cases.reading import Cases
from workbench.cases.text import Text
from workbench.causal.ablation import Ablation, Mode
from workbench.causal.units import Unit, Units, check_units
from workbench.hooks.hooks import Hook
from workbench.hooks.positions import Positions
from workbench.measure.margins import MarginTask, Metric
from workbench.measure.tasks import Task
from workbench.model.hooking import hooked_at
from workbench.model.model import Model
from workbench.model.sites import site_layer
from workbench.running import runner
from workbench.running.packing import Batch
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Result):
    """What `wb.effects` measured.

    Attributes:
        candidates: For each candidate, the units that were ablated together.
        baseline: [case], the margin or metric with nothing ablated.
        changes: [candidate, case], ablated − baseline.
        mean: [candidate], the mean change. Positive means that the ablation helps.
    """

    candidates: list[list[Unit]]
    baseline: np.ndarray
    changes: np.ndarray

    @property
    def mean(self) -> np.ndarray:
        return self.changes.mean(1)

    def to_frame(self) -> pd.DataFrame:
        names = [" + ".join(map(str, units)) for units in self.candidates]
        return pd.DataFrame({"ablated": names, "change": self.mean, "spread": self.changes.std(1)})

    def to_dict(self) -> dict[str, Any]:
        candidates = []
        for units in self.candidates:
            candidates.append([{"kind": unit.kind, **unit.to_dict()} for unit in units])
        return super().to_dict() | {"candidates": candidates}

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
    """Ablate each candidate in turn, and return the exact change in every case's margin (or `metric`).

        wb.effects(model, cases, wb.attribute(model, cases).top(20))

    A candidate is a neuron, a head, or a list of them to ablate together. The other arguments are those of `ablate`.
    """
    task = MarginTask(model, cases, metric)
    if not isinstance(candidates, Iterable):
        candidates = [candidates]
    unit_lists = [check_units(model, units) for units in candidates]
    if not unit_lists or not all(unit_lists):
        raise WorkbenchError("Give at least one candidate, each with at least one neuron or head.")
    all_units = list(chain.from_iterable(unit_lists))
    ablation = Ablation(model, all_units, mode=mode, value=value, reference=reference, seed=seed)
    baseline, ablated = measure_edits(task, [ablation.hooks(units) for units in unit_lists], positions)
    return Effects(unit_lists, baseline, changes=ablated - baseline)


def measure_edits(
    task: Task, edits: Sequence[Mapping[str, Hook]], positions: Positions = "all"
) -> tuple[np.ndarray, np.ndarray]:
    """The values with no edit, [case], and under each, [edit, case]. Each pass resumes at its first edited layer."""
    model = task.model
    selection = model.select(positions)
    first_layers = [_first_layer(hooks) for hooks in edits]
    baseline = np.empty(len(task))
    edited = np.empty((len(edits), len(task)))
    share: runner.Sharing = "all" if selection.everything else "none"
    with progress("Ablating", edited.size) as bar:

        def measure_batch(batch: Batch) -> None:
            with runner.saving_streams(model, first_layers) as streams:
                baseline[batch.rows] = task.run(batch)
            for number, (hooks, layer) in enumerate(zip(edits, first_layers, strict=True)):
                with hooked_at(model, hooks, selection):
                    edited[number, batch.rows] = task.run(batch, streams[layer])
                bar.update(len(batch.rows))

        # Nothing is cached, as an edit changes the prefix too.
        for _ in runner.run(model, task.sequences, measure_batch, share=share, cache=0):
            pass
    selection.check_seen()
    return baseline, edited


def _first_layer(sites: Iterable[str]) -> int:
    """A site that belongs to no block needs the whole pass."""
    return min(site_layer(site) or 0 for site in sites)
