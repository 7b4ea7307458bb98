"""Which neurons carry a margin, estimated from gradients."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pandas as pd
import torch

from workbench.causal.gradients import DEFAULT_METHOD, Method, MethodName, Readout, contributions
from workbench.causal.units import Neuron, check_units
from workbench.core import runner
from workbench.core.metrics import Metric, Task, array
from workbench.core.model import Model
from workbench.core.packing import common_prefix
from workbench.core.results import Result, table
from workbench.core.workers import Share, agree
from workbench.errors import WorkbenchError, check_choice, check_count
from workbench.inputs.reading import Cases


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """A positive score supports the correct answer. Zeroing a neuron is predicted to change the margin by −score."""

    method: str
    layers: list[int]  # those attributed; the others hold NaN
    baseline: np.ndarray  # [case], the margin or metric
    scores: np.ndarray  # [layer, neuron], summed over tokens, then the mean over cases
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
        return [Neuron(*divmod(int(flat), self.scores.shape[1])) for flat in order]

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
    task = Task(model, cases, metric)
    chosen = list(range(model.n_layers)) if layers is None else _check_layers(model, layers)
    per_token = len(task.cases) == 1 if per_token is None else per_token
    scores = np.full((model.n_layers, model.d_mlp), np.nan)
    if not per_token:
        values, scores[chosen] = _summed_scores(task, chosen, how)
        return Attribution(method, chosen, values, scores / len(values))
    values, by_token = _token_scores(task, chosen, how)
    scores[chosen] = sum(each[chosen].sum(1, dtype=np.float64) for each in by_token)
    tokens = [model.encoder.pieces(sequence.ids) for sequence in task.sequences]
    return Attribution(method, chosen, values, scores / len(values), tokens, by_token)


def _summed_scores(whole: Task, layers: list[int], method: Method) -> tuple[np.ndarray, np.ndarray]:
    """A shared token's gradient is the sum over its cases: right for the mean, but not for any one case."""
    share, task = _divided(whole, layers, method)
    model = task.model
    values, scores = np.empty(len(task.cases)), np.zeros((len(layers), model.d_mlp))
    for batch in runner.batches(model, task.sequences, cache=0, label="Attributing"):
        found, products = contributions(model, batch, margin_readout(task), layers, method)
        values[batch.rows] = array(found)
        scores += np.stack([array(product.sum(0)) for product in products])
        del products  # before the next pass
    return share.gathered(values), share.summed(scores)


def _token_scores(task: Task, layers: list[int], method: Method) -> tuple[np.ndarray, list[np.ndarray]]:
    model, values = task.model, np.empty(len(task.cases))
    shapes = [(model.n_layers, len(sequence.ids), model.d_mlp) for sequence in task.sequences]
    scores = [np.full(shape, np.nan, dtype=np.float32) for shape in shapes]
    for batch in runner.batches(model, task.sequences, share="none", label="Attributing"):
        found, products = contributions(model, batch, margin_readout(task), layers, method)
        values[batch.rows] = array(found)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            scores[row][layers] = np.stack([array(product[nodes]) for product in products])
    return values, scores


def _divided(task: Task, *settings: object) -> tuple[Share, Task]:
    agree(task.model, task.forks, *settings)
    share = Share(task.sequences)
    return share, task.only(share.rows)


def _check_layers(model: Model, layers: Iterable[int]) -> list[int]:
    firsts = check_units(model, [Neuron(layer, 0) for layer in (layers if isinstance(layers, Iterable) else [layers])])
    if not firsts:
        raise WorkbenchError("layers is empty. Name at least one, or leave it out for all.")
    return sorted({neuron.layer for neuron in firsts})


def margin_readout(task: Task) -> Readout:
    return lambda batch, hidden: task.values(batch.rows, hidden[batch.last])


def per_case_scores(whole: Task, method: Method) -> tuple[np.ndarray, torch.Tensor]:
    """Each case's value, and its [case, layer × neuron] scores. Tokens that every case starts with are left out."""
    share, task = _divided(whole, method)
    model, cached = task.model, common_prefix(whole.sequences)  # a part may have more in common than the whole
    values = np.empty(len(task.cases))
    scores = torch.empty(len(task.cases), model.n_layers * model.d_mlp)
    for batch in runner.batches(model, task.sequences, share="prefix", cache=cached, label="Attributing"):
        found, products = contributions(model, batch, margin_readout(task), range(model.n_layers), method)
        values[batch.rows] = array(found)
        for row, nodes in zip(batch.rows, batch.nodes, strict=True):
            scores[row] = torch.cat([product[nodes].sum(0).cpu() for product in products])
    return share.gathered(values), share.gathered(scores)
