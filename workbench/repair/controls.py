"""Random units that resemble the chosen ones in all but their role."""

import random
from collections.abc import Sequence

from torch import Tensor

from workbench.causal.activations import mean_squares
from workbench.causal.edits import Edit
from workbench.causal.unit_weights import output_weights
from workbench.causal.units import Unit, by_site
from workbench.measure.margins import MarginTask

_NEIGHBOURS = 16  # a control is drawn from this many units that are nearest in strength


def output_strengths(task: MarginTask, units: Sequence[Unit]) -> dict[str, Tensor]:
    """At the units' sites, how strongly each unit writes: RMS activation on the cases × its output's norm."""
    squares = mean_squares(task.model, task.sequences, list(by_site(units)))
    norms = {site: output_weights(task.model, site).float().norm(dim=2).cpu() for site in squares}
    return {site: (squares[site].sqrt().view_as(own) * own).norm(dim=1) for site, own in norms.items()}


def matched(edit: Edit, strengths: dict[str, Tensor], rng: random.Random) -> Edit:
    """The same scales on other units, each from the same site and of similar strength, while the site has any left."""
    taken, stand_ins = set(edit.units), {}
    for unit, scale, _ in edit:
        size = strengths[unit.site].clamp(min=1e-12).log()
        nearest = (size - size[unit.index]).abs().argsort(stable=True)[: _NEIGHBOURS + len(taken)]
        free = [other for index in nearest.tolist() if (other := unit.sibling(index)) not in taken]
        if free:
            stand_ins[drawn := rng.choice(free[:_NEIGHBOURS])] = scale
            taken.add(drawn)
    return Edit.of(list(stand_ins), stand_ins.values())


def total_strength(units: Sequence[Unit], strengths: dict[str, Tensor]) -> float:
    return sum(float(strengths[unit.site][unit.index]) for unit in units)
