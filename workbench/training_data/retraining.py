"""The test of influence scores: train again without some examples, and see whether the margins move as predicted."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench.inputs.cases import Case
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask, is_right
from workbench.support.results import Result, table
from workbench.training_data.records import Record


class Trial(NamedTuple):
    chosen_by: str  # a method, or "random"
    rows: list[int]  # the examples that were dropped
    predicted: float | None  # the change in the mean margin, by the scores under test, if they are in its units
    change: float  # the real one
    accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class Retraining(Result):
    """The first trial is that of the scores under test, and `model` is the model that it trained."""

    margin: float  # the mean, with all the examples
    accuracy: float
    trials: list[Trial]
    interrupted: bool
    model: Model = field(compare=False)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.trials).astype({"predicted": float})

    def __repr__(self) -> str:
        own, randoms = self.trials[0], [abs(trial.change) for trial in self.trials if trial.chosen_by == "random"]
        rows = [
            (by, len(rows), "" if predicted is None else f"{predicted:+.3f}", f"{change:+.3f}", f"{accuracy:.0%}")
            for by, rows, predicted, change, accuracy in self.trials
        ]
        lines = [
            f"With all examples, the mean margin is {self.margin:+.3f} and {self.accuracy:.0%} of the cases are right. "
            f"Without the top {len(own.rows)}, it changes by {own.change:+.3f}."
            + (f" Without as many random ones, it changes by at most {max(randoms):.3f}." if randoms else ""),
            table(pd.DataFrame(rows, columns=["chosen by", "dropped", "predicted", "real", "right"])),
        ]
        return "\n".join(lines + ["It was interrupted."] * self.interrupted)


def retrain_without(
    record: Record,
    cases: list[Case],
    picks: Mapping[str, list[int]],
    predicted: np.ndarray | None,
    controls: int,
    seed: int,
) -> Retraining:
    """The run with all examples is repeated too, so that no change is due to another machine or to later rounding."""
    rng, count = random.Random(seed), len(next(iter(picks.values())))
    plans = [*picks.items(), *(("random", rng.sample(record.recipe.rows, count)) for _ in range(controls))]
    before = MarginTask(record.retrain([], "Retraining with all"), cases).values()
    trials: list[Trial] = []
    try:
        for name, rows in plans:
            model = record.retrain(rows, f"Retraining {len(trials) + 1} of {len(plans)}")
            if not trials:
                first = model
            after, expected = (
                MarginTask(model, cases).values(),
                None if predicted is None else float(predicted[rows].sum()),
            )
            trials.append(Trial(name, rows, expected, float((after - before).mean()), float(is_right(after).mean())))
            del model
    except KeyboardInterrupt:
        if not trials:
            raise
    return Retraining(float(before.mean()), float(is_right(before).mean()), trials, len(trials) < len(plans), first)
