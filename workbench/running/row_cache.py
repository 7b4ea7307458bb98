"""A batch of rows in generation: their keys and values are filled from prefix trees, then extended in place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from workbench.hooks.layout import TokenLayout, token_hashes
from workbench.running import runner
from workbench.running.arithmetic import thin_matmuls
from workbench.running.packing import Batch, Tokens

if TYPE_CHECKING:
    from workbench.model.model import Model


class _RoomyLayer(DynamicLayer):
    """It has room for the tokens to come. The stock layer copies all its keys and values at every step."""

    def __init__(self, like: Tensor, n_rows: int, length: int, room: int) -> None:
        super().__init__()
        self.is_initialized = True
        self.store = like.new_empty(2, n_rows, like.shape[1], length + room, like.shape[3])
        self.show(length)

    def show(self, length: int) -> None:
        self.length = length
        self.keys, self.values = self.store[..., :length, :]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.store[..., self.length : self.length + 1, :] = torch.stack([keys, values])
        self.show(self.length + 1)
        return self.keys, self.values


class RowCache:
    """Runs the prompts, with `room` for more tokens after each. `hidden` holds the [row, width] latest states."""

    def __init__(self, model: Model, prompts: Sequence[Sequence[int]], room: int) -> None:
        self.model = model
        self.layers: list[Any] = []
        self._prompt_lengths = torch.tensor([len(prompt) for prompt in prompts])
        self._hashes = torch.zeros_like(self._prompt_lengths)
        self._n_steps = 0
        width = int(self._prompt_lengths.max())
        self._mask = (torch.arange(width).flip(0) < self._prompt_lengths[:, None]).long()  # rows are padded on the left

        def run_tree(batch: Batch) -> tuple[Tensor, Any]:
            tree_cache = DynamicCache()
            return runner.forward(model, batch, into=tree_cache)[batch.last], tree_cache

        order, states = [], []
        sequences = [Tokens(tuple(prompt), len(prompt)) for prompt in prompts]
        for batch, (last_states, tree_cache) in runner.run(model, sequences, run_tree):
            order += batch.rows
            states.append(last_states)
            self._hashes[batch.rows] = batch.layout.hashes.flatten()[batch.last]
            if not self.layers:
                self.layers = [_RoomyLayer(layer.keys, len(prompts), width, room) for layer in tree_cache.layers]
            self._copy_rows(batch, tree_cache, width)
        self.hidden = torch.cat(states)[torch.tensor(order).argsort()]
        self._cache = Cache(layers=self.layers)

    def _copy_rows(self, batch: Batch, tree_cache: Any, width: int) -> None:
        """Each prompt's keys and values go from the tree into a row of its own. The mask hides the padding."""
        paths = [torch.cat([torch.arange(batch.cached), nodes + batch.cached]) for nodes in batch.nodes]
        places = torch.stack([F.pad(path, (width - len(path), 0)) for path in paths])
        for layer, tree_layer in zip(self.layers, tree_cache.layers, strict=True):
            for rows, tree in ((layer.keys, tree_layer.keys), (layer.values, tree_layer.values)):
                by_node = tree.transpose(1, 2).flatten(0, 1)
                rows[batch.rows] = by_node[places].transpose(1, 2)

    def drop(self, has_ended: Tensor) -> Tensor:
        """The last rows take the places of those that ended. Returns where each remaining row was before."""
        n_left = int((~has_ended).sum())
        sources = torch.arange(n_left)
        if n_left == len(has_ended):
            return sources
        (holes,) = has_ended[:n_left].nonzero(as_tuple=True)
        sources[holes] = n_left + (~has_ended[n_left:]).nonzero()[:, 0]
        for layer in self.layers:
            layer.store[:, holes, :, : layer.length] = layer.store[:, sources[holes], :, : layer.length]
            layer.store = layer.store[:, :n_left]
            layer.show(layer.length)
        self._prompt_lengths = self._prompt_lengths[sources]
        self._hashes = self._hashes[sources]
        self._mask = self._mask[sources]
        return sources

    @torch.no_grad()
    def step(self, tokens: Tensor) -> None:
        """Runs one more token in each row."""
        lengths, device = self._prompt_lengths, self.model.device
        positions = lengths + self._n_steps
        self._n_steps += 1
        self._mask = F.pad(self._mask, (0, 1), value=1)
        self._hashes = self._hashes + token_hashes(tokens, positions)
        layout = TokenLayout(
            tokens[:, None], positions[:, None], self._hashes[:, None], lengths, lengths, adds="steps", from_runner=True
        )
        with thin_matmuls(device):
            self.hidden = runner.call_model(self.model, layout, self._mask.to(device), self._cache)[:, 0]
