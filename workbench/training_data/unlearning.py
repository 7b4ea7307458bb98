"""`wb.unlearn`: suppress a text by negative preference optimisation (NPO; Zhang et al., 2024), and keep other text.

For each window of the text, NPO lowers −(2 / β) log sigmoid(β × the rise in its loss over the original's). That is
gradient ascent at first, and fades once the window has become unlikely. The retain loss is the KL from the original.
"""

import math
import random
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from scipy.special import expit, log_expit

from workbench.core.tokens import Tokens
from workbench.core.workers import check_same_inputs
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights
from workbench.measure.continuations import text_task
from workbench.measure.divergence import divergences
from workbench.measure.windows import take, text_windows
from workbench.support.errors import WorkbenchError, check_count, check_seed
from workbench.support.results import Result
from workbench.training import runs
from workbench.training.loop import Diverged, Validation, train
from workbench.training.losses import backpropagate
from workbench.training.trainer import Trainer, check_rate, default_rate
from workbench.training_data.recall import KNOWN, WINDOW, read_other_text, read_windows, recall

BETA, RATE = 0.1, 5  # the rate is a multiple of distillation's
RETAIN = 5.0  # the weight of the KL
# A wrecked model forgets the text too. So a state that multiplies the kept text's perplexity by this is never the best.
MAX_HARM, _RUINED = 3.0, 1000.0
_BATCH, _KEPT_TOKENS = 4, 32_768  # windows of each text in a step; the most that is read of the text to keep
_MEASURED, _MEASUREMENTS = 8, 4  # windows of that text that are held out; points on the curve


class Progress(NamedTuple):
    step: int
    loss: float  # of a token of the text
    kl: float  # from the original, on kept text that is not trained on
    objective: float  # what training lowers, which decides the state that is kept


@dataclass(frozen=True, eq=False, repr=False)
class Unlearning(Result):
    """What `wb.unlearn` did. It is the new model's `report`."""

    curve: list[Progress]
    best: Progress  # the state that was kept
    learning_rate: float
    seed: int
    interrupted: bool

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        return (
            f"Unlearned by NPO for {self.best.step} steps; learning rate {self.learning_rate:g}, seed {self.seed}. The "
            f"loss on the text went from {self.curve[0].loss:.2f} to {self.best.loss:.2f}, and the KL on other text is "
            f"{self.best.kl:.3f}.\nThat suppresses the text. wb.check_removal tests whether it comes back."
            + "\nIt was interrupted."
            * self.interrupted
        )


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
    """A new model that finds `text` unlikely, and predicts `keep` (by default the starter corpus) as before.

        wb.check_removal(model, wb.unlearn(model, "letter.txt"), "letter.txt")

    By default it takes 30 steps, or as many as two passes over the text need. The original is untouched.
    """
    check_stock_weights(model, any_family=True)
    runs.check_fits(model, None, False, offers_lora=False)
    if text is None:
        raise WorkbenchError("Give the text to unlearn: a string, a file, a folder or a list of strings.")
    unwanted, seed = read_text(text), check_seed(seed)
    forgotten, passages = read_windows(model, unwanted), read_other_text(keep, None, unwanted, "keep")
    kept = take(text_windows(model, passages, WINDOW, seed=seed), _KEPT_TOKENS)
    held = min(_MEASURED, len(kept) // 2)
    if not held:
        raise WorkbenchError(f"keep is too short. Give two passages or more than {WINDOW} tokens, or leave it out.")
    steps = max(30, math.ceil(2 * len(forgotten) / _BATCH)) if steps is None else check_count("steps", steps)
    rate = float(f"{RATE * default_rate(model):.3g}") if learning_rate is None else check_rate(learning_rate)
    check_same_inputs(model, forgotten, kept, steps, rate, seed)
    if (best := recall(model, read_windows(model, unwanted, WINDOW // 2)).max()) < KNOWN:
        warnings.warn(
            f"{model.name} does not seem to know this text: given the start of a passage, it gives the next tokens a "
            f"typical probability of {best:.0%} at most. Unlearning will only make such text unlikely.",
            stacklevel=3,
        )
    own, weights = runs.trainable(model, None, False, seed)
    original = dict(zip(forgotten, text_task(model, forgotten).values("Reading the text"), strict=True))

    def rises(windows: Sequence[Tokens]) -> np.ndarray:
        found: np.ndarray = np.array([original[each] for each in windows]) - text_task(own, windows).values(None)
        return found

    def loss(pairs: Sequence[tuple[Tokens, Tokens]], whole: Sequence[tuple[Tokens, Tokens]]) -> float:
        """NPO is a mean over windows, as in the paper, and the KL is a mean over tokens."""
        (bad, good), share = zip(*pairs, strict=True), RETAIN / sum(len(window.ids) - 1 for _, window in whole)
        rise = rises(bad)
        backpropagate(text_task(own, bad), (-2 * expit(-BETA * rise) / len(whole)).tolist())
        return _npo(rise) / len(whole) + backpropagate(text_task(own, good), [share] * len(good), model)

    sample = random.Random(seed).sample(forgotten, min(4 * _MEASURED, len(forgotten)))
    tokens = sum(len(window.ids) - 1 for window in sample)

    def measure(step: int) -> Progress:
        rise, (before, after) = rises(sample), divergences([model, own], kept[:held], "Kept text")
        penalty = RETAIN * after.kl + _RUINED * (after.perplexity > MAX_HARM * before.perplexity)
        loss = float(rise.sum() - sum(original[window] for window in sample)) / tokens
        return Progress(step, loss, after.kl, _npo(rise) / len(sample) + penalty)

    pairs = zip(_cycled(forgotten, seed), _cycled(kept[held:], seed), strict=True)
    batches = iter(lambda: list(islice(pairs, _BATCH)), None)
    validation = Validation(measure, Progress, "objective", math.ceil(steps / _MEASUREMENTS))

    def result(curve: list[Progress], best: Progress, interrupted: bool) -> Model:
        return attach_report(
            runs.finished(own, model), model, "unlearned", Unlearning(curve, best, rate, seed, interrupted)
        )

    try:
        run = train(own, Trainer(weights, loss), batches, steps=steps, rate=rate, validation=validation)
        if not run.best.step and not run.interrupted:
            raise Diverged(f"Training wrecked other text, or did not help. Lower learning_rate from {rate:g}.", run)
    except Diverged as error:
        error.keep(result(*error.trained))
        raise
    return result(*run)


def _npo(rises: np.ndarray) -> float:
    return float(-2 / BETA * log_expit(BETA * rises).sum())


def _cycled(windows: list[Tokens], seed: int) -> Iterator[Tokens]:
    rng = random.Random(seed)
    while True:
        yield from rng.sample(windows, len(windows))
