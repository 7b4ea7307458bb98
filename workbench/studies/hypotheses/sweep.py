"""Estimates from gradients how well a swap could work at every layer and position.

To first order, swapping the orthonormal directions Q moves a pair's margin by gᵀ Q Qᵀ δ, where g is the margin's
gradient and δ is the source's state less the base's. The Q that moves the pairs most holds the top eigenvectors of
Σ (g δᵀ + δ gᵀ). So one backward pass for each case gives a subspace at every place, which training only has to refine.

A subspace is looked for among the main directions in which the cases differ. Outside them, a swap could drive a pathway
that no real prompt uses (Makelov et al., 2023, arXiv 2311.17030).
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.studies.hypotheses.pairs import Pair, as_case
from workbench.studies.hypotheses.recording import MAX_COMPONENTS, Place, Recording, nodes_at
from workbench.toolkit import Batch, MarginTask, batch_gradients, runner

RANKS = (1, 2, 4, 8)
_FITTED_PAIRS = 192  # each may need a backward pass of its own
_RANK_GAIN = 0.02  # in estimated accuracy, which a higher rank must add
_PROMISING = 1 / 3  # of the best estimate's lead over doing nothing


class Proposal(NamedTuple):
    place: Place
    directions: Tensor  # [component, rank], orthonormal
    estimate: float  # of its interchange accuracy


class _Linear(NamedTuple):
    """Some pairs, to first order. Tensors are [pair, layer, slot, component]."""

    margins: Tensor  # [pair], of the target with no swap
    slopes: Tensor
    moves: Tensor


class Sweep:
    """It keeps the gradients that it has taken, since hypotheses mostly need the same ones."""

    def __init__(self, recording: Recording, search: Sequence[int]) -> None:
        self.recording = recording
        self.components = {place: recording.components(place, search) for place in recording.places}
        padded = [F.pad(basis, (0, MAX_COMPONENTS - basis.shape[1])) for basis in self.components.values()]
        self._projection = torch.stack(padded).unflatten(0, (len(recording.layers), -1))
        self._coordinates = {row: self._project(states) for row, states in recording.states.items()}
        self._gradients: dict[tuple[int, str], tuple[float, Tensor]] = {}  # by base and target, with the margin

    def propose(self, search: list[Pair], validation: list[Pair], places: Sequence[Place]) -> list[Proposal]:
        """A subspace for each of the places at which the cases differ. The most promising comes first."""
        fitted, tested = self._linearise(search[:_FITTED_PAIRS]), self._linearise(validation)
        weights = torch.sigmoid(-fitted.margins)  # a pair that gives its target already has nothing to gain
        products = torch.einsum("p,plsa,plsb->lsab", weights, fitted.slopes, fitted.moves)
        proposals = []
        for place in places:
            size = self.components[place].shape[1]
            if not size:
                continue
            product = products[place][:size, :size]
            directions = torch.linalg.eigh(product + product.T).eigenvectors.flip(1)
            slopes = tested.slopes[:, place.layer, place.slot, :size] @ directions
            moves = tested.moves[:, place.layer, place.slot, :size] @ directions
            by_rank = _soft_accuracy(tested.margins[:, None], (slopes * moves).cumsum(1)).tolist()
            estimates = {rank: by_rank[rank - 1] for rank in RANKS if rank <= size}
            rank = min(rank for rank in estimates if estimates[rank] >= max(estimates.values()) - _RANK_GAIN)
            proposals.append(Proposal(place, directions[:, :rank], estimates[rank]))
        return sorted(proposals, key=lambda proposal: -proposal.estimate)

    def as_map(self, proposals: list[Proposal]) -> np.ndarray:
        """[layer, slot]: the estimates. Where all cases are alike, a swap does nothing."""
        estimates = np.full(self._projection.shape[:2], 0.5)
        for proposal in proposals:
            estimates[proposal.place] = proposal.estimate
        return estimates

    def _project(self, vectors: Tensor) -> Tensor:
        """From [layer, slot, d_model] to [layer, slot, component]."""
        return torch.einsum("lsd,lsdc->lsc", vectors, self._projection)

    def _linearise(self, pairs: list[Pair]) -> _Linear:
        keys, signs = [], []
        for pair in pairs:
            case = self.recording.cases[pair.base]
            is_mirror = case.wrongs == [pair.target]  # its margin is the case's own, with the other sign
            keys.append((pair.base, case.rights[0] if is_mirror else pair.target))
            signs.append(-1.0 if is_mirror else 1.0)
        self._differentiate([key for key in dict.fromkeys(keys) if key not in self._gradients])
        sign = torch.tensor(signs)
        return _Linear(
            margins=sign * torch.tensor([self._gradients[key][0] for key in keys]),
            slopes=sign[:, None, None, None] * torch.stack([self._gradients[key][1] for key in keys]),
            moves=torch.stack([self._coordinates[pair.source] - self._coordinates[pair.base] for pair in pairs]),
        )

    def _differentiate(self, keys: list[tuple[int, str]]) -> None:
        if not keys:
            return
        recording = self.recording
        task = MarginTask(recording.model, [as_case(recording.cases[base], target) for base, target in keys])

        def read(batch: Batch) -> list[tuple[float, Tensor]]:
            gradients = batch_gradients(task.model, batch, recording.sites, task.objective)
            by_node = torch.stack([gradients.slopes[site].float().cpu() for site in recording.sites])
            results = []
            for place, row in enumerate(batch.rows):
                positions = recording.positions[keys[row][0]].tolist()
                slopes = [by_node[:, nodes_at(batch, place, position)].sum(1) for position in positions]
                results.append((float(gradients.values[place]), self._project(torch.stack(slopes, dim=1))))
            return results

        results = runner.collect(
            task.model, task.sequences, read, share="prefix", cache=recording.cache, label="Taking gradients"
        )
        self._gradients.update(zip(keys, results, strict=True))


def _soft_accuracy(margins: Tensor, changes: Tensor) -> Tensor:
    """Means over the first axis, where no change gives 0.5. A pair gets credit for going part of the way, since a
    gradient understates what a swap does to a model that is sure of its answer.
    """
    typical = margins.abs().mean().clamp(min=1e-6)
    before, after = (margins / typical).clamp(-1, 1), ((margins + changes) / typical).clamp(-1, 1)
    return (0.5 + (after - before).mean(0) / 2).clamp(0, 1)


def shortlist(proposals: list[Proposal]) -> list[Proposal]:
    """Those that are worth a real swap, the earliest first: the best of all, the best at another token, and of the
    promising ones before the best, the earliest and the middle one.
    """
    best = proposals[0]
    least = 0.5 + _PROMISING * (best.estimate - 0.5)
    promising = [proposal for proposal in proposals if proposal.estimate >= least]
    chosen = [best, *[proposal for proposal in promising if proposal.place.slot != best.place.slot][:1]]

    best_by_layer: dict[int, Proposal] = {}
    for proposal in promising:
        if proposal.place.layer < best.place.layer:
            best_by_layer.setdefault(proposal.place.layer, proposal)
    layers = sorted(best_by_layer)
    if layers:
        chosen += [best_by_layer[layers[0]], best_by_layer[layers[len(layers) // 2]]]
    by_place = {proposal.place: proposal for proposal in chosen}
    return [by_place[place] for place in sorted(by_place)]
