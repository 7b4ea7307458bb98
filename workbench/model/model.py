"""`wb.Model`: a stock transformers model, its tokenizer, and what is known of its structure."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.cases.case import Prompt
from workbench.hooks.layout import TokenLayout
from workbench.hooks.positions import Positions, Selection
from workbench.hooks.recording import Recording
from workbench.model.bridge import to_bridge
from workbench.model.checks import check_structure
from workbench.model.dictionary import Dictionary
from workbench.model.families import FAMILIES
from workbench.model.hooking import editing, hooked
from workbench.model.saving import save_model, to_save
from workbench.model.sites import check_sites, public_sites
from workbench.model.structure import HOOKS, SCORING, Layer, Structure
from workbench.model.summary import summary
from workbench.model.tokens import Encoder
from workbench.running.packing import context_length, text_config
from workbench.support.errors import WorkbenchError
from workbench.support.storage import PathLike, as_path
from workbench.support.tensors import check_gradients


class Model:
    """What `wb.load` returns. Printing it says what works on it.

    Attributes:
        hf, tokenizer: The stock objects, unchanged.
        name, revision: Its hub id or folder, and a hub model's commit.
        template_args: A dict of variables for the chat template.
        pass_tokens: The most tokens of one forward pass, or None for the device's default.
        report: The result of the call that made this model, such as `wb.prune`.
        history: Every such step since the original, as it is saved.
        device: Where its inputs go.
        n_layers, n_heads, d_model, d_mlp, n_parameters: Its sizes.
        layers: Each one's numbers of `.heads`, `.neurons` and `.experts`.
        sites: Every site's name.
        supported: Whether pruning and lineage tests know its family.
        tokenize: The `[1, position]` ids of a prompt.
        record, edit: Blocks that read and change activations.
        save: Writes a stock checkpoint.
        to_transformer_lens: A `TransformerBridge` on the same weights.
    """

    def __init__(self, hf: Any, tokenizer: Any, name: str, revision: str | None) -> None:
        self.hf = hf
        self.tokenizer = tokenizer
        self.name = name
        self.revision = revision
        self.template_args: dict[str, Any] = {}
        self.pass_tokens: int | None = None
        self.report: Any = None
        self.history: list[dict[str, Any]] = []
        self.sketches: list[list[int]] = []  # of the texts that it was fitted to; never saved, as they reveal those
        self.parts: dict[str, str] = {}  # module paths that the user gave
        self.dictionaries: dict[str, Dictionary] = {}  # the attached SAEs, by site
        self._encoder: Encoder | None = None

    def __repr__(self) -> str:
        return summary(self)

    def with_weights(self, hf: Any) -> "Model":
        """A model with this one's tokenizer, name and settings, around another transformers model."""
        twin = Model(hf, self.tokenizer, self.name, self.revision)
        twin.template_args = dict(self.template_args)
        twin.pass_tokens = self.pass_tokens
        twin.sketches = self.sketches
        twin.parts = self.parts
        return twin

    @cached_property
    def structure(self) -> Structure:
        """Where the sites are, and which shortcuts are exact. It is traced and checked when first needed."""
        return check_structure(self)

    def checked_for_scoring(self) -> Structure:
        """The structure, if the model can be scored. It is traced again if the cap on the logits has been changed."""
        if self.structure.softcap != getattr(text_config(self.hf.config), "final_logit_softcapping", None):
            del self.structure
        self.structure.require(SCORING, self.name)
        return self.structure

    @property
    def encoder(self) -> Encoder:
        """Turns text into tokens and back. It is made again if the embedding was resized, as after tokens are added."""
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
    def supported(self) -> bool:
        """Whether the role of each weight is known, as pruning and lineage tests need. Hooks do not need that."""
        return self.hf.config.model_type in FAMILIES

    @property
    def sites(self) -> list[str]:
        """Every site's name, in the order in which they run."""
        self.structure.require(HOOKS, self.name)
        return public_sites(self)

    @property
    def layers(self) -> list[Layer]:
        """Each layer's numbers of `.heads`, `.neurons` and `.experts`."""
        self.structure.require(HOOKS, self.name)
        return self.structure.layers

    @property
    def n_layers(self) -> int:
        """The number of blocks."""
        self.structure.require(HOOKS, self.name)
        return len(self.structure.blocks)

    @property
    def d_model(self) -> int:
        """The width of the residual stream."""
        self.structure.require(HOOKS, self.name)
        return self.structure.d_model

    @property
    def n_heads(self) -> int:
        """The number of heads in each layer that has any. It is an error if they differ."""
        return self._count_in_every_layer("heads")

    @property
    def d_mlp(self) -> int:
        """The number of neurons in each layer that has any. It is an error if they differ."""
        return self._count_in_every_layer("neurons")

    def _count_in_every_layer(self, units: str) -> int:
        counts = sorted({getattr(layer, units) for layer in self.layers} - {0})
        if len(counts) > 1:
            raise WorkbenchError(
                f"The layers of {self.name} differ: they have from {counts[0]} to {counts[-1]} {units}. "
                f"model.layers[layer].{units} gives each one's number."
            )
        return int(counts[0]) if counts else 0

    @property
    def n_parameters(self) -> int:
        """The number of weights. Tied embeddings count once."""
        return int(self.hf.num_parameters())

    def tokenize(self, prompt: Prompt) -> Tensor:
        """[1, position] token ids for `model.hf`. A list of messages goes through the chat template."""
        return torch.tensor([self.encoder.prompt(prompt).ids], device=self.device)

    def select(self, positions: Positions) -> Selection:
        """A `positions` argument, checked and ready to choose among this model's tokens."""
        return Selection(positions, self.encoder.to_bytes)

    def record(
        self, *sites: str | Iterable[str], positions: Positions = "all", grad: bool = False
    ) -> AbstractContextManager[Recording]:
        """Keep the activations at some sites, or the outputs of modules named by path.

            with model.record("blocks.3.mlp.hook_post") as seen:
                model.hf(model.tokenize("Hello"))
            seen["blocks.3.mlp.hook_post"]  # [batch, position, neuron]

        With `grad`, `seen.gradients(number)` gives the gradient of a number that was computed in the block.

        After generation, the steps are joined along the position axis. Under beam search, the rows are the beam slots
        at each step, not the final sequences.
        """
        return self._recording(check_sites(self, *sites), positions, grad)

    @contextmanager
    def _recording(self, names: list[str], positions: Positions, grad: bool) -> Iterator[Recording]:
        if grad:
            check_gradients(self.hf)
            if self.hf.training and self.hf.is_gradient_checkpointing:
                raise WorkbenchError(
                    "Gradient checkpointing runs each block again without its hooks, so gradients cannot be recorded. "
                    "Call model.hf.eval() or model.hf.gradient_checkpointing_disable() first."
                )
        selection = self.select(positions)
        recording = Recording(names, selection, grad)
        with hooked(self, {name: partial(recording.keep, name) for name in names}, reads=True, allows_packing=False):
            yield recording
        selection.check_seen()

    def edit(
        self, sites: str | Iterable[str], change: Callable[[Tensor], Tensor | None], *, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """Replace activations by `change(activation)` on the chosen tokens.

            with model.edit("blocks.3.hook_resid_post", lambda x: 2 * x, positions="Paris"):
                wb.generate(model, "Paris is in")

        `change` gets a copy of the whole pass, [batch, position, ...]. It returns a tensor, or changes the copy.

        Edits at one site run in the order in which their blocks were entered. A sequence that is too short for a
        numbered position is left alone. Inside a block, your own passes get float32 logits and attention's gradient
        with centred keys, without which pythia-14m's gradients are wrong by more than half.
        """

        def hook(value: Tensor, layout: TokenLayout) -> Tensor:
            copy = value.clone()
            changed = change(copy)
            if changed is None:
                return copy
            if not isinstance(changed, Tensor) or changed.shape != value.shape:
                got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
                raise WorkbenchError(f"An edit must return a tensor of shape {tuple(value.shape)}, not {got}.")
            return changed

        return editing(self, dict.fromkeys(check_sites(self, sites), hook), positions, allows_packing=False)

    def save(self, folder: PathLike, *, dtype: str | torch.dtype | None = None) -> Path:
        """Write a checkpoint that stock transformers loads, with a model card, into a new or empty folder.

        The weights keep the dtype that they have in memory, unless `dtype` names another. Adapters are merged in.
        """
        with save_model(to_save(self), folder, dtype, {}):
            return as_path(folder)

    def to_transformer_lens(self) -> Any:
        """A `TransformerBridge` on the same weights: a change in place reaches both, but each has its own hooks."""
        return to_bridge(self)


def check_model(model: object) -> None:
    """Fails for anything but a model from `wb.load`."""
    if not isinstance(model, Model):
        raise WorkbenchError(
            f"The first argument must be a model from wb.load, not a {type(model).__name__}. "
            "Call wb.load(name) or wb.load(hf_model, tokenizer)."
        )
