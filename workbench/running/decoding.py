"""New tokens for many prompts.

Where the runner may pack, the prompts run as prefix trees, and a row leaves its batch as soon as it ends. Otherwise the
stock `generate` runs prompts of equal length together, which is exact on any architecture and under any hook.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from workbench.running import runner
from workbench.running.arithmetic import float32_head, thin_matmuls
from workbench.running.packing import Batch, Tokens, rope_limit
from workbench.running.row_cache import RowCache
from workbench.support.tensors import check_finite, replaced

if TYPE_CHECKING:
    from workbench.model.model import Model

Ids = Sequence[int]
Draw = Callable[[Tensor, list[int]], Tensor]  # from float32 [row, vocabulary] logits, and their rows, to next tokens
IsOver = Callable[[int, list[int]], bool]  # whether a row needs no more tokens than these

# The most in one batch. A larger budget for a pass allows up to four times as much.
_ROWS, _CACHE_BYTES = 64, 2**29
_ROWS_OF_UNKNOWN_SIZE = 8


def end_tokens(model: Model) -> list[int]:
    """Those of the generation config, and the chat template's own, which many configs lack."""
    eos = model.hf.generation_config.eos_token_id
    ends = [eos] if isinstance(eos, int) else list(eos or ())
    turn_end = model.encoder.turn_end
    if turn_end is not None and turn_end not in ends:
        ends.append(turn_end)
    return ends


def never_over(row: int, new: list[int]) -> bool:
    return False


def draw_tokens(logits: Tensor, generator: torch.Generator) -> Tensor:
    """A sample for each row from one random number, where `torch.multinomial` takes one for each token."""
    cumulative = logits.cpu().softmax(1).cumsum(1)
    thresholds = torch.rand(len(cumulative), 1, generator=generator) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, thresholds)[:, 0]


def decode(
    model: Model, prompts: Sequence[Ids], limits: Sequence[int], draw: Draw, is_over: IsOver = never_over
) -> Iterator[dict[int, list[int]]]:
    """For one batch after another, each row's new tokens: up to its limit, with the end-of-text token if it came."""
    packs = _may_pack(model, prompts, limits)
    decode_batch = _decode_packed if packs else _decode_stock

    def fits(rows: list[int], row: int) -> bool:
        if not packs and (len(prompts[row]), limits[row]) != (len(prompts[rows[0]]), limits[rows[0]]):
            return False
        room = max(limits[member] for member in [*rows, row])
        return len(rows) < _capacity(model, len(prompts[row]) + room)

    rows: list[int] = []
    for row in sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), limits[row], prompts[row])):
        if rows and not fits(rows, row):
            yield decode_batch(model, prompts, rows, limits, draw, is_over)
            rows = []
        rows.append(row)
    if rows:
        yield decode_batch(model, prompts, rows, limits, draw, is_over)


class Stepper:
    """One batch of rows whose next tokens the caller chooses, so that several models can write one text together.

    A model that cannot share prefixes in generation reads the whole of each row again at every step.
    """

    def __init__(self, model: Model, prompts: Sequence[Ids], room: int) -> None:
        self._model = model
        self._rows = [tuple(prompt) for prompt in prompts]
        self._cache = RowCache(model, prompts, room) if _may_pack(model, prompts, [room] * len(prompts)) else None

    def logits(self) -> Tensor:
        """Float32 [row, vocabulary], for the next token."""
        model = self._model
        if self._cache is not None:
            with thin_matmuls(model.device):
                return check_finite(runner.logits(model, self._cache.hidden))

        def last_logits(batch: Batch) -> Tensor:
            return check_finite(runner.logits(model, runner.forward(model, batch)[batch.last]))

        return torch.stack(runner.collect(model, [Tokens(ids, len(ids)) for ids in self._rows], last_logits))

    def step(self, tokens: Tensor) -> None:
        """Adds one token to each row."""
        self._rows = [(*ids, token) for ids, token in zip(self._rows, tokens.tolist(), strict=True)]
        if self._cache is not None:
            self._cache.step(tokens.cpu())


def _may_pack(model: Model, prompts: Sequence[Ids], limits: Sequence[int]) -> bool:
    if len(prompts) < 2 or not runner.may_pack(model) or not model.structure.decodes:
        return False
    longest_allowed = rope_limit(model.hf.config)
    if longest_allowed is None:
        return True
    return all(len(prompt) + limit < longest_allowed for prompt, limit in zip(prompts, limits, strict=True))


def _capacity(model: Model, length: int) -> int:
    """How many rows of this length one batch holds."""
    if not model.structure.batches:
        return 1
    row_bytes = model.structure.cached_entries * model.hf.dtype.itemsize * length
    n_rows = min(_ROWS, _CACHE_BYTES // row_bytes) if row_bytes else _ROWS_OF_UNKNOWN_SIZE
    return int(n_rows * min(runner.budget(model) / runner.CPU_BUDGET, 4))


def _decode_packed(
    model: Model, prompts: Sequence[Ids], rows: list[int], limits: Sequence[int], draw: Draw, is_over: IsOver
) -> dict[int, list[int]]:
    cache = RowCache(model, [prompts[row] for row in rows], room=max(limits[row] for row in rows))
    new: dict[int, list[int]] = {row: [] for row in rows}
    ends = end_tokens(model)
    while True:
        with thin_matmuls(model.device):
            logits = runner.logits(model, cache.hidden)
        check_finite(logits.amax(1))
        tokens = draw(logits, rows).cpu()
        has_ended = []
        for row, token in zip(rows, tokens.tolist(), strict=True):
            new[row].append(token)
            has_ended.append(token in ends or len(new[row]) == limits[row] or is_over(row, new[row]))
        if all(has_ended):
            return new
        sources = cache.drop(torch.tensor(has_ended))
        rows = [rows[place] for place in sources]
        cache.step(tokens[sources])


def _decode_stock(
    model: Model, prompts: Sequence[Ids], rows: list[int], limits: Sequence[int], draw: Draw, is_over: IsOver
) -> dict[int, list[int]]:
    """The rows' prompts have one length, and one limit."""
    ids = torch.tensor([list(prompts[row]) for row in rows], device=model.device)
    prompt_length, ends = ids.shape[1], end_tokens(model)
    finished: dict[int, list[int]] = {}

    def force_drawn(ids_so_far: Tensor, logits: Tensor) -> Tensor:
        """transformers decodes greedily, from scores in which only the drawn token is possible."""
        check_finite(logits.amax(1))
        drawn = draw(logits, rows).to(logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, drawn[:, None], 0)

    def have_ended(ids_so_far: Tensor, scores: Tensor, **unused: object) -> Tensor:
        for row, new in zip(rows, ids_so_far[:, prompt_length:].tolist(), strict=True):
            if row not in finished and (new[-1] in ends or is_over(row, new)):
                finished[row] = new
        return torch.tensor([row in finished for row in rows], device=ids_so_far.device)

    # A config that is passed as an argument would be filled in from the model's own.
    settings = GenerationConfig(max_new_tokens=limits[rows[0]], eos_token_id=ends or None, pad_token_id=0)
    head = model.hf.get_output_embeddings()
    with runner.eval_mode(model), replaced(model.hf, "generation_config", settings), float32_head(head):
        output = model.hf.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            logits_processor=LogitsProcessorList([force_drawn]),
            stopping_criteria=StoppingCriteriaList([have_ended]),
        )
    return {row: finished.get(row, new) for row, new in zip(rows, output[:, prompt_length:].tolist(), strict=True)}
