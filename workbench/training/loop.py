"""The one training loop, with its held-out curve, its best state, and stopping and resuming it."""

import math
import random
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from workbench.model.model import Model
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress, say
from workbench.support.tensors import NotFinite
from workbench.training.checkpoints import Checkpoint, Saved
from workbench.training.trainer import Trainer

WARM_UP = 0.1  # the fraction of the steps over which the learning rate rises; it then falls linearly
_SAVE_SECONDS = 600  # seconds between checkpoints, so a killed run loses at most this much and one step

Measurement = Any  # a point on the held-out curve: a NamedTuple of numbers, one of which is `step`


class Validation(NamedTuple):
    """How a run measures the model on held-out data."""

    measure: Callable[[int], Measurement]  # takes the number of steps so far
    kind: Callable[..., Measurement]  # the class of its measurements, for reading a checkpoint
    metric: str  # the field of a measurement that training should minimise
    every: int  # the number of steps between measurements
    blew_up: Callable[[list[Measurement]], bool] | None = None  # whether a finished run's curve shows that it diverged


class Trained(NamedTuple):
    curve: list[Measurement]
    best: Measurement
    interrupted: bool


class Diverged(WorkbenchError):
    """The weights have been put back in their best state. A study can `keep` a model of them for the user."""

    def __init__(self, message: str, trained: Trained) -> None:
        super().__init__(message)
        self.cause = message
        self.trained = trained

    def keep(self, model: Model) -> None:
        """For a study that trains a copy, and returns it."""
        self.model = model
        self.cause = f"{self.cause} The model that you gave is unchanged."
        self.args = (f"{self.cause} This error's .model is the best state, that after {self.trained.best.step} steps.",)


def fit(
    trainer: Trainer,
    batches: Iterable[Sequence[Any]],
    *,
    steps: int,
    rate: float,
    validation: Validation,
    checkpoint: Checkpoint | None = None,
    keep_last: bool = False,
) -> Trained:
    """Train the trainer's weights in place, and leave them in their best (or last) state, after Ctrl-C too.

    `batches` must come in the same order each time: a run that resumes skips those that it has trained on.
    """
    run = _Run(trainer, validation, checkpoint, rate)
    interrupted = False
    try:
        with progress("Training", steps, "step") as bar:
            for step, batch in zip(range(1, steps + 1), batches, strict=False):
                if step > trainer.steps:
                    run.step(batch, rate * schedule(step, steps))
                is_due = step == trainer.steps and (step % validation.every == 0 or step == steps)
                if is_due and not run.is_measured:
                    run.measure()
                    run.save()
                elif time.monotonic() - run.saved_at > _SAVE_SECONDS:
                    run.save()
                bar.set_postfix_str(run.describe(run.curve[-1]), refresh=False)
                bar.update()
    except KeyboardInterrupt:
        interrupted = True
        say(f"Interrupted. Keeping the {'last' if keep_last else 'best'} state so far.")
        run.save()  # before measuring: a point off the schedule would change what the resumed run returns
        if not run.is_measured:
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


def epoch_batches(rows: Sequence[int], batch_size: int, rng: random.Random) -> Iterator[list[int]]:
    """Epoch after epoch, without end. Batches differ in size by at most one, so that all rows count about as much."""
    n_batches = math.ceil(len(rows) / batch_size)
    while True:
        order = rng.sample(rows, len(rows))
        for start in range(n_batches):
            yield order[start::n_batches]


class _Run:
    """The curve so far and the weights of its best point, from a checkpoint if there is one."""

    def __init__(self, trainer: Trainer, validation: Validation, checkpoint: Checkpoint | None, rate: float) -> None:
        self.trainer = trainer
        self.validation = validation
        self.checkpoint = checkpoint
        self.rate = rate
        self.saved_at = time.monotonic()
        saved = checkpoint.read() if checkpoint else None
        if checkpoint is None or saved is None:
            self.curve = [self._measure_now()]
            self.best_weights = trainer.snapshot()
            return
        try:
            self._resume(saved)
        except (KeyError, TypeError, ValueError, RuntimeError) as error:
            raise checkpoint.format.damaged(checkpoint.path, "its state is incomplete") from error
        say(f"Resuming from step {trainer.steps}, with a best {self.describe(self.best)}.")

    def _resume(self, saved: Saved) -> None:
        self.curve = [self.validation.kind(**fields) for fields in saved.curve]
        self.best_weights = saved.state["best"]
        if saved.upgraded:
            self._measure_again(self.best.step)
        self.trainer.restore(self.best_weights)  # this only checks that the saved best weights are complete
        self.trainer.resume(saved.state)

    def _measure_again(self, best_step: int) -> None:
        """Of an older curve, only the start and the best state can be measured as the points to come will be."""
        start, first_weights = self._measure_now(), self.trainer.snapshot()
        self.curve = [start]
        if best_step:
            self.trainer.restore(self.best_weights)
            self.curve.append(self.validation.measure(best_step))
        if self.best is start:
            self.best_weights = first_weights

    @property
    def best(self) -> Measurement:
        return min(self.curve, key=self._loss)

    @property
    def is_measured(self) -> bool:
        """Whether the curve has a point for the current step."""
        return bool(self.curve[-1].step == self.trainer.steps)

    def describe(self, measurement: Measurement) -> str:
        return f"loss ({self.validation.metric}) of {self._loss(measurement):.3f}"

    def step(self, batch: Sequence[Any], rate: float) -> None:
        number = self.trainer.steps + 1
        try:
            loss = self.trainer.step(batch, rate)
        except NotFinite:
            loss = math.nan
        if not math.isfinite(loss):
            raise self._not_finite(number)

    def measure(self) -> None:
        """Add a point for the current step to the curve."""
        measurement = self._measure_now()
        is_best = self._loss(measurement) < self._loss(self.best)
        weights = self.trainer.snapshot() if is_best else self.best_weights
        self.curve, self.best_weights = [*self.curve, measurement], weights  # at once, in case of Ctrl-C

    def save(self) -> None:
        if self.checkpoint and self.trainer.steps:
            state = self.trainer.state() | {"best": self.best_weights}
            self.checkpoint.write([measurement._asdict() for measurement in self.curve], state)
        self.saved_at = time.monotonic()

    def diverged(self, what: str) -> Diverged:
        self.trainer.restore(self.best_weights)
        message = f"{what}. Lower learning_rate from {self.rate:g}, and prefer bfloat16 or float32 to float16."
        return Diverged(message, Trained(self.curve, self.best, interrupted=False))

    def _loss(self, measurement: Measurement) -> float:
        return float(getattr(measurement, self.validation.metric))

    def _measure_now(self) -> Measurement:
        try:
            measurement = self.validation.measure(self.trainer.steps)
        except NotFinite as error:
            raise self._not_finite(self.trainer.steps) from error
        if not math.isfinite(self._loss(measurement)):
            raise self._not_finite(measurement.step)
        return measurement

    def _not_finite(self, step: int) -> WorkbenchError:
        if step == 0:
            return WorkbenchError("The loss is NaN before any training. Check the model's weights, and the loss.")
        return self.diverged(f"The loss turned NaN or infinite at step {step}")
