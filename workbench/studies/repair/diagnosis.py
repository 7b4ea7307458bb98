"""`wb.diagnose`: from failing cases to a tested repair."""

import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np

from workbench import Expert, Head, Model, Neuron, Scores, Split, WorkbenchError, attribute, effects
from workbench.studies.repair.controls import Control, locate_error, measure_controls
from workbench.studies.repair.evidence import estimate_accuracies, sample_cases
from workbench.studies.repair.held_out import OFFSET_CASES, Assessment, Baseline
from workbench.studies.repair.ladder import Found, find_repair
from workbench.studies.repair.material import ALLOWED_RISE, Material, prepare_material
from workbench.studies.repair.offsets import describe_one_sidedness
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.report import Diagnosis, NeuronEffect
from workbench.studies.repair.search import INTERRUPTED, Search, SearchResult, first_layer
from workbench.studies.repair.verdicts import explain_no_repair
from workbench.toolkit import (
    Cases,
    Edit,
    MarginTask,
    Method,
    Streams,
    Text,
    Unit,
    UnitIndex,
    check_count,
    check_model,
    check_number,
    check_seed,
    divisible,
    say,
)

# Each unit's own effect is measured on as many cases as make this many passes in all, within these limits.
_EFFECT_PASSES, _MIN_EFFECT_CASES, _MAX_EFFECT_CASES = 256, 8, 32


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C after the search. `repair` holds what the search found, untested."""

    def __init__(self, repair: Repair) -> None:
        super().__init__(f"Stopped before the held-out test. This exception's .repair holds the untested {repair!r}")
        self.repair = repair


@divisible
def diagnose(
    model: Model,
    cases: Cases | Split,
    *,
    keep: Cases | None = None,
    max_neurons: int = 32,
    retrain: bool = True,
    heads: bool = False,
    experts: bool = False,
    scales: Sequence[float] = (0,),
    max_perplexity_rise: float = ALLOWED_RISE,
    text: Text | None = None,
    text_tokens: int = 2048,
    controls: int = 3,
    method: Literal["gradient", "relp"] = "gradient",
    seed: int = 0,
    verbose: bool = True,
) -> Diagnosis:
    """Find a few neurons that fix the cases, and test that on cases and text that the search never saw. Returns a
    `Diagnosis`, with the repair, its evidence and a verdict.

        diagnosis = wb.diagnose(model, "cases.csv")
        with diagnosis.repair.applied(model): ...

    It first zeroes neurons. If that does not fix the model's replies, it retrains their output weights, unless
    `retrain` is False. If the model says other words before its answer, the cases are moved as by `wb.at_answer`.

    To split other than 40% search, 20% validation and 40% held-out, pass the result of `wb.split_cases`. A case with no
    wrong answer gets one from what the model says. `keep` are other cases that must not get worse. The search may use
    `heads` and whole `experts` too, and other `scales` than 0, such as (0, 2, 3); `max_neurons` counts all its units.

    `text` is ordinary text, by default a bundled mixture: up to `text_tokens` of its first half guard the search,
    and as many of its second half check the result. `controls` is the number of random neuron sets. `verbose` prints
    each step to standard error. Ctrl-C ends the search or the training early, and the best edit is still tested.

    After Ctrl-C during the test, the KeyboardInterrupt has the untested `.repair`. For a first look, lower `controls`
    and `text_tokens`.
    """
    check_model(model)
    check_count("max_neurons", max_neurons)
    check_count("text_tokens", text_tokens, 2)
    check_count("controls", controls, 0)
    seed = check_seed(seed)
    if check_number("max_perplexity_rise", max_perplexity_rise) <= 0:
        raise WorkbenchError(f"max_perplexity_rise must be above 0 (0.02 allows 2%), not {max_perplexity_rise}.")
    scales = _check_scales(scales)
    attribution = Method(method)
    index = _index_units(model, heads=heads, experts=experts)
    report = say if verbose else lambda message: None

    # 1. Set aside the cases and text that will test the result.
    material = prepare_material(
        model,
        cases,
        keep=keep,
        text=text,
        text_tokens=text_tokens,
        allowed_rise=max_perplexity_rise,
        seed=seed,
        report=report,
    )
    warning = _warn_if_one_sided(model, material)

    # 2. Search on the rest.
    streams = Streams(model)
    search = Search(
        model=model,
        cases=MarginTask(model, material.split.search),
        validation=MarginTask(model, material.split.validation),
        keep=MarginTask(model, material.keep_guard) if material.keep_guard else None,
        guard_text=material.guard_text,
        index=index,
        scales=scales,
        method=attribution,
        max_neurons=max_neurons,
        max_perplexity_rise=material.allowed_guard_rise,
        rng=random.Random(seed),
        streams=streams,
        report=report,
    )
    found = find_repair(search, material, retrain=retrain)

    # 3. Try to refute what it found.
    report(f"Testing {found.repair._what} on {len(material.split.held_out)} held-out cases.")
    try:
        return _test_repair(model, found, material, streams, method=attribution, n_controls=controls, warning=warning)
    except KeyboardInterrupt:
        raise Interrupted(found.repair) from None


def _check_scales(scales: Sequence[float]) -> list[float]:
    listed = scales if isinstance(scales, Iterable) else [scales]
    checked = [check_number("Each scale", scale) for scale in listed]
    if not checked or 1 in checked:
        raise WorkbenchError(f"scales must list factors other than 1, such as (0, 2), not {scales!r}.")
    return checked


def _index_units(model: Model, *, heads: bool, experts: bool) -> UnitIndex[Any]:
    """The units that the search may change. It refuses a kind that the model lacks."""
    kinds: list[type[Unit]] = [Neuron]
    if heads:
        kinds.append(Head)
    if experts:
        kinds.append(Expert)
    return UnitIndex(model, *kinds)


def _warn_if_one_sided(model: Model, material: Material) -> str | None:
    """Returns the warning too, which the summary repeats."""
    sample = sample_cases(material.split.search, OFFSET_CASES, random.Random(material.seed))
    warning = describe_one_sidedness(MarginTask(model, sample), MarginTask(model, material.split.validation))
    if warning:
        warnings.warn(warning, stacklevel=4)  # past `diagnose` and its decorator
    return warning


def _test_repair(
    model: Model,
    found: Found,
    material: Material,
    streams: Streams,
    *,
    method: Method,
    n_controls: int,
    warning: str | None,
) -> Diagnosis:
    repair, search = found.repair, found.search
    layer = first_layer(repair.units) if repair.units else 0
    with streams.below(layer):
        baseline = Baseline.of(model, material, search.unedited)
    before = after = baseline.unedited
    neuron_effects: list[NeuronEffect] = []
    controls: list[Control] = []
    if repair.units:
        with repair.applied(model), streams.below(layer):
            after = baseline.measure(model, "repaired")
        run_controls = partial(
            measure_controls, model, found, n_controls, baseline=baseline, repaired=after, streams=streams
        )
        if repair.addition:  # it holds or not whatever its controls do, and those take as long to train as it did
            assessment = baseline.assess(after)
            try:
                if assessment.verdict == "repaired" and not search.stopped.startswith(INTERRUPTED):
                    controls = run_controls()
            except KeyboardInterrupt:
                search = search._replace(stopped=f"{INTERRUPTED} while its controls were trained")
            except WorkbenchError as error:
                search = search._replace(stopped=f"{search.stopped}; its controls failed ({error})")
        else:
            controls = run_controls()
            rng = random.Random(material.seed)
            neuron_effects = _measure_own_effects(model, repair.edit, before.scores, method, rng)
            assessment = baseline.assess(after, [control.accuracy for control in controls])
    else:
        assessment = _assess_no_repair(baseline, search)

    summary, location = assessment.summary, None
    if assessment.verdict == "repaired":
        location, claim = locate_error(controls, trained=bool(repair.addition))
        summary += f" {claim}"
    if warning and assessment.verdict != "no errors":
        summary += f" {warning}"
    return Diagnosis(
        verdict=assessment.verdict,
        summary=summary,
        location=location,
        repair=replace(repair, evidence=summary),
        overall=assessment.accuracies.overall,
        by_group=assessment.accuracies.by_group,
        neuron_effects=neuron_effects,
        controls=controls,
        perplexity_before=before.perplexity,
        perplexity_after=after.perplexity,
        margins_before=before.scores.margins,
        margins_after=after.scores.margins,
        split=material.split,
        steps=search.steps,
        stopped=search.stopped,
        checks=assessment.checks,
        first_case=MarginTask(model, material.split.search[:1]).first_case,
        baseline=baseline,
        repaired=after,
    )


def _assess_no_repair(baseline: Baseline, search: SearchResult) -> Assessment:
    held_out = baseline.unedited.scores
    success = held_out.success
    others_right = bool(success.all() and baseline.searched.success.all())
    verdict, summary = explain_no_repair(search, others_right, baseline.unedited.replies)
    accuracies = estimate_accuracies(held_out.cases, success, success, baseline.material.seed)
    return Assessment(verdict, summary, checks=[], accuracies=accuracies)


def _measure_own_effects(
    model: Model, edit: Edit, held_out: Scores, method: Method, rng: random.Random
) -> list[NeuronEffect]:
    """What changing each unit alone does to some held-out errors, and what attribution predicts that it does."""
    errors = [case for case, right in zip(held_out.cases, held_out.success, strict=True) if not right]
    size = int(np.clip(_EFFECT_PASSES // len(edit.units), _MIN_EFFECT_CASES, _MAX_EFFECT_CASES))
    cases = sample_cases(errors or held_out.cases, size, rng)

    measured: dict[Unit, float] = {}
    for scale in dict.fromkeys(edit.scales):
        units = [unit for unit, unit_scale, _ in edit if unit_scale == scale]
        changes = effects(model, cases, units, mode="scale", value=scale).mean
        measured.update(zip(units, changes.tolist(), strict=True))
    attributions = {}
    for kind in dict.fromkeys(unit.kind for unit in edit.units):
        layers = [unit.layer for unit in edit.units if unit.kind == kind]
        attributions[kind] = attribute(
            model, cases, units=f"{kind}s", method=method.name, layers=layers, per_token=False
        )
    return [
        NeuronEffect(unit, predicted=(scale - 1) * attributions[unit.kind][unit], measured=measured[unit])
        for unit, scale, _ in edit
    ]
