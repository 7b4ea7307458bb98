"""Which tokens a forward pass holds.

The runner knows that of its own passes, and tells the hooks. For the calls that users make themselves, a `Tracker`
works it out from the model's inputs.
"""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from workbench.support.errors import WorkbenchError
from workbench.support.tensors import replaced

_PRIME = 2_147_483_647
_CACHE_NAMES = ("past_key_values", "cache_params", "state", "past_buckets_states")  # what families call their cache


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
    """A hash of each whole number, for draws that must not depend on how sequences are batched."""
    for _ in range(2):
        values = (values % _PRIME * 48_271 + 11) % _PRIME
        values = (values * values + (values >> 7)) % _PRIME
    return values


def token_hashes(ids: Tensor, positions: Tensor) -> Tensor:
    """A layout's `hashes` add these up over each token and its ancestors, so they do not depend on the packing."""
    return mix_bits(mix_bits(ids) + positions) * (positions >= 0)


def hooks_in(module: nn.Module) -> list[Any]:
    """The hooks on a module and its parts, ours or not, except those that transformers leaves to capture outputs."""
    hooks = []
    for part in module.modules():
        for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
            home = getattr(hook, "__module__", None) or ""
            if not home.startswith("transformers."):
                hooks.append(hook)
    return hooks


def takes_any_layout(module: nn.Module) -> bool:
    """Whether every hook in the module still works when sequences are packed into prefix trees."""
    return all(getattr(hook, "allows_packing", False) for hook in hooks_in(module))


_runner_layout: ContextVar[TokenLayout | None] = ContextVar("layout", default=None)


@contextmanager
def using_layout(layout: TokenLayout) -> Iterator[None]:
    """Tells the hooks the layout of the pass that runs in the block."""
    token = _runner_layout.set(layout)
    try:
        yield
    finally:
        _runner_layout.reset(token)


def runner_layout() -> TokenLayout | None:
    return _runner_layout.get()


class Tracker:
    """A forward pre-hook on the module that takes the token ids. `layout` is that of the pass that is running."""

    allows_packing = True

    def __init__(self, module: nn.Module) -> None:
        self.layout: TokenLayout | None = None
        self.prompt_mask: Tensor | None = None  # while `generate` runs
        self.length = 0  # of the sequences, after the latest pass
        self._parameters = list(inspect.signature(module.forward).parameters)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs = dict(zip(self._parameters, args, strict=False)) | kwargs
        self.layout = runner_layout() or self._read(inputs)

    def _count_past(self, inputs: dict[str, Any], width: int) -> int:
        """How many tokens came before this pass. A recurrent state does not know, so its steps are counted here."""
        with suppress(KeyError, AttributeError, ValueError):
            return int(inputs["past_key_values"].get_seq_length())
        has_state = any(inputs.get(name) is not None for name in _CACHE_NAMES)
        if has_state and width == 1 and self.layout is not None:
            return self.length
        return 0

    def _read(self, inputs: dict[str, Any]) -> TokenLayout | None:
        ids = _token_ids(inputs)
        if ids is None:
            return None
        n_rows, width = ids.shape
        past = self._count_past(inputs, width)
        self.length = past + width

        is_real = _padding_mask(inputs)
        prompt_mask = self.prompt_mask
        if prompt_mask is not None:
            prompt_mask = prompt_mask.repeat_interleave(n_rows // len(prompt_mask), dim=0)  # beams, or several samples
            if is_real is None:  # a static cache comes with a mask of its own shape
                generated = prompt_mask.new_ones(n_rows, self.length)
                is_real = torch.cat([prompt_mask, generated], dim=1)[:, : self.length]
            elif is_real.shape[1] >= prompt_mask.shape[1]:  # `generate` may have found padding that it was not told of
                prompt_mask = is_real[:, : prompt_mask.shape[1]]

        if is_real is not None:
            positions = (is_real.cumsum(1) * is_real - 1)[:, -width:]
        elif inputs.get("position_ids") is not None:
            positions = inputs["position_ids"].cpu().expand_as(ids)
        else:
            positions = (torch.arange(width) + past).expand_as(ids)
        hashes = token_hashes(ids, positions).cumsum(1)

        previous = None
        if past and self.layout is not None and len(self.layout.ids) == n_rows:
            previous = self.layout
        if prompt_mask is not None:
            ends = prompt_mask.sum(1)
        elif previous is not None and width == 1 and torch.equal(positions[:, 0], previous.positions.amax(1) + 1):
            ends = previous.ends  # the user's own decoding loop
        else:
            ends, previous = positions.amax(1) + 1, None
        if previous is None:
            return TokenLayout(ids, positions, hashes, ends, ends)
        return TokenLayout(ids, positions, hashes + previous.hashes[:, -1:], ends, ends, adds="steps")


def _token_ids(inputs: dict[str, Any]) -> Tensor | None:
    if inputs.get("inputs_embeds") is not None:
        return torch.zeros(inputs["inputs_embeds"].shape[:2], dtype=torch.long)
    ids = inputs.get("input_ids")
    return None if ids is None else ids.cpu().long().reshape(-1, ids.shape[-1])


def _padding_mask(inputs: dict[str, Any]) -> Tensor | None:
    mask = inputs.get("attention_mask")
    return mask.cpu().long() if isinstance(mask, Tensor) and mask.ndim == 2 else None


class _WatchedGenerate:
    """Stands in for `generate`, which alone knows where the prompt ends. All open blocks share one."""

    def __init__(self, hf: Any) -> None:
        self.generate = hf.generate
        self.trackers: list[Tracker] = []
        self.undo = ExitStack()
        self.undo.enter_context(replaced(hf, "generate", self))

    def __call__(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        drafts = getattr(kwargs.get("generation_config"), "prompt_lookup_num_tokens", None)
        if drafts or kwargs.get("prompt_lookup_num_tokens") or kwargs.get("assistant_model") is not None:
            raise WorkbenchError("Hooks cannot tell drafted tokens from accepted ones. Generate without an assistant.")
        mask = _padding_mask(kwargs)
        if mask is None:
            ids = _token_ids({"input_ids": inputs} | kwargs)
            mask = torch.ones((1, 1) if ids is None else ids.shape, dtype=torch.long)
        try:
            for tracker in self.trackers:
                tracker.layout, tracker.prompt_mask = None, mask
            return self.generate(inputs, *args, **kwargs)
        finally:
            for tracker in self.trackers:
                tracker.prompt_mask = None


@contextmanager
def watching_generate(hf: Any, tracker: Tracker) -> Iterator[None]:
    """For the block, `hf.generate` tells the tracker where each prompt ends."""
    watched = hf.generate if isinstance(hf.generate, _WatchedGenerate) else _WatchedGenerate(hf)
    watched.trackers.append(tracker)
    try:
        yield
    finally:
        watched.trackers.remove(tracker)
        if not watched.trackers:
            watched.undo.close()
