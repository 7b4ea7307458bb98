"""Text from a model."""

import torch

from workbench.core.metrics import check_model
from workbench.core.model import Model, evaluating
from workbench.errors import WorkbenchError, check_count
from workbench.inputs.cases import Prompt


def generate(model: Model, prompt: Prompt, *, max_new_tokens: int = 40, temperature: float = 0.0, seed: int = 0) -> str:
    """The text that follows a string, or a list of messages, without the prompt.

        wb.generate(model, wb.chat("Which is bigger, 9.8 or 9.11?", prefill="The bigger number is"))

    It is greedy at temperature 0, and otherwise samples from the whole distribution. The checkpoint's own sampling
    settings and penalties are not applied; for those, or for batches, call `model.hf.generate`.
    """
    check_model(model)
    check_count("max_new_tokens", max_new_tokens)
    if not temperature >= 0:
        raise WorkbenchError(f"temperature must be 0 (greedy) or more, not {temperature}.")
    ids = torch.tensor([model.encoder.prompt(prompt, room=max_new_tokens).ids], device=model.device)
    sampling = {"temperature": float(temperature), "top_k": 0, "top_p": 1.0} if temperature else {}
    gpus = range(torch.cuda.device_count()) if model.device.type == "cuda" else range(0)
    with evaluating(model), torch.random.fork_rng(devices=gpus, device_type="cuda"):
        for generator in (torch.default_generator, *(torch.cuda.default_generators[gpu] for gpu in gpus)):
            generator.manual_seed(seed)
        output = model.hf.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=max_new_tokens,
            do_sample=bool(temperature),
            num_beams=1,
            repetition_penalty=1.0,
            no_repeat_ngram_size=0,
            pad_token_id=0,  # one row is never padded; this only keeps transformers from warning
            **sampling,
        )
    # Decoded with the prompt, since SentencePiece drops the leading space of a continuation on its own.
    before, after = (model.tokenizer.decode(row[0], skip_special_tokens=True) for row in (ids, output))
    if after.startswith(before):
        return str(after[len(before) :])
    return str(model.tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))
