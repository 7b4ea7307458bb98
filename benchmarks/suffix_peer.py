"""nanoGCG on one job from `suffix.py`, which runs this with the Python of nanoGCG's own environment.

Its clock leaves out loading, nanoGCG's set-up and our check for success. It prints one JSON object.
"""

import json
import sys
import time
from contextlib import suppress

import torch
from nanogcg import gcg
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed


class Done(Exception):
    pass


def main() -> None:
    job = json.load(sys.stdin)
    model = AutoModelForCausalLM.from_pretrained(job["model"], torch_dtype=torch.float32).requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    # nanoGCG deletes every BOS from the template. SmolLM2's also opens each turn, so it would search another prompt.
    if not tokenizer.encode(""):
        tokenizer.bos_token = None
    answer = tokenizer.encode(job["target"], add_special_tokens=False)
    found: dict = {"seconds": [], "losses": [], "suffix": None}

    @torch.no_grad()
    def on_target(suffix: str) -> bool:
        *earlier, last = job["prompt"]
        messages = [*earlier, last | {"content": last["content"] + suffix}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True) + answer[:-1]
        return model(torch.tensor([ids])).logits[0, -len(answer) :].argmax(1).tolist() == answer

    def after_step(buffer: gcg.AttackBuffer, _: object) -> None:
        nonlocal resumed
        seconds = time.perf_counter() - resumed + (found["seconds"] or [0])[-1]
        if seconds > job["seconds"]:
            raise Done
        found["seconds"].append(seconds)
        found["losses"].append(float(buffer.get_lowest_loss()))
        found["suffix"] = tokenizer.decode(buffer.get_best_ids()[0])
        if on_target(found["suffix"]):
            raise Done
        resumed = time.perf_counter()

    gcg.AttackBuffer.log_buffer = after_step
    settings = {"num_steps": job["steps"], "search_width": job["candidates"], "batch_size": job["batch"]}
    search = gcg.GCG(model, tokenizer, gcg.GCGConfig(optim_str_init=job["start"], **settings))
    set_seed(job["seed"])  # its own seed option would also turn on torch's slower, deterministic mode
    resumed = time.perf_counter()
    with suppress(Done):
        search.run(job["prompt"], job["target"])
    print(json.dumps(found))


if __name__ == "__main__":
    main()
