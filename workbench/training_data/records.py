"""The fine-tuning run that a model's history records, with what is needed to repeat it."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pydantic import ValidationError

from workbench.inputs.examples import Example, digest, with_template_args
from workbench.loading.load import ModelSource, load
from workbench.loading.model import Model
from workbench.loading.weights import check_stock_weights, fingerprint, iter_weights, record_step
from workbench.support.errors import WorkbenchError
from workbench.support.formats import Schema
from workbench.training.finetuning import STEP, Finetuning
from workbench.training.runs import Recipe, Run, finished

_OTHERWISE = "method='ekfac' scores any examples for any model."


class _Step(Schema):
    source: str
    revision: str | None
    steps: int
    recipe: Recipe


@dataclass(frozen=True, eq=False)
class Record:
    base: Model
    examples: Sequence[Example]
    recipe: Recipe
    steps: int

    def start(self, dropped: Collection[int] = ()) -> Run:
        return Run(self.base, self.examples, self.recipe, dropped)

    def retrain(self, dropped: Collection[int], label: str) -> Model:
        run = self.start(dropped)
        for _ in run.replay(self.steps, label):
            pass
        summary = f"Fine-tuned on {len(self.recipe.rows)} examples, of which {len(dropped)} had no weight."
        details = {"steps": self.steps, "recipe": self.recipe.model_dump(), "dropped": sorted(dropped)}
        return record_step(finished(run.model, self.base), self.base, "retrained", summary, details)

    def check_repeats(self, run: Run, tuned: Model) -> None:
        """The scores would describe another model, unless the repeated run ended where the recorded one did."""
        models = (iter_weights(each) for each in (finished(run.model, self.base), tuned, self.base))
        error = moved = 0.0
        for (_, _, ours), (_, _, theirs), (_, _, start) in zip(*models, strict=True):
            error += float((ours.to(theirs) - theirs).float().square().sum())
            moved += float((start.to(theirs) - theirs).float().square().sum())
        if error > 0.01 * moved:
            raise WorkbenchError(
                f"Repeating the run missed the weights of {tuned.name} by {(error / max(moved, 1e-30)) ** 0.5:.0%} of "
                "their change. They were rounded or edited since, or this machine or release leads the run elsewhere. "
                f"Fine-tune again here. Otherwise, {_OTHERWISE}"
            )


def is_tuned(model: Model) -> bool:
    return bool(model.history) and model.history[-1].get("step") == STEP


def as_trained(model: Model, examples: list[Example]) -> list[Example]:
    """Conversations are rendered as the model's own fine-tuning rendered them, however it was loaded since."""
    recipe = model.history[-1].get("recipe") if is_tuned(model) else None
    arguments = recipe.get("template_args") if isinstance(recipe, dict) else None
    return examples if arguments is None else with_template_args(examples, arguments)


def find_record(model: Model, examples: Sequence[Example], base: ModelSource | None) -> Record:
    if not is_tuned(model):
        raise WorkbenchError(
            f"This repeats a run of wb.finetune, which was not the last step in making {model.name}. {_OTHERWISE}"
        )
    try:
        step = _Step.model_validate(model.history[-1])
    except ValidationError as error:
        raise WorkbenchError(f"The history of {model.name} does not hold a whole run. {_OTHERWISE}") from error
    if digest(examples) != step.recipe.examples:
        raise WorkbenchError(
            f"These {len(examples):,} examples are not the {step.recipe.n_examples:,} that {model.name} was fine-tuned "
            f"on. Give the same ones in the same order, with any that were held out. Otherwise, {_OTHERWISE}"
        )
    if base is None and isinstance(model.report, Finetuning):
        base = model.report.base
    if base is None and step.revision is None:
        raise WorkbenchError(
            f"The run started from {step.source!r}, which is not on the hub. Give it as base (--base)."
        )
    if not isinstance(base, Model):
        where = {"device": model.device, "dtype": model.hf.dtype, "template_args": model.template_args}
        base = load(base or step.source, revision=None if base else step.revision, **where)
    check_stock_weights(base, any_family=True)
    if fingerprint(base) != step.recipe.base:
        raise WorkbenchError(
            f"The run did not start from these weights of {base.name}. Give {step.source!r} as base, unchanged and in "
            "the dtype that it had then."
        )
    return Record(base, examples, step.recipe, step.steps)
