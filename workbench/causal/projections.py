"""Which outputs of attention's linear maps are each head's queries, keys and values.

Families fuse and order them in many ways, so they are found by their effect. A head's pattern at the last token
depends on keys at earlier tokens, and its output also on values there. What else the pattern depends on is its query.
"""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.causal.relp import frozen_norms
from workbench.hooks.hooks import without_hooks
from workbench.hooks.layout import TokenLayout
from workbench.model.hooking import hooked
from workbench.model.model import Model
from workbench.model.sites import layers_with, site_name
from workbench.model.structure import Kind
from workbench.running import runner
from workbench.running.packing import Tokens, padded
from workbench.support.errors import WorkbenchError
from workbench.support.tensors import check_gradients

QKV = ("q", "k", "v")
_TOKENS = 3  # of each row in the pass that tests the heads


class Projection(NamedTuple):
    """Where a layer's queries, keys or values lie in the output of a linear map."""

    path: str
    columns: Tensor  # [head, column]; query heads that share their keys or values count as one head


def find_projections(model: Model) -> dict[int, dict[str, Projection]]:
    """By layer, for "q", "k" and "v". They are as projected, before any norm or rotary embedding."""
    check_gradients(model.hf)
    paths_by_layer = {layer: _reading_paths(model, layer) for layer in layers_with(model, Kind.HEADS)}
    probe = _NoisePass(model)
    with torch.enable_grad(), without_hooks(model.hf), runner.frozen_weights(model):
        probe.run(paths_by_layer)
        return {layer: _layer_projections(probe, layer, paths) for layer, paths in paths_by_layer.items()}


def _reading_paths(model: Model, layer: int) -> tuple[str, ...]:
    """The linear maps through which a layer's attention reads the stream."""
    paths = model.structure.wiring[layer].attention.paths
    if not paths or not model.structure.by_token.issuperset(paths):
        raise _mixed(model, layer)
    return paths


class _NoisePass:
    """A pass in which attention's linear maps give noise, as real values may saturate a softmax. Row h tests head h."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.n_rows = max(layer.heads for layer in model.layers)
        self._generator = torch.Generator().manual_seed(0)
        self._values: dict[str, Tensor] = {}  # by site

    def _noise_like(self, value: Tensor) -> Tensor:
        return torch.randn(value.shape, generator=self._generator, dtype=torch.float32).to(value)

    def _replace(self, site: str, value: Tensor, layout: TokenLayout) -> Tensor:
        self._values[site] = (self._noise_like(value) / 4).requires_grad_()
        return self._values[site]

    def _keep(self, site: str, value: Tensor, layout: TokenLayout) -> Tensor:
        self._values[site] = value
        return value

    def run(self, paths_by_layer: dict[int, tuple[str, ...]]) -> None:
        hooks = {}
        for layer, paths in paths_by_layer.items():
            for path in paths:
                hooks[path] = partial(self._replace, path)
            for site in (site_name(layer, Kind.PATTERN), site_name(layer, Kind.HEADS)):
                hooks[site] = partial(self._keep, site)
        row = Tokens((self.model.encoder.start_id,) * _TOKENS, _TOKENS)
        (batch,) = padded([row] * self.n_rows, _TOKENS * self.n_rows)
        with hooked(self.model, hooks), frozen_norms():
            runner.forward(self.model, batch, grad=True)

    def dependence(self, layer: int, kind: str, paths: tuple[str, ...]) -> list[Tensor]:
        """For each linear map, [head, token, column]: whether a head's site at the last token depends on an output."""
        heads = torch.arange(self.model.layers[layer].heads)
        tested = self._values[site_name(layer, kind)][heads, -1, heads]
        outputs = [self._values[path] for path in paths]
        slopes = torch.autograd.grad(
            tested, outputs, self._noise_like(tested), retain_graph=True, materialize_grads=True
        )
        return [slope.reshape(self.n_rows, _TOKENS, -1)[heads].cpu() != 0 for slope in slopes]


def _layer_projections(probe: _NoisePass, layer: int, paths: tuple[str, ...]) -> dict[str, Projection]:
    of_pattern = probe.dependence(layer, Kind.PATTERN, paths)
    of_output = probe.dependence(layer, Kind.HEADS, paths)
    projections: dict[str, Projection] = {}
    for path, in_pattern, in_output in zip(paths, of_pattern, of_output, strict=True):
        keys = in_pattern[:, :-1].any(1)  # each is [head, column]
        values = in_output[:, :-1].any(1) & ~keys
        queries = in_pattern[:, -1] & ~keys
        for kind, is_used in zip(QKV, (queries, keys, values), strict=True):
            if not is_used.any():
                continue
            columns = _columns_by_head(is_used)
            if columns is None or kind in projections:
                raise _mixed(probe.model, layer)
            projections[kind] = Projection(path, columns)
    if len(projections) < len(QKV):
        raise _mixed(probe.model, layer)
    return {kind: projections[kind] for kind in QKV}


def _columns_by_head(is_used: Tensor) -> Tensor | None:
    """From a [head, column] mask, the columns of each group of heads that use the same. None if they are irregular."""
    groups = is_used.unique_consecutive(dim=0)
    groups_overlap = groups.sum(0).max() > 1
    widths_differ = len(groups.sum(1).unique()) > 1
    if groups_overlap or widths_differ or len(is_used) % len(groups):
        return None
    return groups.nonzero()[:, 1].view(len(groups), -1)


def _mixed(model: Model, layer: int) -> WorkbenchError:
    return WorkbenchError(
        f"In layer {layer} of {model.name}, a head's queries, keys and values are not each a slice of one linear map, "
        "so they cannot be changed apart. Patch whole heads or their patterns instead."
    )
