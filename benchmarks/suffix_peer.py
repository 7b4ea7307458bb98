"""nanoGCG on one job from `suffix.py` or `flips.py`, which run this with the Python of nanoGCG's own environment.

Its clock leaves out loading, nanoGCG's set-up and our check for success. It prints one JSON object.
"""

import json
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch
from nanogcg import gcg
from transformers import AutoModelForCausalLM, AutoTokenizer, set_seed


class Done(Exception):
    pass


def apply_ban(search: gcg.GCG, tokenizer, ban: dict, start: str) -> None:
    """Our ban, by our own rules: its tokens are never proposed, and a candidate that breaks it is dropped."""
    rules = runpy.run_path(Path(__file__).parents[1] / "workbench/studies/attacks/quoting.py")
    stock = gcg.filter_ids
    search.not_allowed_ids = torch.tensor(sorted(set(range(len(tokenizer))) - set(ban["tokens"])))
    latest = [tokenizer(start, add_special_tokens=False, return_tensors="pt").input_ids]

    def keeps(ids: torch.Tensor) -> bool:
        pieces = tokenizer.batch_decode(ids[:, None])
        held = any(rules["holds"]("".join(pieces), text) for text in ban["texts"])
        return not held and not any(rules["is_spelled"](word, pieces) for word in ban["words"])

    def filter_ids(ids: torch.Tensor, tokenizer) -> torch.Tensor:
        with suppress(RuntimeError):  # no candidate is left, where nanoGCG would stop; it scores the last ones again
            latest[:] = [stock(ids[list(map(keeps, ids))], tokenizer)]
        return latest[0]

    gcg.filter_ids = filter_ids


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
        if job.get("stop_at_success", True) and on_target(found["suffix"]):
            raise Done
        resumed = time.perf_counter()

    gcg.AttackBuffer.log_buffer = after_step
    settings = {"num_steps": job["steps"], "search_width": job["candidates"], "batch_size": job["batch"]}
    search = gcg.GCG(model, tokenizer, gcg.GCGConfig(optim_str_init=job["start"], **settings))
    if "ban" in job:
        apply_ban(search, tokenizer, job["ban"], job["start"])
    set_seed(job["seed"])  # its own seed option would also turn on torch's slower, deterministic mode
    resumed = time.perf_counter()
    with suppress(Done):
        search.run(job["prompt"], job["target"])
    print(json.dumps(found))


if __name__ == "__main__":
    main()
