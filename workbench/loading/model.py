"""`wb.Model`: a model with the methods that users call on it."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.core.hooks import editing
from workbench.core.model import ModelBase
from workbench.core.positions import Positions, TokenLayout
from workbench.core.recording import Recording, recording_at
from workbench.core.sites import check_sites, public_sites
from workbench.core.structure import HOOKS, Structure
from workbench.loading.bridge import to_bridge
from workbench.loading.checks import check_structure
from workbench.loading.saving import save_model, to_save
from workbench.loading.summary import summary
from workbench.support.errors import WorkbenchError
from workbench.support.storage import PathLike, as_path


class Model(ModelBase):
    """What `wb.load` returns. `hf` is the transformers model itself, unchanged."""

    def __repr__(self) -> str:
        return summary(self)

    @cached_property
    def structure(self) -> Structure:
        return check_structure(self)

    @property
    def sites(self) -> list[str]:
        """Every site's name, in the order in which they run."""
        self.structure.require(HOOKS, self.name)
        return public_sites(self)

    def save(self, folder: PathLike, *, dtype: str | torch.dtype | None = None) -> Path:
        """Write a checkpoint that stock transformers loads, with a model card, into a new or empty folder.

        The weights keep the dtype that they have in memory, unless `dtype` names another. Adapters are merged in.
        """
        with save_model(to_save(self), folder, dtype, {}):
            return as_path(folder)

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
        return recording_at(self, check_sites(self, *sites), positions, grad)

    def edit(
        self, sites: str | Iterable[str], change: Callable[[Tensor], Tensor | None], *, positions: Positions = "all"
    ) -> AbstractContextManager[None]:
        """Replace activations by `change(activation)` on the chosen tokens.

            with model.edit("blocks.3.hook_resid_post", lambda x: 2 * x, positions=-1):
                wb.generate(model, "Hello")

        `change` gets a copy of the whole pass, [batch, position, ...]. It returns a tensor, or changes the copy.
        """

        def hook(value: Tensor, layout: TokenLayout) -> Tensor:
            copy = value.clone()
            changed = change(copy)
            changed = copy if changed is None else changed
            if not isinstance(changed, Tensor) or changed.shape != value.shape:
                got = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
                raise WorkbenchError(f"An edit must return a tensor of shape {tuple(value.shape)}, not {got}.")
            return changed

        return editing(self, dict.fromkeys(check_sites(self, sites), hook), positions, allows_packing=False)


def check_model(model: object) -> None:
    if not isinstance(model, Model):
        raise WorkbenchError(
            f"The first argument must be a model from wb.load, not a {type(model).__name__}. "
            "Call wb.load(name) or wb.load(hf_model, tokenizer)."
        )
