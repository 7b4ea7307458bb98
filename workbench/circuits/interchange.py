"""The causal test of an explanation: give the unit the activation of another value, and watch the answer.

The prediction has two parts, and both come from the cases that the explanation was fitted on. The model's mean final
state for each value says how a case's two answers would fare if the variable really had the other value. The unit's
gradient says whether it carries that change or opposes it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from workbench.causal.units import Unit
from workbench.circuits.lookup import Coded, fit_table
from workbench.circuits.slots import node_slots
from workbench.core import runner
from workbench.core.hooks import hooked
from workbench.core.packing import Batch, common_prefix
from workbench.core.positions import TokenLayout
from workbench.measure.margins import MarginTask
from workbench.support.progress import progress

MAX_CASES = 64  # held-out cases that are tested
_ROUNDING = 1e-4  # a smaller change in a margin counts as none


class Claim(NamedTuple):
    unit: Unit
    slot: int
    variable: Coded
    table: np.ndarray  # [level, dimension]
    activations: np.ndarray  # [case, dimension], NaN where a case lacks the slot
    slopes: np.ndarray


@dataclass
class Interchange:
    task: MarginTask
    slots: Sequence[Tensor]
    states: np.ndarray  # [case, width]: what the output head reads
    state_slopes: np.ndarray  # the margin's gradient there
    known: np.ndarray
    held_out: np.ndarray
    sets: np.ndarray
    rng: np.random.Generator

    def test(self, claims: Sequence[Claim]) -> list[tuple[float, float]]:
        """For each claim, the slope of the measured change on the predicted one, and the p-value of its direction."""
        rows = np.sort(self.rng.permutation(self.held_out)[:MAX_CASES])
        others = [self._other_values(claim) for claim in claims]
        measured, found = self._measure(claims, others, rows), []
        for claim, other, moves in zip(claims, others, measured, strict=True):
            means = fit_table(claim.variable, self.states, self.known)
            predicted = ((means[other] - means[claim.variable.codes]) * self.state_slopes).sum(1)
            estimated = ((claim.table[other] - claim.activations) * claim.slopes).sum(1)
            way = np.sign(np.nansum((estimated * predicted)[self.known]))
            present = np.isfinite(estimated[rows])
            moves, predicted = np.where(np.abs(moves) < _ROUNDING, 0, moves)[present], predicted[rows][present]
            by_set = np.bincount(self.sets[rows][present], way * moves * predicted)
            chance = stats.wilcoxon(by_set[by_set != 0], alternative="greater").pvalue if by_set.any() else 1
            found.append((float(moves @ predicted / max(predicted @ predicted, 1e-30)), float(chance)))
        return found

    def _other_values(self, claim: Claim) -> np.ndarray:
        """For each case, the value of a random known case that differs from it."""
        codes = claim.variable.codes
        pool = codes[self.known[np.isfinite(claim.activations[self.known, 0])]]
        return np.array([self.rng.choice(pool[pool != code]) if (pool != code).any() else code for code in codes])

    def _measure(self, claims: Sequence[Claim], others: Sequence[np.ndarray], rows: np.ndarray) -> np.ndarray:
        """[claim, row]: the change in the margin."""
        task, slots = self.task.subset(rows.tolist()), [self.slots[row] for row in rows]
        moves = np.empty((len(claims), len(rows)))

        def work(batch: Batch) -> None:
            with runner.saving_streams(task.model, {claim.unit.layer for claim in claims}) as streams:
                before = np.array(task.run(batch))
            at, owners = (
                node_slots(batch, slots, -1),
                node_slots(batch, [torch.full_like(own, row) for own, row in zip(slots, rows, strict=True)], -1),
            )
            for number, (claim, other) in enumerate(zip(claims, others, strict=True)):
                nodes = (at == claim.slot).nonzero()[:, 0]
                values = torch.tensor(claim.table[other[owners[nodes].numpy()]])
                with hooked(task.model, {claim.unit.site: partial(_set, nodes, claim.unit.index, values)}):
                    moves[number, batch.rows] = task.run(batch, streams[claim.unit.layer]) - before
                bar.update(len(batch.rows))

        with progress("Interchanging", moves.size, "pass") as bar:
            for _ in runner.run(
                task.model, task.sequences, work, share="prefix", cache=common_prefix(self.task.sequences)
            ):
                pass
        return moves


def _set(nodes: Tensor, index: int, values: Tensor, value: Tensor, layout: TokenLayout) -> Tensor:
    changed = value.flatten(0, 1).clone()
    changed[nodes, index] = values.to(value.dtype).to(value.device).view(len(nodes), *value.shape[3:])
    return changed.view_as(value)
