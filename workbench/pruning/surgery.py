"""Cutting rows and columns out of a model's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from workbench.core.anatomy import Anatomy, matrix
from workbench.core.model import Model
from workbench.core.weights import is_tied, rebuilt, weights_of
from workbench.pruning.shapes import Shape

Cut = tuple[Tensor | None, Tensor | None]  # the outputs and the inputs that a module keeps; None is all


@dataclass(frozen=True)
class Kept:
    """What stays, by the original's numbers. Neurons and heads are listed for each layer that stays."""

    layers: list[int]
    channels: list[int]
    neurons: list[list[int]]
    heads: list[list[int]]


def cuts(anatomy: Anatomy, kept: Kept) -> dict[nn.Module, Cut]:
    """What each of the original's modules keeps."""
    channels = torch.tensor(kept.channels)
    found: dict[nn.Module, Cut] = dict.fromkeys(anatomy.norms(None), (channels, None))
    embeddings = [part for part in anatomy.base.children() if isinstance(part, nn.Embedding)]
    if anatomy.projections:  # token embeddings and the head keep their own width
        found |= {anatomy.projections[0]: (channels, None), anatomy.projections[1]: (None, channels)}
        found |= {part: (None, channels) for part in embeddings if part.embedding_dim == anatomy.d_model}
    else:
        found |= dict.fromkeys([*embeddings, anatomy.head], (None, channels))
    for layer, neuron_list, heads in zip(kept.layers, kept.neurons, kept.heads, strict=True):
        qkv, (attn_proj,), up, (down,) = anatomy.linears(layer)
        neurons = torch.tensor(neuron_list)
        found |= dict.fromkeys(anatomy.norms(layer), (channels, None))
        found |= {attn_proj: (channels, _spread(heads, anatomy.d_head)), down: (channels, neurons)}
        found |= {part: (rows, channels) for part, rows in zip(qkv, _qkv_rows(anatomy, heads), strict=True)}
        for part in up:
            starts = range(0, len(matrix(part)), anatomy.d_mlp)
            found[part] = (torch.cat([start + neurons for start in starts]), channels)
    return found


def _spread(units: list[int], size: int) -> Tensor:
    return (torch.tensor(units)[:, None] * size + torch.arange(size)).flatten()


def _kv_heads(anatomy: Anatomy, heads: list[int]) -> list[int]:
    return list(dict.fromkeys(head * anatomy.n_kv_heads // anatomy.n_heads for head in heads))


def _qkv_rows(anatomy: Anatomy, heads: list[int]) -> list[Tensor]:
    size = anatomy.d_head
    queries, keys = _spread(heads, size), _spread(_kv_heads(anatomy, heads), size)
    if len(anatomy.layout.qkv) == 3:
        return [queries, keys, keys]
    if anatomy.layout.qkv_by_head:
        return [_spread(heads, 3 * size)]
    first_key = anatomy.n_heads * size
    return [torch.cat([queries, first_key + keys, first_key + anatomy.n_kv_heads * size + keys])]


def _indexes(module: nn.Module, weight: Tensor, cut: Cut) -> tuple[Tensor | None, ...]:
    """For each axis of one of the module's weights, what it keeps."""
    return cut[:1] if weight.ndim == 1 else cut if isinstance(module, nn.Linear | nn.Embedding) else cut[::-1]


def _staying(model: Model, kept: Kept) -> dict[nn.Module, str]:
    """The new path of each module that stays."""
    anatomy = model.anatomy
    gone = {part for block in anatomy.blocks for part in block.modules()}
    paths = {module: path for path, module in model.hf.named_modules() if module not in gone}
    for place, layer in enumerate(kept.layers):
        prefix = f"{anatomy.layout.base}.{anatomy.layout.blocks}.{place}"
        paths |= {module: path for path, module in anatomy.blocks[layer].named_modules(prefix=prefix)}
    return paths


def twins(model: Model, kept: Kept, pruned: Model) -> dict[nn.Module, nn.Module]:
    """For each module of the pruned model, the one that it was cut from."""
    modules = dict(pruned.hf.named_modules())
    return {modules[path]: module for module, path in _staying(model, kept).items() if path in modules}


def parameters(model: Model, shape: Shape) -> int:
    """How many parameters the model would have in another shape."""
    group, per_group = model.n_heads // model.anatomy.n_kv_heads, shape.heads // shape.kv_heads
    heads = [kv * group + query for kv in range(shape.kv_heads) for query in range(per_group)]
    kept = Kept([0], list(range(shape.channels)), [list(range(shape.mlp))], [heads])
    plan, block = cuts(model.anatomy, kept), set(model.anatomy.blocks[0].modules())
    count = 0
    for module in _staying(model, kept):
        for weight in () if module is model.anatomy.head and is_tied(model) else module.parameters(recurse=False):
            indexes = _indexes(module, weight, plan.get(module, (None, None)))
            size = prod(n if index is None else len(index) for n, index in zip(weight.shape, indexes, strict=True))
            count += size * (shape.layers if module in block else 1)
    return count


def cut_out(model: Model, kept: Kept) -> Model:
    """A new, smaller model with only what is kept."""
    anatomy, plan, paths = model.anatomy, cuts(model.anatomy, kept), _staying(model, kept)

    def weights() -> Iterator[tuple[str, Tensor]]:
        for name, module, weight in weights_of(model):
            if module in paths:
                for axis, index in enumerate(_indexes(module, weight, plan.get(module, (None, None)))):
                    weight = weight if index is None else weight.index_select(axis, index.to(weight.device))
                yield f"{paths[module]}.{name.rpartition('.')[2]}", weight

    heads = kept.heads[0]
    sizes = len(heads), len(_kv_heads(anatomy, heads)), len(kept.channels), len(kept.neurons[0])
    pruned = rebuilt(model, anatomy.resized(kept.layers, *sizes), weights(), model.hf.dtype)
    _undo_rescaling(model, kept, pruned)
    return pruned


@torch.no_grad()
def _undo_rescaling(model: Model, kept: Kept, pruned: Model) -> None:
    """Some families derive a scale from the width or from a block's place. The weights make up for its change."""
    old, new = model.anatomy, pruned.anatomy
    for place, layer in enumerate(kept.layers):
        if (factor := old.query_scale(layer) / new.query_scale(place)) != 1:
            queries, rows = new.linears(place)[0][0], new.n_heads * new.d_head
            matrix(queries)[:rows] *= factor
            queries.bias[:rows] *= factor
    if old.layout.scales_embedding and new.d_model != old.d_model:
        pruned.hf.get_input_embeddings().weight *= (old.d_model / new.d_model) ** 0.5
        scale_norm(new, new.norms(None)[0], 1 / head_growth(model, pruned))


def head_growth(model: Model, pruned: Model) -> float:
    """By how much the output head grew with the embedding that it is tied to."""
    tied = model.anatomy.layout.scales_embedding and is_tied(model)
    return float((model.d_model / pruned.d_model) ** 0.5) if tied else 1.0


@torch.no_grad()
def scale_norm(anatomy: Anatomy, norm: nn.Module, factor: Tensor | float) -> None:
    """Multiply a norm's output."""
    for name, weight in norm.named_parameters():
        offset = anatomy.layout.norm_offset if name == "weight" else 0
        weight.copy_((weight.float() + offset) * factor - offset)
