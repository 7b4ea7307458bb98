"""One step of training a student, and the state that it leaves."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from workbench.core import memory, runner
from workbench.core.anatomy import matrix
from workbench.core.model import Model
from workbench.core.tokens import Tokens
from workbench.core.weights import copied
from workbench.core.workers import Share
from workbench.errors import WorkbenchError
from workbench.pruning.divergence import ROWS, kl, predictions

# Adam moves each weight by about the learning rate, and typical weights differ tenfold between models.
RELATIVE_RATE = 4e-4
WARM_UP = 0.1  # the share of the steps over which the rate rises; it then falls linearly


def default_rate(model: Model) -> float:
    linears = [linear for layer in range(model.n_layers) for group in model.anatomy.linears(layer) for linear in group]
    sizes = torch.tensor([float(matrix(linear).float().square().mean().sqrt()) for linear in linears])
    return float(f"{RELATIVE_RATE * sizes.median():.2g}")


def schedule(step: int, steps: int) -> float:
    """The share of the learning rate at a step, counted from 1."""
    rising = max(round(WARM_UP * steps), 1)
    return min(step / rising, (steps + 1 - step) / (steps + 1 - rising))


class Trainer:
    """It trains a float32 copy of the student, with dropout off, so that a run depends on its seed alone."""

    def __init__(self, student: Model, teacher: Model, loss: str) -> None:
        self.model, self.teacher, self.loss = copied(student, torch.float32), teacher, loss
        self.autocast = student.hf.dtype == torch.bfloat16 and student.device.type == "cuda"
        hf, anatomy = self.model.hf, self.model.anatomy
        hf.requires_grad_(True)
        # Embeddings that pruning left as the teacher's have nothing to recover, and are much of a small model.
        for own, theirs in (
            (hf.get_input_embeddings(), teacher.hf.get_input_embeddings()),
            (anatomy.head, teacher.anatomy.head),
        ):
            if not theirs.weight.is_meta and torch.equal(own.weight, theirs.weight.to(own.weight)):
                own.requires_grad_(False)
        self.weights: dict[str, Any] = {name: w for name, w in hf.named_parameters() if w.requires_grad}
        matrices = [m.weight for layer in range(anatomy.n_layers) for group in anatomy.linears(layer) for m in group]
        self.zeros = [(weight, weight == 0) for weight in matrices if 0 < weight.count_nonzero() < weight.numel()]
        fused = student.device.type in ("cpu", "cuda")
        self.optimizer = torch.optim.Adam(self.weights.values(), betas=(0.9, 0.95), fused=fused)

    @property
    def steps(self) -> int:
        """How many updates the weights have had. Adam's own count stays true if Ctrl-C lands inside a step."""
        return int(self.optimizer.state[next(iter(self.weights.values()))].get("step", 0))

    def step(self, windows: Sequence[Tokens], rate: float) -> float:
        """Accumulates the gradient over as many passes as the windows need. Returns the mean loss before the update."""
        count, summed = sum(len(window.ids) - 1 for window in windows), 0.0
        share = Share(windows)
        for batch in runner.batches(self.model, share.sequences, share="none"):
            nodes, targets = predictions(batch)
            theirs = runner.forward(self.teacher, batch)[nodes] if self.loss == "kl" else targets
            with torch.autocast("cuda", torch.bfloat16, enabled=self.autocast):
                hidden = runner.forward(self.model, batch, train=True)[nodes]
            states = hidden.detach().float().requires_grad_()
            for part, wanted in zip(states.split(ROWS), theirs.split(ROWS), strict=True):
                own = runner.logits(self.model, part, train=True).log_softmax(1)
                if self.loss == "kl":
                    value = kl(runner.logits(self.teacher, wanted).log_softmax(1), own).sum() / count
                else:
                    value = F.nll_loss(own, wanted.to(own.device), reduction="sum") / count
                value.backward()
                summed += value.item()
            hidden.backward(states.grad)
        for weight in self.weights.values():
            weight.grad = share.summed(weight.grad)
        summed = float(share.summed(torch.tensor([summed], dtype=torch.float64)))
        for weight, zeros in self.zeros:  # a sparse student stays sparse
            weight.grad.masked_fill_(zeros, 0)
        size = torch.nn.utils.clip_grad_norm_(self.weights.values(), 1.0)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.optimizer.zero_grad()
        return summed if size.isfinite() else float("nan")

    def snapshot(self) -> dict[str, Tensor]:
        return {name: weight.detach().to("cpu", copy=True) for name, weight in self.weights.items()}

    def restore(self, weights: dict[str, Tensor]) -> None:
        for name, weight in self.weights.items():
            weight.detach().copy_(weights[name])

    def state(self) -> dict[str, dict[str, Tensor]]:
        """The weights, and each part of Adam's state, by the weights' names."""
        found = {"weights": {name: weight.detach() for name, weight in self.weights.items()}}
        for part in ("step", "exp_avg", "exp_avg_sq"):
            found[part] = {name: self.optimizer.state[weight][part] for name, weight in self.weights.items()}
        return found

    def resume(self, state: dict[str, dict[str, Tensor]]) -> None:
        self.restore(state["weights"])
        for name, weight in self.weights.items():
            parts = ("step", "exp_avg", "exp_avg_sq")
            self.optimizer.state[weight] = {part: state[part][name].to(weight.device) for part in parts}


def check_trainable(student: Model) -> None:
    if any(weight.is_meta for weight in student.hf.parameters()):
        raise WorkbenchError("A student in training cannot be offloaded. Load it on one device; the teacher may be.")
    each = 20 if student.device.type == "cpu" else 16  # the best state is kept on the CPU
    needed, free = each * student.n_parameters, memory.free_bytes(student.device)
    if needed > free:
        raise WorkbenchError(
            f"Training {student.name} needs about {needed / 1e9:.1f} GB for weights, gradients and Adam's state, and "
            f"{free / 1e9:.1f} GB is free on {student.device}. Prune it further, or use a larger device."
        )
