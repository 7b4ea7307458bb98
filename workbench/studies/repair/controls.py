"""The random controls: units that resemble the chosen ones in all but their role, and get the same treatment."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from torch import Tensor

from workbench import Case, Model, Neuron
from workbench.studies.repair.checks import HeldOutResults
from workbench.studies.repair.evidence import is_clearly_better, relative_rise, sample_cases
from workbench.studies.repair.held_out import Baseline
from workbench.studies.repair.ladder import Found
from workbench.studies.repair.learners import neuron_learner
from workbench.studies.repair.search import first_layer
from workbench.studies.repair.verdicts import Harm
from workbench.toolkit import Addition, Edit, MarginTask, Streams, Unit, output_weights, token_activations

Location = Literal["where the error lives", "a place where it can be fixed"]
_NEIGHBOURS = 16  # a stand-in is drawn from this many units that are nearest in strength
_STRENGTH_CASES = 32  # the most search cases that measure how strongly units write


@dataclass(frozen=True)
class Control:
    """Random units from the repair's layers, changed in its place."""

    neurons: list[Unit]
    accuracy: float  # held-out
    strength: float  # how strongly they write to the residual stream, with the repair's neurons as 1
    kl: float | None  # on the test text; measured if they were trained
    does_as_well: bool  # it is not clearly less accurate than the repair, and is not harmful


def measure_controls(
    model: Model, found: Found, count: int, *, baseline: Baseline, repaired: HeldOutResults, streams: Streams
) -> list[Control]:
    """Draws that many controls, and scores each. Trained ones are slow, so the first that does as well is the last."""
    if not count:
        return []
    material, edit = baseline.material, found.repair.edit
    rng = random.Random(material.seed)
    strengths = write_strengths(model, sample_cases(material.split.search, _STRENGTH_CASES, rng), edit.units)
    repair_strength = max(_total_strength(edit.units, strengths), 1e-12)
    task = MarginTask(model, material.split.held_out)
    controls = []
    for number in range(1, count + 1):
        label = f"Random control {number} of {count}"
        stand_ins = draw_stand_ins(edit, strengths, rng)
        if not stand_ins.units:  # the repair has all the units of its layers
            break
        control: Edit | Addition = stand_ins
        if found.lessons and found.repair.addition:
            neurons = [unit for unit in stand_ins.units if isinstance(unit, Neuron)]
            control = found.lessons.train_whole(neuron_learner(model, material, neurons), found.steps)
        with control.applied(model), streams.below(first_layer(stand_ins.units)):
            success = task.measure(label).success
            drift = baseline.text.measure(model, label) if isinstance(control, Addition) else None

        does_as_well = not is_clearly_better(task.cases, success, repaired.scores.success)
        if drift:
            rise = relative_rise(baseline.unedited.perplexity, drift.perplexity)
            does_as_well = does_as_well and not Harm(rise, drift.kl, material.allowed_rise).is_too_large
        strength = _total_strength(stand_ins.units, strengths) / repair_strength
        kl = drift.kl if drift else None
        controls.append(Control(list(stand_ins.units), float(success.mean()), strength, kl, does_as_well))
        if drift and does_as_well:
            break
    return controls


def locate_error(controls: list[Control], *, trained: bool) -> tuple[Location | None, str]:
    """What the controls let one claim for a repair's units, and a sentence that says it."""
    if not controls:
        return None, "Not checked: whether random neurons would do as well."
    treatment = "with the same training" if trained else "changed in the same way"
    best = max(control.accuracy for control in controls)
    if any(control.does_as_well for control in controls):
        location: Location = "a place where it can be fixed"
        return location, f"Random neurons {treatment} do as well ({best:.1%}), so these are only {location}."
    location = "where the error lives"
    how = "do worse or harm other text" if trained else "do worse"
    return location, f"Random neurons {treatment} {how} (at best {best:.1%}), so these are {location}."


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
