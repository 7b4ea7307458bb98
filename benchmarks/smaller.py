"""One repair for "Which is bigger?" and "Which is smaller?", its rivals, and phrasings that it never saw.

    python benchmarks/smaller.py --text wikitext.txt

The search settings were chosen on cases of seed 100. The result is kept under --out.
"""

import argparse
import json
import time
from functools import partial
from pathlib import Path

import numpy as np
from shared import ZEROING, remembered

import workbench as wb

UNTRAINED = ("offset", "instruction", "examples")
INSTRUCTION = "Compare the digits after the decimal point one place at a time, starting with the first."
UNSEEN = {
    "other word order": {"phrasings": ["numbers-first", "smaller-numbers-first"]},
    "maximum and minimum": {"phrasings": ["maximum", "minimum"]},
}


def run(name: str, text: Path | None, seed: int) -> dict:
    model, start = wb.load(name), time.monotonic()
    split = wb.split_cases(wb.decimal_cases(600, phrasings=["bigger", "smaller"], seed=seed), seed=seed)
    found = wb.diagnose(model, split, max_neurons=64, controls=3, seed=seed, **ZEROING)
    print(found, flush=True)
    result = {"summary": found.summary, "repair": repr(found.repair), "seconds": time.monotonic() - start}
    questions = np.array([case.group.partition(", ")[2] for case in split.held_out])
    for question in sorted(set(questions)):
        result[question] = [
            float((m[questions == question] > 0).mean()) for m in (found.margins_before, found.margins_after)
        ]
    result["perplexity rise"] = found.perplexity_rise
    searched = {case.related for case in split.search + split.validation}
    edits = {"repair": found.repair.applied(model)}

    def fresh(count: int, **options) -> list[wb.Case]:
        return [case for case in wb.decimal_cases(2 * count, seed=seed + 1, **options) if case.related not in searched][
            :count
        ]

    for phrasing, options in UNSEEN.items():
        compared = wb.compare_edits(model, fresh(96, **options), edits)
        result[phrasing] = [str(each.after) for each in compared.overall.values()]
    free = fresh(48, phrasings=["bigger", "smaller"], prefill=False)
    compared = wb.compare_edits(model, free, edits, replies={"max_new_tokens": 32}, text=text, text_tokens=4096)
    result["no prefill"] = [each.counts | {"first": each.replies[:2]} for each in compared.results.values()]
    result["perplexity on --text"] = compared.perplexities
    print(json.dumps(result, indent=1), flush=True)
    return result | {"rivals": repr(wb.compare_rivals(model, found, rivals=UNTRAINED, instruction=INSTRUCTION))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--text", type=Path, help="text from another source, for a second perplexity check")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("out/smaller"))
    args = parser.parse_args()
    path = args.out / f"{Path(args.model).name}-{args.seed}.json"
    for name, value in remembered(path, partial(run, args.model, args.text, args.seed)).items():
        print(f"{name}: {value}")


if __name__ == "__main__":
    main()
