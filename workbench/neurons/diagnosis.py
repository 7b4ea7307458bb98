"""From failing cases to a tested repair."""

import random
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from workbench.causal.ablation import ablate
from workbench.causal.attribution import attribute
from workbench.causal.effects import effects
from workbench.causal.gradients import DEFAULT_METHOD, Method, MethodName
from workbench.causal.units import Neuron
from workbench.core import launch
from workbench.core.metrics import Task, check_model
from workbench.core.model import Model
from workbench.core.perplexity import perplexity_of
from workbench.core.progress import say
from workbench.core.tokens import Tokens
from workbench.core.workers import told
from workbench.errors import WorkbenchError, check_count, check_number, check_seed
from workbench.inputs.cases import Case
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.splits import Split, check_apart, split_cases
from workbench.inputs.text import Text
from workbench.neurons.controls import matched, total_strength, write_strengths
from workbench.neurons.evidence import Verdict, accuracies, judge
from workbench.neurons.guard import split_text
from workbench.neurons.repair import Repair
from workbench.neurons.report import Control, Diagnosis, NeuronEffect
from workbench.neurons.search import INTERRUPTED, Search

_SAMPLE = 32  # cases behind each neuron's own effect, and behind the write strengths


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after the search. `repair` holds what it found, untested."""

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

    For shares other than 40% search, 20% validation and 40% held-out, pass the result of `wb.split_cases`. `text` is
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
    if isinstance(cases, Split):
        split = Split(*map(read_cases, cases))
        check_apart(split)
    else:
        split = split_cases(
            Task(model, cases).cases, seed=seed
        )  # tokenised first, so that an error names the right row
    searched, validation, held_out = (Task(model, part) for part in split)
    guard, other_text = split_text(model, text, text_tokens)
    tell = say if verbose else lambda message: None

    # The search gets half of the allowance, since it spends that on the very text that it is measured on.
    search = Search(searched, validation, guard, Method(method), max_neurons, max_perplexity_rise / 2, seed, tell)
    neurons, stopped = search.run()
    repair = Repair.of(model, neurons)
    if stopped.startswith(INTERRUPTED) and launch.count() > 1:  # a launcher kills what goes on for long
        raise Interrupted(repair)
    tell(f"Testing {len(neurons)} neurons on {len(held_out.cases)} held-out cases.")
    try:
        return _test(repair, split, search, stopped, held_out, other_text, controls, max_perplexity_rise)
    except KeyboardInterrupt:
        raise Interrupted(repair) from None


def _test(
    repair: Repair,
    split: Split,
    search: Search,
    stopped: str,
    held_out: Task,
    text: Sequence[Tokens],
    controls: int,
    allowed_rise: float,
) -> Diagnosis:
    model, neurons, rng = held_out.model, repair.neurons, random.Random(search.seed)
    after = before = told(held_out.measure("Held-out cases"))
    text_after = text_before = perplexity_of(model, text)
    own_effects, random_sets = [], []
    if neurons:
        with repair.applied(model):
            after, text_after = held_out.measure("Held-out cases, repaired"), perplexity_of(model, text)
        wrong = [case for case, margin in zip(held_out.cases, before, strict=True) if margin <= 0]
        own_effects = _own_effects(model, _some(wrong or held_out.cases, rng), neurons, search.method)
        random_sets = _controls(held_out, _some(split.search, rng), neurons, controls, rng)
    overall, *groups = accuracies(held_out.cases, before, after, search.seed)

    verdict: Verdict
    if neurons:
        rise = float(text_after) / float(text_before) - 1
        rates = [control.accuracy for control in random_sets]
        verdict, summary = judge(held_out.cases, before, after, overall, rates, rise, allowed_rise)
    elif search.steps[0].accuracy < 1:
        verdict, summary = "nothing found", "No repair was found: nothing generalised from search to validation cases."
        if stopped.startswith(INTERRUPTED):
            summary = "No repair was found before the search was interrupted."
    elif (before > 0).all() and (search.cases.measure() > 0).all():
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
        margins_before=before,
        margins_after=after,
        split=split,
        steps=search.steps,
        stopped=stopped,
    )


def _some(cases: list[Case], rng: random.Random) -> list[Case]:
    return rng.sample(cases, min(len(cases), _SAMPLE))


def _own_effects(model: Model, cases: list[Case], neurons: list[Neuron], method: Method) -> list[NeuronEffect]:
    layers = {neuron.layer for neuron in neurons}
    scores = attribute(model, cases, method=method.name, layers=layers, per_token=False)
    measured = effects(model, cases, neurons).mean
    return [NeuronEffect(neuron, -scores[neuron], float(real)) for neuron, real in zip(neurons, measured, strict=True)]


def _controls(
    held_out: Task, typical: list[Case], neurons: list[Neuron], count: int, rng: random.Random
) -> list[Control]:
    if not count:
        return []
    strengths = write_strengths(Task(held_out.model, typical), neurons)
    found = []
    for number in range(count):
        stand_ins = matched(neurons, strengths, rng)
        with ablate(held_out.model, stand_ins):
            accuracy = float(np.mean(held_out.measure(f"Random control {number + 1} of {count}") > 0))
        ratio = total_strength(stand_ins, strengths) / max(total_strength(neurons, strengths), 1e-12)
        found.append(Control(stand_ins, accuracy, ratio))
    return found
