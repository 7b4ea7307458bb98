"""`wb.unlearn`: suppress a text by negative preference optimisation (NPO; Zhang et al., 2024), and keep other text.

For each window of the text, NPO lowers −(2 / β) log sigmoid(β × the rise in its loss over the original's). That is
gradient ascent at first, and fades once the window has become unlikely. The retain loss is the KL from the original.
"""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, log_expit

from workbench import Model, WorkbenchError
from workbench.studies.training_data.other_text import read_other_text
from workbench.studies.training_data.recall import KNOWN, WINDOW, read_windows, recall
from workbench.toolkit import (
    Diverged,
    Result,
    Text,
    Tokens,
    TrainableCopy,
    Trainer,
    Validation,
    attach_report,
    backpropagate,
    check_count,
    check_rate,
    check_seed,
    check_stock_weights,
    default_rate,
    divergences,
    divisible,
    fit,
    read_text,
    take,
    text_task,
    text_windows,
)

BETA = 0.1
RATE = 5  # as a multiple of `default_rate`
RETAIN = 5.0  # the weight of the KL
# A wrecked model forgets the text too. So a state that multiplies the kept text's perplexity by more than MAX_HARM
# gets a penalty, and is never the best.
MAX_HARM, _PENALTY = 3.0, 1000.0
_BATCH = 4  # windows of each text in a step
_KEPT_TOKENS = 32_768  # the most that is read of the text to keep
_HELD_OUT = 8  # the most windows of that text that are measured on, and not trained on
_MEASURED = 32  # the most windows of the text to forget that are measured on
_MEASUREMENTS = 4  # the most points on the curve after the first


class Progress(NamedTuple):
    """A point on the curve."""

    step: int
    loss: float  # of a token of the text
    kl: float  # from the original, on kept text that is not trained on
    objective: float  # what training lowers, which decides the state that is kept


@dataclass(frozen=True, eq=False, repr=False)
class Unlearning(Result):
    """What `wb.unlearn` did. It is the new model's `report`.

    Attributes:
        curve: Each point has `.step`, the text's `.loss` and the kept text's `.kl`.
        best: The point whose state was kept.
        interrupted: Whether Ctrl-C ended the run.
    """

    curve: list[Progress]
    best: Progress
    learning_rate: float
    seed: int
    interrupted: bool

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        lines = [
            f"Unlearned by NPO for {self.best.step} steps; learning rate {self.learning_rate:g}, seed {self.seed}. The "
            f"loss on the text went from {self.curve[0].loss:.2f} to {self.best.loss:.2f}, and the KL on other text is "
            f"{self.best.kl:.3f}.",
            "That suppresses the text. wb.check_removal tests whether it comes back.",
        ]
        if self.interrupted:
            lines.append("It was interrupted.")
        return "\n".join(lines)


@divisible
@torch.inference_mode(False)
def unlearn(
    model: Model,
    text: Text,
    *,
    keep: Text | None = None,
    steps: int | None = None,
    learning_rate: float | None = None,
    seed: int = 0,
) -> Model:
    """Train a copy of the model to find `text` unlikely, and to predict `keep` (by default the starter corpus) as
    before. Returns the new model, whose `report` is an `Unlearning`.

        wb.check_removal(model, wb.unlearn(model, "letter.txt"), "letter.txt")

    By default it takes 30 steps, or as many as two passes over the text need. The original is untouched.
    """
    check_stock_weights(model, any_family=True)
    TrainableCopy.check_fits(model)
    if text is None:
        raise WorkbenchError("Give the text to unlearn: a string, a file, a folder or a list of strings.")
    passages = read_text(text)
    seed = check_seed(seed)
    to_forget = read_windows(model, passages)
    held_out, to_keep = _read_kept(model, keep, passages, seed)
    steps = max(30, math.ceil(2 * len(to_forget) / _BATCH)) if steps is None else check_count("steps", steps)
    rate = float(f"{RATE * default_rate(model):.3g}") if learning_rate is None else check_rate(learning_rate)
    _warn_if_unknown(model, passages)

    trainable = TrainableCopy(model)
    objective = _UnlearningLoss(trainable, to_forget, held_out, seed)
    trainer = Trainer(trainable.model, trainable.weights, objective.loss)
    validation = Validation(objective.measure, Progress, "objective", every=math.ceil(steps / _MEASUREMENTS))

    def finish(curve: list[Progress], best: Progress, interrupted: bool) -> Model:
        report = Unlearning(curve=curve, best=best, learning_rate=rate, seed=seed, interrupted=interrupted)
        return attach_report(trainable.finished(), model, "unlearned", report)

    try:
        trained = fit(trainer, _batches(to_forget, to_keep, seed), steps=steps, rate=rate, validation=validation)
        if trained.best.step == 0 and not trained.interrupted:
            raise Diverged(f"Training wrecked other text, or did not help. Lower learning_rate from {rate:g}.", trained)
    except Diverged as error:
        error.keep(finish(error.trained.curve, error.trained.best, error.trained.interrupted))
        raise
    return finish(trained.curve, trained.best, trained.interrupted)


def _read_kept(model: Model, keep: Text | None, forgotten: list[str], seed: int) -> tuple[list[Tokens], list[Tokens]]:
    """Windows of the text to keep: those to measure on, and those to train on."""
    passages = read_other_text(keep, None, forgotten, "keep")
    windows = take(text_windows(model, passages, WINDOW, seed=seed), _KEPT_TOKENS)
    n_held_out = min(_HELD_OUT, len(windows) // 2)
    if not n_held_out:
        raise WorkbenchError(f"keep is too short. Give two passages or more than {WINDOW} tokens, or leave it out.")
    return windows[:n_held_out], windows[n_held_out:]


def _warn_if_unknown(model: Model, passages: list[str]) -> None:
    best = recall(model, read_windows(model, passages, WINDOW // 2)).max()
    if best < KNOWN:
        warnings.warn(
            f"{model.name} does not seem to know this text: given the start of a passage, it gives the next tokens a "
            f"typical probability of {best:.0%} at most. Unlearning will only make such text unlikely.",
            stacklevel=5,  # past `unlearn` and its two decorators
        )


class _WindowPair(NamedTuple):
    """A row of a batch."""

    forget: Tokens
    keep: Tokens


def _batches(to_forget: list[Tokens], to_keep: list[Tokens], seed: int) -> Iterator[list[_WindowPair]]:
    forget_stream = _shuffled_forever(to_forget, seed)
    keep_stream = _shuffled_forever(to_keep, seed)
    while True:
        yield [_WindowPair(next(forget_stream), next(keep_stream)) for _ in range(_BATCH)]


def _shuffled_forever(windows: list[Tokens], seed: int) -> Iterator[Tokens]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(windows, len(windows))


class _UnlearningLoss:
    """NPO plus the retain loss. NPO is a mean over windows, as in the paper, and the KL is a mean over tokens."""

    def __init__(self, trainable: TrainableCopy, to_forget: list[Tokens], held_out: list[Tokens], seed: int) -> None:
        self.original = trainable.base
        self.model = trainable.model
        self.held_out = held_out
        self.sample = random.Random(seed).sample(to_forget, min(_MEASURED, len(to_forget)))
        log_probs = text_task(self.original, to_forget).values("Reading the text")
        self.original_log_probs = dict(zip(to_forget, log_probs, strict=True))

    def loss(self, pairs: Sequence[_WindowPair], batch: Sequence[_WindowPair]) -> float:
        """Backpropagates some pairs' part of a batch's objective, and returns it."""
        to_forget = [pair.forget for pair in pairs]
        rises = self._rises(to_forget)
        slopes = -2 * expit(-BETA * rises) / len(batch)  # of NPO, with respect to each window's loss
        backpropagate(text_task(self.model, to_forget), slopes.tolist())

        to_keep = [pair.keep for pair in pairs]
        weight = RETAIN / _count_targets([pair.keep for pair in batch])
        retain_loss = backpropagate(text_task(self.model, to_keep), [weight] * len(to_keep), self.original)
        return _summed_npo(rises) / len(batch) + retain_loss

    def measure(self, step: int) -> Progress:
        rises = self._rises(self.sample)
        original_loss = -sum(self.original_log_probs[window] for window in self.sample)
        loss = float(original_loss + rises.sum()) / _count_targets(self.sample)
        before, after = divergences([self.original, self.model], self.held_out, "Kept text")
        retain_loss = RETAIN * after.kl
        if after.perplexity > MAX_HARM * before.perplexity:
            retain_loss += _PENALTY
        objective = _summed_npo(rises) / len(self.sample) + retain_loss
        return Progress(step=step, loss=loss, kl=after.kl, objective=objective)

    def _rises(self, windows: Sequence[Tokens]) -> np.ndarray:
        """How far each window's summed loss is above the original's."""
        before = np.array([self.original_log_probs[window] for window in windows])
        rises: np.ndarray = before - text_task(self.model, windows).values(None)
        return rises


def _summed_npo(rises: np.ndarray) -> float:
    return float(-2 / BETA * log_expit(BETA * rises).sum())


def _count_targets(windows: Sequence[Tokens]) -> int:
    return sum(len(window.ids) - 1 for window in windows)
