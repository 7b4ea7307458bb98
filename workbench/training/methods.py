"""How a student is trained: which of its weights, on what loss, and by which optimiser."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from workbench.loading.model import Model
from workbench.support.errors import WorkbenchError, check_choice
from workbench.training import doremi
from workbench.training.losses import next_token_loss
from workbench.training.sophia import Sophia
from workbench.training.trainer import Trainer


@dataclass(frozen=True)
class Method:
    loss: str = "kl"
    optimizer: str = "adam"
    doremi: bool = False

    def __post_init__(self) -> None:
        check_choice("loss", self.loss, ("kl", "cross-entropy"))
        check_choice("optimizer", self.optimizer, ("adam", "sophia"))
        if self.doremi and self.loss != "kl":
            raise WorkbenchError("DoReMi compares the student with its teacher, so it needs loss='kl'.")

    def trainer(self, model: Model, teacher: Model, steps: int, domains: int, *, autocast: bool = False) -> Trainer:
        """DoReMi keeps a weight for each of the `domains` at each of the `steps`."""
        weights, extra = trainable_weights(model, teacher), {}
        if self.doremi:
            extra[doremi.KEY] = table = doremi.start(steps, domains)
            loss = doremi.doremi_loss(model, teacher, table, lambda: trainer.steps, autocast=autocast)
        else:
            loss = next_token_loss(model, teacher if self.loss == "kl" else None, autocast=autocast)
        sampled = next_token_loss(model, None, autocast=autocast, sampled=True)
        trainer: Trainer = Sophia(weights, loss, sampled) if self.optimizer == "sophia" else Trainer(weights, loss)
        trainer.extra |= extra
        return trainer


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
