"""`wb.influence`: which training examples raised or lowered a margin."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import numpy as np
import pandas as pd
import torch

from workbench import Model, WorkbenchError
from workbench.studies.training_data import curvature, unrolling
from workbench.studies.training_data.matching import matching_scores
from workbench.studies.training_data.queries import Queries
from workbench.studies.training_data.records import RecordedRun, as_trained, check_repeats, find_record
from workbench.studies.training_data.retraining import Retraining, retrain_without
from workbench.studies.training_data.trajectory import Trajectory
from workbench.toolkit import (
    Cases,
    ExampleTask,
    MarginTask,
    ModelSource,
    PathLike,
    Result,
    TrainableCopy,
    check_choice,
    check_count,
    check_seed,
    divisible,
    example_text,
    free_bytes,
    hooks_in,
    in_parts,
    is_out_of_memory,
    read_examples,
    table,
)

METHODS = ("ekfac", "unrolled", "gradient", "bm25")
RIVALS = ("gradient", "bm25")  # their scores only rank, and predict no change in the margin
_QUERY_BYTES = 2**31  # the most for the queries that are traced together, unless one needs more
_SHOWN = 5  # examples on each side


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Result):
    """What `wb.influence` found. A positive score means that training on the example raised the margin.

    Attributes:
        scores: [case, example], or with `mean=True` a single row.
        mean: [example], the influence on the mean margin.
        harmful, helpful: The rows of the `k` examples that most lowered or raised it.
        retrain: Tests the scores by training without the top examples.
        examples: The examples as they were read, by row.
        margins: [case], the model's own.
        method: The method that gave the scores.
        damped: For "unrolled", the share of steps whose derivative was limited.
    """

    method: str
    scores: np.ndarray
    margins: np.ndarray
    damped: float
    examples: list[Any] = field(compare=False)
    _task: MarginTask = field(compare=False)
    _base: ModelSource | None = field(compare=False)

    @property
    def mean(self) -> np.ndarray:
        means: np.ndarray = self.scores.mean(0)
        return means

    def helpful(self, k: int = 10) -> list[int]:
        """Returns the rows of up to `k` examples that raised the mean margin, the most helpful first."""
        return _top_rows(self.mean, k)

    def harmful(self, k: int = 10) -> list[int]:
        """Returns the rows of up to `k` examples that lowered the mean margin, the most harmful first."""
        return _top_rows(-self.mean, k)

    @divisible
    def retrain(
        self, k: int = 10, *, side: Literal["harmful", "helpful"] = "harmful", controls: int = 3, seed: int = 0
    ) -> Retraining:
        """Test the scores: repeat the run without the top `k` examples, without each rival's, and without random ones.
        Returns a `Retraining`, with the real change in the mean margin beside the predicted one.
        """
        check_choice("side", side, ("harmful", "helpful"))
        check_count("controls", controls, 0)
        record = find_record(self._task.model, self.examples, self._base)
        trained_rows = record.recipe.rows
        if check_count("k", k) >= len(trained_rows):
            raise WorkbenchError(f"k must be below the {len(trained_rows)} examples that were trained on, not {k}.")

        scores_by_method = {self.method: self.mean}
        for rival in RIVALS:
            if rival != self.method:
                scores_by_method[rival] = _trace(self._task, self.examples, rival, mean=True, base=None, seed=seed).mean
        sign = 1 if side == "helpful" else -1
        is_trained = np.isin(range(len(self.examples)), trained_rows)
        rows_by_method = {}
        for method, scores in scores_by_method.items():
            rows_by_method[method] = _top_rows(np.where(is_trained, sign * scores, 0), k)
        if not rows_by_method[self.method]:
            raise WorkbenchError(f"No training example is {side} for these cases, so there is none to drop.")

        predicted = None if self.method in RIVALS else -self.mean
        return retrain_without(record, self._task.cases, rows_by_method, predicted, controls, check_seed(seed))

    def to_frame(self) -> pd.DataFrame:
        """Every example, from the most harmful to the most helpful."""
        texts = [example_text(example) for example in self.examples]
        frame = pd.DataFrame({"row": range(len(texts)), "score": self.mean, "text": texts})
        return frame.sort_values("score", kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        lines = [
            f"Influence ({self.method}) of {len(self.examples):,} examples on {len(self.margins)} cases, whose mean "
            f"margin is {self.margins.mean():+.2f}. These are predictions until .retrain() has tested them."
        ]
        if self.damped:
            lines.append(f"The run is rough, so its derivative was damped in {self.damped:.0%} of the steps.")
        for side, rows in {"harmful": self.harmful(_SHOWN), "helpful": self.helpful(_SHOWN)}.items():
            if rows:
                scores = [f"{score:+.3g}" for score in self.mean[rows]]
                texts = [f"{example_text(self.examples[row])!r:<80.80}" for row in rows]
                lines += [f"The most {side}:", table(pd.DataFrame({"row": rows, "score": scores, "text": texts}))]
        return "\n".join(lines)


def _top_rows(scores: np.ndarray, k: int) -> list[int]:
    """Those of the `k` highest scores that are above zero."""
    order = np.argsort(-scores, kind="stable")
    return [int(row) for row in order[: check_count("k", k, 0)] if scores[row] > 0]


@divisible
def influence(
    model: Model,
    examples: PathLike | Iterable[Any],
    cases: Cases,
    *,
    method: Literal["unrolled", "ekfac", "gradient", "bm25"] | None = None,
    mean: bool = False,
    base: ModelSource | None = None,
    seed: int = 0,
    columns: Mapping[str, Any] | None = None,
) -> Influence:
    """Estimate how much training on each example raised each case's margin. Returns an `Influence`, whose `retrain`
    tests the scores.

        wb.influence(wb.finetune(model, examples), examples, cases, mean=True).harmful(10)

    The default, "ekfac", takes any model and any examples. For a model from `wb.finetune`, "unrolled" differentiates
    through the run itself. That is far more accurate on a short, smooth run, but needs the run's own examples, and
    costs about three runs for each case; `mean` traces only the cases' mean margin, at the cost of one. `base` is the
    model that the run started from, if this one was saved and that one is not on the hub. "gradient" and "bm25" are
    the rivals.

    "unrolled" needs the model that the run started from; pass it as `base` for a saved model whose base is not on the
    hub. `retrain` takes seven runs.
    """
    task = MarginTask(model, cases)
    all_examples = as_trained(model, read_examples(examples, columns))
    if method is None:
        method = "ekfac"
    check_choice("method", method, METHODS)
    try:
        return _trace(task, all_examples, method, mean=bool(mean), base=base, seed=check_seed(seed))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    # Raised outside the handler, as the first error's traceback would keep the memory in use.
    raise WorkbenchError(f"Memory ran out in influence ({method}). Split the longest examples, or use a larger device.")


def _trace(
    task: MarginTask, examples: list[Any], method: str, *, mean: bool, base: ModelSource | None, seed: int
) -> Influence:
    queries = Queries(task.cases, mean)
    margins = task.values()
    damped = 0.0
    if method == "unrolled":
        record = find_record(task.model, examples, base)
        base = record.base  # so that `retrain` need not load it again
        scores, damped = _by_unrolling(task.model, record, queries)
    elif method == "bm25":
        scores = matching_scores(examples, task.cases, margins, mean)
    else:
        scores = _by_gradients(task.model, examples, queries, method, seed)
    return Influence(
        method=method, scores=scores, margins=margins, damped=damped, examples=examples, _task=task, _base=base
    )


def _by_gradients(model: Model, examples: list[Any], queries: Queries, method: str, seed: int) -> np.ndarray:
    rows = ExampleTask.checked_rows(model, examples)
    curved = method == "ekfac"
    fixed_bytes = curvature.curvature_bytes(model) if curved else 0
    at_once = _queries_at_once(model, examples, method, fixed_bytes, curvature.query_bytes(model))
    return curvature.gradient_scores(model, examples, rows, queries, at_once=at_once, curved=curved, seed=seed)


@torch.inference_mode(False)
def _by_unrolling(model: Model, record: RecordedRun, queries: Queries) -> tuple[np.ndarray, float]:
    if not record.steps:
        raise WorkbenchError(f"The run that made {model.name} ended before its first step. Fine-tune it again.")
    if hooks_in(model.hf):
        raise WorkbenchError("The run that is traced had no hooks. Leave the `with` block, or use method='ekfac'.")
    TrainableCopy.check_fits(record.base, record.recipe.lora, record.recipe.embeddings, offer_lora=True)
    run = record.start()
    fixed_bytes = unrolling.walk_bytes(run)
    at_once = _queries_at_once(model, record.examples, "unrolled", fixed_bytes, unrolling.query_bytes(run))
    with TemporaryDirectory(prefix="workbench-") as folder:
        trajectory = Trajectory(run, record.steps, Path(folder))
        check_repeats(run, model)
        return unrolling.unrolled_scores(trajectory, queries, at_once)


def _queries_at_once(model: Model, examples: Sequence[Any], method: str, fixed_bytes: int, query_bytes: int) -> int:
    """How many queries to trace together. Every part of the examples must be run for the same ones."""
    free = min(in_parts(model, examples, lambda part: free_bytes(model.device)))
    needed = fixed_bytes + query_bytes
    if needed > free:
        raise WorkbenchError(
            f"Influence ({method}) on {model.name} needs about {needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
            f"is free on {model.device}. Use a larger device or shorter examples, "
            "or trace a run that was fine-tuned with lora=8."
        )
    room = min(_QUERY_BYTES, (free - fixed_bytes) // 2)
    return max(room // query_bytes, 1)
