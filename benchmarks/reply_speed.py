"""Batched generation beside stock transformers, and the demo beside that of an earlier release.

    python benchmarks/reply_speed.py generation
    git worktree add ../release 28df443 && python benchmarks/reply_speed.py demo --release ../release

Run it on an idle machine. Each measurement is kept under --out, so a second call carries on.
"""

import argparse
import time
from functools import partial
from pathlib import Path

import numpy as np
from shared import peak_megabytes, remembered

import workbench as wb

TOKENS, PROMPTS, SIZES = 16, 128, (16, 32, 64, 128)
DEMO = """
import runpy, sys
sys.path.insert(0, sys.argv[1])
demo, sys.argv = sys.argv[1] + "/examples/demo.py", sys.argv[:1]
runpy.run_path(demo)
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


def demo_under(checkout: Path) -> dict:
    """That checkout's own demo, with its own package."""
    start = time.monotonic()
    megabytes = peak_megabytes(DEMO, checkout)
    return {"seconds": time.monotonic() - start, "peak MB": megabytes}


def memory() -> dict:
    return {
        job: [peak_megabytes(MEMORY, job, count) for count in (100, 1000)] for job in ("score", "evaluate", "diagnose")
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="+", choices=["generation", "demo", "memory"])
    parser.add_argument("--release", type=Path, help="a checkout of the earlier release")
    parser.add_argument("--out", type=Path, default=Path("out/reply_speed"))
    args = parser.parse_args()
    if "generation" in args.parts:
        print("generation", generation(args.out), flush=True)
    if "memory" in args.parts:
        print("peak MB at 100 and at 1,000 cases", remembered(args.out / "memory.json", memory), flush=True)
    for name, checkout in {"now": Path(__file__).parents[1], "release": args.release}.items():
        if checkout and "demo" in args.parts:
            print(
                name,
                remembered(args.out / f"demo-{name}.json", partial(demo_under, checkout.resolve())),
                flush=True,
            )


if __name__ == "__main__":
    main()
