"""Which units carry a margin, estimated from gradients."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from workbench.cases.reading import Cases
from workbench.causal.gradients import BatchGradients, batch_gradients, position_texts, sum_by_position
from workbench.causal.relp import relp_rules
from workbench.causal.units import KINDS, Unit, UnitIndex, check_units, unit_at
from workbench.measure.margins import MarginTask, Metric
from workbench.measure.tasks import Task
from workbench.model.model import Model
from workbench.model.sites import find_site, layers_with, site_kind, site_layer
from workbench.model.structure import Kind
from workbench.running import runner
from workbench.running.packing import Batch, common_prefix
from workbench.running.workers import divisible
from workbench.support.errors import WorkbenchError, check_choice, check_count
from workbench.support.results import Result, table
from workbench.support.tensors import to_numpy

MethodName = Literal["gradient", "relp"]
Sign = Literal["both", "positive", "negative"]
LOW_MASS = 0.05  # below this, the model is unlikely to give any of the answers


@dataclass(frozen=True)
class Method:
    """How gradient × activation is taken: by the true gradient, or by RelP's backward rules."""

    name: MethodName = "gradient"
    freeze_attention: bool = False

    def __post_init__(self) -> None:
        check_choice("method", self.name, ("gradient", "relp"))
        if self.freeze_attention and self.name != "relp":
            raise WorkbenchError("freeze_attention belongs to method='relp'. Choose that method, or leave it out.")

    def gradients(self, task: Task, batch: Batch, sites: Sequence[str]) -> BatchGradients:
        """Those of the sum of the batch's objective."""
        rules = relp_rules(task.model, self.freeze_attention) if self.name == "relp" else None
        return batch_gradients(task.model, batch, sites, task.objective, rules=rules)


@dataclass(frozen=True, eq=False, repr=False)
class Attribution(Result):
    """What `wb.attribute` returns. A positive score supports the correct answer.

    Zeroing a unit is predicted to change the margin by −score.

    Attributes:
        top, [unit]: The units with the largest scores, and one unit's score.
        scores: `[layer, unit]`, summed over tokens and averaged over cases.
        baseline, answer_mass: Each case's margin, and its answers' probability.
        tokens, token_scores: With `per_token`, each case's tokens and `[layer, position, unit]`.
    """

    method: str
    layers: list[int]  # the attributed layers; the scores of the others are NaN
    baseline: np.ndarray
    scores: np.ndarray  # NaN past a narrower layer's end
    tokens: list[list[str]] | None = None
    token_scores: list[np.ndarray] | None = None
    site_kind: str = field(default=Kind.NEURONS, compare=False)
    routed: bool = field(default=False, compare=False)  # whether the model has experts
    answer_mass: np.ndarray | None = None  # None for a metric
    _derived = ("units",)

    @property
    def units(self) -> str:
        return f"{unit_at(self.site_kind, 0, 0).kind}s"

    def __contains__(self, unit: object) -> bool:
        if not (isinstance(unit, Unit) and site_kind(unit.site) == self.site_kind and unit.layer in self.layers):
            return False
        return 0 <= unit.index < self.scores.shape[1] and not np.isnan(self.scores[unit.layer, unit.index])

    def __getitem__(self, unit: Unit) -> float:
        if unit not in self:
            raise WorkbenchError(f"{unit!r} is not among the attributed {self.units}. Index with one from .top().")
        return float(self.scores[unit.layer, unit.index])

    def top(self, k: int = 20, *, sign: Sign = "both") -> list[Any]:
        """The `k` units with the largest scores in size. "negative" keeps those that push toward the wrong answer."""
        check_count("k", k, 0)
        check_choice("sign", sign, ("both", "positive", "negative"))
        sizes = {"both": np.abs, "positive": np.positive, "negative": np.negative}[sign](self.scores).ravel()
        units = []
        for place in np.argsort(-sizes, kind="stable")[:k].tolist():
            if sizes[place] > 0 or (sign == "both" and sizes[place] == 0):
                layer, index = divmod(place, self.scores.shape[1])
                units.append(unit_at(self.site_kind, layer, index))
        return units

    def to_frame(self) -> pd.DataFrame:
        """Every attributed unit, largest first."""
        layer, index = np.indices(self.scores.shape).reshape(2, -1)
        frame = pd.DataFrame({"layer": layer, "index": index, "score": self.scores.ravel()}).dropna()
        return frame.sort_values("score", key=abs, ascending=False, kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        lines = []
        if self.answer_mass is not None and self.answer_mass.mean() < LOW_MASS:
            lines.append(
                f"The answers hold only {self.answer_mass.mean():.1%} of the probability here, so these {self.units} "
                "decide between them, and not what the model says. End each prompt where the model gives its answer."
            )
        largest = [(str(unit), f"{self[unit]:+.3f}") for unit in self.top(10)]
        lines.append(f"Attribution ({self.method}) over {len(self.baseline)} cases; the largest:")
        lines.append(table(pd.DataFrame(largest, columns=[self.units.removesuffix("s"), "score"])))
        if self.routed:
            lines.append("A gradient does not see an ablation change the choice of experts; wb.effects does.")
        return "\n".join(lines)


def attribute(
    model: Model,
    cases: Cases,
    *,
    units: str = "neurons",
    method: MethodName = "gradient",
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

    RelP holds a norm's denominator and act(x)/x constant, and gives a gated MLP's two branches half of the gradient
    each. An expert that no token chose scores 0.
    """
    how = Method(method, freeze_attention)
    task = MarginTask(model, cases, metric)
    kind = _site_kind(model, units)
    chosen_layers = layers_with(model, kind) if layers is None else _check_layers(model, kind, layers)
    index: UnitIndex[Any] = UnitIndex(model, kind, layers=chosen_layers)
    widest = max(find_site(model, site).n_units for site in UnitIndex(model, kind).sites)

    def by_layer(columns: np.ndarray) -> np.ndarray:
        """From [..., column] to [layer, ..., unit], with NaN for what was not attributed."""
        grid = np.full((model.n_layers, *columns.shape[:-1], widest), np.nan, columns.dtype)
        for site, span in index.columns.items():
            grid[site_layer(site), ..., : span.stop - span.start] = columns[..., span]
        return grid

    tokens = token_scores = None
    if per_token or (per_token is None and len(task) == 1):
        rows = _scores_by_token(task, index, how, by_layer)
        values, mass = np.array([figures for figures, _ in rows]).T
        token_scores = [scores for _, scores in rows]
        tokens = [position_texts(model, sequence) for sequence in task.sequences]
        means = np.mean([scores.sum(1, dtype=np.float64) for scores in token_scores], axis=0)
    else:
        values, mass, mean_columns = mean_scores(model, task, index, how)
        means = by_layer(mean_columns)
    has_answers = metric is None and not any(case.is_sentences for case in task.cases)
    return Attribution(
        method=method,
        layers=chosen_layers,
        baseline=values,
        scores=means,
        tokens=tokens,
        token_scores=token_scores,
        site_kind=kind,
        routed=any(layer.experts for layer in model.layers),
        answer_mass=mass if has_answers else None,
    )


@divisible
def mean_scores(
    model: Model, task: MarginTask, index: UnitIndex[Any], method: Method
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each case's value, each case's answer mass, and each unit's score, summed over tokens and averaged over cases.

    A prefix common to several cases runs once. Its gradient is the sum over those cases, which is what the mean needs.
    """

    def attribute_batch(batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        found = method.gradients(task, batch, index.sites)
        figures = np.zeros((len(task), 2))
        figures[batch.rows] = _value_and_mass(task, batch, found)
        sums = index.join({site: by_node.sum(0) for site, by_node in found.contributions().items()})
        return figures, to_numpy(sums).astype(np.float64)

    figures, sums = runner.total(model, task.sequences, attribute_batch, cache=0, label="Attributing")
    values, mass = figures.T
    return values, mass, sums / len(task)


def per_case_scores(task: MarginTask, index: UnitIndex[Any], method: Method) -> tuple[np.ndarray, Tensor]:
    """Each case's value, and its [case, column] scores. Tokens that every case starts with are left out."""

    def attribute_batch(batch: Batch) -> list[tuple[float, Tensor]]:
        found = method.gradients(task, batch, index.sites)
        contributions = found.contributions()
        rows = []
        for place, value in enumerate(found.values.tolist()):
            nodes = batch.all_nodes(place)
            rows.append((value, index.join({site: by_node[nodes].sum(0) for site, by_node in contributions.items()})))
        return rows

    cache = common_prefix(task.sequences)
    rows = runner.collect(task.model, task.sequences, attribute_batch, share="prefix", cache=cache, label="Attributing")
    return np.array([value for value, _ in rows]), torch.stack([scores for _, scores in rows])


def _scores_by_token(
    task: MarginTask, index: UnitIndex[Any], method: Method, arrange: Callable[[np.ndarray], np.ndarray]
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each case, its value and answer mass, and what `arrange` makes of its [position, column] scores."""

    def attribute_batch(batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
        found = method.gradients(task, batch, index.sites)
        contributions = found.contributions()
        rows = []
        for place, figures in enumerate(_value_and_mass(task, batch, found)):
            by_site = {site: sum_by_position(batch, place, by_node) for site, by_node in contributions.items()}
            rows.append((figures, arrange(to_numpy(index.join(by_site, axis=1)))))
        return rows

    return runner.collect(task.model, task.sequences, attribute_batch, share="none", label="Attributing")


def _value_and_mass(task: MarginTask, batch: Batch, found: BatchGradients) -> np.ndarray:
    """[row, 2]. The probability that the answers hold is NaN for a metric, whose cases may have no wrong answer."""
    mass = np.full(len(batch.rows), np.nan)
    if task.metric is None:
        logits = runner.logits(task.model, found.hidden[batch.last])
        mass = to_numpy(task.log_mass(batch.rows, logits).exp())
    return np.column_stack([to_numpy(found.values), mass]).astype(np.float64)


def _site_kind(model: Model, units: str) -> str:
    """Where SAEs are attached at several kinds of site, `units` names the kind, as in "hook_mlp_out features"."""
    kinds = {name: site_kind(unit_type(0, 0).site) for name, unit_type in KINDS.items()}
    attached = {site_kind(site) for site in model.dictionaries}
    if units == "features" and not attached:
        raise WorkbenchError("No SAE is attached, so there are no features. Call wb.attach_sae first.")
    for kind in sorted(attached):
        kinds[f"{kind} features"] = f"{kind}.{Kind.FEATURES}"
        if len(attached) == 1:
            kinds["features"] = f"{kind}.{Kind.FEATURES}"
    check_choice("units", units, kinds)
    return kinds[units]


def _check_layers(model: Model, kind: str, layers: Iterable[int]) -> list[int]:
    listed = layers if isinstance(layers, Iterable) else [layers]
    firsts = check_units(model, [unit_at(kind, layer, 0) for layer in listed])
    if not firsts:
        raise WorkbenchError("layers is empty. Name at least one, or leave it out for all.")
    return sorted({unit.layer for unit in firsts})
