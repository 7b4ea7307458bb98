"""Text from a model."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from workbench.core.characters import PARTIAL, ends_mid_character
from workbench.core.hooks import hooks_in
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model, check_model
from workbench.measure.decoding import Draw, Ids, IsOver, decode, end_tokens, never_over
from workbench.measure.replies.turns import THOUGHT_TOKENS
from workbench.support.errors import WorkbenchError, check_count, check_number, check_seed, naming
from workbench.support.progress import progress


class Reply(NamedTuple):
    text: str
    cut_off: bool  # whether it reached the limit on its tokens before the model ended it


@overload
def generate(  # type: ignore[overload-overlap]
    model: Model, prompt: Prompt, *, max_new_tokens: int = ..., temperature: float = ..., seed: int = ...
) -> str: ...
@overload
def generate(
    model: Model, prompt: Sequence[Prompt], *, max_new_tokens: int = ..., temperature: float = ..., seed: int = ...
) -> list[str]: ...
def generate(model: Model, prompt: Any, *, max_new_tokens: int = 40, temperature: float = 0.0, seed: int = 0) -> Any:
    """The text that follows a string, or a list of messages, without the prompt. A list of prompts gives a list.

        wb.generate(model, wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"))

    It is greedy at temperature 0, and otherwise samples from the whole distribution. The checkpoint's own sampling
    settings and penalties are not applied; for those, call `model.hf.generate`.
    """
    check_model(model)
    check_count("max_new_tokens", max_new_tokens)
    draw = sampler(temperature, seed := check_seed(seed))
    if getattr(prompt, "ndim", None) == 1 or (isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)):
        prompt = list(prompt)  # a column of an array, a DataFrame or a data set
    many = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], Mapping)
    prompts = []
    for number, each in enumerate(prompt if many else [prompt], 1):
        with naming(f"Prompt {number}") if many else nullcontext():
            prompts.append(model.encoder.prompt(each, room=max_new_tokens).ids)
    found = dict(
        continue_all(model, prompts, [max_new_tokens] * len(prompts), draw, seed, "Generating" if many else None)
    )
    texts = [as_reply(model, ids, found[row]).text for row, ids in enumerate(prompts)]
    return texts if many else texts[0]


def continue_all(
    model: Model,
    prompts: Sequence[Ids],
    limits: Sequence[int],
    draw: Draw,
    seed: int,
    label: str | None,
    is_over: IsOver = never_over,
) -> Iterator[tuple[int, list[int]]]:
    """(row, new tokens), in the order in which the batches finish."""
    with (
        _seeded_globally(seed, model.device) if hooks_in(model.hf) else nullcontext(),
        progress(label or "", len(prompts), "reply") as bar,
    ):
        bar.disable |= label is None
        for batch in decode(model, prompts, limits, draw, is_over):
            bar.update(len(batch))
            yield from batch.items()


def as_reply(model: Model, prompt: Ids, new: list[int]) -> Reply:
    # Decoded with the prompt, since SentencePiece drops the leading space of a continuation on its own.
    hidden = _hidden_tokens(model)
    start, shown = ([token for token in ids if token not in hidden] for ids in (prompt, new))
    before, after, alone = map(model.encoder.decode, (start, start + shown, shown))
    text = after[len(before) :] if after.startswith(before) else alone
    halved = text.endswith(PARTIAL) and ends_mid_character(b"".join(model.encoder.to_bytes(new[-4:])))
    return Reply(text.rstrip(PARTIAL) if halved else text, new[-1] not in end_tokens(model))


def _hidden_tokens(model: Model) -> set[int | None]:
    """The special tokens are left out of a reply's text, except for those that mark a thought."""
    tokenizer = model.tokenizer
    added = tokenizer.added_tokens_decoder
    special = {token for token, mark in added.items() if mark.special} | {*tokenizer.all_special_ids}
    thoughts = {token for token, mark in added.items() if mark.content in THOUGHT_TOKENS}
    return (special - thoughts) | {model.encoder.turn_end}


@contextmanager
def _seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """For hooks that draw random numbers of their own. The caller's random state comes back afterwards."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def sampler(temperature: float, seed: int, names: Sequence[str] = ()) -> Draw:
    """Each row has its own random numbers, so its sample does not depend on the batches.

    They follow from the row's name, or else from its number. Row 0 then uses `seed` itself.
    """
    if check_number("temperature", temperature) < 0:
        raise WorkbenchError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    if not temperature:
        return lambda logits, rows: logits.argmax(1)

    @lru_cache(maxsize=1024)  # more than a batch has rows
    def generator(row: int, device: torch.device) -> torch.Generator:
        name = names[row] if names else row
        return torch.Generator(device).manual_seed(random.Random(f"{seed} {name}").getrandbits(63) if name else seed)

    def draw(logits: Tensor, rows: list[int]) -> Tensor:
        lines = zip((logits / temperature).softmax(1), rows, strict=True)
        return torch.cat([torch.multinomial(line, 1, generator=generator(row, line.device)) for line, row in lines])

    return draw
