"""After a cut, least squares brings each layer back toward the original, in the order in which the model runs.

Each map is fitted on the inputs that the pruned model really gives it. A map that writes to the residual stream is
fitted to the stream's whole error, so it also makes up for what earlier layers, and removed ones, have lost.
"""

from typing import Any

import torch
from torch import Tensor, nn

from workbench.core.anatomy import matrix
from workbench.core.bulk import total
from workbench.core.fastpath import cross_products
from workbench.core.metrics import check_finite
from workbench.core.model import Model
from workbench.core.progress import progress
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError
from workbench.pruning.layerwise import Point, Shelf, Streams, real, shelved
from workbench.pruning.second_order import correction, damped
from workbench.pruning.shapes import Shape
from workbench.pruning.surgery import Kept, cuts, head_growth, scale_norm, twins

# Modules that are fitted together, and for each the point whose error it is to remove.
Stage = dict[Any, Point]


def tokens_needed(shape: Shape, d_head: int) -> int:
    """One for each input of the widest map. With fewer, the fit has more unknowns than equations."""
    return max(shape.mlp, shape.channels, shape.heads * d_head)


def check_enough(windows: list[Tokens], needed: int, otherwise: str = "pass refit=False") -> None:
    if total(windows) < needed:
        raise WorkbenchError(
            f"Too little calibration text: {total(windows):,} tokens, and a refit needs at least {needed:,}; ten times "
            f"that is better. Give more text or none, allow more calibration_tokens, or {otherwise}."
        )


def refit_in_place(model: Model, kept: Kept, pruned: Model, windows: list[Tokens]) -> None:
    twin, plan = twins(model, kept, pruned), cuts(model.anatomy, kept)
    channels = torch.tensor(kept.channels)
    with shelved() as shelf, progress("Refitting", pruned.n_layers, "layer") as bar:
        dense, streams = Streams(model, windows, shelf, "dense"), Streams(pruned, windows, shelf, "pruned")
        for place, until in enumerate([*kept.layers[1:], model.n_layers]):
            stages = _stages(model, streams)
            # The block's output should match the stream that enters the next layer that stays.
            twin[pruned.anatomy.blocks[place]] = model.anatomy.blocks[until - 1]
            goals = {point: (twin[point[0]], point[1]) for stage in stages for point in stage.values()}
            keys = {point: f"goal-{index}" for index, point in enumerate(goals)}
            queries = model.anatomy.linears(kept.layers[place])[0][0]
            factor = model.anatomy.query_scale(kept.layers[place]) / pruned.anatomy.query_scale(place)
            for number, (batch, found) in enumerate(dense.read(goals.values(), advance=until)):
                for point, (module, side) in goals.items():
                    rows = plan[module][0] if module in plan and side == "output" else channels
                    growth = head_growth(model, pruned) if module in model.anatomy.norms(None) else 1
                    goal = real(batch, found[module, side])[:, rows] / growth
                    if module is queries:  # the cut scaled them, where attention's scale depends on a block's place
                        goal[:, : pruned.n_heads * pruned.anatomy.d_head] *= factor
                    shelf.put(f"{keys[point]}-{number}", goal)
            for stage in stages:
                (_fit_norm if _is_norm(stage) else _fit_linears)(streams, stage, shelf, keys)
            streams.step()
            bar.update()


def _is_norm(stage: Stage) -> bool:
    return bool(next(iter(stage)).weight.ndim == 1)


def _stages(model: Model, streams: Streams) -> list[Stage]:
    """What to fit in the layer at which the streams stand. Pruning only neurons leaves attention as it was."""
    anatomy, layer = streams.model.anatomy, streams.layer
    block, (qkv, out, up, down) = anatomy.blocks[layer], anatomy.linears(layer)
    narrower = anatomy.d_model < model.d_model
    groups = [down]
    if narrower or anatomy.n_heads < model.n_heads:
        groups.append(out)
    if narrower:
        norms = anatomy.norms(layer) + (anatomy.norms(None) if layer == anatomy.n_layers - 1 else [])
        groups += [qkv, up, *([norm] for norm in norms if list(norm.parameters()))]
    order = list(streams.peek([(group[0], "input") for group in groups]))
    groups.sort(key=lambda group: order.index((group[0], "input")))
    goals: Stage = {}
    if anatomy.additive:
        goals[down[0]] = (block, "output")
        if anatomy.layout.mlp_in:
            goals[out[0]] = (anatomy.parts(layer, anatomy.layout.mlp_in)[0], "input")
    return [{module: goals.get(module, (module, "output")) for module in group} for group in groups]


@torch.no_grad()
def _fit_linears(streams: Streams, stage: Stage, shelf: Shelf, keys: dict[Point, str]) -> None:
    first = next(iter(stage))
    gram: Any = 0
    cross: Any = 0
    for number, (batch, found) in enumerate(streams.read([(first, "input"), *stage.values()])):
        inputs = real(batch, found[first, "input"])
        if first.bias is not None:
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
        errors = [
            shelf.get(f"{keys[goal]}-{number}", inputs.device) - real(batch, found[goal]) for goal in stage.values()
        ]
        gram += cross_products(inputs, inputs)
        cross += cross_products(inputs, torch.cat(errors, dim=1))
    gram, cross = streams.share.summed(gram), streams.share.summed(cross)
    change = correction(damped(check_finite(gram), total(streams.windows)), check_finite(cross))
    for linear, part in zip(stage, change.split([len(matrix(linear)) for linear in stage]), strict=True):
        weight = matrix(linear)
        weight.copy_(weight + part[:, : weight.shape[1]])
        if linear.bias is not None:
            linear.bias.copy_(linear.bias + part[:, -1])


def _fit_norm(streams: Streams, stage: Stage, shelf: Shelf, keys: dict[Point, str]) -> None:
    """With channels gone, a norm divides by another number. One factor for each channel makes up for that."""
    ((norm, goal),) = stage.items()
    sums: Tensor = torch.zeros(())
    for number, (batch, found) in enumerate(streams.read([goal])):
        actual = real(batch, found[goal])
        wanted = shelf.get(f"{keys[goal]}-{number}", actual.device)
        sums = sums + torch.stack([(actual * wanted).sum(0), actual.square().sum(0)])
    sums = streams.share.summed(sums)
    scale_norm(streams.model.anatomy, norm, check_finite(torch.where(sums[1] > 0, sums[0] / sums[1], 1)))
