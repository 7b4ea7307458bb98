"""Lining up prompts of different lengths by the tokens that they have in common.

In "Is 9.8 or 10.11 bigger?", the first digit after each point is the same slot in every case, wherever it stands.
"""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher

import torch
from torch import Tensor

from workbench.core.packing import Batch
from workbench.core.tokens import Encoder, Tokens, shared_length
from workbench.inputs.cases import locate
from workbench.measure.margins import MarginTask
from workbench.support.errors import WorkbenchError


def check_positions(task: MarginTask, rows: Iterable[int], need: str) -> None:
    """Slots end where a case's answers first part, so its margin must be read there."""
    for row in rows:
        if task.sequences[row].branches:
            raise WorkbenchError(
                f"{locate(task.cases[row], row)}: {need} a prompt with answers that all part at one token, which this "
                "case lacks. Give the words before that token as the prompt, with one right and one wrong answer."
            )


class Slots:
    """A token's slot is the last common token before it, with its distance from that one. The last one has its own."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        rows = [sequence.ids for sequence in sequences]
        shortest = min(map(len, rows))
        start = min(shortest - 1, *(shared_length(rows[0], ids) for ids in rows))
        end = max(1, min(shortest - start, *(shared_length(rows[0][::-1], ids[::-1]) for ids in rows)))
        in_all = set(rows[0]).intersection(*(ids[start:-end] for ids in rows))
        middles = [tuple(token for token in ids[start:-end] if token in in_all) for ids in rows]
        common = middles[0]
        for middle in middles:
            rest = iter(middle)
            if not all(token in rest for token in common):
                blocks = SequenceMatcher(None, common, middle, autojunk=False).get_matching_blocks()
                common = tuple(token for at, _, size in blocks for token in common[at : at + size])
        keys = []
        for ids in rows:
            own, found, distance = [(0, at) for at in range(start)], 0, start
            for token in ids[start:-end]:
                found, distance = (found + 1, 0) if common[found : found + 1] == (token,) else (found, distance)
                own.append((found, distance))
                distance += 1
            keys.append(own + [(len(common) + 1, at) for at in range(end)])
        numbers = {key: number for number, key in enumerate(sorted({key for own in keys for key in own}))}
        self.count, self._rows = len(numbers), rows
        self.of = [torch.tensor([numbers[key] for key in own]) for own in keys]  # by row, each token's slot

    def __len__(self) -> int:
        return self.count

    def tokens(self) -> Tensor:
        """[row, slot]: token ids, or −1 where a row has no such slot."""
        found = torch.full((len(self.of), self.count), -1)
        for row, (slots, ids) in enumerate(zip(self.of, self._rows, strict=True)):
            found[row, slots] = torch.tensor(ids)
        return found

    def texts(self, encoder: Encoder) -> list[str]:
        """An example of each slot's token, from the longest prompt that has it."""
        found: dict[int, str] = {}
        for row in sorted(range(len(self.of)), key=lambda row: -len(self.of[row])):
            if not found.keys() >= set(slots := self.of[row].tolist()):
                found = dict(zip(slots, encoder.sequence_texts(self._rows[row]), strict=True)) | found
        return [found[slot] for slot in range(self.count)]


def node_slots(batch: Batch, slots: Sequence[Tensor], beyond: int) -> Tensor:
    """[node]: from each row's slots. Padding, and tokens of answers that go on, get `beyond`."""
    found = torch.full((batch.layout.ids.numel(),), beyond)
    for row, paths in zip(batch.rows, batch.paths, strict=True):
        for path in paths:
            own = slots[row][batch.cached :]
            found[path[: len(own)]] = own
    return found
