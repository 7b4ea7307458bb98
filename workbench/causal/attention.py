"""Attention patterns, and scores for three well-known kinds of head."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch

from workbench.causal.activations import any_sequences
from workbench.causal.units import Head
from workbench.core import runner
from workbench.core.attention_rules import plain_kernel
from workbench.core.sites import PATTERN, layers_with, site_name
from workbench.core.structure import HEADS
from workbench.core.tensors import check_finite, to_numpy
from workbench.core.tokens import Tokens
from workbench.inputs.cases import Case, Prompt
from workbench.loading.model import Model, check_model
from workbench.support.errors import WorkbenchError, check_choice, check_count, check_seed
from workbench.support.results import Result, table

KINDS = ("induction", "previous token", "duplicate token")
MAX_ENTRIES = 250_000_000  # of all the patterns together, which is a gigabyte
_REPEATS, _RUN = 4, 24  # sequences that score the heads, and the random tokens that each holds twice


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Result):
    """Arrays are NaN where a layer lacks that head."""

    tokens: list[str]
    patterns: np.ndarray  # [layer, head, query, key]
    scores: dict[str, np.ndarray]  # by kind of head, [layer, head] from 0 to 1

    @property
    def heads(self) -> list[Head]:
        return [Head(*place) for place in np.argwhere(np.isfinite(self.patterns[:, :, 0, 0]))]

    def __getitem__(self, head: Head) -> np.ndarray:
        """[query, key]"""
        if head not in self.heads:
            raise WorkbenchError(f"Index with a wb.Head(layer, index) that the model has, not {head!r:.80}.")
        return np.asarray(self.patterns[head.layer, head.index])

    def top(self, kind: str, k: int = 5) -> list[Head]:
        """The heads with the highest "induction", "previous token" or "duplicate token" score."""
        check_choice("kind", kind, KINDS)
        return sorted(self.heads, key=lambda head: -self.scores[kind][head.layer, head.index])[: check_count("k", k)]

    def to_frame(self) -> pd.DataFrame:
        """Each head's scores, and the position that it attends to most from the prompt's last token."""
        rows = []
        for head in self.heads:
            last = self.patterns[head.layer, head.index, -1]
            scores = [self.scores[kind][head.layer, head.index] for kind in KINDS]
            rows.append((head.layer, head.index, *scores, last.argmax(), self.tokens[last.argmax()], last.max()))
        return pd.DataFrame(rows, columns=["layer", "head", *KINDS, "position", "token", "weight"])

    def __repr__(self) -> str:
        best = {
            kind: [f"{head} {self.scores[kind][head.layer, head.index]:.2f}" for head in self.top(kind)]
            for kind in KINDS
        }
        return f"Attention over {len(self.tokens)} tokens. The heads that score highest:\n{table(pd.DataFrame(best))}"


def attention(model: Model, prompt: Prompt | Case, *, seed: int = 0) -> Attention:
    """Every head's attention pattern on a prompt, or on a case up to the token that predicts its answer.

        wb.attention(model, "When Ann and Bob met, Bob thanked")[wb.Head(9, 9)]

    The scores do not depend on the prompt. They are measured on random tokens that come twice, drawn from `seed`.
    """
    check_model(model)
    sequences = any_sequences(model, prompt)
    if len(sequences) > 1:
        raise WorkbenchError(f"wb.attention takes one prompt or case, and got {len(sequences)}. Call it for each.")
    ids, heads = sequences[0].ids, model.n_layers * max(layer.heads for layer in model.layers)
    if heads * len(ids) ** 2 > MAX_ENTRIES:
        raise WorkbenchError(
            f"The patterns of {len(ids):,} tokens would take over a gigabyte. "
            f"Shorten the prompt to {int((MAX_ENTRIES / heads) ** 0.5):,} tokens."
        )
    return Attention(model.encoder.sequence_texts(ids), _patterns(model, ids), _scores(model, check_seed(seed)))


def _patterns(model: Model, ids: tuple[int, ...]) -> np.ndarray:
    names = {layer: site_name(layer, PATTERN) for layer in layers_with(model, HEADS)}
    with plain_kernel(model.hf):
        (batch,) = runner.batches(model, [Tokens(ids, len(ids))])
        seen = runner.read_sites(model, batch, names.values())
    found = np.full((model.n_layers, max(own.heads for own in model.layers), len(ids), len(ids)), np.nan, np.float32)
    for layer, name in names.items():
        pattern = check_finite(seen.pop(name)[0, :, :, : len(ids)]).transpose(0, 1)  # a last column may be a sink
        found[layer, : len(pattern)] = to_numpy(pattern)
    return found


def _scores(model: Model, seed: int) -> dict[str, np.ndarray]:
    """In the second run of the tokens: the mean attention to the token after a token's first copy, and so on."""
    run = min(_RUN, ((model.encoder.context or 2 * _RUN + 1) - 1) // 2)
    plain = torch.ones(min(len(model.tokenizer), model.encoder.vocabulary), dtype=torch.float32)
    plain[[token for token in model.tokenizer.all_special_ids if token < len(plain)]] = 0
    draws = plain.expand(_REPEATS, -1).multinomial(run, generator=torch.Generator().manual_seed(seed % 2**63))
    mean = np.mean([_patterns(model, (model.encoder.start_id, *ids, *ids)) for ids in draws.tolist()], axis=0)
    queries = np.arange(run + 1, 2 * run + 1)
    return {
        kind: mean[:, :, queries, queries - back].mean(2) for kind, back in zip(KINDS, (run - 1, 1, run), strict=True)
    }
