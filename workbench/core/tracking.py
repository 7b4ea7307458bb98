"""Works out the layout of the calls that users make themselves: forward passes, and generation."""

import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from workbench.core.positions import TokenLayout, runner_layout, token_hashes
from workbench.support.errors import WorkbenchError

_STATES = ("past_key_values", "cache_params", "state", "past_buckets_states")  # what families call their cache


class Tracker:
    """A forward pre-hook on the module that takes the token ids."""

    allows_packing = True

    def __init__(self, module: nn.Module) -> None:
        self.layout: TokenLayout | None = None
        self.prompt_mask: Tensor | None = None  # while `generate` runs
        self._length = 0  # of the sequences, after the latest pass
        self._parameters = list(inspect.signature(module.forward).parameters)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.layout = runner_layout() or self._read(dict(zip(self._parameters, args, strict=False)) | kwargs)

    def _past(self, inputs: dict[str, Any], width: int) -> int:
        """How many tokens came before this pass. A recurrent state does not know, so its steps are counted here."""
        with suppress(KeyError, AttributeError, ValueError):
            return int(inputs["past_key_values"].get_seq_length())
        stateful = any(inputs.get(name) is not None for name in _STATES)
        return self._length if stateful and width == 1 and self.layout is not None else 0

    def _read(self, inputs: dict[str, Any]) -> TokenLayout | None:
        ids = _ids(inputs)
        if ids is None:
            return None
        rows, width = ids.shape
        past = self._past(inputs, width)
        self._length = past + width
        real = _flat_mask(inputs)
        prompt = self.prompt_mask
        if prompt is not None:
            prompt = prompt.repeat_interleave(rows // len(prompt), dim=0)  # beams, or several samples
            if real is None:  # a static cache comes with a mask of its own shape
                real = torch.cat([prompt, prompt.new_ones(rows, past + width)], dim=1)[:, : past + width]
        if real is not None:
            positions = (real.cumsum(1) * real - 1)[:, -width:]
        else:
            given = inputs.get("position_ids")
            positions = (torch.arange(width) + past if given is None else given.cpu()).expand_as(ids)
        hashes, ends = token_hashes(ids, positions).cumsum(1), positions.amax(1) + 1
        before = self.layout if past and self.layout is not None and len(self.layout.ids) == rows else None
        if prompt is not None:
            if real is not None and real.shape[1] >= prompt.shape[1]:
                prompt = real[:, : prompt.shape[1]]  # `generate` may have found padding that it was not told of
            ends = prompt.sum(1)
        elif before is not None and width == 1 and torch.equal(positions[:, 0], before.positions.amax(1) + 1):
            ends = before.ends  # the user's own decoding loop
        else:
            before = None
        if before is None:
            return TokenLayout(ids, positions, hashes, ends, ends)
        return TokenLayout(ids, positions, hashes + before.hashes[:, -1:], ends, ends, "steps")


def _ids(inputs: dict[str, Any]) -> Tensor | None:
    if inputs.get("inputs_embeds") is not None:
        return torch.zeros(inputs["inputs_embeds"].shape[:2], dtype=torch.long)
    ids = inputs.get("input_ids")
    return None if ids is None else ids.cpu().long().reshape(-1, ids.shape[-1])


def _flat_mask(inputs: dict[str, Any]) -> Tensor | None:
    mask = inputs.get("attention_mask")
    return mask.cpu().long() if isinstance(mask, Tensor) and mask.ndim == 2 else None


class _WatchedGenerate:
    """Stands in for `generate`, which alone knows where the prompt ends. All open blocks share one."""

    def __init__(self, hf: Any) -> None:
        self.inner = hf.generate
        self.trackers: list[Tracker] = []
        self.undo = ExitStack()
        self.undo.enter_context(patch.object(hf, "generate", self))

    def __call__(self, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        drafts = getattr(kwargs.get("generation_config"), "prompt_lookup_num_tokens", None)
        if drafts or kwargs.get("prompt_lookup_num_tokens") or kwargs.get("assistant_model") is not None:
            raise WorkbenchError("Hooks cannot tell drafted tokens from accepted ones. Generate without an assistant.")
        ids, mask = _ids({"input_ids": inputs} | kwargs), _flat_mask(kwargs)
        if mask is None:
            mask = torch.ones((1, 1) if ids is None else ids.shape, dtype=torch.long)
        try:
            for tracker in self.trackers:
                tracker.layout, tracker.prompt_mask = None, mask
            return self.inner(inputs, *args, **kwargs)
        finally:
            for tracker in self.trackers:
                tracker.prompt_mask = None


@contextmanager
def watching_generate(hf: Any, tracker: Tracker) -> Iterator[None]:
    watched = hf.generate if isinstance(hf.generate, _WatchedGenerate) else _WatchedGenerate(hf)
    watched.trackers.append(tracker)
    try:
        yield
    finally:
        watched.trackers.remove(tracker)
        if not watched.trackers:
            watched.undo.close()
