"""Several edits to one model, measured on the same cases and text."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench.core.hooks import edits_reach_text
from workbench.inputs.cases import Case
from workbench.inputs.reading import Cases, read_cases
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model, check_model
from workbench.measure.asking import evaluate, evaluate_cases
from workbench.measure.evaluation import Evaluation
from workbench.measure.margins import MarginTask
from workbench.measure.perplexity import perplexity_of
from workbench.measure.scoring import score_task
from workbench.measure.windows import take, text_windows
from workbench.repair.evidence import Accuracy, accuracies
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.results import Result, table

UNEDITED = "unedited"


@dataclass(frozen=True, eq=False, repr=False)
class EditComparison(Result):
    """Each dict is keyed by the edit's name, with "unedited" first."""

    cases: list[Case]
    margins: dict[str, np.ndarray]  # empty if replies were judged
    overall: dict[str, Accuracy]  # `before` is the unedited model's
    by_group: dict[str, dict[str, Accuracy]]
    perplexities: dict[str, float]  # empty without text; NaN for an edit that acts only at the end
    first_case: str = field(default="", compare=False)  # how its prompt and answers were joined
    results: dict[str, Any] = field(default_factory=dict, compare=False)  # each edit's Scores, or its Evaluation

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
            if self.margins:
                row["margin"] = f"{self.margins[name].mean():+.2f}"
            else:
                row |= _about_replies(self.results[name])
            if self.perplexities:
                rise = self.perplexities[name] / self.perplexities[UNEDITED] - 1
                row["perplexity"] = "not measured" if np.isnan(rise) else f"{rise:+.1%}"
            rows.append(row)
        more = pd.DataFrame([{"edit": name} | each.robustness() for name, each in self.results.items()]).map(str)
        tables = "\n".join(map(table, [pd.DataFrame(rows).fillna("0.0%"), *[more] * (more.shape[1] > 1)]))
        if np.isnan(list(self.perplexities.values())).any():
            tables += "\nPerplexity cannot show the harm of an edit that acts only at generated or last tokens."
        return f"On {len(self.cases)} cases, with 95% intervals:\n{tables}\n{self.first_case}"


def _about_replies(found: Evaluation) -> dict[str, str]:
    shares = {name: (found.outcomes == name).mean() for name in ("wrong", "no answer")}
    if found.unread.any():
        shares["of which unread"] = found.unread.mean()
    if found.samples > 1:
        shares |= {f"pass@{found.samples}": found.pass_at(found.samples), "majority": found.majority}
    return {name: f"{share:.1%}" for name, share in shares.items()}


def compare_edits(
    model: Model,
    cases: Cases,
    edits: Mapping[str, AbstractContextManager[Any]] | None = None,
    *,
    replies: bool | Mapping[str, Any] = False,
    text: Text | None = None,
    text_tokens: int = 2048,
    seed: int = 0,
) -> EditComparison:
    """Accuracy by group, with intervals, without an edit and inside each of some `with` blocks.

        wb.compare_edits(model, cases, {"repair": repair.applied(model), "dates": dates.suppressed(model)})

    `replies=True` judges generated replies instead of margins, and a dict such as {"samples": 8} passes arguments to
    `wb.evaluate`. With `text`, it also measures perplexity on up to `text_tokens` of it. `seed` is for the bootstrap,
    and for samples.
    """
    check_model(model)
    listed, edits, seed = read_cases(cases), {} if edits is None else edits, check_seed(seed)
    options: dict[str, Any] = {"seed": seed, **(replies if isinstance(replies, Mapping) else {})}
    for option in options:
        check_choice("Each key of replies", option, list(inspect.signature(evaluate).parameters)[2:])
    task = MarginTask(model, listed) if replies in (False, None) else None
    check_count("text_tokens", text_tokens, 2)
    if not isinstance(edits, Mapping) or not all(isinstance(each, AbstractContextManager) for each in edits.values()):
        raise WorkbenchError(
            "edits must be a dict of names and `with` blocks, such as {'mine': wb.ablate(model, ...)}."
        )
    if UNEDITED in edits:
        raise WorkbenchError(f"The name {UNEDITED!r} is taken by the model as it is. Choose another.")
    windows = [] if text is None else take(text_windows(model, read_text(text), 512), text_tokens)
    results: dict[str, Any] = {}
    perplexities = {}
    blocks: dict[str, Any] = {UNEDITED: nullcontext()} | {str(name): block for name, block in edits.items()}
    for name, block in blocks.items():
        with block:
            if task:
                results[name] = score_task(task, f"Scoring, {name}", top=False)
            else:
                results[name] = evaluate_cases(model, listed, label=f"Replies, {name}", **options)
                results[name].warn_if_cut_off()
            if windows:
                perplexities[name] = float(perplexity_of(model, windows)) if edits_reach_text(model.hf) else np.nan
    success = {name: each.success for name, each in results.items()}
    margins = {name: each.margins for name, each in results.items() if task}
    found = {name: accuracies(listed, success[UNEDITED], now, seed) for name, now in success.items()}
    overall = {name: entries[0] for name, entries in found.items()}
    by_group = {name: {entry.group: entry for entry in entries[1:]} for name, entries in found.items()}
    return EditComparison(listed, margins, overall, by_group, perplexities, results[UNEDITED].first_case, results)
