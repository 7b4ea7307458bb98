"""`wb.distill`: train a student to predict what its teacher predicts (forward KL at temperature 1, as in Minitron)."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from itertools import chain, zip_longest
from typing import Any, Literal, NamedTuple

import pandas as pd
import torch

from workbench.core.hooks import hooks_in
from workbench.core.workers import check_same_inputs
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
from workbench.training import doremi
from workbench.training.checkpoints import Checkpoint, Header
from workbench.training.loop import Diverged, Trained, Validation, train
from workbench.training.methods import Method
from workbench.training.texts import Corpus, text_digest
from workbench.training.trainer import check_rate, check_room, default_rate

_EVALUATIONS = 6
_OTHER_STUDENT = "Give the student that the run began with. If an earlier release pruned it, load its saved copy."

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
    fixed = domain_weights if isinstance(domain_weights, Mapping) else None
    if fixed is None:
        check_choice("domain_weights, unless it is a dict,", domain_weights, ("equal", "doremi"))
    method = Method(loss, optimizer, domain_weights == "doremi")
    tokens, seed = check_count("tokens", tokens, 2), check_seed(seed)
    size = min(check_count("batch_tokens", batch_tokens, 2), tokens)
    window = min(check_count("window", window, 2), size, student.encoder.context or window)
    steps = tokens // size
    every = math.ceil(steps / _EVALUATIONS) if evaluate_every is None else check_count("evaluate_every", evaluate_every)
    rate = default_rate(student) if learning_rate is None else check_rate(learning_rate)
    corpus = Corpus(teacher, text, window, fixed)
    if method.doremi and len(corpus.names) < 2:
        raise WorkbenchError("DoReMi weighs several domains. Give the text as a dict of them, or leave it out.")
    settings = {
        "text": text_digest(corpus.passages()),
        "steps": steps,
        "batch_tokens": size,
        "window": window,
        "loss": loss,
        "learning_rate": rate,
        "evaluate_every": every,
        "seed": seed,
        "domains": [corpus.names, [len(each) for each in corpus.domains.values()]],
        "optimizer": optimizer,
        "domain_weights": corpus.shares if fixed else domain_weights,
    }
    store = None
    if checkpoint is not None:
        run = {"student": fingerprint(student), "teacher": fingerprint(teacher)} | settings
        upgrade = partial(_from_version_1, corpus, run["domains"])
        store = Checkpoint(FORMAT, checkpoint, run, 16 * student.n_parameters, {"student": _OTHER_STUDENT}, upgrade)
    held_out, batches = corpus.draw(size, seed)
    check_same_inputs(teacher, settings, held_out)
    model = copy_model(student, torch.float32)  # it trains with dropout off, so a run depends on its seed alone
    autocast = student.hf.dtype == torch.bfloat16 and student.device.type == "cuda"
    trainer = method.trainer(model, teacher, steps, len(corpus.names), autocast=autocast)

    def evaluate(step: int) -> Evaluation:
        rounded = model if student.hf.dtype == torch.float32 else copy_model(model, student.hf.dtype)  # as returned
        theirs, own = divergences([teacher, rounded], held_out, "Held-out text")
        return Evaluation(step, step * size, own.kl, own.perplexity, theirs.perplexity)

    def result(run: Trained) -> Model:
        best = run.best
        used = doremi.mean_weights(trainer, best.step) if method.doremi else corpus.shares.values()
        report = Distillation(
            curve=run.curve,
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
            domain_weights=dict(zip(corpus.names, used, strict=True)),
        )
        rounded = copy_model(model, student.hf.dtype)
        return attach_report(rounded, student, "distilled", report, sketch(corpus.passages()))

    validation = Validation(evaluate, Evaluation, "kl" if loss == "kl" else "perplexity", every)
    try:
        return result(train(model, trainer, batches, steps=steps, rate=rate, validation=validation, checkpoint=store))
    except Diverged as error:
        error.keep(result(error.trained))
        raise


def _from_version_1(corpus: Corpus, domains: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """Its runs all used Adam, and read a dict of texts as one, in which they took turns."""
    in_turns = filter(None, chain.from_iterable(zip_longest(*corpus.domains.values())))
    text = text_digest(corpus.passages()) if stored.get("text") == text_digest(in_turns) else stored.get("text")
    return stored | {"text": text, "domains": domains, "optimizer": "adam", "domain_weights": "equal"}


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
