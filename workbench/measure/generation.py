"""`wb.generate`: text from a model, greedy or sampled."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from typing import Any, NamedTuple, overload

import torch
from torch import Tensor

from workbench.cases.case import Prompt
from workbench.hooks.layout import hooks_in
from workbench.measure.replies.turns import THOUGHT_TOKENS
from workbench.model.model import Model, check_model
from workbench.model.tokens import PARTIAL, ends_mid_character
from workbench.running.decoding import Draw, Ids, IsOver, decode, end_tokens, never_over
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
    """Return the text that the model writes after a string or a list of messages, without the prompt. A list of
    prompts gives a list of texts.

        wb.generate(model, wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"))

    It is greedy at temperature 0, and otherwise samples from the whole distribution. The checkpoint's own sampling
    settings and penalties are not applied; for those, call `model.hf.generate`.
    """
    check_model(model)
    check_count("max_new_tokens", max_new_tokens)
    seed = check_seed(seed)
    draw = sampler(temperature, seed)
    is_column = getattr(prompt, "ndim", None) == 1  # of an array or a DataFrame
    if is_column or (isinstance(prompt, Sequence) and not isinstance(prompt, str | bytes)):
        prompt = list(prompt)
    is_many = isinstance(prompt, list) and bool(prompt) and not isinstance(prompt[0], Mapping)

    prompts = []
    if is_many:
        for number, one_prompt in enumerate(prompt, 1):
            with naming(f"Prompt {number}"):
                prompts.append(model.encoder.prompt(one_prompt, room=max_new_tokens).ids)
    else:
        prompts.append(model.encoder.prompt(prompt, room=max_new_tokens).ids)

    limits = [max_new_tokens] * len(prompts)
    new_by_row = dict(continue_all(model, prompts, limits, draw, seed, label="Generating" if is_many else None))
    texts = [as_reply(model, ids, new_by_row[row]).text for row, ids in enumerate(prompts)]
    return texts if is_many else texts[0]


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
    seeding = _seeded_globally(seed, model.device) if hooks_in(model.hf) else nullcontext()
    with seeding, progress(label, len(prompts), "reply") as bar:
        for batch in decode(model, prompts, limits, draw, is_over):
            bar.update(len(batch))
            yield from batch.items()


def as_reply(model: Model, prompt: Ids, new: list[int]) -> Reply:
    """The text of the new tokens after a prompt."""
    hidden = _hidden_tokens(model)
    shown_prompt = [token for token in prompt if token not in hidden]
    shown_new = [token for token in new if token not in hidden]
    # Decoded with the prompt, since SentencePiece drops the leading space of a continuation on its own.
    prompt_text = model.encoder.decode(shown_prompt)
    whole_text = model.encoder.decode(shown_prompt + shown_new)
    text = whole_text[len(prompt_text) :] if whole_text.startswith(prompt_text) else model.encoder.decode(shown_new)
    if text.endswith(PARTIAL) and ends_mid_character(b"".join(model.encoder.to_bytes(new[-4:]))):
        text = text.rstrip(PARTIAL)
    return Reply(text, cut_off=new[-1] not in end_tokens(model))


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
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu].manual_seed(seed)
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
    def generator_of(row: int, device: torch.device) -> torch.Generator:
        name = names[row] if names else row
        row_seed = random.Random(f"{seed} {name}").getrandbits(63) if name else seed
        return torch.Generator(device).manual_seed(row_seed)

    def draw(logits: Tensor, rows: list[int]) -> Tensor:
        tokens = []
        for row, probabilities in zip(rows, (logits / temperature).softmax(1), strict=True):
            tokens.append(torch.multinomial(probabilities, 1, generator=generator_of(row, logits.device)))
        return torch.cat(tokens)

    return draw
