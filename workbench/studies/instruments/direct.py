"""Direct effects: what each part adds to the margin through the residual stream alone.

With the norms' denominators held fixed, the margin is a linear function of what the parts write. So a direct effect is
activation × gradient in a backward pass that enters no attention and no MLP, and

    margin = heads + MLPs + embedding + biases
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench import Expert, Head, Model, Neuron, WorkbenchError
from workbench.toolkit import (
    END,
    Batch,
    Cases,
    Kind,
    MarginTask,
    Result,
    Unit,
    batch_gradients,
    check_choice,
    check_count,
    frozen_norms,
    hooked,
    layers_with,
    replaced,
    runner,
    site_name,
    table,
    to_numpy,
)

_UNIT_TYPES: dict[str, type[Unit]] = {"heads": Head, "neurons": Neuron, "experts": Expert}  # by the result's field


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects(Result):
    """What `wb.direct_effects` found, as means over the cases. `result[unit]` is one unit's effect. Positive supports
    the correct answer.

    Attributes:
        heads, neurons, experts: [layer, unit]; NaN is a unit that its layer lacks.
        mlps: [layer], each with its own output bias.
        embedding: The effect of the embedding.
        biases: Those of attention's output, the norms and the output head.
        margins: [case], each case's own margin.
        remainders: [case], the margin minus heads, MLPs, embedding and biases.
        note: Why those do not add up to the margin; empty if they do.
        top: The `k` `units` with the largest effects, or of one `sign`.
    """

    margins: np.ndarray
    heads: np.ndarray
    neurons: np.ndarray
    experts: np.ndarray
    mlps: np.ndarray
    embedding: float
    biases: float
    remainders: np.ndarray
    note: str

    def __getitem__(self, unit: Unit) -> float:
        for field, unit_type in _UNIT_TYPES.items():
            effects = getattr(self, field)
            n_layers, n_units = effects.shape
            if isinstance(unit, unit_type) and 0 <= unit.layer < n_layers and 0 <= unit.index < n_units:
                return float(effects[unit.layer, unit.index])
        raise WorkbenchError(f"Index with a head, a neuron or an expert that the model has, not {unit!r:.80}.")

    def top(
        self, k: int = 10, *, units: str = "heads", sign: Literal["both", "positive", "negative"] = "both"
    ) -> list[Unit]:
        """Returns the `k` "heads", "neurons" or "experts" with the largest effects in size, or of one sign."""
        check_choice("units", units, list(_UNIT_TYPES))
        check_choice("sign", sign, ("both", "positive", "negative"))
        effects = getattr(self, units)
        sizes = effects.ravel()
        if sign == "both":
            sizes = np.abs(sizes)
        elif sign == "negative":
            sizes = -sizes
        leaders = []
        for place in np.argsort(-sizes, kind="stable")[: check_count("k", k, 0)].tolist():
            if sizes[place] > 0:
                layer, index = divmod(place, effects.shape[1])
                leaders.append(_UNIT_TYPES[units](layer, index))
        return leaders

    def to_frame(self) -> pd.DataFrame:
        """The parts that add up to the mean margin, largest first."""
        rows = []
        for (layer, index), effect in np.ndenumerate(self.heads):
            if not np.isnan(effect):
                rows.append((str(Head(layer, index)), effect))
        rows += [(f"L{layer}.MLP", effect) for layer, effect in enumerate(self.mlps)]
        rows += [("embedding", self.embedding), ("biases", self.biases), ("remainder", self.remainders.mean())]
        frame = pd.DataFrame(rows, columns=["part", "effect"])
        return frame.sort_values("effect", key=lambda effects: -effects.abs(), ignore_index=True)

    def __repr__(self) -> str:
        sums = f"heads {np.nansum(self.heads):+.2f}, MLPs {self.mlps.sum():+.2f}, embedding {self.embedding:+.2f}"
        return (
            f"The mean margin of {len(self.margins)} cases is {self.margins.mean():+.2f}: {sums}, biases "
            f"{self.biases:+.2f}. {self.note or 'They add up in every case.'} The largest direct effects:\n"
            f"{table(self.to_frame().head(10).round(3))}"
        )


class _Writer(NamedTuple):
    """A site whose activation is written to the stream."""

    layer: int
    kind: str


class _Bias(NamedTuple):
    values: Tensor
    mlp_layer: int | None  # the bias of a down-projection counts for its layer's MLP


class _BatchEffects(NamedTuple):
    margins: np.ndarray  # [row]
    of_sites: dict[str, np.ndarray]  # [row, unit]
    of_biases: dict[str, np.ndarray]  # by the module's path, [row]
    of_logit_bias: np.ndarray  # [row], that of the output head


def direct_effects(model: Model, cases: Cases) -> DirectEffects:
    """Splits each case's margin among the heads, MLPs and neurons that write it directly (direct logit attribution),
    and returns their mean effects.

        wb.direct_effects(model, cases)[wb.Head(9, 9)]

    Whatever a unit does through later heads and MLPs counts as theirs. `wb.effects` measures its total effect.

    Where a model caps its logits, the effects are those before the cap. Value biases count with their heads.
    """
    task = MarginTask(model, cases)
    writers = _find_writers(model)
    biases = _find_biases(model)
    tally = _EffectTally(model, len(task))

    def measure_batch(batch: Batch) -> _BatchEffects:
        return _batch_effects(task, batch, list(writers), biases)

    margins = np.empty(len(task))
    for batch, effects in runner.run(model, task.sequences, measure_batch, share="prefix", label="Direct effects"):
        margins[batch.rows] = effects.margins
        tally.biases[batch.rows] += effects.of_logit_bias
        for site, by_unit in effects.of_sites.items():
            tally.add_writer(batch.rows, writers[site], by_unit)
        for path, by_row in effects.of_biases.items():
            tally.add_bias(batch.rows, biases[path], by_row)

    terms = np.column_stack([tally.mlps, tally.heads, tally.embedding, tally.biases])
    remainders = margins - terms.sum(1)
    precision = 1e-3 if model.hf.dtype.itemsize >= 4 else 0.05
    tolerances = precision * np.maximum(np.abs(terms).sum(1), 1)
    return DirectEffects(
        margins=margins,
        heads=tally.unit_means[Kind.HEADS],
        neurons=tally.unit_means[Kind.NEURONS],
        experts=tally.unit_means[Kind.EXPERTS],
        mlps=tally.mlps.mean(0),
        embedding=float(tally.embedding.mean()),
        biases=float(tally.biases.mean()),
        remainders=remainders,
        note=_explain_remainder(task, remainders) if (np.abs(remainders) > tolerances).any() else "",
    )


class _EffectTally:
    """The terms of each case's margin, and the mean effect of each unit."""

    def __init__(self, model: Model, n_cases: int) -> None:
        self._layers = model.layers
        self._n_cases = n_cases
        self.heads = np.zeros(n_cases)
        self.mlps = np.zeros((n_cases, model.n_layers))
        self.embedding = np.zeros(n_cases)
        self.biases = np.zeros(n_cases)
        widths = {
            Kind.HEADS: max(layer.heads for layer in self._layers),
            Kind.NEURONS: max(layer.neurons for layer in self._layers),
            Kind.EXPERTS: max(layer.experts for layer in self._layers),
        }
        self.unit_means = {kind: np.full((model.n_layers, width), np.nan) for kind, width in widths.items()}

    def add_writer(self, rows: list[int], writer: _Writer, by_unit: np.ndarray) -> None:
        """Adds a site's [row, unit] effects."""
        if writer.kind in self.unit_means:
            means = self.unit_means[writer.kind][writer.layer, : by_unit.shape[1]]
            means[:] = np.nan_to_num(means) + by_unit.sum(0) / self._n_cases

        if writer.kind == Kind.NEURONS and self._layers[writer.layer].experts:
            return  # the experts' effects already hold those of their neurons
        if writer.kind == Kind.RESID_PRE:
            self.embedding[rows] += by_unit.sum(1)
        elif writer.kind == Kind.HEADS:
            self.heads[rows] += by_unit.sum(1)
        else:
            self.mlps[rows, writer.layer] += by_unit.sum(1)

    def add_bias(self, rows: list[int], bias: _Bias, by_row: np.ndarray) -> None:
        if bias.mlp_layer is None:
            self.biases[rows] += by_row
        else:
            self.mlps[rows, bias.mlp_layer] += by_row


def _find_writers(model: Model) -> dict[str, _Writer]:
    """By site, in the order in which they run. The first is the embedding."""
    first_layer = layers_with(model, Kind.RESID_PRE)[0]
    writers = {site_name(first_layer, Kind.RESID_PRE): _Writer(first_layer, Kind.RESID_PRE)}
    for layer, sites in enumerate(model.structure.sites):
        for kind in (Kind.HEADS, Kind.EXPERTS, Kind.NEURONS, Kind.SHARED):
            if kind in sites:
                writers[site_name(layer, kind)] = _Writer(layer, kind)
    return writers


def _find_biases(model: Model) -> dict[str, _Bias]:
    """By path, those of the modules that may lie on the stream or write to it."""
    structure = model.structure
    mlp_layers: dict[str, int | None] = {}  # by path
    for layer, sites in enumerate(structure.sites):
        for kind in (Kind.HEADS, Kind.NEURONS, Kind.SHARED):
            if kind in sites:  # each is the input of the projection that writes it
                mlp_layers[sites[kind].path] = None if kind == Kind.HEADS else layer
    for path in [*(structure.readout or []), *sorted(structure.norms)]:
        mlp_layers.setdefault(path, None)

    biases = {}
    for path, mlp_layer in mlp_layers.items():
        module: Any = model.hf.get_submodule(path)
        if isinstance(getattr(module, "bias", None), Tensor):
            with align_module_device(module):
                biases[path] = _Bias(module.bias.detach().float().cpu(), mlp_layer)
    return biases


def _batch_effects(task: MarginTask, batch: Batch, sites: list[str], biases: dict[str, _Bias]) -> _BatchEffects:
    model = task.model

    def uncapped_margins(batch: Batch, hidden: Tensor) -> Tensor:
        with _uncapped(model):
            return task.objective(batch, hidden)

    # The gradient stops at what heads and MLPs write, so it runs along the stream alone.
    with hooked(model, dict.fromkeys(sites, lambda value, layout: value.detach())):
        gradients = batch_gradients(
            model, batch, [*sites, *biases], uncapped_margins, rules=frozen_norms(), optional=biases
        )

    of_sites = {}
    for site in sites:
        of_sites[site] = _sum_by_row(batch, gradients.activations[site].float() * gradients.slopes[site])
    of_biases = {}
    for path, bias in biases.items():
        if path in gradients.slopes:  # no gradient reaches the norms in front of attention and the MLPs
            slopes = gradients.slopes[path].float().reshape(-1, len(bias.values))
            of_biases[path] = _sum_by_row(batch, slopes * bias.values.to(slopes)).sum(1)
    return _BatchEffects(
        margins=to_numpy(task.objective(batch, gradients.hidden)),
        of_sites=of_sites,
        of_biases=of_biases,
        of_logit_bias=_logit_bias_effects(task, batch, gradients.hidden),
    )


def _sum_by_row(batch: Batch, products: Tensor) -> np.ndarray:
    """[row, unit], from [node, unit, ...]."""
    by_node = products.reshape(*products.shape[:2], -1).sum(2).cpu()
    return to_numpy(torch.stack([by_node[batch.all_nodes(place)].sum(0) for place in range(len(batch.rows))]))


def _logit_bias_effects(task: MarginTask, batch: Batch, hidden: Tensor) -> np.ndarray:
    """[row]: the effect of the output head's bias, which is the part of the margin that does not grow with the state.

    The margin at a state of zero would not do, as another wrong answer might be the rival there.
    """
    model = task.model
    effects = np.zeros(len(batch.rows))
    if getattr(model.hf.get_output_embeddings(), "bias", None) is None or model.structure.tail is None:
        return effects
    with torch.enable_grad(), _uncapped(model):
        states = hidden.detach().requires_grad_()
        margins = task.objective(batch, states)
        (slopes,) = torch.autograd.grad(margins.sum(), states)
    from_states = (slopes.float() * hidden).sum(1)  # [node]
    for place, margin in enumerate(margins.tolist()):
        if _is_linear(task, batch.rows[place]):
            effects[place] = margin - float(from_states[batch.all_nodes(place)].sum())
    return effects


@contextmanager
def _uncapped(model: Model) -> Iterator[None]:
    """For a block, the logits pass through no tanh."""
    tail = model.structure.tail
    with replaced(model.structure, "tail", None if tail is None else tail._replace(cap=None)):
        yield


def _is_linear(task: MarginTask, row: int) -> bool:
    """Whether a case's margin is a difference of two logits."""
    case = task.tokenized[row]
    return not case.whole and not any(END in fork.steps for fork in case.forks)


def _explain_remainder(task: MarginTask, remainders: np.ndarray) -> str:
    tail = task.model.structure.tail
    row = int(np.abs(remainders).argmax())
    if tail and tail.cap:
        reason = "the model caps its logits with tanh, and these are the effects before the cap"
    elif not _is_linear(task, row):
        reason = "that margin is not a difference of two logits, so the effects are only its slopes"
    else:
        reason = "something other than heads and MLPs changes the stream, such as a recurrent layer or an edit"
    return f"They do not add up: case {row + 1} has {remainders[row]:+.2f} left over, because {reason}."
