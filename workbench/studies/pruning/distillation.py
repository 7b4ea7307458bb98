"""`wb.distill`: train a student to predict what its teacher predicts (forward KL at temperature 1, as in Minitron)."""

import hashlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch

from workbench import Model, WorkbenchError
from workbench.studies.pruning.corpus import Corpus
from workbench.studies.pruning.texts import count_tokens, fitting_context
from workbench.studies.pruning.trainers import DoReMi, make_trainer
from workbench.toolkit import (
    Checkpoint,
    Diverged,
    Format,
    Header,
    PathLike,
    Result,
    Text,
    Validation,
    attach_report,
    check_choice,
    check_count,
    check_model,
    check_rate,
    check_room_to_train,
    check_seed,
    check_stock_weights,
    copy_model,
    default_rate,
    divergences,
    divisible,
    fingerprint,
    fit,
    hooks_in,
    same_vocabulary,
    sketch,
    source_name,
)

_EVALUATIONS = 6  # in a run, by default
_OTHER_STUDENT = "Give the student that the run began with. If an earlier release pruned it, load its saved copy."

FORMAT = Format("workbench.distillation", 2, Header, "a checkpoint", "Choose another folder to start again.", (1,))


class HeldOutFit(NamedTuple):
    """The student on held-out text, after some training."""

    step: int
    tokens: int
    kl: float
    perplexity: float
    teacher_perplexity: float


@dataclass(frozen=True, eq=False, repr=False)
class Distillation(Result):
    """What `wb.distill` did. It is the new model's `report`.

    Attributes:
        curve: On held-out text. Each has .step, .tokens, .kl, .perplexity and .teacher_perplexity.
        best: The point of the curve whose state was kept.
        loss: "kl" or "cross-entropy".
        learning_rate: The peak rate that was given or chosen.
        interrupted: Whether Ctrl-C ended the run.
        domain_weights: Each domain's share. With DoReMi, its mean up to the best state.
    """

    curve: list[HeldOutFit]
    best: HeldOutFit
    teacher: str
    loss: str
    learning_rate: float
    batch_tokens: int
    held_out_tokens: int
    own_text: bool  # whether the teacher sampled the text
    seed: int
    interrupted: bool
    optimizer: str
    domain_weights: dict[str, float]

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
            weights = [f"{name} {weight:.0%}" for name, weight in self.domain_weights.items()]
            lines.append(f"The domains' weights: {', '.join(weights)}.")
        if self.interrupted:
            lines.append(f"It was interrupted. The best state so far was kept, that after {best.tokens:,} tokens.")
        elif best.step == 0:
            lines.append("Training did not help, so the student is unchanged. Try a lower learning rate, or more text.")
        elif best != last:
            lines.append(f"The best state was kept, that after {best.tokens:,} tokens.")
        return "\n".join(lines)


@divisible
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
    """Train a copy of the student on at most `tokens` tokens to predict as the teacher does. Returns that new model,
    whose `report` is a `Distillation`.

        healed = wb.distill(wb.prune(model, mlp=0.25), model, "articles.txt", checkpoint="run")

    With no text, the teacher samples its own; a short text is repeated. Each step accumulates the gradient of
    `batch_tokens` tokens, in windows of `window`. Held-out text is measured every `evaluate_every` steps, and the best
    state is returned, after Ctrl-C too. The run is saved as it goes in the `checkpoint` folder, from which the same
    call resumes. `loss="cross-entropy"` is plain fine-tuning, for comparison.

    `text` may be a dict of domains, and the teacher's samples have domains too. `domain_weights` gives their shares.
    If the run diverges, the error's `.model` is the best state.

    On the same CPU and threads, a resumed run equals an unbroken one bit for bit.
    """
    _check_pair(student, teacher)
    _check_method(loss, optimizer, domain_weights)
    tokens = check_count("tokens", tokens, 2)
    seed = check_seed(seed)
    batch_tokens = min(check_count("batch_tokens", batch_tokens, 2), tokens)
    window = fitting_context(student, min(check_count("window", window, 2), batch_tokens))
    steps = tokens // batch_tokens
    every = math.ceil(steps / _EVALUATIONS) if evaluate_every is None else check_count("evaluate_every", evaluate_every)
    rate = default_rate(student) if learning_rate is None else check_rate(learning_rate)

    fixed_weights = domain_weights if isinstance(domain_weights, Mapping) else None
    corpus = Corpus(teacher, text, window, fixed_weights)
    if domain_weights == "doremi" and len(corpus.names) < 2:
        raise WorkbenchError("DoReMi weighs several domains. Give the text as a dict of them, or leave it out.")

    store = None
    if checkpoint is not None:
        settings = {
            "text": _text_digest(corpus.domains.passages()),
            "steps": steps,
            "batch_tokens": batch_tokens,
            "window": window,
            "loss": loss,
            "learning_rate": rate,
            "evaluate_every": every,
            "seed": seed,
            "domains": [corpus.names, [len(passages) for passages in corpus.domains.values()]],
            "optimizer": optimizer,
            "domain_weights": corpus.shares if fixed_weights else domain_weights,
        }
        store = _open_checkpoint(checkpoint, student, corpus, settings)

    held_out, batches = corpus.draw(batch_tokens, seed)
    dtype = student.hf.dtype
    model = copy_model(student, torch.float32)  # it trains with dropout off, so a run depends on its seed alone
    trainer = make_trainer(
        model,
        teacher,
        steps=steps,
        n_domains=len(corpus.names),
        loss=loss,
        optimizer=optimizer,
        doremi=domain_weights == "doremi",
        autocast=dtype == torch.bfloat16 and student.device.type == "cuda",
    )

    def evaluate(step: int) -> HeldOutFit:
        as_returned = model if dtype == torch.float32 else copy_model(model, dtype)
        of_teacher, of_student = divergences([teacher, as_returned], held_out, "Held-out text")
        return HeldOutFit(step, step * batch_tokens, of_student.kl, of_student.perplexity, of_teacher.perplexity)

    def finished_model(trained: Any) -> Model:
        shares = corpus.shares
        if isinstance(trainer, DoReMi):
            shares = dict(zip(corpus.names, trainer.mean_domain_weights(trained.best.step), strict=True))
        report = Distillation(
            curve=trained.curve,
            best=trained.best,
            teacher=source_name(teacher),
            loss=loss,
            learning_rate=rate,
            batch_tokens=batch_tokens,
            held_out_tokens=count_tokens(held_out),
            own_text=text is None,
            seed=seed,
            interrupted=trained.interrupted,
            optimizer=optimizer,
            domain_weights=shares,
        )
        return attach_report(copy_model(model, dtype), student, "distilled", report, sketch(corpus.domains.passages()))

    validation = Validation(evaluate, HeldOutFit, "kl" if loss == "kl" else "perplexity", every)
    try:
        trained = fit(trainer, batches, steps=steps, rate=rate, validation=validation, checkpoint=store)
    except Diverged as error:
        error.keep(finished_model(error.trained))
        raise
    return finished_model(trained)


def _check_pair(student: Model, teacher: Model) -> None:
    check_model(student)
    check_stock_weights(student, any_family=not student.supported)  # in a known family, custom layers are found too
    check_room_to_train(student, student.n_parameters, "Prune it further")
    if not isinstance(teacher, Model):
        raise WorkbenchError(f"The teacher must be a model from wb.load, not a {type(teacher).__name__}.")
    if hooks_in(teacher.hf):  # cached samples and checkpoints identify a teacher by its weights alone
        raise WorkbenchError("The teacher has hooks. Leave the `with` block; to distil a repair, bake it first.")
    if not same_vocabulary(student, teacher):
        raise WorkbenchError(
            f"The teacher, {teacher.name}, has another vocabulary than the student, so their predictions cannot be "
            "compared. Use the model that the student was pruned from, or one with the same tokenizer."
        )


def _check_method(loss: str, optimizer: str, domain_weights: str | Mapping[str, float]) -> None:
    if not isinstance(domain_weights, Mapping):
        check_choice("domain_weights, unless it is a dict,", domain_weights, ("equal", "doremi"))
    check_choice("loss", loss, ("kl", "cross-entropy"))
    check_choice("optimizer", optimizer, ("adam", "sophia"))
    if domain_weights == "doremi" and loss != "kl":
        raise WorkbenchError("DoReMi compares the student with its teacher, so it needs loss='kl'.")


def _open_checkpoint(folder: PathLike, student: Model, corpus: Corpus, settings: dict[str, Any]) -> Checkpoint:
    """A folder that serves only a run with these models and settings."""
    run = {"student": fingerprint(student), "teacher": fingerprint(corpus.teacher)} | settings

    def from_version_1(stored: dict[str, Any]) -> dict[str, Any]:
        """Its runs all used Adam, and read a dict of texts as one, in which they took turns."""
        upgraded = stored | {"domains": run["domains"], "optimizer": "adam", "domain_weights": "equal"}
        in_turns = chain.from_iterable(zip_longest(*corpus.domains.values()))
        if stored.get("text") == _text_digest(passage for passage in in_turns if passage):
            upgraded["text"] = run["text"]
        return upgraded

    size = 16 * student.n_parameters  # bytes: the weights, the best weights and two moments, in float32
    return Checkpoint(FORMAT, folder, run, size, hints={"student": _OTHER_STUDENT}, upgrade=from_version_1)


def _text_digest(passages: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for passage in passages:
        digest.update(f"{len(passage)} {passage}".encode(errors="replace"))
    return digest.hexdigest()
