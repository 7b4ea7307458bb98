"""Lining up prompts of different lengths by the tokens that they have in common. A slot is a position in that line-up.

In "Is 9.8 or 10.11 bigger?", the first digit after each point is the same slot in every case, wherever it stands.
"""

from collections.abc import Iterable, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.cases.case import locate
from workbench.measure.margins import MarginTask
from workbench.model.model import Model
from workbench.running.packing import Batch, Tokens, common_prefix
from workbench.support.errors import WorkbenchError


def check_positions(task: MarginTask, rows: Iterable[int], need: str) -> None:
    """Slots end where a case's answers first part, so its margin must be read there."""
    for row in rows:
        if task.sequences[row].branches:
            raise WorkbenchError(
                f"{locate(task.cases[row], row)}: {need} a prompt with answers that all part at one token, which this "
                "case lacks. Give the words before that token as the prompt, with one right and one wrong answer."
            )


class _Address(NamedTuple):
    """Where a token stands among the anchors, which are tokens that all prompts have in the same order."""

    anchors_passed: int
    distance: int  # from the last of those


class Slots:
    """Tokens with the same address share a slot. The prompts' last tokens always share one."""

    def __init__(self, sequences: Sequence[Tokens]) -> None:
        self._prompts = [sequence.ids for sequence in sequences]
        n_start = common_prefix(sequences)
        shortest = min(len(ids) for ids in self._prompts)
        n_end = max(1, _common_suffix(self._prompts, limit=shortest - n_start))
        anchors = _find_anchors([ids[n_start:-n_end] for ids in self._prompts])

        by_prompt = [_addresses(ids, anchors, n_start, n_end) for ids in self._prompts]
        distinct = sorted(set().union(*by_prompt))
        slot_of = {address: slot for slot, address in enumerate(distinct)}
        self.count = len(distinct)
        self.by_row: list[Tensor] = []  # each token's slot
        for addresses in by_prompt:
            self.by_row.append(torch.tensor([slot_of[address] for address in addresses]))

    def __len__(self) -> int:
        return self.count

    def tokens(self) -> Tensor:
        """[row, slot]: token ids, or −1 where a row has no such slot."""
        tokens = torch.full((len(self.by_row), self.count), -1)
        for row, ids in enumerate(self._prompts):
            tokens[row, self.by_row[row]] = torch.tensor(ids)
        return tokens

    def texts(self, model: Model) -> list[str]:
        """An example of each slot's token, from the longest prompt that has it."""
        examples: dict[int, str] = {}
        longest_first = sorted(range(len(self._prompts)), key=lambda row: -len(self._prompts[row]))
        for row in longest_first:
            slots = self.by_row[row].tolist()
            if all(slot in examples for slot in slots):
                continue
            for slot, text in zip(slots, model.encoder.sequence_texts(self._prompts[row]), strict=True):
                examples.setdefault(slot, text)
        return [examples[slot] for slot in range(self.count)]


def describe_slot(tokens: list[str], slot: int) -> str:
    """Such as "token 4 (near the[ dog])", with up to three tokens or twelve characters before it."""
    before = tokens[max(slot - 3, 0) : slot]
    while len("".join(before)) > 12:
        before = before[1:]
    excerpt = f"{''.join(before).lstrip()}[{tokens[slot]}]".replace("\n", "↵")
    name = "the last token" if slot == len(tokens) - 1 else f"token {slot}"
    return f"{name} ({excerpt})"


def _common_suffix(prompts: list[tuple[int, ...]], limit: int) -> int:
    """How many tokens all prompts end with, up to a limit."""
    for length in range(limit):
        if len({ids[-1 - length] for ids in prompts}) > 1:
            return length
    return limit


def _find_anchors(middles: list[tuple[int, ...]]) -> list[int]:
    """Tokens that all the middles of the prompts have, in the same order."""
    in_all = set(middles[0]).intersection(*middles)
    anchors = [token for token in middles[0] if token in in_all]
    for middle in middles:
        tokens = [token for token in middle if token in in_all]
        if _is_subsequence(anchors, tokens):
            continue
        matched = []
        for block in SequenceMatcher(None, anchors, tokens, autojunk=False).get_matching_blocks():
            matched += anchors[block.a : block.a + block.size]
        anchors = matched
    return anchors


def _is_subsequence(part: list[int], whole: list[int]) -> bool:
    rest = iter(whole)
    return all(token in rest for token in part)  # each search goes on from where the last one ended


def _addresses(ids: tuple[int, ...], anchors: list[int], n_start: int, n_end: int) -> list[_Address]:
    """That of each token of a prompt. The end that all prompts share counts as one more anchor."""
    addresses = [_Address(0, distance) for distance in range(n_start)]
    n_passed = 0
    distance = n_start
    for token in ids[n_start:-n_end]:
        if n_passed < len(anchors) and token == anchors[n_passed]:
            n_passed += 1
            distance = 0
        addresses.append(_Address(n_passed, distance))
        distance += 1
    return addresses + [_Address(len(anchors) + 1, distance) for distance in range(n_end)]


def node_slots(batch: Batch, slots_by_row: Sequence[Tensor], beyond: int) -> Tensor:
    """[node]: the slot of each of a batch's tokens. Padding, and tokens of answers that go on, get `beyond`."""
    by_node = torch.full((batch.layout.ids.numel(),), beyond)
    for row, paths in zip(batch.rows, batch.paths, strict=True):
        slots = slots_by_row[row][batch.cached :]
        for path in paths:
            by_node[path[: len(slots)]] = slots
    return by_node
