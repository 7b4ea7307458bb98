"""Removing whole experts, ranked by REAP (Lasby et al., 2025).

An expert's importance is the mean, over the tokens that go to it, of its routing weight times the norm of its output.
"""

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from accelerate.utils import align_module_device
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.studies.pruning.calibration import Calibration, describe_calibration, token_limit
from workbench.studies.pruning.texts import count_tokens
from workbench.toolkit import (
    Batch,
    Kind,
    Result,
    Tokens,
    attach_report,
    build_model,
    check_choice,
    check_finite,
    check_stock_weights,
    iter_state,
    layers_with,
    model_class,
    project_by_expert,
    read_sites,
    runner,
    site_name,
    take,
)

# What configs call the number of a layer's experts, and the number that each token uses.
_COUNT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_PER_TOKEN_KEYS = ("num_experts_per_tok", "num_experts_per_token", "moe_k", "moe_topk", "top_k_experts")


@dataclass(frozen=True, eq=False, repr=False)
class ExpertPruning(Result):
    """What `wb.prune(experts=...)` did. It is the new model's `report`.

    Attributes:
        layers: The layers that have experts.
        scores: [one of those layers, expert], the importance.
        kept: For each of those layers, the original numbers of the remaining experts.
    """

    layers: list[int]
    scores: np.ndarray
    kept: list[list[int]]
    parameters_before: int
    parameters_after: int
    importance: str
    calibration_tokens: int
    own_text: bool  # whether the model sampled the calibration text
    seed: int

    def to_frame(self) -> pd.DataFrame:
        rows = []
        for layer, scores, kept in zip(self.layers, self.scores, self.kept, strict=True):
            for expert, score in enumerate(scores):
                rows.append((layer, expert, score, expert in kept))
        return pd.DataFrame(rows, columns=["layer", "expert", "importance", "kept"])

    def __repr__(self) -> str:
        fewer = 1 - self.parameters_after / self.parameters_before
        return (
            f"Pruned from {self.parameters_before:,} to {self.parameters_after:,} parameters ({fewer:.1%} fewer), "
            f"by {self.importance} importance, seed {self.seed}. Each layer of experts keeps {len(self.kept[0])} of "
            f"{self.scores.shape[1]}.\n{describe_calibration(self.calibration_tokens, self.own_text)}"
        )


class _ExpertAxis(NamedTuple):
    """Where a tensor has an entry for each expert."""

    place: int  # of its layer, among those that have experts
    axis: int


def prune_experts(
    model: Model, share: float, importance: str, source: Calibration, calibration_tokens: int | None
) -> Model:
    """A new model without a share of each layer's experts."""
    check_stock_weights(model, any_family=True)
    check_choice("With experts, importance", importance, ("activation", "random"))
    layers = layers_with(model, Kind.EXPERTS)
    n_experts = model.layers[layers[0]].experts
    n_groups = _count_groups(model)
    n_kept = _count_kept(model, n_experts, n_groups, share)
    config = _resized_config(model, n_experts, n_kept)
    expert_axes = _find_expert_axes(model, config, layers, n_experts, n_kept)

    windows: list[Tokens] = []
    if importance == "random":
        scores = torch.rand(len(layers), n_experts, generator=torch.Generator().manual_seed(source.seed))
    else:
        windows = take(source.windows(), token_limit(calibration_tokens))
        scores = _reap_scores(model, layers, windows)
    kept = _best_of_each_group(scores, n_groups, n_kept)

    def cut_weights() -> Iterator[tuple[str, Tensor]]:
        for name, weight in iter_state(model):
            if name in expert_axes:
                place, axis = expert_axes[name]
                weight = weight.index_select(axis, kept[place].to(weight.device))
            yield name, weight

    pruned = build_model(model, config, cut_weights(), model.hf.dtype)
    report = ExpertPruning(
        layers=layers,
        scores=scores.numpy(),
        kept=kept.tolist(),
        parameters_before=model.n_parameters,
        parameters_after=pruned.n_parameters,
        importance=importance,
        calibration_tokens=count_tokens(windows),
        own_text=not source.domains,
        seed=source.seed,
    )
    return attach_report(pruned, model, "pruned", report, source.sketch() if windows else None)


def _count_groups(model: Model) -> int:
    """Some routers first choose among equal groups of experts, which must stay equal."""
    config = model.hf.config.get_text_config()
    return int(getattr(config, "n_group", None) or getattr(config, "num_expert_group", None) or 1)


def _count_kept(model: Model, n_experts: int, n_groups: int, share: float) -> int:
    """How many experts stay in a layer. It is an error if none would go, or the router would lack some."""
    config = model.hf.config.get_text_config()
    n_kept = n_groups * round(n_experts * (1 - share) / n_groups)
    per_token = max(np.max(getattr(config, key, None) or 1) for key in _PER_TOKEN_KEYS)
    groups_per_token = getattr(config, "topk_group", None) or n_groups
    fewest_per_group = math.ceil(per_token / groups_per_token)
    if hasattr(config, "topk_group"):  # such a router rates each group by its best two experts
        fewest_per_group = max(fewest_per_group, 2)
    fewest = n_groups * fewest_per_group
    if not fewest <= n_kept < n_experts:
        raise WorkbenchError(
            f"experts={share} would leave {n_kept} of {n_experts} experts, and each token uses {per_token}. "
            f"Give a share from {n_groups / n_experts:.3g} to {1 - fewest / n_experts:.3g}."
        )
    return n_kept


def _resized_config(model: Model, n_experts: int, n_kept: int) -> Any:
    config = copy.deepcopy(model.hf.config)
    text_config = config.get_text_config()
    keys = [key for key in _COUNT_KEYS if getattr(text_config, key, None) == n_experts]
    if not keys:
        raise _cannot_cut(model, "its config has no single number of experts")
    for key in keys:
        setattr(text_config, key, n_kept)
    return config


def _find_expert_axes(
    model: Model, config: Any, layers: list[int], n_experts: int, n_kept: int
) -> dict[str, _ExpertAxis]:
    """By name, the tensors that the new config makes smaller."""
    with torch.device("meta"):
        new_state = model_class(config).from_config(copy.deepcopy(config), trust_remote_code=False).state_dict()
    for layer in layers:
        router_state = _module_at(model, layer, Kind.ROUTER).state_dict()
        if not all(tensor.is_floating_point() for tensor in router_state.values()):
            raise _cannot_cut(model, "its routers look experts up in a table")

    prefixes = [model.structure.blocks[layer] + "." for layer in layers]
    expert_axes = {}
    for name, tensor in model.hf.state_dict().items():
        sizes = list(zip(tensor.shape, new_state[name].shape, strict=True))
        changed = [axis for axis, (before, after) in enumerate(sizes) if before != after]
        if not changed:
            continue
        places = [place for place, prefix in enumerate(prefixes) if name.startswith(prefix)]
        if not places or len(changed) > 1 or sizes[changed[0]] != (n_experts, n_kept):
            raise _cannot_cut(model, f"{name} does not have one entry for each expert")
        expert_axes[name] = _ExpertAxis(places[0], changed[0])
    return expert_axes


def _cannot_cut(model: Model, reason: str) -> WorkbenchError:
    return WorkbenchError(f"Experts cannot be cut out of {model.name}: {reason}. wb.ablate can still silence them.")


def _module_at(model: Model, layer: int, kind: str) -> Any:
    return model.hf.get_submodule(model.structure.sites[layer][kind].path)


def _reap_scores(model: Model, layers: list[int], windows: list[Tokens]) -> Tensor:
    """[one of `layers`, expert]."""
    n_experts = model.layers[layers[0]].experts
    sites = []
    for layer in layers:
        sites += [site_name(layer, Kind.EXPERTS), site_name(layer, Kind.NEURONS)]

    def batch_sums(batch: Batch) -> tuple[Tensor, Tensor]:
        activations = read_sites(model, batch, sites)
        nodes = torch.cat(batch.nodes)  # with the first tokens, on which a few experts build attention's sink
        saliencies = torch.zeros(len(layers), n_experts, dtype=torch.float64)
        tokens = torch.zeros_like(saliencies)
        for place, layer in enumerate(layers):
            routing = activations[site_name(layer, Kind.EXPERTS)].flatten(0, 1)  # [node, expert]
            neurons = activations[site_name(layer, Kind.NEURONS)].flatten(0, 1).unflatten(1, (n_experts, -1))
            # A visit is a token at one of its experts. They are sorted by expert.
            visit_experts, visit_tokens = (routing[nodes] != 0).cpu().T.nonzero(as_tuple=True)
            visits = (nodes[visit_tokens], visit_experts)
            counts = visit_experts.bincount(minlength=n_experts)
            experts = _module_at(model, layer, Kind.NEURONS)
            with torch.no_grad(), align_module_device(experts):
                outputs = project_by_expert(experts, "down_proj", neurons[visits], counts.tolist())
            visit_saliencies = outputs.float().norm(dim=1) * routing[visits].abs()
            saliencies[place].index_add_(0, visit_experts, visit_saliencies.cpu().double())
            tokens[place] = counts
        return saliencies, tokens

    saliencies, tokens = runner.total(model, windows, batch_sums, cache=0, label="Ranking experts")
    return check_finite(saliencies) / tokens.clamp(min=1)


def _best_of_each_group(scores: Tensor, n_groups: int, n_kept: int) -> Tensor:
    """[layer, n_kept]: the experts that stay, in their order, equally many from each group."""
    n_layers, n_experts = scores.shape
    order = scores.view(n_layers, n_groups, -1).argsort(dim=2, descending=True, stable=True)
    group_starts = torch.arange(0, n_experts, n_experts // n_groups)
    best = order[..., : n_kept // n_groups] + group_starts[:, None]
    return best.flatten(1).sort().values
