"""Timing of the stock transformers models, as they would be deployed, without this library's optimisations."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from workbench.core.model import eval_mode
from workbench.loading.model import Model
from workbench.support.progress import progress

PROMPT, DECODED = 256, 16


def speeds(models: Sequence[Model], rounds: int) -> np.ndarray:
    """[round, model, (prefill, decode)] in tokens a second. The models take turns, so drift affects them alike."""
    length = min(PROMPT + DECODED, *(model.encoder.context or PROMPT + DECODED for model in models))
    decoded = min(DECODED, length // 2)
    found = np.empty((rounds + 1, len(models), 2))
    with progress("Timing", found[..., 0].size, "run") as bar:
        for number in range(rounds + 1):
            for index in np.roll(np.arange(len(models)), number).tolist():
                found[number, index] = _once(models[index], length - decoded, decoded)
                bar.update()
    return found[1:]  # the first round only warms up


@torch.no_grad()
def _once(model: Model, prompt: int, decoded: int) -> tuple[float, float]:
    ids = torch.arange(prompt + decoded, device=model.device)[None] % model.encoder.vocabulary

    def run(tokens: torch.Tensor, cache: Any) -> Any:
        output = model.hf(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1)
        output.logits.argmax().item()  # this waits for a GPU, as choosing a token would
        return output.past_key_values

    with eval_mode(model):
        start = time.perf_counter()
        cache = run(ids[:, :prompt], None)
        middle = time.perf_counter()
        for token in ids[:, prompt:].split(1, dim=1):
            cache = run(token, cache)
        return prompt / (middle - start), decoded / (time.perf_counter() - middle)
