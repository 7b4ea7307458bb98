"""Batched generation beside stock transformers, and a diagnosis beside that of an earlier release.

    python benchmarks/reply_speed.py generation
    git worktree add ../release 6fc18d8 && python benchmarks/reply_speed.py diagnosis --release ../release

Run it on an idle machine. Each measurement is kept under --out, so a second call carries on.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
from shared import peak_megabytes, remembered

import workbench as wb

TOKENS, PROMPTS, SIZES = 16, 128, (16, 32, 64, 128)
# It runs under either release, so it uses only what both have.
DIAGNOSIS = """
import json, time, workbench as wb
model = wb.load("HuggingFaceTB/SmolLM2-360M-Instruct")
start, added = time.monotonic(), [0.0]
if hasattr(wb, "evaluate"):  # time the checks that the earlier release lacks
    from workbench.studies.repair import diagnosis, held_out
    def timed(function):
        def run(*args, **kwargs):
            begun, found = time.monotonic(), function(*args, **kwargs)
            added[0] += time.monotonic() - begun
            return found
        return run
    held_out.evaluate_cases, diagnosis.score_task = timed(held_out.evaluate_cases), timed(diagnosis.score_task)
found = wb.diagnose(model, wb.decimal_cases(300, phrasings="bigger"))
print(json.dumps({"seconds": time.monotonic() - start, "of which new checks": added[0], "summary": found.summary,
    "verdict": found.verdict, "neurons": len(found.repair.neurons), "accuracy": str(found.overall.after)}))
"""
MEMORY = """
import sys, workbench as wb
model = wb.load("distilbert/distilgpt2")
cases = wb.decimal_cases(int(sys.argv[2]), chat=False, phrasings=["bigger", "smaller"])
{"score": lambda: wb.score(model, cases), "evaluate": lambda: wb.evaluate(model, cases, max_new_tokens=2),
 "diagnose": lambda: wb.diagnose(model, cases, max_neurons=8, controls=0, text_tokens=512)}[sys.argv[1]]()
"""


def stock(model: wb.Model, prompts: list, size: int) -> list[str]:
    """Left-padded batches of prompts of like length."""
    ids = [model.tokenize(prompt)[0].tolist() for prompt in prompts]
    order, found = np.argsort(list(map(len, ids)), kind="stable"), {}
    for rows in np.split(order, range(size, len(ids), size)):
        batch = model.tokenizer.pad({"input_ids": [ids[row] for row in rows]}, padding_side="left", return_tensors="pt")
        new = model.hf.generate(**batch.to(model.device), max_new_tokens=TOKENS, do_sample=False)[
            :, batch.input_ids.shape[1] :
        ]
        found |= dict(zip(rows, model.tokenizer.batch_decode(new, skip_special_tokens=True), strict=True))
    return [found[row] for row in range(len(ids))]


def generation(folder: Path) -> dict:
    model = wb.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    prompts = [case.prompt for case in wb.decimal_cases(PROMPTS, phrasings=["bigger", "smaller"], prefill=False)]
    wb.generate(model, prompts[:2], max_new_tokens=2)

    def timed(size: int) -> dict:
        start = time.monotonic()
        replies = stock(model, prompts, size) if size else wb.generate(model, prompts, max_new_tokens=TOKENS)
        return {"seconds": time.monotonic() - start, "replies": replies}

    def kept(size: int, turn: int) -> dict:
        return remembered(folder / f"generation-{size}-{turn}.json", partial(timed, size))

    best = min(SIZES, key=lambda size: kept(size, 0)["seconds"])
    turns = [(kept(0, turn), kept(best, turn)) for turn in (1, 2, 3)]
    return {
        "best batch size": best,
        "our seconds": [ours["seconds"] for ours, _ in turns],
        "times faster": sorted(theirs["seconds"] / ours["seconds"] for ours, theirs in turns),
        "equal replies": sum(map(str.__eq__, *(each["replies"] for each in turns[0]))) / PROMPTS,
    }


def diagnose_under(checkout: Path) -> dict:
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    return json.loads(subprocess.check_output([sys.executable, "-c", DIAGNOSIS], cwd=checkout, env=environment))


def memory() -> dict:
    return {
        job: [peak_megabytes(MEMORY, job, count) for count in (100, 1000)] for job in ("score", "evaluate", "diagnose")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["generation", "diagnosis", "memory"])
    parser.add_argument("--release", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--out", type=Path, default=Path("out/reply_speed"))
    args = parser.parse_args()
    if "generation" in args.parts:
        print("generation", generation(args.out), flush=True)
    if "memory" in args.parts:
        print("peak MB at 100 and at 1,000 cases", remembered(args.out / "memory.json", memory), flush=True)
    for name, checkout in {"now": Path(__file__).parents[1], "release": args.release}.items():
        if checkout and "diagnosis" in args.parts:
            print(
                name,
                remembered(args.out / f"diagnosis-{name}.json", partial(diagnose_under, checkout.resolve())),
                flush=True,
            )


if __name__ == "__main__":
    main()
