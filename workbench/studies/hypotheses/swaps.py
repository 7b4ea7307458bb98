"""Interchange interventions on the real model, and the training of a subspace on them.

A swap sets the base's state h to h + (h_source − h) B Bᵀ at one place, where B is orthonormal. Training B so that the
model gives the predicted answers is distributed alignment search (Geiger et al., 2024, arXiv 2303.02536).
"""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from itertools import cycle

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from workbench import WorkbenchError
from workbench.studies.hypotheses.pairs import Pair, as_case
from workbench.studies.hypotheses.recording import Place, Recording, nodes_at
from workbench.toolkit import (
    Batch,
    MarginTask,
    Streams,
    TokenLayout,
    Trainer,
    hooked,
    progress,
    runner,
    schedule,
    without_autocast,
)

STEPS, STEP_PAIRS, RATE = 24, 24, 0.03


class Swaps:
    """Some pairs at one place. A basis is [d_model, rank], or None for the whole vector."""

    def __init__(self, recording: Recording, pairs: list[Pair], place: Place, streams: Streams) -> None:
        self.model = recording.model
        self.pairs = pairs
        self.layer, self.site = recording.layers[place.layer], recording.sites[place.layer]
        self.task = MarginTask(self.model, [as_case(recording.cases[pair.base], pair.target) for pair in pairs])
        self.positions = [int(recording.positions[pair.base][place.slot]) for pair in pairs]
        self.task.sequences = [  # pairs with one base share its tokens up to the swap
            replace(sequence, unshared=len(sequence.ids) - position)
            for sequence, position in zip(self.task.sequences, self.positions, strict=True)
        ]
        self.sources = recording.at(place, [pair.source for pair in pairs])
        self.source_tokens = [recording.tokens_up_to(place, pair.source) for pair in pairs]
        self._streams = streams

    def margins(self, basis: Tensor | None, label: str) -> np.ndarray:
        """[pair]: positive where the model gives the target."""

        def run(batch: Batch) -> list[float]:
            with self.swapping(batch, batch.rows, basis):
                return self.task.run(batch)

        with self._streams.below(self.layer):
            return np.array(runner.collect(self.model, self.task.sequences, run, label=label))

    def swapping(self, batch: Batch, rows: Sequence[int], basis: Tensor | None) -> AbstractContextManager[None]:
        """A block for passes of this batch, whose sequences are those of the pairs in `rows`."""
        by_row = [nodes_at(batch, place, self.positions[row]) for place, row in enumerate(rows)]
        nodes = torch.cat(by_row)
        sources = self.sources[list(rows)].repeat_interleave(torch.tensor([len(own) for own in by_row]), dim=0)

        def swap(value: Tensor, layout: TokenLayout) -> Tensor:
            by_node, device = value.flatten(0, 1), value.device
            with without_autocast(device):
                moves = sources.to(device) - by_node[nodes].float()
                if basis is not None:
                    moves = moves @ basis.to(device) @ basis.to(device).T
            return by_node.index_add(0, nodes.to(device), moves.to(value.dtype)).view_as(value)

        return hooked(self.model, {self.site: swap})

    def train(self, components: Tensor, start: Tensor) -> Tensor:
        """The basis that is learned in the span of the [d_model, component] components, from [component, rank]."""
        weights = start.clone().contiguous().requires_grad_()

        def backpropagate(rows: Sequence[int], whole_step: Sequence[int]) -> float:
            task, total = self.task.subset(rows), 0.0
            for batch in runner.plan(self.model, task.sequences):
                basis = components @ torch.linalg.qr(weights).Q
                with self.swapping(batch, [rows[place] for place in batch.rows], basis):
                    margins = task.objective(batch, runner.forward(self.model, batch, grad=True))
                loss = F.softplus(-margins).sum() / len(whole_step)
                loss.backward()
                total += loss.item()
            return total

        trainer = Trainer(self.model, {"directions": weights}, backpropagate)
        rows_by_base: dict[int, list[int]] = {}
        for row, pair in enumerate(self.pairs):
            rows_by_base.setdefault(pair.base, []).append(row)
        rows = [row for own_rows in rows_by_base.values() for row in own_rows]
        batches = cycle([rows[first : first + STEP_PAIRS] for first in rows[::STEP_PAIRS]])
        with (
            torch.enable_grad(),
            runner.frozen_weights(self.model),
            self._streams.below(self.layer),
            progress("Training a subspace", STEPS, "step") as bar,
        ):
            for step in range(1, STEPS + 1):
                if not math.isfinite(trainer.step(next(batches), RATE * schedule(step, STEPS))):
                    raise WorkbenchError("Training gave NaN or infinity. Load the model in float32 or bfloat16.")
                bar.update()
        return components @ torch.linalg.qr(weights.detach()).Q  # type: ignore[no-any-return]
