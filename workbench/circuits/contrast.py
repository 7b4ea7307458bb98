"""Cases, with the values that everything outside a circuit takes: those on the counterfactual, or else means."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Self, TypeVar

import torch
from torch import Tensor

from workbench.causal.activations import slot_means
from workbench.causal.pairs import counterfactual, with_tokens
from workbench.circuits.slots import Slots, node_slots
from workbench.core import runner
from workbench.core.packing import Batch, common_prefix
from workbench.measure.margins import MarginTask

T = TypeVar("T")
Reference = dict[str, Tensor]  # by site, [node, ...]


class Contrast:
    def __init__(self, task: MarginTask) -> None:
        self.task, self.paired = task, [case.counterfactual is not None for case in task.cases]
        self.others = [counterfactual(task, row) if own else task.sequences[row] for row, own in enumerate(self.paired)]
        slots = Slots(task.sequences)
        self.slots, self.tokens = slots.of, slots.texts(task.model.encoder)
        self._cached = common_prefix(task.sequences + self.others)  # the same in every run, so no part of a circuit
        self._sites: Sequence[str] = ()
        self._means: dict[str, Tensor] = {}

    def prepare(self, sites: Sequence[str], rows: Sequence[int]) -> None:
        """Choose the sites, and take any means that are needed from these rows."""
        self._sites, part = sites, self.subset(rows)
        if not all(self.paired):
            units = dict.fromkeys(sites, slice(None))
            self._means = slot_means(self.task.model, part.task.sequences, part.slots, len(self.tokens) + 1, units)

    def subset(self, rows: Sequence[int]) -> Self:
        part = copy.copy(self)
        part.task = self.task.subset(rows)
        for name in ("paired", "others", "slots"):
            setattr(part, name, [getattr(self, name)[row] for row in rows])
        return part

    def run(self, work: Callable[[Batch, Reference], T], label: str | None = None) -> Iterator[tuple[Batch, T]]:
        """No two rows share a node, as their counterfactuals differ."""

        def with_reference(batch: Batch) -> T:
            return work(batch, self._reference(batch))

        task = self.task
        return runner.run(task.model, task.sequences, with_reference, share="prefix", cache=self._cached, label=label)

    def node_slots(self, batch: Batch) -> Tensor:
        return node_slots(batch, self.slots, len(self.tokens))

    def _reference(self, batch: Batch) -> Reference:
        seen = runner.read_sites(self.task.model, with_tokens(batch, self.others), self._sites)
        found = {site: value.flatten(0, 1) for site, value in seen.items()}
        if alone := [batch.all_nodes(place) for place, row in enumerate(batch.rows) if not self.paired[row]]:
            nodes = torch.cat(alone)
            slots = self.node_slots(batch)[nodes]
            for site, value in found.items():
                found[site] = value.index_put((nodes.to(value.device),), self._means[site][slots].to(value))
        return found
