"""`wb.distill`: train a student to predict what its teacher predicts (forward KL at temperature 1, as in Minitron)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch

from workbench.core.hooks import hooks_in
from workbench.core.workers import check_same_inputs
from workbench.inputs.domains import UNNAMED, pooled, read_domains
from workbench.inputs.text import Text
from workbench.loading.model import Model
from workbench.loading.saving import source_name
from workbench.loading.weights import attach_report, check_stock_weights, copy_model, fingerprint
from workbench.measure.divergence import divergences, same_vocabulary
from workbench.measure.overlap import sketch
from workbench.measure.windows import count_tokens
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.formats import Format
from workbench.support.results import Result
from workbench.support.storage import PathLike
from workbench.training import doremi, scaling, texts
from workbench.training.checkpoints import Checkpoint, Header, stored_version
from workbench.training.loop import Diverged, Trained, Validation, train
from workbench.training.losses import next_token_loss, sampled_label_loss
from workbench.training.sophia import Sophia
from workbench.training.trainer import Trainer, check_rate, check_room, default_rate

_EVALUATIONS = 6
_OWN_DRAW = 1 << 32  # added to the seed, so that the held-out text is not what pruning calibrated on
_OTHER_STUDENT = "If an earlier release pruned or sparsified the student, make it again with recipe=1 (--recipe 1)."

FORMAT = Format("workbench.distillation", 2, Header, "a checkpoint", "Choose another folder to start again.", (1,))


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
    optimizer: str
    domain_weights: dict[str, float]  # with DoReMi, their means over the steps up to the best state

    def forecast(self, tokens: int) -> scaling.Forecast:
        """The held-out KL that a longer run would reach, by a scaling fit to this run's curve."""
        trained = self.curve[1:]
        return scaling.forecast([point.tokens for point in trained], [point.kl for point in trained], tokens)

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        first, best, last = self.curve[0], self.best, self.curve[-1]
        how = f"Distilled from {self.teacher}" if self.loss == "kl" else "Fine-tuned"
        origin = "that the teacher sampled" if self.own_text else "of the given text"
        lines = [
            f"{how} on {last.tokens:,} tokens {origin}; {self.optimizer.title()}, "
            f"learning rate {self.learning_rate:g}, seed {self.seed}.",
            f"On {self.held_out_tokens:,} held-out tokens, KL went from {first.kl:.3f} to {best.kl:.3f} and perplexity "
            f"from {first.perplexity:.2f} to {best.perplexity:.2f}; the teacher's is {best.teacher_perplexity:.2f}.",
        ]
        if len(self.domain_weights) > 1:
            weights = (f"{name} {weight:.0%}" for name, weight in self.domain_weights.items())
            lines.append(f"The domains' weights: {', '.join(weights)}.")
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
    optimizer: Literal["adam", "sophia"] = "adam",
    domain_weights: Literal["equal", "doremi"] | Mapping[str, float] = "equal",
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

    `text` may be a dict of domains, and the teacher's samples have domains too. `domain_weights` gives their shares.
    If the run diverges, the error's `.model` is the best state.
    """
    _check_pair(student, teacher)
    check_choice("loss", loss, ("kl", "cross-entropy"))
    check_choice("optimizer", optimizer, ("adam", "sophia"))
    if not isinstance(domain_weights, Mapping):
        check_choice("domain_weights, unless it is a dict,", domain_weights, ("equal", "doremi"))
    if domain_weights == "doremi" and loss != "kl":
        raise WorkbenchError("DoReMi compares the student with its teacher, so it needs loss='kl'.")
    tokens, seed = check_count("tokens", tokens, 2), check_seed(seed)
    size = min(check_count("batch_tokens", batch_tokens, 2), tokens)
    window = min(check_count("window", window, 2), size, student.encoder.context or window)
    steps = tokens // size
    every = math.ceil(steps / _EVALUATIONS) if evaluate_every is None else check_count("evaluate_every", evaluate_every)
    rate = default_rate(student) if learning_rate is None else check_rate(learning_rate)
    # A run that was stored in version 1 goes on as it began: with its text as one domain, or with recipe 1's samples.
    plain = optimizer == "adam" and domain_weights == "equal"
    earlier = plain and checkpoint is not None and stored_version(FORMAT, checkpoint) == 1
    domains = None if text is None else pooled(text) if earlier else read_domains(text)
    names = [UNNAMED] if earlier else texts.domain_names(teacher, domains, window)
    shares = texts.check_weights(
        domain_weights if isinstance(domain_weights, Mapping) else dict.fromkeys(names, 1), names
    )
    if domain_weights == "doremi" and len(names) < 2:
        raise WorkbenchError("DoReMi weighs several domains. Give the text as a dict of them, or leave it out.")
    passages = list(chain.from_iterable((domains or {}).values()))
    settings = {"text": texts.digest(passages), "steps": steps, "batch_tokens": size, "window": window, "loss": loss}
    settings |= {"learning_rate": rate, "evaluate_every": every, "seed": seed}
    if not (as_version_1 := plain and names == [UNNAMED]):
        sizes = [len(each) for each in (domains or {}).values()]
        settings |= {"domains": [names, sizes], "optimizer": optimizer}
        settings["domain_weights"] = domain_weights if isinstance(domain_weights, str) else shares
    store = None
    if checkpoint is not None:
        models = {"student": fingerprint(student), "teacher": fingerprint(teacher)}
        form = replace(FORMAT, version=1, older=(2,)) if as_version_1 else FORMAT
        store = Checkpoint(form, checkpoint, models | settings, 16 * student.n_parameters, {"student": _OTHER_STUDENT})
    if domains is None and not earlier:
        held_out, batches = texts.sampled_texts(teacher, shares, window, size, seed + _OWN_DRAW)
    else:
        held_out, batches = texts.given_texts(
            teacher, domains or {UNNAMED: None}, shares, window, size, seed + _OWN_DRAW
        )
    check_same_inputs(teacher, settings, held_out)
    model = copy_model(student, torch.float32)  # it trains with dropout off, so a run depends on its seed alone
    trainer = make_trainer(model, teacher, loss, optimizer, autocast=_autocasts(student))
    if domain_weights == "doremi":
        trainer.extra["doremi"] = table = doremi.start(steps, len(names))
        trainer.loss = doremi.doremi_loss(model, teacher, table, lambda: trainer.steps, autocast=_autocasts(student))

    def evaluate(step: int) -> Evaluation:
        rounded = model if student.hf.dtype == torch.float32 else copy_model(model, student.hf.dtype)  # as returned
        theirs, own = divergences([teacher, rounded], held_out, "Held-out text")
        return Evaluation(step, step * size, own.kl, own.perplexity, theirs.perplexity)

    def result(run: Trained) -> Model:
        # A checkpoint of version 1 may hold figures from before the rounding.
        best = evaluate(run.best.step) if store and student.hf.dtype != torch.float32 else run.best
        used = table[: max(best.step, 1), 0].mean(0).tolist() if trainer.extra else shares.values()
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
            optimizer=optimizer,
            domain_weights=dict(zip(names, used, strict=True)),
        )
        return attach_report(copy_model(model, student.hf.dtype), student, "distilled", report, sketch(passages))

    validation = Validation(evaluate, Evaluation, "kl" if loss == "kl" else "perplexity", every)
    try:
        return result(train(model, trainer, batches, steps=steps, rate=rate, validation=validation, checkpoint=store))
    except Diverged as error:
        error.keep(result(error.trained))
        raise


def make_trainer(model: Model, teacher: Model, loss: str, optimizer: str, *, autocast: bool = False) -> Trainer:
    weights = trainable_weights(model, teacher)
    objective = next_token_loss(model, teacher if loss == "kl" else None, autocast=autocast)
    if optimizer == "sophia":
        return Sophia(weights, objective, sampled_label_loss(model, autocast=autocast))
    return Trainer(weights, objective)


def _autocasts(student: Model) -> bool:
    return bool(student.hf.dtype == torch.bfloat16 and student.device.type == "cuda")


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
