"""Where two models' weights differ, and which tokens the change reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import zip_longest

import torch
from torch import Tensor

from workbench import Model
from workbench.studies.diffs.pair import Pair
from workbench.toolkit import block_linears, cross_products, iter_weights

_AT_A_TIME = 4096  # rows of a weight


@dataclass(frozen=True)
class WeightChange:
    name: str
    layer: int | None  # None outside the blocks
    change: float  # ‖after − before‖ / ‖before‖
    share: float  # of the entries that differ at all


@dataclass(frozen=True)
class Weights:
    changes: list[WeightChange]
    left_out: list[str]  # the weights that only one model has, or that differ in shape
    tokens: list[int]  # that the change reads, the most first


def compare_weights(pair: Pair, n_tokens: int) -> Weights:
    """Training moves a matrix along the inputs that it saw, so the change in the first matrices that read the stream
    is largest on the embeddings of the tokens that mattered. A trigger is among them even if it was not in the loss.
    """
    model = pair.after
    readers, embedding_name = _stream_readers(model), _embedding_name(model)
    changes = []
    read_by: dict[tuple[int | None, str | None], list[Tensor]] = {}  # by layer and norm, [output, d_model] changes
    rankings = []
    for name, old, new in _paired_weights(pair):
        layer = _layer_of(model, name)
        moved, size, n_changed = _measure(old, new)
        changes.append(WeightChange(name, layer, float(moved.norm() / size.clamp(min=1e-12)), n_changed / old.numel()))
        if n_changed and name == embedding_name:
            rankings.append(moved)
        if n_changed and name in readers and all(layer == first for first, _ in read_by):
            norm, is_transposed = readers[name]
            delta = new.float() - old.to(new.device).float()
            read_by.setdefault((layer, norm), []).append(delta.T if is_transposed else delta)
    for (_, norm), deltas in read_by.items():
        rankings.append(_reading(model, norm, torch.cat(deltas)))

    names = {name for one in (pair.before, pair.after) for name, _ in one.hf.named_parameters()}
    left_out = sorted(names - {change.name for change in changes})
    tops = [ranking.topk(min(n_tokens, len(ranking))).indices.tolist() for ranking in rankings]
    in_turn = [token for rank in zip_longest(*tops) for token in rank if token is not None]
    return Weights(changes, left_out, list(dict.fromkeys(in_turn))[:n_tokens])


def _paired_weights(pair: Pair) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The weights that both models have, one at a time. A table of tokens is cut to those that both know."""
    old_names = {name for name, _ in pair.before.hf.named_parameters()}
    old_weights = iter_weights(pair.before)
    waiting: dict[str, Tensor] = {}
    tables = (pair.after.hf.get_input_embeddings(), pair.after.hf.get_output_embeddings())
    for name, module, new in iter_weights(pair.after):
        if name not in old_names:
            continue
        while name not in waiting:
            old_name, _, old = next(old_weights)
            waiting[old_name] = old
        old = waiting.pop(name)
        if module in tables:
            if not pair.shares_tokens:
                continue
            n_shared = min(len(old), len(new))
            old, new = old[:n_shared], new[:n_shared]
        if old.shape == new.shape and old.numel() and old.is_floating_point() and new.is_floating_point():
            yield name, old, new


def _measure(old: Tensor, new: Tensor) -> tuple[Tensor, Tensor, int]:
    """How far each row moved, the old weight's norm, and how many entries differ.

    It takes some rows at a time, so that no large weight is copied whole.
    """
    old, new = (weight.reshape(-1, weight.shape[-1] if weight.ndim else 1) for weight in (old, new))
    moved, sizes, n_changed = [], [], 0
    for old_rows, new_rows in zip(old.split(_AT_A_TIME), new.split(_AT_A_TIME), strict=True):
        old_rows, new_rows = old_rows.to(new_rows.device).float(), new_rows.float()
        moved.append((new_rows - old_rows).norm(dim=1).cpu())
        sizes.append(old_rows.norm(dim=1).cpu())
        n_changed += int((old_rows != new_rows).sum())
    return torch.cat(moved), torch.cat(sizes).norm(), n_changed


def _layer_of(model: Model, name: str) -> int | None:
    for layer, block in enumerate(model.structure.blocks):
        if name.startswith(f"{block}."):
            return layer
    return None


def _embedding_name(model: Model) -> str:
    embedding = model.hf.get_input_embeddings()
    return next(f"{path}.weight" for path, module in model.hf.named_modules() if module is embedding)


def _stream_readers(model: Model) -> dict[str, tuple[str | None, bool]]:
    """By name, the matrices that read the stream. Each has the norm before it, and whether it is stored transposed."""
    if not model.structure.blocks or model.structure.d_model != model.hf.get_input_embeddings().embedding_dim:
        return {}
    linears = block_linears(model)
    readers = {}
    for wiring in model.structure.wiring:
        for part in (wiring.attention, wiring.mlp):
            for path in linears.keys() & part.paths:
                readers[f"{path}.weight"] = (part.norm, not isinstance(linears[path], torch.nn.Linear))
    return readers


@torch.no_grad()
def _reading(model: Model, norm: str | None, delta: Tensor) -> Tensor:
    """[token]: the squared gain of an [output, d_model] change on each token's normalised and centred embedding."""

    def inputs(tokens: Tensor) -> Tensor:
        embedded = model.hf.get_input_embeddings()(tokens.to(model.device)[None])
        return (model.hf.get_submodule(norm)(embedded) if norm else embedded)[0].to(delta)

    tokens = torch.arange(min(len(model.tokenizer), model.encoder.vocabulary))
    centre = inputs(tokens[:: max(len(tokens) // _AT_A_TIME, 1)]).mean(0)
    gram = cross_products(delta, delta)
    gains = []
    for some in tokens.split(_AT_A_TIME):
        centred = inputs(some) - centre
        gains.append((((centred @ gram) * centred).sum(1) / centred.square().sum(1).clamp(min=1e-12)).cpu())
    return torch.cat(gains)
