"""Removing whole experts, ranked by REAP (Lasby et al., 2025).

An expert's importance is the mean, over the tokens that go to it, of its routing weight times the norm of its output.
"""

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench.causal.activations import iter_activations
from workbench.core.attention_rules import text_config
from workbench.core.experts import project
from workbench.core.sites import find_site, layers_with, site_name
from workbench.core.structure import EXPERTS, NEURONS, ROUTER
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.core.workers import Partition, broadcast, check_same_inputs
from workbench.loading.hub import model_class
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, build_model, check_stock_weights, iter_state
from workbench.measure.windows import count_tokens, take
from workbench.pruning.calibration import Calibration, describe_calibration
from workbench.support.errors import WorkbenchError, check_choice
from workbench.support.results import Result

_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")  # what configs call it
_CHOSEN = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")


@dataclass(frozen=True, eq=False, repr=False)
class ExpertPruning(Result):
    """What `wb.prune(experts=...)` did. It is the new model's `report`."""

    layers: list[int]  # those that have experts
    scores: np.ndarray  # [one of `layers`, expert], the importance
    kept: list[list[int]]  # for each of `layers`, the original numbers of the experts that stay
    parameters_before: int
    parameters_after: int
    importance: str
    calibration_tokens: int
    own_text: bool
    seed: int

    def to_frame(self) -> pd.DataFrame:
        rows = [
            (layer, expert, score, expert in kept)
            for layer, scores, kept in zip(self.layers, self.scores, self.kept, strict=True)
            for expert, score in enumerate(scores)
        ]
        return pd.DataFrame(rows, columns=["layer", "expert", "importance", "kept"])

    def __repr__(self) -> str:
        fewer = 1 - self.parameters_after / self.parameters_before
        return (
            f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters ({fewer:.1%} fewer), "
            f"by {self.importance} importance, seed {self.seed}. Each layer of experts keeps {len(self.kept[0])} of "
            f"{self.scores.shape[1]}.\n{describe_calibration(self.calibration_tokens, self.own_text)}"
        )


def prune_experts(model: Model, share: float, importance: str, origin: Calibration, tokens: int | None) -> Model:
    check_stock_weights(model, any_family=True)
    check_choice("With experts, importance", importance, ("activation", "random"))
    layers = layers_with(model, EXPERTS)
    count, groups = model.layers[layers[0]].experts, _groups(model)
    config = _resized(model, count, groups, share)
    stay = next(getattr(text_config(config), key) for key in _COUNTS if hasattr(text_config(config), key))
    axes = _expert_axes(model, config, layers, count, stay)
    windows: list[Tokens] = []
    if importance == "random":
        scores = torch.rand(len(layers), count, generator=torch.Generator().manual_seed(origin.seed))
    elif windows := take(origin.windows(), origin.limit(tokens, 0)):
        check_same_inputs(model, windows, share)
        scores = broadcast(_saliency(model, layers, windows))
    else:
        raise WorkbenchError("Too little calibration text. Give more, or leave it out and the model writes its own.")
    best = scores.view(len(layers), groups, -1).argsort(dim=2, descending=True, stable=True)[..., : stay // groups]
    kept = (best + torch.arange(0, count, count // groups)[:, None]).flatten(1).sort().values

    def cut(weights: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        for name, weight in weights:
            row, axis = axes.get(name, (None, 0))
            yield name, weight if row is None else weight.index_select(axis, kept[row].to(weight.device))

    pruned = build_model(model, config, cut(iter_state(model)), model.hf.dtype)
    report = ExpertPruning(
        layers=layers,
        scores=scores.numpy(),
        kept=kept.tolist(),
        parameters_before=model.n_parameters,
        parameters_after=pruned.n_parameters,
        importance=importance,
        calibration_tokens=count_tokens(windows),
        own_text=not origin.domains,
        seed=origin.seed,
    )
    return attach_report(pruned, model, "pruned", report, origin.sketch() if windows else None)


def _groups(model: Model) -> int:
    """Some routers first choose among equal groups of experts, which must stay equal."""
    config = text_config(model.hf.config)
    return int(getattr(config, "n_group", None) or getattr(config, "num_expert_group", None) or 1)


def _resized(model: Model, count: int, groups: int, share: float) -> Any:
    config = copy.deepcopy(model.hf.config)
    own, stay = text_config(config), groups * round(count * (1 - share) / groups)
    chosen = max(np.max(getattr(own, key, None) or 1) for key in _CHOSEN)
    open_groups = getattr(own, "topk_group", None) or groups
    # A router that chooses among groups rates each by its best two experts.
    fewest = groups * max(-(-chosen // open_groups), 2 if hasattr(own, "topk_group") else 1)
    if not fewest <= stay < count:
        raise WorkbenchError(
            f"experts={share} would leave {stay} of {count} experts, and each token uses {chosen}. "
            f"Give a share from {groups / count:.3g} to {1 - fewest / count:.3g}."
        )
    keys = [key for key in _COUNTS if getattr(own, key, None) == count]
    if not keys:
        raise _cannot(model, "its config has no single number of experts")
    for key in keys:
        setattr(own, key, stay)
    return config


def _expert_axes(model: Model, config: Any, layers: list[int], count: int, stay: int) -> dict[str, tuple[int, int]]:
    """For each tensor that the new config makes smaller, its place in `layers` and the axis that runs over experts."""
    with torch.device("meta"):
        new = model_class(config).from_config(copy.deepcopy(config), trust_remote_code=False).state_dict()
    prefixes, axes = [model.structure.blocks[layer] + "." for layer in layers], {}
    for layer in layers:
        router = find_site(model, site_name(layer, ROUTER)).module
        if not all(each.is_floating_point() for each in router.state_dict().values()):
            raise _cannot(model, "its routers look experts up in a table")
    for name, weight in model.hf.state_dict().items():
        sizes = list(zip(weight.shape, new[name].shape, strict=True))
        if changed := [axis for axis, (before, after) in enumerate(sizes) if before != after]:
            rows = [row for row, prefix in enumerate(prefixes) if name.startswith(prefix)]
            if not rows or [sizes[axis] for axis in changed] != [(count, stay)]:
                raise _cannot(model, f"{name} does not have one entry for each expert")
            axes[name] = rows[0], changed[0]
    return axes


def _cannot(model: Model, reason: str) -> WorkbenchError:
    return WorkbenchError(f"Experts cannot be cut out of {model.name}: {reason}. wb.ablate can still silence them.")


def _saliency(model: Model, layers: list[int], windows: list[Tokens]) -> Tensor:
    partition = Partition(len(windows))
    sums = torch.zeros(2, len(layers), model.layers[layers[0]].experts, dtype=torch.float64)  # saliencies, and tokens
    names = [site_name(layer, kind) for layer in layers for kind in (EXPERTS, NEURONS)]
    for batch, seen in iter_activations(model, partition.of(windows), names, label="Ranking experts"):
        nodes = torch.cat(batch.nodes)  # with the first tokens, on which a few experts build attention's sink
        for row, layer in enumerate(layers):
            weights, site = seen[site_name(layer, EXPERTS)], site_name(layer, NEURONS)
            which, places = (weights[nodes] != 0).cpu().T.nonzero(as_tuple=True)
            experts, sizes = find_site(model, site).module, which.bincount(minlength=weights.shape[1])
            inner = seen[site].unflatten(1, (len(sizes), -1))[nodes[places], which]
            with torch.no_grad(), align_module_device(experts):
                norms = project(experts, "down_proj", inner, sizes.tolist()).float().norm(dim=1)
            sums[0, row].index_add_(0, which, (norms * weights[nodes[places], which].abs()).cpu().double())
            sums[1, row] += sizes
    total, tokens = check_finite(partition.all_reduce(sums))
    return total / tokens.clamp(min=1)
