"""The keys and values of a batch in generation: filled from prefix trees, then extended in place."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicCache, DynamicLayer

from workbench.core import runner
from workbench.core.model import ModelBase
from workbench.core.packing import Batch
from workbench.core.tokens import Tokens


class _Layer(DynamicLayer):
    """It has room for the tokens to come. The stock layer copies all its keys and values at every step."""

    def __init__(self, like: Tensor, rows: int, length: int, room: int) -> None:
        super().__init__()
        self.is_initialized = True
        self.store = like.new_empty(2, rows, like.shape[1], length + room, like.shape[3])
        self.show(length)

    def show(self, length: int) -> None:
        self.length = length
        self.keys, self.values = self.store[..., :length, :]

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> Any:
        self.store[..., self.length : self.length + 1, :] = torch.stack([keys, values])
        self.show(self.length + 1)
        return self.keys, self.values


def prefill(model: ModelBase, prompts: Sequence[Sequence[int]], room: int) -> tuple[Tensor, Cache, Tensor]:
    """Each prompt's last state, a cache with a left-padded row for each, and the hash of each."""
    width, order, states, hashes = max(map(len, prompts)), [], [], []
    layers: list[Any] = []

    def work(batch: Batch) -> tuple[Tensor, Any]:
        return runner.forward(model, batch, into=(found := DynamicCache()))[batch.last], found

    for batch, (last, found) in runner.run(model, [Tokens(tuple(prompt), len(prompt)) for prompt in prompts], work):
        states.append(last)
        hashes.append(batch.layout.hashes.flatten()[batch.last])
        order += batch.rows
        paths = [torch.cat([torch.arange(batch.cached), nodes + batch.cached]) for nodes in batch.nodes]
        places = torch.stack([F.pad(path, (width - len(path), 0)) for path in paths])  # the mask hides the padding
        layers = layers or [_Layer(layer.keys, len(prompts), width, room) for layer in found.layers]
        for layer, own in zip(layers, found.layers, strict=True):
            for whole, part in ((layer.keys, own.keys), (layer.values, own.values)):
                whole[batch.rows] = part.transpose(1, 2).flatten(0, 1)[places].transpose(1, 2)
    back = torch.tensor(order).argsort()
    return torch.cat(states)[back], Cache(layers=layers), torch.cat(hashes)[back]


def drop_rows(cache: Any, ended: Tensor) -> Tensor:
    """The last rows take the places of those that ended. Returns where each remaining row was before."""
    going = torch.arange(count := int((~ended).sum()))
    (holes,) = ended[:count].nonzero(as_tuple=True)
    going[holes] = (~ended[count:]).nonzero()[:, 0] + count
    for layer in cache.layers if ended.any() else ():
        layer.store[:, holes, :, : layer.length] = layer.store[:, going[holes], :, : layer.length]
        layer.store = layer.store[:, :count]
        layer.show(layer.length)
    return going
