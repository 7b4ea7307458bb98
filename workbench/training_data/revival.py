"""Two cheap ways of bringing back what an edit only hid: rounding the weights, and a little fine-tuning."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from workbench.core.anatomy import matrix
from workbench.core.dictionary import FEATURES
from workbench.core.hooks import Hook, edits_in, has_foreign_hooks, hooked
from workbench.core.tokens import Tokens
from workbench.loading.model import Model
from workbench.loading.weights import block_linears, check_stock_weights
from workbench.support.errors import WorkbenchError
from workbench.support.progress import progress
from workbench.training import runs
from workbench.training.losses import next_token_loss
from workbench.training.trainer import Trainer, default_rate

STEPS, LOOKS, BATCH, RATE = 16, (4, 8, 16), 4, 2  # the rate is a multiple of distillation's
GROUP, LEVELS = 32, 15  # weights that share a scale; the steps between 16 levels


class _Copied(Exception):
    pass


@dataclass(frozen=True, eq=False)
class Subject:
    """A model's weights, and the hooks that are part of its edit. Those stay on whatever happens to the weights."""

    model: Model
    edits: Sequence[tuple[str, Hook]] = ()

    @classmethod
    def of(cls, original: Model, edited: Any) -> "Subject":
        """From a model, a repair, or a `with` block on the original."""
        if isinstance(edited, Model):
            check_stock_weights(edited, any_family=True)
            return cls(edited)
        block = edited.applied(original) if hasattr(edited, "applied") else edited
        if not isinstance(block, AbstractContextManager):
            raise WorkbenchError(
                f"The edit must be a model, a repair or a block such as wb.ablate's, not {edited!r:.80}."
            )
        with suppress(_Copied), block:
            edits, foreign = edits_in(original.hf), has_foreign_hooks(original.hf)
            raise _Copied  # a block that ends normally would complain that its hooks never ran
        if foreign or not edits or any(site.endswith(FEATURES) for site, _ in edits):
            raise WorkbenchError("The block must edit the original at its own sites, as wb.ablate and wb.steer do.")
        return cls(original, edits)

    @contextmanager
    def active(self, model: Model) -> Iterator[None]:
        with ExitStack() as stack:
            for site, hook in self.edits:
                stack.enter_context(hooked(model, {site: hook}, allows_packing=False))
            yield

    def rounded(self) -> Model:
        """Each group of weights in the blocks goes to the nearest of 16 evenly spaced levels, as 4-bit formats do."""
        model, _ = self._copy()
        for linear in block_linears(model).values():
            matrix(linear).copy_(round_to_4_bits(matrix(linear)))
        for name, weight in model.hf.named_parameters():
            if weight.ndim == 3 and "expert" in name:
                weight.detach().copy_(round_to_4_bits(weight.detach()))
        return model

    def tuned(self, windows: Sequence[Tokens], seed: int) -> Iterator[Model]:
        """The same model after more and more steps of plain Adam. Something may come back early, and fade again."""
        model, weights = self._copy()
        trainer, rng = Trainer(weights, next_token_loss(model, None)), random.Random(seed)
        rate = RATE * default_rate(self.model)
        with progress("Fine-tuning", STEPS, "step") as bar:
            for step in range(1, STEPS + 1):
                with self.active(model):
                    trainer.step(rng.sample(windows, min(BATCH, len(windows))), rate)
                bar.update()
                yield from [model] * (step in LOOKS)

    def _copy(self) -> tuple[Model, dict[str, Any]]:
        runs.check_fits(self.model, None, False, offers_lora=False)
        return runs.trainable(self.model, None, False, 0)


def round_to_4_bits(weight: torch.Tensor) -> torch.Tensor:
    """In groups along the last axis, each between its own least and greatest value."""
    width = weight.shape[-1]
    rows = F.pad(weight.reshape(1, -1, width), (0, -width % GROUP), mode="replicate")
    groups = rows.reshape(-1, GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    step = ((high - low) / LEVELS).clamp(min=1e-30)
    return (low + ((groups - low) / step).round() * step).view_as(rows)[..., :width].reshape(weight.shape)
