"""Timing of the stock transformers models, as they would be deployed, without this library's optimisations."""

import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from workbench import Model
from workbench.studies.pruning.texts import fitting_context
from workbench.toolkit import progress, runner

PROMPT_TOKENS, DECODED_TOKENS = 256, 16


class Speeds(NamedTuple):
    """Tokens a second, [round, model]."""

    prefill: np.ndarray
    decode: np.ndarray

    def spread(self) -> float:
        """The mean relative deviation of a timing from its median over the rounds."""
        timings = np.concatenate([self.prefill, self.decode], axis=1)
        return float(abs(timings / np.median(timings, axis=0) - 1).mean())


def measure_speeds(models: Sequence[Model], rounds: int) -> Speeds:
    """The models take turns, and each round begins with another, so drift affects them alike."""
    length = min(fitting_context(model, PROMPT_TOKENS + DECODED_TOKENS) for model in models)
    n_decoded = min(DECODED_TOKENS, length // 2)
    prefill = np.empty((rounds + 1, len(models)))
    decode = np.empty_like(prefill)
    with progress("Timing", prefill.size, "run") as bar:
        for number in range(rounds + 1):
            for index in np.roll(np.arange(len(models)), number).tolist():
                prefill[number, index], decode[number, index] = _time(models[index], length - n_decoded, n_decoded)
                bar.update()
    return Speeds(prefill[1:], decode[1:])  # the first round only warms up


@torch.no_grad()
def _time(model: Model, n_prompt: int, n_decoded: int) -> tuple[float, float]:
    """The tokens a second of one prefill, and of the decoding steps after it."""
    ids = torch.arange(n_prompt + n_decoded, device=model.device)[None] % model.encoder.vocabulary

    def run(tokens: torch.Tensor, cache: Any) -> Any:
        output = model.hf(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        output.logits.argmax().item()  # this waits for a GPU, as choosing a token would
        return output.past_key_values

    with runner.eval_mode(model):
        start = time.perf_counter()
        cache = run(ids[:, :n_prompt], None)
        prefilled = time.perf_counter()
        for token in ids[:, n_prompt:].split(1, dim=1):
            cache = run(token, cache)
        end = time.perf_counter()
    return n_prompt / (prefilled - start), n_decoded / (end - prefilled)
