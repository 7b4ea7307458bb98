"""Laying sequences out for forward passes: as prefix trees, or as plain padded rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.core.positions import TokenLayout, token_hashes
from workbench.core.tokens import Tokens, shared_length

Past = Sequence[tuple[Tensor, Tensor]]  # the keys and values of a cached prefix, by layer


@dataclass(frozen=True)
class Batch:
    """One forward pass. A node is an index into its flattened [batch × token] activations."""

    rows: list[int]  # which of the sequences it holds
    nodes: list[Tensor]  # for each of them, the node of every token after the cached prefix
    layout: TokenLayout
    sees: Tensor | None = None  # [node, node], whether one attends to the other; None for padded rows
    cached: int = 0
    past: Past = ()
    paths: Sequence[Sequence[Tensor]] = ()  # like `nodes`, but one for each of a sequence's branches, up to its end

    @property
    def last(self) -> Tensor:
        """Each sequence's final node."""
        return torch.stack([nodes[-1] for nodes in self.nodes])

    def all_nodes(self, place: int) -> Tensor:
        """The nodes of the sequence at a place in `rows`, with those of its branches."""
        return torch.cat(list(self.paths[place])).unique()


def common_prefix(sequences: Sequence[Tokens]) -> int:
    """How many tokens all sequences share, leaving each at least one of its own."""
    ids = [sequence.ids for sequence in sequences]
    return min(shared_length(min(ids), max(ids)), min(map(len, ids)) - 1)


def padded(sequences: Sequence[Tokens], budget: int) -> Iterator[Batch]:
    """Right-padded rows in the order given, at most `budget` tokens a batch unless one sequence is longer."""
    start = 0
    while start < len(sequences):
        end, count, width = start, 0, 0
        while end < len(sequences):
            own = sequences[end].paths
            longest = max(width, *map(len, own))
            if count and (count + len(own)) * longest > budget:
                break
            end, count, width = end + 1, count + len(own), longest
        members = sequences[start:end]
        lines = [(member, path) for member in members for path in member.paths]  # each branch is a row of its own
        ids = torch.tensor([path + (0,) * (width - len(path)) for _, path in lines])
        lengths = torch.tensor([len(path) for _, path in lines])
        positions = torch.arange(width).where(torch.arange(width) < lengths[:, None], -1)
        prompt_lengths = torch.tensor([member.prompt_length for member, _ in lines])
        ends, hashes = torch.tensor([member.end for member, _ in lines]), token_hashes(ids, positions).cumsum(1)
        layout = TokenLayout(ids, positions, hashes, prompt_lengths, ends, "rows" if start else None, from_runner=True)
        nodes = (torch.arange(len(path)) + line * width for line, (_, path) in enumerate(lines))
        paths = [[next(nodes) for _ in member.paths] for member in members]
        trunks = [own[0][: len(member.ids)] for member, own in zip(members, paths, strict=True)]
        yield Batch(list(range(start, end)), trunks, layout, paths=paths)
        start = end


def trees(
    sequences: Sequence[Tokens], budget: int, *, share: bool = True, cached: int = 0, past: Past = ()
) -> Iterator[Batch]:
    """Prefix trees, each as one row in which a token sees only its ancestors.

    In sorted order, a sequence shares the most with the one before it, so the tree needs no other bookkeeping.
    Without `share`, only the cached prefix is shared, and every sequence has its own nodes.
    """
    trunk = common_prefix(sequences) - cached if share else 0  # in every tree, so it is not counted
    tree = _Tree()
    for row in sorted(range(len(sequences)), key=lambda row: sequences[row].ids):
        paths = [path[cached:] for path in sequences[row].paths]
        before = [tree.previous if share else (), *paths]
        new = sum(len(path) - shared_length(other, path) for other, path in zip(before, paths, strict=False))
        if tree.paths and len(tree.ids) + new - trunk > budget:
            yield _batch(tree, sequences, cached, past)
            tree = _Tree()
        tree.paths[row] = [tree.add(path, share or at > 0) for at, path in enumerate(paths)]
    yield _batch(tree, sequences, cached, past)


class _Tree:
    def __init__(self) -> None:
        self.ids: list[int] = []  # by node
        self.paths: dict[int, list[Tensor]] = {}  # by row
        self.previous: tuple[int, ...] = ()  # the tokens of the path that was added last
        self._nodes: list[int] = []  # and its nodes

    def add(self, tokens: tuple[int, ...], share: bool) -> Tensor:
        shared = shared_length(self.previous, tokens) if share else 0
        self._nodes = self._nodes[:shared] + list(range(len(self.ids), len(self.ids) + len(tokens) - shared))
        self.ids += tokens[shared:]
        self.previous = tokens
        return torch.tensor(self._nodes)


def _batch(tree: _Tree, sequences: Sequence[Tokens], cached: int, past: Past) -> Batch:
    ids, prefix = torch.tensor(tree.ids), sequences[0].ids[:cached]
    nodes = [path for own in tree.paths.values() for path in own]
    positions, hashes = torch.empty_like(ids), torch.empty_like(ids)
    before = token_hashes(torch.tensor(prefix, dtype=torch.long), torch.arange(cached)).sum()
    sees = torch.zeros(len(ids), len(ids), dtype=torch.bool)
    done = 0  # nodes are numbered as they are added, so earlier paths have filled the rows before this
    for path in nodes:
        positions[path] = torch.arange(len(path)) + cached
        sees[done : int(path[-1]) + 1, path] = True
        done = max(done, int(path[-1]) + 1)
    own = token_hashes(ids, positions)
    for path in nodes:
        hashes[path] = before + own[path].cumsum(0)
    end = positions.amax()[None] + 1  # unused: hooks that choose positions get padded rows
    layout = TokenLayout(ids[None], positions[None], hashes[None], end, end, from_runner=True)
    trunks = [own[0][: len(sequences[row].ids) - cached] for row, own in tree.paths.items()]
    sees = sees.tril()  # an ancestor is an earlier node of the same path
    return Batch(list(tree.paths), trunks, layout, sees, cached, past, list(tree.paths.values()))


def tree_mask(batch: Batch, window: int | None, dtype: torch.dtype) -> Tensor:
    """[1, 1, node, cached + node]. It is additive, as eager attention would add a boolean mask as ones and zeros.

    transformers applies no sliding window to a mask that it is given, so the window is built in.
    """
    assert batch.sees is not None
    queries = batch.layout.positions[0]
    sees = torch.cat([batch.sees.new_ones(len(queries), batch.cached), batch.sees], dim=1)
    if window is not None:
        sees &= queries[:, None] - torch.cat([torch.arange(batch.cached), queries]) < window
    return torch.zeros(sees.shape, dtype=dtype).masked_fill(~sees, torch.finfo(dtype).min)[None, None]
