"""Several edits to one model, measured on the same cases and text."""

import inspect
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from workbench import Case, Evaluation, Model, Split, WorkbenchError, evaluate, read_cases
from workbench.studies.repair.evidence import Accuracy, estimate_accuracies, interval_columns, relative_rise
from workbench.studies.repair.held_out import Baseline
from workbench.studies.repair.material import ALLOWED_RISE, prepare_material
from workbench.studies.repair.report import Diagnosis
from workbench.studies.repair.rivals import Rivals, judge_edits
from workbench.toolkit import (
    Cases,
    MarginTask,
    Result,
    Text,
    check_choice,
    check_count,
    check_model,
    check_seed,
    edits_reach_text,
    evaluate_cases,
    perplexity_of,
    read_text,
    say,
    score_task,
    table,
    take,
    text_windows,
)

Edits = Mapping[str, AbstractContextManager[Any]]
UNEDITED = "unedited"
_WINDOW = 512  # tokens, as in `wb.perplexity`


@dataclass(frozen=True, eq=False, repr=False)
class EditComparison(Result):
    """What `wb.compare_edits` measured. Each dict is keyed by the edit's name, with "unedited" first.

    Attributes:
        cases: The cases that were measured.
        results: Each edit's `Scores`, or its `Evaluation` if replies were judged.
        margins: Each edit's margins. Empty if replies were judged.
        overall, by_group: Accuracy .before and .after each edit, and its .change.
        perplexities: Empty without text. NaN for an edit that text cannot show.
        first_case: How the first case's prompt and answers were joined.
    """

    cases: list[Case]
    margins: dict[str, np.ndarray]
    overall: dict[str, Accuracy]
    by_group: dict[str, dict[str, Accuracy]]
    perplexities: dict[str, float]
    first_case: str = field(default="", compare=False)
    results: dict[str, Any] = field(default_factory=dict, compare=False)

    def to_frame(self) -> pd.DataFrame:
        """Accuracy and its change for each edit and group, with the ends of their 95% intervals."""
        rows = []
        for name, overall in self.overall.items():
            for accuracy in [overall, *self.by_group[name].values()]:
                rows.append(
                    {
                        "edit": name,
                        "group": accuracy.group,
                        "cases": accuracy.n_cases,
                        **interval_columns("accuracy", accuracy.after),
                        **interval_columns("change", accuracy.change),
                    }
                )
        return pd.DataFrame(rows)

    def __repr__(self) -> str:
        rows = [self._printed_row(name) for name in self.overall]
        lines = [f"On {len(self.cases)} cases, with 95% intervals:", table(pd.DataFrame(rows).fillna("0.0%"))]
        robustness = pd.DataFrame([{"edit": name, **result.robustness()} for name, result in self.results.items()])
        if len(robustness.columns) > 1:
            lines.append(table(robustness.map(str)))
        if np.isnan(list(self.perplexities.values())).any():
            lines.append("Perplexity cannot show the harm of an edit that acts only at generated or last tokens.")
        return "\n".join([*lines, self.first_case])

    def _printed_row(self, name: str) -> dict[str, str]:
        accuracy = self.overall[name]
        row = {"edit": name, "accuracy": str(accuracy.after), "change": str(accuracy.change)}
        if self.margins:
            row["margin"] = f"{self.margins[name].mean():+.2f}"
        else:
            row |= _reply_columns(self.results[name])
        if self.perplexities:
            rise = relative_rise(self.perplexities[UNEDITED], self.perplexities[name])
            row["perplexity"] = "not measured" if np.isnan(rise) else f"{rise:+.1%}"
        return row


def _reply_columns(replies: Evaluation) -> dict[str, str]:
    shares = {outcome: (replies.outcomes == outcome).mean() for outcome in ("wrong", "no answer")}
    if replies.unread.any():
        shares["of which unread"] = replies.unread.mean()
    if replies.samples > 1:
        shares[f"pass@{replies.samples}"] = replies.pass_at(replies.samples)
        shares["majority"] = replies.majority
    return {column: f"{share:.1%}" for column, share in shares.items()}


def compare_edits(
    model: Model,
    cases: Cases | Split | Diagnosis,
    edits: Edits | None = None,
    *,
    replies: bool | Mapping[str, Any] = False,
    keep: Cases | None = None,
    text: Text | None = None,
    text_tokens: int = 2048,
    seed: int = 0,
) -> EditComparison | Rivals:
    """Measure the same cases without an edit and inside each of some `with` blocks. Returns an `EditComparison`, with
    each one's accuracy by group and its intervals.

        wb.compare_edits(model, cases, {"repair": repair.applied(model), "dates": dates.suppressed(model)})

    `replies=True` judges generated replies instead of margins, and a dict such as {"samples": 8} passes arguments to
    `wb.evaluate`. With `text`, it also measures perplexity on up to `text_tokens` of it. `seed` is for the bootstrap,
    and for samples.

    For a verdict on each edit, give a `Diagnosis` in place of the cases, or a `Split` from `wb.split_cases` whose
    held-out cases the edits never saw. They then take the test of `wb.diagnose`, and the result is a `Rivals`. With
    a split, `keep` and `text` are those of `wb.diagnose`.
    """
    check_model(model)
    seed = check_seed(seed)
    check_count("text_tokens", text_tokens, 2)
    if isinstance(cases, Diagnosis | Split):
        if not isinstance(replies, bool):
            raise WorkbenchError("A verdict reads greedy replies. Leave replies out, or give a list of cases.")
        return _give_verdicts(
            model, cases, _check_edits(edits), keep=keep, text=text, text_tokens=text_tokens, seed=seed
        )
    if keep is not None:
        raise WorkbenchError("keep is a part of a verdict. Give wb.split_cases(cases) to get one, or leave keep out.")
    listed = read_cases(cases)
    reply_options = _check_reply_options(replies, seed)
    task = MarginTask(model, listed) if replies in (False, None) else None
    blocks: dict[str, AbstractContextManager[Any]] = {UNEDITED: nullcontext(), **_check_edits(edits)}
    windows = [] if text is None else take(text_windows(model, read_text(text), _WINDOW), text_tokens)

    results: dict[str, Any] = {}
    margins, perplexities = {}, {}
    for name, block in blocks.items():
        with block:
            if task:
                results[name] = score_task(task, f"Scoring, {name}", top=False)
                margins[name] = results[name].margins
            else:
                results[name] = evaluate_cases(model, listed, label=f"Replies, {name}", **reply_options)
                results[name].warn_if_cut_off()
            if windows:
                perplexities[name] = float(perplexity_of(model, windows)) if edits_reach_text(model.hf) else np.nan

    success = {name: result.success for name, result in results.items()}
    overall, by_group = {}, {}
    for name in results:
        overall[name], by_group[name] = estimate_accuracies(listed, success[UNEDITED], success[name], seed)
    return EditComparison(
        cases=listed,
        margins=margins,
        overall=overall,
        by_group=by_group,
        perplexities=perplexities,
        first_case=results[UNEDITED].first_case,
        results=results,
    )


def _give_verdicts(
    model: Model,
    cases: Diagnosis | Split,
    edits: dict[str, AbstractContextManager[Any]],
    *,
    keep: Cases | None,
    text: Text | None,
    text_tokens: int,
    seed: int,
) -> Rivals:
    if not edits:
        raise WorkbenchError("Give at least one edit to judge, such as {'mine': wb.ablate(model, ...)}.")
    if isinstance(cases, Diagnosis):
        if keep is not None or text is not None:
            raise WorkbenchError("A diagnosis brings its own keep and text. Give them to wb.diagnose.")
        if "repair" in edits:
            raise WorkbenchError("The name 'repair' is taken by the diagnosis's own. Choose another.")
        return judge_edits(model, cases.baseline, cases, edits)
    material = prepare_material(
        model, cases, keep=keep, text=text, text_tokens=text_tokens, allowed_rise=ALLOWED_RISE, seed=seed, report=say
    )
    validation = score_task(MarginTask(model, material.split.validation), "Validating", top=False)
    return judge_edits(model, Baseline.of(model, material, validation), None, edits)


def _check_reply_options(replies: bool | Mapping[str, Any], seed: int) -> dict[str, Any]:
    """The arguments for `wb.evaluate`."""
    options: dict[str, Any] = {"seed": seed}
    if isinstance(replies, Mapping):
        options.update(replies)
    allowed = [name for name in inspect.signature(evaluate).parameters if name not in ("model", "cases")]
    for option in options:
        check_choice("Each key of replies", option, allowed)
    return options


def _check_edits(edits: Mapping[str, Any] | None) -> dict[str, AbstractContextManager[Any]]:
    if edits is None:
        return {}
    if not isinstance(edits, Mapping) or not all(isinstance(edit, AbstractContextManager) for edit in edits.values()):
        raise WorkbenchError(
            "edits must be a dict of names and `with` blocks, such as {'mine': wb.ablate(model, ...)}."
        )
    if UNEDITED in edits:
        raise WorkbenchError(f"The name {UNEDITED!r} is taken by the model as it is. Choose another.")
    return {str(name): block for name, block in edits.items()}
