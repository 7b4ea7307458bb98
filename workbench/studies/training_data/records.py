"""The fine-tuning run that a model's history records, with what is needed to repeat it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError

from workbench import Finetuning, Model, WorkbenchError, load
from workbench.toolkit import (
    FinetuningRecipe,
    FinetuningRun,
    ModelSource,
    Schema,
    check_stock_weights,
    fingerprint,
    iter_weights,
    record_step,
)

_USE_EKFAC = "method='ekfac' scores any examples for any model."


class _HistoryEntry(Schema):
    """What `wb.finetune` adds to a model's history."""

    source: str
    revision: str | None
    steps: int
    recipe: FinetuningRecipe


@dataclass(frozen=True, eq=False)
class RecordedRun:
    base: Model
    examples: Sequence[Any]
    recipe: FinetuningRecipe
    steps: int  # fewer than the recipe's, if the run was interrupted

    def start(self, dropped: Collection[int] = ()) -> FinetuningRun:
        return FinetuningRun(self.base, self.examples, self.recipe, dropped)

    def retrain(self, dropped: Collection[int], label: str) -> Model:
        """The model that the run gives if the examples in some rows have no weight."""
        run = self.start(dropped)
        for _ in run.replay(self.steps, label):
            pass
        summary = f"Fine-tuned on {len(self.recipe.rows)} examples, of which {len(dropped)} had no weight."
        details = {"steps": self.steps, "recipe": self.recipe.model_dump(), "dropped": sorted(dropped)}
        return record_step(run.finished(), self.base, "retrained", summary, details)


def find_record(model: Model, examples: Sequence[Any], base: ModelSource | None) -> RecordedRun:
    """The run that made the model. It is an error unless the examples and the base are that run's own."""
    if not _is_tuned(model):
        raise WorkbenchError(
            f"This repeats a run of wb.finetune, which was not the last step in making {model.name}. {_USE_EKFAC}"
        )
    try:
        entry = _HistoryEntry.model_validate(model.history[-1])
    except ValidationError as error:
        raise WorkbenchError(f"The history of {model.name} does not hold a whole run. {_USE_EKFAC}") from error
    recipe = entry.recipe
    if not recipe.is_for(examples):
        raise WorkbenchError(
            f"These {len(examples):,} examples are not the {recipe.n_examples:,} that {model.name} was fine-tuned "
            f"on. Give the same ones in the same order, with any that were held out. Otherwise, {_USE_EKFAC}"
        )
    base = _load_base(model, entry, base)
    check_stock_weights(base, any_family=True)
    if fingerprint(base) != recipe.base:
        raise WorkbenchError(
            f"The run did not start from these weights of {base.name}. Give {entry.source!r} as base, unchanged and in "
            "the dtype that it had then."
        )
    return RecordedRun(base=base, examples=examples, recipe=recipe, steps=entry.steps)


def _load_base(tuned: Model, entry: _HistoryEntry, base: ModelSource | None) -> Model:
    """The one that the user gave, or that the tuned model still holds, or that its history finds on the hub."""
    if isinstance(base, Model):
        return base
    revision = None
    if base is None:
        if isinstance(tuned.report, Finetuning):
            return tuned.report.base
        if entry.revision is None:
            raise WorkbenchError(
                f"The run started from {entry.source!r}, which is not on the hub. Give it as base (--base)."
            )
        base, revision = entry.source, entry.revision
    return load(base, revision=revision, device=tuned.device, dtype=tuned.hf.dtype, template_args=tuned.template_args)


def as_trained(model: Model, examples: list[Any]) -> list[Any]:
    """Conversations are rendered as the model's own fine-tuning rendered them, however it was loaded since."""
    if not _is_tuned(model):
        return examples
    try:
        recipe = FinetuningRecipe.model_validate(model.history[-1].get("recipe"))
    except ValidationError:  # only a method that repeats the run needs a whole record
        return examples
    return recipe.as_rendered(examples)


def _is_tuned(model: Model) -> bool:
    return bool(model.history) and model.history[-1].get("step") == FinetuningRecipe.STEP


def check_repeats(run: FinetuningRun, tuned: Model) -> None:
    """The scores would describe another model, unless the repeated run ended where the recorded one did."""
    missed = moved = 0.0  # squared distances from the recorded weights
    for (_, _, repeated), (_, _, recorded), (_, _, start) in zip(
        iter_weights(run.finished()), iter_weights(tuned), iter_weights(run.base), strict=True
    ):
        missed += float((repeated.to(recorded) - recorded).float().square().sum())
        moved += float((start.to(recorded) - recorded).float().square().sum())
    if missed > 0.01 * moved:
        share = (missed / max(moved, 1e-30)) ** 0.5
        raise WorkbenchError(
            f"Repeating the run missed the weights of {tuned.name} by {share:.0%} of their change. They were rounded "
            "or edited since, or this machine or release leads the run elsewhere. "
            f"Fine-tune again here. Otherwise, {_USE_EKFAC}"
        )
