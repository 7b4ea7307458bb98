"""`wb.finetune`: train on texts or conversations, in a way that `wb.influence` can trace afterwards."""

import json
import math
import random
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch

from workbench.core.workers import check_same_inputs
from workbench.inputs.conversations import Conversation
from workbench.inputs.examples import Columns, Example, Examples, digest, example_text, read_examples, teaches
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights, fingerprint
from workbench.measure.decoding import end_tokens
from workbench.measure.overlap import sketch
from workbench.support.errors import WorkbenchError, check_count, check_seed, naming
from workbench.support.formats import Format
from workbench.support.results import Result
from workbench.support.storage import PathLike
from workbench.training import runs
from workbench.training.checkpoints import Checkpoint, Header, stored_run
from workbench.training.examples import ExampleTask, check_examples
from workbench.training.loop import Diverged, Validation, train
from workbench.training.trainer import check_rate, default_rate

FORMAT = Format("workbench.finetuning", 2, Header, "a checkpoint", "Choose another folder to start again.", (1,))
STEP = "fine-tuned"  # its name in a model's history
FULL_RATE, LORA_RATE = 10, 30  # as multiples of distillation's
_FEWEST = 8  # held-out examples that can show overfitting
_MEASURED, _MEASUREMENTS = 32, 6  # the most examples behind each loss on the curve; the most points after the first


class Losses(NamedTuple):
    """The mean cross-entropy of a token, after some training."""

    step: int
    training: float  # on a fixed sample of the training examples
    held_out: float  # NaN if nothing is held out


@dataclass(frozen=True, eq=False, repr=False)
class Finetuning(Result):
    """What `wb.finetune` did. It is the new model's `report`."""

    curve: list[Losses]
    steps: int  # those that the model has had
    interrupted: bool
    n_held_out: int
    recipe: runs.Recipe = field(compare=False)
    base: Model = field(compare=False)  # kept so that the run can be repeated

    @property
    def held_out(self) -> list[int]:
        return self.recipe.held_out

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"recipe": self.recipe.model_dump()}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        recipe, first, best = self.recipe, self.curve[0], min(self.curve, key=lambda point: point.held_out)
        last = max((point for point in self.curve if point.step <= self.steps), key=lambda point: point.step)
        how = f"with LoRA of rank {recipe.lora}" if recipe.lora else "in full"
        lines = [
            f"Fine-tuned {how} on {len(recipe.rows):,} examples, for {self.steps} steps of {recipe.steps} "
            f"({recipe.epochs} epochs); learning rate {recipe.learning_rate:g}, seed {recipe.seed}.",
            f"The loss went from {first.training:.2f} to {last.training:.2f} on training examples.",
        ]
        if self.n_held_out:
            lines.append(
                f"On {self.n_held_out} held-out ones, it went from {first.held_out:.2f} to {last.held_out:.2f}."
            )
        if recipe.skipped:
            lines.append(
                f"{len(recipe.skipped)} examples were left out, as they are marked as bad or copy a held-out one."
            )
        if last.training > first.training:
            lines.append("The training loss rose. Try a lower learning_rate.")
        elif self.n_held_out < _FEWEST:
            lines.append(f"Overfitting was not measured. That takes held_out, with at least {_FEWEST} examples.")
        elif last.held_out > 1.02 * best.held_out:
            lines.append(f"It overfits: the held-out loss was lowest, at {best.held_out:.2f}, after {best.step} steps.")
        return "\n".join(lines + ["It was interrupted."] * self.interrupted)


@torch.inference_mode(False)
def finetune(
    model: Model,
    examples: Examples,
    *,
    epochs: int = 4,
    batch_size: int = 16,
    learning_rate: float | None = None,
    lora: int | None = None,
    embeddings: bool = False,
    held_out: float | Examples | None = None,
    columns: Columns | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> Model:
    """A new model, trained on texts, or on the replies of conversations and instructions. The original is untouched.

        tuned = wb.finetune(model, "examples.jsonl")

    It trains all weights but the token embeddings and the output head, which `embeddings` adds. `lora` trains adapters
    of that rank instead, and merges them. `held_out` is a share of the examples to measure on and not train on (at most
    32 of them), or other examples for that. `columns` says where a record's fields are, as in {"text": "body"}.
    The last state is returned, after Ctrl-C too. The run is saved as it goes in the `checkpoint` folder, from which
    the same call resumes.
    """
    check_stock_weights(model, any_family=True)
    listed, seed = read_examples(examples, columns), check_seed(seed)
    lora = None if lora is None else check_count("lora, the adapters' rank,", lora)
    if lora and embeddings:
        raise WorkbenchError("LoRA leaves the embeddings alone. Leave out lora or embeddings.")
    size = runs.count_trained(model, lora, embeddings)
    runs.check_fits(model, lora, embeddings)
    check_examples(model, listed)
    rows, others = _hold_out(model, listed, held_out, columns, seed, checkpoint)
    copies = set(map(_spelling, others))
    skipped = [
        row
        for row, example in enumerate(listed)
        if row not in rows and (not teaches(example) or _spelling(example) in copies)
    ]
    if len(rows) + len(skipped) == len(listed):
        raise WorkbenchError("No example is left to train on: each is marked as bad, or is held out. Give others.")
    has_conversations = any(isinstance(example, Conversation) for example in listed)
    rate = (LORA_RATE if lora else FULL_RATE) * default_rate(model) if learning_rate is None else learning_rate
    recipe = runs.Recipe(
        base=fingerprint(model),
        examples=digest(listed),
        n_examples=len(listed),
        held_out=rows,
        epochs=check_count("epochs", epochs),
        batch_size=check_count("batch_size", batch_size),
        learning_rate=float(f"{check_rate(rate):.6g}"),
        epsilon=runs.EPSILON / math.sqrt(size),
        lora=lora,
        embeddings=bool(embeddings),
        seed=seed,
        skipped=skipped,
        template_args=_as_json(model.template_args) if has_conversations else None,
    )
    settings = recipe.model_dump() | {"held-out examples": digest(others)}
    check_same_inputs(model, settings)
    store = None
    if checkpoint is not None:
        unrecorded: dict[str, Any] = {"skipped": [], "template_args": recipe.template_args}  # in version 1
        store = Checkpoint(FORMAT, checkpoint, settings, 16 * size, upgrade=lambda stored: unrecorded | stored)
    run = runs.Run(model, listed, recipe)
    sample = random.Random(seed).sample(recipe.rows, min(_MEASURED, len(recipe.rows)))

    def measure(step: int, own: Model = run.model) -> Losses:
        return Losses(step, _mean_loss(own, listed, sample), _mean_loss(own, others, range(len(others))))

    def result(curve: list[Losses], steps: int, interrupted: bool) -> Model:
        tuned = runs.finished(run.model, model)
        if has_conversations:  # so that other programs end its turns too
            tuned.hf.generation_config.eos_token_id = end_tokens(tuned) or None
        if model.hf.dtype != torch.float32:  # rounding can undo small changes, so the report is of what is returned
            curve = [measure(steps, tuned) if point.step == steps else point for point in curve]
        report = Finetuning(curve, steps, interrupted, len(others), recipe, model)
        return attach_report(tuned, model, STEP, report, sketch(example_text(listed[row]) for row in recipe.rows))

    metric = "held_out" if others else "training"
    try:
        done = train(
            run.model,
            run.trainer,
            recipe.batches(),
            steps=recipe.steps,
            rate=recipe.learning_rate,
            validation=Validation(measure, Losses, metric, math.ceil(recipe.steps / _MEASUREMENTS), _blew_up),
            checkpoint=store,
            keep_last=True,
        )
    except Diverged as error:
        error.keep(result(error.trained.curve, error.trained.best.step, False))
        raise
    return result(done.curve, run.trainer.steps, done.interrupted)


def _blew_up(curve: list[Losses]) -> bool:
    return curve[-1].training > 1.5 * curve[0].training + 0.5


def _mean_loss(model: Model, examples: Sequence[Example], rows: Sequence[int]) -> float:
    if not rows:
        return math.nan
    task = ExampleTask(model, examples, rows)
    return -float(task.values(None).sum() / task.n_targets.sum())


def _spelling(example: Example) -> int:
    """It is the same for copies that differ only in white space."""
    return hash(tuple(example_text(example).split()))


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(arguments)))
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"A run records its template_args, so they must be plain JSON ({error}).") from error


def _hold_out(
    model: Model,
    examples: Sequence[Example],
    held_out: float | Examples | None,
    columns: Columns | None,
    seed: int,
    checkpoint: PathLike | None,
) -> tuple[list[int], list[Example]]:
    """The rows that are held out, and the examples to measure on."""
    if held_out is None:  # a run that is resumed keeps its rows
        stored = stored_run(FORMAT, checkpoint).get("held_out", []) if checkpoint else []
        rows = [row for row in stored if row < len(examples)]
        return rows, [examples[row] for row in rows]
    if not isinstance(held_out, int | float):
        with naming("held_out"):
            check_examples(model, others := list(filter(teaches, read_examples(held_out, columns))))
        return [], others
    if not 0 < held_out < 1:
        raise WorkbenchError(f"held_out must be a share between 0 and 1, or other examples, not {held_out}.")
    by_text: dict[int, list[int]] = {}
    for row, example in enumerate(examples):
        if teaches(example):
            by_text.setdefault(_spelling(example), []).append(row)
    single = [rows[0] for rows in by_text.values() if len(rows) == 1]
    count = min(math.ceil(held_out * len(examples)), _MEASURED, len(single), len(by_text) - 1)
    if count < 1:
        raise WorkbenchError(
            "No example can be held out, as there is only one, or each has copies. Pass other examples as held_out."
        )
    rows = sorted(random.Random(seed).sample(single, count))
    return rows, [examples[row] for row in rows]
