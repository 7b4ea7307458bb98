"""Laying sequences out for forward passes: as prefix trees, or as plain padded rows.

A tree is one row of input in which each token sees only its ancestors, so a token that several sequences start with is
computed once. The end of this file reads from a config what such a row has to respect.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.hooks.layout import TokenLayout, token_hashes

Past = Sequence[tuple[Tensor, Tensor]]  # the keys and values of a cached prefix, by layer
FULL, SLIDING = "full_attention", "sliding_attention"
_NO_WINDOWS = ("llama", "gpt2", "gpt_neox", "opt")  # their configs can carry a sliding_window that they ignore


@dataclass(frozen=True)
class Tokens:
    """One sequence. Tokens after the first `prompt_length` count as generated."""

    ids: tuple[int, ...]
    prompt_length: int
    answer_length: int = 0  # trailing tokens that are only there to be scored
    branches: tuple[tuple[int, ...], ...] = ()  # continuations that are each run after `ids`, to score several answers
    unshared: int = 0  # trailing tokens of `ids` that no other sequence may share, since a hook will edit this one's

    @property
    def paths(self) -> list[tuple[int, ...]]:
        """The tokens up to the end of each branch."""
        return [self.ids + branch for branch in self.branches] or [self.ids]

    @property
    def end(self) -> int:
        """Where negative positions count back from."""
        return len(self.ids) - self.answer_length


@dataclass(frozen=True)
class Batch:
    """One forward pass. A node is an index into its flattened [batch × token] activations."""

    rows: list[int]  # which of the sequences it holds
    nodes: list[Tensor]  # for each of them, the node of every token after the cached prefix
    paths: Sequence[Sequence[Tensor]]  # like `nodes`, but one for each of a sequence's branches, up to its end
    layout: TokenLayout
    sees: Tensor | None = None  # [node, node], whether one attends to the other; None for padded rows
    cached: int = 0  # the length of the cached prefix
    past: Past = ()

    @property
    def last(self) -> Tensor:
        """Each sequence's final node."""
        return torch.stack([nodes[-1] for nodes in self.nodes])

    def all_nodes(self, place: int) -> Tensor:
        """The nodes of the sequence at a place in `rows`, with those of its branches."""
        return torch.cat(list(self.paths[place])).unique()


def shared_length(a: Sequence[int], b: Sequence[int]) -> int:
    """How many tokens two sequences start with in common."""
    for index, (one, other) in enumerate(zip(a, b, strict=False)):
        if one != other:
            return index
    return min(len(a), len(b))


def common_prefix(sequences: Sequence[Tokens]) -> int:
    """How many tokens all sequences share, leaving each at least one of its own."""
    ids = [sequence.ids for sequence in sequences]
    most = min(len(sequence.ids) - max(sequence.unshared, 1) for sequence in sequences)
    return min(shared_length(min(ids), max(ids)), most)


def padded(sequences: Sequence[Tokens], budget: int) -> Iterator[Batch]:
    """Right-padded rows in the order given, at most `budget` tokens a batch unless one sequence is longer."""
    rows: list[int] = []
    n_lines = width = 0
    for row, sequence in enumerate(sequences):
        paths = sequence.paths  # each branch is a line of its own
        longest = max(map(len, paths))
        if rows and (n_lines + len(paths)) * max(width, longest) > budget:
            yield _padded_batch(sequences, rows, width)
            rows, n_lines, width = [], 0, 0
        rows.append(row)
        n_lines += len(paths)
        width = max(width, longest)
    if rows:
        yield _padded_batch(sequences, rows, width)


def _padded_batch(sequences: Sequence[Tokens], rows: list[int], width: int) -> Batch:
    lines: list[tuple[int, ...]] = []
    lengths, prompt_lengths, ends, trunks, all_paths = [], [], [], [], []
    for row in rows:
        sequence = sequences[row]
        paths = []
        for path in sequence.paths:
            paths.append(len(lines) * width + torch.arange(len(path)))
            lines.append(path + (0,) * (width - len(path)))
            lengths.append(len(path))
            prompt_lengths.append(sequence.prompt_length)
            ends.append(sequence.end)
        all_paths.append(paths)
        trunks.append(paths[0][: len(sequence.ids)])
    ids, columns = torch.tensor(lines), torch.arange(width)
    positions = columns.where(columns < torch.tensor(lengths)[:, None], -1)
    layout = TokenLayout(
        ids=ids,
        positions=positions,
        hashes=token_hashes(ids, positions).cumsum(1),
        prompt_lengths=torch.tensor(prompt_lengths),
        ends=torch.tensor(ends),
        adds="rows" if rows[0] else None,
        from_runner=True,
    )
    return Batch(rows, trunks, all_paths, layout)


def trees(
    sequences: Sequence[Tokens], budget: int, *, share: bool = True, cached: int = 0, past: Past = ()
) -> Iterator[Batch]:
    """Prefix trees of at most `budget` nodes, besides those that all sequences share.

    In sorted order, a sequence shares the most with the one before it, so the tree needs no other bookkeeping.
    Without `share`, only the cached prefix is shared, and every sequence has its own nodes.
    """
    trunk = common_prefix(sequences) - cached if share else 0
    tree = _Tree()
    for row in sorted(range(len(sequences)), key=lambda row: sequences[row].ids):
        sequence = sequences[row]
        paths = [path[cached:] for path in sequence.paths]
        shareable = None
        if not share:
            shareable = 0
        elif sequence.unshared:
            shareable = len(sequence.ids) - sequence.unshared - cached
        if tree.paths and len(tree.ids) + tree.count_new(paths, shareable) - trunk > budget:
            yield _tree_batch(tree, sequences, cached, past)
            tree = _Tree()
        tree.add(row, paths, shareable)
    yield _tree_batch(tree, sequences, cached, past)


class _Tree:
    """Nodes are numbered as they are added. A sequence's branches always share their start with one another, but only
    its first `shareable` tokens are shared with other sequences. None is no limit.
    """

    def __init__(self) -> None:
        self.ids: list[int] = []  # by node
        self.paths: dict[int, list[Tensor]] = {}  # the nodes of each row's paths
        self._last_path: tuple[int, ...] = ()
        self._last_nodes: list[int] = []

    def count_new(self, paths: list[tuple[int, ...]], shareable: int | None) -> int:
        """How many nodes `add` would make."""
        count = 0
        previous = self._last_path[:shareable]
        for path in paths:
            count += len(path) - shared_length(previous, path)
            previous = path
        return count

    def add(self, row: int, paths: list[tuple[int, ...]], shareable: int | None) -> None:
        self._last_path = self._last_path[:shareable]
        self.paths[row] = []
        for path in paths:
            shared = shared_length(self._last_path, path)
            new_nodes = range(len(self.ids), len(self.ids) + len(path) - shared)
            self.ids += path[shared:]
            self._last_path = path
            self._last_nodes = [*self._last_nodes[:shared], *new_nodes]
            self.paths[row].append(torch.tensor(self._last_nodes))
        self._last_path = self._last_path[:shareable]


def _tree_batch(tree: _Tree, sequences: Sequence[Tokens], cached: int, past: Past) -> Batch:
    ids = torch.tensor(tree.ids)
    every_path = [path for paths in tree.paths.values() for path in paths]
    positions = torch.empty_like(ids)
    sees = torch.zeros(len(ids), len(ids), dtype=torch.bool)
    n_done = 0  # the nodes before this one belong to earlier paths
    for path in every_path:
        positions[path] = cached + torch.arange(len(path))
        end = int(path[-1]) + 1
        sees[n_done:end, path] = True
        n_done = max(n_done, end)
    sees = sees.tril()  # an ancestor is an earlier node of the same path

    prefix = torch.tensor(sequences[0].ids[:cached], dtype=torch.long)
    prefix_hash = token_hashes(prefix, torch.arange(cached)).sum()
    node_hashes = token_hashes(ids, positions)
    hashes = torch.empty_like(ids)
    for path in every_path:
        hashes[path] = prefix_hash + node_hashes[path].cumsum(0)

    end_of_all = positions.amax()[None] + 1  # unused: hooks that choose positions get padded rows
    layout = TokenLayout(ids[None], positions[None], hashes[None], end_of_all, end_of_all, from_runner=True)
    trunks = [paths[0][: len(sequences[row].ids) - cached] for row, paths in tree.paths.items()]
    return Batch(list(tree.paths), trunks, list(tree.paths.values()), layout, sees, cached, past)


def attention_mask(batch: Batch, hf: Any, device: torch.device) -> Tensor | dict[str, Tensor]:
    """The mask to give the model: one, or one for each type of layer if their windows differ."""
    if batch.sees is None:
        return (batch.layout.positions >= 0).long().to(device)
    masks = {}
    for layer_type, window in _windows(hf.config).items():
        masks[layer_type] = _tree_mask(batch, batch.sees, window, hf.dtype).to(device)
    return masks if len(masks) > 1 else masks.popitem()[1]


def _tree_mask(batch: Batch, sees: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """[1, 1, node, cached + node]. It is additive, as eager attention would add a boolean mask as ones and zeros.

    transformers applies no sliding window to a mask that it is given, so the window is built in.
    """
    query_positions = batch.layout.positions[0]
    sees = torch.cat([sees.new_ones(len(query_positions), batch.cached), sees], dim=1)
    if window is not None:
        key_positions = torch.cat([torch.arange(batch.cached), query_positions])
        sees &= query_positions[:, None] - key_positions < window
    return torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)[None, None]


def text_config(config: Any) -> Any:
    """A multimodal config holds that of its text model."""
    return getattr(config, "text_config", None) or config


def layer_types(config: Any) -> set[str]:
    return set(getattr(text_config(config), "layer_types", None) or ())


def _windows(config: Any) -> dict[str, int | None]:
    """How far attention reaches in each type of layer. None is no limit."""
    if config.model_type in _NO_WINDOWS:
        return {FULL: None}
    window = getattr(text_config(config), "sliding_window", None)
    return {kind: window if kind == SLIDING else None for kind in layer_types(config) or [SLIDING]}


def rope_settings(config: Any) -> dict[str | None, dict[str, Any]]:
    """Rotary settings by layer type; under None where all layers have the same."""
    settings = getattr(text_config(config), "rope_parameters", None) or {}
    by_layer_type = {kind: rope for kind, rope in settings.items() if isinstance(rope, dict)}
    return by_layer_type or {None: settings}


def context_length(config: Any) -> int | None:
    """The most tokens that the model takes, if its config says."""
    length = getattr(text_config(config), "max_position_embeddings", None)
    if not length or length < 0:
        return None
    factors = [rope["factor"] for rope in rope_settings(config).values() if rope.get("rope_type") == "dynamic"]
    return int(length * min(factors, default=1))


def rope_limit(config: Any) -> int | None:
    """Past this length, the longest sequence in a batch changes the rotary frequencies of all the others."""
    limits = []
    for rope in rope_settings(config).values():
        if rope.get("rope_type") == "longrope":
            limits.append(rope["original_max_position_embeddings"])
        elif rope.get("rope_type") == "dynamic":
            limits.append(text_config(config).max_position_embeddings)
    return min(limits, default=None)
