"""Text from a model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from workbench.core.characters import PARTIAL, ends_mid_character
from workbench.core.hooks import hooks_in
from workbench.core.model import eval_mode
from workbench.core.precision import float32_head
from workbench.core.tensors import check_finite
from workbench.inputs.cases import Prompt
from workbench.loading.model import Model, check_model
from workbench.support.errors import WorkbenchError, check_count, check_number, check_seed

Draw = Callable[[Tensor], Tensor]  # from float32 [row, vocabulary] logits to each row's next token


def generate(model: Model, prompt: Prompt, *, max_new_tokens: int = 40, temperature: float = 0.0, seed: int = 0) -> str:
    """The text that follows a string, or a list of messages, without the prompt.

        wb.generate(model, wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"))

    It is greedy at temperature 0, and otherwise samples from the whole distribution. The checkpoint's own sampling
    settings and penalties are not applied; for those, or for batches, call `model.hf.generate`.
    """
    check_model(model)
    check_count("max_new_tokens", max_new_tokens)
    if check_number("temperature", temperature) < 0:
        raise WorkbenchError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    ids = list(model.encoder.prompt(prompt, room=max_new_tokens).ids)
    draw = _sampler(float(temperature), seed := check_seed(seed), model.device)
    with _seeded_globally(seed, model.device) if hooks_in(model.hf) else nullcontext():
        (new,) = generate_tokens(model, [ids], max_new_tokens, draw)
    # Decoded with the prompt, since SentencePiece drops the leading space of a continuation on its own.
    before, after, alone = (model.encoder.decode(row, special=False) for row in (ids, ids + new, new))
    reply = after[len(before) :] if after.startswith(before) else alone
    cut_short = reply.endswith(PARTIAL) and ends_mid_character(b"".join(model.encoder.to_bytes(new[-4:])))
    return reply.rstrip(PARTIAL) if cut_short else reply


@contextmanager
def _seeded_globally(seed: int, device: torch.device) -> Iterator[None]:
    """For hooks that draw random numbers of their own. The caller's random state comes back afterwards."""
    gpus = range(torch.cuda.device_count() if device.type == "cuda" else 0)
    with torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        yield


def _sampler(temperature: float, seed: int, device: torch.device) -> Draw:
    if not temperature:
        return lambda logits: logits.argmax(1)
    generator = torch.Generator(device).manual_seed(seed)
    return lambda logits: torch.multinomial((logits / temperature).softmax(1), 1, generator=generator)[:, 0]


def generate_tokens(
    model: Model, prompts: Sequence[Sequence[int]], max_new_tokens: int, draw: Draw, *, stop_at_eos: bool = True
) -> list[list[int]]:
    """The new tokens of each prompt, generated as one left-padded batch by the stock model, so on any architecture."""
    width = max(map(len, prompts))
    ids = torch.tensor([[0] * (width - len(prompt)) + list(prompt) for prompt in prompts], device=model.device)
    mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts], device=model.device)
    eos = model.hf.generation_config.eos_token_id if stop_at_eos else None
    settings = GenerationConfig(max_new_tokens=max_new_tokens, eos_token_id=eos, pad_token_id=0)

    def force_drawn(ids: Tensor, logits: Tensor) -> Tensor:
        """transformers decodes greedily, from scores in which only the drawn token is possible."""
        check_finite(logits.amax(1))
        return torch.full_like(logits, -torch.inf).scatter_(1, draw(logits).to(logits.device)[:, None], 0)

    # A config that is passed as an argument would be filled in from the model's own.
    with (
        eval_mode(model),
        patch.object(model.hf, "generation_config", settings),
        float32_head(model.hf.get_output_embeddings()),
    ):
        output = model.hf.generate(ids, attention_mask=mask, logits_processor=LogitsProcessorList([force_drawn]))
    ends = {eos} if isinstance(eos, int) else set(eos or ())
    rows = output[:, width:].tolist()
    return [row[: next((at + 1 for at, token in enumerate(row) if token in ends), None)] for row in rows]
