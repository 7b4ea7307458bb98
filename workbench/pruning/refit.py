"""After a cut, least squares brings each layer back toward the original, in the order in which the model runs.

Each map is fitted on the inputs that the pruned model really gives it. A map that writes to the residual stream is
fitted to the stream's whole error, so it also makes up for what earlier layers, and removed ones, have lost.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import torch
from accelerate.utils import align_module_device
from torch import Tensor, nn

from workbench.core.anatomy import matrix
from workbench.core.onednn import cross_products
from workbench.core.precision import in_float64, without_autocast
from workbench.core.sites import (
    ATTN_IN,
    ATTN_PROJ,
    DOWN_PROJ,
    FINAL_NORM,
    MLP_IN,
    QKV,
    UP,
    find_site,
    norm_kinds,
    site_name,
)
from workbench.core.structure import HEADS, NEURONS, RESID_MID, RESID_POST
from workbench.core.tensors import check_finite
from workbench.core.tokens import Tokens
from workbench.core.workers import broadcast
from workbench.loading.model import Model
from workbench.loading.weights import is_tied
from workbench.measure.windows import count_tokens
from workbench.pruning.layerwise import ResidualStreams, disk_store, relative, unpadded
from workbench.pruning.second_order import PRIOR, add_damping, best_prior, correction
from workbench.pruning.shapes import Shape
from workbench.pruning.surgery import Kept, head_growth, kept_outputs, scale_norm
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress

_WHOLE = "final"  # the store's key for all channels of the original's final state
_HEAD_PRIOR = 0.01  # it is small, because the ridge scales with the inputs' energy, most of which may be constant


class Stage(NamedTuple):
    """Modules that are fitted together, named by the kinds of their sites."""

    source: str | None  # what the linear maps read; None for a norm
    goals: dict[str, str]  # maps each module's output to the site where it should match the original model


def tokens_needed(shape: Shape, d_head: int) -> int:
    """A refit needs a token for each input of the widest map. With fewer, it has more unknowns than equations."""
    return max(shape.mlp, shape.channels, shape.heads * d_head)


def check_enough(windows: list[Tokens], needed: int, otherwise: str = "pass refit=False") -> None:
    if count_tokens(windows) < needed:
        raise WorkbenchError(
            f"Too little calibration text: {count_tokens(windows):,} tokens, and a refit needs at least {needed:,}; "
            f"ten times that is better. Give more text or none, allow more calibration_tokens, or {otherwise}."
        )


def refit_in_place(model: Model, kept: Kept, pruned: Model, windows: list[Tokens]) -> None:
    # In a careful fit, errors count relative to the stream, and each ridge is chosen on text that was set aside.
    # After heads are cut, only the plain error keeps the first token's huge stream, on which attention rests.
    careful = pruned.n_heads == model.n_heads
    with disk_store() as store, progress("Refitting", pruned.n_layers, "layer") as bar:
        dense = ResidualStreams(model, windows, store, "dense")
        streams = ResidualStreams(pruned, windows, store, "pruned")
        for place, (layer, until) in enumerate(pairwise([*kept.layers, model.n_layers])):
            stages, columns = _stages(model, streams), kept_outputs(model.anatomy, kept, place)
            # The block's output should match the stream that enters the next layer that stays.
            kinds = [kind for stage in stages for kind in stage.goals.values()]
            goals = {kind: site_name(until - 1 if kind == RESID_POST else layer, kind) for kind in kinds}
            for number, (batch, found) in enumerate(dense.read(goals.values(), advance=until)):
                for kind, site in goals.items():
                    goal = unpadded(batch, found[site])[:, columns.get(kind, kept.channels)]
                    if kind == FINAL_NORM:
                        store.put(f"{_WHOLE}-{number}", unpadded(batch, found[site]))
                        goal /= head_growth(model, pruned)
                    if kind == QKV[0]:  # the cut scaled the queries, if attention's scale depends on depth
                        goal *= model.anatomy.query_scale(layer) / pruned.anatomy.query_scale(place)
                    store.put(f"{kind}-{number}", goal)
            for stage in stages:
                if stage.source:
                    _fit_linears(streams, stage, careful)
                else:
                    _fit_norm(streams, stage)
            streams.step()
            bar.update()
        if FINAL_NORM in goals and not (is_tied(model) or model.anatomy.projections):
            _fit_head(model, kept, streams)


def _stages(model: Model, streams: ResidualStreams) -> list[Stage]:
    """The stages to fit in the current layer, in running order. Attention is skipped if only neurons were pruned."""
    anatomy = streams.model.anatomy
    narrower = anatomy.d_model < model.d_model
    stages = [Stage(NEURONS, {DOWN_PROJ: RESID_POST if anatomy.additive else DOWN_PROJ})]
    if narrower or anatomy.n_heads < model.n_heads:
        stages.append(Stage(HEADS, {ATTN_PROJ: RESID_MID if anatomy.additive and not anatomy.parallel else ATTN_PROJ}))
    if narrower:
        ups = UP[: 1 + anatomy.spec.gated]
        stages += [Stage(ATTN_IN, {kind: kind for kind in QKV}), Stage(MLP_IN, {kind: kind for kind in ups})]
        for kind in norm_kinds(anatomy, streams.layer):
            if list(find_site(streams.model, streams.site(kind)).module.parameters()):
                stages.append(Stage(None, {kind: kind}))
    by_output = {streams.site(next(iter(stage.goals))): stage for stage in stages}
    _, in_running_order = next(streams.read(by_output))
    return [by_output[site] for site in in_running_order]


@torch.no_grad()
def _fit_linears(streams: ResidualStreams, stage: Stage, careful: bool) -> None:
    assert stage.source is not None
    outputs = [find_site(streams.model, streams.site(kind)) for kind in stage.goals]
    linears: list[Any] = [site.module for site in outputs]
    source, goals = streams.site(stage.source), {kind: streams.site(kind) for kind in stage.goals.values()}
    # The maps that read a norm's output are at the right scale already.
    stream = [streams.site(RESID_POST)] if careful and stage.source in (NEURONS, HEADS) else []
    grams: list[Any] = [0] * (1 + careful)
    crosses: list[Any] = [0] * (1 + careful)
    for number, (batch, found) in enumerate(streams.read([source, *goals.values(), *stream])):
        inputs = unpadded(batch, found[source])
        if linears[0].bias is not None:
            inputs = nn.functional.pad(inputs, (0, 1), value=1.0)
        errors = [
            streams.store.get(f"{kind}-{number}", inputs.device) - unpadded(batch, found[site])
            for kind, site in goals.items()
        ]
        wanted, aside = torch.cat(errors, dim=1), streams.set_aside(batch).to(inputs.device)
        if stream:
            inputs, wanted = (relative(batch, each, found[stream[0]]) for each in (inputs, wanted))
        parts: list[Any] = [~aside, aside] if careful else [slice(None)]
        for index, chosen in enumerate(parts):
            if len(own := inputs[chosen]):
                grams[index] += cross_products(own, own)
                crosses[index] += cross_products(own, wanted[chosen])
    gram, cross = (_by_part(streams, sums) for sums in (grams, crosses))
    tokens = count_tokens(streams.windows)
    prior = PRIOR
    if careful:
        prior = float(broadcast(torch.tensor([best_prior(gram, cross, tokens * 3 // 4)])))
    change = correction(add_damping(gram.sum(0), tokens, prior), cross.sum(0))
    for site, linear, part in zip(outputs, linears, change.split([error.shape[1] for error in errors]), strict=True):
        weight, rows = matrix(linear), site.columns
        weight[rows] = (in_float64(weight[rows]) + part[:, : weight.shape[1]]).to(weight)
        if linear.bias is not None:
            linear.bias[rows] = (in_float64(linear.bias[rows]) + part[:, -1]).to(weight)


@torch.no_grad()
def _fit_head(model: Model, kept: Kept, streams: ResidualStreams) -> None:
    """Predict the original's final state from the channels that stay, and fold that map into the output head.

    Pythia's final state has a large constant part, which acts as a bias on the logits. No channel of it can just go.
    """
    gram: Any = 0
    cross: Any = 0
    for number, (batch, found) in enumerate(streams.read([FINAL_NORM])):
        inputs = unpadded(batch, found[FINAL_NORM])
        error = streams.store.get(f"{_WHOLE}-{number}", inputs.device)
        error[:, kept.channels] -= inputs
        gram, cross = gram + cross_products(inputs, inputs), cross + cross_products(inputs, error)
    gram, cross = (_by_part(streams, [sums])[0] for sums in (gram, cross))
    change = correction(add_damping(gram, count_tokens(streams.windows), _HEAD_PRIOR), cross).float()
    with align_module_device(model.anatomy.head), without_autocast(model.anatomy.head.weight.device):
        old, new = model.anatomy.head.weight, streams.model.anatomy.head.weight
        for rows, own in zip(old.split(4096), new.split(4096), strict=True):
            own.copy_(own.float() + (rows.float() @ change.to(rows.device)).to(own.device))


def _by_part(streams: ResidualStreams, sums: list[Any]) -> Tensor:
    """The sums over all workers, for each part of the text. A worker may have met none of a part."""
    zeros = torch.zeros_like(next(each for each in sums if isinstance(each, Tensor)))
    return check_finite(streams.partition.all_reduce(torch.stack([zeros + each for each in sums])))


def _fit_norm(streams: ResidualStreams, stage: Stage) -> None:
    """Fit one factor per channel of a norm's output, since removing channels changes the norm's denominator."""
    (kind,) = stage.goals
    site, sums = streams.site(kind), torch.zeros(())
    for number, (batch, found) in enumerate(streams.read([site])):
        actual = unpadded(batch, found[site])
        wanted = streams.store.get(f"{kind}-{number}", actual.device)
        sums = sums + torch.stack([(actual * wanted).sum(0), actual.square().sum(0)])
    sums = streams.partition.all_reduce(sums)
    factors = check_finite(torch.where(sums[1] > 0, sums[0] / sums[1], 1))
    scale_norm(streams.model.anatomy, find_site(streams.model, site).module, factors)
