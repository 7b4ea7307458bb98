"""From failing cases to a tested repair."""

import random
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from workbench.causal.attribution import mean_scores
from workbench.causal.edits import Edit
from workbench.causal.effects import measure_edits
from workbench.causal.gradients import DEFAULT_METHOD, Method, MethodName
from workbench.causal.units import Expert, Head, Neuron, Unit, UnitIndex
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.splits import Split, check_disjoint, split_cases, split_kept
from workbench.inputs.text import Text
from workbench.loading.model import Model, check_model
from workbench.measure.evaluation import Evaluation
from workbench.measure.margins import MarginTask, tokenize_cases
from workbench.measure.scoring import score_task
from workbench.repair.controls import matched, output_strengths, total_strength
from workbench.repair.evidence import accuracies
from workbench.repair.guard import split_text
from workbench.repair.held_out import Baseline, Material, Outcome, measure
from workbench.repair.offsets import fit_offsets, one_sided
from workbench.repair.repair import Repair, count_text
from workbench.repair.report import Control, Diagnosis, NeuronEffect
from workbench.repair.search import INTERRUPTED, Search
from workbench.repair.verdicts import Verdict
from workbench.repair.wrong_answers import with_wrong_answers
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_count, check_number, check_seed
from workbench.support.progress import say

_SAMPLE = 32  # the most cases that measure each unit's own effect, and the output strengths
_EFFECTS = 256  # the most passes of one case with one unit changed, though each unit gets 8 cases
_FIT = 512  # the most search cases that the offset control is fitted on


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C after the search. `repair` holds what the search found, untested."""

    def __init__(self, repair: Repair) -> None:
        super().__init__(f"Stopped before the held-out test. This exception's .repair holds the untested {repair!r}")
        self.repair = repair


def diagnose(
    model: Model,
    cases: Cases | Split,
    *,
    keep: Cases | None = None,
    max_neurons: int = 32,
    heads: bool = False,
    experts: bool = False,
    scales: Sequence[float] = (0,),
    max_perplexity_rise: float = 0.02,
    text: Text | None = None,
    text_tokens: int = 2048,
    controls: int = 5,
    method: MethodName = DEFAULT_METHOD,
    seed: int = 0,
    verbose: bool = True,
) -> Diagnosis:
    """Find neurons whose removal fixes the cases, and test them on cases and text that the search never saw.

        diagnosis = wb.diagnose(model, "cases.csv")
        with diagnosis.repair.applied(model): ...

    To split other than 40% search, 20% validation and 40% held-out, pass the result of `wb.split_cases`. `keep` are
    other cases that must not get worse. The search may use `heads` and whole `experts` too, and other `scales` than 0,
    such as (0, 2, 3); `max_neurons` counts all its units.
    A case with no wrong answer gets one from what the model says. `text` is
    ordinary text (by default the starter corpus): up to `text_tokens` of its first half guard the search, and as many
    of its second half check the result. `controls` is the number of random neuron sets. `verbose` prints each step to
    standard error. Ctrl-C ends the search early, and what it has found is still tested.
    """
    check_model(model)
    check_count("max_neurons", max_neurons)
    check_count("text_tokens", text_tokens, 2)
    check_count("controls", controls, 0)
    seed = check_seed(seed)
    if check_number("max_perplexity_rise", max_perplexity_rise) <= 0:
        raise WorkbenchError(f"max_perplexity_rise must be above 0 (0.02 allows 2%), not {max_perplexity_rise}.")
    scales = _check_scales(scales)
    kinds: list[type[Unit]] = [Neuron, *[Head] * bool(heads), *[Expert] * bool(experts)]
    UnitIndex(model, *kinds)  # refuses a kind that the model lacks
    witness = Repair.of(model, [UnitIndex(model, Neuron).unit(0)])
    given = _split(model, cases, seed)
    kept = ([], []) if keep is None else split_kept(keep, [case for part in given for case in part], seed)
    tokenize_cases(model, [*kept[0], *kept[1]])
    texts = split_text(model, text, text_tokens)
    report = say if verbose else lambda message: None

    if alone := sum(case.wrong is None for part in given for case in part):
        report(f"{alone} cases have no wrong answer, so theirs are taken from what the model says.")
    split = Split(*(with_wrong_answers(model, part) for part in given))
    guarded, tested = (with_wrong_answers(model, part) for part in kept)
    asked = [case for case in given.held_out if not case.is_sentences]
    material = Material(asked, guarded, tested, *texts, max_perplexity_rise, seed, witness)
    searched, validation = MarginTask(model, split.search), MarginTask(model, split.validation)
    if warning := one_sided(_sample(searched, random.Random(seed), _FIT), validation):
        warnings.warn(warning, stacklevel=2)

    # The search gets half of the allowed rise, since it overfits the guard text and other text may suffer more.
    search = Search(
        *(
            searched,
            validation,
            material.guard_text,
            Method(method),
            max_neurons,
            max_perplexity_rise / 2,
            seed,
            report,
        ),
        keep=MarginTask(model, guarded) if guarded else None,
        kinds=kinds,
        scales=scales,
    )
    edit, stopped = search.run()
    repair = Repair.of(model, edit.units, scale=edit.scales)
    if stopped.startswith(INTERRUPTED) and launch.world_size() > 1:  # a launcher kills workers that linger
        raise Interrupted(repair)
    report(f"Testing {count_text(edit.units)} on {len(split.held_out)} held-out cases.")
    try:
        return _test(repair, edit, search, stopped, split, material, controls, warning)
    except KeyboardInterrupt:
        raise Interrupted(repair) from None


def _check_scales(scales: Sequence[float]) -> list[float]:
    checked = [check_number("Each scale", each) for each in (scales if isinstance(scales, Iterable) else [scales])]
    if not checked or 1 in checked:
        raise WorkbenchError(f"scales must list factors other than 1, such as (0, 2), not {scales!r}.")
    return checked


def _split(model: Model, cases: Cases | Split, seed: int) -> Split:
    parts = list(map(read_cases, cases if isinstance(cases, Split) else [cases]))
    for part in parts:
        tokenize_cases(model, part)  # before the split, so that an error names the right row
    if not isinstance(cases, Split):
        return split_cases(parts[0], seed=seed)
    check_disjoint(split := Split(*parts))
    return split


def _test(
    repair: Repair,
    edit: Edit,
    search: Search,
    stopped: str,
    split: Split,
    material: Material,
    controls: int,
    warning: str | None,
) -> Diagnosis:
    model, rng = search.cases.model, random.Random(search.seed)
    held_out, sample = MarginTask(model, split.held_out), _sample(search.cases, rng, _FIT)
    after = before = measure(model, split.held_out, material, "unedited")
    searched = score_task(sample, "Fitting offsets", top=False, divided=True)
    offsets = fit_offsets((sample, searched), (search.validation, search.start))
    baseline = Baseline(material, before, offsets, offsets.margins(held_out, before.scores))
    own_effects, random_sets = [], []
    if edit.units:
        with edit.applied(model):
            after = measure(model, split.held_out, material, "repaired", before)
        wrong = held_out.subset(np.flatnonzero(~before.scores.success).tolist())
        size = int(np.clip(_EFFECTS // len(edit.units), 8, _SAMPLE))
        own_effects = _own_effects(_sample(wrong or held_out, rng, size), edit, search.method)
        random_sets = _controls(held_out, _sample(search.cases, rng), edit, controls, rng)
        outcome = baseline.judge(after, [control.accuracy for control in random_sets])
    else:
        was = before.scores.success
        found = accuracies(split.held_out, was, was, search.seed)
        others_right = bool(was.all() and searched.success.all())
        outcome = Outcome(*_no_repair(search, stopped, others_right, before.replies), [], found)
    summary = f"{outcome.summary} {warning}" if warning and outcome.verdict != "no errors" else outcome.summary
    overall, *groups = outcome.accuracies
    return Diagnosis(
        verdict=outcome.verdict,
        summary=summary,
        repair=replace(repair, evidence=summary),
        overall=overall,
        by_group={entry.group: entry for entry in groups},
        neuron_effects=own_effects,
        controls=random_sets,
        perplexity_before=before.perplexity,
        perplexity_after=after.perplexity,
        margins_before=before.scores.margins,
        margins_after=after.scores.margins,
        split=split,
        steps=search.steps,
        stopped=stopped,
        checks=outcome.checks,
        first_case=search.cases.first_case,
        baseline=baseline,
        repaired=after,
    )


def _no_repair(search: Search, stopped: str, others_right: bool, replies: Evaluation | None) -> tuple[Verdict, str]:
    if search.steps[0].accuracy == 1:
        said = zip(replies.cases, replies.success, strict=True) if replies else ()
        if others_right and any(case.wrong is None and not right for case, right in said):
            return "nothing found", (
                "No repair was sought: the right answers beat every other word, yet some replies are not right. "
                "Read replies_before, and give what the model says as wrong answers, with verbatim=True."
            )
        if others_right:
            return "no errors", "Nothing to repair: the model gets every case right. Add harder ones."
        return "nothing found", "No repair was sought: no validation case is wrong. Add more failing cases."
    if stopped.startswith(INTERRUPTED):
        return "nothing found", "No repair was found before the search was interrupted."
    guards = {
        "loses answers": "took probability from the answers",
        "breaks kept": "broke cases to keep",
        "harms text": "harmed other text",
    }
    blocked = " or ".join(
        text for outcome, text in guards.items() if any(step.outcome == outcome for step in search.steps)
    )
    return "nothing found", (
        "No repair was found: nothing generalised from search to validation cases."
        + f" Some steps helped, but {blocked}." * bool(blocked)
        + " Add cases, or widen the search with scales=(0, 2, 3) or heads=True."
    )


def _sample(task: MarginTask, rng: random.Random, size: int = _SAMPLE) -> MarginTask:
    return task.subset(rng.sample(range(len(task)), min(len(task), size)))


def _own_effects(task: MarginTask, edit: Edit, method: Method) -> list[NeuronEffect]:
    index: UnitIndex[Any] = UnitIndex(
        task.model, *set(map(type, edit.units)), layers={unit.layer for unit in edit.units}
    )
    *_, scores = mean_scores(task, index, method)
    baseline, edited = measure_edits(task, [Edit.of([unit], scale).hooks() for unit, scale, _ in edit])
    return [
        NeuronEffect(unit, (scale - 1) * float(scores[index.column(unit)]), float(change))
        for (unit, scale, _), change in zip(edit, (edited - baseline).mean(1), strict=True)
    ]


def _controls(held_out: MarginTask, typical: MarginTask, edit: Edit, count: int, rng: random.Random) -> list[Control]:
    if not count:
        return []
    strengths = output_strengths(typical, edit.units)
    found = []
    for number in range(count):
        stand_ins = matched(edit, strengths, rng)
        with stand_ins.applied(held_out.model):
            accuracy = float(held_out.measure(f"Random control {number + 1} of {count}", divided=True).success.mean())
        ratio = total_strength(stand_ins.units, strengths) / max(total_strength(edit.units, strengths), 1e-12)
        found.append(Control(list(stand_ins.units), accuracy, ratio))
    return found
