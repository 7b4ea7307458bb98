"""How much each neuron, head, channel and layer matters, by five methods. Pruning keeps the highest scores."""

from collections.abc import Sequence
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench.causal.gradients import gradients
from workbench.core import runner
from workbench.core.anatomy import matrix
from workbench.core.hooks import Hook, hooked
from workbench.core.precision import in_float64
from workbench.core.sites import norm_kinds, site_name
from workbench.core.structure import HEADS, NEURONS, RESID_POST, RESID_PRE
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.measure.continuations import text_task
from workbench.measure.divergence import KL_ROWS, kl
from workbench.measure.tasks import Task
from workbench.measure.windows import count_tokens, take
from workbench.pruning.layerwise import ResidualStreams, disk_store
from workbench.pruning.second_order import RANKING_PRIOR, add_damping, elimination_costs
from workbench.pruning.sensitivity import Sensitivity, measure_sensitivity
from workbench.pruning.shapes import AXES, Shape, current_shape
from workbench.pruning.surgery import Kept
from workbench.support.progress import progress

Importance = Literal["second-order", "activation", "gradient", "magnitude", "random"]
METHODS = ("second-order", "activation", "gradient", "magnitude", "random")
LAYER_TOKENS = 1024  # the effect of skipping each layer is measured on this many tokens

# By axis: [layer, neuron], [layer, head], [channel] and [layer]. An axis that is not pruned may be missing.
Ranking = dict[str, Tensor]


def choose(model: Model, ranking: Ranking, shape: Shape) -> Kept:
    """The best-scored units that fill a shape. Heads rank within their key-value group, and groups by their sum."""
    scores = _zeros(model) | {axis: value.cpu() for axis, value in ranking.items()}

    def best(values: Tensor, count: int) -> list[int]:
        return sorted(values.argsort(descending=True, stable=True)[:count].tolist())

    def heads(values: Tensor) -> list[int]:
        groups, each = values.view(model.anatomy.n_kv_heads, -1), shape.heads // shape.kv_heads
        staying = best(groups.topk(each).values.sum(1), shape.kv_heads)
        return [group * groups.shape[1] + head for group in staying for head in best(groups[group], each)]

    layers = best(scores["layers"], shape.layers)
    neurons = [best(scores["mlp"][layer], shape.mlp) for layer in layers]
    channels = best(scores["channels"], shape.channels)
    return Kept(layers, channels, neurons, [heads(scores["heads"][layer]) for layer in layers])


def _zeros(model: Model) -> Ranking:
    sizes = (model.n_layers, model.d_mlp), (model.n_layers, model.n_heads), (model.d_model,), (model.n_layers,)
    return {axis: torch.zeros(size, dtype=torch.float64) for axis, size in zip(AXES, sizes, strict=True)}


def at_random(model: Model, seed: int) -> Ranking:
    generator = torch.Generator().manual_seed(seed % 2**63)
    return {axis: zeros.uniform_(generator=generator) for axis, zeros in _zeros(model).items()}


def _weight(linear: nn.Module) -> Tensor:
    with align_module_device(linear):
        return matrix(linear).float()


def by_magnitude(model: Model) -> Ranking:
    """Score by the sum of squared weights into and out of a neuron, out of a head, or to and from a channel."""
    scores = _zeros(model)
    for layer in range(model.n_layers):
        qkv, (out,), up, (down,) = (
            [_weight(linear).square().cpu() for linear in group] for group in model.anatomy.linears(layer)
        )
        scores["mlp"][layer] = down.sum(0) + torch.cat(up).sum(1).view(-1, model.d_mlp).sum(0)
        scores["heads"][layer] = out.sum(0).view(model.n_heads, -1).sum(1)
        channels = torch.cat(qkv + up).sum(0) + out.sum(1) + down.sum(1)
        scores["channels"] += channels
        scores["layers"][layer] = channels.sum()
    return scores


def _axis_sites(model: Model, layer: int) -> dict[str, str]:
    """The sites of a layer at which units can be read, each with its axis."""
    axes = {NEURONS: "mlp", HEADS: "heads"} | dict.fromkeys(norm_kinds(model.anatomy, layer), "channels")
    return {site_name(layer, kind): axis for kind, axis in axes.items()}


def by_activation(model: Model, windows: Sequence[Tokens]) -> Ranking:
    """Minitron (Muralidharan et al., 2024): the mean size over a window's tokens, then the L2 norm over windows."""
    scores = _zeros(model)
    with disk_store() as store, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = ResidualStreams(model, windows, store, "dense")
        for layer in range(model.n_layers):
            axes, ends = _axis_sites(model, layer), [streams.site(RESID_PRE), streams.site(RESID_POST)]
            squares: dict[str, Any] = dict.fromkeys(axes, 0)
            for batch, found in streams.read([*ends, *axes], advance=layer + 1):
                mask = (batch.layout.positions >= 0).to(found[ends[0]].device)
                for site, axis in axes.items():
                    value = found[site].float().to(mask.device)
                    size = value.norm(dim=-1) if axis == "heads" else value.abs()
                    means = size.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
                    squares[site] += in_float64(means).square().sum(0).cpu()
                before, after = (found[site].to(mask.device)[mask].float() for site in ends)
                scores["layers"][layer] += (1 - torch.cosine_similarity(before, after, dim=1)).sum().cpu()
            for site, axis in axes.items():
                norms = check_finite(streams.partition.all_reduce(squares[site]).sqrt())
                scores[axis][... if axis == "channels" else layer] += norms
            bar.update()
    scores["layers"] = streams.partition.all_reduce(scores["layers"])
    return scores


def by_gradient(whole: Task) -> Ranking:
    """Sum |activation × gradient of the objective| over tokens. A layer's activation is its output minus its input."""
    model, scores, (partition, task) = whole.model, _zeros(whole.model), whole.partition()
    layers = range(model.n_layers)
    units = [(layer, site, axis) for layer in layers for site, axis in _axis_sites(model, layer).items()]
    units += [(layer, site_name(layer, RESID_POST), "layers") for layer in layers]
    sites = [site_name(layer, RESID_PRE) for layer in layers] + [site for _, site, _ in units]
    for batch in runner.batches(model, task.sequences, share="none", label="Attributing"):
        found = gradients(model, batch, sites, task.objective)
        for layer, site, axis in units:
            value = found.activations[site].float()
            if axis == "layers":  # a block's input may still be on the device of the one before
                value = value - found.activations[site_name(layer, RESID_PRE)].to(value.device)
            own = scores[axis][... if axis == "channels" else layer]
            products = (value * found.slopes[site]).reshape(len(value), own.numel(), -1).sum(2)  # padding gives 0
            own += check_finite(products.abs().sum(0)).cpu().view_as(own)
    return {axis: partition.all_reduce(values) for axis, values in scores.items()}


def by_second_order(model: Model, windows: list[Tokens], fitted: list[Tokens], smallest: Shape) -> Ranking:
    """Each axis that shrinks, by the method that measured best for it on a real model.

    Rare events decide what a unit is worth, so some scores take all the `windows`. Least squares needs only `fitted`.
    """
    full, scores = current_shape(model.anatomy), _zeros(model)
    if smallest.mlp < full.mlp:
        scores["mlp"] = _neuron_costs(model, fitted, full.mlp - smallest.mlp, measure_sensitivity(model, windows))
    if smallest.heads < full.heads or smallest.channels < full.channels:
        sizes = by_activation(model, windows)
        scores["heads"], scores["channels"] = sizes["heads"], sizes["channels"]
    if smallest.layers < full.layers:
        scores["layers"] = _divergence_without_each_layer(model, take(fitted, LAYER_TOKENS))
    return scores


def _neuron_costs(model: Model, windows: list[Tokens], count: int, sensitivity: Sensitivity) -> Tensor:
    """The error that is left after each neuron's removal and a refit, weighted by how much it matters."""
    scores = _zeros(model)["mlp"]
    with disk_store() as store, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = ResidualStreams(model, windows, store, "dense")
        for layer in range(model.n_layers):
            site, (sums,) = site_name(layer, NEURONS), streams.grams([NEURONS], advance=True, scaled=True)
            gram = add_damping(sums, count_tokens(windows), RANKING_PRIOR)
            weight = sensitivity.in_metric(site, _weight(model.anatomy.down[layer]).to(gram))
            factors = sensitivity.factors(site, weight, sums.to(gram))
            scores[layer] = elimination_costs(weight, gram, count, factors).cpu()
            bar.update()
    return scores


def _divergence_without_each_layer(model: Model, windows: list[Tokens]) -> Tensor:
    partition, task = text_task(model, windows).partition()
    sums = torch.zeros(model.n_layers, dtype=torch.float64)
    with progress("Trying each layer", len(task) * model.n_layers, "pass") as bar:
        for batch in runner.batches(model, task.sequences, share="none"):
            nodes = task.predictions(batch)[0].split(KL_ROWS)
            with runner.saving_streams(model, range(model.n_layers)) as streams:
                hidden = runner.forward(model, batch)
            whole = [runner.logits(model, hidden[part]).log_softmax(1) for part in nodes]
            for layer, resume in streams.items():
                assert resume is not None  # every family of the table can resume
                with hooked(model, {site_name(layer, RESID_POST): _constant(resume.stream)}):
                    hidden = runner.forward(model, batch, resume=resume)
                for part, wanted in zip(nodes, whole, strict=True):
                    sums[layer] += float(kl(wanted, runner.logits(model, hidden[part]).log_softmax(1)).sum())
                bar.update(len(batch.rows))
    return check_finite(partition.all_reduce(sums))


def _constant(value: Tensor) -> Hook:
    return lambda replaced, layout: value
