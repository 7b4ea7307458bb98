"""The one gradient routine: activations with the gradient of an objective, from one forward and one backward pass."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.cases.reading import Cases
from workbench.hooks.layout import TokenLayout
from workbench.measure.margins import MarginTask, Metric
from workbench.model.hooking import hooked
from workbench.model.model import Model
from workbench.model.sites import check_sites
from workbench.running import runner
from workbench.running.packing import Batch, Tokens
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import check_finite, check_gradients

# A Readout maps a batch's [node, width] final states to the values whose sum is differentiated, such as margins.
Readout = Callable[[Batch, Tensor], Tensor]


class Gradients(NamedTuple):
    """What `wb.gradients` returns. Tensors are float32, on the CPU.

    Attributes:
        margins: `[case]`, each one's margin or metric.
        activations: By site, `[case, position, ...]`. Zeros follow the end of a shorter case.
        gradients: The same for the gradient of each case's own margin.
        tokens: Each case's tokens as text, one for each position.
    """

    margins: Tensor
    activations: dict[str, Tensor]
    gradients: dict[str, Tensor]
    tokens: list[list[str]]


def gradients(model: Model, cases: Cases, sites: str | Iterable[str], *, metric: Metric | None = None) -> Gradients:
    """The activations at some sites, with the gradient of each case's margin (or `metric`) with respect to them.

        found = wb.gradients(model, cases, "hook_embed")
        saliency = (found.activations["hook_embed"] * found.gradients["hook_embed"]).sum(-1)  # [case, position]

    The margin is that of `wb.margins`, under any edit that is active. If the model must read some of the answers' own
    tokens to tell them apart, those positions follow the prompt's, one answer's after another's.
    """
    task = MarginTask(model, cases, metric, right_alone=True)
    names = check_sites(model, sites)

    def differentiate(batch: Batch) -> list[tuple[Tensor, dict[str, Tensor], dict[str, Tensor]]]:
        found = batch_gradients(model, batch, names, task.objective)
        for name, value in found.activations.items():
            if len(value) != batch.layout.ids.numel():
                raise WorkbenchError(f"{name!r} is not laid out by token. Use a site from model.sites.")
        rows = []
        for place, (trunk, paths) in enumerate(zip(batch.nodes, batch.paths, strict=True)):
            nodes = torch.cat([trunk, *(path[len(trunk) :] for path in paths)])
            values = {name: found.activations[name][nodes].float().cpu() for name in names}
            slopes = {name: sum_by_position(batch, place, found.slopes[name].float()).cpu() for name in names}
            rows.append((found.values[place].float().cpu(), values, slopes))
        return rows

    rows = runner.collect(model, task.sequences, differentiate, share="none", label="Taking gradients")
    return Gradients(
        margins=torch.stack([margin for margin, _, _ in rows]),
        activations={name: _padded([values[name] for _, values, _ in rows]) for name in names},
        gradients={name: _padded([slopes[name] for _, _, slopes in rows]) for name in names},
        tokens=[position_texts(model, sequence) for sequence in task.sequences],
    )


def _padded(rows: list[Tensor]) -> Tensor:
    widest = max(row.shape[-1] for row in rows)  # an attention pattern has more keys in a longer pass
    return pad_sequence([F.pad(row, (0, widest - row.shape[-1])) for row in rows], batch_first=True)


def sum_by_position(batch: Batch, place: int, by_node: Tensor) -> Tensor:
    """[position, ...] for one of a padded batch's sequences. Each branch has a copy of its start, and those add up."""
    n_shared, paths = len(batch.nodes[place]), batch.paths[place]
    copies = torch.stack([path[:n_shared] for path in paths])
    branches = torch.cat([path[n_shared:] for path in paths])
    return torch.cat([by_node[copies].sum(0), by_node[branches]])


def position_texts(model: Model, sequence: Tokens) -> list[str]:
    """The tokens at those positions."""
    return model.encoder.sequence_texts(sequence.ids + sum(sequence.branches, ()))


class BatchGradients(NamedTuple):
    """The result of one forward and backward pass. Each dict maps a site to a [node, ...] tensor."""

    values: Tensor  # what the readout gave
    activations: dict[str, Tensor]
    slopes: dict[str, Tensor]  # the gradient of the values' sum
    baseline: Mapping[str, Tensor]
    hidden: Tensor  # the final states

    def contributions(self) -> dict[str, Tensor]:
        """(activation − baseline) × gradient in float32: the first-order drop if a unit moved to its baseline."""
        products = {}
        for site, slope in self.slopes.items():
            move = self.activations[site]
            if site in self.baseline:
                move = move - self.baseline[site]
            products[site] = move.float() * slope.float()
        return products


def batch_gradients(
    model: Model,
    batch: Batch,
    sites: Sequence[str],
    readout: Readout,
    baseline: Mapping[str, Tensor] | None = None,
    *,
    rules: AbstractContextManager[None] | None = None,
    optional: Container[str] = (),
) -> BatchGradients:
    """One forward and one backward pass. A site's baseline is zero unless it is given, as [node, ...].

    `rules` change the backward pass of the model, but not that of the readout. It is an error if the gradient does not
    reach a site, unless that one is `optional`.
    """
    check_gradients(model.hf)
    inputs: dict[str, Tensor] = {}

    def keep(site: str, value: Tensor, layout: TokenLayout) -> Tensor:
        is_first = not inputs
        if is_first or not value.requires_grad:  # cut the graph here, as nothing earlier needs a gradient
            value = value.detach().requires_grad_()
        inputs[site] = value
        return value

    hooks = {site: partial(keep, site) for site in sites}
    with torch.enable_grad(), runner.frozen_weights(model), hooked(model, hooks, reads=True):
        with rules or nullcontext():
            hidden = runner.forward(model, batch, grad=True)
        values = readout(batch, hidden)
        activations = {site: value.detach().flatten(0, 1) for site, value in inputs.items()}
        all_slopes = torch.autograd.grad(values.sum(), [inputs[site] for site in sites], allow_unused=True)
    slopes = {}
    for site, slope in zip(sites, all_slopes, strict=True):
        if slope is not None:
            slopes[site] = check_finite(slope).flatten(0, 1)
        elif site not in optional:
            raise WorkbenchError(f"No gradient reaches {site!r} in {model.name}. wb.effects needs none.")
    return BatchGradients(values.detach(), activations, slopes, baseline or {}, hidden.detach())
