"""The random controls: units that resemble the chosen ones in all but their role."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench import Case, Model
from workbench.toolkit import Edit, MarginTask, Unit, output_weights, token_activations

_NEIGHBOURS = 16  # a stand-in is drawn from this many units that are nearest in strength


@dataclass(frozen=True)
class Control:
    """Random units from the repair's layers, changed in its place."""

    neurons: list[Unit]
    accuracy: float  # held-out
    strength: float  # how strongly they write to the residual stream, with the repair's neurons as 1


def measure_controls(
    model: Model, edit: Edit, count: int, rng: random.Random, *, typical: list[Case], held_out: list[Case]
) -> list[Control]:
    """Draws that many controls, matched in strength on the `typical` cases, and scores each."""
    if not count:
        return []
    strengths = write_strengths(model, typical, edit.units)
    repair_strength = max(_total_strength(edit.units, strengths), 1e-12)
    task = MarginTask(model, held_out)
    controls = []
    for number in range(1, count + 1):
        stand_ins = draw_stand_ins(edit, strengths, rng)
        with stand_ins.applied(model):
            success = task.measure(f"Random control {number} of {count}").success
        strength = _total_strength(stand_ins.units, strengths) / repair_strength
        controls.append(Control(list(stand_ins.units), float(success.mean()), strength))
    return controls


def write_strengths(model: Model, cases: list[Case], units: Sequence[Unit]) -> dict[str, Tensor]:
    """At the units' sites, how strongly every unit writes: its RMS activation on the cases × its output's norm."""
    sequences = MarginTask(model, cases).sequences
    sites = list(dict.fromkeys(unit.site for unit in units))
    squares: dict[str, Any] = dict.fromkeys(sites, 0.0)
    for site, by_token in token_activations(model, sequences, sites):
        squares[site] += by_token.square().sum(0).cpu().double()
    n_tokens = sum(max(len(sequence.ids) - 1, 1) for sequence in sequences)  # first tokens are left out

    strengths = {}
    for site in sites:
        norms = output_weights(model, site).float().norm(dim=2).cpu()  # [unit, dimension]
        rms = (squares[site] / n_tokens).float().sqrt().view_as(norms)
        strengths[site] = (rms * norms).norm(dim=1)
    return strengths


def draw_stand_ins(edit: Edit, strengths: dict[str, Tensor], rng: random.Random) -> Edit:
    """The same scales on other units, each from the same site and of similar strength, while the site has any left."""
    taken = set(edit.units)
    stand_ins, scales = [], []
    for unit, scale, _ in edit:
        log_strengths = strengths[unit.site].clamp(min=1e-12).log()
        distances = (log_strengths - log_strengths[unit.index]).abs()
        nearest = distances.argsort(stable=True)[: _NEIGHBOURS + len(taken)].tolist()
        free = [sibling for sibling in map(unit.sibling, nearest) if sibling not in taken]
        if not free:
            continue
        stand_in = rng.choice(free[:_NEIGHBOURS])
        taken.add(stand_in)
        stand_ins.append(stand_in)
        scales.append(scale)
    return Edit.of(stand_ins, scales)


def _total_strength(units: Sequence[Unit], strengths: dict[str, Tensor]) -> float:
    return sum(float(strengths[unit.site][unit.index]) for unit in units)
