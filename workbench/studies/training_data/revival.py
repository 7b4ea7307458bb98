"""Two cheap ways of bringing back what an edit only hid: rounding the weights, and a little fine-tuning."""

import random
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from workbench import Model, WorkbenchError
from workbench.toolkit import (
    Hook,
    Kind,
    Tokens,
    TrainableCopy,
    Trainer,
    block_linears,
    check_stock_weights,
    default_rate,
    edits_in,
    has_foreign_hooks,
    hooked,
    matrix,
    next_token_loss,
    progress,
)

STEPS = 16
PROBED_STEPS = (4, 8, 16)
BATCH = 4  # windows in a step
RATE = 2  # as a multiple of `default_rate`
GROUP = 32  # weights that are rounded on one scale
LEVELS = 16


class _LeaveBlock(Exception):
    """Ends a block whose hooks have been copied. One that ended normally would complain that they never ran."""


@dataclass(frozen=True, eq=False)
class Subject:
    """A model's weights, and the hooks that are part of its edit. Those stay on whatever happens to the weights."""

    model: Model
    edits: Sequence[tuple[str, Hook]] = ()  # each with its site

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
        with suppress(_LeaveBlock), block:
            edits = edits_in(original.hf)
            has_other_hooks = has_foreign_hooks(original.hf)
            raise _LeaveBlock
        if has_other_hooks or not edits or any(site.endswith(Kind.FEATURES) for site, _ in edits):
            raise WorkbenchError("The block must edit the original at its own sites, as wb.ablate and wb.steer do.")
        return cls(original, edits)

    @contextmanager
    def edits_applied(self) -> Iterator[None]:
        with ExitStack() as stack:
            for site, hook in self.edits:
                stack.enter_context(hooked(self.model, {site: hook}, allows_packing=False))
            yield

    def rounded(self) -> "Subject":
        """Each group of weights in the blocks goes to the nearest of 16 evenly spaced levels, as 4-bit formats do."""
        model = self._copy().model
        for linear in block_linears(model).values():
            matrix(linear).copy_(round_to_4_bits(matrix(linear)))
        for name, weight in model.hf.named_parameters():
            if weight.ndim == 3 and "expert" in name:
                weight.detach().copy_(round_to_4_bits(weight.detach()))
        return Subject(model, self.edits)

    def tuned(self, windows: Sequence[Tokens], seed: int) -> Iterator["Subject"]:
        """The same copy after more and more steps of plain Adam. Something may come back early, and fade again."""
        trainable = self._copy()
        tuned = Subject(trainable.model, self.edits)
        trainer = Trainer(tuned.model, trainable.weights, next_token_loss(tuned.model, None))
        rate = RATE * default_rate(self.model)
        rng = random.Random(seed)
        with progress("Fine-tuning", STEPS, "step") as bar:
            for step in range(1, STEPS + 1):
                with tuned.edits_applied():
                    trainer.step(rng.sample(windows, min(BATCH, len(windows))), rate)
                bar.update()
                if step in PROBED_STEPS:
                    yield tuned

    def _copy(self) -> TrainableCopy:
        TrainableCopy.check_fits(self.model)
        return TrainableCopy(self.model)


def round_to_4_bits(weight: Tensor) -> Tensor:
    """In groups along the last axis, each between its own least and greatest value."""
    width = weight.shape[-1]
    padded = F.pad(weight.reshape(1, -1, width), (0, -width % GROUP), mode="replicate")  # to fill each row's last group
    groups = padded.reshape(-1, GROUP)
    low, high = groups.aminmax(dim=1, keepdim=True)
    spacing = ((high - low) / (LEVELS - 1)).clamp(min=1e-30)
    rounded = low + ((groups - low) / spacing).round() * spacing
    return rounded.view_as(padded)[..., :width].reshape(weight.shape)
