"""Several edits to one model, measured on the same cases and text."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.inputs.cases import Case
from workbench.inputs.reading import Cases
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.measure.margins import MarginTask
from workbench.measure.perplexity import perplexity_of
from workbench.measure.windows import take, text_windows
from workbench.repair.evidence import Accuracy, accuracies
from workbench.support.errors import WorkbenchError, check_count, check_seed
from workbench.support.results import Result, table

UNEDITED = "unedited"


@dataclass(frozen=True, eq=False, repr=False)
class EditComparison(Result):
    """Each dict is keyed by the edit's name, with "unedited" first."""

    cases: list[Case]
    margins: dict[str, np.ndarray]
    overall: dict[str, Accuracy]  # `before` is the unedited model's
    by_group: dict[str, dict[str, Accuracy]]
    perplexities: dict[str, float]  # empty without text
    first_case: str = field(default="", compare=False)  # how its prompt and answers were joined

    def to_frame(self) -> pd.DataFrame:
        """Accuracy and its change for each edit and group, with the ends of their 95% intervals."""
        rows = []
        for name, overall in self.overall.items():
            for entry in (overall, *self.by_group[name].values()):
                row: dict[str, Any] = {"edit": name, "group": entry.group, "cases": entry.n_cases}
                for column, estimate in (("accuracy", entry.after), ("change", entry.change)):
                    row |= dict(zip((column, f"{column}_low", f"{column}_high"), estimate, strict=True))
                rows.append(row)
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        rows = []
        for name, overall in self.overall.items():
            row = {"edit": name, "accuracy": str(overall.after), "change": str(overall.change)}
            row["margin"] = f"{self.margins[name].mean():+.2f}"
            if self.perplexities:
                row["perplexity"] = f"{self.perplexities[name] / self.perplexities[UNEDITED] - 1:+.1%}"
            rows.append(row)
        return f"On {len(self.cases)} cases, with 95% intervals:\n{table(pd.DataFrame(rows))}\n{self.first_case}"


def compare_edits(
    model: Model,
    cases: Cases,
    edits: Mapping[str, AbstractContextManager[Any]] | None = None,
    *,
    text: Text | None = None,
    text_tokens: int = 2048,
    seed: int = 0,
) -> EditComparison:
    """Accuracy by group, with intervals, without an edit and inside each of some `with` blocks.

        wb.compare_edits(model, cases, {"repair": repair.applied(model), "dates": dates.suppressed(model)})

    With `text`, it also measures perplexity on up to `text_tokens` of it. `seed` is for the bootstrap.
    """
    task, edits, seed = MarginTask(model, cases), {} if edits is None else edits, check_seed(seed)
    check_count("text_tokens", text_tokens, 2)
    if not isinstance(edits, Mapping) or not all(isinstance(each, AbstractContextManager) for each in edits.values()):
        raise WorkbenchError(
            "edits must be a dict of names and `with` blocks, such as {'mine': wb.ablate(model, ...)}."
        )
    if UNEDITED in edits:
        raise WorkbenchError(f"The name {UNEDITED!r} is taken by the model as it is. Choose another.")
    windows = [] if text is None else take(text_windows(model, read_text(text), 512), text_tokens)
    margins, success, perplexities = {}, {}, {}
    blocks: dict[str, Any] = {UNEDITED: nullcontext()} | {str(name): block for name, block in edits.items()}
    for name, block in blocks.items():
        with block:
            margins[name], success[name] = task.measure(f"Scoring, {name}")
            if windows:
                perplexities[name] = float(perplexity_of(model, windows))
    found = {name: accuracies(task.cases, success[UNEDITED], now, seed) for name, now in success.items()}
    overall = {name: entries[0] for name, entries in found.items()}
    by_group = {name: {entry.group: entry for entry in entries[1:]} for name, entries in found.items()}
    return EditComparison(task.cases, margins, overall, by_group, perplexities, task.first_case)
