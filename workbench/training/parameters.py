"""`wb.train`: the studies' training loop, for any tensors and any loss."""

import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor, nn

from workbench.model.model import Model, check_model
from workbench.running.runner import frozen_weights
from workbench.running.workers import add_up, check_same_tensors, divisible
from workbench.support.errors import WorkbenchError, check_count, check_seed
from workbench.support.results import Result
from workbench.support.tensors import NotFinite, check_gradients
from workbench.training.loop import Diverged, Validation, epoch_batches, fit
from workbench.training.trainer import Trainer, check_rate

_MEASURED_ROWS, _MEASUREMENTS = 32, 5  # the most rows behind each loss on the curve; the most points after the first
_TRIAL_STEPS = [3.0**power for power in range(-14, 6)]  # from 2e-7 to 243
_STALE_EDIT = "If an edit uses a tensor that is computed from the parameters, compute it inside the loss."


class SampleLoss(NamedTuple):
    """The loss on a fixed sample of the data, after some steps."""

    step: int
    loss: float


@dataclass(frozen=True, eq=False, repr=False)
class Training(Result):
    """What `wb.train` did.

    Attributes:
        curve: The `.loss` on a fixed sample of the training data, at some `.step`s. The first is before training.
        learning_rate: The rate that was given or found.
        interrupted: Whether Ctrl-C ended the run.
    """

    curve: list[SampleLoss]
    learning_rate: float
    interrupted: bool

    def to_frame(self) -> pd.DataFrame:
        return pd.DataFrame(self.curve)

    def __repr__(self) -> str:
        first, last = self.curve[0], self.curve[-1]
        sentences = [
            f"In {last.step} steps at learning rate {self.learning_rate:.2g}, the loss on training data went from "
            f"{first.loss:.3f} to {last.loss:.3f}."
        ]
        if last.loss >= first.loss:
            sentences.append(f"It did not fall. Try a lower learning_rate. {_STALE_EDIT}")
        if self.interrupted:
            sentences.append("It was interrupted.")
        return " ".join(sentences)


@divisible
def train(
    model: Model,
    parameters: Tensor | Iterable[Tensor] | Mapping[str, Tensor] | nn.Module,
    loss: Callable[[list[Any]], Tensor],
    data: Iterable[Any],
    *,
    steps: int = 100,
    batch_size: int = 16,
    learning_rate: float | None = None,
    seed: int = 0,
) -> Training:
    """Train some tensors in place, so that `loss(rows)` falls on batches of `data`.

        direction = torch.zeros(model.d_model)
        with wb.steer(model, "blocks.6.hook_resid_post", direction):
            wb.train(model, direction, lambda cases: F.softplus(-wb.margins(model, cases)), cases, steps=30)

    `parameters` are your own tensors, some of the model's weights, or a module, whose frozen weights stay as they are.
    `loss` takes a list of rows, and returns their mean loss or a loss for each. The optimiser is Adam, with clipped
    gradients, and a rate that warms up and then falls. By default the rate is found by trying steps of many sizes, so
    it suits tensors of any scale, zeros too. Ctrl-C keeps the steps so far.
    """
    check_model(model)
    check_gradients(model.hf)
    weights = _check_parameters(parameters)
    rows = _check_data(data)
    if not callable(loss):
        raise WorkbenchError(f"loss must be a function of a list of rows, not {loss!r:.80}.")
    steps, batch_size = check_count("steps", steps), check_count("batch_size", batch_size)
    rng = random.Random(check_seed(seed))
    sample = rng.sample(range(len(rows)), min(len(rows), _MEASURED_ROWS))

    def part_of_mean(numbers: Sequence[int], whole: Sequence[int]) -> Tensor:
        values = loss([rows[number] for number in numbers])
        if not isinstance(values, Tensor) or not values.is_floating_point():
            raise WorkbenchError(f"loss must return a tensor that torch computed, not {values!r:.80}.")
        return values.mean() * len(numbers) / len(whole)

    @torch.enable_grad()
    def backpropagate(numbers: Sequence[int], whole: Sequence[int]) -> float:
        value = part_of_mean(numbers, whole)
        if value.requires_grad:
            torch.autograd.backward(value, inputs=list(weights.values()))
        return value.item()

    @torch.enable_grad()  # with nothing that requires one, but `loss` may record with grad=True
    def mean_loss(numbers: Sequence[int]) -> float:
        total = 0.0
        with _requiring_grad(weights.values(), False):
            for start in range(0, len(numbers), batch_size):  # `loss` never gets more rows than a batch has
                chunk = numbers[start : start + batch_size]
                total += add_up(model, chunk, lambda part: part_of_mean(part, numbers).item())
        return total

    check_same_tensors(weights.values())
    with frozen_weights(model), _requiring_grad(weights.values(), True):
        trainer = Trainer(model, weights, backpropagate)
        _check_reached(trainer, len(rows), batch_size)
        if learning_rate is None:
            rate = _find_rate(trainer, sample[:batch_size], mean_loss)
        else:
            rate = check_rate(learning_rate)
        every = math.ceil(steps / _MEASUREMENTS)
        validation = Validation(lambda step: SampleLoss(step, mean_loss(sample)), SampleLoss, "loss", every)
        batches = epoch_batches(range(len(rows)), batch_size, rng)
        try:
            trained = fit(trainer, batches, steps=steps, rate=rate, validation=validation, keep_last=True)
        except Diverged as error:
            kept = f"The parameters are back in their best state, that after {error.trained.best.step} steps."
            raise WorkbenchError(f"{error} {kept}") from error
    return Training(trained.curve, rate, trained.interrupted)


def _find_rate(trainer: Trainer, batch: list[int], mean_loss: Callable[[list[int]], float]) -> float:
    """Adam's first step moves every entry by the rate, against the sign of its gradient.

    This tries that step at growing sizes, until the loss has turned up again or stopped falling. The rate is the
    smallest size that gains half of what the best one does.
    """
    start = trainer.snapshot()
    start_loss = float(trainer.accumulate(batch))
    if not math.isfinite(start_loss):
        raise WorkbenchError(f"The loss is {start_loss} before any training. Check what `loss` computes.")
    signs = {name: weight.grad.sign().cpu() for name, weight in trainer.weights.items()}
    gains: list[float] = []
    try:
        for size in _TRIAL_STEPS:
            trainer.restore({name: start[name] - size * signs[name] for name in start})
            try:
                gain = start_loss - mean_loss(batch)
            except NotFinite:
                break
            best = max(gains, default=0.0)
            if not math.isfinite(gain) or (best > 1e-3 * abs(start_loss) and gain < 1.05 * best):
                break
            gains.append(gain)
    finally:
        trainer.restore(start)
    best = max(gains, default=0.0)
    if not best > 0:
        raise WorkbenchError(
            f"No step along the gradient lowers the loss, which is {start_loss:.3g} at the start. It may be flat "
            "there, as a product of two zeros is. Start from small random values, or give a learning_rate. "
            + _STALE_EDIT
        )
    return next(size for size, gain in zip(_TRIAL_STEPS, gains, strict=False) if gain >= best / 2)


@contextmanager
def _requiring_grad(weights: Iterable[Tensor], required: bool) -> Iterator[None]:
    """Afterwards, each tensor has the flag and the gradient that it had."""
    before = [(weight, weight.requires_grad, weight.grad) for weight in weights]
    try:
        for weight, _, _ in before:
            weight.requires_grad_(required)
        yield
    finally:
        for weight, did_require, gradient in before:
            weight.requires_grad_(did_require)
            weight.grad = gradient


def _check_parameters(parameters: Any) -> dict[str, Tensor]:
    """The tensors by name, each once."""
    if isinstance(parameters, nn.Module):
        parameters = dict(parameters.named_parameters())
    elif isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    if not isinstance(parameters, Mapping):
        parameters = {f"parameter {number}": tensor for number, tensor in enumerate(parameters, 1)}
    # Of a model with adapters, only those require a gradient. A model that is frozen whole is trained whole.
    has_trainable = any(isinstance(value, nn.Parameter) and value.requires_grad for value in parameters.values())
    weights: dict[str, Tensor] = {}
    for name, tensor in parameters.items():
        if has_trainable and isinstance(tensor, nn.Parameter) and not tensor.requires_grad:
            continue
        if not isinstance(tensor, Tensor):
            raise WorkbenchError(f"{name} must be a torch tensor, not {tensor!r:.80}.")
        if not tensor.is_leaf or tensor.is_inference():
            raise WorkbenchError(
                f"{name} was computed from other tensors, or under inference_mode, so it cannot be changed in place. "
                "Train the tensor that it came from, or a copy made with .detach().clone()."
            )
        if tensor.is_meta:
            raise WorkbenchError(f"{name} is offloaded, so it gets no gradient. Load the model on one device.")
        if tensor.dtype not in (torch.float32, torch.float64):
            raise WorkbenchError(
                f"{name} is {tensor.dtype}, in which small updates would be rounded away. Make it float32; for a "
                "model's own weights, load it with dtype='float32', or use wb.finetune."
            )
        if not any(tensor is other for other in weights.values()):
            weights[name] = tensor
    if not weights:
        raise WorkbenchError("parameters is empty. Give the tensors to train.")
    return weights


def _check_data(data: Any) -> list[Any]:
    is_rows = isinstance(data, Iterable) and not isinstance(data, str | Mapping | pd.DataFrame)
    rows = list(data) if is_rows else []
    if not rows:
        raise WorkbenchError(f"data must be a list of rows, such as wb.read_cases gives, not {data!r:.80}.")
    return rows


def _check_reached(trainer: Trainer, n_rows: int, batch_size: int) -> None:
    """Every tensor must get a gradient from some row. Usually the first batch shows that."""

    def count_gradients(numbers: Sequence[int], whole: Sequence[int]) -> Tensor:
        trainer.loss(numbers, whole)
        return torch.tensor([int(weight.grad is not None) for weight in trainer.weights.values()])

    counts = torch.zeros(len(trainer.weights), dtype=torch.long)
    for start in range(0, n_rows, batch_size):
        counts += trainer.accumulate(range(start, min(start + batch_size, n_rows)), count_gradients)
        if counts.all():
            return
        if not counts.any():  # the loss has no gradient at all
            break
    name = list(trainer.weights)[int(counts.argmin())]
    raise WorkbenchError(
        f"No gradient reaches {name}, so it would not be trained. Compute the loss from wb.margins or model.hf, under "
        "an edit that uses this very tensor. wb.score, .detach() and a recording without grad=True pass no gradient."
    )
