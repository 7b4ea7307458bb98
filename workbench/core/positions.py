"""Which tokens a forward pass holds, and which of them a hook has chosen."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor

from workbench.support.errors import WorkbenchError

Positions = Literal["all", "prompt", "generated"] | int | Iterable[int]


PRIME = 2_147_483_647


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward pass. All tensors are on the CPU."""

    ids: Tensor  # [batch, token]
    positions: Tensor  # [batch, token], counted from each sequence's first real token; -1 is padding
    hashes: Tensor  # [batch, token], a hash of the sequence up to that token
    prompt_lengths: Tensor  # [batch]; later tokens count as generated
    ends: Tensor  # [batch]; negative positions count back from here
    adds: Literal["steps", "rows"] | None = None  # how it extends the pass before it, if it does
    from_runner: bool = False


def mix_bits(values: Tensor) -> Tensor:
    for _ in range(2):
        values = (values % PRIME * 48_271 + 11) % PRIME
        values = (values * values + (values >> 7)) % PRIME
    return values


def token_hashes(ids: Tensor, positions: Tensor) -> Tensor:
    """A layout's `hashes` add these up over each token and its ancestors, so they do not depend on the packing."""
    return mix_bits(mix_bits(ids) + positions) * (positions >= 0)


_given: ContextVar[TokenLayout | None] = ContextVar("layout", default=None)


@contextmanager
def using_layout(layout: TokenLayout) -> Iterator[None]:
    """The runner knows its own layout, and tells the hooks."""
    token = _given.set(layout)
    try:
        yield
    finally:
        _given.reset(token)


def runner_layout() -> TokenLayout | None:
    return _given.get()


class Selection:
    """A `positions` argument. Numbers count real tokens from 0; negative ones count back from the input's end."""

    def __init__(self, positions: Positions) -> None:
        self.part = positions if isinstance(positions, str) else None
        self.numbers: list[int] = []
        if self.part is None:
            given: Any = positions
            given = given.tolist() if hasattr(given, "tolist") else given
            numbers = list(given) if isinstance(given, Iterable) else [given]
            if all(isinstance(number, Integral) and not isinstance(number, bool) for number in numbers):
                self.numbers = [int(number) for number in numbers]
        if not self.numbers and self.part not in ("all", "prompt", "generated"):
            raise WorkbenchError(
                f"positions must be 'all', 'prompt', 'generated', or one or more whole numbers, not {positions!r}."
            )
        self.everything = self.part == "all"
        self._unseen: set[int | str | None] = set(self.numbers) or {self.part}

    def targets(self, ends: Tensor) -> Tensor:
        """[batch, number]: the numbered positions, counted from the start."""
        numbers = torch.tensor(self.numbers)
        targets = torch.where(numbers < 0, numbers + ends[:, None], numbers)
        if (targets < 0).any():
            raise WorkbenchError(
                f"Position {min(self.numbers)} lies before the start of a prompt of {int(ends.min())} tokens."
            )
        return targets

    def mask(self, layout: TokenLayout) -> Tensor:
        """[batch, token]: the chosen tokens of this pass."""
        if self.numbers:
            hits = layout.positions[:, :, None] == self.targets(layout.ends)[:, None, :]
            self._unseen -= {number for number, hit in zip(self.numbers, hits.any((0, 1)), strict=True) if hit}
            return hits.any(-1)
        chosen = layout.positions >= 0
        if not self.everything:
            chosen &= (layout.positions < layout.prompt_lengths[:, None]) == (self.part == "prompt")
        if chosen.any():
            self._unseen.clear()
        return chosen

    def check_seen(self) -> None:
        if self._unseen and not self.everything:
            raise WorkbenchError(
                f"The hook never fired at positions={sorted(self._unseen, key=str)}: no such token went through the "
                "model inside the block. Choose positions within the sequence, or generate more tokens."
            )
