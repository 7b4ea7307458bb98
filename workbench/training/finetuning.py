"""`wb.finetune`: train on texts or conversations, in a way that `wb.influence` can trace afterwards."""

import math
import random
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pandas as pd
import torch

from workbench.core.workers import check_same_inputs
from workbench.inputs.examples import Example, Examples, digest, example_text, read_examples
from workbench.loading.model import Model
from workbench.loading.weights import attach_report, check_stock_weights, fingerprint
from workbench.measure.decoding import end_tokens
from workbench.support.errors import WorkbenchError, check_count, check_seed, naming
from workbench.support.formats import Format
from workbench.support.results import Result
from workbench.support.storage import PathLike
from workbench.training import runs
from workbench.training.checkpoints import Checkpoint, Header
from workbench.training.examples import ExampleTask, count_targets
from workbench.training.loop import Diverged, Validation, train
from workbench.training.trainer import check_rate, default_rate

FORMAT = Format("workbench.finetuning", 1, Header, "a checkpoint", "Choose another folder to start again.")
STEP = "fine-tuned"  # its name in a model's history
FULL_RATE, LORA_RATE = 10, 30  # as multiples of distillation's
_MEASURED, _MEASUREMENTS = 32, 6  # the most examples behind each loss on the curve; the most points after the first


class Losses(NamedTuple):
    """The mean cross-entropy of a token, after some training."""

    step: int
    training: float  # on a fixed sample of the training examples
    held_out: float


@dataclass(frozen=True, eq=False, repr=False)
class Finetuning(Result):
    """What `wb.finetune` did. It is the new model's `report`."""

    curve: list[Losses]
    steps: int  # those that the model has had
    interrupted: bool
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
            f"The loss went from {first.training:.2f} to {last.training:.2f} on training examples, and from "
            f"{first.held_out:.2f} to {last.held_out:.2f} on held-out ones.",
        ]
        if last.training > first.training:
            lines.append("The training loss rose. Try a lower learning_rate.")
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
    held_out: float | Examples = 0.05,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> Model:
    """A new model, trained on texts, or on the replies in lists of messages. The original is untouched.

        tuned = wb.finetune(model, "examples.jsonl")

    It trains all weights but the token embeddings and the output head, which `embeddings` adds. `lora` trains adapters
    of that rank instead, and merges them. `held_out` is the share of the examples to measure on and not train on (at
    most 32 of them), or other examples for that. The last state is returned, after Ctrl-C too. The run is saved as it
    goes in the `checkpoint` folder, from which the same call resumes.
    """
    check_stock_weights(model, any_family=True)
    listed, seed = read_examples(examples), check_seed(seed)
    lora = None if lora is None else check_count("lora, the adapters' rank,", lora)
    if lora and embeddings:
        raise WorkbenchError("LoRA leaves the embeddings alone. Leave out lora or embeddings.")
    size = runs.count_trained(model, lora, embeddings)
    runs.check_fits(model, lora, embeddings)
    count_targets(model, listed)
    rows, others = _hold_out(model, listed, held_out, seed)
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
    )
    settings = recipe.model_dump() | {"held-out examples": digest(others)}
    check_same_inputs(model, settings)
    store = None if checkpoint is None else Checkpoint(FORMAT, checkpoint, settings, 16 * size)
    run = runs.Run(model, listed, recipe)
    sample = random.Random(seed).sample(recipe.rows, min(_MEASURED, len(recipe.rows)))

    def measure(step: int, own: Model = run.model) -> Losses:
        tasks = ExampleTask(own, listed, sample), ExampleTask(own, others, range(len(others)))
        return Losses(step, *(-float(task.values(None).sum() / task.n_targets.sum()) for task in tasks))

    def result(curve: list[Losses], steps: int, interrupted: bool) -> Model:
        tuned = runs.finished(run.model, model)
        if not all(isinstance(example, str) for example in listed):  # so that other programs end its turns too
            tuned.hf.generation_config.eos_token_id = end_tokens(tuned) or None
        if model.hf.dtype != torch.float32:  # rounding can undo small changes, so the report is of what is returned
            curve = [measure(steps, tuned) if point.step == steps else point for point in curve]
        return attach_report(tuned, model, STEP, Finetuning(curve, steps, interrupted, recipe, model))

    try:
        done = train(
            run.model,
            run.trainer,
            recipe.batches(),
            steps=recipe.steps,
            rate=recipe.learning_rate,
            validation=Validation(measure, Losses, "held_out", math.ceil(recipe.steps / _MEASUREMENTS), _blew_up),
            checkpoint=store,
            keep_last=True,
        )
    except Diverged as error:
        error.keep(result(error.trained.curve, error.trained.best.step, False))
        raise
    return result(done.curve, run.trainer.steps, done.interrupted)


def _blew_up(curve: list[Losses]) -> bool:
    return curve[-1].training > 1.5 * curve[0].training + 0.5


def _hold_out(
    model: Model, examples: Sequence[Example], held_out: float | Examples, seed: int
) -> tuple[list[int], list[Example]]:
    """The rows that are not trained on, and the examples to measure on. A held-out example has no copy in training."""
    if not isinstance(held_out, int | float):
        with naming("held_out"):
            count_targets(model, others := read_examples(held_out))
        if not {digest([each]) for each in others}.isdisjoint(digest([each]) for each in examples):
            warnings.warn("Some held_out examples are also trained on, which hides overfitting.", stacklevel=4)
        return [], others
    if not 0 < held_out < 1:
        raise WorkbenchError(f"held_out must be a share between 0 and 1, or other examples, not {held_out}.")
    by_text: dict[int, list[int]] = {}
    for row, example in enumerate(examples):
        by_text.setdefault(hash(example_text(example)), []).append(row)
    single = [rows[0] for rows in by_text.values() if len(rows) == 1]
    count = min(math.ceil(held_out * len(examples)), _MEASURED, len(single), len(examples) - 1)
    if not count:
        raise WorkbenchError(
            "No example can be held out, as there is only one, or each has copies. Pass other examples as held_out."
        )
    rows = sorted(random.Random(seed).sample(single, count))
    return rows, [examples[row] for row in rows]
