"""Direct effects: what each part adds to the margin through the residual stream alone.

With the norms' denominators held fixed, the margin is a linear function of what the parts write. So a direct effect is
activation × gradient in a backward pass that enters no attention and no MLP.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Literal
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.causal.gradients import gradients
from workbench.causal.relp import frozen_norms
from workbench.causal.units import Expert, Head, Neuron, Unit
from workbench.core import runner
from workbench.core.answers import END
from workbench.core.hooks import hooked
from workbench.core.packing import Batch
from workbench.core.sites import layers_with, public_sites, site_kind, site_layer, site_name
from workbench.core.structure import ATTN_OUT, EXPERTS, HEADS, NEURONS, RESID_PRE, SHARED
from workbench.core.tensors import to_numpy
from workbench.inputs.reading import Cases
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask
from workbench.support.errors import WorkbenchError, check_choice, check_count
from workbench.support.results import Result, table

_FIELDS: dict[type[Unit], str] = {Head: "heads", Neuron: "neurons", Expert: "experts"}
_MEANS = {HEADS: "heads", NEURONS: "neurons", EXPERTS: "experts"}


@dataclass(frozen=True, eq=False, repr=False)
class DirectEffects(Result):
    """Means over the cases. Positive supports the correct answer. NaN is a unit that its layer lacks."""

    margins: np.ndarray  # [case]
    heads: np.ndarray  # [layer, head]
    neurons: np.ndarray  # [layer, neuron]
    experts: np.ndarray  # [layer, expert]
    mlps: np.ndarray  # [layer], each with its own output bias
    embedding: float
    biases: float  # of attention's output, the norms and the output head
    remainders: np.ndarray  # [case]: the margin, minus heads, MLPs, embedding and biases
    note: str  # why those do not add up to the margin; empty if they do

    def __getitem__(self, unit: Unit) -> float:
        scores = getattr(self, _FIELDS[type(unit)]) if type(unit) in _FIELDS else np.empty((0, 0))
        if not (scores.size and 0 <= unit.layer < len(scores) and 0 <= unit.index < scores.shape[1]):
            raise WorkbenchError(f"Index with a head, a neuron or an expert that the model has, not {unit!r:.80}.")
        return float(scores[unit.layer, unit.index])

    def top(
        self, k: int = 10, *, units: str = "heads", sign: Literal["both", "positive", "negative"] = "both"
    ) -> list[Unit]:
        """The `k` "heads", "neurons" or "experts" with the largest effects in size, or of one sign."""
        check_choice("units", units, list(_FIELDS.values()))
        check_choice("sign", sign, ("both", "positive", "negative"))
        kind, scores = next(kind for kind, name in _FIELDS.items() if name == units), getattr(self, units)
        size = {"both": np.abs, "positive": np.positive, "negative": np.negative}[sign](scores).ravel()
        order = np.argsort(-size, kind="stable")[: check_count("k", k, 0)]
        return [kind(*np.unravel_index(at, scores.shape)) for at in order if size[at] > 0]

    def to_frame(self) -> pd.DataFrame:
        """The parts that add up to the mean margin, largest first."""
        rows = [(str(Head(*place)), effect) for place, effect in np.ndenumerate(self.heads) if not np.isnan(effect)]
        rows += [(f"L{layer}.MLP", effect) for layer, effect in enumerate(self.mlps)]
        rows += [("embedding", self.embedding), ("biases", self.biases), ("remainder", self.remainders.mean())]
        return pd.DataFrame(rows, columns=["part", "effect"]).sort_values(
            "effect", key=lambda x: -x.abs(), ignore_index=True
        )

    def __repr__(self) -> str:
        sums = f"heads {np.nansum(self.heads):+.2f}, MLPs {self.mlps.sum():+.2f}, embedding {self.embedding:+.2f}"
        return (
            f"The mean margin of {len(self.margins)} cases is {self.margins.mean():+.2f}: {sums}, biases "
            f"{self.biases:+.2f}. {self.note or 'They add up in every case.'} The largest direct effects:\n"
            f"{table(self.to_frame().head(10).round(3))}"
        )


def direct_effects(model: Model, cases: Cases) -> DirectEffects:
    """Split each case's margin among the heads, MLPs and neurons that write it directly (direct logit attribution).

        wb.direct_effects(model, cases)[wb.Head(9, 9)]

    Whatever a unit does through later heads and MLPs counts as theirs. `wb.effects` measures its total effect.
    """
    task = MarginTask(model, cases)
    first = site_name(layers_with(model, RESID_PRE)[0], RESID_PRE)
    cut = [first, *(site for site in public_sites(model) if site_kind(site) in (HEADS, NEURONS, SHARED, EXPERTS))]
    owners, biases = _bias_owners(model), _biases(model)
    widths = dict(zip(_MEANS, np.max(model.layers, axis=0), strict=True))
    means = {kind: np.full((model.n_layers, width), np.nan) for kind, width in widths.items()}
    margins, parts = np.empty(len(task)), np.zeros((len(task), model.n_layers + 3))  # MLPs, then these three:
    columns = {HEADS: -3, RESID_PRE: -2, ATTN_OUT: -1}  # heads, embedding and biases
    head = model.hf.get_output_embeddings()

    def readout(batch: Batch, hidden: Tensor) -> Tensor:
        margins[batch.rows] = to_numpy(task.objective(batch, hidden.detach()))
        with _uncapped(model):
            if getattr(head, "bias", None) is not None and model.structure.tail:
                # Its share is what does not grow with the state. At zero, another wrong answer might be the rival.
                state = hidden.detach().requires_grad_()
                values = task.objective(batch, state)
                linear = (torch.autograd.grad(values.sum(), state)[0].float() * state).sum(1)
                own = [float(linear.detach()[batch.all_nodes(place)].sum()) for place in range(len(batch.rows))]
                parts[batch.rows, -1] = (to_numpy(values) - own) * [_is_linear(task, row) for row in batch.rows]
            return task.objective(batch, hidden)

    def work(batch: Batch) -> dict[str, Tensor]:
        with hooked(model, dict.fromkeys(cut, lambda value, layout: value.detach())):
            found = gradients(model, batch, [*cut, *biases], readout, rules=frozen_norms(), optional=biases)
        slopes = {
            path: found.slopes[path].float().reshape(-1, len(biases[path])) for path in biases if path in found.slopes
        }
        written = {site: found.activations[site].float() * found.slopes[site] for site in cut}
        return written | {path: slope * biases[path].to(slope) for path, slope in slopes.items()}

    for batch, found in runner.run(model, task.sequences, work, share="prefix", label="Direct effects"):
        for name, each in found.items():
            each = each.reshape(len(each), each.shape[1], -1).sum(2).cpu()
            by_case = to_numpy(torch.stack([each[batch.all_nodes(place)].sum(0) for place in range(len(batch.rows))]))
            layer, kind = (
                owners.get(name, (0, ATTN_OUT)) if name in biases else (site_layer(name) or 0, site_kind(name))
            )
            if name not in biases and kind in means:
                own = means[kind][layer, : by_case.shape[1]]
                own[:] = np.nan_to_num(own) + by_case.sum(0) / len(task)
            if not (kind == NEURONS and model.layers[layer].experts):  # the experts' effects hold their neurons'
                parts[batch.rows, columns.get(kind, layer)] += by_case.sum(1)
    remainders, (*mlps, _, embedding, bias) = margins - parts.sum(1), parts.mean(0).tolist()
    tolerance = (1e-3 if model.hf.dtype.itemsize >= 4 else 0.05) * np.maximum(np.abs(parts).sum(1), 1)
    note = _why_not(task, remainders) if (np.abs(remainders) > tolerance).any() else ""
    heads, neurons, experts = means.values()
    return DirectEffects(margins, heads, neurons, experts, np.array(mlps), embedding, bias, remainders, note)


def _bias_owners(model: Model) -> dict[str, tuple[int, str]]:
    """The down-projections, whose biases count for their layers' MLPs."""
    places = enumerate(model.structure.places)
    return {own[kind].path: (layer, SHARED) for layer, own in places for kind in (NEURONS, SHARED) if kind in own}


def _biases(model: Model) -> dict[str, Tensor]:
    """By path, those of the modules that may lie on the stream or write to it."""
    found, structure = {}, model.structure
    writers = [own[kind].path for own in structure.places for kind in (HEADS, NEURONS, SHARED) if kind in own]
    for path in [*writers, *(structure.readout or ()), *sorted(structure.norms)]:
        module: Any = model.hf.get_submodule(path)
        if isinstance(getattr(module, "bias", None), Tensor):
            with align_module_device(module):
                found[path] = module.bias.detach().float().cpu()
    return found


@contextmanager
def _uncapped(model: Model) -> Iterator[None]:
    tail = model.structure.tail
    with patch.object(model.structure, "tail", tail and tail._replace(cap=None)):
        yield


def _is_linear(task: MarginTask, row: int) -> bool:
    case = task.tokenized[row]
    return not case.whole and not any(END in point.steps for point in case.points)


def _why_not(task: MarginTask, remainders: np.ndarray) -> str:
    structure, row = task.model.structure, int(np.abs(remainders).argmax())
    if structure.tail and structure.tail.cap:
        reason = "the model caps its logits with tanh, and these are the effects before the cap"
    elif not _is_linear(task, row):
        reason = "that margin is not a difference of two logits, so the effects are only its slopes"
    else:
        reason = "something other than heads and MLPs changes the stream, such as a recurrent layer or an edit"
    return f"They do not add up: case {row + 1} has {remainders[row]:+.2f} left over, because {reason}."
