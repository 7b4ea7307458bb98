"""`wb.finetune`: train on texts or conversations, in a way that `wb.influence` can trace afterwards."""

import json
import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pandas as pd
import torch

from workbench.cases.conversations import Conversation
from workbench.cases.examples import Columns, Example, Examples, digest, example_text, read_examples, teaches
from workbench.cases.overlap import sketch
from workbench.model.model import Model
from workbench.model.weights import attach_report, check_stock_weights, fingerprint
from workbench.running.decoding import end_tokens
from workbench.running.workers import divisible
from workbench.support.errors import WorkbenchError, check_count, check_seed, naming
from workbench.support.formats import Format
from workbench.support.results import Result
from workbench.support.storage import PathLike
from workbench.training.checkpoints import Checkpoint, Header, stored_run
from workbench.training.examples import ExampleTask
from workbench.training.loop import Diverged, Validation, fit
from workbench.training.runs import FinetuningRecipe, FinetuningRun
from workbench.training.trainable import TrainableCopy, count_trained
from workbench.training.trainer import check_rate, default_rate

FORMAT = Format("workbench.finetuning", 2, Header, "a checkpoint", "Choose another folder to start again.", (1,))
FULL_RATE, LORA_RATE = 10, 30  # as multiples of `default_rate`
# Adam's epsilon, as a multiple of the typical entry of a clipped gradient. With the usual 1e-8, a weight that only one
# example touches moves as far whatever that example's share, so no derivative could predict the effect of dropping it.
EPSILON = 0.1
_FEWEST_HELD_OUT = 8  # examples that can show overfitting
_MEASURED_EXAMPLES = 32  # the most behind each loss on the curve
_MEASUREMENTS = 6  # the most points on the curve after the first


class Losses(NamedTuple):
    """The mean cross-entropy of a token, after some training."""

    step: int
    training: float  # on a fixed sample of the training examples
    held_out: float  # NaN if nothing is held out


@dataclass(frozen=True, eq=False, repr=False)
class Finetuning(Result):
    """What `wb.finetune` did. It is the new model's `report`.

    Attributes:
        curve: Each point has `.step`, and the `.training` and `.held_out` losses.
        steps: How many the model has had.
        held_out: The rows of the examples that were held out.
        interrupted: Whether Ctrl-C ended the run.
    """

    curve: list[Losses]
    steps: int
    interrupted: bool
    n_held_out: int
    recipe: FinetuningRecipe = field(compare=False)
    base: Model = field(compare=False)  # kept so that the run can be repeated

    @property
    def held_out(self) -> list[int]:
        return self.recipe.held_out

    def to_dict(self) -> dict[str, object]:
        return super().to_dict() | {"recipe": self.recipe.model_dump()}

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        recipe = self.recipe
        first = self.curve[0]
        last = max((point for point in self.curve if point.step <= self.steps), key=lambda point: point.step)
        best = min(self.curve, key=lambda point: point.held_out)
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
        elif self.n_held_out < _FEWEST_HELD_OUT:
            lines.append(
                f"Overfitting was not measured. That takes held_out, with at least {_FEWEST_HELD_OUT} examples."
            )
        elif last.held_out > 1.02 * best.held_out:
            lines.append(f"It overfits: the held-out loss was lowest, at {best.held_out:.2f}, after {best.step} steps.")
        if self.interrupted:
            lines.append("It was interrupted.")
        return "\n".join(lines)


@divisible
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
    """Train a copy of the model on texts, or on the replies of conversations and instructions. Returns the new model,
    whose `report` is a `Finetuning`.

        tuned = wb.finetune(model, "examples.jsonl")

    It trains all weights but the token embeddings and the output head, which `embeddings` adds. `lora` trains adapters
    of that rank instead, and merges them. `held_out` is a share of the examples to measure on and not train on (at most
    32 of them), or other examples for that. `columns` says where a record's fields are, as in {"text": "body"}.
    The last state is returned, after Ctrl-C too. The run is saved as it goes in the `checkpoint` folder, from which
    the same call resumes.
    """
    check_stock_weights(model, any_family=True)
    all_examples = read_examples(examples, columns)
    seed = check_seed(seed)
    if lora is not None:
        lora = check_count("lora, the adapters' rank,", lora)
    if lora and embeddings:
        raise WorkbenchError("LoRA leaves the embeddings alone. Leave out lora or embeddings.")
    TrainableCopy.check_fits(model, lora, embeddings, offer_lora=True)
    ExampleTask.checked_rows(model, all_examples)

    if held_out is None or isinstance(held_out, int | float):
        held_rows = _rows_to_hold_out(all_examples, held_out, seed, checkpoint)
        held_examples = [all_examples[row] for row in held_rows]
    else:
        held_rows = []
        held_examples = _read_held_out(model, held_out, columns)
    skipped = _rows_to_skip(all_examples, held_rows, held_examples)

    if learning_rate is None:
        learning_rate = (LORA_RATE if lora else FULL_RATE) * default_rate(model)
    n_trained = count_trained(model, lora, embeddings)
    recipe = FinetuningRecipe(
        base=fingerprint(model),
        examples=digest(all_examples),
        n_examples=len(all_examples),
        held_out=held_rows,
        epochs=check_count("epochs", epochs),
        batch_size=check_count("batch_size", batch_size),
        learning_rate=float(f"{check_rate(learning_rate):.6g}"),
        epsilon=EPSILON / math.sqrt(n_trained),
        lora=lora,
        embeddings=bool(embeddings),
        seed=seed,
        skipped=skipped,
        template_args=_as_json(model.template_args) if _has_conversations(all_examples) else None,
    )
    store = None if checkpoint is None else _open_checkpoint(checkpoint, recipe, held_examples, n_trained)
    return _train(model, all_examples, held_examples, recipe, store)


def _train(
    base: Model, examples: list[Example], held_out: list[Example], recipe: FinetuningRecipe, store: Checkpoint | None
) -> Model:
    run = FinetuningRun(base, examples, recipe)
    sample = random.Random(recipe.seed).sample(recipe.rows, min(_MEASURED_EXAMPLES, len(recipe.rows)))

    def measure(step: int, model: Model = run.model) -> Losses:
        return Losses(step, _mean_loss(model, examples, sample), _mean_loss(model, held_out, range(len(held_out))))

    def finish(curve: list[Losses], steps: int, interrupted: bool) -> Model:
        tuned = run.finished()
        if _has_conversations(examples):  # so that other programs end its turns too
            tuned.hf.generation_config.eos_token_id = end_tokens(tuned) or None
        if base.hf.dtype != torch.float32:  # rounding can undo small changes, so the report is of what is returned
            curve = [measure(steps, tuned) if point.step == steps else point for point in curve]
        report = Finetuning(
            curve=curve, steps=steps, interrupted=interrupted, n_held_out=len(held_out), recipe=recipe, base=base
        )
        text_sketch = sketch(example_text(examples[row]) for row in recipe.rows)
        return attach_report(tuned, base, recipe.STEP, report, text_sketch)

    validation = Validation(
        measure=measure,
        kind=Losses,
        metric="held_out" if held_out else "training",
        every=math.ceil(recipe.steps / _MEASUREMENTS),
        blew_up=_blew_up,
    )
    try:
        trained = fit(
            run.trainer,
            recipe.batches(),
            steps=recipe.steps,
            rate=recipe.learning_rate,
            validation=validation,
            checkpoint=store,
            keep_last=True,
        )
    except Diverged as error:
        error.keep(finish(error.trained.curve, error.trained.best.step, interrupted=False))
        raise
    return finish(trained.curve, run.trainer.steps, trained.interrupted)


def _mean_loss(model: Model, examples: Sequence[Example], rows: Sequence[int]) -> float:
    if not rows:
        return math.nan
    task = ExampleTask(model, examples, rows)
    return -float(task.values(None).sum() / task.n_targets.sum())


def _blew_up(curve: list[Losses]) -> bool:
    return curve[-1].training > 1.5 * curve[0].training + 0.5


def _open_checkpoint(folder: PathLike, recipe: FinetuningRecipe, held_out: list[Example], n_trained: int) -> Checkpoint:
    def upgrade(stored: dict[str, Any]) -> dict[str, Any]:
        """Version 1 recorded neither of these."""
        return {"skipped": [], "template_args": recipe.template_args} | stored

    settings = recipe.model_dump() | {"held-out examples": digest(held_out)}
    size = 16 * n_trained  # in float32: the weights, the best weights and Adam's two moments
    return Checkpoint(FORMAT, folder, settings, size, upgrade=upgrade)


def _has_conversations(examples: Sequence[Example]) -> bool:
    return any(isinstance(example, Conversation) for example in examples)


def _as_json(arguments: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(json.loads(json.dumps(arguments)))
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"A run records its template_args, so they must be plain JSON ({error}).") from error


def _read_held_out(model: Model, source: Examples, columns: Columns | None) -> list[Example]:
    with naming("held_out"):
        examples = [example for example in read_examples(source, columns) if teaches(example)]
        ExampleTask.checked_rows(model, examples)
    return examples


def _rows_to_hold_out(
    examples: Sequence[Example], share: float | None, seed: int, checkpoint: PathLike | None
) -> list[int]:
    """A share of the examples, among those that have no copy. With no share, a run that is resumed keeps its rows."""
    if share is None:
        stored_rows = stored_run(FORMAT, checkpoint).get("held_out", []) if checkpoint else []
        return [row for row in stored_rows if row < len(examples)]
    if not 0 < share < 1:
        raise WorkbenchError(f"held_out must be a share between 0 and 1, or other examples, not {share}.")
    rows_by_text = defaultdict(list)
    for row, example in enumerate(examples):
        if teaches(example):
            rows_by_text[_text_hash(example)].append(row)
    without_copies = [rows[0] for rows in rows_by_text.values() if len(rows) == 1]
    count = min(math.ceil(share * len(examples)), _MEASURED_EXAMPLES, len(without_copies), len(rows_by_text) - 1)
    if count < 1:
        raise WorkbenchError(
            "No example can be held out, as there is only one, or each has copies. Pass other examples as held_out."
        )
    return sorted(random.Random(seed).sample(without_copies, count))


def _rows_to_skip(examples: Sequence[Example], held_rows: list[int], held_examples: list[Example]) -> list[int]:
    """Those that are marked as bad, or that copy a held-out example."""
    held_hashes = {_text_hash(example) for example in held_examples}
    skipped = []
    for row, example in enumerate(examples):
        if row not in held_rows and (not teaches(example) or _text_hash(example) in held_hashes):
            skipped.append(row)
    if len(held_rows) + len(skipped) == len(examples):
        raise WorkbenchError("No example is left to train on: each is marked as bad, or is held out. Give others.")
    return skipped


def _text_hash(example: Example) -> int:
    """It is the same for copies that differ only in white space."""
    return hash(tuple(example_text(example).split()))
