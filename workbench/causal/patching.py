"""Activation patching: run a prompt with one activation taken from its counterfactual."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.cases.case import locate
from workbench.cases.reading import Cases
from workbench.causal.activations import iter_activations
from workbench.causal.projections import QKV, find_projections
from workbench.causal.units import Unit, Units, check_units
from workbench.hooks.layout import TokenLayout
from workbench.measure.answers import tokenize_case
from workbench.measure.margins import MarginTask, Metric
from workbench.model.hooking import hooked
from workbench.model.model import Model
from workbench.model.sites import layers_with, site_kind, site_name
from workbench.model.structure import Kind
from workbench.running import runner
from workbench.running.packing import Batch, Tokens, shared_length
from workbench.support.errors import WorkbenchError, check_choice, naming
from workbench.support.progress import progress
from workbench.support.results import Result, table

Direction = Literal["noise", "denoise"]
DIRECTIONS = ("noise", "denoise")
_BY_POSITION = {"residual": Kind.RESID_PRE, "attention": Kind.ATTN_OUT, "mlp": Kind.MLP_OUT}
_BY_HEAD = {"heads": Kind.HEADS, "pattern": Kind.PATTERN}


@dataclass(frozen=True, eq=False, repr=False)
class Patching(Result):
    """What `wb.patch` and `wb.patch_paths` measured. Its columns are heads, units, or token positions with the cases
    lined up at their ends.

    Attributes:
        recovered: [layer, column], the share of the gap between the prompts that a patch closes.
        changes: [case, layer, column], patched − unpatched. NaN where nothing was patched.
        baseline: [case], the margin or metric on the prompt.
        counterfactual: [case], the same on its counterfactual.
        columns: Head numbers, units' names, or the longest case's tokens.
    """

    over: str
    columns: list[str]
    baseline: np.ndarray
    counterfactual: np.ndarray
    changes: np.ndarray
    direction: str = "noise"  # which patches the prompt's run; "denoise" patches the counterfactual's

    @property
    def axis(self) -> str:
        """What a column is: "token", "head" or "unit"."""
        if self.over in _BY_POSITION:
            return "token"
        return "unit" if self.over == "units" else "head"

    @property
    def recovered(self) -> np.ndarray:
        """[layer, column]: how far a patch moves the margin toward that of the other prompt, from 0 (not at all) to 1.

        This is the least-squares slope of `changes` on the gap between the two, so opposite gaps do not cancel.
        """
        gaps = self.counterfactual - self.baseline
        if self.direction != "noise":
            gaps = -gaps
        gaps = gaps[:, None, None] * np.isfinite(self.changes)  # a case counts only where it was patched
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # no gap gives NaN
            return np.nansum(self.changes * gaps, 0) / (gaps**2).sum(0)

    def to_frame(self) -> pd.DataFrame:
        layers, columns = np.indices(self.changes.shape[1:]).reshape(2, -1)
        frame = pd.DataFrame({"layer": layers})
        if self.axis == "token":
            frame["position"] = columns
        are_numbers = self.axis == "head" and self.over != "paths"  # paths have a column for the MLP
        frame[self.axis] = columns if are_numbers else np.array(self.columns)[columns]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # a layer may lack the site
            frame["change"] = np.nanmean(self.changes, 0).ravel()
        frame["recovered"] = self.recovered.ravel()
        if self.over in ("units", "paths"):  # most pairs of a layer and a column were not patched
            return frame[np.isfinite(frame["change"])].reset_index(drop=True)
        return frame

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
    """Copy activations from each case's counterfactual into its prompt's run, one at a time in every layer, and return
    how much each changes the margin (or `metric`).

        case = wb.Case("Ann met Bob. Bob thanked", "Ann", "Bob", counterfactual="Ann met Bob. Ann thanked")
        wb.plot(wb.patch(model, case))

    "residual" (entering the layer), "attention" and "mlp" (their outputs) patch one position at a time. "heads", "q",
    "k", "v" and "pattern" patch one head at all positions, and a list of units patches each of those. With
    direction="denoise", the counterfactual runs and the prompt gives the activation. The two must have as many tokens.

    With several cases, `recovered` is the least-squares slope of the change against the gap between the two prompts'
    margins. Heads that share keys and values are patched as one group.
    """
    check_choice("direction", direction, DIRECTIONS)
    task = MarginTask(model, cases, metric)
    counterfactuals = [counterfactual(task, row) for row in range(len(task))]
    _check_single_fork(task)
    sweeps, columns = _plan_sweeps(task, over)
    over_name = over if isinstance(over, str) else "units"
    sites = [sweep.site for sweep in sweeps]

    on_prompts = np.empty(len(task))
    on_counterfactuals = np.empty(len(task))
    changes = np.full((len(task), model.n_layers, len(columns)), np.nan)
    kernel = runner.plain_kernel(model) if over_name == "pattern" else nullcontext()  # for the unpatched passes too
    with progress("Patching", len(task) * len(sweeps), "layer") as bar, kernel:
        for row, (prompt, other) in enumerate(zip(task.sequences, counterfactuals, strict=True)):
            if direction == "noise":
                patcher = _CasePatcher(task, row, sites, receiver=prompt, donor=other)
                on_prompts[row], on_counterfactuals[row] = patcher.unpatched_value, patcher.donor_value
            else:
                patcher = _CasePatcher(task, row, sites, receiver=other, donor=prompt)
                on_prompts[row], on_counterfactuals[row] = patcher.donor_value, patcher.unpatched_value
            for sweep in sweeps:
                if sweep.columns:
                    changes[row, sweep.layer, list(sweep.columns)] = patcher.patch_columns(sweep)
                else:
                    changes[row, sweep.layer, -len(prompt.ids) :] = patcher.patch_positions(sweep)
                bar.update()
    return Patching(
        over=over_name,
        columns=columns,
        baseline=on_prompts,
        counterfactual=on_counterfactuals,
        changes=changes,
        direction=direction,
    )


def counterfactual(task: MarginTask, row: int, *, any_length: bool = False) -> Tokens:
    """The tokens that take the place of a row's own. They must be as many, unless `any_length`."""
    case, prompt = task.cases[row], task.sequences[row]
    with naming(locate(case, row)):
        if case.counterfactual is None:
            raise WorkbenchError("Patching needs a counterfactual prompt, and this case has none. Add one.")
        tokenized = tokenize_case(task.model.encoder, case, case.counterfactual)
        other = replace(tokenized.shared, branches=prompt.branches)
        if len(other.ids) != len(prompt.ids) and not any_length:
            raise WorkbenchError(
                f"The prompt has {len(prompt.ids)} tokens and its counterfactual {len(other.ids)}. Patching lines them "
                "up token by token, so reword one until they match (see model.tokenize)."
            )
        if other.ids == prompt.ids:
            raise WorkbenchError("The counterfactual is identical to the prompt. Change what the answer depends on.")
    return other


def with_tokens(batch: Batch, others: list[Tokens]) -> Batch:
    """The same layout, with each row's tokens from `others`. Rows share no node, and cached tokens do not change."""
    ids = batch.layout.ids.clone()
    for row, paths in zip(batch.rows, batch.paths, strict=True):
        tokens = torch.tensor(others[row].ids[batch.cached :])
        for path in paths:
            ids.view(-1)[path[: len(tokens)]] = tokens
    return replace(batch, layout=replace(batch.layout, ids=ids))


def _check_single_fork(task: MarginTask) -> None:
    for row, sequence in enumerate(task.sequences):
        if sequence.branches:
            raise WorkbenchError(
                f"{locate(task.cases[row], row)}: Patching needs answers that all part at one token, and these part at "
                "several. Keep one right and one wrong answer, or give a metric."
            )


class _Sweep(NamedTuple):
    """The patches at one site."""

    layer: int
    site: str
    columns: dict[int, Any]  # each column's index into a token's activation; if empty, the columns are positions


def _plan_sweeps(task: MarginTask, over: Any) -> tuple[list[_Sweep], list[str]]:
    """The sweeps, and the names of the result's columns."""
    model = task.model
    if not isinstance(over, str):
        units = list(dict.fromkeys(check_units(model, over)))
        return _unit_sweeps(units), [str(unit) for unit in units]
    if over == "neurons":
        raise WorkbenchError("There are too many neurons to patch all. List some: over=wb.attribute(...).top(20).")
    check_choice("over", over, [*_BY_POSITION, *_BY_HEAD, *QKV])
    if over in _BY_POSITION:
        kind = _BY_POSITION[over]
        sweeps = [_Sweep(layer, site_name(layer, kind), columns={}) for layer in layers_with(model, kind)]
        longest = max((sequence.ids for sequence in task.sequences), key=len)
        return sweeps, model.encoder.sequence_texts(longest)
    sweeps = _head_sweeps(model, over)
    most_heads = max(len(sweep.columns) for sweep in sweeps)
    return sweeps, [str(head) for head in range(most_heads)]


def _unit_sweeps(units: list[Unit]) -> list[_Sweep]:
    if not units:
        raise WorkbenchError("over is an empty list. Give some units, such as wb.attribute(model, cases).top(20).")
    by_site: dict[str, _Sweep] = {}
    for column, unit in enumerate(units):
        if unit.site not in by_site:
            by_site[unit.site] = _Sweep(unit.layer, unit.site, columns={})
        by_site[unit.site].columns[column] = unit.index
    return list(by_site.values())


def _head_sweeps(model: Model, over: str) -> list[_Sweep]:
    sweeps = []
    if over in QKV:
        for layer, projections in find_projections(model).items():
            projection = projections[over]
            sweeps.append(_Sweep(layer, projection.path, columns=dict(enumerate(projection.columns))))
    else:
        for layer in layers_with(model, Kind.HEADS):
            heads = {head: head for head in range(model.layers[layer].heads)}
            sweeps.append(_Sweep(layer, site_name(layer, _BY_HEAD[over]), columns=heads))
    return sweeps


# Makes one patch in place. It gets a pass's [node, ...] activations, the patch's number, and the nodes of its copy.
_Patch = Callable[[Tensor, int, Tensor], None]


class _CasePatcher:
    """One case's patches. A batch holds copies of the receiver, each with its own patch from the donor."""

    def __init__(self, task: MarginTask, row: int, sites: list[str], *, receiver: Tokens, donor: Tokens) -> None:
        self.task = task
        self.row = row
        self.receiver = receiver
        model = task.model
        ((_, self.donor_activations),) = iter_activations(model, [donor], sites, label=None)  # [position, ...] by site
        self.donor_value = self._value_of(donor)
        with runner.saving_streams(model, range(model.n_layers)) as self.streams:
            self.unpatched_value = self._value_of(receiver)
        # Before the first token at which the prompts differ, their activations are equal and a patch changes nothing.
        self.n_same = shared_length(receiver.ids, donor.ids)
        # A pattern needs padded rows, in which a key's column is its position.
        self.share: runner.Sharing = "none" if site_kind(sites[0]) == Kind.PATTERN else "prefix"
        self._batches: dict[int, list[Batch]] = {}  # by the number of copies

    def _value_of(self, sequence: Tokens) -> float:
        (batch,) = runner.plan(self.task.model, [sequence])
        return self.task.run(replace(batch, rows=[self.row]))[0]

    def patch_positions(self, sweep: _Sweep) -> np.ndarray:
        """[position]: the change from patching the whole site at each."""
        donor = self.donor_activations[sweep.site]
        length = len(self.receiver.ids)

        def patch_position(activations: Tensor, number: int, nodes: Tensor) -> None:
            from_end = self.n_same + number - length  # `nodes` lacks the cached tokens at the start
            activations[nodes[from_end]] = donor[from_end]

        changes = np.zeros(length)
        changes[self.n_same :] = self._run(sweep, patch_position, length - self.n_same)
        return changes

    def patch_columns(self, sweep: _Sweep) -> np.ndarray:
        """[column]: the change from patching each of the sweep's heads or units at all positions."""
        donor = self.donor_activations[sweep.site]
        indexes = [torch.as_tensor(index).reshape(-1) for index in sweep.columns.values()]

        def patch_column(activations: Tensor, number: int, nodes: Tensor) -> None:
            activations[nodes[:, None], indexes[number]] = donor[-len(nodes) :, indexes[number]]

        return self._run(sweep, patch_column, len(indexes))

    def _run(self, sweep: _Sweep, make_patch: _Patch, count: int) -> np.ndarray:
        """The change in the case's value under each of so many patches."""
        model = self.task.model
        if count not in self._batches:
            copies = [self.receiver] * count
            self._batches[count] = list(runner.plan(model, copies, share=self.share, cache=self.n_same))

        def patch_copies(batch: Batch, value: Tensor, layout: TokenLayout) -> Tensor:
            activations = value.flatten(0, 1).clone(memory_format=torch.contiguous_format)
            for number, nodes in zip(batch.rows, batch.nodes, strict=True):
                make_patch(activations, number, nodes)
            return activations

        saved = self.streams[sweep.layer]
        values = np.empty(count)
        for batch in self._batches[count]:
            resume = None if saved is None else runner.Resume(sweep.layer, saved.stream[0, batch.layout.positions])
            all_this_case = replace(batch, rows=[self.row] * len(batch.rows))
            with hooked(model, {sweep.site: partial(patch_copies, batch)}):
                values[batch.rows] = self.task.run(all_this_case, resume)
        return values - self.unpatched_value
