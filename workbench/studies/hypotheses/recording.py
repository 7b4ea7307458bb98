"""The residual stream of some cases, at every place where a variable is looked for."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import WorkbenchError
from workbench.studies.hypotheses.pairs import Pair, as_case
from workbench.toolkit import (
    Batch,
    Kind,
    MarginTask,
    Slots,
    Tokens,
    check_finite,
    common_prefix,
    describe_slot,
    layers_with,
    read_sites,
    runner,
    shared_length,
    site_name,
)

MAX_LAYERS, MAX_SLOTS = 12, 24
MAX_COMPONENTS = 128
_MAX_STREAM_BYTES = 2**29  # past this, swaps run from the first layer
_LAST_SLOTS = 8  # these are searched even if every case has the same tokens there
_LEAST_SPREAD = 1e-3  # of a component, as a share of the activations' size; less is taken for rounding


class Place(NamedTuple):
    """By its numbers in a recording's lists."""

    layer: int
    slot: int


class Recording:
    """`states` has the rows that were asked for, up to where a case's answers, or the targets of its pairs, part."""

    def __init__(self, task: MarginTask, rows: Sequence[int], pairs: Sequence[Pair]) -> None:
        self.model = model = task.model
        self.cases = task.cases
        inner_layers = [layer for layer in layers_with(model, Kind.RESID_PRE) if layer > 0]
        if not inner_layers:
            raise WorkbenchError(f"A variable is looked for between layers, and {model.name} has only one.")
        stride = math.ceil(len(inner_layers) / MAX_LAYERS)
        self.layers = sorted(inner_layers[::-stride])
        self.sites = [site_name(layer, Kind.RESID_PRE) for layer in self.layers]

        sequences = _shared_by_all_targets(task, rows, pairs)
        slots = Slots(sequences)
        chosen = _choose_slots(slots, common_prefix(sequences))
        texts = slots.texts(model)
        self.tokens = [texts[slot] for slot in chosen]
        self.slot_names = [describe_slot(texts, slot) for slot in chosen]

        # [slot] for each row. A case that lacks a slot, such as a second digit, uses the token before it.
        self.positions: dict[int, Tensor] = {}
        for row, own_slots in zip(rows, slots.by_row, strict=True):
            self.positions[row] = torch.searchsorted(own_slots, torch.tensor(chosen), right=True).sub(1).clamp(min=0)
        self._ids = {row: task.sequences[row].ids for row in rows}
        self.cache = min(int(positions[0]) for positions in self.positions.values())

        self._streams: dict[int, Tensor] = {}  # [layer, d_model], by the hash of a token and all before it

        def read(batch: Batch) -> list[Tensor]:
            with runner.saving_streams(model, self.layers) as saved:
                by_site = read_sites(model, batch, self.sites)
            self._keep_streams(batch, [resume.stream for resume in saved.values() if resume])
            by_node = torch.stack([by_site[site].flatten(0, 1).float().cpu() for site in self.sites])
            states = []
            for place, nodes in zip(batch.rows, batch.nodes, strict=True):
                states.append(check_finite(by_node[:, nodes[self.positions[rows[place]] - batch.cached]]))
            return states

        states = runner.collect(model, sequences, read, cache=self.cache, label="Recording")
        self.states = dict(zip(rows, states, strict=True))  # each [layer, slot, d_model]

    def _keep_streams(self, batch: Batch, streams: list[Tensor]) -> None:
        """Only those of prefix trees, where a token's state depends on nothing but the tokens up to it."""
        if streams and batch.sees is not None:
            by_node = torch.stack([stream[0].cpu() for stream in streams], dim=1)
            if len(self._streams) * by_node[0].nbytes < _MAX_STREAM_BYTES:
                self._streams.update(zip(batch.layout.hashes[0].tolist(), by_node, strict=True))

    def resume(self, batch: Batch, place: Place) -> runner.Resume | None:
        """What lets a pass start at the place's layer, if all of its tokens were recorded."""
        hashes = batch.layout.hashes[0].tolist()
        if batch.sees is None or not all(node in self._streams for node in hashes):
            return None
        stream = torch.stack([self._streams[node][place.layer] for node in hashes])
        return runner.Resume(self.layers[place.layer], stream[None].to(self.model.device))

    @property
    def places(self) -> list[Place]:
        return [Place(layer, slot) for layer in range(len(self.layers)) for slot in range(len(self.tokens))]

    def at(self, place: Place, rows: Sequence[int]) -> Tensor:
        """[row, d_model]"""
        return torch.stack([self.states[row][place] for row in rows])

    def tokens_up_to(self, place: Place, row: int) -> Tokens:
        """A case's tokens, ending with the one at this place."""
        length = int(self.positions[row][place.slot]) + 1
        return Tokens(self._ids[row][:length], length)

    def components(self, place: Place, rows: Sequence[int]) -> Tensor:
        """[d_model, component]: the main directions in which these rows differ, the largest first."""
        states = self.at(place, rows)
        directions, spreads, _ = torch.linalg.svd((states - states.mean(0)).T, full_matrices=False)
        n_real = int((spreads > _LEAST_SPREAD * states.norm()).sum())
        return directions[:, : min(n_real, MAX_COMPONENTS)].clone()

    def from_end(self, place: Place) -> int | None:
        """The place's position, as in -1 for the last token, if that is the same in all cases."""
        distances = {int(positions[place.slot]) - len(self._ids[row]) for row, positions in self.positions.items()}
        return distances.pop() if len(distances) == 1 else None


def _shared_by_all_targets(task: MarginTask, rows: Sequence[int], pairs: Sequence[Pair]) -> list[Tokens]:
    lengths = {row: len(task.sequences[row].ids) for row in rows}
    targets = list(dict.fromkeys((pair.base, pair.target) for pair in pairs))
    retargeted = MarginTask(task.model, [as_case(task.cases[base], target) for base, target in targets])
    for (base, _), sequence in zip(targets, retargeted.sequences, strict=True):
        lengths[base] = min(lengths[base], shared_length(sequence.ids, task.sequences[base].ids))
    return [replace(task.sequences[row], ids=task.sequences[row].ids[: lengths[row]], branches=()) for row in rows]


def _choose_slots(slots: Slots, first: int) -> list[int]:
    """Those whose token differs between cases, those just after them, and the last few."""
    tokens = slots.tokens().numpy()
    varies = (tokens != tokens[0]).any(0)
    is_chosen = varies | np.roll(varies, 1)
    is_chosen[-_LAST_SLOTS:] = True
    return [slot for slot in range(first, len(slots)) if is_chosen[slot]][-MAX_SLOTS:]


def nodes_at(batch: Batch, place: int, position: int) -> Tensor:
    """The nodes of one position, for the sequence at a place in the batch. In padded rows, each branch has a copy."""
    return torch.stack([path[position - batch.cached] for path in batch.paths[place]]).unique()
