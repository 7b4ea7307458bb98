"""From the smallest edit to larger ones, until the model's replies to the validation cases are right.

1. The search zeroes up to 8 units.
2. If that does not fix the replies, 16 neurons get new output weights: the search's, and the next best.
3. If that does not fix them either, `max_neurons` do, with three times as much training.

The first edit that passes is taken. If none does, it is the one with the most right replies, or the smaller of two.
Where the model's replies give no answers, there is nothing to train on, and the search alone goes on to `max_neurons`.
"""

from dataclasses import replace
from typing import NamedTuple

from workbench import WorkbenchError
from workbench.studies.repair.evidence import logistic_loss
from workbench.studies.repair.learners import neuron_learner
from workbench.studies.repair.lessons import Lessons
from workbench.studies.repair.material import Material
from workbench.studies.repair.repair import Repair
from workbench.studies.repair.search import INTERRUPTED, Search, SearchResult, SearchStep, first_layer
from workbench.toolkit import evaluate_cases, score_task

MAX_ZEROED, FIRST_RETRAINED = 8, 16
SHORT_TRAINING, LONG_TRAINING = 16, 48  # steps
PASSING = 0.99  # the share of the validation replies that must be right


class Found(NamedTuple):
    repair: Repair
    search: SearchResult  # with the later steps too, and why they ended
    lessons: Lessons | None = None  # if anything was trained
    steps: int = 0  # of the repair's training


def find_repair(search: Search, material: Material, *, retrain: bool) -> Found:
    """Ctrl-C ends it with the best edit so far."""
    model, max_neurons = search.model, search.max_neurons
    may_retrain = retrain and material.gives_answers
    if may_retrain:
        search = replace(search, max_neurons=min(max_neurons, MAX_ZEROED))
    result = search.run()
    zeroed = Repair.of(model, result.edit.units, scale=result.edit.scales)
    if not may_retrain or result.unedited.success.all() or result.stopped.startswith(INTERRUPTED):
        return Found(zeroed, result)

    ladder = _Ladder(search, material, zeroed)
    try:
        stopped = ladder.climb(max_neurons)
    except KeyboardInterrupt:
        stopped = INTERRUPTED
        search.report("Testing the best edit so far. Press Ctrl-C again to stop.")
    except WorkbenchError as error:  # such as too little memory; what was found until then is still of use
        stopped = f"retraining failed ({error})"
    result = result._replace(stopped=stopped, steps=result.steps + ladder.steps)
    return Found(ladder.best, result, ladder.lessons, ladder.best_steps)


class _Ladder:
    """It holds the best edit so far."""

    def __init__(self, search: Search, material: Material, zeroed: Repair) -> None:
        self.model = search.model
        self.search = search
        self.material = material
        self.best = zeroed
        self.best_steps = 0  # of its training
        self.best_replies = -1.0  # so even an edit that fixes nothing is tested, and can be told to have memorised
        self.steps: list[SearchStep] = []
        self.lessons: Lessons | None = None

    def climb(self, max_neurons: int) -> str:
        """Returns why it stopped."""
        if self.best.units:
            self.best_replies = self._right_replies(self.best)
            self.search.report(f"With those zeroed, {self.best_replies:.1%} of the validation replies are right.")
        for size, steps in ((min(FIRST_RETRAINED, max_neurons), SHORT_TRAINING), (max_neurons, LONG_TRAINING)):
            if self.best_replies < PASSING:
                self._retrain(size, steps)
        if self.best_replies >= PASSING:
            return "the validation replies are right"
        return f"it reached max_neurons={max_neurons}"

    def _retrain(self, size: int, steps: int) -> None:
        model, search = self.model, self.search
        neurons = search.neurons_to_retrain(size)
        if not neurons:
            return
        self.lessons = self.lessons or Lessons(model, self.material, search.streams)
        learned = self.lessons.train(neuron_learner(model, self.material, neurons), steps)
        repair = Repair.trained(model, learned.edit)
        if not self.best.units:  # in case of Ctrl-C before it is measured
            self.best, self.best_steps = repair, steps
        with repair.applied(model), search.streams.below(first_layer(neurons)):
            validated = score_task(search.validation, "Validating")
            if learned.perplexity_rise > search.max_perplexity_rise:
                outcome = "harms text"
            elif search.breaks_kept():
                outcome = "breaks kept"
            else:
                outcome = "accepted"
        replies = None
        if outcome != "accepted" and self.best is repair:
            self.best = Repair.of(model, [])
        if outcome == "accepted":
            replies = self._right_replies(repair)
            if replies > self.best_replies:
                self.best, self.best_replies, self.best_steps = repair, replies, steps
            else:
                outcome = "no help"
        step = SearchStep(
            neurons=list(neurons),
            loss=logistic_loss(validated.margins),
            accuracy=validated.accuracy,
            perplexity_rise=learned.perplexity_rise,
            outcome=outcome,
            retrained=True,
            replies=replies,
        )
        self.steps.append(step)
        search.report(str(step))
        if learned.interrupted:
            raise KeyboardInterrupt

    def _right_replies(self, repair: Repair) -> float:
        assert self.material.validation_replies is not None
        with repair.applied(self.model):
            return evaluate_cases(
                self.model, self.material.validation_replies.cases, label="Validation replies"
            ).accuracy
