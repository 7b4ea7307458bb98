"""Activation patching: run a prompt with one activation taken from its counterfactual."""

import warnings
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.causal.activations import iter_activations
from workbench.core import runner, sites
from workbench.core.answers import tokenize_case
from workbench.core.hooks import hooked
from workbench.core.positions import TokenLayout
from workbench.core.structure import ATTN_OUT, HEADS, MLP_OUT, RESID_PRE
from workbench.core.tensors import to_numpy
from workbench.core.tokens import Tokens, shared_length
from workbench.inputs.cases import locate
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choice, naming
from workbench.support.progress import progress
from workbench.support.results import Result, table

_KINDS = {
    "residual": RESID_PRE,
    "attention": ATTN_OUT,
    "mlp": MLP_OUT,
    "heads": HEADS,
}


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    """Columns are heads, or token positions with the cases lined up at their ends (NaN before a shorter one starts)."""

    over: str
    columns: list[str]  # head numbers, or the longest case's tokens
    baseline: np.ndarray  # [case], the margin or metric on the prompt
    counterfactual: np.ndarray  # [case], the same on its counterfactual
    changes: np.ndarray  # [case, layer, column], patched − baseline

    @property
    def recovered(self) -> np.ndarray:
        """[layer, column]: how far a patch moves the prompt toward its counterfactual, from 0 (not at all) to 1.

        This is the least-squares slope of `changes` on counterfactual − baseline, so opposite gaps do not cancel.
        """
        gaps = (self.counterfactual - self.baseline)[:, None, None] * np.isfinite(self.changes)
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no gap gives NaN
            slopes: np.ndarray = np.nansum(self.changes * gaps, 0) / (gaps**2).sum(0)
        return slopes

    def to_frame(self) -> pd.DataFrame:
        layer, column = np.indices(self.changes.shape[1:]).reshape(2, -1)
        where = (
            {"head": column} if self.over == "heads" else {"position": column, "token": np.array(self.columns)[column]}
        )
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a layer may lack the site
            change = np.nanmean(self.changes, 0).ravel()
        return pd.DataFrame({"layer": layer, **where, "change": change, "recovered": self.recovered.ravel()})

    def __repr__(self) -> str:
        largest = self.to_frame().sort_values("recovered", key=abs, ascending=False).head(5).round(3)
        return f"Patching over {self.over} on {len(self.baseline)} cases; the largest:\n{table(largest)}"


def patch(
    model: Model,
    cases: Cases,
    *,
    over: Literal["residual", "attention", "mlp", "heads"] = "residual",
    metric: Metric | None = None,
) -> Patching:
    """For every layer, copy one activation from each case's counterfactual and measure the margin (or `metric`).

        case = wb.Case("Ann met Bob. Bob thanked", "Ann", "Bob", counterfactual="Ann met Bob. Ann thanked")
        wb.plot(wb.patch(model, case))

    "residual" (entering the layer), "attention" and "mlp" (their outputs) patch one position at a time. "heads" patches
    one head at all positions. A prompt and its counterfactual must have as many tokens.
    """
    check_choice("over", over, _KINDS)
    task = MarginTask(model, cases, metric)
    others = [_counterfactual(task, row) for row in range(len(task.cases))]
    longest = max(task.sequences, key=lambda sequence: len(sequence.ids))
    layers, heads = sites.layers_with(model, _KINDS[over]), max(layer.heads for layer in model.layers)
    columns = list(map(str, range(heads))) if over == "heads" else model.encoder.sequence_texts(longest.ids)
    ends = np.empty((len(others), 2))
    changes = np.full((len(others), model.n_layers, len(columns)), np.nan)
    with progress("Patching", len(others) * len(layers), "layer") as bar:
        for row, other in enumerate(others):
            patches = _CasePatches(task, row, other, _KINDS[over])
            ends[row] = patches.baseline, patches.counterfactual
            for layer in layers:
                found = patches.changes(layer)
                changes[row, layer, slice(len(found)) if over == "heads" else slice(-len(found), None)] = found
                bar.update()
    return Patching(over, columns, ends[:, 0], ends[:, 1], changes)


def _counterfactual(task: MarginTask, row: int) -> Tokens:
    case, own = task.cases[row], task.sequences[row]
    with naming(locate(case, row)):
        if case.counterfactual is None:
            raise WorkbenchError("Patching needs a counterfactual prompt, and this case has none. Add one.")
        if own.branches:
            raise WorkbenchError(
                "Patching needs answers that all part at one token, and these part at several. Keep one right and one "
                "wrong answer, or give a metric."
            )
        other = replace(tokenize_case(task.model.encoder, case, case.counterfactual).shared, branches=())
        if len(other.ids) != len(own.ids):
            raise WorkbenchError(
                f"The prompt has {len(own.ids)} tokens and its counterfactual {len(other.ids)}. Patching lines them "
                "up token by token, so reword one until they match (see model.tokenize)."
            )
        if other.ids == own.ids:
            raise WorkbenchError("The counterfactual is identical to the prompt. Change what the answer depends on.")
    return other


class _CasePatches:
    """One case's patches. A batch holds copies of the prompt, each with its own patch."""

    def __init__(self, task: MarginTask, row: int, other: Tokens, kind: str) -> None:
        self.task, self.row, self.kind, model = task, row, kind, task.model
        own = task.sequences[row]
        names = [sites.site_name(layer, kind) for layer in sites.layers_with(model, kind)]
        ((_, self.donors),) = iter_activations(model, [other], names)
        self.counterfactual = self._value(other)
        with runner.saving_streams(model, range(model.n_layers)) as self.streams:
            self.baseline = self._value(own)
        # Before the first token at which the prompts differ, their activations are equal and a patch changes nothing.
        same = shared_length(own.ids, other.ids)
        heads = max(layer.heads for layer in model.layers)
        self.columns = range(heads) if kind == HEADS else range(same, len(own.ids))
        self.batches = list(runner.batches(model, [own] * len(self.columns), share="prefix", cache=same))

    def _value(self, sequence: Tokens) -> float:
        (batch,) = runner.batches(self.task.model, [sequence])
        return float(self.task.objective(replace(batch, rows=[self.row]), runner.forward(self.task.model, batch)))

    def changes(self, layer: int) -> np.ndarray:
        model, name = self.task.model, sites.site_name(layer, self.kind)
        changes = np.zeros(self.columns.stop)
        for batch in self.batches:
            columns = [self.columns[copy] for copy in batch.rows]
            saved = self.streams[layer]
            resume = saved and runner.Resume(layer, saved.stream[0, batch.layout.positions])
            with hooked(model, {name: partial(self._patched, batch.nodes, columns, self.donors[name])}):
                hidden = runner.forward(model, batch, resume=resume)
            changes[columns] = (
                to_numpy(self.task.objective(replace(batch, rows=[self.row] * len(columns)), hidden)) - self.baseline
            )
        return changes[: self.donors[name].shape[1]] if self.kind == HEADS else changes

    def _patched(
        self, paths: list[Tensor], columns: list[int], donor: Tensor, value: Tensor, layout: TokenLayout
    ) -> Tensor:
        changed = value.flatten(0, 1).clone(memory_format=torch.contiguous_format)
        for path, column in zip(paths, columns, strict=True):  # a path lacks the cached tokens, so count from the end
            if self.kind == HEADS:
                own = slice(column, column + 1)  # empty in a layer with fewer heads
                changed[path, own] = donor[-len(path) :, own]
            else:
                changed[path[column - len(donor)]] = donor[column]
        return changed
