"""Which layers' weights carry a finding: some get their old weights back, and the finding is measured again."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.report import Band, Finding
from workbench.studies.diffs.weights import Weights
from workbench.toolkit import MarginTask, replaced

_BANDS = 6  # the changed layers are restored in at most this many groups
_CASES = 4  # of each finding


def why_not_restorable(pair: Pair, weights: Weights) -> str | None:
    """A block of the old model takes the place of one of the new, so the two must be alike."""
    before, after = pair.before, pair.after
    if not after.structure.blocks or before.structure.blocks != after.structure.blocks:
        return "the models do not have the same blocks"
    if weights.left_out or type(before.hf) is not type(after.hf):
        return "not all their weights match"
    if (before.device, before.hf.dtype) != (after.device, after.hf.dtype):
        return "the models differ in device or dtype"
    if before.hf.config._attn_implementation != after.hf.config._attn_implementation:
        return "the models use different kernels for attention"
    return None


def with_bands(pair: Pair, weights: Weights, findings: Sequence[Finding]) -> list[Finding]:
    """A band's share is how far restoring it takes the finding's margin from the new model's to the old one's."""
    changed = sorted({one.layer for one in weights.changes if one.layer is not None and one.change})
    if not changed or not any(finding.cases for finding in findings):
        return list(findings)
    bands = [band.tolist() for band in np.array_split(changed, min(len(changed), _BANDS))]
    cases = [case for finding in findings for case in finding.cases[:_CASES]]
    owners = [number for number, finding in enumerate(findings) for _ in finding.cases[:_CASES]]
    task = MarginTask(pair.after, cases)

    def margins(restored: Sequence[int]) -> np.ndarray:
        """[finding]: the sum over its cases."""
        with ExitStack() as stack:
            for layer in restored:
                path = pair.after.structure.blocks[layer]
                old_block, new_block = pair.before.hf.get_submodule(path), pair.after.hf.get_submodule(path)
                stack.enter_context(replaced(new_block, "forward", old_block.forward))
            return np.bincount(owners, task.values(None), len(findings))

    new = margins([])
    old_cases = pair.cases_for(pair.before, cases)
    gaps = np.bincount(owners, MarginTask(pair.before, old_cases).values(None), len(findings)) - new
    moves = np.array([margins(band) - new for band in bands]).T  # [finding, band]
    measured = []
    for finding, own, gap in zip(findings, moves, gaps, strict=True):
        if gap > 0:  # it is 0 for a finding with no cases
            layers = [Band(band[0], band[-1], float(move / gap)) for band, move in zip(bands, own, strict=True)]
            finding = replace(finding, layers=layers)
        measured.append(finding)
    return measured
