"""One step of training, and the state that it leaves."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench.model import memory
from workbench.model.families import matrix
from workbench.model.model import Model
from workbench.model.weights import block_linears
from workbench.running import runner
from workbench.running.workers import add_up
from workbench.support.errors import WorkbenchError, check_number
from workbench.support.tensors import is_out_of_memory

# A Loss takes some rows of a batch, and the whole batch. It backpropagates those rows' part of the batch's mean loss,
# and returns that part. It may be called on several parts of one batch, which are then added up.
Loss = Callable[[Sequence[Any], Sequence[Any]], Any]
# Adam moves each weight by about the learning rate, and typical weights differ tenfold between models.
RELATIVE_RATE = 4e-4
BETAS, MAX_NORM = (0.9, 0.95), 1.0
_MOMENTS = ("step", "exp_avg", "exp_avg_sq")  # Adam's state for each weight


def adam(weights: dict[str, Any], epsilon: float = 1e-8) -> torch.optim.Optimizer:
    """The fused kernel ignores strides, so on a slice of a matrix it would write into the neighbouring entries."""
    fused = all(weight.device.type in ("cpu", "cuda") and weight.is_contiguous() for weight in weights.values())
    return torch.optim.Adam(weights.values(), betas=BETAS, eps=epsilon, fused=fused)


class Trainer:
    """Steps of an optimiser, by default Adam, with clipped gradients. `weights` are changed in place."""

    def __init__(
        self, model: Model, weights: dict[str, Any], loss: Loss, optimizer: torch.optim.Optimizer | None = None
    ) -> None:
        self.model = model
        self.weights = weights
        self.loss = loss
        self.optimizer = optimizer or adam(weights)
        self.extra: dict[str, Tensor] = {}  # what the loss keeps from step to step, which a checkpoint must hold too

    @property
    def steps(self) -> int:
        """How many updates the weights have had. Adam's own count stays true if Ctrl-C lands inside a step."""
        return int(self.optimizer.state[next(iter(self.weights.values()))].get("step", 0))

    def accumulate(self, batch: Sequence[Any], loss: Loss | None = None) -> Any:
        """Give each weight the gradient of the batch's mean loss, by default the trainer's own.

        Returns the sum of what the loss gave for the batch's parts, which may be anything that `add_up` takes.
        """
        weights = list(self.weights.values())

        def differentiate(rows: Sequence[Any]) -> tuple[Any, list[Tensor]]:
            value = self._backpropagate(loss or self.loss, rows, batch)
            return value, [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]

        value, gradients = add_up(self.model, batch, differentiate)
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.grad = gradient
        return value

    def _backpropagate(self, loss: Loss, rows: Sequence[Any], batch: Sequence[Any]) -> Any:
        """If memory runs out, some gradients have been added already, so it starts again with smaller passes."""
        while True:
            self.optimizer.zero_grad()
            try:
                return loss(rows, batch)
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                runner.back_off(self.model, runner.budget(self.model), error)

    def step(self, batch: Sequence[Any], rate: float) -> float:
        """Update the weights once. Return the mean loss before the update, or NaN if the gradient is not finite."""
        loss = float(self.accumulate(batch))
        norm = torch.nn.utils.clip_grad_norm_(self.weights.values(), MAX_NORM)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss if norm.isfinite() else float("nan")

    def snapshot(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    def restore(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(weights[name])

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The weights, and each part of Adam's state, by the weights' names."""
        found = {"weights": {name: weight.detach() for name, weight in self.weights.items()}, "extra": self.extra}
        for part in _MOMENTS:
            found[part] = {name: self.optimizer.state[weight][part] for name, weight in self.weights.items()}
        return found

    def resume(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.restore(state["weights"])
        for name, value in self.extra.items():
            value.copy_(state["extra"][name])
        for name, weight in self.weights.items():
            self.optimizer.state[weight] = {part: state[part][name].to(weight.device) for part in _MOMENTS}


def default_rate(model: Model) -> float:
    linears = block_linears(model).values()
    sizes = torch.tensor([float(matrix(linear).float().square().mean().sqrt()) for linear in linears])
    return float(f"{RELATIVE_RATE * sizes.median():.2g}")


def check_rate(rate: object) -> float:
    if (checked := check_number("learning_rate", rate)) <= 0:
        raise WorkbenchError(f"learning_rate must be above 0, not {rate}.")
    return checked


def check_room_to_train(model: Model, trained: int, fix: str, copies: int = 1) -> None:
    """For float32 copies of the model, and the gradients and Adam's state of that many of its weights."""
    if any(weight.is_meta for weight in model.hf.parameters()):
        raise WorkbenchError("A model in training cannot be offloaded. Load it on one device; a teacher may be.")
    each = 16 if model.device.type == "cpu" else 12  # the best state is kept on the CPU
    needed, free = 4 * copies * model.n_parameters + each * trained, memory.free_bytes(model.device)
    if needed > free:
        raise WorkbenchError(
            f"Training {model.name} needs about {needed / 1e9:.1f} GB for weights, gradients and Adam's state, and "
            f"{free / 1e9:.1f} GB is free on {model.device}. {fix}, or use a larger device."
        )
