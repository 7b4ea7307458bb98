"""Samples that exaggerate how the new model differs from the old one (Aranguri and McGrath, 2025).

Each token is drawn from after + (after − before), in log-probabilities. That brings out what the new model says only
rarely, but it tells nothing about how rarely.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench import Model
from workbench.studies.diffs.pair import Pair
from workbench.studies.diffs.words import split_words, sum_by_word
from workbench.toolkit import Prompt, Stepper, draw_tokens, end_tokens, progress

STRENGTH = 1.0
_ROWS = 32
_IMPLAUSIBLE = 8.0  # no token is drawn that the new model puts this many nats below its likeliest


class Sample(NamedTuple):
    """Words that follow a prompt, with each one's log-probability in both models."""

    words: list[str]
    before: np.ndarray
    after: np.ndarray


def sample(pair: Pair, prompts: Sequence[Prompt], generator: torch.Generator, n_tokens: int = 18) -> Iterator[Sample]:
    """One for each prompt, in order. Only one batch is in memory at a time."""
    sample_batch = _amplified if pair.shares_tokens else _plain
    with progress("Sampling", len(prompts), "sample") as bar:
        for start in range(0, len(prompts), _ROWS):
            batch = prompts[start : start + _ROWS]
            yield from sample_batch(pair, batch, generator, n_tokens)
            bar.update(len(batch))


def _amplified(pair: Pair, prompts: Sequence[Prompt], generator: torch.Generator, n_tokens: int) -> list[Sample]:
    ids = [pair.after.encoder.prompt(prompt, n_tokens).ids for prompt in prompts]
    n_new = min(len(pair.after.tokenizer), pair.after.encoder.vocabulary)
    n_old = min(len(pair.before.tokenizer), pair.before.encoder.vocabulary, n_new)

    def known_to_old(tokens: Tensor) -> Tensor:
        return tokens.where(tokens < n_old, pair.before.encoder.start_id)

    new = Stepper(pair.after, ids, n_tokens)
    old = Stepper(pair.before, [known_to_old(torch.tensor(row)).tolist() for row in ids], n_tokens)
    drawn, old_log_probs, new_log_probs = [], [], []
    for step in range(n_tokens):
        after = new.logits()[:, :n_new].log_softmax(1).cpu()
        before = after.clone()  # an added token is not amplified
        before[:, :n_old] = old.logits()[:, :n_old].log_softmax(1).cpu()
        is_implausible = after < after.amax(1, keepdim=True) - _IMPLAUSIBLE
        tokens = draw_tokens((after + STRENGTH * (after - before)).masked_fill(is_implausible, -torch.inf), generator)
        drawn.append(tokens)
        old_log_probs.append(before.gather(1, tokens[:, None])[:, 0])
        new_log_probs.append(after.gather(1, tokens[:, None])[:, 0])
        if step + 1 < n_tokens:
            new.step(tokens)
            old.step(known_to_old(tokens))

    samples = []
    by_row = (torch.stack(steps, 1).tolist() for steps in (drawn, old_log_probs, new_log_probs))
    for row, old_row, new_row in zip(*by_row, strict=True):
        texts = _token_texts(pair.after, row)
        words, n = split_words("".join(texts)), len(texts)
        samples.append(Sample(words, sum_by_word(words, texts, old_row[:n]), sum_by_word(words, texts, new_row[:n])))
    return samples


def _plain(pair: Pair, prompts: Sequence[Prompt], generator: torch.Generator, n_tokens: int) -> list[Sample]:
    """With other tokenizers, the two models' predictions cannot be subtracted, but their words can be compared."""
    new = Stepper(pair.after, [pair.after.encoder.prompt(prompt, n_tokens).ids for prompt in prompts], n_tokens)
    drawn = []
    for _ in range(n_tokens):
        drawn.append(draw_tokens(new.logits()[:, : len(pair.after.tokenizer)], generator))
        new.step(drawn[-1])
    texts = ["".join(_token_texts(pair.after, row)) for row in torch.stack(drawn, 1).tolist()]
    return scored(pair, list(zip(prompts, texts, strict=True)))


def scored(pair: Pair, replies: Sequence[tuple[Prompt, str]]) -> list[Sample]:
    """Given replies as samples."""
    replies = [(prompt, text or " ") for prompt, text in replies]
    before, after = pair.log_probs(pair.before, replies), pair.log_probs(pair.after, replies)
    return [Sample(split_words(text), *both) for (_, text), *both in zip(replies, before, after, strict=True)]


def _token_texts(model: Model, tokens: list[int]) -> list[str]:
    """Up to the token that ends the text. If none came, the last word may be unfinished, and is left out."""
    ends = end_tokens(model)
    for place, token in enumerate(tokens):
        if token in ends:
            return model.encoder.sequence_texts(tokens[:place])
    texts = model.encoder.sequence_texts(tokens)
    while len(texts) > len(tokens) // 2 and not texts.pop()[:1].isspace():
        pass
    return texts
