"""A stock transformers model with its tokenizer."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core.anatomy import FAMILIES, Anatomy, context_length
from workbench.core.bridge import to_bridge
from workbench.core.hooks import edited
from workbench.core.positions import Frame, Positions
from workbench.core.recording import Recording, recorded
from workbench.core.saving import saving
from workbench.core.sites import block_sites
from workbench.core.storage import PathLike
from workbench.core.tokens import Encoder
from workbench.errors import WorkbenchError
from workbench.inputs.cases import Prompt


class Model:
    """What `wb.load` returns. `hf` is the transformers model itself, unchanged."""

    def __init__(self, hf: Any, tokenizer: Any, name: str, revision: str | None) -> None:
        self.hf, self.tokenizer, self.name, self.revision = hf, tokenizer, name, revision
        self.report: Any = None  # the result of the call that made this model, such as `wb.prune`
        self.history: list[dict[str, Any]] = []  # every such step since the original, as it is saved

    def __repr__(self) -> str:
        sizes = f"{self.n_layers} layers × {self.d_mlp} neurons, {self.n_heads} heads, " if self.supported else ""
        dtype = str(self.hf.dtype).removeprefix("torch.")
        return f"Model({self.name!r}: {self.hf.config.model_type}, {sizes}{dtype} on {self.device})"

    @property
    def supported(self) -> bool:
        """Whether the architecture is a known one. If not, only generation and hooks by module path work."""
        return self.hf.config.model_type in FAMILIES

    @cached_property
    def anatomy(self) -> Anatomy:
        return Anatomy(self.hf)

    @cached_property
    def encoder(self) -> Encoder:
        return Encoder(self.tokenizer, context_length(self.hf.config), self.hf.get_input_embeddings().num_embeddings)

    @property
    def device(self) -> torch.device:
        """Where inputs go. accelerate moves them on from the CPU if the embedding is offloaded."""
        device: torch.device = self.hf.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def n_layers(self) -> int:
        return self.anatomy.n_layers

    @property
    def n_heads(self) -> int:
        return self.anatomy.n_heads

    @property
    def d_model(self) -> int:
        return self.anatomy.d_model

    @property
    def d_mlp(self) -> int:
        return self.anatomy.d_mlp

    @property
    def n_parameters(self) -> int:
        """Tied embeddings count once."""
        return int(self.hf.num_parameters())

    @property
    def sites(self) -> list[str]:
        """Every site's name, in the order in which they run."""
        return [name for layer in range(self.n_layers) for name in block_sites(self, layer)]

    def tokenize(self, prompt: Prompt) -> Tensor:
        """[1, position] token ids for `model.hf`. A list of messages goes through the chat template."""
        return torch.tensor([self.encoder.prompt(prompt).ids], device=self.device)

    def save(self, folder: PathLike, *, dtype: str | torch.dtype | None = None) -> Path:
        """Write a checkpoint that stock transformers loads, with a model card, into a new or empty folder.

        The weights keep the dtype that they have in memory, unless `dtype` names another.
        """
        with saving(self, folder, dtype, {}):
            return Path(folder).expanduser()

    def to_transformer_lens(self) -> Any:
        """A `TransformerBridge` on the same weights: a change in place reaches both, but each has its own hooks."""
        return to_bridge(self)

    def record(
        self, *sites: str | Iterable[str], positions: Positions = "all", grad: bool = False
    ) -> AbstractContextManager[Recording]:
        """Keep the activations at some sites, or the outputs of modules named by path.

        with model.record("blocks.3.mlp.hook_post") as seen:
            model.hf(model.tokenize("Hello"))
        seen["blocks.3.mlp.hook_post"]  # [batch, position, neuron]
        """
        return recorded(self, site_list(sites), positions, grad)

    def edit(
        self, sites: str | Iterable[str], change: Callable[[Tensor], Tensor | None], *, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """Replace activations by `change(activation)` on the chosen tokens.

            with model.edit("blocks.3.hook_resid_post", lambda x: 2 * x, positions=-1):
                wb.generate(model, "Hello")

        `change` gets a copy of the whole pass, [batch, position, ...]. It returns a tensor, or changes the copy.
        """

        def tap(value: Tensor, frame: Frame) -> Tensor:
            copy = value.clone()
            changed = change(copy)
            changed = copy if changed is None else changed
            if not isinstance(changed, Tensor) or changed.shape != value.shape:
                got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
                raise WorkbenchError(f"An edit must return a tensor of shape {tuple(value.shape)}, not {got}.")
            return changed

        return edited(self, dict.fromkeys(site_list([sites]), tap), positions, tokenwise=False)


def site_list(sites: Iterable[str | Iterable[str]]) -> list[str]:
    names = [name for entry in sites for name in (entry if _is_many(entry) else [entry])]
    if not names:
        raise WorkbenchError("Name at least one site, such as 'blocks.0.mlp.hook_post'. See model.sites.")
    return list(dict.fromkeys(names))  # type: ignore[arg-type]


def _is_many(entry: object) -> bool:
    return isinstance(entry, Iterable) and not isinstance(entry, str)


@contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Dropout off for the block. The caller's training flags come back afterwards."""
    training = [module for module in model.hf.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
