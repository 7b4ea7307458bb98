"""Attention patterns, and scores for three well-known kinds of head."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from workbench import Case, Head, Model, WorkbenchError
from workbench.toolkit import (
    Kind,
    Prompt,
    Result,
    Tokens,
    any_sequences,
    check_choice,
    check_count,
    check_finite,
    check_model,
    check_seed,
    layers_with,
    read_sites,
    runner,
    site_name,
    table,
    to_numpy,
)

HEAD_KINDS = ("induction", "previous token", "duplicate token")
MAX_ENTRIES = 250_000_000  # of all the patterns together, which is a gigabyte
_SEQUENCES, _RUN_LENGTH = 4, 24  # so many sequences score the heads, and each holds a run of random tokens twice


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """What `wb.attention` found. `result[head]` is one head's [query, key] pattern.

    Attributes:
        tokens: The prompt's tokens as text.
        patterns: [layer, head, query, key]; NaN where a layer lacks that head.
        scores: By "induction", "previous token" or "duplicate token": [layer, head], 0 to 1.
        heads: All the model's heads.
        top: The `k` heads with the highest score of a `kind`.
    """

    tokens: list[str]
    patterns: np.ndarray
    scores: dict[str, np.ndarray]

    @property
    def heads(self) -> list[Head]:
        exists = np.isfinite(self.patterns[:, :, 0, 0])
        return [Head(layer, index) for layer, index in np.argwhere(exists)]

    def __getitem__(self, head: Head) -> np.ndarray:
        if head not in self.heads:
            raise WorkbenchError(f"Index with a wb.Head(layer, index) that the model has, not {head!r:.80}.")
        return np.asarray(self.patterns[head.layer, head.index])

    def top(self, kind: str, k: int = 5) -> list[Head]:
        """Returns the `k` heads with the highest "induction", "previous token" or "duplicate token" score."""
        check_choice("kind", kind, HEAD_KINDS)
        ranked = sorted(self.heads, key=lambda head: -self._score(kind, head))
        return ranked[: check_count("k", k)]

    def _score(self, kind: str, head: Head) -> np.float32:
        return np.float32(self.scores[kind][head.layer, head.index])

    def to_frame(self) -> pd.DataFrame:
        """Each head's scores, and the position that it attends to most from the prompt's last token."""
        rows = []
        for head in self.heads:
            scores = [self._score(kind, head) for kind in HEAD_KINDS]
            from_last = self.patterns[head.layer, head.index, -1]
            position = from_last.argmax()
            rows.append((head.layer, head.index, *scores, position, self.tokens[position], from_last[position]))
        return pd.DataFrame(rows, columns=["layer", "head", *HEAD_KINDS, "position", "token", "weight"])

    def __repr__(self) -> str:
        best = {}
        for kind in HEAD_KINDS:
            best[kind] = [f"{head} {self._score(kind, head):.2f}" for head in self.top(kind)]
        return f"Attention over {len(self.tokens)} tokens. The heads that score highest:\n{table(pd.DataFrame(best))}"


def attention(model: Model, prompt: Prompt | Case, *, seed: int = 0) -> Attention:
    """Returns every head's attention pattern on a prompt, or on a case up to the token that predicts its answer. It
    also scores each head as an induction, previous-token and duplicate-token head.

        wb.attention(model, "When Ann and Bob met, Bob thanked")[wb.Head(9, 9)]

    The scores do not depend on the prompt. They are measured on random tokens that come twice, drawn from `seed`.
    """
    check_model(model)
    sequences = any_sequences(model, prompt)
    if len(sequences) > 1:
        raise WorkbenchError(f"wb.attention takes one prompt or case, and got {len(sequences)}. Call it for each.")
    ids = sequences[0].ids
    n_patterns = model.n_layers * max(layer.heads for layer in model.layers)
    if n_patterns * len(ids) ** 2 > MAX_ENTRIES:
        raise WorkbenchError(
            f"The patterns of {len(ids):,} tokens would take over a gigabyte. "
            f"Shorten the prompt to {int((MAX_ENTRIES / n_patterns) ** 0.5):,} tokens."
        )
    return Attention(
        tokens=model.encoder.sequence_texts(ids),
        patterns=_read_patterns(model, ids),
        scores=_score_heads(model, check_seed(seed)),
    )


def _read_patterns(model: Model, ids: tuple[int, ...]) -> np.ndarray:
    """[layer, head, query, key]"""
    sites = {layer: site_name(layer, Kind.PATTERN) for layer in layers_with(model, Kind.HEADS)}
    (batch,) = runner.plan(model, [Tokens(ids, len(ids))])
    by_site = read_sites(model, batch, sites.values())
    n_heads = max(layer.heads for layer in model.layers)
    patterns = np.full((model.n_layers, n_heads, len(ids), len(ids)), np.nan, np.float32)
    for layer, site in sites.items():
        pattern = by_site.pop(site)[0, :, :, : len(ids)]  # [query, head, key]; one more key may be a sink
        by_head = to_numpy(check_finite(pattern).transpose(0, 1))
        patterns[layer, : len(by_head)] = by_head
    return patterns


def _score_heads(model: Model, seed: int) -> dict[str, np.ndarray]:
    """By kind of head, the [layer, head] mean attention to that kind's token, during the second of two equal runs."""
    length = _RUN_LENGTH
    if model.encoder.context:
        length = min(length, (model.encoder.context - 1) // 2)
    patterns = []
    for run in _draw_runs(model, length, seed):
        patterns.append(_read_patterns(model, (model.encoder.start_id, *run, *run)))
    mean_patterns = np.mean(patterns, axis=0)

    queries = np.arange(length + 1, 2 * length + 1)
    first_copies = queries - length
    keys = {"induction": first_copies + 1, "previous token": queries - 1, "duplicate token": first_copies}
    return {kind: mean_patterns[:, :, queries, keys[kind]].mean(2) for kind in HEAD_KINDS}


def _draw_runs(model: Model, length: int, seed: int) -> list[list[int]]:
    """Runs of distinct random tokens, none of them special."""
    n_tokens = min(len(model.tokenizer), model.encoder.vocabulary)
    weights = torch.ones(n_tokens, dtype=torch.float32)
    weights[[token for token in model.tokenizer.all_special_ids if token < n_tokens]] = 0
    generator = torch.Generator().manual_seed(seed % 2**63)
    return weights.expand(_SEQUENCES, -1).multinomial(length, generator=generator).tolist()
