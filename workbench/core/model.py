"""A stock transformers model with its tokenizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from workbench.core.anatomy import FAMILIES, Anatomy
from workbench.core.attention_rules import context_length
from workbench.core.dictionary import Dictionary
from workbench.core.structure import HOOKS, Layer, Structure
from workbench.core.tokens import Encoder
from workbench.inputs.cases import Prompt
from workbench.support.errors import WorkbenchError


class ModelBase:
    """All that `core` needs of a model. `hf` is the transformers model itself, unchanged.

    `wb.Model`, in `loading/model.py`, adds the methods that record, edit and save.
    """

    def __init__(self, hf: Any, tokenizer: Any, name: str, revision: str | None) -> None:
        self.hf, self.tokenizer, self.name, self.revision = hf, tokenizer, name, revision
        self.template_args: dict[str, Any] = {}  # variables of the chat template
        self._encoder: Encoder | None = None
        self.report: Any = None  # the result of the call that made this model, such as `wb.prune`
        self.history: list[dict[str, Any]] = []  # every such step since the original, as it is saved
        self.sketches: list[list[int]] = []  # of the texts that it was fitted to; never saved, as they reveal those
        self.pass_tokens: int | None = None  # the most tokens of one forward pass; None is the device's default
        self.parts: dict[str, str] = {}  # module paths that the user gave
        self.dictionaries: dict[str, Dictionary] = {}  # the attached SAEs, by site

    def with_weights(self, hf: Any) -> Self:
        """A model with this one's tokenizer, name and settings, around another transformers model."""
        new = type(self)(hf, self.tokenizer, self.name, self.revision)
        new.template_args, new.parts, new.pass_tokens = dict(self.template_args), self.parts, self.pass_tokens
        new.sketches = self.sketches
        return new

    @property
    def supported(self) -> bool:
        """Whether the role of each weight is known, as pruning and lineage tests need. Hooks do not need that."""
        return self.hf.config.model_type in FAMILIES

    @cached_property
    def structure(self) -> Structure:
        raise NotImplementedError

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.hf)

    @property
    def encoder(self) -> Encoder:
        """It is made again if the embedding was resized, as after tokens are added."""
        size = self.hf.get_input_embeddings().num_embeddings
        if self._encoder is None or self._encoder.vocabulary != size:
            self._encoder = Encoder(self.tokenizer, context_length(self.hf.config), size)
        self._encoder.template_args = self.template_args
        return self._encoder

    @property
    def device(self) -> torch.device:
        """Where inputs go. accelerate moves them on from the CPU if the embedding is offloaded."""
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def layers(self) -> list[Layer]:
        """How many heads, neurons and experts each layer has."""
        self.structure.require(HOOKS, self.name)
        return self.structure.layers

    @property
    def n_layers(self) -> int:
        self.structure.require(HOOKS, self.name)
        return len(self.structure.blocks)

    @property
    def n_heads(self) -> int:
        return self._common("heads")

    @property
    def d_model(self) -> int:
        self.structure.require(HOOKS, self.name)
        return self.structure.d_model

    @property
    def d_mlp(self) -> int:
        return self._common("neurons")

    def _common(self, units: str) -> int:
        """The number of some units in every layer that has any."""
        counts = sorted({getattr(layer, units) for layer in self.layers} - {0})
        if len(counts) > 1:
            raise WorkbenchError(
                f"The layers of {self.name} differ: they have from {counts[0]} to {counts[-1]} {units}. "
                f"model.layers[layer].{units} gives each one's number."
            )
        return int(counts[0]) if counts else 0

    @property
    def n_parameters(self) -> int:
        """Tied embeddings count once."""
        return int(self.hf.num_parameters())

    def tokenize(self, prompt: Prompt) -> Tensor:
        """[1, position] token ids for `model.hf`. A list of messages goes through the chat template."""
        return torch.tensor([self.encoder.prompt(prompt).ids], device=self.device)


@contextmanager
def eval_mode(model: ModelBase) -> Iterator[None]:
    """Dropout is off for the block. So is cuDNN's attention, which plans anew for each shape, where ours all differ."""
    training, cudnn = (
        [module for module in model.hf.modules() if module.training],
        torch.backends.cuda.cudnn_sdp_enabled(),
    )
    try:
        torch.backends.cuda.enable_cudnn_sdp(False)
        for module in training:
            module.training = False
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(cudnn)
        for module in training:
            module.training = True
