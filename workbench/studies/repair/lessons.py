"""The one way in which every edit is trained: a repair's neurons, its random controls, a steering vector and LoRA.

Each step lowers the sum of four losses:

1. On some search cases, the cross-entropy of the right answer's tokens against the whole vocabulary. Where the model's
   replies give no answers, it is the logistic loss of the margins, plus any probability that the answers lose.
2. On some of the cases to keep, that second kind of loss.
3. The KL from the unedited model, by turns on ordinary text and on its own replies to other questions.
4. The KL on short exercises, such as sums. Ordinary text seldom calls for such skills, and so does not protect them.

The steps go through fixed batches, so the layers below an edit are computed only once for each.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Case, Model, WorkbenchError, data_path
from workbench.studies.repair.case_losses import AnswerLoss, MarginLoss
from workbench.studies.repair.evidence import relative_rise
from workbench.studies.repair.material import Material
from workbench.studies.repair.questions import guard_replies
from workbench.studies.repair.reference import Reference
from workbench.toolkit import (
    Addition,
    Streams,
    Trainer,
    progress,
    related_sets,
    runner,
    say,
    schedule,
    take,
    text_task,
    text_windows,
)

KL_WEIGHT = 8.0
_STEP_CASES, _STEP_TEXT_TOKENS, _STEP_REPLIES = 16, 64, 2
_TEXT_TOKENS = 1024  # the most guard text that is trained on
_SHORTENINGS = 4  # how often at most an edit that harms the text is shortened


class _Batch(NamedTuple):
    kind: str  # "cases", "keep", "text", "replies" or "exercises"
    rows: list[int]


class Learner(NamedTuple):
    """An edit that can be trained."""

    weights: dict[str, Tensor]
    make_edit: Callable[[], Addition]  # from the weights as they are
    layer: int  # the first that it changes
    rate: float


class Learned(NamedTuple):
    edit: Addition
    perplexity_rise: float  # on guard text that it was not trained on
    interrupted: bool


class Lessons:
    """Make it with no edit applied. It never reads the held-out cases or the test text."""

    def __init__(self, model: Model, material: Material, streams: Streams) -> None:
        self.model = model
        self.material = material
        self.streams = streams
        split, rng = material.split, random.Random(material.seed)
        half = (len(material.guard_text) + 1) // 2
        text = take(material.guard_text[:half], _TEXT_TOKENS)
        self._unseen_text = material.guard_text[half:] or text
        with streams.below():
            self._unedited_perplexity = self._perplexity()
        self._losses: dict[str, AnswerLoss | MarginLoss | Reference] = {
            "cases": AnswerLoss(model, material) if material.gives_answers else MarginLoss(model, split.search),
            "text": Reference(text_task(model, text), "Reading ordinary text"),
        }
        self._guard_batches = [_batch_rows("text", [len(window.ids) for window in text], _STEP_TEXT_TOKENS, rng)]
        replies = guard_replies(model)
        if replies:
            self._losses["replies"] = replies
            self._guard_batches.append(_batch_rows("replies", [1] * len(replies), _STEP_REPLIES, rng))
        lines = data_path("exercises.txt").read_text("utf-8").splitlines()
        exercises = list(text_windows(model, lines, _STEP_TEXT_TOKENS))
        self._losses["exercises"] = Reference(text_task(model, exercises), "Reading the exercises")
        if material.keep_guard:
            self._losses["keep"] = MarginLoss(model, material.keep_guard)
        self._case_batches = _batch_cases("cases", split.search, rng)
        self._keep_batches = _batch_cases("keep", material.keep_guard, rng)
        self._exercise_batches = _batch_rows("exercises", [len(line.ids) for line in exercises], _STEP_TEXT_TOKENS, rng)

    def train(self, learner: Learner, steps: int) -> Learned:
        """Ctrl-C ends it with what has been learned so far."""
        model = self.model
        trainer = Trainer(model, learner.weights, lambda batches, _: self._backpropagate(learner.make_edit(), batches))
        interrupted = False
        with torch.enable_grad(), runner.frozen_weights(model), self.streams.below(learner.layer):
            try:
                with progress("Training", steps, "step") as bar:
                    for step, batches in zip(range(1, steps + 1), self._steps(), strict=False):
                        if not math.isfinite(trainer.step(batches, learner.rate * schedule(step, steps))):
                            raise WorkbenchError(
                                "Training gave NaN or infinity. Load the model in float32 or bfloat16."
                            )
                        bar.update()
            except KeyboardInterrupt:
                if not trainer.steps:
                    raise
                interrupted = True
                say("Interrupted: measuring what has been learned so far.")
            edit, rise = self._shorten(learner.make_edit().detached())
        return Learned(edit, rise, interrupted)

    def train_whole(self, learner: Learner, steps: int) -> Addition:
        """For a control or a rival, which is not worth comparing if it is half trained."""
        learned = self.train(learner, steps)
        if learned.interrupted:
            raise KeyboardInterrupt
        return learned.edit

    def _steps(self) -> Iterator[list[_Batch]]:
        """Without end, and the same for every edit."""
        cases, kept, exercises = cycle(self._case_batches), cycle(self._keep_batches), cycle(self._exercise_batches)
        for guards in cycle([cycle(batches) for batches in self._guard_batches]):
            step = [next(cases), next(guards), next(exercises)]
            if self._keep_batches:
                step.append(next(kept))
            yield step

    def _backpropagate(self, edit: Addition, batches: Sequence[_Batch]) -> float:
        """Several passes go backward through the edit, so its tensors gather their gradients, and then pass them on."""
        gathering = {name: tensor.detach().requires_grad_() for name, tensor in edit.tensors.items()}
        total = 0.0
        with replace(edit, tensors=gathering).applied(self.model):
            for kind, rows in batches:
                weight = 1.0 if kind in ("cases", "keep") else KL_WEIGHT
                total += self._losses[kind].backpropagate(self.model, rows, weight)
        for name, tensor in gathering.items():
            if tensor.grad is not None:
                edit.tensors[name].backward(tensor.grad, retain_graph=True)
        return total

    def _perplexity(self) -> float:
        """As a total, for which even a worker with no window runs the model. An edit's block needs that."""
        task = text_task(self.model, self._unseen_text)
        log_prob = runner.total(self.model, task.sequences, lambda batch: sum(task.run(batch)), cache=0)
        return math.exp(-log_prob / task.n_targets.sum())

    def _shorten(self, edit: Addition) -> tuple[Addition, float]:
        """The edit, weakened until the guard text is within its limit, and the rise in perplexity there."""
        limit, factor = self.material.allowed_guard_rise, 1.0
        for _ in range(_SHORTENINGS + 1):
            shortened = edit.detached(factor)
            with shortened.applied(self.model):
                rise = relative_rise(self._unedited_perplexity, self._perplexity())
            if rise <= limit:
                break
            factor *= max(0.97 * math.sqrt(limit / rise), 0.5)  # harm grows with about the square of an edit's size
        return shortened, rise


def _batch_cases(kind: str, cases: list[Case], rng: random.Random) -> list[_Batch]:
    """Related cases go together, so that a batch is as balanced as the whole."""
    sets = related_sets(cases)
    if any(len(rows) > _STEP_CASES / 2 for rows in sets):  # one such set would fill a batch
        sets = [[row] for row in range(len(cases))]
    order = [row for rows in rng.sample(sets, len(sets)) for row in rows]
    n_batches = max(round(len(order) / _STEP_CASES), 1)
    return [_Batch(kind, part.tolist()) for part in np.array_split(order, n_batches) if len(part)]


def _batch_rows(kind: str, sizes: list[int], least: int, rng: random.Random) -> list[_Batch]:
    """Shuffled rows, in batches whose sizes add up to at least `least`."""
    batches: list[_Batch] = []
    for row in rng.sample(range(len(sizes)), len(sizes)):
        if not batches or sum(sizes[member] for member in batches[-1].rows) >= least:
            batches.append(_Batch(kind, []))
        batches[-1].rows.append(row)
    return batches
