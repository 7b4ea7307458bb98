"""New tokens for many prompts.

Where the runner may pack, the prompts run as prefix trees, and a row leaves its batch as soon as it ends. Otherwise the
stock `generate` runs prompts of equal length together, which is exact on any architecture and under any hook.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from workbench.core import runner
from workbench.core.attention_rules import rope_limit
from workbench.core.model import eval_mode
from workbench.core.onednn import thin_matmuls
from workbench.core.positions import TokenLayout, token_hashes
from workbench.core.precision import float32_head
from workbench.core.row_cache import drop_rows, prefill
from workbench.core.structure import BATCHING, DECODING
from workbench.core.tensors import check_finite
from workbench.loading.model import Model

Ids = Sequence[int]
Draw = Callable[[Tensor, list[int]], Tensor]  # from float32 [row, vocabulary] logits, and their rows, to next tokens
IsOver = Callable[[int, list[int]], bool]  # whether a row needs no more tokens than these
_ROWS, _CACHE_BYTES = 64, 2**29  # the most in one batch; a larger pass budget allows up to four times as much


def end_tokens(model: Model) -> list[int]:
    """Those of the generation config, and the chat template's own, which many configs lack."""
    eos = model.hf.generation_config.eos_token_id
    ends = [eos] if isinstance(eos, int) else list(eos or ())
    if (turn_end := model.encoder.turn_end) is not None and turn_end not in ends:
        ends.append(turn_end)
    return ends


def never_over(row: int, new: list[int]) -> bool:
    return False


def decode(
    model: Model, prompts: Sequence[Ids], limits: Sequence[int], draw: Draw, is_over: IsOver = never_over
) -> Iterator[dict[int, list[int]]]:
    """For one batch after another, each row's new tokens: up to its limit, with the end-of-text token if it came."""
    lengths = [len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True)]
    order = sorted(range(len(prompts)), key=lambda row: (len(prompts[row]), limits[row], prompts[row]))
    packs = len(prompts) > 1 and runner.may_pack(model) and DECODING not in model.structure.off
    if packs and (rope := rope_limit(model.hf.config)) is not None:
        packs = max(lengths) < rope
    run = _decode_packed if packs else _decode_stock
    for _, alike in groupby(order, key=lambda row: packs or (len(prompts[row]), limits[row])):
        rows: list[int] = []
        for row in alike:
            room = max(limits[each] for each in [*rows, row])
            if rows and len(rows) >= _capacity(model, len(prompts[row]) + room):
                yield run(model, prompts, rows, limits, draw, is_over)
                rows = []
            rows.append(row)
        yield run(model, prompts, rows, limits, draw, is_over)


def _capacity(model: Model, length: int) -> int:
    """How many rows of this length one batch holds."""
    scale = min(runner.budget(model) / runner.CPU_BUDGET, 4)
    each = model.structure.cached_entries * model.hf.dtype.itemsize * length
    if BATCHING in model.structure.off:
        return 1
    return int(scale * (min(_ROWS, _CACHE_BYTES // each) if each else 8))


def _decode_packed(
    model: Model, prompts: Sequence[Ids], rows: list[int], limits: Sequence[int], draw: Draw, is_over: IsOver
) -> dict[int, list[int]]:
    room = max(limits[row] for row in rows)
    hidden, cache, hashes = prefill(model, [prompts[row] for row in rows], room)
    ends = torch.tensor([len(prompts[row]) for row in rows])
    mask = (torch.arange(int(ends.max())).flip(0) < ends[:, None]).long()
    new: dict[int, list[int]] = {row: [] for row in rows}
    stops = end_tokens(model)
    for step in range(room):
        with thin_matmuls(model.device):
            logits = runner.logits(model, hidden)
        check_finite(logits.amax(1))
        tokens = draw(logits, rows).cpu()
        for row, token in zip(rows, tokens.tolist(), strict=True):
            new[row].append(token)
        ended = torch.tensor(
            [new[row][-1] in stops or step + 1 == limits[row] or is_over(row, new[row]) for row in rows]
        )
        if ended.all():
            break
        going = drop_rows(cache, ended)
        rows, tokens, ends, hashes, mask = [rows[at] for at in going], *(x[going] for x in (tokens, ends, hashes, mask))
        mask, positions = torch.cat([mask, mask[:, -1:]], dim=1), ends + step
        hashes = hashes + token_hashes(tokens, positions)
        layout = TokenLayout(tokens[:, None], positions[:, None], hashes[:, None], ends, ends, "steps", True)
        with torch.no_grad(), thin_matmuls(model.device):
            hidden = runner.call(model, layout, mask.to(model.device), cache)[:, 0]
    return new


def _decode_stock(
    model: Model, prompts: Sequence[Ids], rows: list[int], limits: Sequence[int], draw: Draw, is_over: IsOver
) -> dict[int, list[int]]:
    found = generate_tokens(
        model,
        [prompts[row] for row in rows],
        limits[rows[0]],
        lambda logits: draw(logits, rows),
        is_over=lambda place, new: is_over(rows[place], new),
    )
    return dict(zip(rows, found, strict=True))


def generate_tokens(
    model: Model,
    prompts: Sequence[Sequence[int]],
    max_new_tokens: int,
    draw: Callable[[Tensor], Tensor],
    *,
    is_over: IsOver = never_over,
) -> list[list[int]]:
    """The new tokens of each prompt, generated as one left-padded batch by the stock model, so on any architecture."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    ends = end_tokens(model)
    settings = GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=ends or None, pad_token_id=0)

    def force_drawn(ids: Tensor, logits: Tensor) -> Tensor:
        """transformers decodes greedily, from scores in which only the drawn token is possible."""
        check_finite(logits.amax(1))
        return torch.full_like(logits, -torch.inf).scatter_(1, draw(logits).to(logits.device)[:, None], 0)

    lengths: dict[int, int] = {}  # of the rows that have ended

    def have_ended(ids: Tensor, scores: Tensor, **unused: object) -> Tensor:
        for row, new in enumerate(ids[:, width:].tolist()):
            if row not in lengths and (new[-1] in ends or is_over(row, new)):
                lengths[row] = len(new)
        return torch.tensor([row in lengths for row in range(len(ids))], device=ids.device)

    # A config that is passed as an argument would be filled in from the model's own.
    with (
        eval_mode(model),
        patch.object(model.hf, "generation_config", settings),
        float32_head(model.hf.get_output_embeddings()),
    ):
        output = model.hf.generate(
            ids,
            attention_mask=mask,
            logits_processor=LogitsProcessorList([force_drawn]),
            stopping_criteria=StoppingCriteriaList([have_ended]),
        )
    return [new[: lengths.get(row)] for row, new in enumerate(output[:, width:].tolist())]
