"""Activation patching: run a prompt with one activation taken from its counterfactual."""

import warnings
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.causal.activations import iter_activations
from workbench.causal.pairs import counterfactual
from workbench.causal.projections import QKV, find_projections
from workbench.causal.units import Units, check_units
from workbench.core import runner
from workbench.core.attention_rules import plain_kernel
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.positions import TokenLayout
from workbench.core.sites import PATTERN, layers_with, site_kind, site_name
from workbench.core.structure import ATTN_OUT, HEADS, MLP_OUT, RESID_PRE
from workbench.core.tokens import Tokens, shared_length
from workbench.inputs.cases import locate
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choice
from workbench.support.progress import progress
from workbench.support.results import Result, table

Direction = Literal["noise", "denoise"]
DIRECTIONS = ("noise", "denoise")
_BY_POSITION = {"residual": RESID_PRE, "attention": ATTN_OUT, "mlp": MLP_OUT}
_BY_HEAD = {"heads": HEADS, "pattern": PATTERN}


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    """Columns are heads, units, or token positions with the cases lined up at their ends. NaN is not patched."""

    over: str
    columns: list[str]  # head numbers, units' names, or the longest case's tokens
    baseline: np.ndarray  # [case], the margin or metric on the prompt
    counterfactual: np.ndarray  # [case], the same on its counterfactual
    changes: np.ndarray  # [case, layer, column], patched − unpatched
    direction: str = "noise"  # which patches the prompt's run; "denoise" patches the counterfactual's

    @property
    def axis(self) -> str:
        """What a column is: "token", "head" or "unit"."""
        return "token" if self.over in _BY_POSITION else "unit" if self.over == "units" else "head"

    @property
    def recovered(self) -> np.ndarray:
        """[layer, column]: how far a patch moves the margin toward that of the other prompt, from 0 (not at all) to 1.

        This is the least-squares slope of `changes` on the gap between the two, so opposite gaps do not cancel.
        """
        gaps = (self.counterfactual - self.baseline) * (1 if self.direction == "noise" else -1)
        gaps = gaps[:, None, None] * np.isfinite(self.changes)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no gap gives NaN
            slopes: np.ndarray = np.nansum(self.changes * gaps, 0) / (gaps**2).sum(0)
        return slopes

    def to_frame(self) -> pd.DataFrame:
        layer, column = np.indices(self.changes.shape[1:]).reshape(2, -1)
        where = {"position": column} if self.axis == "token" else {}
        where[self.axis] = column if self.axis == "head" and self.over != "paths" else np.array(self.columns)[column]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a layer may lack the site
            change = np.nanmean(self.changes, 0).ravel()
        frame = pd.DataFrame({"layer": layer, **where, "change": change, "recovered": self.recovered.ravel()})
        return frame[np.isfinite(change)].reset_index(drop=True) if self.over in ("units", "paths") else frame

    def __repr__(self) -> str:
        largest = self.to_frame().sort_values("recovered", key=abs, ascending=False).head(5).round(3)
        return f"Patching over {self.over} on {len(self.baseline)} cases; the largest:\n{table(largest)}"


def patch(
    model: Model,
    cases: Cases,
    *,
    over: Literal["residual", "attention", "mlp", "heads", "q", "k", "v", "pattern"] | Units = "residual",
    direction: Direction = "noise",
    metric: Metric | None = None,
) -> Patching:
    """For every layer, copy one activation from each case's counterfactual and measure the margin (or `metric`).

        case = wb.Case("Ann met Bob. Bob thanked", "Ann", "Bob", counterfactual="Ann met Bob. Ann thanked")
        wb.plot(wb.patch(model, case))

    "residual" (entering the layer), "attention" and "mlp" (their outputs) patch one position at a time. "heads", "q",
    "k", "v" and "pattern" patch one head at all positions, and a list of units patches each of those. With
    direction="denoise", the counterfactual runs and the prompt gives the activation. The two must have as many tokens.
    """
    check_choice("direction", direction, DIRECTIONS)
    task = MarginTask(model, cases, metric)
    others = [counterfactual(task, row) for row in range(len(task))]
    for row, own in enumerate(task.sequences):
        if own.branches:
            raise WorkbenchError(
                f"{locate(task.cases[row], row)}: Patching needs answers that all part at one token, and these part at "
                "several. Keep one right and one wrong answer, or give a metric."
            )
    sweeps, columns = _sweeps(task, over)
    name = over if isinstance(over, str) else "units"
    ends, changes = np.empty((len(task), 2)), np.full((len(task), model.n_layers, len(columns)), np.nan)
    kernel = plain_kernel(model.hf) if name == "pattern" else nullcontext()
    with progress("Patching", len(task) * len(sweeps), "layer") as bar, kernel:
        for row, pair in enumerate(zip(task.sequences, others, strict=True)):
            order = 1 if direction == "noise" else -1
            own, donor = pair[::order]
            patches = _CasePatches(task, row, own, donor, [sweep.site for sweep in sweeps])
            ends[row] = (patches.unpatched, patches.donor_value)[::order]
            for sweep in sweeps:
                found = patches.changes(sweep)
                changes[row, sweep.layer, list(sweep.columns) or slice(-len(found), None)] = found
                bar.update()
    return Patching(name, columns, ends[:, 0], ends[:, 1], changes, direction)


class _Sweep(NamedTuple):
    """The patches at one site."""

    layer: int
    site: str
    columns: dict[int, Any]  # each column's index into a token's activation; if empty, the columns are positions


def _sweeps(task: MarginTask, over: Any) -> tuple[list[_Sweep], list[str]]:
    model = task.model
    if not isinstance(over, str):
        units = list(dict.fromkeys(check_units(model, over)))
        by_site: dict[str, _Sweep] = {}
        for column, unit in enumerate(units):
            by_site.setdefault(unit.site, _Sweep(unit.layer, unit.site, {})).columns[column] = unit.index
        if not units:
            raise WorkbenchError("over is an empty list. Give some units, such as wb.attribute(model, cases).top(20).")
        return list(by_site.values()), list(map(str, units))
    if over == "neurons":
        raise WorkbenchError("There are too many neurons to patch all. List some: over=wb.attribute(...).top(20).")
    check_choice("over", over, [*_BY_POSITION, *_BY_HEAD, *QKV])
    if over in _BY_POSITION:
        kind, longest = _BY_POSITION[over], max((own.ids for own in task.sequences), key=len)
        sweeps = [_Sweep(layer, site_name(layer, kind), {}) for layer in layers_with(model, kind)]
        return sweeps, model.encoder.sequence_texts(longest)
    if over in QKV:
        found = find_projections(model).items()
        sweeps = [_Sweep(layer, own[over].path, dict(enumerate(own[over].columns))) for layer, own in found]
    else:
        heads = {layer: range(model.layers[layer].heads) for layer in layers_with(model, HEADS)}
        sweeps = [_Sweep(layer, site_name(layer, _BY_HEAD[over]), dict(enumerate(heads[layer]))) for layer in heads]
    return sweeps, list(map(str, range(max(len(sweep.columns) for sweep in sweeps))))


class _CasePatches:
    """One case's patches. A batch holds copies of the sequence that runs, each with its own patch."""

    def __init__(self, task: MarginTask, row: int, own: Tokens, donor: Tokens, names: list[str]) -> None:
        self.task, self.row, self.own, model = task, row, own, task.model
        ((_, self.donors),) = iter_activations(model, [donor], names, label=None)
        self.donor_value = self._value(donor)
        with runner.saving_streams(model, range(model.n_layers)) as self.streams:
            self.unpatched = self._value(own)
        # Before the first token at which the prompts differ, their activations are equal and a patch changes nothing.
        self.same = shared_length(own.ids, donor.ids)
        share: runner.Sharing = "none" if site_kind(names[0]) == PATTERN else "prefix"  # a pattern needs plain keys
        self._batches = cache(lambda count: list(runner.batches(model, [own] * count, share=share, cache=self.same)))

    def _value(self, sequence: Tokens) -> float:
        (batch,) = runner.batches(self.task.model, [sequence])
        return self.task.run(replace(batch, rows=[self.row]))[0]

    def changes(self, sweep: _Sweep) -> np.ndarray:
        donor, saved = self.donors[sweep.site], self.streams[sweep.layer]
        places = list(sweep.columns.values()) or range(self.same, len(self.own.ids))
        changes = np.zeros(len(sweep.columns) or len(self.own.ids))

        def patched(batch: Batch, value: Tensor, layout: TokenLayout) -> Tensor:
            changed = value.flatten(0, 1).clone(memory_format=torch.contiguous_format)
            for path, copy in zip(batch.nodes, batch.rows, strict=True):  # a path lacks the cached tokens
                if sweep.columns:
                    own = torch.as_tensor(places[copy]).reshape(-1)
                    changed[path[:, None], own] = donor[-len(path) :, own]
                else:
                    changed[path[places[copy] - len(donor)]] = donor[places[copy]]
            return changed

        for batch in self._batches(len(places)):
            resume = saved and runner.Resume(sweep.layer, saved.stream[0, batch.layout.positions])
            with hooked(self.task.model, {sweep.site: partial(patched, batch)}):
                values = self.task.run(replace(batch, rows=[self.row] * len(batch.rows)), resume)
            changes[-len(places) :][batch.rows] = np.subtract(values, self.unpatched)
        return changes
