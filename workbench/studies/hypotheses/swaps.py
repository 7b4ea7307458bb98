"""Interchange interventions on the real model, and the training of a subspace on them.

A swap sets the base's state h to h + (h_source − h) B Bᵀ at one place, where B is orthonormal. Training B so that the
model gives the predicted answers is distributed alignment search (Geiger et al., 2024, arXiv 2303.02536).
"""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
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
    TokenLayout,
    Trainer,
    hooked,
    progress,
    runner,
    without_autocast,
)

ROUNDS, ROUND_STEPS, STEP_PAIRS, RATE = 4, 6, 24, 0.02
_LEAST_GAIN = 0.05  # the share of the validation loss that a round must remove, or training stops


class Swaps:
    """Some pairs at one place. A basis is [d_model, rank], or None for the whole vector."""

    def __init__(self, recording: Recording, pairs: list[Pair], place: Place) -> None:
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
        self.resume: Callable[[Batch], runner.Resume | None] = partial(recording.resume, place=place)

    def margins(self, basis: Tensor | None, label: str) -> np.ndarray:
        """[pair]: positive where the model gives the target."""

        def run(batch: Batch) -> list[float]:
            with self.swapping(batch, batch.rows, basis):
                return self.task.run(batch, self.resume(batch))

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

    def train(self, components: Tensor, start: Tensor, validation: "Swaps", start_margins: np.ndarray) -> Tensor:
        """The basis that is learned in the span of the [d_model, component] components, from [component, rank]. It is
        the best one on the validation pairs, which may be the start. `start_margins` are their margins there.
        """
        weights = start.clone().contiguous().requires_grad_()

        def backpropagate(rows: Sequence[int], whole_step: Sequence[int]) -> float:
            task, total = self.task.subset(rows), 0.0
            for batch in runner.plan(self.model, task.sequences):
                basis = components @ torch.linalg.qr(weights).Q
                with self.swapping(batch, [rows[place] for place in batch.rows], basis):
                    hidden = runner.forward(self.model, batch, grad=True, resume=self.resume(batch))
                    margins = task.objective(batch, hidden)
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
        best = components @ start
        best_loss = _loss(start_margins)
        for _ in range(ROUNDS):
            with (
                torch.enable_grad(),
                runner.frozen_weights(self.model),
                progress("Training a subspace", ROUND_STEPS, "step") as bar,
            ):
                for _ in range(ROUND_STEPS):
                    if not math.isfinite(trainer.step(next(batches), RATE)):
                        raise WorkbenchError("Training gave NaN or infinity. Load the model in float32 or bfloat16.")
                    bar.update()
            basis = components @ torch.linalg.qr(weights.detach()).Q
            loss = _loss(validation.margins(basis, "Validating"))
            gains_enough = loss < (1 - _LEAST_GAIN) * best_loss
            if loss < best_loss:
                best, best_loss = basis, loss
            if not gains_enough:
                break
        return best


def _loss(margins: np.ndarray) -> float:
    return float(np.logaddexp(0, -margins).mean())
