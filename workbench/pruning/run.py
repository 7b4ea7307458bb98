"""A training run: its loop, its held-out curve, its best state, and stopping and resuming it."""

import math
import time
from collections.abc import Iterator
from typing import NamedTuple

from workbench.core import launch
from workbench.core.interrupts import stopping_together
from workbench.core.progress import progress, say
from workbench.core.tokens import Tokens
from workbench.errors import WorkbenchError
from workbench.pruning.checkpoints import Checkpoint
from workbench.pruning.divergence import fits
from workbench.pruning.training import Trainer, schedule

_SAVE_SECONDS = 600  # the most work that a killed run loses, besides a step


class Evaluation(NamedTuple):
    """The student on held-out text, after some training."""

    step: int
    tokens: int
    kl: float
    perplexity: float
    teacher_perplexity: float


class Run:
    def __init__(
        self, trainer: Trainer, held_out: list[Tokens], store: Checkpoint | None, rate: float, batch_tokens: int
    ) -> None:
        self.trainer, self.held_out, self.store, self.rate, self.size = trainer, held_out, store, rate, batch_tokens
        self.saved_at = time.monotonic()
        if store and (saved := store.read()):
            try:
                self.curve, self.weights = [Evaluation(**point) for point in saved[0]], saved[1]["best"]
                trainer.restore(self.weights)  # only to see that they are whole
                trainer.resume(saved[1])
                say(f"Resuming from step {trainer.steps}, with a best held-out KL of {self.best.kl:.3f}.")
            except (KeyError, TypeError, ValueError, RuntimeError) as error:
                raise store.damaged() from error
        else:
            self.curve, self.weights = [self._point()], trainer.snapshot()

    @property
    def best(self) -> Evaluation:
        """The point whose state `weights` holds."""
        return min(self.curve, key=self._score)

    def train(self, batches: Iterator[list[Tokens]], steps: int, every: int) -> bool:
        """Leaves the trainer in the best state. Returns whether it was interrupted."""
        trainer, interrupted = self.trainer, False
        try:
            with progress("Distilling", steps, "step") as bar, stopping_together() as check:
                for step, windows in zip(range(1, steps + 1), batches, strict=False):
                    if step > trainer.steps:
                        _check_finite(trainer.step(windows, self.rate * schedule(step, steps)), step, self.rate)
                    due = step == trainer.steps and (step % every == 0 or step == steps) and self._measure()
                    if due or time.monotonic() - self.saved_at > _SAVE_SECONDS:
                        self._save()
                    bar.set_postfix_str(f"held-out KL {self.curve[-1].kl:.3f}", refresh=False)
                    bar.update()
                    check()
        except KeyboardInterrupt:
            interrupted = True
            say("Interrupted. Keeping the best state so far.")
            self._save()  # first: a point off the schedule would change what the resumed run returns
            self._measure()
        trainer.restore(self.weights)
        trainer.optimizer.state.clear()
        return interrupted

    def _score(self, point: Evaluation) -> float:
        return point.kl if self.trainer.loss == "kl" else point.perplexity

    def _point(self) -> Evaluation:
        step = self.trainer.steps
        theirs, own = fits([self.trainer.teacher, self.trainer.model], self.held_out, "Held-out text")
        _check_finite(own.kl + own.loss, step, self.rate)
        return Evaluation(step, step * self.size, own.kl, own.perplexity, theirs.perplexity)

    def _measure(self) -> bool:
        """Adds the present state to the curve, unless it is there."""
        if self.trainer.steps == self.curve[-1].step:
            return False
        point = self._point()
        better = self._score(point) < self._score(self.best)
        self.curve, self.weights = [*self.curve, point], self.trainer.snapshot() if better else self.weights
        return True

    def _save(self) -> None:
        if self.store and self.trainer.steps and launch.leads():
            self.store.write([point._asdict() for point in self.curve], self.trainer.state() | {"best": self.weights})
        self.saved_at = time.monotonic()


def _check_finite(loss: float, step: int, rate: float) -> None:
    if not math.isfinite(loss):
        fix = (
            f"Lower learning_rate from {rate:g}" if step else "A model gives NaN before any training: check its weights"
        )
        raise WorkbenchError(
            f"The loss turned NaN or infinite at step {step}. {fix}, and prefer bfloat16 or float32 to float16. "
            "The student is unchanged."
        )
