"""Which of a pass's tokens a hook has chosen."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from workbench.hooks.hooks import Hook
from workbench.hooks.layout import TokenLayout
from workbench.support.errors import WorkbenchError

# "all", "prompt" or "generated"; token numbers; or pieces of the prompt's text.
Positions = str | int | Iterable[int] | Iterable[str]
Spell = Callable[[Sequence[int]], list[bytes]]  # gives the bytes of each token
PARTS = ("all", "prompt", "generated")


class Selection:
    """A `positions` argument. It holds one of `part`, `numbers` and `texts`, and remembers what it has met.

    Numbers count real tokens from 0, and negative ones count back from the input's end. A text chooses the tokens of
    the prompt that overlap it, wherever it occurs.
    """

    def __init__(self, positions: Positions, spell: Spell) -> None:
        self.part: str | None = None
        self.numbers: list[int] = []
        self.texts: list[str] = []
        self._spell = spell
        self._latest: tuple[TokenLayout, Tensor] | None = None  # so that all sites of a pass share one search

        given: Any = positions.tolist() if hasattr(positions, "tolist") else positions
        items = list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
        if isinstance(given, str) and given in PARTS:
            self.part = given
        elif items and all(isinstance(item, Integral) and not isinstance(item, bool) for item in items):
            self.numbers = [int(item) for item in items]
        elif items and all(isinstance(item, str) and item for item in items):
            self.texts = items
        else:
            raise WorkbenchError(
                "positions must be 'all', 'prompt', 'generated', one or more whole numbers, or text from the prompt, "
                f"not {positions!r}."
            )
        self._unseen: set[int | str] = {self.part} if self.part else {*self.numbers}

    @property
    def everything(self) -> bool:
        return self.part == "all"

    @property
    def reaches_any_text(self) -> bool:
        """Whether it chooses tokens whose effect a text's perplexity shows: none that are generated, or the last."""
        return self.part != "generated" and min(self.numbers, default=0) >= 0

    def targets(self, ends: Tensor) -> Tensor:
        """[batch, number]: the numbered positions, counted from the start."""
        numbers = torch.tensor(self.numbers)
        targets = torch.where(numbers < 0, numbers + ends[:, None], numbers)
        if (targets < 0).any():
            raise WorkbenchError(
                f"Position {min(self.numbers)} lies before the start of a prompt of {int(ends.min())} tokens."
            )
        return targets

    def find_texts(self, ids: Sequence[int]) -> list[int]:
        """The places of the tokens that overlap one of the texts. It is an error if the prompt holds none of them."""
        pieces = self._spell(ids)
        prompt = b"".join(pieces)
        ends = list(accumulate(len(piece) for piece in pieces))
        places = set()
        for text in self.texts:
            wanted = text.encode(errors="replace")
            start = prompt.find(wanted)
            while start >= 0:
                for place, end in enumerate(ends):
                    if end > start and end - len(pieces[place]) < start + len(wanted):
                        places.add(place)
                start = prompt.find(wanted, start + 1)
        if not places:
            raise WorkbenchError(
                f"The prompt {prompt.decode(errors='replace')[-200:]!r} does not hold "
                f"{' or '.join(map(repr, self.texts)):.200}. positions must be text that each prompt holds, letter for "
                "letter, or else 'all', 'prompt', 'generated' or whole numbers."
            )
        return sorted(places)

    def mask(self, layout: TokenLayout) -> Tensor:
        """[batch, token]: the chosen tokens of this pass."""
        is_real = layout.positions >= 0
        in_prompt = is_real & (layout.positions < layout.prompt_lengths[:, None])
        if self.texts:
            return self._mask_of_texts(layout, in_prompt)
        if self.numbers:
            hits = layout.positions[:, :, None] == self.targets(layout.ends)[:, None, :]  # [batch, token, number]
            for number, is_hit in zip(self.numbers, hits.any((0, 1)), strict=True):
                if is_hit:
                    self._unseen.discard(number)
            return hits.any(-1)
        chosen = {"all": is_real, "prompt": in_prompt, "generated": is_real & ~in_prompt}[str(self.part)]
        if chosen.any():
            self._unseen.clear()
        return chosen

    def _mask_of_texts(self, layout: TokenLayout, in_prompt: Tensor) -> Tensor:
        if self._latest is None or self._latest[0] is not layout:
            chosen = torch.zeros_like(in_prompt)
            for row in range(len(chosen)):
                (columns,) = in_prompt[row].nonzero(as_tuple=True)
                if len(columns):  # a step of generation holds none of the prompt
                    chosen[row, columns[self.find_texts(layout.ids[row, columns].tolist())]] = True
            self._latest = layout, chosen
        return self._latest[1]

    def mask_for(self, name: str, value: Tensor, layout: TokenLayout) -> Tensor:
        """The same, for the activation at a site, which must have an entry for each token."""
        if value.shape[:2] != layout.ids.shape:
            raise WorkbenchError(
                f"{name!r} has shape {tuple(value.shape)}, not [batch, position, ...], so positions cannot be chosen. "
                "Leave positions out, or use a site from model.sites."
            )
        return self.mask(layout)

    def check_seen(self) -> None:
        """Fails if a chosen position never came."""
        if self._unseen and not self.everything:
            raise WorkbenchError(
                f"The hook never fired at positions={sorted(self._unseen, key=str)}: no such token went through the "
                "model inside the block. Choose positions within the sequence, or generate more tokens."
            )


@dataclass(eq=False)
class AtChosen:
    """An edit that changes only the chosen tokens."""

    name: str
    hook: Hook
    selection: Selection

    def __call__(self, value: Tensor, layout: TokenLayout) -> Tensor | None:
        chosen = self.selection.mask_for(self.name, value, layout)
        if not chosen.any():
            return None
        changed = self.hook(value, layout)
        if changed is None:
            return None
        chosen = chosen.to(value.device).reshape(*chosen.shape, *[1] * (value.ndim - 2))
        return torch.where(chosen, changed.to(value), value)
