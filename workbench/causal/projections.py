"""Which outputs of attention's linear maps are each head's queries, keys and values.

Families fuse and order them in many ways, so they are found by their effect. A head's pattern at the last token
depends on keys at earlier tokens, and its output also on values there. What else the pattern depends on is its query.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.causal.relp import frozen_norms
from workbench.core import runner
from workbench.core.attention_rules import plain_kernel
from workbench.core.hooks import hooked, without_hooks
from workbench.core.packing import padded
from workbench.core.positions import TokenLayout
from workbench.core.sites import PATTERN, layers_with, site_name
from workbench.core.structure import HEADS
from workbench.core.tensors import check_gradients
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError

QKV = ("q", "k", "v")


class Projection(NamedTuple):
    path: str
    columns: Tensor  # [head, column]; query heads that share their keys or values count as one head


def find_projections(model: Model) -> dict[int, dict[str, Projection]]:
    """By layer, for "q", "k" and "v". They are as projected, before any norm or rotary embedding."""
    check_gradients(model.hf)
    layers, generator = layers_with(model, HEADS), torch.Generator().manual_seed(0)
    seen: dict[str, Tensor] = {}

    def noise(value: Tensor) -> Tensor:
        return torch.randn(value.shape, generator=generator, dtype=torch.float32).to(value)

    def keep(name: str, replaced: bool, value: Tensor, layout: TokenLayout) -> Tensor:
        seen[name] = (noise(value) / 4).requires_grad_() if replaced else value  # real values may saturate a softmax
        return seen[name]

    paths = {layer: model.structure.wiring[layer].attention.paths for layer in layers}
    for layer in (layer for layer, own in paths.items() if not (own and {*own} <= model.structure.by_token)):
        raise _mixed(model, layer)
    hooks = {path: partial(keep, path, True) for own in paths.values() for path in own}
    hooks |= {(name := site_name(at, kind)): partial(keep, name, False) for at in layers for kind in (PATTERN, HEADS)}
    copies = max(layer.heads for layer in model.layers)  # row h of the batch tests head h
    (batch,) = padded([Tokens((model.encoder.start_id,) * 3, 3)] * copies, 3 * copies)
    found = {}
    with torch.enable_grad(), without_hooks(model.hf), plain_kernel(model.hf):
        with hooked(model, hooks), frozen_norms():
            runner.forward(model, batch, grad=True)
        for layer in layers:
            heads, leaves = torch.arange(model.layers[layer].heads), [seen[path] for path in paths[layer]]
            tested = [seen[site_name(layer, kind)][heads, -1, heads] for kind in (PATTERN, HEADS)]
            pattern, output = (
                torch.autograd.grad(each, leaves, noise(each), retain_graph=True, materialize_grads=True)
                for each in tested
            )
            kinds: dict[str, list[Projection | None]] = {kind: [] for kind in QKV}
            for path, *slopes in zip(paths[layer], pattern, output, strict=True):
                in_pattern, in_output = (each.reshape(copies, 3, -1)[heads].cpu() != 0 for each in slopes)
                keys = in_pattern[:, :2].any(1)
                values = in_output[:, :2].any(1) & ~keys
                for kind, used in zip(QKV, (in_pattern[:, 2] & ~keys, keys, values), strict=True):
                    kinds[kind] += [_projection(path, used)] if used.any() else []
            if not all(len(own) == 1 and own[0] for own in kinds.values()):
                raise _mixed(model, layer)
            found[layer] = {kind: own for kind, (own,) in kinds.items() if own}
    return found


def _projection(path: str, used: Tensor) -> Projection | None:
    groups = used.unique_consecutive(dim=0)
    if groups.sum(0).max() > 1 or len(groups.sum(1).unique()) > 1 or len(used) % len(groups):
        return None
    return Projection(path, groups.nonzero()[:, 1].view(len(groups), -1))


def _mixed(model: Model, layer: int) -> WorkbenchError:
    return WorkbenchError(
        f"In layer {layer} of {model.name}, a head's queries, keys and values are not each a slice of one linear map, "
        "so they cannot be changed apart. Patch whole heads or their patterns instead."
    )
