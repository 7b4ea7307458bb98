"""Which neurons carry a margin, estimated from gradients."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.causal.gradients import DEFAULT_METHOD, Method, MethodName, contributions
from workbench.causal.units import Neuron, UnitIndex, check_units
from workbench.core import runner
from workbench.core.packing import common_prefix
from workbench.core.tensors import to_numpy
from workbench.core.workers import check_same_inputs
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, Metric
from workbench.support.errors import WorkbenchError, check_choice, check_count
from workbench.support.results import Result, table


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """A positive score supports the correct answer. Zeroing a neuron is predicted to change the margin by −score."""

    method: str
    layers: list[int]  # the attributed layers; the scores of the others are NaN
    baseline: np.ndarray  # [case], the margin or metric
    scores: np.ndarray  # [layer, neuron], the sum over tokens, averaged over cases
    tokens: list[list[str]] | None = None  # with per_token, for each case
    token_scores: list[np.ndarray] | None = None  # with per_token, [layer, position, neuron] for each case

    def __contains__(self, neuron: object) -> bool:
        return isinstance(neuron, Neuron) and neuron.layer in self.layers and 0 <= neuron.index < self.scores.shape[1]

    def __getitem__(self, neuron: Neuron) -> float:
        if neuron not in self:
            raise WorkbenchError(f"{neuron!r} is not among the attributed neurons. Index with one from .top().")
        return float(self.scores[neuron.layer, neuron.index])

    def top(self, k: int = 20, *, sign: Literal["both", "positive", "negative"] = "both") -> list[Neuron]:
        """The `k` neurons with the largest scores in size. "negative" keeps those that push toward the wrong answer."""
        check_count("k", k, 0)
        check_choice("sign", sign, ("both", "positive", "negative"))
        size = {"both": np.abs, "positive": np.positive, "negative": np.negative}[sign](self.scores).ravel()
        order = np.argsort(-size, kind="stable")[:k]
        order = order[size[order] >= 0 if sign == "both" else size[order] > 0]
        return [Neuron(*place) for place in zip(*np.unravel_index(order, self.scores.shape), strict=True)]

    def to_frame(self) -> pd.DataFrame:
        """Every attributed neuron, largest first."""
        layer, index = np.indices(self.scores.shape).reshape(2, -1)
        frame = pd.DataFrame({"layer": layer, "index": index, "score": self.scores.ravel()}).dropna()
        return frame.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        largest = pd.DataFrame([(str(n), f"{self[n]:+.3f}") for n in self.top(10)], columns=["neuron", "score"])
        return f"Attribution ({self.method}) over {len(self.baseline)} cases; the largest:\n{table(largest)}"


def attribute(
    model: Model,
    cases: Cases,
    *,
    method: MethodName = DEFAULT_METHOD,
    metric: Metric | None = None,
    layers: Iterable[int] | None = None,
    per_token: bool | None = None,
    steps: int = 8,
    freeze_attention: bool = False,
) -> Attribution:
    """Each neuron's signed contribution to the margin, or to `metric(logits, case)`. Check it with `wb.effects`.

        wb.attribute(model, cases).top(20)

    "gradient" is gradient × activation. "relp" is the same with RelP's backward rules. "integrated" is integrated
    gradients from zero, one layer at a time in `steps` steps, and costs about steps × layers / 2 times as much.
    `per_token` also keeps each case's scores by token; it is on by default for a single case.
    """
    how = Method(method, steps, freeze_attention)
    task = MarginTask(model, cases, metric)
    chosen = list(range(model.n_layers)) if layers is None else _check_layers(model, layers)
    per_token = len(task.cases) == 1 if per_token is None else per_token
    index, scores = UnitIndex(model, Neuron, layers=chosen), np.full((model.n_layers, model.d_mlp), np.nan)
    if not per_token:
        values, means = mean_scores(task, index, how)
        scores[chosen] = means.reshape(len(chosen), -1)
        return Attribution(method, chosen, values, scores)
    values = np.empty(len(task))
    shown = [own.ids + sum(own.branches, ()) for own in task.sequences]  # one branch after another
    by_token = [np.full((len(scores), len(ids), model.d_mlp), np.nan, np.float32) for ids in shown]
    for batch in runner.batches(model, task.sequences, share="none", label="Attributing"):
        found, by_site = contributions(task, batch, index.sites, how)
        values[batch.rows] = to_numpy(found)
        for row, trunk, paths in zip(batch.rows, batch.nodes, batch.paths, strict=True):
            copies, rests = torch.stack([path[: len(trunk)] for path in paths]), [path[len(trunk) :] for path in paths]
            by_layer = [torch.cat([each[copies].sum(0), each[torch.cat(rests)]]) for each in by_site.values()]
            by_token[row][chosen] = to_numpy(torch.stack([each.cpu() for each in by_layer]))
    scores[chosen] = sum(each[chosen].sum(1, dtype=np.float64) for each in by_token)
    tokens = [model.encoder.sequence_texts(ids) for ids in shown]
    return Attribution(method, chosen, values, scores / len(task), tokens, by_token)


def mean_scores(whole: MarginTask, index: UnitIndex[Any], method: Method) -> tuple[np.ndarray, np.ndarray]:
    """Each case's value, and each unit's score, added up over tokens and averaged over cases.

    A prefix common to several cases runs once. Its gradient is the sum over those cases, which is what the mean needs.
    """
    check_same_inputs(whole.model, whole.tokenized, index.sites, method)
    partition, task = whole.partition()
    values, scores = np.empty(len(task)), np.zeros(len(index))
    for batch in runner.batches(task.model, task.sequences, cache=0, label="Attributing"):
        found, by_site = contributions(task, batch, index.sites, method)
        values[batch.rows] = to_numpy(found)
        scores += to_numpy(index.join({site: each.sum(0) for site, each in by_site.items()}))
        del by_site  # before the next pass
    return partition.all_gather(values), partition.all_reduce(scores) / len(whole)


def per_case_scores(whole: MarginTask, index: UnitIndex[Any], method: Method) -> tuple[np.ndarray, Tensor]:
    """Each case's value, and its [case, column] scores. Tokens that every case starts with are left out."""
    check_same_inputs(whole.model, whole.tokenized, index.sites, method)
    partition, task = whole.partition()
    cached = common_prefix(whole.sequences)  # a worker's rows may have more in common than the whole
    values, scores = np.empty(len(task)), torch.empty(len(task), len(index))
    for batch in runner.batches(task.model, task.sequences, share="prefix", cache=cached, label="Attributing"):
        found, by_site = contributions(task, batch, index.sites, method)
        values[batch.rows] = to_numpy(found)
        for place, row in enumerate(batch.rows):
            nodes = batch.all_nodes(place)
            scores[row] = index.join({site: each[nodes].sum(0) for site, each in by_site.items()})
    return partition.all_gather(values), partition.all_gather(scores)


def _check_layers(model: Model, layers: Iterable[int]) -> list[int]:
    firsts = check_units(model, [Neuron(layer, 0) for layer in (layers if isinstance(layers, Iterable) else [layers])])
    if not firsts:
        raise WorkbenchError("layers is empty. Name at least one, or leave it out for all.")
    return sorted({neuron.layer for neuron in firsts})
