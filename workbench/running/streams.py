"""The residual streams of earlier passes, so that the layers below an edit are computed once.

streams = Streams(model)
for edit in edits:
    with streams.below(edit.first_layer), edit.applied(model):
        task.values()  # from the second time on, each pass starts near that layer
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor

from workbench.running.packing import Batch
from workbench.support.tensors import hash_tensors

if TYPE_CHECKING:
    from workbench.model.model import Model

MAX_BYTES = 2**28  # when so much is kept, further passes run from the start
_MARKS = 8  # evenly spaced layers at which a stream is kept, if it is not yet known where the edits will be


class Reuse(NamedTuple):
    """What one pass can take from earlier ones, and what it should leave for later ones."""

    kept: dict[int, Tensor]  # by the layer that it enters; the pass adds to it
    start: int  # the layer to start at; 0 if nothing that was kept is of use
    to_keep: list[int]


class Streams:
    """The streams of one model. Any edits that are active when it is made must stay so for as long as it is used."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._by_batch: dict[str, dict[int, Tensor]] = {}

    @contextmanager
    def below(self, layer: int | None = None) -> Iterator[None]:
        """The caller promises that nothing before this layer is edited or read in the block. None means no edit."""
        n_layers = self.model.n_layers
        marks = [layer] if layer is not None else list(range(0, n_layers, math.ceil(n_layers / _MARKS)))
        token = _active.set((self, marks))
        try:
            yield
        finally:
            _active.reset(token)

    def _reuse(self, batch: Batch, marks: list[int]) -> Reuse:
        layout = batch.layout
        key = f"{layout.ids.shape} {hash_tensors([layout.hashes, layout.positions])}"
        kept = self._by_batch.setdefault(key, {})
        start = max((mark for mark in kept if mark <= marks[-1]), default=0)
        to_keep = [mark for mark in marks if mark > start]
        n_bytes = sum(stream.nbytes for streams in self._by_batch.values() for stream in streams.values())
        return Reuse(kept, start, to_keep if n_bytes < MAX_BYTES else [])


_active: ContextVar[tuple[Streams, list[int]] | None] = ContextVar("streams", default=None)


def find_reuse(model: Model, batch: Batch) -> Reuse | None:
    """None outside a `below` block of this model."""
    active = _active.get()
    if active is None or active[0].model is not model or not model.structure.resumes:
        return None
    streams, marks = active
    return streams._reuse(batch, marks)
