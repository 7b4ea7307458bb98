"""A ranking's leaders, measured by real interventions."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from workbench.circuits.contrast import Contrast, Reference
from workbench.circuits.masks import Masked
from workbench.core.packing import Batch
from workbench.inputs.cases import Case, locate
from workbench.inputs.splits import set_numbers
from workbench.support.errors import WorkbenchError

UNMEASURED = "Faithfulness cannot be measured"
_RESAMPLES = 2000
_SMALL_GAP = 0.05  # of the margin


class Point(NamedTuple):
    """One size of circuit. Each value is a share of the gap between the whole model and the empty circuit."""

    size: int
    faithfulness: float  # what is left with only the circuit; 1 is right
    faithfulness_low: float  # the ends of its 95% interval
    faithfulness_high: float
    error: float  # the mean distance of a case from the whole model, in either direction
    completeness: float  # what is left with only the circuit replaced; 0 is right
    random: float  # the faithfulness of a random circuit with as many components at each site

    @classmethod
    def unmeasured(cls, size: int) -> "Point":
        """A share of a gap that is not there has no value."""
        return cls(size, *[np.nan] * (len(cls._fields) - 1))


def leaders(order: Tensor, size: int) -> Tensor:
    return torch.zeros(len(order)).index_fill_(0, order[:size], 1)


def measure(masked: Masked, cases: Contrast, masks: list[Tensor], label: str) -> np.ndarray:
    """[mask, case]"""

    def work(batch: Batch, reference: Reference) -> list[list[float]]:
        return [masked.values(cases.task, batch, reference, mask).tolist() for mask in masks]

    values = np.empty((len(masks), len(cases.task)))
    for batch, found in cases.run(work, label):
        values[:, batch.rows] = found
    return values


def curve(
    masked: Masked, cases: Contrast, order: Tensor, sizes: list[int], ends: np.ndarray, seed: int
) -> tuple[list[Point], np.ndarray]:
    """A point for each size, and the [size, case] values with only the circuit. `ends` is [full or empty, case]."""
    shuffled = torch.randperm(len(order), generator=torch.Generator().manual_seed(seed % 2**63))
    stand_ins = torch.empty_like(order)
    stand_ins[masked.groups.argsort(stable=True)] = shuffled[masked.groups[shuffled].argsort(stable=True)]
    masks = [leaders(order, size) for size in sizes]
    masks += [1 - mask for mask in masks] + [leaders(stand_ins[order], size) for size in sizes]
    (full, empty), values = ends, measure(masked, cases, masks, "Measuring the circuit").reshape(3, len(sizes), -1)
    sets, gap = set_numbers(cases.task.cases), (full - empty).mean()
    draws = np.random.default_rng(seed).integers(sets.max() + 1, size=(_RESAMPLES, sets.max() + 1))
    gaps, points = np.bincount(sets, full - empty)[draws].sum(1), []
    for size, (alone, *others) in zip(sizes, values.swapaxes(0, 1), strict=True):
        ratios = np.bincount(sets, alone - empty)[draws].sum(1) / np.where(gaps == 0, np.nan, gaps)
        kept, without, random = (float((each - empty).mean() / gap) for each in (alone, *others))
        error = float(np.abs(alone - full).mean() / abs(gap))
        low, high = np.nanquantile(ratios, [0.025, 0.975]).tolist()
        points.append(Point(size, kept, low, high, error, without, random))
    return points, values[0]


def doubts(cases: list[Case], rows: list[int], ends: np.ndarray, is_margin: bool) -> list[str]:
    """What could make faithfulness on these rows mean less than it seems to. With no gap at all, it is an error."""
    full, gaps = ends[0], ends[0] - ends[1]
    sets = set_numbers([cases[row] for row in rows])
    against = [row for row, gap in zip(rows, gaps, strict=True) if gap * gaps.mean() <= 0] or rows
    example = locate(cases[against[0]], against[0])
    fix = "Keep the cases that move one way, such as one group, and give counterfactuals that change the answer."
    if abs(gaps.mean()) <= 1e-4 * max(np.abs(gaps).mean(), np.abs(full).mean(), 1e-30):
        raise WorkbenchError(
            f"Replacing every component leaves the mean at {full.mean():+.3f}, so there is no behaviour for a circuit "
            f"to carry. The cases do not move, or move in opposite directions, as {example} shows. {fix}"
        )
    sums = np.bincount(sets, gaps)
    chance = abs(sums.mean()) < stats.t.ppf(0.995, len(sums) - 1) * sums.std(ddof=1) / np.sqrt(len(sums))
    if chance or (is_margin and abs(gaps.mean()) < _SMALL_GAP * np.abs(full).mean()):
        size = "within chance" if chance else "hardly a change"
        return [
            f"{UNMEASURED}: replacing every component moves the mean from {full.mean():+.2f} to "
            f"{ends[1].mean():+.2f}, which is {size} (see {example}). Check that the model can do the task, and that "
            f"there are enough cases. {fix}"
        ]
    found = []
    if against is not rows:
        found.append(
            f"In {len(against)} of {len(rows)} held-out cases, replacing every component does not move the answer the "
            f"way that it moves the others. The first is {example}."
        )
    if is_margin and (right := (full > 0).mean()) < 0.6:
        row = rows[int(np.argmax(full <= 0))]
        found.append(
            f"The model gets only {right:.0%} of the held-out cases right, so the circuit does not explain a skill. "
            f"The first error is {locate(cases[row], row)}."
        )
    return found
