"""Cutting rows and columns out of a model's tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from workbench import Model
from workbench.studies.pruning.shapes import Shape
from workbench.toolkit import Anatomy, Kind, build_model, is_tied, iter_weights, matrix


@dataclass(frozen=True)
class Kept:
    """The kept units, by their indexes in the original model. Neurons and heads are listed for each kept layer."""

    layers: list[int]
    channels: list[int]
    neurons: list[list[int]]
    heads: list[list[int]]


class _Cut(NamedTuple):
    """What stays of a module's [row, column] weight. None is all. A linear map's rows are its outputs."""

    rows: Tensor | None = None
    columns: Tensor | None = None

    def by_axis(self, module: nn.Module, weight: Tensor) -> list[Tensor | None]:
        """The indexes to keep along each axis of one of the module's weights."""
        if weight.ndim == 1:
            return [self.rows]
        if isinstance(module, nn.Linear | nn.Embedding):
            return [self.rows, self.columns]
        return [self.columns, self.rows]  # GPT-2 stores its matrices transposed


def cut_out(model: Model, kept: Kept) -> Model:
    """A new, smaller model with only what is kept."""
    anatomy = Anatomy(model.hf)
    cuts = _plan_cuts(anatomy, kept)
    new_paths = _new_paths(model, kept)

    def cut_weights() -> Iterator[tuple[str, Tensor]]:
        for name, module, weight in iter_weights(model):
            if module not in new_paths:
                continue
            for axis, indexes in enumerate(cuts.get(module, _Cut()).by_axis(module, weight)):
                if indexes is not None:
                    weight = weight.index_select(axis, indexes.to(weight.device))
            yield f"{new_paths[module]}.{name.rpartition('.')[2]}", weight

    config = anatomy.resized(
        kept.layers,
        heads=len(kept.heads[0]),
        kv_heads=len(_kv_heads_of(anatomy, kept.heads[0])),
        width=len(kept.channels),
        d_mlp=len(kept.neurons[0]),
    )
    pruned = build_model(model, config, cut_weights(), model.hf.dtype)
    _undo_rescaling(model, kept, pruned)
    return pruned


def count_parameters(model: Model, shape: Shape) -> int:
    """How many parameters the model would have in another shape. One block is cut, and stands for them all."""
    anatomy = Anatomy(model.hf)
    group_size = anatomy.n_heads // anatomy.n_kv_heads
    heads: list[int] = []
    for group in range(shape.kv_heads):
        heads += range(group * group_size, group * group_size + shape.heads // shape.kv_heads)
    kept = Kept(layers=[0], channels=list(range(shape.channels)), neurons=[list(range(shape.mlp))], heads=[heads])
    cuts = _plan_cuts(anatomy, kept)
    in_block = set(anatomy.blocks[0].modules())

    count = 0
    for module in _new_paths(model, kept):
        if module is anatomy.head and is_tied(model):
            continue
        for weight in module.parameters(recurse=False):
            size = shape.layers if module in in_block else 1
            for length, indexes in zip(weight.shape, cuts.get(module, _Cut()).by_axis(module, weight), strict=True):
                size *= length if indexes is None else len(indexes)
            count += size
    return count


def _plan_cuts(anatomy: Anatomy, kept: Kept) -> dict[nn.Module, _Cut]:
    """What each of the original's modules keeps."""
    channels = torch.tensor(kept.channels)
    cuts: dict[nn.Module, _Cut] = dict.fromkeys(anatomy.norms(None), _Cut(rows=channels))
    embeddings = [module for module in anatomy.base.children() if isinstance(module, nn.Embedding)]
    if anatomy.projections:  # token embeddings and the head keep their own width
        project_in, project_out = anatomy.projections
        cuts[project_in] = _Cut(rows=channels)
        cuts[project_out] = _Cut(columns=channels)
        for embedding in embeddings:
            if embedding.embedding_dim == anatomy.d_model:
                cuts[embedding] = _Cut(columns=channels)
    else:
        cuts |= dict.fromkeys([*embeddings, anatomy.head], _Cut(columns=channels))
    for place in range(len(kept.layers)):
        cuts |= _block_cuts(anatomy, kept, place)
    return cuts


def _block_cuts(anatomy: Anatomy, kept: Kept, place: int) -> dict[nn.Module, _Cut]:
    """The same for the block at a place in `kept.layers`."""
    layer = kept.layers[place]
    channels = torch.tensor(kept.channels)
    sites = anatomy.weight_sites(layer)
    outputs = kept_outputs(anatomy, kept, place)
    cuts: dict[nn.Module, _Cut] = dict.fromkeys(anatomy.norms(layer), _Cut(rows=channels))
    cuts[anatomy.module(sites[Kind.ATTN_PROJ])] = _Cut(rows=channels, columns=outputs[Kind.QKV[0]])
    cuts[anatomy.module(sites[Kind.DOWN_PROJ])] = _Cut(rows=channels, columns=outputs[Kind.UP[0]])

    kept_rows: dict[nn.Module, list[Tensor]] = {}  # a fused map has a part for each of its sites
    for kind, indexes in outputs.items():
        linear = anatomy.module(sites[kind])
        site_rows = torch.arange(len(matrix(linear)))[sites[kind].columns]
        kept_rows.setdefault(linear, []).append(site_rows[indexes])
    for linear, parts in kept_rows.items():
        if anatomy.spec.qkv_by_head and linear is anatomy.module(sites[Kind.QKV[0]]):
            rows = torch.cat([part.view(-1, anatomy.d_head) for part in parts], dim=1).flatten()
        else:
            rows = torch.cat(parts)
        cuts[linear] = _Cut(rows=rows, columns=channels)
    return cuts


def kept_outputs(anatomy: Anatomy, kept: Kept, place: int) -> dict[str, Tensor]:
    """The kept outputs of one layer's query, key, value and up projections, by kind of site."""
    queries = _head_dimensions(kept.heads[place], anatomy.d_head)
    keys = _head_dimensions(_kv_heads_of(anatomy, kept.heads[place]), anatomy.d_head)
    outputs = dict(zip(Kind.QKV, (queries, keys, keys), strict=True))
    for kind in up_kinds(anatomy):
        outputs[kind] = torch.tensor(kept.neurons[place])
    return outputs


def up_kinds(anatomy: Anatomy) -> list[str]:
    """The sites at which the MLP's first maps end. Only a gated MLP has two."""
    return list(Kind.UP) if anatomy.spec.gated else [Kind.UP[0]]


def _head_dimensions(heads: list[int], d_head: int) -> Tensor:
    return (torch.tensor(heads)[:, None] * d_head + torch.arange(d_head)).flatten()


def _kv_heads_of(anatomy: Anatomy, heads: list[int]) -> list[int]:
    """The key-value heads that some query heads use, each once."""
    return list(dict.fromkeys(head * anatomy.n_kv_heads // anatomy.n_heads for head in heads))


def _new_paths(model: Model, kept: Kept) -> dict[nn.Module, str]:
    """The new path of each module that stays."""
    anatomy = Anatomy(model.hf)
    in_blocks: set[nn.Module] = set()
    for block in anatomy.blocks:
        in_blocks.update(block.modules())
    paths = {module: path for path, module in model.hf.named_modules() if module not in in_blocks}
    for place, layer in enumerate(kept.layers):
        prefix = f"{anatomy.spec.base}.{anatomy.spec.blocks}.{place}"
        for path, module in anatomy.blocks[layer].named_modules(prefix=prefix):
            paths[module] = path
    return paths


@torch.no_grad()
def _undo_rescaling(model: Model, kept: Kept, pruned: Model) -> None:
    """Some families derive a scale from the width or a block's index. Adjust the weights to cancel its change."""
    old, new = Anatomy(model.hf), Anatomy(pruned.hf)
    for place, layer in enumerate(kept.layers):
        factor = old.query_scale(layer) / new.query_scale(place)
        if factor != 1:
            queries = new.weight_sites(place)[Kind.QKV[0]]
            linear = new.module(queries)
            matrix(linear)[queries.columns] *= factor
            linear.bias[queries.columns] *= factor
    if old.spec.scales_embedding and new.d_model != old.d_model:
        pruned.hf.get_input_embeddings().weight *= (old.d_model / new.d_model) ** 0.5
        scale_norm(new, new.norms(None)[0], 1 / head_growth(model, pruned))


def head_growth(model: Model, pruned: Model) -> float:
    """The factor by which the output head grew when the embedding that it is tied to was rescaled."""
    if Anatomy(model.hf).spec.scales_embedding and is_tied(model):
        return float((model.d_model / pruned.d_model) ** 0.5)
    return 1.0


@torch.no_grad()
def scale_norm(anatomy: Anatomy, norm: nn.Module, factor: Tensor | float) -> None:
    """Multiply a norm's output."""
    for name, weight in norm.named_parameters():
        offset = anatomy.spec.norm_offset if name == "weight" else 0
        weight.copy_((weight.float() + offset) * factor - offset)
