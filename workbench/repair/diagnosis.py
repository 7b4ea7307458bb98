"""From failing cases to a tested repair."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.causal.ablation import ablate
from workbench.causal.attribution import mean_scores
from workbench.causal.edits import Edit
from workbench.causal.effects import measure_edits
from workbench.causal.gradients import DEFAULT_METHOD, Method, MethodName
from workbench.causal.units import Neuron, UnitIndex
from workbench.core.tokens import Tokens
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.splits import Split, check_disjoint, split_cases
from workbench.inputs.text import Text
from workbench.loading.model import Model, check_model
from workbench.measure.margins import MarginTask, is_right
from workbench.measure.perplexity import perplexity_of
from workbench.repair.controls import fit_offsets, matched, output_strengths, total_strength, with_offsets
from workbench.repair.evidence import Verdict, accuracies, judge
from workbench.repair.guard import split_text
from workbench.repair.repair import Repair
from workbench.repair.report import Control, Diagnosis, NeuronEffect
from workbench.repair.search import INTERRUPTED, Search
from workbench.support import launch
from workbench.support.errors import WorkbenchError, check_count, check_number, check_seed
from workbench.support.progress import say

_SAMPLE = 32  # how many cases are used to measure each neuron's own effect, and the output strengths
_FIT = 2048  # the most cases that the offset control is fitted on, since it holds a logit for each case and answer


class Interrupted(KeyboardInterrupt):
    """Raised on Ctrl-C after the search. `repair` holds what the search found, untested."""

    def __init__(self, repair: Repair) -> None:
        super().__init__(f"Stopped before the held-out test. This exception's .repair holds the untested {repair!r}")
        self.repair = repair


def diagnose(
    model: Model,
    cases: Cases | Split,
    *,
    max_neurons: int = 32,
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

    To split other than 40% search, 20% validation and 40% held-out, pass the result of `wb.split_cases`. `text` is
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
    searched, validation, held_out = _tokenise_split(model, cases, seed)
    guard, other_text = split_text(model, text, text_tokens)
    report = say if verbose else lambda message: None

    # The search gets half of the allowed rise, since it overfits the guard text and other text may suffer more.
    search = Search(searched, validation, guard, Method(method), max_neurons, max_perplexity_rise / 2, seed, report)
    neurons, stopped = search.run()
    repair = Repair.of(model, neurons)
    if stopped.startswith(INTERRUPTED) and launch.world_size() > 1:  # a launcher kills workers that linger
        raise Interrupted(repair)
    report(f"Testing {len(neurons)} neurons on {len(held_out.cases)} held-out cases.")
    try:
        return _test(repair, search, stopped, held_out, other_text, controls, max_perplexity_rise)
    except KeyboardInterrupt:
        raise Interrupted(repair) from None


def _tokenise_split(model: Model, cases: Cases | Split, seed: int) -> list[MarginTask]:
    if isinstance(cases, Split):
        split = Split(*map(read_cases, cases))
        check_disjoint(split)
        return [MarginTask(model, part) for part in split]
    whole = MarginTask(model, cases)  # before the split, so that an error names the right row
    rows = {case: row for row, case in enumerate(whole.cases)}
    return [whole.subset([rows[case] for case in part]) for part in split_cases(whole.cases, seed=seed)]


def _test(
    repair: Repair,
    search: Search,
    stopped: str,
    held_out: MarginTask,
    text: Sequence[Tokens],
    controls: int,
    allowed_rise: float,
) -> Diagnosis:
    model, neurons, rng = held_out.model, repair.neurons, random.Random(search.seed)
    after = before = held_out.measure("Held-out cases", divided=True)
    text_after = text_before = perplexity_of(model, text)
    own_effects, random_sets = [], []
    if neurons:
        with repair.applied(model):
            after, text_after = held_out.measure("Held-out cases, repaired"), perplexity_of(model, text)
        wrong = held_out.subset(np.flatnonzero(~before.success).tolist())
        own_effects = _own_effects(_sample(wrong or held_out, rng), neurons, search.method)
        random_sets = _controls(held_out, _sample(search.cases, rng), neurons, controls, rng)
    overall, *groups = accuracies(held_out.cases, before.success, after.success, search.seed)

    verdict: Verdict
    if neurons:
        rise = float(text_after) / float(text_before) - 1
        rates = [control.accuracy for control in random_sets]
        offsets = fit_offsets(_sample(search.cases, rng, _FIT))
        shifted = is_right(with_offsets(held_out, before.values, offsets))
        verdict, summary = judge(
            held_out.cases, before.success, after.success, overall, rates, rise, allowed_rise, shifted
        )
    elif search.steps[0].accuracy < 1:
        verdict, summary = "nothing found", "No repair was found: nothing generalised from search to validation cases."
        if stopped.startswith(INTERRUPTED):
            summary = "No repair was found before the search was interrupted."
    elif before.success.all() and search.cases.measure().success.all():
        verdict, summary = "no errors", "Nothing to repair: the model gets every case right. Add harder ones."
    else:
        verdict, summary = "nothing found", "No repair was sought: no validation case is wrong. Add more failing cases."
    return Diagnosis(
        verdict=verdict,
        summary=summary,
        repair=replace(repair, evidence=summary),
        overall=overall,
        by_group={entry.group: entry for entry in groups},
        neuron_effects=own_effects,
        controls=random_sets,
        perplexity_before=text_before,
        perplexity_after=text_after,
        margins_before=before.values,
        margins_after=after.values,
        split=Split(search.cases.cases, search.validation.cases, held_out.cases),
        steps=search.steps,
        stopped=stopped,
        first_case=search.cases.first_case,
    )


def _sample(task: MarginTask, rng: random.Random, size: int = _SAMPLE) -> MarginTask:
    return task.subset(rng.sample(range(len(task)), min(len(task), size)))


def _own_effects(task: MarginTask, neurons: list[Neuron], method: Method) -> list[NeuronEffect]:
    index = UnitIndex(task.model, Neuron, layers={neuron.layer for neuron in neurons})
    _, scores = mean_scores(task, index, method)
    baseline, ablated = measure_edits(task, [Edit.of([neuron]).hooks() for neuron in neurons])
    return [
        NeuronEffect(neuron, -float(scores[index.column(neuron)]), float(change))
        for neuron, change in zip(neurons, (ablated - baseline).mean(1), strict=True)
    ]


def _controls(
    held_out: MarginTask, typical: MarginTask, neurons: list[Neuron], count: int, rng: random.Random
) -> list[Control]:
    if not count:
        return []
    strengths = output_strengths(typical, neurons)
    found = []
    for number in range(count):
        stand_ins = matched(neurons, strengths, rng)
        with ablate(held_out.model, stand_ins):
            accuracy = float(held_out.measure(f"Random control {number + 1} of {count}").success.mean())
        ratio = total_strength(stand_ins, strengths) / max(total_strength(neurons, strengths), 1e-12)
        found.append(Control(stand_ins, accuracy, ratio))
    return found
