"""Which units carry a margin, estimated from gradients."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.causal.gradients import DEFAULT_METHOD, Gradients, Method, MethodName, task_gradients
from workbench.causal.units import KINDS, Unit, UnitIndex, check_units, unit_at
from workbench.core import runner
from workbench.core.dictionary import FEATURES
from workbench.core.packing import Batch, common_prefix
from workbench.core.sites import layers_with, site_kind, site_layer
from workbench.core.structure import NEURONS
from workbench.core.tensors import to_numpy
from workbench.core.workers import check_same_inputs
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choice, check_count
from workbench.support.results import Result, table

LOW_MASS = 0.05  # below this, the model is unlikely to give any of the answers


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """A positive score supports the correct answer. Zeroing a unit is predicted to change the margin by −score."""

    method: str
    layers: list[int]  # the attributed layers; the scores of the others are NaN
    baseline: np.ndarray  # [case], the margin or metric
    scores: np.ndarray  # [layer, unit], the sum over tokens, averaged over cases; NaN past a narrower layer's end
    tokens: list[list[str]] | None = None  # with per_token, for each case
    token_scores: list[np.ndarray] | None = None  # with per_token, [layer, position, unit] for each case
    site_kind: str = field(default=NEURONS, compare=False)
    routed: bool = field(default=False, compare=False)  # whether the model has experts
    answer_mass: np.ndarray | None = None  # [case], the probability that the answers hold; None for a metric
    _derived = ("units",)

    @property
    def units(self) -> str:
        return f"{unit_at(self.site_kind, 0, 0).kind}s"

    def __contains__(self, neuron: object) -> bool:
        if not (isinstance(neuron, Unit) and site_kind(neuron.site) == self.site_kind and neuron.layer in self.layers):
            return False
        return 0 <= neuron.index < self.scores.shape[1] and not np.isnan(self.scores[neuron.layer, neuron.index])

    def __getitem__(self, neuron: Unit) -> float:
        if neuron not in self:
            raise WorkbenchError(f"{neuron!r} is not among the attributed {self.units}. Index with one from .top().")
        return float(self.scores[neuron.layer, neuron.index])

    def top(self, k: int = 20, *, sign: Literal["both", "positive", "negative"] = "both") -> list[Any]:
        """The `k` units with the largest scores in size. "negative" keeps those that push toward the wrong answer."""
        check_count("k", k, 0)
        check_choice("sign", sign, ("both", "positive", "negative"))
        size = {"both": np.abs, "positive": np.positive, "negative": np.negative}[sign](self.scores).ravel()
        order = np.argsort(-size, kind="stable")[:k]
        order = order[size[order] >= 0 if sign == "both" else size[order] > 0]
        return [
            unit_at(self.site_kind, *place) for place in zip(*np.unravel_index(order, self.scores.shape), strict=True)
        ]

    def to_frame(self) -> pd.DataFrame:
        """Every attributed unit, largest first."""
        layer, index = np.indices(self.scores.shape).reshape(2, -1)
        frame = pd.DataFrame({"layer": layer, "index": index, "score": self.scores.ravel()}).dropna()
        return frame.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        largest = pd.DataFrame([(str(n), f"{self[n]:+.3f}") for n in self.top(10)], columns=[self.units[:-1], "score"])
        note = "\nA gradient does not see an ablation change the choice of experts; wb.effects does." * self.routed
        heading = f"Attribution ({self.method}) over {len(self.baseline)} cases; the largest:"
        return f"{self._about_answers()}{heading}\n{table(largest)}{note}"

    def _about_answers(self) -> str:
        if self.answer_mass is None or self.answer_mass.mean() >= LOW_MASS:
            return ""
        return (
            f"The answers hold only {self.answer_mass.mean():.1%} of the probability here, so these {self.units} "
            "decide between them, and not what the model says. End each prompt where the model gives its answer.\n"
        )


def attribute(
    model: Model,
    cases: Cases,
    *,
    units: str = "neurons",
    method: MethodName = DEFAULT_METHOD,
    metric: Metric | None = None,
    layers: Iterable[int] | None = None,
    per_token: bool | None = None,
    freeze_attention: bool = False,
) -> Attribution:
    """Each neuron's signed contribution to the margin, or to `metric(logits, case)`. Check it with `wb.effects`.

        wb.attribute(model, cases).top(20)

    "gradient" is gradient × activation. "relp" is the same with RelP's backward rules.
    `per_token` also keeps each case's scores by token; it is on by default for a single case. `units` may also be
    "heads", "experts", "router scores", or the "features" of attached SAEs.
    """
    how = Method(method, freeze_attention)
    task = MarginTask(model, cases, metric)
    kind = _site_kind(model, units)
    chosen = layers_with(model, kind) if layers is None else _check_layers(model, kind, layers)
    per_token = len(task.cases) == 1 if per_token is None else per_token
    index: UnitIndex[Any] = UnitIndex(model, kind, layers=chosen)
    widths = {site: own.stop - own.start for site, own in UnitIndex(model, kind).columns.items()}
    scores = np.full((model.n_layers, max(widths.values())), np.nan)
    values, mass = np.empty(len(task)), np.empty(len(task))
    has_answers = metric is None and not any(case.is_sentences for case in task.cases)
    routed = any(own.experts for own in model.layers)
    result = partial(Attribution, method, chosen, site_kind=kind, routed=routed)
    if not per_token:
        values, mass, means = mean_scores(task, index, how)
        for site, columns in index.columns.items():
            scores[site_layer(site), : widths[site]] = means[columns]
        return result(values, scores, answer_mass=mass if has_answers else None)
    shown = [own.ids + sum(own.branches, ()) for own in task.sequences]  # one branch after another
    by_token = [np.full((len(scores), len(ids), scores.shape[1]), np.nan, np.float32) for ids in shown]
    work = partial(task_gradients, task, sites=index.sites, method=how)
    for batch, found in runner.run(model, task.sequences, work, share="none", label="Attributing"):
        values[batch.rows], mass[batch.rows] = to_numpy(found.values), _answer_mass(task, batch, found)
        by_site = found.contributions()
        for row, trunk, paths in zip(batch.rows, batch.nodes, batch.paths, strict=True):
            copies, rests = torch.stack([path[: len(trunk)] for path in paths]), [path[len(trunk) :] for path in paths]
            for site, each in by_site.items():
                own = torch.cat([each[copies].sum(0), each[torch.cat(rests)]]).unsqueeze(2).flatten(2).sum(2)
                by_token[row][site_layer(site), :, : widths[site]] = to_numpy(own)
    scores[:] = sum(each.sum(1, dtype=np.float64) for each in by_token)
    tokens = [model.encoder.sequence_texts(ids) for ids in shown]
    return result(values, scores / len(task), tokens, by_token, answer_mass=mass if has_answers else None)


def _answer_mass(task: MarginTask, batch: Batch, found: Gradients) -> np.ndarray:
    if task.metric is not None:  # its cases may have no wrong answer
        return np.full(len(batch.rows), np.nan)
    return to_numpy(task.log_mass(batch.rows, runner.logits(task.model, found.hidden[batch.last])).exp())


def _site_kind(model: Model, units: str) -> str:
    """Where SAEs are attached at several kinds of site, `units` names the kind, as in "hook_mlp_out features"."""
    kinds = {name: site_kind(kind(0, 0).site) for name, kind in KINDS.items()}
    attached = {f"{site_kind(site)} features": f"{site_kind(site)}.{FEATURES}" for site in model.dictionaries}
    if units == "features" and not attached:
        raise WorkbenchError("No SAE is attached, so there are no features. Call wb.attach_sae first.")
    kinds |= attached | ({"features": next(iter(attached.values()))} if len(attached) == 1 else {})
    check_choice("units", units, kinds)
    return kinds[units]


def mean_scores(whole: MarginTask, index: UnitIndex[Any], method: Method) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each case's value and its answers' probability, and each unit's score, summed over tokens and averaged.

    A prefix common to several cases runs once. Its gradient is the sum over those cases, which is what the mean needs.
    """
    check_same_inputs(whole.model, whole.tokenized, index.sites, method)
    partition, task = whole.partition()
    values, mass, scores = np.empty(len(task)), np.empty(len(task)), np.zeros(len(index))

    def work(batch: Batch) -> np.ndarray:
        found = task_gradients(task, batch, index.sites, method)
        values[batch.rows], mass[batch.rows] = to_numpy(found.values), _answer_mass(task, batch, found)
        return to_numpy(index.join({site: each.sum(0) for site, each in found.contributions().items()}))

    for _, sums in runner.run(task.model, task.sequences, work, cache=0, label="Attributing"):
        scores += sums
    return partition.all_gather(values), partition.all_gather(mass), partition.all_reduce(scores) / len(whole)


def per_case_scores(whole: MarginTask, index: UnitIndex[Any], method: Method) -> tuple[np.ndarray, Tensor]:
    """Each case's value, and its [case, column] scores. Tokens that every case starts with are left out."""
    check_same_inputs(whole.model, whole.tokenized, index.sites, method)
    partition, task = whole.partition()
    cached = common_prefix(whole.sequences)  # a worker's rows may have more in common than the whole
    values, scores = np.empty(len(task)), torch.empty(len(task), len(index))

    def work(batch: Batch) -> np.ndarray:
        found = task_gradients(task, batch, index.sites, method)
        by_site = found.contributions()
        for place, row in enumerate(batch.rows):
            nodes = batch.all_nodes(place)
            scores[row] = index.join({site: each[nodes].sum(0) for site, each in by_site.items()})
        return to_numpy(found.values)

    for batch, found in runner.run(task.model, task.sequences, work, share="prefix", cache=cached, label="Attributing"):
        values[batch.rows] = found
    return partition.all_gather(values), partition.all_gather(scores)


def _check_layers(model: Model, kind: str, layers: Iterable[int]) -> list[int]:
    listed = layers if isinstance(layers, Iterable) else [layers]
    firsts = check_units(model, [unit_at(kind, layer, 0) for layer in listed])
    if not firsts:
        raise WorkbenchError("layers is empty. Name at least one, or leave it out for all.")
    return sorted({unit.layer for unit in firsts})
