"""The one training loop, with its held-out curve, its best state, and stopping and resuming it."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from workbench.core.tensors import NotFinite
from workbench.core.workers import check_same_inputs, synchronised_interrupts
from workbench.loading.model import Model
from workbench.support import launch
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress, say
from workbench.training.checkpoints import Checkpoint
from workbench.training.trainer import Trainer

WARM_UP = 0.1  # the fraction of the steps over which the learning rate rises; it then falls linearly
_SAVE_SECONDS = 600  # seconds between checkpoints, so a killed run loses at most this much and one step

Point = Any  # a point on the held-out curve: a NamedTuple of numbers, one of which is `step`


class Validation(NamedTuple):
    """How a run measures the model on held-out data."""

    measure: Callable[[int], Point]  # takes the number of steps so far
    kind: Callable[..., Point]  # the class of its points, for reading a checkpoint
    metric: str  # the field of a point that training should minimise
    every: int  # the number of steps between measurements
    blew_up: Callable[[list[Point]], bool] | None = None  # whether a finished run's curve shows that it diverged


class Trained(NamedTuple):
    curve: list[Point]
    best: Point
    interrupted: bool


class Diverged(WorkbenchError):
    """The weights have been put back in their best state. A study can `keep` a model of them for the user."""

    def __init__(self, message: str, trained: Trained) -> None:
        super().__init__(message)
        self.cause, self.trained = message, trained

    def keep(self, model: Model) -> None:
        self.model = model
        self.args = (f"{self} This error's .model is the best state, that after {self.trained.best.step} steps.",)


def train(
    model: Model,
    trainer: Trainer,
    batches: Iterable[Sequence[Any]],
    *,
    steps: int,
    rate: float,
    validation: Validation,
    checkpoint: Checkpoint | None = None,
    keep_last: bool = False,
) -> Trained:
    """Train some of a model's parameters in place, and leave them in their best (or last) state, after Ctrl-C too.

    `batches` must come in the same order each time: a run that resumes skips those that it has trained on.
    """
    run, interrupted = _Run(trainer, validation, checkpoint, rate), False
    check_same_inputs(model, trainer.steps)
    try:
        with progress("Training", steps, "step") as bar, synchronised_interrupts() as check:
            for step, batch in zip(range(1, steps + 1), batches, strict=False):
                if step > trainer.steps:
                    run.step(batch, rate * schedule(step, steps))
                due = step == trainer.steps and (step % validation.every == 0 or step == steps) and run.measure()
                if due or time.monotonic() - run.saved_at > _SAVE_SECONDS:
                    run.save()
                bar.set_postfix_str(run.describe(run.curve[-1]), refresh=False)
                bar.update()
                check()
    except KeyboardInterrupt:
        interrupted = True
        say(f"Interrupted. Keeping the {'last' if keep_last else 'best'} state so far.")
        run.save()  # before measuring: a point off the schedule would change what the resumed run returns
        run.measure()
    if not interrupted and validation.blew_up and validation.blew_up(run.curve):
        raise run.diverged("The training loss rose instead of falling")
    if not keep_last:
        trainer.restore(run.best_weights)
    return Trained(run.curve, run.best, interrupted)


def schedule(step: int, steps: int) -> float:
    """The factor on the learning rate at a step. Steps count from 1."""
    rising = max(round(WARM_UP * steps), 1)
    return min(step / rising, (steps + 1 - step) / (steps + 1 - rising))


class _Run:
    """The curve so far and the weights of its best point, from a checkpoint if there is one."""

    def __init__(self, trainer: Trainer, validation: Validation, checkpoint: Checkpoint | None, rate: float) -> None:
        self.trainer, self.validation, self.checkpoint, self.rate = trainer, validation, checkpoint, rate
        self.saved_at = time.monotonic()
        if checkpoint and (saved := checkpoint.read()):
            try:
                self.curve = [validation.kind(**point) for point in saved.curve]
                self.best_weights = saved.state["best"]
                if saved.upgraded:
                    self._measure_again(self.best.step)
                trainer.restore(self.best_weights)  # this only checks that the saved best weights are complete
                trainer.resume(saved.state)
                say(f"Resuming from step {trainer.steps}, with a best {self.describe(self.best)}.")
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise checkpoint.format.damaged(checkpoint.path, "its state is incomplete") from error
        else:
            self.curve, self.best_weights = [self._point()], trainer.snapshot()

    def _measure_again(self, best_step: int) -> None:
        """Of an older curve, only the start and the best state can be measured as the points to come will be."""
        start, first_weights = self._point(), self.trainer.snapshot()
        self.trainer.restore(self.best_weights)
        self.curve = [start, self.validation.measure(best_step)] if best_step else [start]
        if self.best is start:
            self.best_weights = first_weights

    @property
    def best(self) -> Point:
        return min(self.curve, key=self._score)

    def describe(self, point: Point) -> str:
        return f"loss ({self.validation.metric}) of {self._score(point):.3f}"

    def step(self, batch: Sequence[Any], rate: float) -> None:
        number, loss = self.trainer.steps + 1, math.nan
        with suppress(NotFinite):
            loss = self.trainer.step(batch, rate)
        self.check_finite(loss, number)

    def measure(self) -> bool:
        """Add a point for the current step to the curve, unless it has one. Return whether a point was added."""
        if self.trainer.steps == self.curve[-1].step:
            return False
        point = self._point()
        weights = self.trainer.snapshot() if self._score(point) < self._score(self.best) else self.best_weights
        self.curve, self.best_weights = [*self.curve, point], weights
        return True

    def save(self) -> None:
        if self.checkpoint and self.trainer.steps and launch.is_main():
            state = self.trainer.state() | {"best": self.best_weights}
            self.checkpoint.write([point._asdict() for point in self.curve], state)
        self.saved_at = time.monotonic()

    def _score(self, point: Point) -> float:
        return float(getattr(point, self.validation.metric))

    def _point(self) -> Point:
        try:
            point = self.validation.measure(self.trainer.steps)
        except NotFinite:
            self.check_finite(math.nan, self.trainer.steps)
        self.check_finite(self._score(point), point.step)
        return point

    def check_finite(self, loss: float, step: int) -> None:
        if not math.isfinite(loss):
            if not step:
                raise WorkbenchError("A model gives NaN before any training: check its weights.")
            raise self.diverged(f"The loss turned NaN or infinite at step {step}")

    def diverged(self, what: str) -> Diverged:
        self.trainer.restore(self.best_weights)
        return Diverged(
            f"{what}. Lower learning_rate from {self.rate:g}, and prefer bfloat16 or float32 to float16. "
            "The model that you gave is unchanged.",
            Trained(self.curve, self.best, False),
        )
