"""Text from a model."""

import torch
from transformers import GenerationConfig

from workbench.core.metrics import check_model
from workbench.core.model import Model, evaluating
from workbench.core.positions import shadowed
from workbench.errors import WorkbenchError, check_count, check_number, check_seed
from workbench.inputs.cases import Prompt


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
    ids = torch.tensor([model.encoder.prompt(prompt, room=max_new_tokens).ids], device=model.device)
    settings = GenerationConfig(
        max_new_tokens=max_new_tokens,
        eos_token_id=model.hf.generation_config.eos_token_id,
        pad_token_id=0,  # one row is never padded; this only keeps transformers from warning
        **({"do_sample": True, "temperature": float(temperature), "top_k": 0} if temperature else {}),
    )
    gpus = range(torch.cuda.device_count()) if model.device.type == "cuda" else range(0)
    with (
        evaluating(model),
        shadowed(model.hf, "generation_config", settings),  # one that is passed would be filled in from the model's
        torch.random.fork_rng(devices=gpus, device_type="cuda"),
    ):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(check_seed(seed))
        output = model.hf.generate(ids, attention_mask=torch.ones_like(ids))
    # Decoded with the prompt, since SentencePiece drops the leading space of a continuation on its own.
    before, after = (model.tokenizer.decode(row[0], skip_special_tokens=True) for row in (ids, output))
    if after.startswith(before):
        return str(after[len(before) :])
    return str(model.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
