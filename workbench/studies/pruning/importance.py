"""How much each neuron, head, channel and layer matters, by five methods. Pruning keeps the highest scores."""

from collections.abc import Sequence
from functools import partial
from typing import Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench import Model
from workbench.studies.pruning.layerwise import Activations, ResidualStreams, disk_store
from workbench.studies.pruning.second_order import add_damping, elimination_costs
from workbench.studies.pruning.sensitivity import LOGIT_ROWS, Sensitivity, measure_sensitivity
from workbench.studies.pruning.shapes import Shape, current_shape
from workbench.studies.pruning.surgery import Kept
from workbench.studies.pruning.texts import count_tokens
from workbench.toolkit import (
    Anatomy,
    Batch,
    Kind,
    MarginTask,
    Tokens,
    batch_gradients,
    check_finite,
    hooked,
    in_float64,
    kl,
    matrix,
    progress,
    runner,
    site_name,
    take,
    text_task,
)

Importance = Literal["second-order", "activation", "gradient", "magnitude", "random"]
METHODS = ("second-order", "activation", "gradient", "magnitude", "random")
_LAYER_TOKENS = 1024  # the effect of skipping each layer is measured on this many tokens
_RANKING_PRIOR = 3  # the ridge under which neurons are ranked

# Float64 scores by axis: "mlp" is [layer, neuron], "heads" [layer, head], "channels" [channel] and "layers" [layer].
# An axis that is not pruned may hold zeros.
Ranking = dict[str, Tensor]


def choose(model: Model, ranking: Ranking, shape: Shape) -> Kept:
    """The best-scored units that fill a shape."""
    n_groups = Anatomy(model.hf).n_kv_heads
    layers = _best(ranking["layers"], shape.layers)
    return Kept(
        layers=layers,
        channels=_best(ranking["channels"], shape.channels),
        neurons=[_best(ranking["mlp"][layer], shape.mlp) for layer in layers],
        heads=[_best_heads(ranking["heads"][layer].view(n_groups, -1), shape) for layer in layers],
    )


def _best(scores: Tensor, count: int) -> list[int]:
    """The indexes of the highest scores, in their own order."""
    return sorted(scores.argsort(descending=True, stable=True)[:count].tolist())


def _best_heads(scores: Tensor, shape: Shape) -> list[int]:
    """From [key-value group, head] scores. Heads rank within their group, and groups by the heads that would stay."""
    group_size = scores.shape[1]
    kept_per_group = shape.heads // shape.kv_heads
    group_scores = scores.topk(kept_per_group).values.sum(1)
    heads = []
    for group in _best(group_scores, shape.kv_heads):
        heads += [group * group_size + head for head in _best(scores[group], kept_per_group)]
    return heads


def _zeros(model: Model) -> Ranking:
    return {
        "mlp": torch.zeros(model.n_layers, model.d_mlp, dtype=torch.float64),
        "heads": torch.zeros(model.n_layers, model.n_heads, dtype=torch.float64),
        "channels": torch.zeros(model.d_model, dtype=torch.float64),
        "layers": torch.zeros(model.n_layers, dtype=torch.float64),
    }


def _units_in_layer(scores: Ranking, axis: str, layer: int) -> Tensor:
    """A view of the scores of the units that are read in a layer. All layers share the channels."""
    return scores[axis] if axis == "channels" else scores[axis][layer]


def _axes_by_site(anatomy: Anatomy, layer: int) -> dict[str, str]:
    """The sites of a layer at which units can be read, each with its axis."""
    axes = {site_name(layer, Kind.NEURONS): "mlp", site_name(layer, Kind.HEADS): "heads"}
    for kind in anatomy.norm_kinds(layer):
        axes[site_name(layer, kind)] = "channels"
    return axes


def _weight(linear: nn.Module) -> Tensor:
    """[output, input] in float32, also if it is offloaded."""
    with align_module_device(linear):
        return matrix(linear).float()


def at_random(model: Model, seed: int) -> Ranking:
    generator = torch.Generator().manual_seed(seed % 2**63)
    return {axis: zeros.uniform_(generator=generator) for axis, zeros in _zeros(model).items()}


def by_magnitude(model: Model) -> Ranking:
    """Score by the sum of squared weights into and out of a neuron, out of a head, or to and from a channel."""

    def squares(linears: list[nn.Module]) -> list[Tensor]:
        return [_weight(linear).square().cpu() for linear in linears]

    anatomy = Anatomy(model.hf)
    scores = _zeros(model)
    for layer in range(model.n_layers):
        qkv, (out,), up, (down,) = map(squares, anatomy.linears(layer))
        into_neurons = torch.cat(up).sum(1).view(-1, model.d_mlp).sum(0)
        scores["mlp"][layer] = down.sum(0) + into_neurons
        scores["heads"][layer] = out.sum(0).view(model.n_heads, -1).sum(1)
        channels = torch.cat(qkv + up).sum(0) + out.sum(1) + down.sum(1)
        scores["channels"] += channels
        scores["layers"][layer] = channels.sum()
    return scores


def by_activation(model: Model, windows: Sequence[Tokens]) -> Ranking:
    """Minitron (Muralidharan et al., 2024): the mean size over a window's tokens, then the L2 norm over windows.

    A layer's score is the cosine distance between its input and its output, summed over tokens.
    """
    anatomy = Anatomy(model.hf)
    scores = _zeros(model)
    with disk_store() as store, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = ResidualStreams(model, windows, store)
        for layer in range(model.n_layers):
            axes = _axes_by_site(anatomy, layer)
            sites = [streams.site(Kind.RESID_PRE), streams.site(Kind.RESID_POST), *axes]
            squares, distance = streams.total(sites, partial(_activation_sums, layer, axes), advance_to=layer + 1)
            for site, axis in axes.items():
                _units_in_layer(scores, axis, layer).add_(check_finite(squares[site].sqrt()))
            scores["layers"][layer] = distance
            bar.update()
    return scores


def _activation_sums(
    layer: int, axes: dict[str, str], batch: Batch, activations: Activations
) -> tuple[dict[str, Tensor], float]:
    """By site, the [unit] squares of the windows' mean sizes; and the cosine distance across the layer."""
    before = activations[site_name(layer, Kind.RESID_PRE)]
    after = activations[site_name(layer, Kind.RESID_POST)].to(before.device)
    is_token = (batch.layout.positions >= 0).to(before.device)
    squares = {}
    for site, axis in axes.items():
        activation = activations[site].float().to(before.device)
        sizes = activation.norm(dim=-1) if axis == "heads" else activation.abs()  # [window, token, unit]
        means = sizes.masked_fill(~is_token[..., None], 0).sum(1) / is_token.sum(1, keepdim=True)
        squares[site] = in_float64(means).square().sum(0).cpu()
    cosines = torch.cosine_similarity(before[is_token].float(), after[is_token].float(), dim=1)
    return squares, float((1 - cosines).sum())


def by_gradient(task: MarginTask) -> Ranking:
    """Sum |activation × gradient of the objective| over tokens. A layer's activation is its output minus its input."""
    model = task.model
    anatomy = Anatomy(model.hf)
    axes_by_layer = []
    sites = []
    for layer in range(model.n_layers):
        axes = _axes_by_site(anatomy, layer) | {site_name(layer, Kind.RESID_POST): "layers"}
        axes_by_layer.append(axes)
        sites += [site_name(layer, Kind.RESID_PRE), *axes]

    def score_batch(batch: Batch) -> Ranking:
        gradients = batch_gradients(model, batch, sites, task.objective)
        scores = _zeros(model)
        for layer, axes in enumerate(axes_by_layer):
            for site, axis in axes.items():
                activation = gradients.activations[site].float()
                if axis == "layers":  # a block's input may still be on the device of the one before
                    block_input = gradients.activations[site_name(layer, Kind.RESID_PRE)]
                    activation = activation - block_input.to(activation.device)
                units = _units_in_layer(scores, axis, layer)
                products = activation * gradients.slopes[site]  # padding gives 0
                by_unit = products.reshape(len(products), units.numel(), -1).sum(2)  # [token, unit]
                units += check_finite(by_unit.abs().sum(0)).cpu().view_as(units)
        return scores

    return runner.total(model, task.sequences, score_batch, share="none", label="Attributing")


def by_second_order(model: Model, windows: list[Tokens], fitting: list[Tokens], smallest: Shape) -> Ranking:
    """Each axis that shrinks, by the method that measured best for it on a real model.

    Rare events decide what a unit is worth, so some scores take all the `windows`. Least squares needs only `fitting`.
    """
    full = current_shape(Anatomy(model.hf))
    scores = _zeros(model)
    if smallest.mlp < full.mlp:
        scores["mlp"] = _neuron_costs(model, fitting, full.mlp - smallest.mlp, measure_sensitivity(model, windows))
    if smallest.heads < full.heads or smallest.channels < full.channels:
        sizes = by_activation(model, windows)
        scores["heads"] = sizes["heads"]
        scores["channels"] = sizes["channels"]
    if smallest.layers < full.layers:
        scores["layers"] = _kl_without_each_layer(model, take(fitting, _LAYER_TOKENS))
    return scores


def _neuron_costs(model: Model, windows: list[Tokens], count: int, sensitivities: list[Sensitivity]) -> Tensor:
    """[layer, neuron]: the error that is left after a neuron's removal and a refit, weighted by how much it matters."""
    anatomy = Anatomy(model.hf)
    costs = []
    with disk_store() as store, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = ResidualStreams(model, windows, store)
        for layer, sensitivity in enumerate(sensitivities):
            (gram,) = streams.grams([Kind.NEURONS], relative=True, advance_to=layer + 1)
            damped = add_damping(gram, count_tokens(windows), _RANKING_PRIOR)
            weight = sensitivity.in_metric(_weight(anatomy.down[layer]).to(damped))
            factors = sensitivity.factors(weight, gram.to(damped))
            costs.append(elimination_costs(weight, damped, count, factors).cpu())
            bar.update()
    return torch.stack(costs)


def _kl_without_each_layer(model: Model, windows: list[Tokens]) -> Tensor:
    """[layer]: the KL from the whole model, summed over tokens."""
    task = text_task(model, windows)

    def try_each_layer(batch: Batch) -> Tensor:
        nodes, _ = task.predictions(batch)
        with runner.saving_streams(model, range(model.n_layers)) as streams:
            hidden = runner.forward(model, batch)
        parts = nodes.split(LOGIT_ROWS)
        references = [runner.logits(model, hidden[part]).log_softmax(1) for part in parts]
        kls = torch.zeros(model.n_layers, dtype=torch.float64)
        for layer, resume in streams.items():
            assert resume is not None  # every family that can be pruned can resume
            hidden = _forward_skipping(model, batch, resume)
            for part, reference in zip(parts, references, strict=True):
                kls[layer] += float(kl(reference, runner.logits(model, hidden[part]).log_softmax(1)).sum())
        return kls

    return check_finite(runner.total(model, task.sequences, try_each_layer, share="none", label="Trying each layer"))


def _forward_skipping(model: Model, batch: Batch, resume: runner.Resume) -> Tensor:
    """The final states, if the layer at which the pass resumes gives back its input."""
    with hooked(model, {site_name(resume.layer, Kind.RESID_POST): lambda output, layout: resume.stream}):
        return runner.forward(model, batch, resume=resume)
