"""The test of influence scores: train again without some examples, and see whether the margins move as predicted."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd

from workbench import Case, Model
from workbench.studies.training_data.records import RecordedRun
from workbench.toolkit import MarginTask, Result, table


class RetrainingTrial(NamedTuple):
    """One run without some examples."""

    chosen_by: str  # a method, or "random"
    rows: list[int]  # the examples that were dropped
    predicted: float | None  # the change in the mean margin, by the scores under test, if they are in its units
    change: float  # the real one
    accuracy: float


@dataclass(frozen=True, eq=False, repr=False)
class Retraining(Result):
    """What really happens to the cases when a run is repeated without some examples. `Influence.retrain` returns it.

    Attributes:
        margin, accuracy: The cases' mean margin and accuracy, with all the examples.
        trials: The tested scores' first. Each has `.chosen_by`, the dropped `.rows`, the `.predicted` and the real
            `.change` in the mean margin, and `.accuracy`.
        model: The model that the first trial trained.
        interrupted: Whether Ctrl-C left out some trials.
    """

    margin: float
    accuracy: float
    trials: list[RetrainingTrial]
    interrupted: bool
    model: Model = field(compare=False)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.trials).astype({"predicted": float})

    def __repr__(self) -> str:
        first = self.trials[0]
        summary = (
            f"With all examples, the mean margin is {self.margin:+.3f} and {self.accuracy:.0%} of the cases are right. "
            f"Without the top {len(first.rows)}, it changes by {first.change:+.3f}."
        )
        random_changes = [abs(trial.change) for trial in self.trials if trial.chosen_by == "random"]
        if random_changes:
            summary += f" Without as many random ones, it changes by at most {max(random_changes):.3f}."
        rows = [
            {
                "chosen by": trial.chosen_by,
                "dropped": len(trial.rows),
                "predicted": "" if trial.predicted is None else f"{trial.predicted:+.3f}",
                "real": f"{trial.change:+.3f}",
                "right": f"{trial.accuracy:.0%}",
            }
            for trial in self.trials
        ]
        lines = [summary, table(pd.DataFrame(rows))]
        if self.interrupted:
            lines.append("It was interrupted.")
        return "\n".join(lines)


def retrain_without(
    record: RecordedRun,
    cases: list[Case],
    rows_by_method: Mapping[str, list[int]],
    predicted: np.ndarray | None,
    controls: int,
    seed: int,
) -> Retraining:
    """A trial for each method's rows, and `controls` trials with as many random rows as the first method has.

    `predicted` is the change in the mean margin that dropping each example should make.
    """
    plans = list(rows_by_method.items())
    _, tested_rows = plans[0]
    rng = random.Random(seed)
    for _ in range(controls):
        plans.append(("random", rng.sample(record.recipe.rows, len(tested_rows))))

    # The run with all examples is repeated too, so that no change is due to another machine or to later rounding.
    before = MarginTask(record.retrain([], "Retraining with all"), cases).values()
    trials: list[RetrainingTrial] = []
    try:
        for number, (chosen_by, rows) in enumerate(plans, 1):
            model = record.retrain(rows, f"Retraining {number} of {len(plans)}")
            if number == 1:
                first_model = model
            after = MarginTask(model, cases).values()
            del model  # before the next one is made
            trial = RetrainingTrial(
                chosen_by=chosen_by,
                rows=rows,
                predicted=None if predicted is None else float(predicted[rows].sum()),
                change=float((after - before).mean()),
                accuracy=float((after > 0).mean()),
            )
            trials.append(trial)
    except KeyboardInterrupt:
        if not trials:
            raise
    return Retraining(
        margin=float(before.mean()),
        accuracy=float((before > 0).mean()),
        trials=trials,
        interrupted=len(trials) < len(plans),
        model=first_model,
    )
