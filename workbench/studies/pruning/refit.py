"""After a cut, least squares brings each layer back toward the original, in the order in which the model runs.

Each map is fitted on the inputs that the pruned model really gives it. A map that writes to the residual stream is
fitted to the stream's whole error, so it also makes up for what earlier layers, and removed ones, have lost.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from torch import Tensor

from workbench import Model
from workbench.studies.pruning.layerwise import (
    Activations,
    DiskStore,
    ResidualStreams,
    disk_store,
    relative_to_stream,
    unpadded,
)
from workbench.studies.pruning.second_order import NormalEquations, best_prior, correction, normal_equations
from workbench.studies.pruning.shapes import Shape
from workbench.studies.pruning.surgery import Kept, head_growth, kept_outputs, scale_norm, up_kinds
from workbench.studies.pruning.texts import count_tokens
from workbench.toolkit import (
    Anatomy,
    Batch,
    Kind,
    Tokens,
    check_finite,
    in_float64,
    is_tied,
    matrix,
    progress,
    read_sites,
    runner,
    site_name,
    take,
    without_autocast,
)

_WHOLE_FINAL_STATE = "final"  # the goal that holds all channels of the original's final state
_FIXED_PRIOR = 0.5  # where the ridge is not tuned
_HEAD_PRIOR = 0.01  # it is small, because the ridge scales with the inputs' energy, most of which may be constant
_HEAD_ROWS = 4096  # of the output head, corrected at a time


class _Stage(NamedTuple):
    """Modules that are fitted together, named by the kinds of their sites."""

    source: str | None  # what the linear maps read; None for a norm
    outputs: list[str]  # each module's output
    goals: list[str]  # for each module, where the pruned model should match the original


def tokens_needed(shape: Shape, d_head: int) -> int:
    """A refit needs a token for each input of the widest map. With fewer, it has more unknowns than equations."""
    return max(shape.mlp, shape.channels, shape.heads * d_head)


@torch.no_grad()
def refit_in_place(model: Model, kept: Kept, pruned: Model, windows: list[Tokens]) -> None:
    """Correct the weights of `pruned`, which is what is `kept` of `model`."""
    # After heads are cut, only the plain error keeps the first token's huge stream, on which attention rests.
    has_all_heads = pruned.n_heads == model.n_heads
    with disk_store() as store, progress("Refitting", pruned.n_layers, "layer") as bar:
        refit = _Refit(model, kept, pruned, windows, store)
        for next_kept_layer in [*kept.layers[1:], model.n_layers]:
            stages = refit.stages()
            refit.store_goals(stages, next_kept_layer)
            for stage in stages:
                if stage.source is None:
                    refit.fit_norm(stage.goals[0])
                else:
                    # The maps that read a norm's output are at the right scale already.
                    relative_errors = has_all_heads and stage.source in (Kind.NEURONS, Kind.HEADS)
                    refit.fit_linears(stage, relative_errors=relative_errors, tune_ridge=has_all_heads)
            refit.streams.advance()
            bar.update()

        final_norm_was_fitted = any(Kind.FINAL_NORM in stage.goals for stage in stages)
        if final_norm_was_fitted and not is_tied(model) and not refit.anatomy.projections:
            refit.fit_head()


class _Refit:
    """Both models on the same text, at the layer that is being fitted.

    A goal is an activation of the original, cut to the units that stay. Goals are stored window by window, since the
    two models' batches may differ.
    """

    def __init__(self, original: Model, kept: Kept, pruned: Model, windows: list[Tokens], store: DiskStore) -> None:
        self.original = original
        self.original_anatomy = Anatomy(original.hf)
        self.original_streams = ResidualStreams(original, windows, store)
        self.pruned = pruned
        self.anatomy = Anatomy(pruned.hf)
        self.streams = ResidualStreams(pruned, windows, store)
        self.kept = kept
        self.store = store
        self.n_tokens = count_tokens(windows)

    def stages(self) -> list[_Stage]:
        """The stages of the current layer, in running order. Attention is skipped if only neurons were pruned."""
        anatomy = self.anatomy
        is_narrower = anatomy.d_model < self.original.d_model
        mlp_goal = Kind.RESID_POST if anatomy.additive else Kind.DOWN_PROJ
        stages = [_Stage(Kind.NEURONS, [Kind.DOWN_PROJ], [mlp_goal])]
        if is_narrower or anatomy.n_heads < self.original.n_heads:
            attention_goal = Kind.RESID_MID if anatomy.additive and not anatomy.parallel else Kind.ATTN_PROJ
            stages.append(_Stage(Kind.HEADS, [Kind.ATTN_PROJ], [attention_goal]))
        if is_narrower:
            stages.append(_Stage(Kind.ATTN_IN, list(Kind.QKV), list(Kind.QKV)))
            stages.append(_Stage(Kind.MLP_IN, up_kinds(anatomy), up_kinds(anatomy)))
            for kind in anatomy.norm_kinds(self.streams.layer):
                if list(self._norm(kind).parameters()):
                    stages.append(_Stage(None, [kind], [kind]))

        # Families place their norms differently, so a pass of two tokens shows the order.
        by_site = {self.streams.site(stage.outputs[0]): stage for stage in stages}
        two_tokens = next(runner.plan(self.pruned, take(self.streams.windows[-1:], 2), share="none"))
        return [by_site[site] for site in read_sites(self.pruned, two_tokens, by_site)]

    def store_goals(self, stages: list[_Stage], next_kept_layer: int) -> None:
        """Run the original up to the next layer that stays. The block's output should match the stream there."""
        place = self.streams.layer
        layer = self.kept.layers[place]
        columns = kept_outputs(self.original_anatomy, self.kept, place)
        sites = {}
        for stage in stages:
            for kind in stage.goals:
                sites[kind] = site_name(next_kept_layer - 1 if kind == Kind.RESID_POST else layer, kind)

        def store_batch(batch: Batch, activations: Activations) -> int:
            for kind, site in sites.items():
                whole = unpadded(batch, activations[site])
                goal = whole[:, columns.get(kind, self.kept.channels)]
                if kind == Kind.FINAL_NORM:
                    self._put_goal(_WHOLE_FINAL_STATE, batch, whole)
                    goal /= head_growth(self.original, self.pruned)
                if kind == Kind.QKV[0]:  # the cut scaled the queries, if attention's scale depends on depth
                    goal *= self.original_anatomy.query_scale(layer) / self.anatomy.query_scale(place)
                self._put_goal(kind, batch, goal)
            return 0  # there is nothing to add up

        self.original_streams.total(sites.values(), store_batch, advance_to=next_kept_layer)

    def fit_linears(self, stage: _Stage, *, relative_errors: bool, tune_ridge: bool) -> None:
        """Correct the maps of a stage, which all read one input.

        `relative_errors` divides each token's error by the length of the stream. `tune_ridge` chooses the ridge that
        does best on a quarter of the windows, when the maps are fitted to the others.
        """
        assert stage.source is not None
        streams = self.streams
        weight_sites = self.anatomy.weight_sites(streams.layer)
        output_sites = [weight_sites[kind] for kind in stage.outputs]
        has_bias = self.anatomy.module(output_sites[0]).bias is not None
        source_site, stream_site = streams.site(stage.source), streams.site(Kind.RESID_POST)

        def batch_equations(batch: Batch, activations: Activations) -> list[NormalEquations]:
            inputs = unpadded(batch, activations[source_site])
            if has_bias:
                inputs = F.pad(inputs, (0, 1), value=1.0)
            by_goal = []
            for kind in stage.goals:
                actual = unpadded(batch, activations[streams.site(kind)])
                by_goal.append(self._get_goal(kind, batch, inputs.device) - actual)
            errors = torch.cat(by_goal, dim=1)
            if relative_errors:
                inputs = relative_to_stream(batch, inputs, activations[stream_site])
                errors = relative_to_stream(batch, errors, activations[stream_site])
            if not tune_ridge:
                return [normal_equations(inputs, errors)]
            aside = self._is_set_aside(batch).to(inputs.device)
            return [normal_equations(inputs[~aside], errors[~aside]), normal_equations(inputs[aside], errors[aside])]

        sites = [source_site, *(streams.site(kind) for kind in stage.goals)]
        if relative_errors:
            sites.append(stream_site)
        parts = [_checked(equations) for equations in streams.total(sites, batch_equations)]
        if tune_ridge:
            fitting, set_aside = parts
            prior = best_prior(fitting, set_aside, self.n_tokens * 3 // 4)
            all_text = NormalEquations(fitting.gram + set_aside.gram, fitting.cross + set_aside.cross)
            change = correction(all_text, self.n_tokens, prior)
        else:
            change = correction(parts[0], self.n_tokens, _FIXED_PRIOR)

        start = 0  # `change` is [output, input and bias], with the maps' outputs one after another
        for site in output_sites:
            linear, rows = self.anatomy.module(site), site.columns  # a fused map has several sites
            weight = matrix(linear)
            old_rows = in_float64(weight[rows])
            part = change[start : start + len(old_rows)]
            weight[rows] = (old_rows + part[:, : weight.shape[1]]).to(weight)
            if linear.bias is not None:
                linear.bias[rows] = (in_float64(linear.bias[rows]) + part[:, -1]).to(weight)
            start += len(old_rows)

    def fit_norm(self, kind: str) -> None:
        """Fit one factor per channel of a norm's output, since removing channels changes the norm's denominator."""
        site = self.streams.site(kind)

        def batch_sums(batch: Batch, activations: Activations) -> tuple[Tensor, Tensor]:
            actual = unpadded(batch, activations[site])
            goal = self._get_goal(kind, batch, actual.device)
            return (actual * goal).sum(0), actual.square().sum(0)

        products, squares = self.streams.total([site], batch_sums)
        factors = check_finite(torch.where(squares > 0, products / squares, 1))
        scale_norm(self.anatomy, self._norm(kind), factors)

    def fit_head(self) -> None:
        """Predict the original's final state from the channels that stay, and fold that map into the output head.

        Pythia's final state has a large constant part, which acts as a bias on the logits. No channel of it can go.
        """

        def batch_equations(batch: Batch, activations: Activations) -> NormalEquations:
            inputs = unpadded(batch, activations[Kind.FINAL_NORM])
            errors = self._get_goal(_WHOLE_FINAL_STATE, batch, inputs.device)
            errors[:, self.kept.channels] -= inputs
            return normal_equations(inputs, errors)

        equations = _checked(self.streams.total([Kind.FINAL_NORM], batch_equations))
        change = correction(equations, self.n_tokens, _HEAD_PRIOR).float()  # [old channel, new channel]
        old_head, new_head = self.original_anatomy.head, self.anatomy.head
        with align_module_device(old_head), without_autocast(old_head.weight.device):
            for old, new in zip(old_head.weight.split(_HEAD_ROWS), new_head.weight.split(_HEAD_ROWS), strict=True):
                added = old.float() @ change.to(old.device)
                new.copy_(new.float() + added.to(new.device))

    def _norm(self, kind: str) -> torch.nn.Module:
        if kind == Kind.FINAL_NORM:
            return self.anatomy.norms(None)[0]
        return self.anatomy.module(self.anatomy.weight_sites(self.streams.layer)[kind])

    def _is_set_aside(self, batch: Batch) -> Tensor:
        """[token]: whether its window is one of the quarter on which the ridge is tuned."""
        by_window = torch.tensor([row % 4 == 1 for row in batch.rows])
        return by_window.repeat_interleave(torch.tensor([len(nodes) for nodes in batch.nodes]))

    def _put_goal(self, kind: str, batch: Batch, goal: Tensor) -> None:
        by_window = goal.cpu().split([len(nodes) for nodes in batch.nodes])
        for row, values in zip(batch.rows, by_window, strict=True):
            self.store.put((kind, row), values)

    def _get_goal(self, kind: str, batch: Batch, device: torch.device) -> Tensor:
        """[token, width]."""
        return torch.cat([self.store.get((kind, row), device) for row in batch.rows])


def _checked(equations: NormalEquations) -> NormalEquations:
    return NormalEquations(check_finite(equations.gram), check_finite(equations.cross))
