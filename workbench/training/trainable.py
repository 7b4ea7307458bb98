"""A copy of a model that can be trained while the original stays as it is."""

from functools import partial
from typing import Any

import torch

from workbench.model.adapters import merged, sharing_weights, with_lora
from workbench.model.model import Model
from workbench.model.weights import block_linears, copy_model, sparse_weights
from workbench.support.errors import WorkbenchError
from workbench.training.trainer import check_room_to_train


class TrainableCopy:
    """A float32 `model`, and by name its `weights` that are trained. It shares the others with `base` if it can.

    Those are all weights but the token embeddings and the output head, which `embeddings` adds. With `lora` they are
    adapters of that rank, whose first values follow from the `seed`.
    """

    def __init__(self, base: Model, lora: int | None = None, embeddings: bool = False, seed: int = 0) -> None:
        model = sharing_weights(base) if base.hf.dtype == torch.float32 else copy_model(base, torch.float32)
        model.hf.requires_grad_(False)
        if not lora:
            _unfreeze(model, embeddings)
        elif sparse_weights(model):
            raise WorkbenchError("Merging adapters would fill this model's zeros. Leave lora out, which keeps them.")
        else:
            model = with_lora(model, list(block_linears(model)), lora, seed)
        if any(layer.experts for layer in model.structure.layers):
            model.hf.set_experts_implementation("eager")  # the fused kernels have only first derivatives
        self.base = base
        self.model = model
        self.weights = {name: weight for name, weight in model.hf.named_parameters() if weight.requires_grad}

    @staticmethod
    def check_fits(base: Model, lora: int | None = None, embeddings: bool = False, *, offer_lora: bool = False) -> None:
        """Fails if there is no room to train such a copy. `offer_lora` lets the error suggest adapters."""
        copies = 1  # the finished model
        if lora:
            copies += 1  # to merge the adapters
        if base.hf.dtype != torch.float32:
            copies += 1  # to train in float32
        fix = "Train with lora=8" if offer_lora and not lora else "Use a smaller model"
        check_room_to_train(base, count_trained(base, lora, embeddings), fix, copies)

    def finished(self) -> Model:
        """The present state as a stock model that owns its weights, in the dtype of `base`."""
        return copy_model(merged(self.model), self.base.hf.dtype)


def count_trained(base: Model, lora: int | None, embeddings: bool) -> int:
    """How many parameters a trainable copy would train."""
    if lora:
        return lora * sum(sum(linear.weight.shape) for linear in block_linears(base).values())
    if embeddings:
        return base.n_parameters
    return base.n_parameters - sum(weight.numel() for weight in _embedding_weights(base))


def _unfreeze(model: Model, embeddings: bool) -> None:
    frozen = set() if embeddings else _embedding_weights(model)
    for weight in model.hf.parameters():
        if weight not in frozen:
            weight.data = weight.detach().clone()  # it may be the original's
            weight.requires_grad_()
    for weight in sparse_weights(model):  # zeros get no gradient, so a sparse model stays sparse
        weight.register_hook(partial(torch.where, weight != 0, other=0))


def _embedding_weights(model: Model) -> set[Any]:
    """Those of the token embeddings and the output head, which may be the same."""
    weights = set()
    for module in (model.hf.get_input_embeddings(), model.hf.get_output_embeddings()):
        if module is not None:
            weights.update(module.parameters())
    return weights
