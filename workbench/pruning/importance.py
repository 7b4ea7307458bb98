"""How much each neuron, head, channel and layer matters, by five methods. Higher scores stay."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, Literal

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench.core import runner
from workbench.core.anatomy import matrix
from workbench.core.bulk import take, total
from workbench.core.metrics import Task, check_finite, check_gradients
from workbench.core.model import Model
from workbench.core.progress import progress
from workbench.core.tokens import Tokens
from workbench.core.workers import Share
from workbench.pruning.divergence import ROWS, kl, predictions
from workbench.pruning.layerwise import Point, Streams, capture, shelved
from workbench.pruning.second_order import damped, elimination_costs, inverse
from workbench.pruning.shapes import AXES, Shape, shape_of
from workbench.pruning.surgery import Kept

Importance = Literal["second-order", "activation", "gradient", "magnitude", "random"]
METHODS = ("second-order", "activation", "gradient", "magnitude", "random")
LAYER_TOKENS = 1024  # each layer's absence is measured on this many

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
    """The squared weights that lead into and out of a neuron, out of a head, or to and from a channel."""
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


def _points(model: Model, layer: int) -> list[tuple[str, Point]]:
    """Where each axis's units can be read in a layer."""
    anatomy = model.anatomy
    _, (out,), _, (down,) = anatomy.linears(layer)
    norms = anatomy.norms(layer) + (anatomy.norms(None) if layer == model.n_layers - 1 else [])
    channels: list[tuple[str, Point]] = [("channels", (norm, "output")) for norm in norms]
    return [("mlp", (down, "input")), ("heads", (out, "input")), *channels]


def by_activation(model: Model, windows: Sequence[Tokens]) -> Ranking:
    """Minitron (Muralidharan et al., 2024): the mean size over a window's tokens, then the L2 norm over windows."""
    scores = _zeros(model)
    with shelved() as shelf, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = Streams(model, windows, shelf, "dense")
        for layer, block in enumerate(model.anatomy.blocks):
            points = _points(model, layer)
            squares: dict[tuple[str, Point], Any] = defaultdict(int)
            for batch, found in streams.read([(block, "input"), *(point for _, point in points)], advance=layer + 1):
                mask = (batch.frame.positions >= 0).to(found[block, "input"].device)
                for axis, point in points:
                    value = found[point].float().to(mask.device)
                    size = value.unflatten(-1, (model.n_heads, -1)).norm(dim=-1) if axis == "heads" else value.abs()
                    means = size.masked_fill(~mask[..., None], 0).sum(1) / mask.sum(1, keepdim=True)
                    squares[axis, point] += means.double().square().sum(0).cpu()
                before, after = (found[block, side].to(mask.device)[mask].float() for side in ("input", "output"))
                scores["layers"][layer] += (1 - torch.cosine_similarity(before, after, dim=1)).sum().cpu()
            for (axis, _), summed in squares.items():
                scores[axis][... if axis == "channels" else layer] += check_finite(streams.share.summed(summed).sqrt())
            bar.update()
    scores["layers"] = streams.share.summed(scores["layers"])
    return scores


def by_gradient(whole: Task) -> Ranking:
    """|activation × gradient of the margin|, summed over the tokens of all cases."""
    check_gradients("This importance")
    model, scores, share = whole.model, _zeros(whole.model), Share(whole.sequences)
    task = whole.only(share.rows)
    blocks = model.anatomy.blocks
    units = [(layer, *entry) for layer in range(model.n_layers) for entry in _points(model, layer)]
    units += [(layer, "layers", (block, "output")) for layer, block in enumerate(blocks)]
    seen: dict[Point, Tensor] = {}

    def keep(side: Any, module: nn.Module, args: Any, *output: Tensor) -> None:
        seen[module, side] = (output or args)[0]

    for batch in runner.batches(model, task.sequences, share="none", label="Attributing"):
        with ExitStack() as stack, torch.enable_grad():
            start = blocks[0].register_forward_pre_hook(lambda _, args: (args[0].detach().requires_grad_(), *args[1:]))
            stack.enter_context(start)
            for module, side in [(block, "input") for block in blocks] + [point for *_, point in units]:
                register: Any = module.register_forward_hook if side == "output" else module.register_forward_pre_hook
                stack.enter_context(register(partial(keep, side)))
            margins = task.run(batch, grad=True)
            grads = torch.autograd.grad(margins.sum(), [seen[point] for *_, point in units])
        for (layer, axis, point), grad in zip(units, grads, strict=True):
            value = seen[point].detach().float()
            if axis == "layers":  # a block's input may still be on the device of the one before
                value = value - seen[point[0], "input"].detach().to(value.device)
            place = ... if axis == "channels" else layer
            count = scores[axis][place].numel()
            products = (value * grad).reshape(batch.frame.ids.numel(), count, -1).sum(2)  # padding has no gradient
            scores[axis][place] += check_finite(products.abs().sum(0)).cpu().view_as(scores[axis][place])
    return {axis: share.summed(values) for axis, values in scores.items()}


def by_second_order(model: Model, windows: list[Tokens], smallest: Shape) -> Ranking:
    """What removal costs after a refit, for the axes on which `smallest` is smaller. Layers are simply tried."""
    full, scores, tokens = shape_of(model.anatomy), _zeros(model), total(windows)
    removed = {axis: getattr(full, axis) - getattr(smallest, axis) for axis in AXES}
    if removed["layers"]:
        scores["layers"] = _divergence_without_each_layer(model, take(iter(windows), LAYER_TOKENS))
    if not (removed["mlp"] or removed["heads"] or removed["channels"]):
        return scores
    with shelved() as shelf, progress("Calibrating", model.n_layers, "layer") as bar:
        streams = Streams(model, windows, shelf, "dense")
        for layer in range(model.n_layers):
            kinds = zip(("channels", "heads", "channels", "mlp"), model.anatomy.linears(layer), strict=True)
            groups = [(axis, group) for axis, group in kinds if removed[axis]]
            grams = streams.grams([group[0] for _, group in groups], advance=True)
            for (axis, group), sums in zip(groups, grams, strict=True):
                gram = damped(sums, tokens)
                weight = torch.cat([_weight(linear) for linear in group]).to(gram)
                if axis == "channels":  # one choice serves all layers, so each adds its share of the output lost
                    energy = ((weight @ gram) * weight).sum().clamp(min=1e-30)
                    scores[axis] += (weight.square().sum(0) / inverse(gram).diagonal() / energy).cpu()
                else:
                    size = model.anatomy.d_head if axis == "heads" else 1
                    even = axis == "heads" and smallest.kv_heads == full.kv_heads  # all groups stay, and shrink alike
                    each = full.heads // full.kv_heads if even else 1
                    scores[axis][layer] = elimination_costs(weight, gram, size, removed[axis], each).cpu()
            bar.update()
    return scores


def _divergence_without_each_layer(model: Model, windows: list[Tokens]) -> Tensor:
    blocks, sums = model.anatomy.blocks, torch.zeros(model.n_layers, dtype=torch.float64)
    share = Share(windows)
    with progress("Trying each layer", len(share.rows) * len(blocks), "pass") as bar:
        for batch in runner.batches(model, share.sequences, share="none"):
            streams = capture(model, batch, [(block, "input") for block in blocks])
            nodes = predictions(batch)[0].split(ROWS)
            hidden = runner.forward(model, batch)
            whole = [runner.logits(model, hidden[part]).log_softmax(1) for part in nodes]
            for layer, block in enumerate(blocks):
                with block.register_forward_hook(lambda module, args, output: args[0]):
                    hidden = runner.forward(model, batch, resume=runner.Resume(layer, streams[block, "input"]))
                for part, wanted in zip(nodes, whole, strict=True):
                    sums[layer] += float(kl(wanted, runner.logits(model, hidden[part]).log_softmax(1)).sum())
                bar.update(len(batch.rows))
    return check_finite(share.summed(sums))
