"""Which tokens a forward pass holds, and which of them a hook has chosen."""

import inspect
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench.errors import WorkbenchError

Positions = Literal["all", "prompt", "generated"] | int | Iterable[int]


@dataclass(frozen=True)
class Frame:
    """The tokens of one forward pass. All tensors are on the CPU."""

    ids: Tensor  # [batch, token]
    positions: Tensor  # [batch, token], counted from each sequence's first real token; -1 is padding
    prompt_lengths: Tensor  # [batch]
    adds: Literal["steps", "rows"] | None = None  # how it extends the pass before it, if it does


_given: ContextVar[Frame | None] = ContextVar("frame", default=None)


@contextmanager
def framed(frame: Frame) -> Iterator[None]:
    """The runner knows its own layout, and tells the hooks."""
    token = _given.set(frame)
    try:
        yield
    finally:
        _given.reset(token)


class Tracker:
    """A forward pre-hook that works out the frame of calls that users make themselves."""

    tokenwise = True

    def __init__(self, module: nn.Module) -> None:
        self.frame: Frame | None = None
        self._parameters = list(inspect.signature(module.forward).parameters)
        self._generating = False

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.frame = _given.get() or self._read(dict(zip(self._parameters, args, strict=False)) | kwargs)

    def _read(self, inputs: dict[str, Any]) -> Frame | None:
        ids = inputs.get("input_ids")
        if ids is None and inputs.get("inputs_embeds") is not None:
            ids = torch.zeros(inputs["inputs_embeds"].shape[:2], dtype=torch.long)
        if ids is None:
            return None
        ids = ids.cpu().reshape(-1, ids.shape[-1])
        cache, mask, given = (inputs.get(key) for key in ("past_key_values", "attention_mask", "position_ids"))
        past = int(cache.get_seq_length()) if cache is not None else 0
        if isinstance(mask, Tensor) and mask.ndim == 2:
            real = mask.cpu().long()
            positions = (real.cumsum(1) * real - 1)[:, -ids.shape[1] :]
        else:
            positions = (torch.arange(ids.shape[1]) + past if given is None else given.cpu()).expand_as(ids)
        before = self.frame
        if before is not None and len(before.ids) == len(ids) and (past or self._generating):
            return Frame(ids, positions, before.prompt_lengths, "steps" if past else None)
        return Frame(ids, positions, positions.amax(1) + 1)

    @contextmanager
    def watching_generate(self, hf: Any) -> Iterator[None]:
        """Without a cache, each step of generation looks like a new prompt. Only `generate` knows better."""
        inner = hf.generate

        def generate(*args: Any, **kwargs: Any) -> Any:
            self.frame, self._generating = None, True
            try:
                return inner(*args, **kwargs)
            finally:
                self._generating = False

        with shadowed(hf, "generate", generate):
            yield


@contextmanager
def shadowed(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Replace a method on one object, then put back what was there, which may be accelerate's own replacement."""
    previous = vars(owner).get(name)
    vars(owner)[name] = value
    try:
        yield
    finally:
        if previous is None:
            vars(owner).pop(name, None)
        else:
            vars(owner)[name] = previous


class Selection:
    """A `positions` argument. Numbers count real tokens from 0; negative ones count back from the prompt's end."""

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

    def targets(self, prompt_lengths: Tensor) -> Tensor:
        """[batch, number]: the numbered positions, counted from the start."""
        numbers = torch.tensor(self.numbers)
        targets = torch.where(numbers < 0, numbers + prompt_lengths[:, None], numbers)
        if (targets < 0).any():
            raise WorkbenchError(
                f"Position {min(self.numbers)} lies before the start of a prompt of {int(prompt_lengths.min())} tokens."
            )
        return targets

    def mask(self, frame: Frame) -> Tensor:
        """[batch, token]: the chosen tokens of this pass."""
        if self.numbers:
            hits = frame.positions[:, :, None] == self.targets(frame.prompt_lengths)[:, None, :]
            self._unseen -= {number for number, hit in zip(self.numbers, hits.any((0, 1)), strict=True) if hit}
            return hits.any(-1)
        chosen = frame.positions >= 0
        if not self.everything:
            chosen &= (frame.positions < frame.prompt_lengths[:, None]) == (self.part == "prompt")
        if chosen.any():
            self._unseen.clear()
        return chosen

    def check_seen(self) -> None:
        if self._unseen and not self.everything:
            raise WorkbenchError(
                f"The hook never fired at positions={sorted(self._unseen, key=str)}: no such token went through the "
                "model inside the block. Choose positions within the sequence, or generate more tokens."
            )
