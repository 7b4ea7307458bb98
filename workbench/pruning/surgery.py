"""Cutting rows and columns out of a model's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor, nn

from workbench.core.anatomy import Anatomy, matrix
from workbench.core.sites import ATTN_PROJ, DOWN_PROJ, QKV, UP, weight_sites
from workbench.loading.model import Model
from workbench.loading.weights import build_model, is_tied, iter_weights
from workbench.pruning.shapes import Shape

Cut = tuple[Tensor | None, Tensor | None]  # the outputs and the inputs that a module keeps; None is all


@dataclass(frozen=True)
class Kept:
    """The kept units, by their indexes in the original model. Neurons and heads are listed for each kept layer."""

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
    for place, layer in enumerate(kept.layers):
        sites, outputs = weight_sites(anatomy, layer), kept_outputs(anatomy, kept, place)
        found |= dict.fromkeys(anatomy.norms(layer), (channels, None))
        found[sites[ATTN_PROJ].module] = channels, outputs[QKV[0]]
        found[sites[DOWN_PROJ].module] = channels, outputs[UP[0]]
        rows: dict[nn.Module, list[Tensor]] = {}
        for kind, own in outputs.items():
            linear = sites[kind].module
            rows.setdefault(linear, []).append(torch.arange(len(matrix(linear)))[sites[kind].columns][own])
        for linear, parts in rows.items():
            if anatomy.spec.qkv_by_head and linear is sites[QKV[0]].module:
                parts = [torch.cat([part.view(-1, anatomy.d_head) for part in parts], dim=1).flatten()]
            found[linear] = torch.cat(parts), channels
    return found


def kept_outputs(anatomy: Anatomy, kept: Kept, place: int) -> dict[str, Tensor]:
    """The kept output columns of one layer's query, key, value and up projections, by kind of site."""
    heads = kept.heads[place]
    queries, keys = _spread(heads, anatomy.d_head), _spread(_kv_heads(anatomy, heads), anatomy.d_head)
    neurons = dict.fromkeys(UP[: 1 + anatomy.spec.gated], torch.tensor(kept.neurons[place]))
    return dict(zip(QKV, (queries, keys, keys), strict=True)) | neurons


def _spread(units: list[int], size: int) -> Tensor:
    return (torch.tensor(units)[:, None] * size + torch.arange(size)).flatten()


def _kv_heads(anatomy: Anatomy, heads: list[int]) -> list[int]:
    return list(dict.fromkeys(head * anatomy.n_kv_heads // anatomy.n_heads for head in heads))


def _indexes(module: nn.Module, weight: Tensor, cut: Cut) -> tuple[Tensor | None, ...]:
    """The indexes to keep along each axis of one of the module's weights. None keeps them all."""
    return cut[:1] if weight.ndim == 1 else cut if isinstance(module, nn.Linear | nn.Embedding) else cut[::-1]


def _staying(model: Model, kept: Kept) -> dict[nn.Module, str]:
    """The new path of each module that stays."""
    anatomy = model.anatomy
    gone = {part for block in anatomy.blocks for part in block.modules()}
    paths = {module: path for path, module in model.hf.named_modules() if module not in gone}
    for place, layer in enumerate(kept.layers):
        prefix = f"{anatomy.spec.base}.{anatomy.spec.blocks}.{place}"
        paths |= {module: path for path, module in anatomy.blocks[layer].named_modules(prefix=prefix)}
    return paths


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
        for name, module, weight in iter_weights(model):
            if module in paths:
                for axis, index in enumerate(_indexes(module, weight, plan.get(module, (None, None)))):
                    weight = weight if index is None else weight.index_select(axis, index.to(weight.device))
                yield f"{paths[module]}.{name.rpartition('.')[2]}", weight

    heads = kept.heads[0]
    sizes = len(heads), len(_kv_heads(anatomy, heads)), len(kept.channels), len(kept.neurons[0])
    pruned = build_model(model, anatomy.resized(kept.layers, *sizes), weights(), model.hf.dtype)
    _undo_rescaling(model, kept, pruned)
    return pruned


@torch.no_grad()
def _undo_rescaling(model: Model, kept: Kept, pruned: Model) -> None:
    """Some families derive a scale from the width or a block's index. Adjust the weights to cancel its change."""
    old, new = model.anatomy, pruned.anatomy
    for place, layer in enumerate(kept.layers):
        if (factor := old.query_scale(layer) / new.query_scale(place)) != 1:
            queries, rows = new.linears(place)[0][0], new.n_heads * new.d_head
            matrix(queries)[:rows] *= factor
            queries.bias[:rows] *= factor
    if old.spec.scales_embedding and new.d_model != old.d_model:
        pruned.hf.get_input_embeddings().weight *= (old.d_model / new.d_model) ** 0.5
        scale_norm(new, new.norms(None)[0], 1 / head_growth(model, pruned))


def head_growth(model: Model, pruned: Model) -> float:
    """The factor by which the output head grew when the embedding that it is tied to was rescaled."""
    tied = model.anatomy.spec.scales_embedding and is_tied(model)
    return float((model.d_model / pruned.d_model) ** 0.5) if tied else 1.0


@torch.no_grad()
def scale_norm(anatomy: Anatomy, norm: nn.Module, factor: Tensor | float) -> None:
    """Multiply a norm's output."""
    for name, weight in norm.named_parameters():
        offset = anatomy.spec.norm_offset if name == "weight" else 0
        weight.copy_((weight.float() + offset) * factor - offset)
