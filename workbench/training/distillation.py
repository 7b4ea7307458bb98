"""`wb.distill`: train a student to predict what its teacher predicts (forward KL at temperature 1, as in Minitron)."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch

from workbench.core.hooks import hooks_in
from workbench.core.tokens import Tokens
from workbench.core.workers import check_same_inputs
from workbench.inputs.text import Text, read_text
from workbench.loading.model import Model
from workbench.loading.saving import source_name
from workbench.loading.weights import attach_report, check_stock_weights, copy_model, fingerprint
from workbench.measure.divergence import divergences, same_vocabulary
from workbench.measure.windows import count_tokens, take, text_windows
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.formats import Format
from workbench.support.results import Result
from workbench.support.storage import PathLike
from workbench.training.checkpoints import Checkpoint, Header
from workbench.training.loop import Validation, train
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer, check_rate, check_room, default_rate

HELD_OUT = 2048  # tokens, or a fifth of a shorter text
_EVALUATIONS = 6
_OWN_DRAW = 1 << 32  # added to the seed, so that the held-out text is not what pruning calibrated on


FORMAT = Format("workbench.distillation", 1, Header, "a checkpoint", "Choose another folder to start again.")


class Evaluation(NamedTuple):
    """The student on held-out text, after some training."""

    step: int
    tokens: int
    kl: float
    perplexity: float
    teacher_perplexity: float


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(Result):
    """What `wb.distill` did. It is the new model's `report`."""

    curve: list[Evaluation]
    best: Evaluation  # the state that was kept
    teacher: str
    loss: str
    learning_rate: float
    batch_tokens: int
    held_out_tokens: int
    own_text: bool
    seed: int
    interrupted: bool

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        first, best, last = self.curve[0], self.best, self.curve[-1]
        how = f"Distilled from {self.teacher}" if self.loss == "kl" else "Fine-tuned"
        origin = "that the teacher sampled" if self.own_text else "of the given text"
        lines = [
            f"{how} on {last.tokens:,} tokens {origin}; learning rate {self.learning_rate:g}, seed {self.seed}.",
            f"On {self.held_out_tokens:,} held-out tokens, KL went from {first.kl:.3f} to {best.kl:.3f} and perplexity "
            f"from {first.perplexity:.2f} to {best.perplexity:.2f}; the teacher's is {best.teacher_perplexity:.2f}.",
        ]
        if self.interrupted:
            lines.append(f"It was interrupted. The best state so far was kept, that after {best.tokens:,} tokens.")
        elif not best.step:
            lines.append("Training did not help, so the student is unchanged. Try a lower learning rate, or more text.")
        elif best != last:
            lines.append(f"The best state was kept, that after {best.tokens:,} tokens.")
        return "\n".join(lines)


@torch.inference_mode(False)
def distill(
    student: Model,
    teacher: Model,
    text: Text | None = None,
    *,
    tokens: int = 100_000,
    batch_tokens: int = 1024,
    window: int = 256,
    learning_rate: float | None = None,
    loss: Literal["kl", "cross-entropy"] = "kl",
    evaluate_every: int | None = None,
    checkpoint: PathLike | None = None,
    seed: int = 0,
) -> Model:
    """A new model: the student, trained on at most `tokens` tokens to predict as the teacher does.

        healed = wb.distill(wb.prune(model, mlp=0.25), model, "articles.txt", checkpoint="run")

    With no text, the teacher samples its own; a short text is repeated. Each step accumulates the gradient of
    `batch_tokens` tokens, in windows of `window`. Held-out text is measured every `evaluate_every` steps, and the best
    state is returned, after Ctrl-C too. The run is saved as it goes in the `checkpoint` folder, from which the same
    call resumes. `loss="cross-entropy"` is plain fine-tuning, for comparison.
    """
    _check_pair(student, teacher)
    check_choice("loss", loss, ("kl", "cross-entropy"))
    tokens, seed = check_count("tokens", tokens, 2), check_seed(seed)
    size = min(check_count("batch_tokens", batch_tokens, 2), tokens)
    window = min(check_count("window", window, 2), size, student.encoder.context or window)
    steps = tokens // size
    every = math.ceil(steps / _EVALUATIONS) if evaluate_every is None else check_count("evaluate_every", evaluate_every)
    rate = default_rate(student) if learning_rate is None else check_rate(learning_rate)
    passages = None if text is None else read_text(text)
    store = None
    if checkpoint is not None:
        inputs = {"student": fingerprint(student), "teacher": fingerprint(teacher), "text": _digest(passages)}
        settings = {"steps": steps, "batch_tokens": size, "window": window, "learning_rate": rate, "loss": loss}
        settings |= {"evaluate_every": every, "seed": seed}
        store = Checkpoint(FORMAT, checkpoint, inputs | settings, 16 * student.n_parameters)
    held_out, batches = _hold_out(teacher, passages, window, size, seed + _OWN_DRAW)
    check_same_inputs(teacher, passages, held_out, steps, every, size, window, rate, loss, seed)
    model = copy_model(student, torch.float32)  # it trains with dropout off, so a run depends on its seed alone

    def evaluate(step: int) -> Evaluation:
        rounded = (
            model if student.hf.dtype == torch.float32 else copy_model(model, student.hf.dtype)
        )  # as it is returned
        theirs, own = divergences([teacher, rounded], held_out, "Held-out text")
        return Evaluation(step, step * size, own.kl, own.perplexity, theirs.perplexity)

    autocast = student.hf.dtype == torch.bfloat16 and student.device.type == "cuda"
    weights = trainable_weights(model, teacher)
    run = train(
        model,
        Trainer(weights, next_token_loss(model, teacher if loss == "kl" else None, autocast=autocast)),
        batches,
        steps=steps,
        rate=rate,
        validation=Validation(evaluate, Evaluation, "kl" if loss == "kl" else "perplexity", every),
        checkpoint=store,
    )
    # A checkpoint of version 1 may hold figures from before the rounding.
    best = evaluate(run.best.step) if store and student.hf.dtype != torch.float32 else run.best
    report = Distillation(
        curve=[best if point is run.best else point for point in run.curve],
        best=best,
        teacher=source_name(teacher),
        loss=loss,
        learning_rate=rate,
        batch_tokens=size,
        held_out_tokens=count_tokens(held_out),
        own_text=text is None,
        seed=seed,
        interrupted=run.interrupted,
    )
    return attach_report(copy_model(model, student.hf.dtype), student, "distilled", report)


def trainable_weights(model: Model, teacher: Model) -> dict[str, Any]:
    """The weights to train. Embeddings equal to the teacher's are frozen: they are large, and lost nothing.

    The zeros of a sparse matrix get no gradient, so a sparse student stays sparse.
    """
    model.hf.requires_grad_(True)
    for own, theirs in (
        (model.hf.get_input_embeddings(), teacher.hf.get_input_embeddings()),
        (model.anatomy.head, teacher.anatomy.head),
    ):
        if not theirs.weight.is_meta and torch.equal(own.weight, theirs.weight.to(own.weight)):
            own.requires_grad_(False)
    for layer in range(model.n_layers):
        for weight in (linear.weight for group in model.anatomy.linears(layer) for linear in group):
            if 0 < weight.count_nonzero() < weight.numel():
                weight.register_hook(partial(torch.where, weight != 0, other=0))
    return {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}


def _check_pair(student: Model, teacher: Model) -> None:
    check_stock_weights(student)
    check_room(student, student.n_parameters, "Prune it further")
    if not isinstance(teacher, Model):
        raise WorkbenchError(f"The teacher must be a model from wb.load, not a {type(teacher).__name__}.")
    if hooks_in(teacher.hf):  # cached samples and checkpoints identify a teacher by its weights alone
        raise WorkbenchError("The teacher has hooks. Leave the `with` block; to distil a repair, bake it first.")
    if not same_vocabulary(student, teacher):
        raise WorkbenchError(
            f"The teacher, {teacher.name}, has another vocabulary than the student, so their predictions cannot be "
            "compared. Use the model that the student was pruned from, or one with the same tokenizer."
        )


def _digest(passages: list[str] | None) -> str:
    digest = hashlib.sha256()
    for passage in passages or []:
        digest.update(f"{len(passage)} {passage}".encode(errors="replace"))
    return digest.hexdigest()


def _hold_out(
    teacher: Model, passages: list[str] | None, window: int, size: int, seed: int
) -> tuple[list[Tokens], Iterator[list[Tokens]]]:
    """Return the held-out windows, and an endless iterator over batches of the other windows."""

    def source() -> Iterator[Tokens]:
        return text_windows(teacher, passages, window=window, seed=seed)

    count = HELD_OUT if passages is None else count_tokens(take(source(), 5 * HELD_OUT)) // 5
    first = source()
    held_out = take(first, count)
    reserved = {each.ids for each in held_out}  # a text may repeat itself
    if not held_out or all(each.ids in reserved for each in first):
        raise WorkbenchError("Too little text to train on and to hold some out. Give more, or leave it out.")

    def others() -> Iterator[Tokens]:
        while True:
            windows = source()
            take(windows, count)
            yield from (each for each in windows if each.ids not in reserved)

    stream = others()
    return held_out, iter(lambda: take(stream, size), [])
