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

    @property
    def last(self) -> Tensor:
        """Each sequence's final node."""
        return torch.stack([nodes[-1] for nodes in self.nodes])


def common_prefix(sequences: Sequence[Tokens]) -> int:
    """How many tokens all sequences share, leaving each at least one of its own."""
    ids = [sequence.ids for sequence in sequences]
    return min(shared_length(min(ids), max(ids)), min(map(len, ids)) - 1)


def padded(sequences: Sequence[Tokens], budget: int) -> Iterator[Batch]:
    """Right-padded rows in the order given, at most `budget` tokens a batch unless one sequence is longer."""
    start = 0
    while start < len(sequences):
        end, width = start + 1, len(sequences[start].ids)
        while end < len(sequences) and (end + 1 - start) * max(width, len(sequences[end].ids)) <= budget:
            end, width = end + 1, max(width, len(sequences[end].ids))
        members = sequences[start:end]
        ids = torch.tensor([member.ids + (0,) * (width - len(member.ids)) for member in members])
        lengths = torch.tensor([len(member.ids) for member in members])
        positions = torch.arange(width).where(torch.arange(width) < lengths[:, None], -1)
        prompt_lengths = torch.tensor([member.prompt_length for member in members])
        nodes = [torch.arange(len(member.ids)) + row * width for row, member in enumerate(members)]
        ends, hashes = torch.tensor([member.end for member in members]), token_hashes(ids, positions).cumsum(1)
        layout = TokenLayout(ids, positions, hashes, prompt_lengths, ends, "rows" if start else None, from_runner=True)
        yield Batch(list(range(start, end)), nodes, layout)
        start = end


def trees(
    sequences: Sequence[Tokens], budget: int, *, share: bool = True, cached: int = 0, past: Past = ()
) -> Iterator[Batch]:
    """Prefix trees, each as one row in which a token sees only its ancestors.

    In sorted order, a sequence shares the most with the one before it, so the tree needs no other bookkeeping.
    Without `share`, only the cached prefix is shared, and every sequence has its own nodes.
    """
    trunk = common_prefix(sequences) - cached if share else 0  # in every tree, so it is not counted
    rows: list[int] = []
    paths: list[list[int]] = []
    ids: list[int] = []
    previous: tuple[int, ...] = ()
    for row in sorted(range(len(sequences)), key=lambda row: sequences[row].ids):
        tokens = sequences[row].ids[cached:]
        shared = shared_length(previous, tokens) if share else 0
        if rows and len(ids) + len(tokens) - shared - trunk > budget:
            yield _tree(rows, paths, ids, sequences[0].ids[:cached], past)
            rows, paths, ids, shared = [], [], [], 0
        paths.append((paths[-1][:shared] if paths else []) + list(range(len(ids), len(ids) + len(tokens) - shared)))
        rows.append(row)
        ids += tokens[shared:]
        previous = tokens
    yield _tree(rows, paths, ids, sequences[0].ids[:cached], past)


def _tree(rows: list[int], paths: list[list[int]], tokens: list[int], prefix: tuple[int, ...], past: Past) -> Batch:
    ids, nodes, cached = torch.tensor(tokens), [torch.tensor(path) for path in paths], len(prefix)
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
    return Batch(rows, nodes, layout, sees.tril(), cached, past)  # an ancestor is an earlier node of the same path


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
