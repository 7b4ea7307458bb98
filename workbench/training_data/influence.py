"""`wb.influence`: which training examples raised or lowered a margin."""

from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

import numpy as np
import pandas as pd
import torch

from workbench.core.hooks import hooks_in
from workbench.core.workers import broadcast, check_same_inputs
from workbench.inputs.examples import Columns, Example, Examples, digest, example_text, read_examples
from workbench.inputs.reading import Cases
from workbench.loading import memory
from workbench.loading.load import ModelSource
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed, is_out_of_memory
from workbench.support.results import Result, table
from workbench.training.examples import check_examples
from workbench.training.runs import check_fits, count_trained
from workbench.training_data import curvature, unrolling
from workbench.training_data.matching import matching_scores
from workbench.training_data.queries import Queries
from workbench.training_data.records import Record, as_trained, find_record
from workbench.training_data.retraining import Retraining, retrain_without

METHODS = ("ekfac", "unrolled", "gradient", "bm25")
_QUERY_BYTES = 2**31  # the most for the queries that are traced together, unless one needs more
_SHOWN = 5


@dataclass(frozen=True, eq=False, repr=False)
class Influence(Result):
    """A positive score means that training on the example raised the margin."""

    method: str
    scores: np.ndarray  # [case, example], or with `mean` a single row
    margins: np.ndarray  # [case]
    damped: float  # for "unrolled", the share of the steps in which the derivative grew too fast to be kept exact
    examples: list[Example] = field(compare=False)
    _task: MarginTask = field(compare=False)
    _base: ModelSource | None = field(compare=False)

    @property
    def mean(self) -> np.ndarray:
        """[example]: the influence on the mean margin."""
        means: np.ndarray = self.scores.mean(0)
        return means

    def helpful(self, k: int = 10) -> list[int]:
        """The rows of up to `k` examples that raised the mean margin, the most first."""
        return _top(self.mean, k)

    def harmful(self, k: int = 10) -> list[int]:
        """The same for those that lowered it."""
        return _top(-self.mean, k)

    def retrain(
        self, k: int = 10, *, side: Literal["harmful", "helpful"] = "harmful", controls: int = 3, seed: int = 0
    ) -> Retraining:
        """The test: repeat the run without the top `k` examples, without each rival's, and without random ones."""
        check_choice("side", side, ("harmful", "helpful"))
        check_count("controls", controls, 0)
        record, sign = find_record(self._task.model, self.examples, self._base), 1 if side == "helpful" else -1
        if check_count("k", k) >= len(record.recipe.rows):
            raise WorkbenchError(
                f"k must be below the {len(record.recipe.rows)} examples that were trained on, not {k}."
            )
        trained, picks = np.isin(range(len(self.examples)), record.recipe.rows), {}
        for method in dict.fromkeys([self.method, "gradient", "bm25"]):
            own = self if method == self.method else _influence(self._task, self.examples, method, True, None, seed)
            picks[method] = _top(sign * own.mean * trained, k)
        if not picks[self.method]:
            raise WorkbenchError(f"No training example is {side} for these cases, so there is none to drop.")
        predicted = -self.mean if self.method in ("unrolled", "ekfac") else None
        return retrain_without(record, self._task.cases, picks, predicted, controls, check_seed(seed))

    def to_frame(self) -> pd.DataFrame:
        """Every example, from the most harmful to the most helpful."""
        frame = pd.DataFrame({"row": range(len(self.examples)), "score": self.mean})
        frame["text"] = list(map(example_text, self.examples))
        return frame.sort_values("score", kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        lines = [
            f"Influence ({self.method}) of {len(self.examples):,} examples on {len(self.margins)} cases, whose mean "
            f"margin is {self.margins.mean():+.2f}. These are predictions until .retrain() has tested them."
        ]
        if self.damped:
            lines.append(f"The run is rough, so its derivative was damped in {self.damped:.0%} of the steps.")
        for name, rows in (("harmful", self.harmful(_SHOWN)), ("helpful", self.helpful(_SHOWN))):
            cells = [(row, f"{self.mean[row]:+.3g}", f"{example_text(self.examples[row])!r:<80.80}") for row in rows]
            lines += [f"The most {name}:", table(pd.DataFrame(cells, columns=["row", "score", "text"]))] if rows else []
        return "\n".join(lines)


def _top(scores: np.ndarray, k: int) -> list[int]:
    return [int(row) for row in np.argsort(-scores, kind="stable")[: check_count("k", k, 0)] if scores[row] > 0]


def influence(
    model: Model,
    examples: Examples,
    cases: Cases,
    *,
    method: Literal["unrolled", "ekfac", "gradient", "bm25"] | None = None,
    mean: bool = False,
    base: ModelSource | None = None,
    seed: int = 0,
    columns: Columns | None = None,
) -> Influence:
    """How much training on each example raised each case's margin. Test it with the result's `retrain`.

        wb.influence(wb.finetune(model, examples), examples, cases, mean=True).harmful(10)

    The default, "ekfac", takes any model and any examples. For a model from `wb.finetune`, "unrolled" differentiates
    through the run itself. That is far more accurate on a short, smooth run, but needs the run's own examples, and
    costs about three runs for each case; `mean` traces only the cases' mean margin, at the cost of one. `base` is the
    model that the run started from, if this one was saved and that one is not on the hub. "gradient" and "bm25" are
    the rivals.
    """
    task, listed = MarginTask(model, cases), as_trained(model, read_examples(examples, columns))
    chosen = "ekfac" if method is None else method
    check_choice("method", chosen, METHODS)
    try:
        return _influence(task, listed, chosen, bool(mean), base, check_seed(seed))
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    raise WorkbenchError(f"Memory ran out in influence ({chosen}). Split the longest examples, or use a larger device.")


def _influence(
    task: MarginTask, examples: list[Example], method: str, mean: bool, base: ModelSource | None, seed: int
) -> Influence:
    model, queries = task.model, Queries(task.cases, mean)
    check_same_inputs(model, digest(examples), task.tokenized, method, mean, seed)
    margins, damped = task.values(), 0.0
    if method == "unrolled":
        record = find_record(model, examples, base)
        (scores, damped), base = _unrolled(model, record, queries), record.base
    elif method == "bm25":
        scores = matching_scores(examples, task.cases, margins, mean)
    else:
        check_examples(model, examples)
        fixed, each = curvature.bytes_needed(model)
        at_once = _at_once(model, method, fixed * (method == "ekfac"), each)
        scores = curvature.gradient_scores(model, examples, queries, at_once, method == "ekfac", seed)
    return Influence(method, scores, margins, damped, examples, task, base)


@torch.inference_mode(False)
def _unrolled(model: Model, record: Record, queries: Queries) -> tuple[np.ndarray, float]:
    if not record.steps:
        raise WorkbenchError(f"The run that made {model.name} ended before its first step. Fine-tune it again.")
    if hooks_in(model.hf):
        raise WorkbenchError("The run that is traced had no hooks. Leave the `with` block, or use method='ekfac'.")
    size = count_trained(record.base, record.recipe.lora, record.recipe.embeddings)
    check_fits(record.base, record.recipe.lora, record.recipe.embeddings)
    run = record.start()
    longest = max(int(run.task([row]).n_targets[0]) for row in record.recipe.rows)
    at_once = _at_once(model, "unrolled", *unrolling.bytes_needed(size, longest * model.encoder.vocabulary))
    with TemporaryDirectory(prefix="workbench-") as folder:
        trajectory = unrolling.Trajectory(run, record.steps, Path(folder))
        record.check_repeats(run, model)
        return unrolling.unrolled_scores(trajectory, queries, at_once)


def _at_once(model: Model, method: str, fixed: int, each: int) -> int:
    """How many queries to trace together."""
    free = int(broadcast(np.array([memory.free_bytes(model.device)]))[0])
    if fixed + each > free:
        raise WorkbenchError(
            f"Influence ({method}) on {model.name} needs about {(fixed + each) / 1e9:.1f} GB, and {free / 1e9:.1f} GB "
            f"is free on {model.device}. Use a larger device or shorter examples, "
            "or trace a run that was fine-tuned with lora=8."
        )
    return max(min(_QUERY_BYTES, (free - fixed) // 2) // each, 1)
